"""The two layouts of a paged cache, and moving tokens in and out of them."""

import torch
from torch import Tensor

from torch_npu._card.dtypes import INDICES
from torch_npu._card.formats import Format
from torch_npu._core import native
from torch_npu._ops.checks import limit_dtype, require, require_rank, require_shape

_INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def has_nz_format(cache: Tensor) -> bool:
    return native.get_format(cache) == Format.FRACTAL_NZ


def as_bits(tensor: Tensor) -> Tensor:
    """The CPU cannot index some dtypes that the card can, such as uint16."""
    return tensor.view(_INTEGER_OF_SIZE.get(tensor.itemsize, tensor.dtype))


def check_layout(name: str, cache: Tensor, tokens: Tensor, nz: bool) -> None:
    """A plain cache is (blocks, block size, heads, head size).

    An NZ one cuts each token into runs of 32 bytes: (blocks, runs, block size, run length).
    """
    require_rank(f"{name}_cache", cache, 4)
    require(tokens.dtype == cache.dtype, name, f"have the dtype of {name}_cache, {cache.dtype}", tokens.dtype)
    if nz:
        width, run = tokens.shape[1:].numel(), 32 // cache.itemsize
        fits = cache.shape[3] == run and cache.shape[1] * run == width
        needed = f"have the NZ shape [blocks, {width} / {run}, block size, {run}]"
    else:
        fits = cache.shape[2:] == tokens.shape[1:]
        needed = f"have shape [blocks, block size, {', '.join(map(str, tokens.shape[1:]))}]"
    require(fits, f"{name}_cache", needed, cache.shape)


def by_slot(cache: Tensor, nz: bool) -> Tensor:
    """The cache's bits, with the block and the place in the block as the first two dimensions."""
    return as_bits(cache.transpose(1, 2) if nz else cache)


def check_store(slots_name: str, slots: Tensor, *, nz: bool, **pairs: tuple[Tensor, Tensor]) -> None:
    """All that `write` needs but the slots' values."""
    limit_dtype(slots_name, slots, INDICES)
    require_rank(slots_name, slots, 1)
    for name, (tokens, cache) in pairs.items():
        require_rank(name, tokens, 3)
        require_shape(slots_name, slots, tokens.shape[:1])
        check_layout(name, cache, tokens, nz)


def write(slots_name: str, slots: Tensor, *, nz: bool, **pairs: tuple[Tensor, Tensor]) -> None:
    """Writes each (tokens, cache) pair. A negative slot marks padding. Nothing is written if anything is refused."""
    last = int(slots.max()) if len(slots) else -1
    writes = []
    for name, (tokens, cache) in pairs.items():
        pages = by_slot(cache, nz)
        capacity = pages.shape[:2].numel()
        require(last < capacity, slots_name, f"be below the {capacity} slots of {name}_cache", last)
        writes.append((pages, as_bits(tokens).reshape(len(tokens), *pages.shape[2:])))

    real = (slots >= 0).nonzero()[:, 0]
    places = slots[real].long()
    for pages, rows in writes:
        pages[places // pages.shape[1], places % pages.shape[1]] = rows if len(real) == len(rows) else rows[real]
