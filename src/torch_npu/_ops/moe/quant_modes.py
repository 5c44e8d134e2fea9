"""What each `quant_mode` of `npu_moe_init_routing_v2` makes of a row."""

import torch
from torch import Tensor

from torch_npu._ops.quant import mx
from torch_npu._ops.quant.codec import LARGEST, decode_scale, encode
from torch_npu._ops.quant.dtypes import FP8_KINDS, DType
from torch_npu._ops.quant.scaling import divide, join_blocks, largest_magnitude, quantize_rows, split_blocks

NONE, STATIC, DYNAMIC, MXFP4, INT4 = -1, 0, 1, 9, 13
HIFLOAT8_CAST, HIFLOAT8_STATIC, HIFLOAT8_DYNAMIC = 6, 7, 8


def _fp8_modes(*e5m2_modes: int) -> dict[int, DType]:
    """The mode after each is the same with e4m3fn."""
    return {first + step: kind for first in e5m2_modes for step, kind in enumerate(reversed(FP8_KINDS))}


_MXFP8, _POWER_OF_TWO_GROUPS, _FLOAT_GROUPS = _fp8_modes(2, 16), _fp8_modes(4, 14), _fp8_modes(11)
_FLOORED_PEAK, _LEAST_PEAK = _fp8_modes(14, 16), 1e-4
_GROUP = 128
_FP8_BLOCKS = _MXFP8 | _POWER_OF_TWO_GROUPS | _FLOAT_GROUPS
MODES = sorted((NONE, STATIC, DYNAMIC, HIFLOAT8_CAST, HIFLOAT8_STATIC, HIFLOAT8_DYNAMIC, MXFP4, INT4, *_FP8_BLOCKS))


def quantize(x: Tensor, mode: int, scale: Tensor | None, offset: Tensor | None) -> tuple[Tensor, Tensor]:
    """The codes and scales of the rows of `x`. A mode that makes no scales gives zeros, and `NONE` is not one."""
    no_scales = x.new_zeros(x.shape[0], dtype=torch.float32)
    if mode == STATIC:
        assert scale is not None and offset is not None
        # The op's page does these two steps in float16.
        return encode(x.half() * scale.half() + offset.half(), DType.int8), no_scales
    if mode == HIFLOAT8_CAST:
        return encode(x, DType.hifloat8, saturate=False), no_scales
    if mode == HIFLOAT8_STATIC:
        assert scale is not None
        return encode(x.float() * scale, DType.hifloat8), no_scales
    if mode == HIFLOAT8_DYNAMIC:
        return quantize_rows(x, DType.hifloat8)
    if mode == MXFP4:
        return mx.quantize(x, DType.float4_e2m1fn_x2)
    if mode in _FP8_BLOCKS:
        return _to_fp8_blocks(x, mode)
    smoothed = x if scale is None else x.float() * scale
    if mode == DYNAMIC:
        return quantize_rows(smoothed)
    words, scales = quantize_rows(split_blocks(smoothed, 1, 8).flatten(1), DType.int4)
    return words.view(torch.uint8)[:, : x.shape[1] // 2].contiguous(), scales


def _to_fp8_blocks(x: Tensor, mode: int) -> tuple[Tensor, Tensor]:
    kind = _FP8_BLOCKS[mode]
    blocks = split_blocks(x.float(), 1, mx.BLOCK if mode in _MXFP8 else _GROUP)
    peak = largest_magnitude(blocks)
    if mode in _MXFP8 and x.dtype is torch.float16:
        # As in upstream's test, the peak is cut to bfloat16.
        peak = (peak.view(torch.int32) & -(1 << 16)).view(torch.float32)
    if mode in _FLOORED_PEAK:
        peak = peak.clamp(min=_LEAST_PEAK)
    if mode in _FLOAT_GROUPS:
        factors = peak / LARGEST[kind]
        scales = split_blocks(factors.squeeze(2), 1, 2)
    else:
        exponents = mx.shared_exponents(peak, kind, scale_alg=1)
        factors = decode_scale(exponents).masked_fill(peak == 0, 0.0)
        scales = factors.squeeze(2)
        if mode in _MXFP8:
            scales = mx.pair(exponents.squeeze(2), 1).flatten(1).view(torch.float8_e8m0fnu)
    return encode(join_blocks(divide(blocks, factors), 1, x.shape[1]), kind), scales
