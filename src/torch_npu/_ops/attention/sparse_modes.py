"""What `sparse_mode` and `atten_mask` hide."""

import enum
import functools

import torch
from torch import Tensor

from torch_npu._card import findings
from torch_npu._ops.attention.scoring import EVERYTHING, Window
from torch_npu._ops.checks import limit, note

INT_MAX = 2**31 - 1
COMPRESSED_SIZE = 2048
_CORNER = 128


class SparseMode(enum.IntEnum):
    DEFAULT_MASK = 0
    ALL_MASK = 1
    LEFT_UP_CAUSAL = 2
    RIGHT_DOWN_CAUSAL = 3
    BAND = 4
    PREFIX = 5
    PREFIX_COMPRESSED = 6
    RIGHT_DOWN_CAUSAL_BAND = 7
    BAND_LEFT_UP_CAUSAL = 8


# The other modes take a fixed triangle, from which the card cuts the tiles that cross the edge of the window.
WHOLE_MASK_MODES = (SparseMode.DEFAULT_MASK, SparseMode.ALL_MASK, SparseMode.PREFIX)


def window_of(mode: int, before: int, after: int, queries: int, keys: int, prefix: int = 0) -> Window:
    match mode:
        case SparseMode.DEFAULT_MASK:
            return Window.band(before, after)
        case SparseMode.ALL_MASK:
            return EVERYTHING
        case SparseMode.LEFT_UP_CAUSAL | SparseMode.BAND_LEFT_UP_CAUSAL:
            return Window(last=0)
        case SparseMode.BAND:
            return Window.band(before, after, keys - queries)
    return Window(last=keys - queries, prefix=prefix)


@functools.cache
def _causal_corner() -> Tensor:
    return Window(last=0).hides(slice(0, _CORNER), slice(0, _CORNER))


def is_causal_triangle(mask: Tensor) -> bool:
    """Judged by its corner, which costs little and catches a triangle that is the wrong way round."""
    corner = mask[(0,) * (mask.dim() - 2)][:_CORNER, :_CORNER]
    return torch.equal(corner.bool(), _causal_corner()[: corner.shape[0], : corner.shape[1]])


def _compressed_shape(mode: int) -> tuple[int, int]:
    return COMPRESSED_SIZE * 3 // 2 if mode == SparseMode.PREFIX_COMPRESSED else COMPRESSED_SIZE, COMPRESSED_SIZE


def limit_compressed_shape(mask: Tensor, mode: int) -> None:
    shape = _compressed_shape(mode)
    if not (mask.shape[-2:] == shape and mask.numel() == shape[0] * shape[1] and mask.dim() <= 4):
        limit(False, "atten_mask", f"have shape {list(shape)} when sparse_mode is {mode}", mask.shape)


def limit_compressed_values(mask: Tensor, mode: int) -> None:
    if mask.shape[-2:] == _compressed_shape(mode) and mask.numel() and not is_causal_triangle(mask):
        needed = f"be true above the diagonal and false elsewhere when sparse_mode is {mode}"
        limit(False, "atten_mask", needed, "other values, from which the card computes wrong results")


def note_missing_mask(mode: int, before: int, after: int, queries: int, keys: int) -> None:
    if mode > SparseMode.ALL_MASK or (mode == SparseMode.DEFAULT_MASK and (before < queries - 1 or after < keys - 1)):
        note(
            "With no atten_mask the card ignores sparse_mode and the token window: every query sees every key.",
            "For causal attention pass sparse_mode=3 and atten_mask=torch.ones(2048, 2048, dtype=torch.bool).triu(1).",
        )


def note_doubtful_mask(hidden: Tensor, window: Window, queries: int, corrects_empty_rows: bool) -> None:
    """The card's result is undefined in both cases. The search is made only for a porting report."""
    if not findings.observer or not hidden.numel():
        return
    if (window.hides(slice(0, queries), slice(0, hidden.shape[-1])) & ~hidden).any():
        note(
            "atten_mask shows keys outside the token window. The emulator hides them; the card may use some.",
            "Make the window cover all that the mask shows, or pass sparse_mode=1.",
        )
    if not corrects_empty_rows and hidden.all(-1).any():
        note(
            "atten_mask hides every key from some query. The emulator gives 0 there; the card's result is undefined.",
            "Pass inner_precise=2.",
        )
