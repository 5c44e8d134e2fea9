"""`torch_npu.HiFloat8Tensor`: one byte for each element, shown to PyTorch as a tensor of a wider dtype."""

from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from torch_npu._card.dtypes import FLOATS
from torch_npu._card.errors import Code
from torch_npu._core import native
from torch_npu._ops.quant import codec
from torch_npu._ops.quant.dtypes import DType
from torch_npu.npu._common import ending

aten = torch.ops.aten


def _encode(values: torch.Tensor) -> torch.Tensor:
    return codec.encode(native.twin(values), DType.hifloat8, saturate=False).to(values.device)


class _Narrow(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor) -> "_HiFloat8Tensor":
        ctx.device = tensor.device
        values = tensor.to(tensor.device if tensor.device.type == "npu" else "npu").contiguous()
        values = values if values.dtype in FLOATS else values.float()
        return _HiFloat8Tensor(data=_encode(values), dtype=values.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> torch.Tensor:
        return gradient.to(ctx.device)


class _Widen(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: "_HiFloat8Tensor", dtype: torch.dtype) -> torch.Tensor:
        return codec.decode(native.twin(tensor._data), DType.hifloat8).to(tensor.device, dtype)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient, None


class _HiFloat8Tensor(torch.Tensor):
    """Views and clones stay narrow. Other ops run on widened values, and what they write is rounded back."""

    _data: torch.Tensor
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, *, data: torch.Tensor, dtype: torch.dtype = torch.float32) -> "_HiFloat8Tensor":
        if data.element_size() != 1:
            raise ValueError(
                f"HiFloat8Tensor requires data buffer with 8-bit dtype (got dtype={data.dtype}){ending(Code.VALUE)}"
            )
        data = (data if data.device.type == "npu" else data.to("npu")).view(torch.uint8)
        self = torch.Tensor._make_wrapper_subclass(
            cls, data.shape, data.stride(), data.storage_offset(), dtype=dtype, device=data.device
        )
        self._data = data
        return self

    @classmethod
    def make_like(cls, tensor: torch.Tensor, *, data: torch.Tensor, **kwargs: Any) -> "_HiFloat8Tensor":
        return cls(data=data, **{"dtype": tensor.dtype} | kwargs)

    @classmethod
    def to_hifloat8(cls, tensor: torch.Tensor) -> "_HiFloat8Tensor":
        return _Narrow.apply(tensor)

    def from_hifloat8(self, dtype: torch.dtype | None = None) -> torch.Tensor:
        return _Widen.apply(self, dtype or self.dtype)

    def to_dtype(self, dtype: torch.dtype) -> "_HiFloat8Tensor":
        return self.make_like(self, data=self._data, dtype=dtype)

    def float(self) -> torch.Tensor:
        return self.from_hifloat8(torch.float32)

    def half(self) -> torch.Tensor:
        return self.from_hifloat8(torch.float16)

    def bfloat16(self) -> torch.Tensor:
        return self.from_hifloat8(torch.bfloat16)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"HiFloat8Tensor(data={self.from_hifloat8()})"

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return self._make_in_reduce_ex, (self._data, self.dtype)

    @classmethod
    def _make_in_reduce_ex(cls, data: torch.Tensor, dtype: torch.dtype) -> "_HiFloat8Tensor":
        return cls(data=data, dtype=dtype)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if torch.Tag.inplace_view in func.tags or func is aten.view.dtype:
            raise NotImplementedError(f"{func} is not supported on a HiFloat8Tensor. Call from_hifloat8() first.")
        if func.is_view or func in (aten.clone.default, aten._unsafe_view.default):
            results = func(args[0]._data, *args[1:], **kwargs)
            return tree_map_only(torch.Tensor, lambda data: cls.make_like(args[0], data=data), results)

        wide = {id(leaf): leaf.from_hifloat8() for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, cls)}
        wide_args, wide_kwargs = tree_map_only(cls, lambda leaf: wide[id(leaf)], (args, kwargs))
        results = func(*wide_args, **wide_kwargs)
        given = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False)) | kwargs
        written = [given.get(arg.name) for arg in func._schema.arguments if arg.alias_info and arg.alias_info.is_write]
        targets = {id(wide[id(leaf)]): leaf for leaf in tree_leaves(written) if isinstance(leaf, cls)}
        for target in targets.values():
            target._data.copy_(_encode(wide[id(target)]))
        return tree_map_only(torch.Tensor, lambda result: targets.get(id(result), result), results)
