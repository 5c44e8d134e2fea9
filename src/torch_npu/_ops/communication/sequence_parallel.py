"""The two linear layers of sequence parallelism: gather the tokens and multiply, or multiply and scatter the sums."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from torch_npu._card.chips import A2_AND_LATER
from torch_npu._card.dtypes import HALF
from torch_npu._card.per_chip import PerChip
from torch_npu._ops.cache.pages import has_nz_format
from torch_npu._ops.call import FusedCall
from torch_npu._ops.checks import HAS_PAGE_LIMITS, limit, limit_dtype, not_emulated, on_this_chip, require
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
from torch_npu._ops.registry import fused

_WORLD_SIZES = PerChip([2, 4, 8], A3=[2, 4, 8, 16, 32], A5=[2, 4, 8, 16, 32, 64])
_OUTPUT_OPTIONS = ("quant_scale", "block_size", "amax_output")
_UNEQUAL_SCALES = "a per-tensor x1_scale that differs between ranks"
_VALUES = "a bias of zeros, and that the ranks agree"


class _Linear(FusedCall):
    is_quant_version = False
    default_mode = "ai_cpu"

    input: Tensor
    x2: Tensor
    hcom: str
    world_size: int
    bias: Tensor | None
    x1_scale: Tensor | None
    x2_scale: Tensor | None
    comm_turn: int
    comm_mode: str | None
    reduce_op: str = "sum"
    gather_output: bool = True
    output_dtype: torch.dtype | None = None
    quant_scale: Tensor | None = None
    block_size: int = 0
    amax_output: bool = False
    group_sizes: list[int] | None = None
    y_dtype: int | None = None
    x1_dtype: int | None = None
    x2_dtype: int | None = None
    x1_scale_dtype: int | None = None
    x2_scale_dtype: int | None = None

    @cached_property
    def factors(self) -> tuple[Factor, Factor]:
        x1, x2 = self.input, self.x2
        text = f"Both inputs of mm are required to be 2D, but the actual inputs are {x1.dim()}D and {x2.dim()}D."
        for name, matrix in (("x1", x1), ("x2", x2)):
            require(matrix.dim() == 2, name, "have 2 dimensions", matrix.shape, upstream=text)
        require(self.world_size > 0, "world_size", "be positive", self.world_size)
        a = Factor("x1", x1, "x1_scale", self.x1_scale, self.x1_dtype, self.x1_scale_dtype)
        b = Factor("x2", x2, "x2_scale", self.x2_scale, self.x2_dtype, self.x2_scale_dtype)
        if (depth := a.shape[1]) != b.shape[0]:
            text = (
                "The K-axis in the two inputs of Matmul must be equal, but in reality, the K-axis of x1 is"
                f" {x1.shape[1]} and the K-axis of x2 is {x2.shape[0]}."
            )
            require(False, "x2", f"have as many rows as x1 has columns, {depth}", b.shape, upstream=text)
        return a, b

    def result_dtype(self) -> torch.dtype:
        a, b = self.factors
        if not self.is_quant_version:
            if b.scale is None:
                return a.matrix.dtype
            return torch.float16 if b.scale.dtype is torch.int64 else self.output_dtype or torch.bfloat16
        if self.y_dtype is None:
            require(not a.is_quantized, "y_dtype", "be given for quantised matrices", None)
            return a.matrix.dtype
        dtype = float_dtype("y_dtype", self.y_dtype)
        limit(a.is_quantized or dtype == a.matrix.dtype, "y_dtype", "be the same as input dtype", dtype)
        return dtype

    def check(self) -> None:
        (a, b), size, sizes = self.factors, self.world_size, _WORLD_SIZES.here
        dtype, mode = self.result_dtype(), self.comm_mode or self.default_mode
        Ranks("hcom", self.hcom, ("world_size", size))
        limit_common(a, self.comm_turn, self.reduce_op)
        limit(size in sizes, "world_size", f"be one of {sizes} {on_this_chip()}", size)
        given = self.quant_scale is not None, self.block_size, self.amax_output
        for name, is_given in zip(_OUTPUT_OPTIONS, given, strict=True):
            if is_given:
                not_emulated(name)
        if HAS_PAGE_LIMITS.here:
            limit(mode in ("ai_cpu", "aiv"), "comm_mode", "be 'ai_cpu' or 'aiv'", mode)
            if mode == "ai_cpu":
                text = "When comm_mode is ai_cpu, quantization not supported."
                limit(not a.is_quantized, "comm_mode", "be 'aiv' for quantised matrices", mode, upstream=text)
                limit(not has_nz_format(b.matrix), "comm_mode", "be 'aiv' for x2 in the NZ format", mode)
            limit(mode != "aiv" or self.gather_output, "gather_output", "be True with comm_mode 'aiv'", False)
            limit(256 <= a.shape[1] < 65535, "x1", "have from 256 to 65534 columns", a.matrix.shape)
            limit_dtype("x2_scale", b.scale, (torch.float32, torch.int64))
            limit(dtype in HALF or not a.is_quantized, "the result's dtype", "be float16 or bfloat16", dtype)
        check_product(a, b, self.bias, self.group_sizes)

    def limit_bias(self) -> None:
        if self.bias is not None and HAS_PAGE_LIMITS.here:
            limit(not self.bias.any(), "bias", "be None or zeros", "other values")


@fused(
    "npu_all_gather_base_mm(Tensor self, Tensor x2, str hcom, int world_size, *, Tensor? bias=None,"
    " Tensor? x1_scale=None, Tensor? x2_scale=None, int gather_index=0, bool gather_output=True, int comm_turn=0,"
    " ScalarType? output_dtype=None, str? comm_mode=None) -> (Tensor, Tensor)",
    chips=A2_AND_LATER,
    missing=(FLOAT8_BIAS, _UNEQUAL_SCALES),
    needs_values=_VALUES,
)
class GatherMatmul(_Linear):
    gather_index: int

    def check(self) -> None:
        require(self.gather_index == 0, "gather_index", "be 0", self.gather_index)
        super().check()

    def _empty_result(self) -> Tensor:
        rows, columns = product_shape(*self.factors)
        return self.input.new_empty((rows * self.world_size, columns), dtype=self.result_dtype())

    def shapes(self) -> Any:
        x1, result = self.input, self._empty_result()
        return result, x1.new_empty((result.shape[0], x1.shape[1]) if self.gather_output else 0)

    def compute(self) -> Any:
        self.limit_bias()
        (a, b), ranks, result = self.factors, Ranks("hcom", self.hcom), self._empty_result()
        gathered = ranks.gather(a.matrix)
        if a.scale is None:
            result.copy_(product(a._replace(matrix=gathered.flatten(0, 1)), b, self.bias, self.group_sizes))
        else:
            scales = ranks.gather(a.scale)
            if a.scale.shape == (1,) and len(a.matrix) > 1 and (scales != a.scale).any():
                not_emulated(_UNEQUAL_SCALES)
            for rows, matrix, scale in zip(result.unflatten(0, gathered.shape[:2]), gathered, scales, strict=True):
                rows.copy_(product(a._replace(matrix=matrix, scale=scale), b, self.bias, self.group_sizes))
        return result, gathered.flatten(0, 1) if self.gather_output else a.matrix.new_empty(0)


@fused(
    "npu_all_gather_quant_mm(Tensor self, Tensor x2, str hcom, int world_size, *, Tensor? bias=None,"
    " Tensor? x1_scale=None, Tensor? x2_scale=None, Tensor? quant_scale=None, int block_size=0, int gather_index=0,"
    " bool gather_output=True, int comm_turn=0, int[]? group_sizes=None, bool amax_output=False, int? y_dtype=None,"
    " int? x1_dtype=None, int? x2_dtype=None, int? x1_scale_dtype=None, int? x2_scale_dtype=None,"
    " str? comm_mode=None) -> (Tensor, Tensor, Tensor)",
    chips=A2_AND_LATER,
    missing=(*_OUTPUT_OPTIONS, FLOAT8_BIAS, _UNEQUAL_SCALES),
    needs_values=_VALUES,
)
class GatherQuantMatmul(GatherMatmul):
    is_quant_version = True

    def shapes(self) -> tuple[Tensor | None, ...]:
        return *super().shapes(), None

    def compute(self) -> tuple[Tensor | None, ...]:
        return *super().compute(), None


@fused(
    "npu_mm_reduce_scatter_base(Tensor self, Tensor x2, str hcom, int world_size, *, str reduce_op='sum',"
    " Tensor? bias=None, Tensor? x1_scale=None, Tensor? x2_scale=None, int comm_turn=0, ScalarType? output_dtype=None,"
    " str? comm_mode=None) -> Tensor",
    chips=A2_AND_LATER,
    missing=(FLOAT8_BIAS,),
    needs_values=_VALUES,
)
class MatmulScatter(_Linear):
    def _shape(self) -> tuple[int, int]:
        (rows, columns), size = product_shape(*self.factors), self.world_size
        text = "The M-axis in input of Matmul should be be divisible by world_size."
        needed = f"have a number of rows divisible by world_size, {size}"
        require(rows % size == 0, "x1", needed, self.input.shape, upstream=text)
        return rows // size, columns

    def check(self) -> None:
        self._shape()
        super().check()

    def shapes(self) -> Any:
        return self.input.new_empty(self._shape(), dtype=self.result_dtype())

    def compute(self) -> Any:
        self.limit_bias()
        partial = product(*self.factors, self.bias, self.group_sizes)
        return Ranks("hcom", self.hcom).sum_and_scatter(partial).to(self.result_dtype())


@fused(
    "npu_quant_mm_reduce_scatter(Tensor self, Tensor x2, str hcom, int world_size, *, str reduce_op='sum',"
    " Tensor? bias=None, Tensor? x1_scale=None, Tensor? x2_scale=None, Tensor? quant_scale=None, int block_size=0,"
    " int comm_turn=0, int[]? group_sizes=None, bool amax_output=False, int? y_dtype=None, int? x1_dtype=None,"
    " int? x2_dtype=None, int? x1_scale_dtype=None, int? x2_scale_dtype=None, str? comm_mode=None)"
    " -> (Tensor, Tensor)",
    chips=A2_AND_LATER,
    missing=(*_OUTPUT_OPTIONS, FLOAT8_BIAS),
    needs_values=_VALUES,
)
class QuantMatmulScatter(MatmulScatter):
    is_quant_version = True
    default_mode = "aiv"

    def shapes(self) -> tuple[Tensor, None]:
        return super().shapes(), None

    def compute(self) -> tuple[Tensor, None]:
        return super().compute(), None
