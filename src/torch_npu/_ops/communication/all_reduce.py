"""A row-parallel linear layer: each rank's product, summed over the ranks."""

from functools import cached_property

import torch
from torch import Tensor

from torch_npu._aten import wide
from torch_npu._card.chips import Family
from torch_npu._card.dtypes import HALF, SCALE_WORDS
from torch_npu._card.errors import Code
from torch_npu._card.per_chip import PerChip
from torch_npu._card.units import ceil_div
from torch_npu._ops.call import FusedCall
from torch_npu._ops.checks import HAS_PAGE_LIMITS, limit, limit_dtype, not_emulated, require, require_shape, required
from torch_npu._ops.communication.product import (
    FLOAT8_BIAS,
    Factor,
    check_product,
    float_dtype,
    limit_common,
    product,
    product_shape,
)
from torch_npu._ops.communication.ranks import Ranks
from torch_npu._ops.quant.scaling import spread
from torch_npu._ops.registry import fused

_QUANTIZED_TRANSFER = "quantised communication (comm_quant_scale_1, comm_quant_scale_2, comm_quant_mode)"
_SPELLING_OF_VALID = PerChip("valid", A5="vaild")


@fused(
    "npu_mm_all_reduce_base(Tensor x1, Tensor x2, str hcom, *, str reduce_op='sum', Tensor? bias=None,"
    " Tensor? antiquant_scale=None, Tensor? antiquant_offset=None, Tensor? x3=None, Tensor? dequant_scale=None,"
    " Tensor? pertoken_scale=None, Tensor? comm_quant_scale_1=None, Tensor? comm_quant_scale_2=None,"
    " int antiquant_group_size=0, int comm_turn=0, int[]? group_sizes=None, int? y_dtype=None, int? x1_dtype=None,"
    " int? x2_dtype=None, int? dequant_scale_dtype=None, int? pertoken_scale_dtype=None, int comm_quant_mode=0,"
    " str? comm_mode=None) -> Tensor",
    chips=(Family.A2, Family.A5),
    missing=(_QUANTIZED_TRANSFER, FLOAT8_BIAS),
    needs_values="the ranks agree",
)
class MatmulAllReduce(FusedCall):
    x1: Tensor
    x2: Tensor
    hcom: str
    reduce_op: str
    bias: Tensor | None
    antiquant_scale: Tensor | None
    antiquant_offset: Tensor | None
    x3: Tensor | None
    dequant_scale: Tensor | None
    pertoken_scale: Tensor | None
    comm_quant_scale_1: Tensor | None
    comm_quant_scale_2: Tensor | None
    antiquant_group_size: int
    comm_turn: int
    group_sizes: list[int] | None
    y_dtype: int | None
    x1_dtype: int | None
    x2_dtype: int | None
    dequant_scale_dtype: int | None
    pertoken_scale_dtype: int | None
    comm_quant_mode: int
    comm_mode: str | None

    @cached_property
    def factors(self) -> tuple[Factor, Factor]:
        x1, scale = self.x1, self.pertoken_scale
        require(x1.dim() >= 2, "x1", "have 2 or 3 dimensions", x1.shape)
        if scale is not None and x1.dim() > 2 and scale.dim() > 1 and scale.shape[:2] == x1.shape[:2]:
            scale = scale.flatten(0, 1)
        return (
            Factor("x1", x1.flatten(0, -2), "pertoken_scale", scale, self.x1_dtype, self.pertoken_scale_dtype),
            Factor("x2", self.x2, "dequant_scale", self.dequant_scale, self.x2_dtype, self.dequant_scale_dtype),
        )

    def _dtype(self) -> torch.dtype:
        a, b = self.factors
        if not a.is_quantized:
            return self.x1.dtype
        if self.x1.dtype is torch.int8 and a.declared is None:
            return torch.bfloat16 if b.scale is not None and b.scale.dtype is torch.bfloat16 else torch.float16
        text = "input dtype is fp8 or fp4, but no input y_dtype"
        require(self.y_dtype is not None, "y_dtype", "be given for 8-bit and 4-bit floats", None, upstream=text)
        return float_dtype("y_dtype", self.y_dtype or 0)

    def check(self) -> None:
        (a, b), x1, x2 = self.factors, self.x1, self.x2
        text = f"x2 needs to be 2D, but got: {x2.dim()}D"
        require(x2.dim() == 2, "x2", "have 2 dimensions", x2.shape, Code.VALUE, upstream=text)
        depth, text = a.shape[1], f"K of x1 and x2 should be same, but they are x1_k: {x1.shape[-1]}, x2_k: {len(x2)}"
        needed = f"have as many rows as x1 has columns, {depth}"
        require(depth == b.shape[0], "x2", needed, b.shape, Code.VALUE, upstream=text)
        text = f"when neither dtype of x1 or dtype of x2 is {_SPELLING_OF_VALID.here}. "
        require(
            b.is_quantized or not a.is_quantized, "x2", "be quantised, as x1 is", x2.dtype, Code.TYPE, upstream=text
        )
        dtype, ranks = self._dtype(), Ranks("hcom", self.hcom)
        limit_common(a, self.comm_turn, self.reduce_op)
        limit(x1.dim() <= 3, "x1", "have 2 or 3 dimensions", x1.shape)
        if self.x3 is not None:
            shape, own = [*x1.shape[:-1], b.shape[1]], list(self.x3.shape)
            text = f"x3 with shape {own} doesn't match the output shape {shape}"
            require(own == shape, "x3", f"have shape {shape}", self.x3.shape, upstream=text)
            limit_dtype("x3", self.x3, [dtype])
        if HAS_PAGE_LIMITS.here:
            self._limit_on_a2(ranks.size)
        if self.comm_quant_mode or self.comm_quant_scale_1 is not None or self.comm_quant_scale_2 is not None:
            not_emulated(_QUANTIZED_TRANSFER)
        if b.is_quantized and not a.is_quantized:
            self._check_quantized_weight()
            return
        is_absent = self.antiquant_scale is None and self.antiquant_offset is None
        require(is_absent, "antiquant_scale and antiquant_offset", "be None unless x2 alone is quantised", "a tensor")
        check_product(a, b, self.bias, self.group_sizes)

    def _limit_on_a2(self, ranks: int) -> None:
        a, b = self.factors
        limit(ranks in (1, 2, 4, 8), "hcom", "name a group of 1, 2, 4 or 8 ranks", ranks)
        for factor in (a, b):
            limit(factor.matrix.numel(), factor.name, "not be empty", factor.matrix.shape)
        if b.is_quantized:
            limit_dtype("x2", b.matrix, [torch.int8])
            is_transposed = a.is_quantized and b.matrix.stride(0) == 1
            sizes = b.shape[:1] if is_transposed else b.shape
            limit(max(sizes) <= 65535, "x2", "have at most 65535 rows and columns", b.matrix.shape)
        if a.is_quantized:
            limit_dtype("bias", self.bias, [torch.int32])
            for_float16 = SCALE_WORDS if a.scale is None else (torch.float32,)
            limit_dtype("dequant_scale", b.scale, (*for_float16, torch.bfloat16))
            if a.scale is not None:
                limit(
                    a.scale.shape == (len(a.matrix),), "pertoken_scale", "have one entry for each token", a.scale.shape
                )

    def _check_quantized_weight(self) -> None:
        (a, b), group, offset = self.factors, self.antiquant_group_size, self.antiquant_offset
        depth, columns = b.operand.shape
        for factor in (a, b):
            require(factor.scale is None, factor.scale_name, "be None unless both matrices are quantised", "a tensor")
        scale = required("antiquant_scale", self.antiquant_scale, "when x2 alone is quantised")
        limit_dtype("x1", a.matrix, HALF)
        for name, tensor in (("antiquant_scale", scale), ("antiquant_offset", offset), ("bias", self.bias)):
            limit_dtype(name, tensor, [a.matrix.dtype])
        require(group >= 0, "antiquant_group_size", "not be negative", group)
        needed = f"be 0, or a multiple of 32 below {depth}"
        limit(group % 32 == 0 and group < depth, "antiquant_group_size", needed, group)
        shapes = [(ceil_div(depth, group), columns)] if group else [(1,), (columns,), (1, columns)]
        require_shape("antiquant_scale", scale, *shapes)
        require_shape("antiquant_offset", offset, scale.shape)
        require_shape("bias", self.bias, (columns,))

    def shapes(self) -> Tensor:
        return self.x1.new_empty((*self.x1.shape[:-1], product_shape(*self.factors)[1]), dtype=self._dtype())

    def compute(self) -> Tensor:
        (a, b), result, group = self.factors, self.shapes(), self.antiquant_group_size

        def for_each_row(values: Tensor) -> Tensor:
            return spread(values, 0, group, b.shape[0]) if group else values

        if self.antiquant_scale is not None:
            weight = b.operand.values().to(a.matrix.dtype)
            if self.antiquant_offset is not None:
                weight += for_each_row(self.antiquant_offset)
            partial = wide.matmul(a.matrix, weight.mul_(for_each_row(self.antiquant_scale)), torch.float32)
            partial = partial if self.bias is None else partial.add_(self.bias)
        else:
            partial = product(a, b, self.bias, self.group_sizes)
        partial = partial.view(result.shape)
        return result.copy_(Ranks("hcom", self.hcom).sum(partial if self.x3 is None else partial.add_(self.x3)))
