"""Native sparse attention (arXiv:2502.11089), first step: each window of tokens becomes their weighted sum."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from torch_npu._card.chips import A2_A3
from torch_npu._card.dtypes import HALF
from torch_npu._card.errors import Code
from torch_npu._ops.attention.layouts import length_of, spans_ending_at
from torch_npu._ops.attention.paging import Pages, blocks_of_each, check_table
from torch_npu._ops.call import FusedCall
from torch_npu._ops.checks import limit, limit_dtype, note, require, require_rank, require_shape, required
from torch_npu._ops.registry import fused


def check_windows(size: int, stride: int) -> None:
    text = "compress_stride must be greater than 0."
    require(stride > 0, "compress_stride", "be positive", stride, Code.VALUE, upstream=text)
    require(size > 0, "compress_block_size", "be positive", size)
    fits = size % 16 == stride % 16 == 0 and size >= stride
    limit(fits, "compress_block_size and compress_stride", "be multiples of 16, the first no smaller", (size, stride))


class _Compression(FusedCall):
    input: Tensor
    weight: Tensor
    compress_block_size: int
    compress_stride: int
    actual_seq_len: list[int] | None

    def check_operands(self, rank: int, largest_window: int, most_heads: int) -> None:
        x, size = self.input, self.compress_block_size
        check_windows(size, self.compress_stride)
        require_rank("input", x, rank)
        require(x.numel(), "input", "not be empty", x.shape)
        require(self.actual_seq_len, "actual_seq_len", "be given", self.actual_seq_len)
        require_shape("weight", self.weight, (size, x.shape[-2]))
        limit_dtype("input", x, HALF)
        limit_dtype("weight", self.weight, [x.dtype])
        limit(size <= largest_window, "compress_block_size", f"be at most {largest_window}", size)
        limit(x.shape[-2] <= most_heads, "input", f"have at most {most_heads} heads", x.shape)
        fits = x.shape[-1] % 16 == 0 and x.shape[-1] <= 256
        limit(fits, "input", "have a head size that is a multiple of 16, up to 256", x.shape)


@fused(
    "npu_nsa_compress(Tensor input, Tensor weight, int compress_block_size, int compress_stride, *, "
    "int[]? actual_seq_len=None) -> Tensor",
    differentiable=("input", "weight"),
    backward=lambda grad, input, weight, compress_block_size, compress_stride, actual_seq_len: (
        torch.ops.npu.npu_nsa_compress_grad(
            grad, input, weight, compress_block_size, compress_stride, actual_seq_len=actual_seq_len
        )
    ),
    chips=A2_A3,
)
class Compress(_Compression):
    @cached_property
    def windows(self) -> list[range]:
        """Where the windows of each sequence start."""
        size, stride = self.compress_block_size, self.compress_stride
        spans = spans_ending_at("actual_seq_len", self.actual_seq_len or (), self.input.shape[0])
        return [range(span.start, span.stop - size + 1, stride) for span in spans if length_of(span) >= size]

    @property
    def compressed_shape(self) -> tuple[int, ...]:
        return sum(map(len, self.windows)), *self.input.shape[1:]

    def starts(self) -> Tensor:
        return torch.tensor([start for each in self.windows for start in each], dtype=torch.int64, device="cpu")

    def check(self) -> None:
        self.check_operands(rank=3, largest_window=128, most_heads=128)
        tokens, last = len(self.input), (self.actual_seq_len or [0])[-1]
        _ = self.windows
        limit(last == tokens, "actual_seq_len", f"end at the {tokens} tokens given", last)

    def shapes(self) -> Any:
        check_windows(self.compress_block_size, self.compress_stride)
        return self.input.new_empty(self.compressed_shape)

    def compute(self) -> Any:
        starts, out = self.starts(), self.input.new_zeros(self.compressed_shape, dtype=torch.float32)
        for offset, weights in enumerate(self.weight.float()):
            out.addcmul_(self.input[starts + offset], weights[:, None])
        return out.to(self.input.dtype)


@fused(
    "npu_nsa_compress_grad(Tensor grad, Tensor input, Tensor weight, int compress_block_size, int compress_stride, *, "
    "int[]? actual_seq_len=None) -> (Tensor, Tensor)",
    chips=A2_A3,
)
class CompressGrad(Compress):
    grad: Tensor

    def check(self) -> None:
        super().check()
        require_shape("grad", self.grad, self.compressed_shape)
        limit_dtype("grad", self.grad, [self.input.dtype])

    def shapes(self) -> tuple[Tensor, Tensor]:
        return self.input.new_empty(self.input.shape), self.weight.new_empty(self.weight.shape)

    def compute(self) -> tuple[Tensor, Tensor]:
        starts, grad, (dinput, dweight) = self.starts(), self.grad.float(), self.shapes()
        total = grad.new_zeros(dinput.shape)
        for offset, weights in enumerate(self.weight):
            total.index_add_(0, starts + offset, grad * weights[:, None])
            dweight[offset] = (grad * self.input[starts + offset]).sum((0, 2))
        return dinput.copy_(total), dweight


@fused(
    "npu_nsa_compress_infer.cache(Tensor input, Tensor weight, Tensor slot_mapping, int compress_block_size, "
    "int compress_stride, int page_block_size, *, Tensor? block_table=None, int[]? actual_seq_len=None, "
    "Tensor(a!) cache) -> Tensor(a!)",
    writes=("cache",),
    chips=A2_A3,
    needs_values="slots and block ids in range",
)
class CompressLast(_Compression):
    """Compresses the last window of each sequence whose newest token has just completed one."""

    slot_mapping: Tensor
    page_block_size: int
    block_table: Tensor
    cache: Tensor

    def check(self) -> None:
        self.check_operands(rank=4, largest_window=64, most_heads=64)
        (_, size, heads, width), lengths = self.input.shape, self.actual_seq_len or []
        limit(heads <= 50 or heads % 2 == 0, "input", "have an even number of heads above 50", heads)
        require(self.page_block_size == size, "page_block_size", f"be that of input, {size}", self.page_block_size)
        limit(size in (64, 128), "page_block_size", "be 64 or 128", size)
        require(min(lengths) >= 0, "actual_seq_len", "have no negative entry", lengths)
        require_shape("slot_mapping", self.slot_mapping, (len(lengths),))
        limit_dtype("slot_mapping", self.slot_mapping, [torch.int32])
        check_table(required("block_table", self.block_table), len(lengths), max(lengths), Pages(self.input, 1, heads))
        require_shape("cache", self.cache, (*self.cache.shape[:1], heads, width))
        limit_dtype("cache", self.cache, [self.input.dtype])

    def shapes(self) -> None:
        return None

    def compute(self) -> None:
        size, page = self.compress_block_size, self.page_block_size
        lengths = [n if n >= size and (n - size) % self.compress_stride == 0 else 0 for n in self.actual_seq_len or ()]
        each = blocks_of_each(self.block_table, lengths, Pages(self.input, 1, self.input.shape[2]))
        due = [job for job in zip(lengths, each, self.slot_mapping.long().tolist(), strict=True) if job[0]]
        for _, _, slot in due:
            require(0 <= slot < len(self.cache), "slot_mapping", f"be from 0 to {len(self.cache) - 1}", slot)
        if len({slot for _, _, slot in due}) < len(due):
            note("slot_mapping names a slot twice. Which sequence the card leaves there is undefined.")
        for length, blocks, slot in due:
            places = torch.arange(length - size, length, device="cpu")
            window = self.input[blocks[places // page], places % page]
            self.cache[slot] = (window.float() * self.weight[..., None]).sum(0)
