"""Casts, also to and from the types that PyTorch lacks. Unlike `Tensor.to`, they do give float64."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_npu._card.chips import ONLY_950
from torch_npu._core import dispatch
from torch_npu._ops.checks import limit_chip, not_emulated, require
from torch_npu._ops.quant import codec
from torch_npu._ops.quant.dtypes import FLOAT8, FP4, DType, kind_of, resolve, storage_dtype
from torch_npu._ops.registry import fused

_FOUR_BITS = (DType.int4, *FP4)
_FROM_INT4 = "input_dtype=int4"
_MISSING = (_FROM_INT4, "int4 overflow", "6-bit and 1-bit types")


def _backward(grad: Tensor) -> Tensor:
    """Autograd casts it to the input's dtype. As upstream's does, it always joins a graph that is being made."""
    return grad.detach().requires_grad_() if torch.is_grad_enabled() and not grad.requires_grad else grad


def _like(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.new_empty(x.shape, dtype=dtype)


@fused(
    "_npu_dtype_cast(Tensor self, ScalarType dtype) -> Tensor",
    differentiable=("self",),
    backward=_backward,
    fake=_like,
)
def _npu_dtype_cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return _convert(x, kind_of("input", x), _kind_of_dtype(x, dtype))


@fused("_npu_dtype_cast_backward(Tensor grad, ScalarType dtype) -> Tensor", differentiable=(), fake=_like)
def _npu_dtype_cast_backward(grad: Tensor, dtype: torch.dtype) -> Tensor:
    return _convert(grad, kind_of("grad", grad), _kind_of_dtype(grad, dtype))


def _kind_of_dtype(like: Tensor, dtype: torch.dtype) -> DType:
    return kind_of("dtype", like.new_empty(0, dtype=dtype))


def _empty_result(x: Tensor, source: DType, target: DType) -> Tensor:
    shape = list(x.shape)
    if source in FP4 or target in _FOUR_BITS:
        require(shape, "input", "have a dimension to hold 4-bit elements", x.shape)
        shape[-1] *= 2 if source in FP4 else 1
        if target in _FOUR_BITS:
            require(shape[-1] % 2 == 0, "input", f"have an even last dimension for {target}", x.shape)
            shape[-1] //= 2
    return x.new_empty(shape, dtype=torch.uint8 if target is DType.int4 else storage_dtype(target))


def _convert(x: Tensor, source: DType, target: DType) -> Tensor:
    y = _empty_result(x, source, target)
    for kind in {source, target} & {*FLOAT8, *_FOUR_BITS}:
        limit_chip(ONLY_950, f"a cast of {kind}")
    if source is DType.int4:
        not_emulated(_FROM_INT4)
    require(source not in FP4 or x.itemsize == 1, "input", f"hold {source} in bytes", x.dtype)
    values = codec.decode(x, source, -1)
    if target is DType.int4:
        if ((values < -8) | (values > 7)).any():
            not_emulated("int4 overflow")
        nibbles = values.to(torch.int8).view(torch.uint8) & 0xF
        return nibbles[..., ::2] | (nibbles[..., 1::2] << 4)
    # A cast to an integer truncates and wraps, where the codec would round and saturate.
    if target in (DType.int8, DType.uint8, DType.int32) or source is target:
        return y.copy_(x.view(y.dtype) if source is target else values)
    return codec.encode(values, target, saturate=False)


@fused(
    "npu_dtype_cast(Tensor self, int dtype, int? input_dtype=None) -> Tensor",
    differentiable=("self",),
    backward=_backward,
    fake=lambda x, dtype, input_dtype: _empty_result(x, kind_of("input", x, input_dtype), resolve("dtype", dtype)),
    missing=_MISSING,
)
def npu_dtype_cast(x: Tensor, dtype: int, input_dtype: int | None) -> Tensor:
    return _convert(x, kind_of("input", x, input_dtype), resolve("dtype", dtype))


def _backward_kinds(
    grad: Tensor, dtype: torch.dtype, grad_dtype: int | None, input_dtype: int | None
) -> tuple[DType, DType]:
    return kind_of("grad", grad, grad_dtype), resolve("input_dtype", input_dtype, _kind_of_dtype(grad, dtype))


@fused(
    "npu_dtype_cast_backward(Tensor grad, ScalarType dtype, int? grad_dtype=None, int? input_dtype=None) -> Tensor",
    differentiable=(),
    fake=lambda grad, *dtypes: _empty_result(grad, *_backward_kinds(grad, *dtypes)),
    missing=_MISSING,
)
def npu_dtype_cast_backward(
    grad: Tensor, dtype: torch.dtype, grad_dtype: int | None, input_dtype: int | None
) -> Tensor:
    return _convert(grad, *_backward_kinds(grad, dtype, grad_dtype, input_dtype))


class NpuDtypeCast(torch.autograd.Function):
    """On the npu autograd's own cast never gives float64, so this one casts back itself. It keeps only the dtype."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cast: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.dtype = x.dtype
        return cast(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return torch.ops.npu._npu_dtype_cast(_backward(grad), ctx.dtype), None


def _cast_under_autograd(run: Callable[..., Tensor], x: Tensor, *dtypes: object) -> Tensor:
    return NpuDtypeCast.apply(x, lambda x: run(x, *dtypes))


dispatch.register_autograd_kernel("npu::_npu_dtype_cast", _cast_under_autograd)
dispatch.register_autograd_kernel("npu::npu_dtype_cast", _cast_under_autograd)
