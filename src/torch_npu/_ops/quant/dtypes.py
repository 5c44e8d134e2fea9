"""Upstream's dtype constants, which name element types that PyTorch lacks, and the `int` arguments that carry them."""

import enum
from collections.abc import Collection

import torch
from torch import Tensor

from torch_npu._card.errors import Code
from torch_npu._ops.checks import limit, one_of, require


class DType(enum.IntEnum):
    """CANN's type numbers plus 256, as in upstream's torch_npu/csrc/custom_dtype/Init.h."""

    float32 = 256
    float16 = 257
    int8 = 258
    int32 = 259
    uint8 = 260
    int16 = 262
    uint16 = 263
    uint32 = 264
    int64 = 265
    uint64 = 266
    float64 = 267
    bool = 268
    string = 269
    complex64 = 272
    complex128 = 273
    bfloat16 = 283
    int4 = 285
    uint1 = 286
    complex32 = 289
    hifloat8 = 290
    float8_e5m2 = 291
    float8_e4m3fn = 292
    float8_e8m0fnu = 293
    float6_e3m2 = 294
    float6_e2m3 = 295
    float4_e2m1fn_x2 = 296
    float4_e1m2fn_x2 = 297

    def __str__(self) -> str:
        return self.name

    def __format__(self, spec: str) -> str:
        return format(self.name, spec)


CONSTANTS = {kind.name: kind.value for kind in DType}

# A group of `DType`s ends in KINDS. The groups of torch dtypes are in `_card/dtypes.py`.
FP4_KINDS = (DType.float4_e2m1fn_x2, DType.float4_e1m2fn_x2)
FP8_KINDS = (DType.float8_e4m3fn, DType.float8_e5m2)
BYTE_FLOAT_KINDS = (*FP8_KINDS, DType.hifloat8)
INT_KINDS = (DType.int8, DType.int4)
HALF_KINDS = (DType.float16, DType.bfloat16)
FLOAT_KINDS = (*HALF_KINDS, DType.float32)
MX_KINDS = (*FP8_KINDS, *FP4_KINDS)
WORD_KINDS = (DType.int64, DType.uint64)

# PyTorch's own dtypes reach an `int` argument as their c10::ScalarType numbers. Quantised ones stand for their element.
_SCALAR_TYPES = {
    0: DType.uint8,
    1: DType.int8,
    2: DType.int16,
    3: DType.int32,
    4: DType.int64,
    5: DType.float16,
    6: DType.float32,
    7: DType.float64,
    8: DType.complex32,
    9: DType.complex64,
    10: DType.complex128,
    11: DType.bool,
    12: DType.int8,
    13: DType.uint8,
    14: DType.int32,
    15: DType.bfloat16,
    16: DType.int4,
    23: DType.float8_e5m2,
    24: DType.float8_e4m3fn,
    27: DType.uint16,
    28: DType.uint32,
    29: DType.uint64,
    44: DType.float8_e8m0fnu,
    45: DType.float4_e2m1fn_x2,
}
_BY_NUMBER = _SCALAR_TYPES | {kind.value: kind for kind in DType}
_BY_TORCH_DTYPE = {getattr(torch, kind.name): kind for kind in _SCALAR_TYPES.values() if kind is not DType.int4}
_STORAGE = {kind: dtype for dtype, kind in _BY_TORCH_DTYPE.items()} | {
    DType.int4: torch.int32,
    DType.float4_e2m1fn_x2: torch.uint8,
}


def is_dtype(number: int) -> bool:
    return number in _BY_NUMBER


def resolve(argument: str, number: int | None, default: DType = DType.int8) -> DType:
    """The type that an `int` argument names, whether the caller wrote `torch.int8` or `torch_npu.int8`."""
    if number is None:
        return default
    require(is_dtype(number), argument, "be a dtype of torch or torch_npu that the card has", number)
    return _BY_NUMBER[number]


def integer_kind(argument: str, dtype: torch.dtype | None, upstream: str = "") -> DType:
    """For a `ScalarType` argument that chooses between int8 and int4."""
    fits = dtype in (None, torch.int8, torch.qint8, torch.quint4x2)
    require(fits, argument, "be int8 or quint4x2", dtype, Code.TYPE, upstream=upstream)
    return DType.int4 if dtype is torch.quint4x2 else DType.int8


def kind_of(argument: str, tensor: Tensor, declared: int | None = None) -> DType:
    """The element type of `tensor`. `declared` is the argument, such as `x1_dtype`, that says what its bytes hold."""
    require(tensor.dtype in _BY_TORCH_DTYPE, argument, "have a dtype that the card has", tensor.dtype)
    own = _BY_TORCH_DTYPE[tensor.dtype]
    kind = resolve(f"the dtype of {argument}", declared, own)
    fits = kind in (DType.int4, *FP4_KINDS) or storage_dtype(kind).itemsize == tensor.element_size()
    require(fits, argument, f"have elements of the size of {kind}", tensor.dtype)
    return kind


def operand_kind(argument: str, tensor: Tensor, declared: int | None = None) -> DType:
    """As `kind_of`, for a matmul's quantised operand, where an int32 holds eight int4 and a float32 eight fp4."""
    kind = kind_of(argument, tensor, declared)
    return {DType.int32: DType.int4, DType.float32: DType.float4_e2m1fn_x2}.get(kind, kind)


def storage_dtype(kind: DType) -> torch.dtype:
    """The dtype of the tensor in which ops return `kind`."""
    return _STORAGE.get(kind, torch.uint8)


def require_kind(argument: str, kind: DType, kinds: Collection[DType]) -> None:
    if kind not in kinds:
        require(False, argument, f"be {one_of(kinds)}", kind)


def limit_kind(argument: str, kind: DType, kinds: Collection[DType], when: str = "") -> None:
    if kind not in kinds:
        limit(False, argument, f"be {one_of(kinds)} {when}".rstrip(), kind, Code.TYPE)
