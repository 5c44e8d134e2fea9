"""Ops that copy what PyTorch would give as a view."""

import math

import torch.nn.functional as F
from torch import Tensor

from torch_npu._card.errors import Code
from torch_npu._card.per_chip import PerChip
from torch_npu._ops.call import FusedCall, leave_unwritten
from torch_npu._ops.checks import (
    broadcasts_to,
    limit,
    limit_rank,
    note,
    on_this_chip,
    require,
    require_shape,
    require_sizes,
    wrapped_dim,
)
from torch_npu._ops.registry import fused
from torch_npu._ops.tensor.common import copy_of, store

# Elsewhere upstream sizes a slice from its begin, end and stride alone: no masks, no clipping, no negative indices.
_SIZES_SLICES_AS_NUMPY = PerChip(False, A5=True)


@fused("npu_transpose(Tensor self, int[] perm, bool require_contiguous=True) -> Tensor")
def npu_transpose(x: Tensor, perm: list[int], require_contiguous: bool) -> Tensor:
    order = [wrapped_dim("perm", dim, x.dim()) for dim in perm]
    require(sorted(order) == list(range(x.dim())), "perm", f"name each of the {x.dim()} dimensions once", perm)
    return copy_of(x.permute(order))


@fused(
    "npu_transpose.out(Tensor self, int[] perm, bool require_contiguous=True, *, Tensor(a!) out) -> Tensor(a!)",
    writes=("out",),
)
def npu_transpose_out(x: Tensor, perm: list[int], require_contiguous: bool, *, out: Tensor) -> None:
    store(out, npu_transpose(x, perm, require_contiguous))


@fused("npu_broadcast(Tensor self, int[] size) -> Tensor")
def npu_broadcast(x: Tensor, size: list[int]) -> Tensor:
    require_sizes("size", size)
    require(broadcasts_to(x.shape, size), "input", f"broadcast to {size}", x.shape)
    return copy_of(x.expand(size))


@fused("npu_broadcast.out(Tensor self, int[] size, *, Tensor(a!) out) -> Tensor(a!)", writes=("out",))
def npu_broadcast_out(x: Tensor, size: list[int], *, out: Tensor) -> None:
    store(out, npu_broadcast(x, size))


@fused("npu_slice(Tensor self, int[] offsets, int[] size) -> Tensor")
def npu_slice(x: Tensor, offsets: list[int], size: list[int]) -> Tensor:
    require_sizes("offsets", offsets, x.dim())
    require_sizes("size", size, x.dim())
    for dim, (offset, length) in enumerate(zip(offsets, size, strict=True)):
        require(offset + length <= x.shape[dim], "offsets + size", f"stay within dimension {dim}", offset + length)
        x = x.narrow(dim, offset, length)
    return copy_of(x)


@fused("npu_slice.out(Tensor self, int[] offsets, int[] size, *, Tensor(a!) out) -> Tensor(a!)", writes=("out",))
def npu_slice_out(x: Tensor, offsets: list[int], size: list[int], *, out: Tensor) -> None:
    store(out, npu_slice(x, offsets, size))


@fused("npu_reshape(Tensor self, int[] shape, bool can_refresh=False) -> Tensor")
def npu_reshape(x: Tensor, shape: list[int], can_refresh: bool) -> Tensor:
    require_sizes("shape", shape)
    require(math.prod(shape) == x.numel(), "shape", "have as many elements as the input", shape)
    result = copy_of(x).view(shape)
    if can_refresh:
        leave_unwritten(result)
    elif not x.is_contiguous():
        note("The card copies the bytes as they lie in memory, whatever the strides.", "Use torch.reshape.")
    return result


@fused(
    "npu_reshape.out(Tensor self, int[] shape, bool can_refresh=False, *, Tensor(a!) out) -> Tensor(a!)",
    writes=("out",),
)
def npu_reshape_out(x: Tensor, shape: list[int], can_refresh: bool, *, out: Tensor) -> None:
    if not can_refresh:
        store(out, npu_reshape(x, list(out.shape), can_refresh))


@fused("npu_pad(Tensor input, int[] paddings) -> Tensor")
def npu_pad(x: Tensor, paddings: list[int]) -> Tensor:
    """The pairs start at the first dimension, where PyTorch's start at the last."""
    pairs = [*paddings, *[0] * 2 * x.dim()][: 2 * x.dim()]
    require_sizes("paddings", pairs)
    return F.pad(x, [size for dim in reversed(range(x.dim())) for size in pairs[2 * dim : 2 * dim + 2]]).contiguous()


@fused("npu_stride_copy(Tensor self, int[] shape, int[] stride, Scalar storage_offset) -> Tensor")
class StrideCopy(FusedCall):
    input: Tensor
    shape: list[int]
    stride: list[int]
    storage_offset: int

    def check(self) -> None:
        require_sizes("shape", self.shape)
        require_sizes("stride", self.stride, len(self.shape))
        require(self.storage_offset >= 0, "storage_offset", "not be negative", self.storage_offset)

    def shapes(self) -> Tensor | None:
        return self.input.new_empty(self.shape)

    def compute(self) -> Tensor | None:
        return self.copy()

    def copy(self) -> Tensor:
        return copy_of(self.input.as_strided(self.shape, self.stride, int(self.storage_offset)))


@fused(
    "npu_stride_copy.out(Tensor self, int[] shape, int[] stride, Scalar storage_offset, *, Tensor(a!) out)"
    " -> Tensor(a!)",
    writes=("out",),
)
class StrideCopyOut(StrideCopy):
    out: Tensor

    def check(self) -> None:
        super().check()
        require_shape("out", self.out, tuple(self.shape))

    def shapes(self) -> None:
        return None

    def compute(self) -> None:
        store(self.out, self.copy())


def _strided_slice(x: Tensor, begin: list[int], end: list[int], strides: list[int], masks: tuple[int, ...]) -> Tensor:
    """TensorFlow's `strided_slice`. Bit i of each mask says how to read entry i of the three lists."""
    lengths = [len(begin), len(end), len(strides)]
    require(len(set(lengths)) == 1, "begin, end and strides", "have one length", lengths)
    require(all(strides), "strides", "not hold 0", strides, Code.VALUE, upstream="stride should not be 0")
    require(masks[2].bit_count() <= 1, "ellipsis_mask", "have at most one bit set", masks[2])
    entries = [[bool(mask >> i & 1) for mask in masks] for i in range(len(begin))]
    indexed = sum(not (is_ellipsis or is_new) for _, _, is_ellipsis, is_new, _ in entries)
    require(indexed <= x.dim(), "begin", f"index at most {x.dim()} dimensions", begin)
    skipped, dim = x.dim() - indexed, 0
    for first, last, step, flags in zip(begin, end, strides, entries, strict=True):
        from_start, to_end, is_ellipsis, is_new, is_dropped = flags
        if is_ellipsis:
            dim += skipped
        elif is_new:
            x, dim = x.unsqueeze(dim), dim + 1
        elif is_dropped:
            require(step > 0, "strides", "be positive where a dimension is dropped", strides)
            require(-x.shape[dim] <= first < x.shape[dim], "begin", "be in range where a dimension is dropped", begin)
            x = x.select(dim, first)
        else:
            taken = range(x.shape[dim])[None if from_start else first : None if to_end else last : step]
            rising = (taken if step > 0 else taken[::-1]) or range(0)
            x = x[(slice(None),) * dim + (slice(rising.start, rising.stop, rising.step),)]
            x, dim = x if step > 0 else x.flip(dim), dim + 1
    limit_rank("the result", x)
    return copy_of(x)


@fused(
    "npu_indexing(Tensor self, int[] begin, int[] end, int[] strides, int begin_mask=0, int end_mask=0,"
    " int ellipsis_mask=0, int new_axis_mask=0, int shrink_axis_mask=0) -> Tensor"
)
def npu_indexing(x: Tensor, begin: list[int], end: list[int], strides: list[int], *masks: int) -> Tensor:
    result = _strided_slice(x, begin, end, strides, masks)
    if not _SIZES_SLICES_AS_NUMPY.here:
        plain = [int((last + step - 1 - first) / step) for first, last, step in zip(begin, end, strides, strict=True)]
        needed = f"have the shape {plain} that begin, end and strides give by themselves {on_this_chip()}"
        limit(list(result.shape) == plain, "the result", needed, result.shape)
    return result


@fused(
    "npu_indexing.out(Tensor self, int[] begin, int[] end, int[] strides, int begin_mask=0, int end_mask=0,"
    " int ellipsis_mask=0, int new_axis_mask=0, int shrink_axis_mask=0, *, Tensor(a!) out) -> Tensor(a!)",
    writes=("out",),
)
def npu_indexing_out(x: Tensor, begin: list[int], end: list[int], strides: list[int], *masks: int, out: Tensor) -> None:
    result = _strided_slice(x, begin, end, strides, masks)
    store(out.resize_(result.shape) if _SIZES_SLICES_AS_NUMPY.here else out, result)
