"""Sorting tokens by expert and back, with each token's experts given as a mask, as Megatron has them.

Without `drop_and_pad`, `sorted_indices` holds each token's slots, by rising expert. With it, every expert has the same
number of slots, and `sorted_indices` holds each slot's token.
"""

import torch
from torch import Tensor

from torch_npu._card.chips import A2_AND_LATER
from torch_npu._card.dtypes import FLOATS
from torch_npu._ops.call import FusedCall
from torch_npu._ops.checks import limit, limit_dtype, require, require_rank, require_shape, required
from torch_npu._ops.moe import router
from torch_npu._ops.registry import fused

MAP_AND_SLOTS = "as many experts in each row of routing_map, and indices in range"


def check_map(routing_map: Tensor | None, tokens: int) -> Tensor:
    routing_map = required("routing_map", routing_map, "with probs")
    require_rank("routing_map", routing_map, 2)
    require_shape("routing_map", routing_map, (tokens, routing_map.shape[1]))
    limit_dtype("routing_map", routing_map, (torch.bool, torch.int8))
    most = router.EXACT_IN_FLOAT32
    limit(max(routing_map.shape) < most, "routing_map", f"have sizes below {most}", routing_map.shape)
    return routing_map


def even_mask(routing_map: Tensor | None, choices: int) -> Tensor:
    mask = required("routing_map", routing_map).bool()
    counts = mask.sum(1)
    wrong = counts[counts != choices][:1].tolist()
    needed = f"choose {choices} experts in every row, which is the number of permuted rows for each token"
    require(not wrong, "routing_map", needed, f"a row with {wrong and wrong[0]}")
    return mask


def check_shares(argument: str, indices: Tensor, rows: int, owners: int, kind: str) -> None:
    require_shape(argument, indices, (rows,))
    is_even = rows % owners == 0 if owners else not rows and kind == "tokens"
    require(is_even, argument, f"have as many elements for each of {owners} {kind}", indices.shape)


def slots_by_token(argument: str, indices: Tensor, tokens: int) -> Tensor:
    router.require_within(argument, indices, 0, len(indices))
    return indices.reshape(tokens, len(indices) // max(tokens, 1))


def expert_of_each_slot(slots: int, experts: int) -> Tensor:
    return torch.arange(experts).repeat_interleave(slots // experts)


@fused(
    "npu_moe_token_permute_with_routing_map(Tensor tokens, Tensor routing_map, *, Tensor? probs=None, "
    "int? num_out_tokens=None, bool drop_and_pad=False) -> (Tensor, Tensor, Tensor)",
    differentiable=("tokens", "probs"),
    differentiable_results=(0, 1),
    backward=lambda grads, result2, routing_map, drop_and_pad: (
        torch.ops.npu.npu_moe_token_permute_with_routing_map_grad(
            grads[0], grads[1], result2, routing_map, routing_map.shape[1], routing_map.shape[0], drop_and_pad
        )
    ),
    chips=A2_AND_LATER,
    needs_values="as many experts in each row of routing_map",
)
class PermuteByMap(FusedCall):
    tokens: Tensor
    routing_map: Tensor
    probs: Tensor | None
    num_out_tokens: int | None
    drop_and_pad: bool

    def _rows(self) -> int:
        require_rank("tokens", self.tokens, 2)
        require_rank("routing_map", self.routing_map, 2)
        wanted = self.tokens.shape[0] if self.num_out_tokens is None else self.num_out_tokens
        require(wanted >= 0, "num_out_tokens", "not be negative", wanted)
        unit = self.routing_map.shape[int(self.drop_and_pad)]
        return wanted // unit * unit if unit else 0

    def check(self) -> None:
        rows, count, shape = self._rows(), len(self.tokens), self.routing_map.shape
        limit_dtype("tokens", self.tokens, FLOATS)
        limit_dtype("probs", self.probs, dict.fromkeys((self.tokens.dtype, torch.float32)))
        require_shape("probs", self.probs, shape)
        check_map(self.routing_map, count)
        if self.drop_and_pad:
            require(shape[1], "routing_map", "have an expert", shape)
            needed = f"give no expert more than all {count} tokens"
            require(rows <= shape.numel(), "num_out_tokens", needed, self.num_out_tokens)
        else:
            choices = rows // max(count, 1)
            limit(choices < 512, "routing_map", "choose fewer than 512 experts for a token", choices)

    def shapes(self) -> tuple[Tensor, Tensor | None, Tensor]:
        tokens, rows = self.tokens, self._rows()
        probs = None if self.probs is None else self.probs.new_empty(rows)
        return tokens.new_empty((rows, tokens.shape[1])), probs, tokens.new_empty(rows, dtype=torch.int32)

    def compute(self) -> tuple[Tensor, Tensor | None, Tensor]:
        rows, (count, experts) = self._rows(), self.routing_map.shape
        if self.drop_and_pad:
            expert = expert_of_each_slot(rows, experts)
            indices = token = router.best(self.routing_map.bool().t().to(torch.int8), rows // experts).flatten()
        else:
            expert, token = even_mask(self.routing_map, rows // max(count, 1)).t().nonzero(as_tuple=True)
            indices = token.argsort(stable=True)
        return router.take(self.tokens, token), None if self.probs is None else self.probs[token, expert], indices.int()


@fused(
    "npu_moe_token_permute_with_routing_map_grad(Tensor permuted_token_out_grad, Tensor? probs_grad, "
    "Tensor sorted_indices, Tensor routing_map, SymInt experts_num, SymInt tokens_num, bool drop_and_pad) "
    "-> (Tensor, Tensor)",
    chips=A2_AND_LATER,
    needs_values=MAP_AND_SLOTS,
)
class PermuteByMapGrad(FusedCall):
    permuted_token_out_grad: Tensor
    probs_grad: Tensor | None
    sorted_indices: Tensor
    routing_map: Tensor
    experts_num: int
    tokens_num: int
    drop_and_pad: bool

    def check(self) -> None:
        grad = self.permuted_token_out_grad
        require_rank("permuted_token_out_grad", grad, 2)
        limit_dtype("permuted_token_out_grad", grad, FLOATS)
        require_shape("routing_map", self.routing_map, (self.tokens_num, self.experts_num))
        require_shape("probs_grad", self.probs_grad, (len(grad),))
        if self.drop_and_pad:
            check_shares("sorted_indices", self.sorted_indices, len(grad), self.experts_num, "experts")
        else:
            check_shares("sorted_indices", self.sorted_indices, len(grad), self.tokens_num, "tokens")
            check_map(self.routing_map, self.tokens_num)

    def shapes(self) -> tuple[Tensor, Tensor | None]:
        grad, tokens = self.permuted_token_out_grad, self.tokens_num
        probs = None if self.probs_grad is None else self.probs_grad.new_empty((tokens, self.experts_num))
        return grad.new_empty((tokens, grad.shape[1])), probs

    def compute(self) -> tuple[Tensor, Tensor | None]:
        grad, probs = self.permuted_token_out_grad, self.probs_grad
        indices, tokens = self.sorted_indices, self.tokens_num
        if self.drop_and_pad:
            router.require_within("sorted_indices", indices, 0, tokens)
            grad_tokens = router.add_to_tokens(grad, indices, tokens).to(grad.dtype)
            places: tuple[Tensor, ...] = indices, expert_of_each_slot(len(grad), self.experts_num)
        else:
            slots = slots_by_token("sorted_indices", indices, tokens)
            grad_tokens = router.combine(grad, slots, None, grad.dtype)
            places = even_mask(self.routing_map, slots.shape[1]).nonzero(as_tuple=True)
            probs = None if probs is None else probs[indices]
        if probs is None:
            return grad_tokens, None
        return grad_tokens, probs.new_zeros((tokens, self.experts_num)).index_put_(places, probs)
