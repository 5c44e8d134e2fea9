"""Matrix products that transpose their operands on the way."""

from functools import cached_property

import torch
from torch import Tensor

from torch_npu._aten import wide
from torch_npu._card.chips import A2_AND_LATER
from torch_npu._card.dtypes import FLOATS, HALF, SCALE_WORDS
from torch_npu._card.errors import Code
from torch_npu._card.per_chip import PerChip
from torch_npu._ops.call import FusedCall
from torch_npu._ops.checks import limit, limit_dtype, require, require_rank, require_shape
from torch_npu._ops.quant import codec
from torch_npu._ops.quant.dtypes import DType
from torch_npu._ops.quant.limits import limit_not_nz
from torch_npu._ops.quant.transposed_matmul import read_permutation
from torch_npu._ops.registry import fused

_HAS_SIZE_LIMITS = PerChip(False, A2=True, A3=True)


@fused(
    "npu_transpose_batchmatmul(Tensor input, Tensor weight, *, Tensor? bias=None, Tensor? scale=None,"
    " int[]? perm_x1=None, int[]? perm_x2=None, int[]? perm_y=None, int? batch_split_factor=1) -> Tensor",
    chips=A2_AND_LATER,
)
class TransposeBatchMatmul(FusedCall):
    input: Tensor
    weight: Tensor
    bias: Tensor | None
    scale: Tensor | None
    perm_x1: list[int] | None
    perm_x2: list[int] | None
    perm_y: list[int] | None
    batch_split_factor: int | None

    @cached_property
    def operands(self) -> tuple[Tensor, Tensor]:
        """As (batch, M, K) and (batch, K, N)."""
        for name, tensor in (("input", self.input), ("weight", self.weight)):
            require_rank(name, tensor, 3)
            text = f"{name}'s type supported for float16, float32 and bfloat16"
            require(tensor.dtype in FLOATS, name, "be a float", tensor.dtype, Code.TYPE, upstream=text)
        read_permutation("perm_y", self.perm_y, [1, 0, 2])
        left = self.input.permute(read_permutation("perm_x1", self.perm_x1, [0, 1, 2], [1, 0, 2]))
        right = self.weight.permute(read_permutation("perm_x2", self.perm_x2, [0, 1, 2], [0, 2, 1]))
        batch, _, depth = left.shape
        fits = right.shape[:2] == (batch, depth)
        require(fits, "weight", f"have a batch of {batch} and a K of {depth}", self.weight.shape)
        return left, right

    @cached_property
    def parts(self) -> int:
        batch, _, columns = self.operands[1].shape
        parts = 1 if self.batch_split_factor is None else self.batch_split_factor
        require(self.bias is None, "bias", "be None, since the card does not support it", "a tensor")
        require(parts > 0 and batch * columns % parts == 0, "batch_split_factor", f"divide {batch * columns}", parts)
        require(self.scale is None or parts == 1, "batch_split_factor", "be 1 when scale is given", parts)
        return parts

    def check(self) -> None:
        sizes = batch, depth, columns = self.operands[1].shape
        limit_dtype("scale", self.scale, SCALE_WORDS)
        require_shape("scale", self.scale, (batch * columns,))
        limit_not_nz(input=self.input)
        if _HAS_SIZE_LIMITS.here:
            shape = self.weight.shape
            limit(depth % 16 == columns % 16 == 0, "weight", "have a K and an N that are multiples of 16", shape)
            limit(min(sizes) > 0 and max(sizes) < 65536, "weight", "have sizes from 1 to 65535", shape)
            if self.perm_x1 and self.perm_x1[0] == 1:
                limit(
                    batch * depth < 65536, "input", "have batch * K below 65536 when it is transposed", self.input.shape
                )
            if self.scale is not None:
                limit(batch * columns < 65536, "scale", "have fewer than 65536 elements", batch * columns)

    def shapes(self) -> Tensor:
        x, (batch, rows, _), columns, parts = self.input, self.operands[0].shape, self.operands[1].shape[2], self.parts
        if self.scale is not None:
            return x.new_empty((rows, 1, batch * columns), dtype=torch.int8)
        return x.new_empty((rows, batch, columns) if parts == 1 else (parts, rows, batch * columns // parts))

    def compute(self) -> Tensor:
        y = self.shapes()
        product = wide.matmul(*self.operands, y.dtype if self.scale is None else torch.float32).transpose(0, 1)
        if self.scale is not None:
            factor, offset = codec.decode_quant_param(self.scale)
            # The page names no rounding; upstream's test of the op truncates.
            return codec.encode(product.reshape(y.shape) * factor + offset, DType.int8, "trunc")
        if self.parts > 1:
            product = product.reshape(y.shape[1], y.shape[0], y.shape[2]).transpose(0, 1)
        return y.copy_(product)


@fused("_npu_matmul_add_fp32(Tensor x, Tensor weight, Tensor(a!) C) -> ()", namespace="atb")
class MatmulAddFp32(FusedCall):
    """`C += x.mT @ weight`, which accumulates a weight's gradient without rounding it."""

    x: Tensor
    weight: Tensor
    C: Tensor

    def check(self) -> None:
        x, weight = self.x, self.weight
        require_rank("x", x, 2, 3)
        require(weight.shape[:-1] == x.shape[:-1], "weight", f"start with the sizes {list(x.shape[:-1])}", weight.shape)
        require_shape("C", self.C, (*x.shape[:-2], x.shape[-1], weight.shape[-1]))
        limit_dtype("x", x, HALF)
        limit_dtype("weight", weight, [x.dtype])
        limit_dtype("C", self.C, [torch.float32])

    def shapes(self) -> None:
        return None

    def compute(self) -> None:
        self.C.add_(wide.matmul(self.x.mT, self.weight, torch.float32))
