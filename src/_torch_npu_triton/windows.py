"""Block pointers and tensor descriptors. Triton for Ascend has both, but stock Triton dropped the first in 3.9."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import triton.language as tl

from _torch_npu_triton import memory, numerics
from _torch_npu_triton.blocks import Block, block_class, to_block
from _torch_npu_triton.functions import cast
from _torch_npu_triton.numerics import Array

_PADDINGS = {None: 0, "": 0, "zero": 0, "nan": np.nan}


def _integers(values: Any) -> tuple[int, ...]:
    return tuple(map(int, values)) if isinstance(values, Sequence) else (int(values),)


@dataclass
class BlockPointer:
    """`language` adds `load` and `store`, with the arguments that Triton gives them."""

    base: Block
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offsets: tuple[int, ...]
    block: type[Block]

    @property
    def dtype(self) -> tl.dtype:
        return self.base.dtype

    type = dtype

    def advance(self, offsets: Any) -> "BlockPointer":
        steps = _integers(offsets)
        if len(steps) != len(self.shape):
            raise ValueError(f"Expected {len(self.shape)} offsets, but got {len(steps)}.")
        return replace(self, offsets=tuple(map(sum, zip(self.offsets, steps, strict=True))))

    def read(self, boundary_check: Any, padding_option: str | None) -> Block:
        element = self.dtype.element_ty
        if padding_option not in _PADDINGS or (padding_option == "nan" and element.is_int()):
            raise ValueError(f"The padding option {padding_option!r} is not supported for {element}.")
        dtype = numerics.numpy_dtype(element)
        pointers, mask = self._lanes(boundary_check, dtype.itemsize)
        other = None if mask is None else np.full(pointers.shape, _PADDINGS[padding_option], dtype)
        return self.block(memory.load(pointers, mask, other, dtype))

    def write(self, value: Any, boundary_check: Any) -> None:
        value, element = to_block(value), self.dtype.element_ty
        if value.shape not in ((), self.block.shape) or value.dtype != element:
            raise ValueError(f"The blocks here are {list(self.block.shape)} of {element}, but got {value.type}.")
        pointers, mask = self._lanes(boundary_check, value.data.itemsize)
        memory.store(pointers, numerics.expand(value.data, self.block.shape), mask)

    def _lanes(self, boundary_check: Any, width: int) -> tuple[Array, Array | None]:
        checked, rank = _integers(() if boundary_check is None else boundary_check), len(self.shape)
        if not all(0 <= dim < rank for dim in checked):
            raise ValueError(f"boundary_check must name dimensions below {rank}, but got {checked}.")
        pointers, mask = self.base.data, None
        for dim, (first, length, size) in enumerate(zip(self.offsets, self.block.shape, self.shape, strict=True)):
            index = np.arange(first, first + length).reshape([-1] + [1] * (rank - dim - 1))
            pointers = pointers + index * (self.strides[dim] * width)
            if dim in checked and not 0 <= first <= size - length:
                mask = (index >= 0) & (index < size) & (True if mask is None else mask)
        return pointers, None if mask is None else numerics.expand(mask, pointers.shape)


def make_block_ptr(base: Block, shape: Any, strides: Any, offsets: Any, block_shape: Any, order: Any) -> BlockPointer:
    if base.shape or not base.dtype.is_ptr():
        raise ValueError(f"base must be one pointer, but got {base.type}.")
    shape, strides, offsets, block_shape, order = map(_integers, (shape, strides, offsets, block_shape, order))
    if not block_shape:
        raise ValueError("block_shape must have at least one dimension.")
    lengths = {len(shape), len(strides), len(offsets), len(block_shape)}
    if len(lengths) > 1 or sorted(order) != list(range(len(shape))):
        raise ValueError("shape, strides, offsets and block_shape must have one length, and order each dimension once.")
    if base.dtype.element_ty == tl.int1:
        base = cast(base, tl.pointer_type(tl.int8))
    return BlockPointer(base, shape, strides, offsets, block_class(base.dtype.element_ty, block_shape))


def advance(base: BlockPointer, offsets: Any) -> BlockPointer:
    return base.advance(offsets)


class Descriptor:
    """What `tl.make_tensor_descriptor` gives: a block pointer whose offsets come with each access."""

    def __init__(self, base: Block, shape: Any, strides: Any, block_shape: Any, padding_option: str = "zero") -> None:
        if int(strides[-1]) != 1:
            raise ValueError(f"Tensor descriptor last dim must be 1 but got {strides[-1]}")
        self._dims, self._padding = range(len(shape)), padding_option
        self._origin = make_block_ptr(base, shape, strides, [0] * len(shape), block_shape, self._dims)
        self.shape, self.strides, self.block_shape = shape, strides, block_shape
        self.dtype = self._origin.dtype.element_ty

    def load(self, offsets: Any) -> Block:
        return self._origin.advance(offsets).read(self._dims, self._padding)

    def store(self, offsets: Any, value: Block) -> None:
        self._origin.advance(offsets).write(cast(value, self.dtype), self._dims)
