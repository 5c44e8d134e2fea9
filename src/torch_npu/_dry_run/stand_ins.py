"""Values for the small results of a call that was not computed: finite, valid as indices, and evenly spread."""

import contextlib
import functools
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from torch_npu._card.dtypes import ALL_FLOATS, INDICES
from torch_npu._core import native
from torch_npu._core.values import tensors_in

_PICKS = re.compile(r"aten::(arg)?(max|min|sort)\b|aten::(topk|kthvalue|mode|(nan)?median|multinomial)\b|top_?k")
_COUNTS = re.compile(r"aten::(sum|count_nonzero)\b")
# So that nothing is nan, and everything is finite and equal.
_TRUE = re.compile(r"aten::(all|eq|equal)\b")


@contextlib.contextmanager
def keeping_values() -> Iterator[None]:
    """In this block, this thread's new tensors hold values whatever their size."""
    outer = native.set_keeps_values(True)
    try:
        yield
    finally:
        native.set_keeps_values(outer)


def fill(result: Tensor, op: str, arguments: Mapping[str, Any]) -> None:
    if not result.numel() or native.is_hollow(result) or native.would_be_hollow(result.nbytes, result.dtype):
        return
    if result.dtype in ALL_FLOATS:
        result.copy_(_scores(result.shape))
    elif result.dtype in INDICES and _PICKS.search(op):
        _fill_with_picks(result, arguments)
    elif result.dtype is torch.bool:
        result.fill_(bool(_TRUE.match(op)))
    elif _COUNTS.match(op):
        result.fill_(1)


def scalar(op: str, tensor: Tensor) -> bool | float:
    if op != "aten::_local_scalar_dense":
        return bool(_TRUE.match(op))
    return 1.0 if tensor.is_floating_point() else False if tensor.dtype is torch.bool else 0


@functools.lru_cache(maxsize=32)
def _scores(shape: torch.Size) -> Tensor:
    """From 1 down to a half. Each row is the last one turned by a place, so a top-k over it favours no expert.

    The first row peaks away from its ends, where vocabularies keep the tokens that stop generation.
    """
    width = shape[-1] if shape else 1
    rows = math.prod(shape) // width
    with keeping_values():
        ramp = 1 - (torch.arange(rows + width, dtype=torch.int32) - 2 * width // 3) % width / (2 * width)
    return ramp.as_strided((rows, width), (1, 1)).view(shape)


def _fill_with_picks(result: Tensor, arguments: Mapping[str, Any]) -> None:
    """Goes round the positions along the dimension that the op picks from, so each row's are distinct."""
    source, dim = next(tensors_in(*arguments.values())), arguments.get("dim", -1)
    choices = max(source.numel() if dim is None or not source.dim() else source.shape[dim], 1)
    rows = result.movedim(dim, -1) if dim is not None and result.dim() == source.dim() else result
    rows.copy_(((torch.arange(rows.numel()) + 2 * choices // 3) % choices).view(rows.shape))
