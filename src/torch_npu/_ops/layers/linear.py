"""Plain matrix products."""

import math

import torch
from torch import Tensor

from torch_npu._card.errors import Code
from torch_npu._ops.checks import broadcasts_to, limit, require, require_rank, require_shape
from torch_npu._ops.registry import fused
from torch_npu._ops.tensor.common import product, wide


def _linear_gradients(grad: Tensor, input: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor | None, ...]:
    return *torch.ops.npu.npu_linear_backward(grad, input, weight), None if bias is None else grad


def _check_linear(x: Tensor, weight: Tensor) -> tuple[int, int]:
    require_rank("input", x, 2)
    require_rank("weight", weight, 2)
    require(weight.shape[1] == x.shape[1], "weight", "have as many columns as the input", weight.shape)
    return x.shape[0], weight.shape[0]


@fused(
    "npu_linear(Tensor input, Tensor weight, Tensor? bias=None) -> Tensor",
    differentiable=("input", "weight", "bias"),
    backward=_linear_gradients,
)
def npu_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    shape = _check_linear(x, weight)
    if bias is not None:
        require(broadcasts_to(bias.shape, shape), "bias", "broadcast to the result", bias.shape)
    return product(x, weight.t(), bias)


@fused("npu_linear_backward(Tensor grad, Tensor input, Tensor weight) -> (Tensor, Tensor)")
def npu_linear_backward(grad: Tensor, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    require_shape("grad", grad, _check_linear(x, weight))
    return product(grad, weight), product(grad.t(), x)


@fused(
    "npu_bmmV2(Tensor self, Tensor mat2, int[] output_sizes) -> Tensor",
    differentiable=("self", "mat2"),
    backward=lambda grad, self, mat2: (
        torch.ops.npu.npu_bmm_v2_mat1_backward(grad, self, mat2, self.shape),
        torch.ops.npu.npu_bmm_v2_mat2_backward(grad, self, mat2, mat2.shape),
    ),
)
def npu_bmm_v2(a: Tensor, b: Tensor, output_sizes: list[int]) -> Tensor:
    """Given `output_sizes`, the batch dimensions that it lacks are summed away."""
    dtypes, text = [a.dtype, b.dtype], "bmm is not support int8 dtype"
    limit(torch.int8 not in dtypes, "the matrices", "not be int8", dtypes, Code.TYPE, upstream=text)
    _product_shape(a, b)
    result = product(wide(a), b)
    if output_sizes:
        require(broadcasts_to(output_sizes, result.shape), "output_sizes", "broadcast to the product", output_sizes)
        result = result.sum_to_size(output_sizes)
    return result.to(a.dtype)


def _as_matrices(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    return a[None] if a.dim() == 1 else a, b[:, None] if b.dim() == 1 else b


def _product_shape(a: Tensor, b: Tensor) -> tuple[int, ...]:
    require(a.dim() and b.dim(), "the matrices", "have a dimension or more", [a.dim(), b.dim()])
    a, b = _as_matrices(a, b)
    require(a.shape[-1] == b.shape[-2], "mat2", "have a row for each column of the first matrix", b.shape)
    return *torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]


def _grad_matrix(grad: Tensor, a: Tensor, b: Tensor) -> Tensor:
    shape = _product_shape(a, b)
    require(grad.numel() == math.prod(shape), "grad", "have the product's shape", grad.shape)
    return wide(grad).reshape(shape)


@fused("npu_bmm_v2_mat1_backward(Tensor grad, Tensor mat1, Tensor mat2, SymInt[] size) -> Tensor")
def npu_bmm_v2_mat1_backward(grad: Tensor, a: Tensor, b: Tensor, size: list[int]) -> Tensor:
    dy, (a, b) = _grad_matrix(grad, a, b), _as_matrices(a, b)
    return product(dy, b.mT).sum_to_size(a.shape).to(grad.dtype).view(size)


@fused("npu_bmm_v2_mat2_backward(Tensor grad, Tensor mat1, Tensor mat2, SymInt[] size) -> Tensor")
def npu_bmm_v2_mat2_backward(grad: Tensor, a: Tensor, b: Tensor, size: list[int]) -> Tensor:
    dy, (a, b) = _grad_matrix(grad, a, b), _as_matrices(a, b)
    return product(wide(a).mT, dy).sum_to_size(b.shape).to(grad.dtype).view(size)
