"""The ops that read and change a tensor's format. They work on storage, so they get the npu tensors themselves."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_npu._card import errors, findings, formats, options, runtime
from torch_npu._card.chips import A2_A3, Family
from torch_npu._card.errors import Code, Module, refusal
from torch_npu._card.formats import Format
from torch_npu._card.runtime import on_950
from torch_npu._core import dispatch, native
from torch_npu._ops import autograd
from torch_npu._ops.quant import dtypes
from torch_npu._ops.signature import Signature, as_registered

_CAST_SOURCE = "upstream's torch_npu/csrc/aten/common/FormatCastKernelNpu.cpp"
_DTYPES = "*, int? customize_dtype=None, int? input_dtype=None"
_FACTORY = "int[] size, *, ScalarType? dtype=None, Layout? layout=None, Device? device=None, bool? pin_memory=None"


def _defines(schema: str, fake: Callable[..., Any]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """The kernel serves every device, so that it can refuse the others with the card's words."""

    def define(kernel: Callable[..., Any]) -> Callable[..., Any]:
        name = f"npu::{schema.partition('(')[0]}"
        dispatch.library("npu").define(as_registered(schema))
        dispatch.register_kernel(name, kernel, "CompositeExplicitAutograd")
        dispatch.register_fake(name, fake)
        if "npu_format_cast" in name and "!" not in schema:
            autograd.register(Signature(name), kernel, ("input",), (0,), lambda grad: grad)
        else:
            # A format changes no value, so autograd has nothing to record.
            dispatch.register_kernel(name, torch.library.fallthrough_kernel, "Autograd")
        return kernel

    return define


def _fake_cast(self: Tensor, *target: Any, **dtypes: Any) -> Tensor:
    return self.new_empty(self.shape)


def _fake_empty(size: Sequence[int], *, dtype: Any = None, device: Any = None, **others: Any) -> Tensor:
    return torch.empty(size, dtype=dtype, device=device)


@_defines("get_npu_format(Tensor self) -> int", lambda self: native.get_format(self))
def get_npu_format(self: Tensor) -> Format:
    _require_npu(self.device)
    return Format(native.get_format(self))


@_defines("get_storage_size(Tensor self) -> int", lambda self: self.numel())
def get_storage_size(self: Tensor) -> int:
    _require_npu(self.device)
    return self.untyped_storage().nbytes() // self.element_size()


@_defines(f"npu_format_cast(Tensor self, int acl_format, {_DTYPES}) -> Tensor", _fake_cast)
def cast(self: Tensor, acl_format: int, customize_dtype: int | None = None, input_dtype: int | None = None) -> Tensor:
    current, wanted, sizes = get_npu_format(self), formats.known(acl_format), _base_sizes(self)
    if wanted == current:
        return self
    if not formats.is_internal(current) and not formats.is_internal(wanted):
        native.set_format(self, wanted)
        return self
    wanted = _granted(self, current, wanted, sizes)
    c0 = _tile_width(customize_dtype if customize_dtype is not None else input_dtype, self)
    with dispatch.as_one_kernel():
        if _makes_contiguous(self, current, wanted, sizes):
            return _allocate(self.shape, self.dtype, self.device, wanted, c0).copy_(self)
        # The whole storage changes its format, and the view keeps its place in it.
        result = _allocate(sizes, self.dtype, self.device, formats.suited(wanted, sizes), c0)
        result.view(-1).copy_(self.as_strided([result.numel()], [1], 0))
    return result.set_(result.untyped_storage(), self.storage_offset(), self.shape, self.stride())


# Upstream's inner forms, which its traced graphs hold.
for _overload in (
    "(Tensor self, int acl_format)",
    ".aclnn(Tensor self, int acl_format, int customize_dtype)",
    ".input_dtype(Tensor self, int acl_format, int customize_dtype, int input_dtype)",
):
    _defines(f"_npu_format_cast{_overload} -> Tensor", _fake_cast)(cast)


@_defines(f"npu_format_cast.Tensor(Tensor self, Tensor dst, {_DTYPES}) -> Tensor", _fake_cast)
def cast_like(self: Tensor, dst: Tensor, **dtypes: int | None) -> Tensor:
    return cast(self, get_npu_format(dst), **dtypes)


@_defines(
    f"npu_format_cast_.acl_format(Tensor(a!) self, int acl_format, {_DTYPES}) -> Tensor(a!)", lambda x, *_, **__: x
)
def cast_in_place(self: Tensor, acl_format: int, **dtypes: int | None) -> Tensor:
    result = cast(self, acl_format, **dtypes)
    return self if result is self else self.set_(result)


@_defines(f"npu_format_cast_(Tensor(a!) self, Tensor src, {_DTYPES}) -> Tensor(a!)", lambda x, *_, **__: x)
def copy_keeping_format(self: Tensor, src: Tensor, **dtypes: int | None) -> Tensor:
    _require_npu(self.device)
    _require_npu(src.device)
    return self.copy_(src)


@_defines(f"empty_with_format({_FACTORY}, int acl_format=2, int? base_addr_aligned_kb=None) -> Tensor", _fake_empty)
def empty_with_format(
    size: Sequence[int],
    *,
    dtype: torch.dtype | None = None,
    layout: torch.layout | None = None,
    device: torch.device | None = None,
    pin_memory: bool | None = None,
    acl_format: int = Format.ND,
    base_addr_aligned_kb: int | None = None,
) -> Tensor:
    _require_npu(device or dispatch.HOST)
    if pin_memory or layout not in (None, torch.strided) or min(size, default=0) < 0:
        raise refusal(
            "empty_with_format makes a dense, unpinned tensor with no negative dimension, "
            f"but got size {size}, layout {layout} and pin_memory {pin_memory}.",
            Code.PARAM,
        )
    if base_addr_aligned_kb is not None:
        raise NotImplementedError(
            "empty_with_format: base_addr_aligned_kb is not emulated, as addresses are the host's."
        )
    return _allocate(size, dtype or torch.get_default_dtype(), device, formats.suited(formats.known(acl_format), size))


@_defines(f"unsafe_empty_with_format({_FACTORY}, int acl_format=2, bool keep_format=False) -> Tensor", _fake_empty)
def empty_if_allowed(size: Sequence[int], *, acl_format: int = 2, keep_format: bool = False, **others: Any) -> Tensor:
    wanted = formats.known(acl_format)
    allowed = keep_format or options.allow_internal_format()
    return empty_with_format(size, acl_format=wanted if allowed else _downgraded(wanted), **others)


def _allocate(sizes: Sequence[int], dtype: torch.dtype, device: Any, format: Format, c0: int | None = None) -> Tensor:
    padded = torch.empty(formats.padded_length(format, sizes, dtype.itemsize, c0), dtype=dtype, device=device)
    # The padding is saved with the tensor, so it must not be the host's stale memory.
    padded[math.prod(sizes) :].view(torch.uint8).zero_()
    result = padded.set_(padded.untyped_storage(), 0, sizes, stride=())
    native.set_format(result, format, sizes)
    return result


def _base_sizes(tensor: Tensor) -> list[int]:
    """The shape whose elements fill the storage, apart from a format's padding."""
    sizes, length = native.get_base_sizes(tensor), get_storage_size(tensor)
    last = tensor.storage_offset() + sum(
        (size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
    )
    fits = math.prod(sizes) == length or formats.is_internal(get_npu_format(tensor))
    if fits and math.prod(sizes) <= length and (last < math.prod(sizes) or not tensor.numel()):
        return sizes
    return list(tensor.shape) if tensor.numel() == length else [length]


def _granted(tensor: Tensor, current: Format, wanted: Format, sizes: list[int]) -> Format:
    """Upstream's tests disagree on casts while `allow_internal_format` is off. We honour those that can succeed."""
    if on_950():
        if formats.is_internal(current) and not tensor.is_contiguous():
            text = "npu_format_cast aclnn interface does not support non-contiguous tensor with internal format"
            _refuse(refusal(f"{text} {current}.", Code.NOT_SUPPORT), tensor, "Cast first, then take the view.")
        if wanted not in formats.NZ:
            return _downgraded(wanted)
    if tensor.dtype == torch.float64:
        return formats.base_of(wanted)
    if not options.allow_internal_format():
        return wanted if formats.holds(wanted, len(sizes)) else _downgraded(wanted)
    if (
        formats.is_internal(current)
        and formats.is_internal(wanted)
        and formats.base_of(current) != formats.base_of(wanted)
    ):
        _refuse(
            RuntimeError(f"unsupported cast from {current} to {wanted}"), tensor, "Cast to a base format in between."
        )
    return wanted


def _makes_contiguous(tensor: Tensor, current: Format, wanted: Format, sizes: list[int]) -> bool:
    """Whether the newer of the card's two kernels serves the cast. It knows only whole matrices, between ND and NZ."""
    family = runtime.chip().family
    if tensor.dim() < 2 or not {current, wanted} <= {Format.ND, *formats.NZ}:
        return False
    is_whole = list(tensor.shape) == sizes and (current == Format.ND or tensor.is_contiguous())
    return family is Family.A5 or (family in A2_A3 and is_whole)


def _tile_width(declared: int | None, tensor: Tensor) -> int | None:
    """A tile's row is 32 bytes of the declared dtype. Packed 4-bit values keep the width of what stores them."""
    if declared is None:
        return None
    if not runtime.chip().is_a2_or_later:
        text = "customize_dtype is not supported by the current soc version."
        _refuse(refusal(text, Code.NOT_SUPPORT, Module.PTA), tensor)
    kind = dtypes.resolve("customize_dtype", declared)
    return None if kind in (dtypes.DType.int4, *dtypes.FP4) else 32 // dtypes.storage_dtype(kind).itemsize


def _downgraded(wanted: Format) -> Format:
    if formats.is_internal(wanted):
        errors.warn_once(
            "Cannot create tensor with internal format while allow_internal_format=False, "
            "tensor will be created with base format."
        )
    return formats.base_of(wanted)


def _refuse(error: RuntimeError, tensor: Tensor, fix: str = "") -> None:
    findings.refuse("npu_format_cast", error, source=_CAST_SOURCE, fix=fix, args=[tensor])


def _require_npu(device: torch.device) -> None:
    if device.type != "npu":
        text = "Expected NPU tensor, please check whether the input tensor device is correct."
        raise refusal(text, Code.PARAM, Module.PTA)
