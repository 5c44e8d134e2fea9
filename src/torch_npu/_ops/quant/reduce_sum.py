"""The sum of a batch of quantised matmuls."""

from functools import cached_property

import torch
from torch import Tensor

from torch_npu._card.chips import A2_AND_LATER
from torch_npu._ops.call import FusedCall
from torch_npu._ops.checks import limit_dtype, limit_not_empty, require, required
from torch_npu._ops.quant.limits import limit_nz
from torch_npu._ops.quant.scaled_product import multiply
from torch_npu._ops.registry import fused


@fused(
    "npu_quant_matmul_reduce_sum(Tensor x1, Tensor x2, *, Tensor? x1_scale=None, Tensor? x2_scale=None) -> Tensor",
    chips=A2_AND_LATER,
)
class QuantMatmulReduceSum(FusedCall):
    x1: Tensor
    x2: Tensor
    x1_scale: Tensor | None
    x2_scale: Tensor | None

    @cached_property
    def scales(self) -> tuple[Tensor, Tensor]:
        x1, x2 = self.x1, self.x2
        rows, columns = required("x1_scale", self.x1_scale), required("x2_scale", self.x2_scale)
        for name, tensor, rank in (("x1", x1, 3), ("x2", x2, 3), ("x1_scale", rows, 2), ("x2_scale", columns, 1)):
            text = f"{name} dim should be {rank}"
            require(tensor.dim() == rank, name, f"have {rank} dimensions", tensor.shape, upstream=text)
        for name, tensor, fits, text in (
            ("x2", x2, x1.shape[0] == x2.shape[0], "the first dim of x1 and x2 must be same"),
            ("x2", x2, x1.shape[2] == x2.shape[1], "the K dim of x1 and x2 must be same"),
            ("x2_scale", columns, columns.shape[0] == x2.shape[2], "the shape of x2_scale must be (N,)"),
            ("x1_scale", rows, rows.shape == x1.shape[:2], "the shape of x1_scale must be (B, M)"),
        ):
            require(fits, name, f"suit x1 of shape {list(x1.shape)} and its weight", tensor.shape, upstream=text)
        return rows, columns

    def check(self) -> None:
        limit_nz("x2", self.x2, "only support x2's format is nz.")
        limit_dtype("x1_scale", self.scales[0], [torch.float32])
        limit_dtype("x2_scale", self.scales[1], [torch.bfloat16])
        limit_dtype("x1", self.x1, [torch.int8])
        limit_dtype("x2", self.x2, [torch.int8])
        limit_not_empty(x1=self.x1, x2=self.x2)

    def shapes(self) -> Tensor:
        return self.x1.new_empty((self.x1.shape[1], self.scales[1].shape[0]), dtype=torch.bfloat16)

    def compute(self) -> Tensor:
        result = self.shapes()
        total = result.new_zeros(result.shape, dtype=torch.float32)
        for a, b, rows in zip(self.x1, self.x2, self.scales[0], strict=True):
            total.addcmul_(multiply(a, b).float(), rows[:, None])
        return result.copy_(total.mul_(self.scales[1]))
