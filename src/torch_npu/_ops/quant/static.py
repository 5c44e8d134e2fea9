"""Quantisation with given scales, its inverse, and the card's packed form of a scale."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from torch_npu._card.chips import A2_AND_LATER, INFERENCE_AND_LATER
from torch_npu._card.dtypes import FLOATS, FP8, HALF
from torch_npu._card.errors import Code
from torch_npu._card.per_chip import PerChip
from torch_npu._ops.call import FusedCall
from torch_npu._ops.checks import (
    broadcasts_to,
    limit,
    limit_dtype,
    limit_not_empty,
    limit_rank,
    on_this_chip,
    one_of,
    require,
    require_rank,
    require_shape,
)
from torch_npu._ops.quant.codec import decode, empty_codes, encode, encode_quant_param, require_packable, unpacked_shape
from torch_npu._ops.quant.dtypes import (
    BYTE_FLOAT_KINDS,
    FLOAT_KINDS,
    HALF_KINDS,
    INT_KINDS,
    DType,
    is_dtype,
    limit_kind,
    operand_kind,
    require_kind,
    resolve,
    storage_dtype,
)
from torch_npu._ops.quant.limits import (
    FLOATS_ON_CHIP,
    HAS_NARROW_FLOATS,
    is_nz,
    limit_absent,
    limit_contiguous,
    limit_not_nz,
    limit_target,
)
from torch_npu._ops.registry import fused
from torch_npu._ops.tiles import tiles

_TAKES_ANY_FLOAT_SCALE = PerChip(False, A5=True)
_FLOAT_SCALES = PerChip[tuple[torch.dtype, ...]]((torch.float32, torch.bfloat16), INFERENCE_310P=(torch.float32,))
_SCALES_ROWS = PerChip(True, INFERENCE_310P=False)
_RESTORED_KINDS = PerChip[tuple[DType, ...]](HALF_KINDS, A5=FLOAT_KINDS, INFERENCE_310P=(DType.float16,))


def quantize(x: Tensor, scale: Tensor, offset: Tensor | None, kind: DType, *, divide: bool) -> Tensor:
    """`x / scale + offset`, or `x * scale + offset`, in float32 and then as `kind`. The parameters broadcast."""
    codes = empty_codes(x, kind)
    parameters = [p.float()[(None,) * (x.dim() - p.dim())] for p in (scale, offset) if p is not None]
    for tile, out, factor, *shift in tiles(x, codes, *parameters, along=range(x.dim() - 1)):
        wide = tile.float() / factor if divide else tile.float() * factor
        out.copy_(encode(wide.add_(shift[0]) if shift else wide, kind))
    return codes


def _shape_along(argument: str, values: Tensor, shape: Sequence[int], axis: int) -> list[int]:
    """How one value, or one for each index of `axis`, broadcasts against `shape`."""
    if values.numel() == 1:
        return []
    require(-len(shape) <= axis < len(shape), "axis", f"be a dimension of shape {list(shape)}", axis)
    sizes = [1] * len(shape)
    sizes[axis] = shape[axis]
    require_shape(argument, values, *dict.fromkeys([(1,), (shape[axis],), tuple(sizes)]))
    return sizes


@fused(
    "npu_quantize(Tensor self, Tensor scales, Tensor? zero_points, int dtype, int axis=1, bool div_mode=True) -> Tensor"
)
class Quantize(FusedCall):
    input: Tensor
    scales: Tensor
    zero_points: Tensor | None
    dtype: int
    axis: int
    div_mode: bool

    @cached_property
    def kind(self) -> DType:
        kind = resolve("dtype", self.dtype)
        return DType.int4 if kind is DType.int32 and not self.div_mode else kind

    def shape_of(self, argument: str, values: Tensor) -> list[int]:
        return _shape_along(argument, values, self.input.shape, self.axis if self.div_mode else min(self.axis, -1))

    def check(self) -> None:
        limit_dtype("self", self.input, FLOATS_ON_CHIP.here)
        if self.div_mode:
            self.check_division()
        else:
            self.check_product()
        self.shape_of("scales", self.scales)
        if self.zero_points is not None:
            self.shape_of("zero_points", self.zero_points)

    def check_division(self) -> None:
        integers = (DType.int8, DType.uint8, DType.int32)
        if self.kind not in (kinds := (*integers, *BYTE_FLOAT_KINDS)):
            text = "Param (dtype) must be Int8, UInt8, Int32, HiFloat8, Float8_e4m3fn, Float8_e5m2"
            require(False, "dtype", f"be {one_of(kinds)}", self.kind, Code.TYPE, upstream=text)
        limit_target("dtype", self.kind, integers)
        if not _TAKES_ANY_FLOAT_SCALE.here:
            limit_dtype("scales", self.scales, _FLOAT_SCALES.here)
            offsets = (torch.int8, torch.uint8, torch.int32, *_FLOAT_SCALES.here[1:])
            limit_dtype("zero_points", self.zero_points, offsets)

    def check_product(self) -> None:
        x, scales, zero_points, axis = self.input, self.scales, self.zero_points, self.axis
        limit_target("dtype", self.kind, INT_KINDS)
        require_packable(x.shape, self.kind, "Input shape last dim must be divded by 8")
        others = (torch.float32,) * _TAKES_ANY_FLOAT_SCALE.here
        limit_dtype("scales", scales, FLOATS if x.dtype is torch.float32 else (x.dtype, *others))
        if zero_points is not None:
            limit_dtype("zero_points", zero_points, [scales.dtype])
            limit(zero_points.shape == scales.shape, "zero_points", "have the shape of scales", zero_points.shape)
        limit(axis >= -2, "axis", "be -2 or more when div_mode is False", axis)
        if axis == -2 and not _SCALES_ROWS.here:
            limit(False, "axis", f"be the last dimension {on_this_chip()}", axis)
        if is_nz(x) and not HAS_NARROW_FLOATS.here:
            limit_dtype("a FRACTAL_NZ input", x, [torch.float32])
            limit_kind("dtype", self.kind, [DType.int4], "for a FRACTAL_NZ input")
            limit_absent("for a FRACTAL_NZ input", zero_points=zero_points)
            fits = x.dim() == 3 and x.shape[1] % 256 == 0
            limit(fits, "a FRACTAL_NZ input", "have shape [e, k, n], with k a multiple of 256", x.shape)

    def shapes(self) -> Tensor:
        return empty_codes(self.input, self.kind)

    def compute(self) -> Tensor:
        scale, offset = self.scales.reshape(self.shape_of("scales", self.scales)), self.zero_points
        offset = None if offset is None else offset.reshape(self.shape_of("zero_points", offset))
        return quantize(self.input, scale, offset, self.kind, divide=self.div_mode)


@fused(
    "npu_anti_quant(Tensor x, Tensor scale, *, Tensor? offset=None, int? dst_dtype=None, int? src_dtype=None)"
    " -> Tensor",
    chips=INFERENCE_AND_LATER,
)
class AntiQuant(FusedCall):
    x: Tensor
    scale: Tensor
    offset: Tensor | None
    dst_dtype: int | None
    src_dtype: int | None

    @cached_property
    def source(self) -> DType:
        x = self.x
        fits = x.dtype in (torch.int8, torch.int32, torch.uint8, *FP8)
        text = "Input x must be int8, int32, hifloat8, float8_e5m2 or float8_e4m3fn "
        require(
            fits, "x", "have dtype int8, int32 (int4), uint8 (hifloat8) or float8", x.dtype, Code.TYPE, upstream=text
        )
        fits, text = x.dim() > 0 or x.dtype is not torch.int32, "No supported for x is scalar when x dtype is int32 "
        require(fits, "x", "have a dimension to unpack int4 along", x.shape, Code.TYPE, upstream=text)
        return DType.hifloat8 if x.dtype is torch.uint8 else operand_kind("x", x)

    @cached_property
    def target(self) -> DType:
        fits, text = self.dst_dtype is None or is_dtype(self.dst_dtype), "Input dst_type must be valid, but got "
        require(fits, "dst_dtype", "be a dtype", self.dst_dtype, Code.TYPE, upstream=text + "UNKNOWN_SCALAR")
        target = resolve("dst_dtype", self.dst_dtype, DType.float16)
        require_kind("dst_dtype", target, FLOAT_KINDS)
        return target

    def check(self) -> None:
        x, scale, kind = self.x, self.scale, self.source
        if (declared := resolve("src_dtype", self.src_dtype, kind)) is not kind:
            text = "is int32, src_dtype must be int4 " if kind is DType.int4 else "must match src_dtype "
            argument = f"src_dtype, for x of {x.dtype},"
            require(False, argument, f"be {kind}", declared, Code.TYPE, upstream=f"The datatype of x {text}")
        limit_target("x", kind, INT_KINDS)
        limit_kind("dst_dtype", self.target, _RESTORED_KINDS.here)
        limit_rank("x", x)
        limit_not_nz(x=x)
        if kind in BYTE_FLOAT_KINDS:
            text = "When x datatype is hifloat8, float8_e5m2 or float8_e4m3fn, scale_dtype and offset_dtype is only "
            text += "support float "
            limit(scale.dtype is torch.float32, "scale", "have dtype float32", scale.dtype, Code.TYPE, upstream=text)
        limit_dtype("scale", scale, _FLOAT_SCALES.here)
        limit_dtype("offset", self.offset, [scale.dtype])
        require_shape("offset", self.offset, scale.shape)
        _shape_along("scale", scale, unpacked_shape(x, kind, -1), -1)
        limit(scale.dim() == 1, "scale", "have 1 dimension", scale.shape)

    def shapes(self) -> Tensor:
        return self.x.new_empty(unpacked_shape(self.x, self.source, -1), dtype=storage_dtype(self.target))

    def compute(self) -> Tensor:
        result, offset = self.shapes(), self.offset
        factor = self.scale.reshape(_shape_along("scale", self.scale, result.shape, -1)).float()
        for tile, out in tiles(self.x, result, along=range(self.x.dim() - 1)):
            wide = decode(tile, self.source, -1).float()
            out.copy_((wide if offset is None else wide + offset.reshape(factor.shape)) * factor)
        return result


@fused(
    "npu_trans_quant_param(Tensor scale, Tensor? offset=None, int? round_mode=0) -> Tensor", chips=INFERENCE_AND_LATER
)
def npu_trans_quant_param(scale: Tensor, offset: Tensor | None, round_mode: int | None) -> Tensor:
    text = f"round_mode must be 0 or 1. but now is {round_mode}"
    require(round_mode in (None, 0, 1), "round_mode", "be 0 or 1", round_mode, None, upstream=text)
    require_rank("scale", scale, 1, 2)
    limit_not_empty(scale=scale)
    limit_dtype("scale", scale, [torch.float32])
    limit_dtype("offset", offset, [torch.float32])
    limit_contiguous(scale=scale, offset=offset)
    if offset is not None:
        limit_not_empty(offset=offset)
        limit(scale.dim() == 1 or scale.shape[0] == 1, "scale", "have one row when offset is given", scale.shape)
        if scale.shape == (1,):
            require_rank("offset", offset, 1)
        else:
            require_shape("offset", offset, (1,), *([scale.shape] * (scale.dim() - 1)), scale.shape[-1:])
        offset = offset.float()
    return encode_quant_param(scale.float(), offset, round_to_nearest=round_mode == 1)


@fused(
    "npu_dequant_bias(Tensor x, Tensor weight_scale, Tensor? activation_scale, Tensor? bias, *,"
    " ScalarType? output_dtype=None) -> Tensor",
    chips=A2_AND_LATER,
)
def npu_dequant_bias(
    x: Tensor,
    weight_scale: Tensor,
    activation_scale: Tensor | None,
    bias: Tensor | None,
    *,
    output_dtype: torch.dtype | None,
) -> Tensor:
    """As in the matmuls, an integer bias joins the sum, and a float one the scaled result."""
    dtype, text = output_dtype or torch.float16, "The dtype should be half or bfloat16"
    require(dtype in HALF, "output_dtype", "be float16 or bfloat16", dtype, upstream=text)
    require_rank("x", x, 2)
    require_shape("weight_scale", weight_scale, x.shape[1:])
    require_shape("activation_scale", activation_scale, x.shape[:1])
    require_shape("bias", bias, x.shape[1:])
    limit_dtype("x", x, [torch.int32])
    if bias is not None and not bias.is_floating_point():
        x, bias = x + bias, None
    y = x.float() * weight_scale
    y = y if activation_scale is None else y.mul_(activation_scale[:, None])
    return (y if bias is None else y.add_(bias)).to(dtype)


@fused("_npu_quantize_per_tensor(Tensor x, Tensor scale, Tensor zero_point, Tensor(a!) y) -> ()", namespace="atb")
class AtbQuantize(FusedCall):
    """Despite the name, the parameters broadcast. An empty `zero_point` stands for none."""

    x: Tensor
    scale: Tensor
    zero_point: Tensor
    y: Tensor

    def check(self) -> None:
        x = self.x
        for name, tensor in (("x", x), ("scale", self.scale), ("zero_point", self.zero_point)):
            text = f"ATB tensor supports at most 8 dimensions, but got {tensor.dim()}"
            require(tensor.dim() <= 8, name, "have at most 8 dimensions", tensor.shape, None, upstream=text)
            if name == "scale" or tensor.numel():
                require(broadcasts_to(tensor.shape, x.shape), name, f"broadcast to shape {list(x.shape)}", tensor.shape)
        require_shape("y", self.y, x.shape)
        require(self.y.dtype is torch.int8, "y", "have dtype int8", self.y.dtype)

    def shapes(self) -> None:
        return None

    def compute(self) -> None:
        # Upstream's test rounds before it adds the zero point, which settles ties otherwise.
        steps = (self.x.float() / self.scale).round_()
        self.y.copy_(encode(steps.add_(self.zero_point) if self.zero_point.numel() else steps, DType.int8))
