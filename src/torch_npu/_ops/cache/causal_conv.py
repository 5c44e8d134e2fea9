"""Depthwise causal convolutions: over whole sequences with a mask, and over new tokens with a cache of earlier ones."""

import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_npu._card.chips import ONLY_950
from torch_npu._card.dtypes import HALF
from torch_npu._ops.call import FusedCall, leave_unwritten
from torch_npu._ops.checks import (
    limit,
    limit_dtype,
    limit_not_empty,
    note,
    require,
    require_rank,
    require_shape,
    required,
)
from torch_npu._ops.registry import fused

_VALUES = "offsets, cache lines and counts in range"


def _check_weight(name: str, x: Tensor, weight: Tensor) -> None:
    fits = weight.dim() == 2 and len(weight) > 1 and weight.shape[1] == x.shape[-1]
    require(fits, "weight", f"have shape [3, {x.shape[-1]}]", weight.shape)
    limit(len(weight) == 3, "weight", "have 3 rows", weight.shape)
    limit_dtype(name, x, HALF)
    limit_dtype("weight", weight, [x.dtype])


def _windows(padded: Tensor, width: int) -> list[Tensor]:
    return [padded[tap : len(padded) - width + 1 + tap] for tap in range(width)]


def _convolve(padded: Tensor, weight: Tensor) -> Tensor:
    """Along the first dimension, in float32."""
    first, *others = _windows(padded.float(), len(weight))
    total = first * weight[0]
    for window, tap in zip(others, weight[1:].float(), strict=True):
        total.addcmul_(window, tap)
    return total


@fused(
    "npu_masked_causal_conv1d(Tensor input, Tensor weight, *, Tensor? mask=None) -> Tensor",
    differentiable=("input", "weight"),
    backward=lambda grad, input, weight, mask: torch.ops.npu.npu_masked_causal_conv1d_backward(
        grad, input, weight, mask=mask
    ),
    chips=ONLY_950,
)
class MaskedConv(FusedCall):
    input: Tensor  # positions by batch by channels
    weight: Tensor
    mask: Tensor | None

    def check(self) -> None:
        require_rank("input", self.input, 3)
        _check_weight("input", self.input, self.weight)
        require_shape("mask", self.mask, (self.input.shape[1], len(self.input)))
        limit_dtype("mask", self.mask, [torch.bool])

    def masked(self, x: Tensor) -> Tensor:
        return x if self.mask is None else x.masked_fill(~self.mask.bool().T[..., None], 0)

    def padded_input(self) -> Tensor:
        return torch.constant_pad_nd(self.input, (0, 0, 0, 0, len(self.weight) - 1, 0))

    def shapes(self) -> Any:
        return self.input.new_empty(self.input.shape)

    def compute(self) -> Any:
        return self.masked(_convolve(self.padded_input(), self.weight)).to(self.input.dtype)


@fused(
    "npu_masked_causal_conv1d_backward(Tensor grad_output, Tensor input, Tensor weight, *, Tensor? mask=None)"
    " -> (Tensor, Tensor)",
    chips=ONLY_950,
)
class MaskedConvBackward(MaskedConv):
    grad_output: Tensor

    def check(self) -> None:
        super().check()
        require_shape("grad_output", self.grad_output, self.input.shape)
        limit_dtype("grad_output", self.grad_output, [self.input.dtype])
        limit_not_empty(input=self.input)

    def shapes(self) -> tuple[Tensor, Tensor]:
        return self.grad_output.new_empty(self.grad_output.shape), self.grad_output.new_empty(self.weight.shape)

    def compute(self) -> tuple[Tensor, Tensor]:
        grad, width, dtype = self.masked(self.grad_output.float()), len(self.weight), self.grad_output.dtype
        dx = _convolve(torch.constant_pad_nd(grad, (0, 0, 0, 0, 0, width - 1)), self.weight.flip(0))
        taps = [(grad * window).sum((0, 1)) for window in _windows(self.padded_input(), width)]
        return dx.to(dtype), torch.stack(taps).to(dtype)


class _Progress(NamedTuple):
    """One sequence's entries in the tensors of these names."""

    num_accepted_tokens: int | None = None
    num_computed_tokens: int | None = None
    initial_state_idx: int = 0
    block_idx_first_scheduled_token: int = 0
    block_idx_last_scheduled_token: int = 0


@fused(
    "npu_fused_causal_conv1d(Tensor x, Tensor weight, Tensor(a!) conv_states, *, Tensor? query_start_loc=None,"
    " Tensor? cache_indices=None, Tensor? initial_state_mode=None, Tensor? bias=None, Tensor? num_accepted_tokens=None,"
    ' str? activation="None", int? pad_slot_id=-1, int? run_mode=0, int? residual_connection=0, int? max_query_len=-1,'
    " Tensor? num_computed_tokens=None, Tensor? block_idx_first_scheduled_token=None,"
    " Tensor? block_idx_last_scheduled_token=None, Tensor? initial_state_idx=None, int? block_size=128,"
    ' str? conv_mode="default") -> Tensor',
    chips=ONLY_950,
    needs_values=_VALUES,
)
class CachedConv(FusedCall):
    x: Tensor
    weight: Tensor
    conv_states: Tensor
    query_start_loc: Tensor | None
    cache_indices: Tensor | None  # with two dimensions, a line for each block of each sequence
    num_accepted_tokens: Tensor | None
    pad_slot_id: int | None
    residual_connection: int | None
    num_computed_tokens: Tensor | None
    block_idx_first_scheduled_token: Tensor | None
    block_idx_last_scheduled_token: Tensor | None
    initial_state_idx: Tensor | None
    block_size: int | None
    conv_mode: str | None
    # These change no result on the card either.
    initial_state_mode: Tensor | None
    bias: Tensor | None
    activation: str | None
    run_mode: int | None
    max_query_len: int | None

    @property
    def has_blocks(self) -> bool:
        return self.cache_indices is not None and self.cache_indices.dim() == 2

    def _per_sequence(self) -> dict[str, Tensor | None]:
        counts = {"num_accepted_tokens": self.num_accepted_tokens, "num_computed_tokens": self.num_computed_tokens}
        blocks = {
            "initial_state_idx": self.initial_state_idx,
            "block_idx_first_scheduled_token": self.block_idx_first_scheduled_token,
            "block_idx_last_scheduled_token": self.block_idx_last_scheduled_token,
        }
        return counts | blocks if self.has_blocks else counts

    def check(self) -> None:
        x, states, starts, lines = self.x, self.conv_states, self.query_start_loc, self.cache_indices
        require_rank("x", x, 2, 3)
        _check_weight("x", x, self.weight)
        limit_not_empty(x=x)
        channels, kept = x.shape[-1], len(self.weight) - 1
        limit(channels in range(64, 16385, 16), "x", "have a multiple of 16 from 64 to 16384 channels", x.shape)
        fits = states.dim() == 3 and states.shape[1] >= kept and states.shape[2] == channels
        require(fits, "conv_states", f"have shape [lines, {kept} or more, {channels}]", states.shape)
        limit_dtype("conv_states", states, [x.dtype])
        require_rank("query_start_loc", starts, 1)
        batch = len(x) if x.dim() == 3 else len(required("query_start_loc", starts, "for a 2-D x")) - 1
        require_shape("query_start_loc", starts, (batch + 1,))
        limit(1 <= batch <= min(256, len(states)), "the batch", f"be from 1 to {min(256, len(states))}", batch)
        most = 8 if x.dim() == 3 else 1 << 20
        limit(x.shape[-2] <= most, "x", f"have at most {most} positions", x.shape)
        if lines is not None:
            require(lines.dim() in (1, 2) and len(lines) == batch, "cache_indices", f"have {batch} rows", lines.shape)
        for name, tensor in self._per_sequence().items():
            require_shape(name, tensor, (batch,))
            if self.has_blocks and name != "num_accepted_tokens":
                required(name, tensor, "with 2-D cache_indices")
        for name, tensor in (self._per_sequence() | {"query_start_loc": starts, "cache_indices": lines}).items():
            limit_dtype(name, tensor, [torch.int32])
        if self.conv_mode == "pangu":
            required("num_computed_tokens", self.num_computed_tokens, "when conv_mode is pangu")
        if self.has_blocks:
            require(self.block_size is None or self.block_size >= 2, "block_size", "be at least 2", self.block_size)
        if self.bias is not None or self.activation in ("silu", "swish"):
            note("The card ignores bias and activation.", "Apply them to the result.")

    def shapes(self) -> Any:
        return self.x.new_empty(self.x.shape)

    def compute(self) -> Any:
        leave_unwritten(y := self.x.new_empty(self.x.shape))
        return self.convolve_into(y)

    def convolve_into(self, y: Tensor) -> Tensor:
        """`y` is contiguous. The cache is written last, so that a refusal loses nothing."""
        x, lines = self.x.flatten(0, -2), self.cache_indices
        starts = (
            range(0, len(x) + 1, max(self.x.shape[1], 1))
            if self.query_start_loc is None
            else self.query_start_loc.tolist()
        )
        columns = {name: tensor.tolist() for name, tensor in self._per_sequence().items() if tensor is not None}
        writes: list[tuple[int, Tensor]] = []
        for batch, (start, end) in enumerate(itertools.pairwise(starts)):
            require(0 <= start <= end <= len(x), "query_start_loc", f"rise within the {len(x)} tokens", [start, end])
            progress = _Progress(**{name: column[batch] for name, column in columns.items()})
            own_lines = [batch] if lines is None else lines[batch].flatten().tolist()
            result = self._sequence(x[start:end], own_lines, progress, writes)
            if result is not None:
                y.flatten(0, -2)[start:end] = result
        for line, rows in writes:
            self.conv_states[line, -len(rows) :] = rows
        return y

    def _line(self, lines: list[int], block: int) -> int:
        require(0 <= block < len(lines), "each block index", f"lie in [0, {len(lines)})", block)
        count = len(self.conv_states)
        require(0 <= lines[block] < count, "cache_indices", f"lie in [0, {count})", lines[block])
        return lines[block]

    def _sequence(
        self, x: Tensor, lines: list[int], progress: _Progress, writes: list[tuple[int, Tensor]]
    ) -> Tensor | None:
        kept, room = len(self.weight) - 1, self.conv_states.shape[1]
        accepted, done, initial, first, last = progress
        if not len(x) or lines[initial : initial + 1] == [-1 if self.pad_slot_id is None else self.pad_slot_id]:
            return None
        history = self.conv_states[self._line(lines, initial)]
        if done == 0:
            history = torch.zeros_like(history[:kept])
        elif accepted is not None and room > kept:
            most = room - kept + 1
            require(1 <= accepted <= most, "num_accepted_tokens", f"be from 1 to {most}", accepted)
            history = history[: accepted - 1 + kept]
        padded = torch.cat([history, x])
        writes.append((self._line(lines, last), padded[-room:]))
        padded = padded[len(history) - kept :]
        if self.has_blocks:
            assert done is not None
            # Each block that these tokens complete keeps the state at its end.
            size = self.block_size or 128
            latest = len(x) - 1 - (done + len(x) - 1) % size
            for block in range(first, last):
                boundary = latest - (last - block - 1) * size
                require(boundary > 0, "the scheduled blocks", f"end within the sequence's {len(x)} tokens", block)
                writes.append((self._line(lines, block), padded[boundary : boundary + kept]))
        y = _convolve(padded, self.weight)
        if self.conv_mode == "pangu":
            assert done is not None
            y[: max(kept - done, 0)] = 0
        return y.add_(x) if self.residual_connection else y


@fused(
    "npu_fused_causal_conv1d_v2(Tensor(a!) x, Tensor weight, Tensor(b!) conv_states, *, Tensor? query_start_loc=None,"
    " Tensor? cache_indices=None, Tensor? initial_state_mode=None, Tensor? bias=None, Tensor? num_accepted_tokens=None,"
    ' str? activation="None", int? pad_slot_id=-1, int? run_mode=0, int? residual_connection=0, int? max_query_len=-1,'
    " Tensor? num_computed_tokens=None, Tensor? block_idx_first_scheduled_token=None,"
    " Tensor? block_idx_last_scheduled_token=None, Tensor? initial_state_idx=None, int? block_size=128,"
    ' str? conv_mode="default") -> ()',
    chips=ONLY_950,
    needs_values=_VALUES,
)
class CachedConvInPlace(CachedConv):
    def shapes(self) -> None:
        return None

    def compute(self) -> None:
        self.x.copy_(self.convolve_into(self.x.clone(memory_format=torch.contiguous_format)))
