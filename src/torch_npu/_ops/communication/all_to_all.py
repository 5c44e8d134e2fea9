"""A matrix product, before or after an all-to-all that trades rows for columns."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from torch_npu._aten import wide
from torch_npu._card.chips import A2_AND_LATER, Family
from torch_npu._card.dtypes import HALF
from torch_npu._card.errors import Code
from torch_npu._ops.call import FusedCall
from torch_npu._ops.checks import (
    HAS_PAGE_LIMITS,
    limit,
    limit_dtype,
    limit_not_empty,
    not_emulated,
    require,
    require_shape,
)
from torch_npu._ops.communication.product import FLOAT8_BIAS, Factor, check_product, float_dtype, product
from torch_npu._ops.communication.ranks import Ranks
from torch_npu._ops.quant.dtypes import FP8_KINDS, DType, kind_of, require_kind, resolve, storage_dtype
from torch_npu._ops.quant.scaling import quantize_rows
from torch_npu._ops.registry import fused

_CHIPS = (Family.A3, Family.A5)
_AGREE = "the ranks agree"
_PER_CHANNEL, _PER_TOKEN, _MX, _DYNAMIC = 2, 3, 6, 7
_UNDEFINED = (None, -1)
_EXTRAS = "offsets and quantised communication"
_OTHER_MODES = "other quantisation modes"


class _Traded(FusedCall):
    x1: Tensor
    x2: Tensor
    hcom: str
    world_size: int
    bias: Tensor | None
    all2all_axes: list[int] | None
    comm_mode: str | None
    all2all_out_flag: bool = False

    trades_first: bool  # the all-to-all comes before the product

    @cached_property
    def size(self) -> int:
        x1, x2, size = self.x1, self.x2, self.world_size
        for name, matrix in (("x1", x1), ("x2", x2)):
            require(matrix.dim() == 2, name, "have 2 dimensions", matrix.shape)
        text = f"The world_size should be in [2, 4, 8, 16], but the actual value is {size}."
        require(size > 0, "world_size", "be positive", size, Code.VALUE, upstream=text)
        limit(size in (2, 4, 8, 16), "world_size", "be 2, 4, 8 or 16", size, Code.VALUE, upstream=text)
        name, axis, length = ("x1", "first", x1.shape[0]) if self.trades_first else ("x2", "second", x2.shape[1])
        text = f"The {name} {axis}-axis should be divisible by world_size."
        require(length % size == 0, name, f"have a {axis} size that {size} divides", length, upstream=text)
        return size

    def left_shape(self) -> tuple[int, int]:
        size, (rows, depth) = self.size, self.x1.shape
        return (rows // size, depth * size) if self.trades_first else (rows, depth)

    def check(self) -> None:
        Ranks("hcom", self.hcom, ("world_size", self.size))
        axes = [-2, -1] if self.trades_first else [-1, -2]
        require(list(self.all2all_axes or axes) == axes, "all2all_axes", f"be empty or {axes}", self.all2all_axes)
        limit_not_empty(x2=self.x2)
        self.check_product()

    def check_product(self) -> None:
        x1, x2, depth = self.x1, self.x2, self.left_shape()[1]
        require(len(x2) == depth, "x2", f"have {depth} rows", x2.shape)
        require_shape("bias", self.bias, x2.shape[1:])
        limit_dtype("x1", x1, HALF)
        limit_dtype("x2", x2, [x1.dtype])
        if HAS_PAGE_LIMITS.here:
            limit(depth <= 65535, "x2", "have at most 65535 rows", x2.shape)
            limit_dtype("bias", self.bias, [torch.float32 if x1.dtype is torch.bfloat16 else x1.dtype])

    def columns_and_dtype(self) -> tuple[int, torch.dtype]:
        return self.x2.shape[1], self.x1.dtype

    def multiply(self, x1: Tensor) -> Tensor:
        result = wide.matmul(x1, self.x2, torch.float32)
        return result if self.bias is None else result.add_(self.bias)

    def shapes(self) -> Any:
        (rows, depth), (columns, dtype) = self.left_shape(), self.columns_and_dtype()
        if not self.trades_first:
            return self.x1.new_empty((rows * self.size, columns // self.size), dtype=dtype)
        traded = self.x1.new_empty((rows, depth)) if self.all2all_out_flag else None
        return self.x1.new_empty((rows, columns), dtype=dtype), traded

    def compute(self) -> Any:
        ranks, size, (rows, depth) = Ranks("hcom", self.hcom), self.size, self.left_shape()
        (columns, dtype), counts = self.columns_and_dtype(), [rows] * size
        if self.trades_first:
            arrived = ranks.swap(self.x1.contiguous(), counts, counts)
            traded = arrived.view(size, rows, depth // size).transpose(0, 1).reshape(rows, depth)
            return self.multiply(traded).to(dtype), traded if self.all2all_out_flag else None
        parts = self.multiply(self.x1).to(dtype).view(rows, size, columns // size).transpose(0, 1)
        return ranks.swap(parts.flatten(0, 1).contiguous(), counts, counts)


@fused(
    "npu_all_to_all_matmul(Tensor x1, Tensor x2, str hcom, int world_size, Tensor? bias=None, int[]? all2all_axes=None,"
    " bool all2all_out_flag=True, str? comm_mode=None) -> (Tensor, Tensor)",
    chips=_CHIPS,
    needs_values=_AGREE,
)
class TradeThenMultiply(_Traded):
    trades_first = True


@fused(
    "npu_matmul_all_to_all(Tensor x1, Tensor x2, str hcom, int world_size, Tensor? bias=None, int[]? all2all_axes=None,"
    " str? comm_mode=None) -> Tensor",
    chips=_CHIPS,
    needs_values=_AGREE,
)
class MultiplyThenTrade(_Traded):
    trades_first = False


class _Quantized(_Traded):
    x1_scale: Tensor | None
    x2_scale: Tensor | None
    common_scale: Tensor | None
    x1_offset: Tensor | None
    x2_offset: Tensor | None
    x1_quant_mode: int | None
    x2_quant_mode: int | None
    common_quant_mode: int | None
    group_sizes: list[int] | None
    comm_quant_dtype: int | None
    x1_dtype: int | None
    x2_dtype: int | None
    x1_scale_dtype: int | None
    x2_scale_dtype: int | None
    output_scale_dtype: int | None
    comm_scale_dtype: int | None
    y_dtype: int | None

    @property
    def right(self) -> Factor:
        return Factor("x2", self.x2, "x2_scale", self.x2_scale, self.x2_dtype, self.x2_scale_dtype)

    def check_modes(self, *pairs: tuple[int, int]) -> None:
        """The first of `pairs` is the default."""
        tensors = self.common_scale, self.x1_offset, self.x2_offset
        if any(x is not None for x in tensors) or self.common_quant_mode or self.comm_quant_dtype not in _UNDEFINED:
            not_emulated(_EXTRAS)
        given = self.x1_quant_mode, self.x2_quant_mode
        if tuple(usual if mode is None else mode for mode, usual in zip(given, pairs[0], strict=True)) not in pairs:
            not_emulated(_OTHER_MODES)

    def columns_and_dtype(self) -> tuple[int, torch.dtype]:
        dtype = torch.float32 if self.y_dtype is None or self.y_dtype == -1 else float_dtype("y_dtype", self.y_dtype)
        return self.right.shape[1], dtype


@fused(
    "npu_quant_matmul_all_to_all(Tensor x1, Tensor x2, str hcom, int world_size, Tensor? bias=None,"
    " Tensor? x1_scale=None, Tensor? x2_scale=None, Tensor? common_scale=None, Tensor? x1_offset=None,"
    " Tensor? x2_offset=None, int? x1_quant_mode=None, int? x2_quant_mode=None, int? common_quant_mode=None,"
    " int[]? group_sizes=None, int[]? all2all_axes=None, int? comm_quant_dtype=None, int? x1_dtype=None,"
    " int? x2_dtype=None, int? x1_scale_dtype=None, int? x2_scale_dtype=None, int? output_scale_dtype=None,"
    " int? comm_scale_dtype=None, int? y_dtype=None, str? comm_mode=None) -> Tensor",
    chips=A2_AND_LATER,
    missing=(_EXTRAS, _OTHER_MODES, "a bias"),
    needs_values=_AGREE,
)
class QuantMultiplyThenTrade(_Quantized):
    trades_first = False

    def _operands(self) -> tuple[Factor, Factor, None, list[int] | None]:
        left = Factor("x1", self.x1, "x1_scale", self.x1_scale, self.x1_dtype, self.x1_scale_dtype)
        return left, self.right, None, self.group_sizes if self.right.has_mx_scale else None

    def check_product(self) -> None:
        self.check_modes((_PER_TOKEN, _PER_CHANNEL), (_MX, _MX))
        if self.bias is not None:
            not_emulated("a bias")
        require(self._operands()[0].is_quantized, "x1", "be quantised", self.x1.dtype)
        check_product(*self._operands())

    def multiply(self, x1: Tensor) -> Tensor:
        return product(*self._operands())


@fused(
    "npu_all_to_all_quant_matmul(Tensor x1, Tensor x2, str hcom, int world_size, *, bool all2all_out_flag=True,"
    " Tensor? bias=None, Tensor? x1_scale=None, Tensor? x2_scale=None, Tensor? common_scale=None,"
    " Tensor? x1_offset=None, Tensor? x2_offset=None, int? x1_quant_mode=None, int? x2_quant_mode=None,"
    " int? common_quant_mode=None, int[]? group_sizes=None, int[]? all2all_axes=None, int? comm_quant_dtype=None,"
    " int? x1_quant_dtype=None, int? x1_dtype=None, int? x2_dtype=None, int? x1_scale_dtype=None,"
    " int? x2_scale_dtype=None, int? output_scale_dtype=None, int? comm_scale_dtype=None, int? y_dtype=None,"
    " str? comm_mode=None) -> (Tensor, Tensor)",
    chips=A2_AND_LATER,
    missing=(_EXTRAS, _OTHER_MODES, FLOAT8_BIAS, "x1_scale"),
    needs_values=_AGREE,
)
class TradeThenQuantMultiply(_Quantized):
    """What arrives is quantised by token."""

    x1_quant_dtype: int | None

    trades_first = True

    def _kind(self) -> DType:
        return resolve("x1_quant_dtype", self.x1_quant_dtype, DType.float8_e5m2)

    def check_product(self) -> None:
        self.check_modes((_DYNAMIC, _PER_CHANNEL))
        if self.x1_scale is not None:
            not_emulated("x1_scale")
        is_declared_otherwise = kind_of("x1", self.x1, self.x1_dtype) is not kind_of("x1", self.x1)
        if is_declared_otherwise or self.right.operand.kind not in FP8_KINDS:
            not_emulated(_OTHER_MODES)
        limit_dtype("x1", self.x1, HALF)
        require_kind("x1_quant_dtype", self._kind(), FP8_KINDS)
        codes = torch.empty(self.left_shape(), dtype=storage_dtype(self._kind()), device="meta")
        check_product(Factor("x1", codes, "x1_scale"), self.right, self.bias)

    def multiply(self, x1: Tensor) -> Tensor:
        codes, scales = quantize_rows(x1, self._kind())
        return product(Factor("x1", codes, "x1_scale", scales), self.right, None)
