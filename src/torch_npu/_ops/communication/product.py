"""One rank's matrix product inside a fused collective, in float32."""

from typing import NamedTuple

import torch
from torch import Tensor

from torch_npu._aten import wide
from torch_npu._card.dtypes import HALF
from torch_npu._card.per_chip import PerChip
from torch_npu._ops.checks import limit, limit_dtype, not_emulated, on_this_chip, require, require_shape, required
from torch_npu._ops.quant import mx
from torch_npu._ops.quant.codec import decode_scale, unpacked_shape
from torch_npu._ops.quant.dtypes import FLOAT_KINDS, DType, kind_of, require_kind, resolve, storage_dtype
from torch_npu._ops.quant.scaled_product import Operand, by_blocks, by_mx_blocks, multiply, read_group_sizes

FLOAT8_BIAS = "a bias with 8-bit or 4-bit floats"
_TAKES_FLOAT32_BIAS = PerChip(False, A5=True)
_HAS_SMALL_FLOATS_AND_BLOCKS = PerChip(False, A5=True)


class Factor(NamedTuple):
    """A matrix with its scale, the arguments that declare what their bytes hold, and both arguments' names."""

    name: str
    matrix: Tensor
    scale_name: str
    scale: Tensor | None = None
    declared: int | None = None
    scale_declared: int | None = None

    @property
    def is_quantized(self) -> bool:
        return not self.matrix.is_floating_point() or self.matrix.itemsize == 1

    @property
    def shape(self) -> list[int]:
        return unpacked_shape(self.matrix, kind_of(self.name, self.matrix, self.declared))

    @property
    def operand(self) -> Operand:
        return Operand.read(self.name, self.matrix, self.declared)

    @property
    def has_mx_scale(self) -> bool:
        return self.scale is not None and (
            kind_of(self.scale_name, self.scale, self.scale_declared) is DType.float8_e8m0fnu
        )


def product_shape(a: Factor, b: Factor) -> tuple[int, int]:
    for factor in (a, b):
        require(factor.matrix.dim() == 2, factor.name, "have 2 dimensions", factor.matrix.shape)
    require(a.shape[1] == b.shape[0], b.name, f"have as many rows as {a.name} has columns, {a.shape[1]}", b.shape)
    return a.shape[0], b.shape[1]


def float_dtype(argument: str, number: int) -> torch.dtype:
    require_kind(argument, kind := resolve(argument, number), FLOAT_KINDS)
    return storage_dtype(kind)


def limit_common(a: Factor, comm_turn: int, reduce_op: str) -> None:
    require(reduce_op == "sum", "reduce_op", "be 'sum'", reduce_op)
    limit(comm_turn == 0, "comm_turn", "be 0", comm_turn)
    is_transposed = a.matrix.stride(0) == 1 and not a.matrix.is_contiguous()
    limit(not is_transposed, a.name, "not be transposed", f"strides {a.matrix.stride()}")


def _in_blocks(a: Factor, b_scale: Tensor, groups: list[int]) -> bool:
    return a.scale is not None and b_scale.dim() == 2 and (len(b_scale) > 1 or max(groups) > 1)


def check_product(a: Factor, b: Factor, bias: Tensor | None, group_sizes: list[int] | None = None) -> None:
    rows, columns = product_shape(a, b)
    require_shape("bias", bias, (columns,))
    groups = read_group_sizes(group_sizes)
    if not a.is_quantized:
        limit_dtype(a.name, a.matrix, HALF)
        require(not b.is_quantized, b.name, f"be a float, as {a.name} is", b.matrix.dtype)
        limit_dtype(b.name, b.matrix, [a.matrix.dtype])
        limit_dtype("bias", bias, dict.fromkeys((a.matrix.dtype, *[torch.float32] * _TAKES_FLOAT32_BIAS.here)))
        for factor in (a, b):
            require(factor.scale is None, factor.scale_name, "be None unless both matrices are quantised", "a tensor")
        return

    left, right, is_950_like = a.operand.kind, b.operand.kind, _HAS_SMALL_FLOATS_AND_BLOCKS.here
    is_integer = left is DType.int8
    require(is_integer == (right is DType.int8), b.name, f"be of the same kind as {a.name}'s {left}", right)
    limit(is_integer or is_950_like, a.name, f"be int8, float16 or bfloat16 {on_this_chip()}", left)
    scale = required(b.scale_name, b.scale, "for quantised matrices")
    in_blocks = _in_blocks(a, scale, groups)
    if bias is not None and (in_blocks or not is_integer):
        not_emulated(FLOAT8_BIAS)
    if b.has_mx_scale:
        required(a.scale_name, a.scale, f"with an MX {b.scale_name}")
        require_shape(a.scale_name, a.scale, mx.scale_shape(a.shape, -1))
        require_shape(b.scale_name, scale, mx.scale_shape(b.shape, -2))
    elif in_blocks and a.scale is not None:
        require(a.scale.dim() == 2, a.scale_name, f"have 2 dimensions, as {b.scale_name} has blocks", a.scale.shape)
        limit(is_950_like, b.scale_name, f"be per tensor or per channel {on_this_chip()}", scale.shape)
    else:
        require_shape(b.scale_name, scale, (1,), (columns,), (1, columns))
        require_shape(a.scale_name, a.scale, (1,), (rows,), (rows, 1))
        limit_dtype(a.scale_name, a.scale, [torch.float32])


def product(a: Factor, b: Factor, bias: Tensor | None, group_sizes: list[int] | None = None) -> Tensor:
    """`(a @ b + bias) * scales`."""
    if b.scale is None:
        result = wide.matmul(a.matrix, b.matrix, torch.float32)
        return result if bias is None else result.add_(bias)
    groups = read_group_sizes(group_sizes)
    if b.has_mx_scale:
        return by_mx_blocks(a.operand, b.operand, {a.scale_name: a.scale, b.scale_name: b.scale}, groups)
    if a.scale is not None and _in_blocks(a, b.scale, groups):
        return by_blocks(a.operand, b.operand, a.scale, b.scale, groups)
    result = multiply(a.operand.values(), b.operand.values())
    result = (result if bias is None else result + bias).float().mul_(decode_scale(b.scale))
    return result if a.scale is None else result.mul_(decode_scale(a.scale).reshape(-1, 1))
