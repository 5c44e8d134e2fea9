"""The card's own backward ops for some of PyTorch's."""

import torch
from torch import Tensor

from torch_npu._card.dtypes import ALL_FLOATS
from torch_npu._card.errors import Code
from torch_npu._ops.call import FusedCall
from torch_npu._ops.checks import limit_dtype, require, require_integers, require_shape, wrapped_dim
from torch_npu._ops.registry import fused
from torch_npu._ops.tensor.common import gradients_of, wide


@fused("npu_renorm_backward(Tensor grad, Tensor self, Scalar p, int dim, Scalar maxnorm) -> Tensor")
class RenormBackward(FusedCall):
    grad: Tensor
    input: Tensor
    p: float
    dim: int
    maxnorm: float

    def check(self) -> None:
        limit_dtype("input", self.input, ALL_FLOATS)
        require(self.input.dim() > 1, "input", "have 2 or more dimensions", self.input.shape)
        require_shape("grad", self.grad, self.input.shape)
        wrapped_dim("dim", self.dim, self.input.dim())
        require(self.p > 0, "p", "be positive", self.p)
        require(self.maxnorm >= 0, "maxnorm", "not be negative", self.maxnorm)

    def shapes(self) -> Tensor:
        return self.grad.new_empty(self.input.shape)

    def compute(self) -> Tensor:
        (dx,) = gradients_of(lambda x: x.renorm(self.p, self.dim, self.maxnorm), [self.input], self.grad)
        return dx.to(self.grad.dtype)


@fused("repeat_interleave_backward_int(Tensor grad, Tensor self, SymInt repeats, int? dim=None) -> Tensor")
def repeat_interleave_backward_int(grad: Tensor, x: Tensor, repeats: int, dim: int | None) -> Tensor:
    require(repeats > 0, "repeats", "be positive", repeats, Code.VALUE, upstream="repeats must be not zero")
    dim = wrapped_dim("dim", -1 if dim is None else dim, grad.dim())
    fits = grad.dim() and grad.numel() == x.numel() * repeats and grad.shape[dim] % repeats == 0
    require(fits, "grad", "have the shape of the repeated input", grad.shape)
    return grad.unflatten(dim, (grad.shape[dim] // repeats, repeats)).sum(dim + 1, dtype=grad.dtype).reshape(x.shape)


@fused(
    "repeat_interleave_backward_tensor(Tensor grad, Tensor self, Tensor repeats, int? dim=None) -> Tensor",
    needs_values="repeats that add up to the gradient's length",
)
class RepeatInterleaveBackward(FusedCall):
    grad: Tensor
    input: Tensor
    repeats: Tensor
    dim: int | None

    def check(self) -> None:
        require_integers("repeats", self.repeats)
        dim = wrapped_dim("dim", self.dim or 0, self.input.dim())
        shape, grad = self.repeated().shape, self.grad
        fits = grad.dim() == len(shape) and all(grad.shape[i] == size for i, size in enumerate(shape) if i != dim)
        require(fits, "grad", "have the shape of the repeated input", grad.shape)
        require_shape("repeats", self.repeats, (), (1,), (shape[dim],))

    def repeated(self) -> Tensor:
        return self.input.flatten() if self.dim is None else torch.atleast_1d(self.input)

    def shapes(self) -> Tensor:
        return self.grad.new_empty(self.input.shape)

    def compute(self) -> Tensor:
        dim, shape, grad = self.dim or 0, self.repeated().shape, wide(self.grad)
        repeats = self.repeats.long().expand(shape[dim])
        fits = bool((repeats >= 0).all()) and repeats.sum() == grad.shape[dim]
        require(fits, "repeats", f"be counts that add up to {grad.shape[dim]}", int(repeats.sum()))
        dx = grad.new_zeros(shape).index_add_(dim, torch.repeat_interleave(repeats), grad)
        return dx.to(self.grad.dtype).view(self.input.shape)
