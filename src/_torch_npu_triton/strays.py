"""Loads whose lanes out of bounds are dropped by `tl.where`, as in `tl.where(i == 0, 0, tl.load(ends + i - 1))`.

vLLM's samplers do that, and it is harmless. So such a load fails at any other use, or else when its program ends.
"""

import traceback
from typing import Any

import numpy as np
import triton.language as tl

from _torch_npu_triton import memory, numerics, rewrite
from _torch_npu_triton.blocks import Block, block_of, planned, to_block
from _torch_npu_triton.numerics import Array

_load = planned(tl.load)
_where = planned(tl.where)


class Stray(Block):
    def __init__(self, rest: Block, lanes: Array, error: memory.OutOfBoundsError) -> None:
        self._rest, self._lanes, self._error = rest, lanes, error
        vars(self).update(type=rest.type, dtype=rest.dtype, shape=rest.shape, numel=rest.numel, is_loaded_bool=False)

    @property
    def data(self) -> Array:
        raise self._error

    def to(self, *args: Any, **kwargs: Any) -> "Stray":
        return Stray(self._rest.to(*args, **kwargs), self._lanes, self._error)  # type: ignore[attr-defined]

    def where(self, chosen: Array) -> Block:
        if np.any(self._lanes & chosen):
            raise self._error
        memory.RUNNING.get().unexcused.pop(self._error, None)
        return self._rest


def load(pointer: Block, mask: Any, other: Any, **hints: Any) -> Block:
    try:
        return _load(pointer, mask, other, **hints)
    except memory.OutOfBoundsError as error:
        launch = memory.RUNNING.get()
        inside = launch.holds(pointer.data, numerics.numpy_dtype(pointer.dtype.element_ty))
        wanted = to_block(True if mask is None else mask).data != 0
        rest = _load(pointer, block_of(wanted & inside, tl.int1), other, **hints)
        place = rewrite.places(traceback.walk_stack(None))[0]
        located = memory.OutOfBoundsError(f"{error}\n{place}")
        launch.unexcused[located] = None
        return Stray(rest, wanted & ~inside, located)


def where(condition: Any, x: Any, y: Any) -> Block:
    if x.__class__ is Stray:
        x = x.where(to_block(condition).data != 0)
    if y.__class__ is Stray:
        y = y.where(to_block(condition).data == 0)
    return _where(condition, x, y)
