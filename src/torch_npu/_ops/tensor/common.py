"""The steps of computing that the older ops share."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from torch_npu._card.errors import Code
from torch_npu._ops.checks import require, require_shape


def copy_of(view: Tensor) -> Tensor:
    return view.clone(memory_format=torch.contiguous_format)


def empty_like_each(*tensors: Tensor) -> tuple[Tensor, ...]:
    return tuple(tensor.new_empty(tensor.shape) for tensor in tensors)


def store(out: Tensor, result: Tensor) -> None:
    require_shape("out", out, result.shape)
    require(out.dtype == result.dtype, "out", f"have dtype {result.dtype}", out.dtype, Code.TYPE)
    out.copy_(result)


def wide(x: Tensor) -> Tensor:
    """In float32, unless it holds integers or doubles."""
    return x.float() if x.is_floating_point() and x.itemsize < 4 else x


def product(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    """`a @ b + bias`, rounded once to the dtype of `a`."""
    left = wide(a)
    result = left @ b.to(left.dtype)
    return (result if bias is None else result + bias).to(a.dtype)


def gradients_of(function: Callable[..., Tensor], inputs: Sequence[Tensor], grad: Tensor) -> tuple[Tensor, ...]:
    """In float32. Leaving inference mode is what brings autograd back inside a kernel."""
    with torch.inference_mode(False), torch.enable_grad():
        leaves = [tensor.to(torch.float32, copy=True).requires_grad_() for tensor in inputs]
        result = function(*leaves)
        return torch.autograd.grad(result, leaves, grad.float().reshape(result.shape))
