"""Ops on tensors that are already in MX blocks: restoring them, and laying out a weight for the matmuls."""

from functools import cached_property

from torch import Tensor

from torch_npu._card.chips import ONLY_950
from torch_npu._card.errors import Code
from torch_npu._card.formats import Format
from torch_npu._core import native
from torch_npu._ops.call import FusedCall
from torch_npu._ops.checks import require
from torch_npu._ops.quant import mx
from torch_npu._ops.quant.codec import decode, swaps_dims, unpacked_shape
from torch_npu._ops.quant.dtypes import FLOAT_KINDS, FP4_KINDS, MX_KINDS, DType, require_kind, resolve, storage_dtype
from torch_npu._ops.quant.limits import limit_contiguous
from torch_npu._ops.registry import fused


@fused(
    "npu_anti_mx_quant(Tensor x, Tensor mxscale, *, int? axis=-1, int? dst_type=15, int? src_type=292) -> Tensor",
    chips=ONLY_950,
)
class AntiMxQuant(FusedCall):
    x: Tensor
    mxscale: Tensor
    axis: int | None
    dst_type: int | None
    src_type: int | None

    @cached_property
    def kinds(self) -> tuple[DType, DType]:
        source = resolve("src_type", self.src_type, DType.float4_e2m1fn_x2)
        return source, resolve("dst_type", self.dst_type, DType.bfloat16)

    def check(self) -> None:
        x, (source, target), axis = self.x, self.kinds, -1 if self.axis is None else self.axis
        for name, tensor, least in (("x", x, 1), ("mxscale", self.mxscale, 2)):
            text = f"{name.capitalize()} dimNum should be between {least} and {least + 6}, got {tensor.dim()}"
            fits = least <= tensor.dim() <= least + 6
            require(fits, name, f"have {least} to {least + 6} dimensions", tensor.shape, Code.VALUE, upstream=text)
        text = "Param (axis) is out of x dimension range" * (not -x.dim() <= axis < x.dim())
        require(axis in (-1, x.dim() - 1), "axis", "be the last dimension", axis, upstream=text)
        require_kind("src_type", source, MX_KINDS)
        require_kind("dst_type", target, FLOAT_KINDS)
        text = "For float8, x dtype must be same as src_type, please check"
        if source in FP4_KINDS:
            text = "When src_type is float4, x dtype must be uint8"
            limit_contiguous(x=x)
        require(x.dtype is storage_dtype(source), "x", f"hold {source}", x.dtype, upstream=text)
        mx.require_scale("mxscale", self.mxscale, unpacked_shape(x, source, -1))

    def shapes(self) -> Tensor:
        return self.x.new_empty(unpacked_shape(self.x, self.kinds[0], -1), dtype=storage_dtype(self.kinds[1]))

    def compute(self) -> Tensor:
        return self.shapes().copy_(mx.dequantize(decode(self.x, self.kinds[0], -1), self.mxscale))


@fused(
    "npu_weight_quant_preprocess(Tensor weight, Tensor weight_scale, int x_dtype, int weight_dtype,"
    " int weight_scale_dtype, Tensor? weight_offset=None, Tensor? bias=None, int? x_scale_dtype=None,"
    " int? k_group_size=0) -> (Tensor, Tensor, Tensor, Tensor)",
    chips=ONLY_950,
    on_host=False,
)
class WeightQuantPreprocess(FusedCall):
    """Copies its tensors, and gives the weight the format that the matmuls of fp8 by fp4 want."""

    weight: Tensor
    weight_scale: Tensor
    x_dtype: int
    weight_dtype: int
    weight_scale_dtype: int
    weight_offset: Tensor | None
    bias: Tensor | None
    x_scale_dtype: int | None
    k_group_size: int | None

    def check(self) -> None:
        numbers = self.x_dtype, self.weight_dtype, self.x_scale_dtype, self.weight_scale_dtype
        kinds, rank = [resolve("each dtype", number) for number in numbers], self.weight.dim()
        fits = kinds == [DType.float8_e4m3fn, DType.float4_e2m1fn_x2, *[DType.float8_e8m0fnu] * 2] and rank in (2, 3)
        needed = "be float8_e4m3fn by float4_e2m1fn_x2 in 2 or 3 dimensions, both with e8m0 scales"
        require(fits, "the product", needed, ", ".join(map(str, kinds)), upstream="Unsupported data flow combination.")
        scale = self.weight_scale
        text = f"Input weight scale tensor should be {rank + 1}D, but got {scale.dim()}"
        require(scale.dim() == rank + 1, "weight_scale", f"have {rank + 1} dimensions", scale.shape, upstream=text)
        for name, tensor in (("weight", self.weight), ("weight_scale", scale)):
            text = f"Input {name.replace('_', ' ')} tensor should be transposed, please check input."
            fits = swaps_dims(tensor, rank - 2) is not False
            require(fits, name, "be a transposed view", f"strides {tensor.stride()}", upstream=text)

    def shapes(self) -> tuple[Tensor | None, ...]:
        dims = self.weight.dim() - 2, self.weight.dim() - 1
        turned = (x.new_empty(x.transpose(*dims).shape).transpose(*dims) for x in (self.weight, self.weight_scale))
        return *turned, *(None if x is None else x.new_empty(x.shape) for x in (self.weight_offset, self.bias))

    def compute(self) -> tuple[Tensor | None, ...]:
        results, sources = self.shapes(), (self.weight, self.weight_scale, self.weight_offset, self.bias)
        for result, source in zip(results, sources, strict=True):
            if result is not None and source is not None:
                result.copy_(source)
        assert results[0] is not None
        native.set_format(results[0], Format.FRACTAL_NZ_C0_16)
        return results
