"""MX fp4 under a second, float32 scale for every 512 elements: the quantiser and the matmul."""

import torch
from torch import Tensor

from torch_npu._card.chips import ONLY_950
from torch_npu._card.dtypes import HALF
from torch_npu._card.units import ceil_div
from torch_npu._ops.call import FusedCall
from torch_npu._ops.checks import limit_dtype, limit_not_empty, limit_rank, require, require_shape
from torch_npu._ops.quant import mx
from torch_npu._ops.quant.codec import LARGEST, decode, require_packable
from torch_npu._ops.quant.dtypes import FLOAT_KINDS, DType, require_kind, resolve, storage_dtype
from torch_npu._ops.quant.limits import limit_nz
from torch_npu._ops.quant.microscaling import Recipe
from torch_npu._ops.quant.scaled_product import sum_over_groups
from torch_npu._ops.quant.scaling import divide, join_blocks, largest_magnitude, split_blocks
from torch_npu._ops.registry import fused

_FP4 = DType.float4_e2m1fn_x2
_COARSE_BLOCK = 512


@fused(
    'npu_dynamic_dual_level_mx_quant(Tensor input, *, Tensor? smooth_scale=None, str round_mode="rint")'
    " -> (Tensor, Tensor, Tensor)",
    chips=ONLY_950,
)
class DynamicDualLevelMxQuant(FusedCall):
    input: Tensor
    smooth_scale: Tensor | None
    round_mode: str

    def check(self) -> None:
        x, text = self.input, "The last dim input shape must be divisible by 2 if output dtype is torch_npu.float4_e2m1"
        require_packable(x.shape, _FP4, text)
        require(self.smooth_scale is None, "smooth_scale", "be None, as the card does not take one yet", "a tensor")
        Recipe(_FP4, self.round_mode).check()
        limit_rank("input", x, 7)
        limit_dtype("input", x, HALF)
        limit_not_empty(input=x)

    def shapes(self) -> tuple[Tensor, Tensor, Tensor]:
        x, (codes, fine) = self.input, Recipe(_FP4).empty(self.input)
        return codes, x.new_empty((*x.shape[:-1], ceil_div(x.shape[-1], _COARSE_BLOCK)), dtype=torch.float32), fine

    def compute(self) -> tuple[Tensor, Tensor, Tensor]:
        x, last = self.input, self.input.dim() - 1
        blocks = split_blocks(x, last, _COARSE_BLOCK)
        coarse = largest_magnitude(blocks) / LARGEST[_FP4]
        scaled = join_blocks(divide(blocks, coarse).to(x.dtype), last, x.shape[-1])
        codes, fine = Recipe(_FP4, self.round_mode).apply(scaled)
        return codes, coarse.squeeze(-1), fine


@fused(
    "npu_dual_level_quant_matmul(Tensor x1, Tensor x2, Tensor x1_level0_scale, Tensor x2_level0_scale,"
    " Tensor x1_level1_scale, Tensor x2_level1_scale, *, Tensor? bias=None, int output_dtype=15) -> Tensor",
    chips=ONLY_950,
)
class DualLevelQuantMatmul(FusedCall):
    """`x2` and its MX scales have a row for each column of the result. Its float32 scales have a column for each."""

    x1: Tensor
    x2: Tensor
    x1_level0_scale: Tensor
    x2_level0_scale: Tensor
    x1_level1_scale: Tensor
    x2_level1_scale: Tensor
    bias: Tensor | None
    output_dtype: int

    def check(self) -> None:
        for name, x in (("x1", self.x1), ("x2", self.x2)):
            text = f"The shape dimension of {name} is only supported to be 2, but it is {x.dim()}"
            require(x.dim() == 2, name, "have 2 dimensions", x.shape, upstream=text)
            require(x.itemsize == 1, name, "hold two fp4 in each byte", x.dtype)
        limit_nz("x2", self.x2, "x2 only supports NZ format.")
        m, n, k, depth = len(self.x1), len(self.x2), 2 * self.x1.shape[1], 2 * self.x2.shape[1]
        text = f"The k of x1 and x2 should be equal. but x1_k_dim is {k}, x2_k_dim is {depth}"
        require(k == depth, "x2", "have as many columns as x1", self.x2.shape, upstream=text)
        require_shape("x1_level0_scale", self.x1_level0_scale, (m, ceil_div(k, _COARSE_BLOCK)))
        require_shape("x2_level0_scale", self.x2_level0_scale, (ceil_div(k, _COARSE_BLOCK), n))
        mx.require_scale("x1_level1_scale", self.x1_level1_scale, (m, k))
        mx.require_scale("x2_level1_scale", self.x2_level1_scale, (n, k))
        require_shape("bias", self.bias, (n,))
        require_kind("output_dtype", resolve("output_dtype", self.output_dtype), FLOAT_KINDS)

    def shapes(self) -> Tensor:
        dtype = storage_dtype(resolve("output_dtype", self.output_dtype))
        return self.x1.new_empty((self.x1.shape[0], self.x2.shape[0]), dtype=dtype)

    def compute(self) -> Tensor:
        a = mx.dequantize(decode(self.x1, _FP4, -1), self.x1_level1_scale)
        b = mx.dequantize(decode(self.x2, _FP4, -1), self.x2_level1_scale).t()
        y = sum_over_groups(a, b, _COARSE_BLOCK, self.x2_level0_scale, self.x1_level0_scale)
        return self.shapes().copy_(y if self.bias is None else y.add_(self.bias))
