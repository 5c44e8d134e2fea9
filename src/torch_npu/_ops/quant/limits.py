"""Checks that several quantisation ops share."""

import itertools
from collections.abc import Collection

import torch
from torch import Tensor

from torch_npu._card import formats
from torch_npu._card.dtypes import FLOATS, HALF
from torch_npu._card.formats import Format
from torch_npu._card.per_chip import PerChip
from torch_npu._core import native
from torch_npu._ops.checks import (
    limit,
    limit_choice,
    limit_dtype,
    not_emulated,
    on_this_chip,
    require,
    require_integers,
    require_rank,
)
from torch_npu._ops.quant.codec import require_rounding
from torch_npu._ops.quant.dtypes import BYTE_FLOAT_KINDS, INT_KINDS, DType, limit_kind, require_kind

# The 310P has no bfloat16 and no int4.
HALF_ON_CHIP = PerChip[tuple[torch.dtype, ...]](HALF, INFERENCE_310P=(torch.float16,))
FLOATS_ON_CHIP = PerChip[tuple[torch.dtype, ...]](FLOATS, INFERENCE_310P=(torch.float16, torch.float32))
_INT_KINDS_ON_CHIP = PerChip[tuple[DType, ...]](INT_KINDS, INFERENCE_310P=(DType.int8,))
HYBRID = 'round_mode="hybrid"'
HAS_NARROW_FLOATS = PerChip(False, A5=True)


def limit_target(
    argument: str, kind: DType, integers: Collection[DType], floats: Collection[DType] = BYTE_FLOAT_KINDS
) -> None:
    """An op quantises to `integers` on every chip, and to `floats` on the 950."""
    require_kind(argument, kind, (*integers, *floats))
    if kind in floats and not HAS_NARROW_FLOATS.here:
        limit_kind(argument, kind, integers, on_this_chip())
    elif kind is DType.int4:
        limit_kind(argument, kind, _INT_KINDS_ON_CHIP.here, on_this_chip())


def is_nz(tensor: Tensor) -> bool:
    return native.get_format(tensor) in formats.NZ


def limit_not_nz(**tensors: Tensor | None) -> None:
    for argument, tensor in tensors.items():
        if tensor is not None and is_nz(tensor):
            limit(False, argument, "have the format ND", Format(native.get_format(tensor)))


def limit_nz(argument: str, tensor: Tensor, upstream: str = "") -> None:
    """A meta tensor has no format, and so passes."""
    limit(tensor.is_meta or is_nz(tensor), argument, "have the format FRACTAL_NZ", "a base format", upstream=upstream)


def check_usual_rounding(kind: DType, round_mode: str) -> None:
    """For ops that have one way to round to each type, but two for HiFloat8."""
    if kind is DType.hifloat8 and round_mode == "hybrid":
        not_emulated(HYBRID)
    limit_choice("round_mode", round_mode, ["round" if kind is DType.hifloat8 else "rint"], f"for {kind}")
    require_rounding(kind, round_mode)


def limit_contiguous(**tensors: Tensor | None) -> None:
    for argument, tensor in tensors.items():
        if tensor is not None and not tensor.is_contiguous():
            limit(False, argument, "be contiguous", f"strides {tensor.stride()}")


def limit_absent(when: str, **arguments: object) -> None:
    for argument, value in arguments.items():
        if value is not None:
            limit(False, argument, f"be None {when}".rstrip(), "a tensor" if isinstance(value, Tensor) else value)


def check_group_index(argument: str, index: Tensor, *dtypes: torch.dtype) -> None:
    require_rank(argument, index, 1)
    require_integers(argument, index)
    require(len(index), argument, "not be empty", index.shape)
    limit_dtype(argument, index, dtypes)


def group_ends(argument: str, ends: Tensor, rows: int) -> list[int]:
    """Where each group of rows ends. Together they must cover the rows."""
    values = ends.tolist()
    ascending = all(low <= high for low, high in itertools.pairwise([0, *values]))
    require(ascending and values[-1:] == [rows], argument, f"ascend from 0 or more to the {rows} rows", values)
    return values


def group_spans(argument: str, ends: Tensor, rows: int) -> list[slice]:
    return [slice(start, end) for start, end in itertools.pairwise([0, *group_ends(argument, ends, rows)])]
