"""Largest and smallest elements, with int32 indices, and sorting."""

import torch
from torch import Tensor

from torch_npu._ops.call import FusedCall
from torch_npu._ops.checks import note, require, require_integers, require_shape, require_sizes, wrapped_dim
from torch_npu._ops.registry import fused
from torch_npu._ops.tensor.common import store


def _check_reduction(x: Tensor, dim: int) -> None:
    dim = wrapped_dim("dim", dim, x.dim())
    require(not x.dim() or x.shape[dim] > 0, "input", f"not be empty along dimension {dim}", x.shape)


@fused(
    "npu_max.dim(Tensor self, int dim, bool keepdim=False) -> (Tensor values, Tensor indices)",
    differentiable=("self",),
    backward=lambda grad, self, dim, keepdim, result1: torch.ops.npu.npu_max_backward(
        grad, dim, result1, self.shape, keepdim
    ),
)
def npu_max(x: Tensor, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    _check_reduction(x, dim)
    values, indices = x.max(dim, keepdim)
    return values, indices.int()


@fused(
    "npu_min.dim(Tensor self, int dim, bool keepdim=False) -> (Tensor values, Tensor indices)",
    differentiable=("self",),
    backward=lambda grad, self, dim, keepdim, result1: torch.ops.npu.npu_min_backward(
        grad, dim, result1, self.shape, keepdim
    ),
)
def npu_min(x: Tensor, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    _check_reduction(x, dim)
    values, indices = x.min(dim, keepdim)
    return values, indices.int()


@fused("npu_scatter(Tensor self, Tensor indices, Tensor updates, int dim) -> Tensor", needs_values="indices in range")
class Scatter(FusedCall):
    """Puts back what a reduction along `dim` took out: one element of each line."""

    input: Tensor
    indices: Tensor
    updates: Tensor
    dim: int

    def check(self) -> None:
        dim, shape = wrapped_dim("dim", self.dim, self.input.dim()), tuple(self.input.shape)
        require_integers("indices", self.indices)
        require_shape("indices", self.indices, shape[:dim] + shape[dim + 1 :], (*shape[:dim], 1, *shape[dim + 1 :]))
        require_shape("updates", self.updates, self.indices.shape)

    def shapes(self) -> Tensor:
        return self.input.new_empty(self.input.shape)

    def compute(self) -> Tensor:
        x = torch.atleast_1d(self.input)
        shape, length = list(x.shape), x.shape[self.dim]
        shape[self.dim] = 1
        outside = self.indices[(self.indices < 0) | (self.indices >= length)]
        require(not outside.numel(), "indices", f"be from 0 to {length - 1}", outside[:1].tolist())
        updates = self.updates.reshape(shape).to(x.dtype)
        return x.scatter(self.dim, self.indices.reshape(shape).long(), updates).view(self.input.shape)


@fused(
    "npu_max_backward(Tensor grad, int dim, Tensor indices, SymInt[] sizes, bool keepdim) -> Tensor",
    needs_values="indices in range",
)
@fused(
    "npu_min_backward(Tensor grad, int dim, Tensor indices, SymInt[] sizes, bool keepdim) -> Tensor",
    needs_values="indices in range",
)
class ExtremeBackward(FusedCall):
    grad: Tensor
    dim: int
    indices: Tensor
    sizes: list[int]
    keepdim: bool

    def scatter(self) -> Scatter:
        zeros = self.grad.new_zeros(()).expand(self.sizes)
        return Scatter(input=zeros, indices=self.indices, updates=self.grad, dim=self.dim)

    def check(self) -> None:
        require_sizes("sizes", self.sizes)
        self.scatter().check()

    def shapes(self) -> Tensor:
        return self.grad.new_empty(self.sizes)

    def compute(self) -> Tensor:
        return self.scatter().compute()


@fused("npu_sort_v2(Tensor self, int dim=-1, bool descending=False) -> Tensor")
def npu_sort_v2(x: Tensor, dim: int, descending: bool) -> Tensor:
    dim = wrapped_dim("dim", dim, x.dim())
    keys = x
    if x.dtype is torch.float32:
        # As the example on the op's page shows.
        note("The card rounds the values to float16 to sort them.", "Use torch.sort.")
        keys = x.half()
    return keys.sort(dim, descending).values.to(x.dtype).contiguous()


@fused(
    "npu_sort_v2.out(Tensor self, int dim=-1, bool descending=False, *, Tensor(a!) out) -> Tensor(a!)", writes=("out",)
)
def npu_sort_v2_out(x: Tensor, dim: int, descending: bool, *, out: Tensor) -> None:
    result = npu_sort_v2(x, dim, descending)
    store(out.resize_(x.shape), result)
