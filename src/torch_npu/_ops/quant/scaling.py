"""Dynamic quantisation with float32 scales."""

import torch
from torch import Tensor

from torch_npu._card.units import ceil_div
from torch_npu._ops.quant.codec import LARGEST, encode
from torch_npu._ops.quant.dtypes import DType


def largest_magnitude(x: Tensor, dims: int | list[int] | tuple[int, ...] = -1) -> Tensor:
    """The largest absolute value over `dims`, which are kept, as float32. That of nothing is 0."""
    if x.numel() == 0:
        return x.sum(dims, keepdim=True, dtype=torch.float32)
    return torch.maximum(x.amax(dims, keepdim=True), x.amin(dims, keepdim=True).neg_()).float().abs_()


def divide(x: Tensor, scale: Tensor) -> Tensor:
    """`x / scale` in float32. A scale of 0 comes from a block of zeros, which stay zeros."""
    return x.float() / scale.masked_fill(scale == 0, 1.0)


def quantize_rows(
    x: Tensor, kind: DType = DType.int8, *, largest: float | None = None, round_mode: str | None = None
) -> tuple[Tensor, Tensor]:
    """Symmetric per-token quantisation: the codes, and float32 scales with the shape `x.shape[:-1]`."""
    x = x.float()
    scale = largest_magnitude(x) / (largest or LARGEST[kind])
    return encode(divide(x, scale), kind, round_mode), scale.squeeze(-1)


def split_blocks(x: Tensor, dim: int, size: int) -> Tensor:
    """`dim`, which is not negative, as two: blocks, and `size` elements. The last block is padded with zeros."""
    count = ceil_div(x.shape[dim], size)
    padding = count * size - x.shape[dim]
    if padding:
        x = torch.constant_pad_nd(x, (0, 0) * (x.dim() - 1 - dim) + (0, padding))
    return x.unflatten(dim, (count, size))


def join_blocks(blocks: Tensor, dim: int, length: int) -> Tensor:
    """Undoes `split_blocks`."""
    return blocks.flatten(dim, dim + 1).narrow(dim, 0, length)


def spread(scale: Tensor, dim: int, size: int, length: int) -> Tensor:
    """One scale for each block of `size` along `dim` becomes one for each of `length` elements."""
    return scale.repeat_interleave(min(size, max(length, 1)), dim).narrow(dim, 0, length)
