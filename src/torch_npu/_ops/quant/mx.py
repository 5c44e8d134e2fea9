"""Microscaling (MX): each block of elements shares a power of two, stored as an e8m0 byte.

The card keeps the scales of two consecutive blocks side by side: along the quantised axis there are `ceil(blocks / 2)`
entries, and a new last dimension of 2 holds each pair. An odd count is padded with a zero byte.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from torch_npu._card.units import ceil_div
from torch_npu._ops.checks import require, require_choice, require_shape, required
from torch_npu._ops.quant.codec import LARGEST, decode, encode
from torch_npu._ops.quant.dtypes import MX_KINDS, DType, require_kind
from torch_npu._ops.quant.scaling import join_blocks, largest_magnitude, split_blocks

BLOCK = 32
_NAN = 255


def shared_exponents(peak: Tensor, kind: DType, scale_alg: int = 0, largest: float | None = None) -> Tensor:
    """The e8m0 bytes of blocks whose largest magnitudes are the float32 `peak`.

    Algorithm 0 is that of the OCP MX specification 1.0, section 6.3, under which the peak may saturate. The others
    take the least power of two that brings the peak within `largest`, as cuBLAS does.
    """
    require_choice("scale_alg", scale_alg, (0, 1, 2))
    if scale_alg == 0:
        biased = (peak.view(torch.int32) >> 23) - math.floor(math.log2(LARGEST[kind]))
    else:
        ratio = peak / (largest or LARGEST[kind])
        biased = ((ratio.view(torch.int32) + 0x7FFFFF) >> 23).masked_fill_(ratio <= 2.0**-127, 0)
    return biased.clamp_(0, _NAN - 1).masked_fill_(~peak.isfinite(), _NAN).to(torch.uint8)


def quantize(
    x: Tensor,
    kind: DType,
    *,
    axis: int = -1,
    block_size: int = BLOCK,
    round_mode: str = "rint",
    scale_alg: int = 0,
    largest: float | None = None,
    least_peak: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """The codes, and the paired scales as uint8. Whatever the axis, fp4 is packed along the last dimension."""
    require_kind("the MX element type", kind, MX_KINDS)
    axis %= x.dim()
    blocks = split_blocks(x.float(), axis, block_size)
    exponents = shared_exponents(largest_magnitude(blocks, axis + 1).clamp_(min=least_peak), kind, scale_alg, largest)
    scaled = join_blocks(blocks / decode(exponents, DType.float8_e8m0fnu), axis, x.shape[axis])
    return encode(scaled, kind, round_mode), pair(exponents.squeeze(axis + 1), axis)


def dequantize(values: Tensor, scale: Tensor, *, axis: int = -1) -> Tensor:
    """Decoded `values` times their paired scales, in float32."""
    axis %= values.dim()
    require_shape("the MX scale", scale, scale_shape(values.shape, axis))
    blocks = split_blocks(values, axis, BLOCK)
    factors = decode(unpair(scale.view(torch.uint8), axis), DType.float8_e8m0fnu).narrow(axis, 0, blocks.shape[axis])
    return join_blocks(blocks * factors.unsqueeze(axis + 1), axis, values.shape[axis])


def require_scale(argument: str, scale: Tensor | None, shape: Sequence[int], axis: int = -1) -> Tensor:
    scale = required(argument, scale, "with MX scales")
    require(scale.itemsize == 1, argument, "hold e8m0 bytes", scale.dtype)
    require_shape(argument, scale, scale_shape(shape, axis))
    return scale


def scale_shape(shape: Sequence[int], axis: int = -1, block_size: int = BLOCK) -> tuple[int, ...]:
    sizes = list(shape)
    sizes[axis] = ceil_div(sizes[axis], 2 * block_size)
    return (*sizes, 2)


def pair(exponents: Tensor, axis: int) -> Tensor:
    """One byte for each block along `axis`, which is not negative, to the card's layout."""
    return split_blocks(exponents, axis, 2).movedim(axis + 1, -1).contiguous()


def unpair(scale: Tensor, axis: int) -> Tensor:
    """Undoes `pair`, keeping the padding."""
    return scale.movedim(-1, axis + 1).flatten(axis, axis + 1)
