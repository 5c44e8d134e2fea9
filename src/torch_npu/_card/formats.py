"""The card's storage formats. Here a format is a label and the padding it costs; the bytes stay in plain order.

Numbers are from upstream's torch_npu/npu/_format.py, shapes from csrc/framework/FormatHelper.cpp, and the corrections
from csrc/framework/InferFormat.cpp.
"""

import enum
import math
from collections.abc import Sequence

from torch_npu._card import errors
from torch_npu._card.units import round_up


class Format(enum.IntEnum):
    UNDEFINED = -1
    NCHW = 0
    NHWC = 1
    ND = 2
    NC1HWC0 = 3
    FRACTAL_Z = 4
    NC1HWC0_C04 = 12
    HWCN = 16
    NDHWC = 27
    FRACTAL_NZ = 29
    NCDHW = 30
    NDC1HWC0 = 32
    FRACTAL_Z_3D = 33
    NC = 35
    NCL = 47
    FRACTAL_NZ_C0_16 = 50
    FRACTAL_NZ_C0_32 = 51
    FRACTAL_NZ_C0_2 = 52
    FRACTAL_NZ_C0_4 = 53
    FRACTAL_NZ_C0_8 = 54

    def __str__(self) -> str:
        return self.name


# The width of a tile's row, where the format's name fixes it.
_NAMED_C0 = {
    Format.FRACTAL_NZ_C0_2: 2,
    Format.FRACTAL_NZ_C0_4: 4,
    Format.FRACTAL_NZ_C0_8: 8,
    Format.FRACTAL_NZ_C0_16: 16,
    Format.FRACTAL_NZ_C0_32: 32,
}
NZ = (Format.FRACTAL_NZ, *_NAMED_C0)
_TILE = 16

_BASE = {
    **dict.fromkeys((Format.ND, *NZ), Format.ND),
    **dict.fromkeys((Format.NCHW, Format.NC1HWC0, Format.FRACTAL_Z), Format.NCHW),
    **dict.fromkeys((Format.NCDHW, Format.NDHWC, Format.NDC1HWC0, Format.FRACTAL_Z_3D), Format.NCDHW),
    Format.NHWC: Format.NHWC,
}


def known(number: int) -> Format:
    """Some members of the enum are only names: no tensor can have them."""
    if number not in _BASE:
        choices = ", ".join(f"{choice.name} ({choice.value})" for choice in sorted(_BASE))
        raise RuntimeError(f"unknown format type:{number}. The formats are {choices}.")
    return Format(number)


def base_of(format: Format) -> Format:
    return _BASE[format]


def is_internal(format: Format) -> bool:
    return _BASE[format] != format


def holds(format: Format, rank: int) -> bool:
    if format == Format.NHWC:
        return rank == 4
    return rank >= 5 or base_of(format) != Format.NCDHW or format == Format.NCDHW


def suited(format: Format, sizes: Sequence[int]) -> Format:
    """The format that a new tensor really gets when `format` is asked for."""
    rank = len(sizes)
    if format == Format.FRACTAL_NZ and rank < 2:
        errors.warn_once("Cannot create tensor with NZ format while dim < 2, tensor will be created with ND format.")
        return Format.ND
    if format in (Format.ND, Format.NCHW, Format.NCDHW):
        return Format.NCHW if rank == 4 else Format.NCDHW if (rank, format) == (5, Format.NCDHW) else Format.ND
    if rank == 0 or (list(sizes) == [1] and base_of(format) == Format.ND):
        return Format.ND
    if not holds(format, rank):
        raise RuntimeError(f"dim ({list(sizes)}) cannot convert to {format}")
    return format


def padded_length(format: Format, sizes: Sequence[int], item_size: int, c0: int | None = None) -> int:
    """How many elements the storage has. `c0` overrides the width of an NZ tile."""
    sizes = list(sizes)
    if format in NZ:
        *batch, rows, columns = sizes + [1] * (2 - len(sizes))
        c0 = _NAMED_C0.get(format) or c0 or 32 // min(item_size, 2)
        return math.prod(batch) * round_up(rows, _TILE) * round_up(columns, c0)
    if not is_internal(format) or format == Format.NDHWC:
        return math.prod(sizes)
    # Fewer than four dimensions are read as [C], [C, H] or [C, H, W].
    first, channels, *rest = sizes if len(sizes) >= 4 else [1, *sizes, 1]
    if format in (Format.FRACTAL_Z, Format.FRACTAL_Z_3D):
        first = round_up(first, _TILE)
    return first * round_up(channels, _TILE) * math.prod(rest)
