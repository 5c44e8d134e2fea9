"""Sorting tokens by expert and back, with each token's experts given as indices."""

from typing import Any

import torch
from torch import Tensor

from torch_npu._card.chips import A2_AND_LATER, INFERENCE_AND_LATER
from torch_npu._card.dtypes import FLOATS, INDICES
from torch_npu._card.per_chip import PerChip
from torch_npu._ops.call import FusedCall
from torch_npu._ops.checks import limit, limit_dtype, note, require, require_rank, require_shape, required
from torch_npu._ops.moe import router
from torch_npu._ops.registry import fused

_MOST_CHOICES = 512
_PERMUTES_ANY_DTYPE = PerChip(False, A5=True)
_KEEPS_ROWS_WITHOUT_PROBS = PerChip(False, A5=True)
_SLOTS_IN_RANGE = "sorted_indices in range"


def _require_unpadded(padded_mode: bool) -> None:
    require(not padded_mode, "padded_mode", "be False", padded_mode)


def _choices_in(indices: Tensor) -> int:
    return 1 if indices.dim() == 1 else indices.shape[1]


@fused(
    "npu_moe_token_permute(Tensor tokens, Tensor indices, int? num_out_tokens=None, bool padded_mode=False) "
    "-> (Tensor, Tensor)",
    differentiable=("tokens",),
    # Only the shape of `tokens` matters, so it is not kept alive.
    backward=lambda grad, indices, result1: torch.ops.npu.npu_moe_token_permute_grad(
        grad.new_empty(()).expand(indices.shape[0], grad.shape[1]), grad, indices, result1
    ),
    chips=A2_AND_LATER,
)
class Permute(FusedCall):
    tokens: Tensor
    indices: Tensor
    num_out_tokens: int | None
    padded_mode: bool

    def _rows(self) -> int:
        require_rank("tokens", self.tokens, 2)
        require_rank("indices", self.indices, 1, 2)
        slots, wanted = self.indices.numel(), self.num_out_tokens or 0
        require(wanted >= -slots, "num_out_tokens", f"drop at most the {slots} rows that there are", wanted)
        return torch.sym_min(wanted, slots) if wanted > 0 else slots + wanted

    def check(self) -> None:
        tokens, indices = self.tokens, self.indices
        self._rows()
        _require_unpadded(self.padded_mode)
        require(len(indices) == len(tokens), "indices", f"have a row for each of {len(tokens)} tokens", indices.shape)
        if not _PERMUTES_ANY_DTYPE.here:
            limit_dtype("tokens", tokens, (*FLOATS, torch.int8))
        limit_dtype("indices", indices, INDICES)
        choices, most = _choices_in(indices), router.EXACT_IN_FLOAT32
        limit(choices <= _MOST_CHOICES, "indices", f"name at most {_MOST_CHOICES} experts for a token", choices)
        limit(indices.numel() < most, "indices", f"have fewer than {most} elements", indices.shape)

    def shapes(self) -> tuple[Tensor, Tensor]:
        tokens, slots = self.tokens, self.indices.numel()
        return tokens.new_empty((self._rows(), tokens.shape[1])), tokens.new_empty(slots, dtype=torch.int32)

    def compute(self) -> tuple[Tensor, Tensor]:
        experts, order = self.indices.flatten().sort(stable=True)
        if len(experts) and experts.dtype in INDICES:
            ends, limits = {int(experts[0]), int(experts[-1])}, torch.iinfo(experts.dtype)
            if any(not 0 <= end < router.EXACT_IN_FLOAT32 for end in ends - {limits.min, limits.max}):
                note(
                    f"The card sorts an expert id wrongly unless it is in [0, {router.EXACT_IN_FLOAT32}).",
                    "Mark an unused choice with the largest value of its dtype.",
                )
        sources = order[: self._rows()] // max(_choices_in(self.indices), 1)
        return router.take(self.tokens, sources), router.invert(order)


def _check_slots(sorted_indices: Tensor, tokens: int, choices: int) -> None:
    limit_dtype("sorted_indices", sorted_indices, INDICES)
    fits = min(tokens, choices) >= 0 and sorted_indices.numel() == tokens * choices
    require(fits, "sorted_indices", f"have {choices} elements for each of {tokens} tokens", sorted_indices.shape)


def _slots(sorted_indices: Tensor, tokens: int, choices: int, rows: int) -> Tensor:
    """A slot past the last row is one that `num_out_tokens` dropped."""
    router.require_within("sorted_indices", sorted_indices, router.NO_SLOT, max(rows, tokens * choices))
    return sorted_indices.reshape(tokens, choices)


@fused(
    "npu_moe_token_permute_grad_v2(Tensor grad_permuted_tokens, Tensor sorted_indices, int tokens_size_0, "
    "ScalarType tokens_dtype, int num_topK, bool padded_mode=False) -> Tensor",
    chips=A2_AND_LATER,
    needs_values=_SLOTS_IN_RANGE,
)
class PermuteGradV2(FusedCall):
    grad_permuted_tokens: Tensor
    sorted_indices: Tensor
    tokens_size_0: int
    tokens_dtype: torch.dtype
    num_topK: int
    padded_mode: bool

    def _forward(self) -> tuple[int, int, torch.dtype]:
        """The tokens, their choices and their dtype."""
        return self.tokens_size_0, self.num_topK, self.tokens_dtype

    def check(self) -> None:
        _require_unpadded(self.padded_mode)
        require_rank("grad_permuted_tokens", self.grad_permuted_tokens, 2)
        limit_dtype("grad_permuted_tokens", self.grad_permuted_tokens, FLOATS)
        _check_slots(self.sorted_indices, *self._forward()[:2])

    def shapes(self) -> Tensor:
        grad, (tokens, _, dtype) = self.grad_permuted_tokens, self._forward()
        return grad.new_empty((tokens, grad.shape[1]), dtype=dtype)

    def compute(self) -> Tensor:
        grad, (tokens, choices, dtype) = self.grad_permuted_tokens, self._forward()
        return router.combine(grad, _slots(self.sorted_indices, tokens, choices, len(grad)), None, dtype)


@fused(
    "npu_moe_token_permute_grad(Tensor tokens, Tensor grad_permuted_tokens, Tensor indices, Tensor sorted_indices, "
    "bool padded_mode=False) -> Tensor",
    chips=A2_AND_LATER,
    needs_values=_SLOTS_IN_RANGE,
)
class PermuteGrad(PermuteGradV2):
    tokens: Tensor
    indices: Tensor

    def _forward(self) -> tuple[int, int, torch.dtype]:
        return self.tokens.shape[0], _choices_in(self.indices), self.tokens.dtype

    def check(self) -> None:
        grad = self.grad_permuted_tokens
        require_rank("tokens", self.tokens, 2)
        require_rank("indices", self.indices, 1, 2)
        require_shape("grad_permuted_tokens", grad, (*grad.shape[:1], self.tokens.shape[1]))
        super().check()


class _Unpermuting(FusedCall):
    """The card reads `restore_shape` only in padded mode, which it refuses."""

    sorted_indices: Tensor
    probs: Tensor | None
    padded_mode: bool
    restore_shape: list[int] | None

    def tokens_and_choices(self) -> tuple[int, int]:
        require_rank("sorted_indices", self.sorted_indices, 1)
        require_rank("probs", self.probs, 2)
        return (self.sorted_indices.shape[0], 1) if self.probs is None else (self.probs.shape[0], self.probs.shape[1])

    def check_rows(self, argument: str, rows: Tensor) -> None:
        _require_unpadded(self.padded_mode)
        require_rank(argument, rows, 2)
        limit_dtype(argument, rows, FLOATS)
        limit_dtype("probs", self.probs, FLOATS)
        _check_slots(self.sorted_indices, *self.tokens_and_choices())


def _keeps_rows(probs: Tensor | None) -> bool:
    return probs is not None or _KEEPS_ROWS_WITHOUT_PROBS.here


def _saved_rows(arguments: dict[str, Any]) -> dict[str, Any]:
    rows = arguments["permuted_tokens"]
    return {"rows": rows if _keeps_rows(arguments["probs"]) else None, "count": rows.shape[0]}


def _unpermute_backward(
    grad: Tensor, rows: Tensor | None, count: int, sorted_indices: Tensor, probs: Tensor | None
) -> Any:
    rows = grad.new_empty(()).expand(count, grad.shape[1]) if rows is None else rows
    return torch.ops.npu.npu_moe_token_unpermute_grad(rows, grad, sorted_indices, probs)


@fused(
    "npu_moe_token_unpermute(Tensor permuted_tokens, Tensor sorted_indices, Tensor? probs=None, "
    "bool padded_mode=False, int[]? restore_shape=None) -> Tensor",
    differentiable=("permuted_tokens", "probs"),
    backward=_unpermute_backward,
    derive_saved=_saved_rows,
    # The 310P is not in the op's documentation, but vllm-ascend calls it there.
    chips=INFERENCE_AND_LATER,
    needs_values=_SLOTS_IN_RANGE,
)
class Unpermute(_Unpermuting):
    permuted_tokens: Tensor

    def check(self) -> None:
        self.check_rows("permuted_tokens", self.permuted_tokens)

    def shapes(self) -> Any:
        require_rank("permuted_tokens", rows := self.permuted_tokens, 2)
        return rows.new_empty((self.tokens_and_choices()[0], rows.shape[1]))

    def compute(self) -> Any:
        rows = self.permuted_tokens
        slots = _slots(self.sorted_indices, *self.tokens_and_choices(), len(rows))
        return router.combine(rows, slots, self.probs, rows.dtype)


@fused(
    "_npu_moe_token_unpermute(Tensor permuted_tokens, Tensor sorted_indices, Tensor? probs=None, "
    "bool padded_mode=False, int[]? restore_shape=None) "
    "-> (Tensor unpermuted_tokens, Tensor permuted_tokens_for_backward)",
    differentiable=("permuted_tokens", "probs"),
    backward=_unpermute_backward,
    derive_saved=_saved_rows,
    chips=A2_AND_LATER,
    needs_values=_SLOTS_IN_RANGE,
)
class UnpermuteKeepingRows(Unpermute):
    def shapes(self) -> tuple[Tensor, Tensor | None]:
        return super().shapes(), torch.empty_like(self.permuted_tokens) if _keeps_rows(self.probs) else None

    def compute(self) -> tuple[Tensor, Tensor | None]:
        return super().compute(), self.permuted_tokens.clone() if _keeps_rows(self.probs) else None


@fused(
    "npu_moe_token_unpermute_grad_v2(Tensor grad_unpermuted_tokens, Tensor sorted_indices, "
    "int permuted_tokens_size_0, ScalarType permuted_tokens_dtype, Tensor? probs=None, bool padded_mode=False, "
    "int[]? restore_shape=None, Tensor? permuted_tokens=None) -> (Tensor, Tensor)",
    chips=A2_AND_LATER,
    needs_values=_SLOTS_IN_RANGE,
)
@fused(
    "npu_moe_token_unpermute_grad(Tensor permuted_tokens, Tensor grad_unpermuted_tokens, Tensor sorted_indices, "
    "Tensor? probs=None, bool padded_mode=False, int[]? restore_shape=None) -> (Tensor, Tensor)",
    chips=A2_AND_LATER,
    needs_values=_SLOTS_IN_RANGE,
)
class UnpermuteGrad(_Unpermuting):
    grad_unpermuted_tokens: Tensor
    permuted_tokens: Tensor | None
    permuted_tokens_size_0: int | None = None
    permuted_tokens_dtype: torch.dtype | None = None

    def _rows_and_dtype(self) -> tuple[int, torch.dtype]:
        if self.permuted_tokens_size_0 is not None and self.permuted_tokens_dtype is not None:
            return self.permuted_tokens_size_0, self.permuted_tokens_dtype
        permuted = required("permuted_tokens", self.permuted_tokens)
        require_rank("permuted_tokens", permuted, 2)
        return permuted.shape[0], permuted.dtype

    def check(self) -> None:
        grad, permuted, rows = self.grad_unpermuted_tokens, self.permuted_tokens, self._rows_and_dtype()[0]
        self.check_rows("grad_unpermuted_tokens", grad)
        require(rows >= 0, "permuted_tokens_size_0", "not be negative", rows)
        require_shape("grad_unpermuted_tokens", grad, (self.tokens_and_choices()[0], grad.shape[1]))
        require_shape("permuted_tokens", permuted, (rows, grad.shape[1]))
        require(self.probs is None or permuted is not None, "permuted_tokens", "be given with probs", None)

    def shapes(self) -> tuple[Tensor, Tensor | None]:
        grad, probs, (rows, dtype) = self.grad_unpermuted_tokens, self.probs, self._rows_and_dtype()
        grad_probs = None if probs is None else probs.new_empty(probs.shape)
        return grad.new_empty((rows, grad.shape[1]), dtype=dtype), grad_probs

    def compute(self) -> tuple[Tensor, Tensor | None]:
        grad, probs, (rows, dtype) = self.grad_unpermuted_tokens, self.probs, self._rows_and_dtype()
        slots = _slots(self.sorted_indices, *self.tokens_and_choices(), rows)
        grad_permuted = router.grad_of_rows(grad, slots, probs, rows, dtype)
        if probs is None or self.permuted_tokens is None:
            return grad_permuted, None
        return grad_permuted, router.grad_of_weights(grad, slots, self.permuted_tokens).to(probs.dtype)
