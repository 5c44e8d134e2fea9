"""Ops that fill in parts of a tensor."""

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_npu._card.errors import Code
from torch_npu._card.per_chip import PerChip
from torch_npu._card.units import ceil_div
from torch_npu._ops.call import FusedCall
from torch_npu._ops.checks import not_emulated, require, require_integers, require_rank, wrapped_dim
from torch_npu._ops.registry import fused
from torch_npu._ops.tensor.common import copy_of

# Elsewhere the result is float32, with the classes last.
_ONE_HOT_FOLLOWS_ITS_ARGUMENTS = PerChip(False, A5=True)
_INNER_AXIS = "an axis other than the last, before the 950"
_CHANNELS_IN_BLOCK = 16


@fused("one_(Tensor(a!) self) -> Tensor(a!)", writes=("self",))
def one_(x: Tensor) -> None:
    x.fill_(1)


@fused(
    "npu_one_hot(Tensor self, int num_classes=-1, int depth=1, Scalar on_value=1, Scalar off_value=0) -> Tensor",
    missing=(_INNER_AXIS,),
    needs_values="the number of classes, with depth=-1",
)
class OneHot(FusedCall):
    """`num_classes` is the axis of the classes, whatever its name says. An index out of range turns nothing on."""

    input: Tensor
    num_classes: int
    depth: int
    on_value: float
    off_value: float

    def check(self) -> None:
        x, axis = self.input, self.num_classes
        require(-1 <= axis <= x.dim(), "num_classes", f"be an axis from -1 to {x.dim()}", axis)
        if not _ONE_HOT_FOLLOWS_ITS_ARGUMENTS.here:
            if axis not in (-1, x.dim()):
                not_emulated(_INNER_AXIS)
            require(self.depth >= 0, "depth", "not be negative", self.depth)
            return
        text = "NPU error, not yet support negative depth, when depth less than -1"
        require(self.depth >= -1, "depth", "be -1 or more", self.depth, upstream=text)
        text = "NPU error, can not infer total number of classes from empty tensor."
        require(x.numel() or self.depth > 0, "depth", "be positive for an empty input", self.depth, upstream=text)
        kinds = [type(self.on_value).__name__, type(self.off_value).__name__]
        text = "on_value and off_value must have the same dtype"
        require(kinds[0] == kinds[1], "on_value and off_value", "be of one type", kinds, Code.TYPE, upstream=text)

    def _empty(self, depth: int) -> Tensor:
        shape, dtype = list(self.input.shape), torch.float32
        shape.insert(len(shape) if self.num_classes == -1 else self.num_classes, depth)
        if _ONE_HOT_FOLLOWS_ITS_ARGUMENTS.here:
            dtype = {"bool": torch.bool, "int": torch.int64}.get(type(self.on_value).__name__, dtype)
        return self.input.new_empty(shape, dtype=dtype)

    def shapes(self) -> Tensor:
        text = "FakeTensorMode does not support depth == -1."
        require(self.depth != -1, "depth", "be given where the input has no values", -1, None, upstream=text)
        return self._empty(self.depth)

    def compute(self) -> Tensor:
        indices = self.input.long()
        depth = max(int(indices.max()) + 1, 1) if self.depth == -1 else self.depth
        is_on = (indices.unsqueeze(-1) == torch.arange(depth)).movedim(-1, self.num_classes)
        return self._empty(depth).fill_(self.off_value).masked_fill_(is_on, self.on_value)


@fused("npu_masked_fill_range(Tensor self, Tensor start, Tensor end, Tensor value, int axis=-1) -> Tensor")
def npu_masked_fill_range(x: Tensor, start: Tensor, end: Tensor, value: Tensor, axis: int) -> Tensor:
    """Row i of the ranges is filled with value i. Along the last axis, column j serves `x[j]` alone."""
    axis = wrapped_dim("axis", axis, x.dim())
    require_rank("input", x, 1, 2, 3)
    text = "Expected noempty 2D start tensor and start' sizes() should be equal end's sizes() "
    require(start.dim() == 2 and start.shape == end.shape, "start", "be 2D, in end's shape", start.shape, upstream=text)
    text = "Expected value.length equal start loop num "
    fits = value.shape == start.shape[:1]
    require(fits, "value", "have one element for each row of start", value.shape, Code.VALUE, upstream=text)
    text = "value dtype should be equal self dtype !"
    require(value.dtype == x.dtype, "value", "have the input's dtype", value.dtype, Code.TYPE, upstream=text)
    require_integers("start", start)
    require_integers("end", end)
    is_by_row = 0 < axis == x.dim() - 1
    require(not is_by_row or start.shape[1] <= x.shape[0], "start", "have at most a column a row", start.shape)

    places, result = torch.arange(x.shape[axis], device=x.device), copy_of(x)
    shape = [size if dim == axis or (is_by_row and dim == 0) else 1 for dim, size in enumerate(x.shape)]
    for first, last, filler in zip(start, end, value, strict=True):
        inside = (places >= first[:, None]) & (places < last[:, None])
        inside = F.pad(inside, (0, 0, 0, x.shape[0] - start.shape[1])) if is_by_row else inside.any(0)
        result = torch.where(inside.view(shape), filler, result)
    return result


def _channel_blocks(name: str, x: Tensor, first: int, count: int) -> Tensor:
    require_rank(name, x, 4, 5)
    blocks = ceil_div(x.shape[1], _CHANNELS_IN_BLOCK)
    require(0 <= first <= blocks - count, f"the offset of {name}", f"leave {count} of its {blocks} blocks", first)
    part = x[:, first * _CHANNELS_IN_BLOCK : (first + count) * _CHANNELS_IN_BLOCK]
    return F.pad(part, (0, 0) * (x.dim() - 2) + (0, count * _CHANNELS_IN_BLOCK - part.shape[1]))


@fused("npu_stride_add(Tensor self, Tensor other, Scalar offset1, Scalar offset2, Scalar c1_len) -> Tensor")
def npu_stride_add(x: Tensor, other: Tensor, offset1: int, offset2: int, c1_len: int) -> Tensor:
    """The offsets and the length count blocks of 16 channels. The last block is padded with zeros."""
    require(c1_len > 0, "c1_len", "be positive", c1_len)
    a = _channel_blocks("input", x, int(offset1), int(c1_len))
    b = _channel_blocks("other", other, int(offset2), int(c1_len))
    require(a.shape == b.shape, "other", "differ from the input in its channels alone", other.shape)
    return (a + b).to(x.dtype).contiguous()
