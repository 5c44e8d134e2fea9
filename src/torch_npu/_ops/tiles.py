"""Widening a whole tensor costs more in page faults than the maths does, so row-wise ops work a tile at a time."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from torch_npu._card.units import ceil_div

# Small enough for a few float32 temporaries to stay in cache, and large enough to hide Python's cost for a tile.
_ELEMENTS_PER_THREAD = 1 << 18


def tiles(*tensors: Tensor, along: Sequence[int]) -> Iterator[tuple[Tensor, ...]]:
    """Matching views of tensors of one rank, cut only `along` these dimensions. The first tensor sets the size.

    A tensor is not cut where its size is 1, so it broadcasts against each tile as it does against the whole.
    """
    budget, first = _ELEMENTS_PER_THREAD * torch.get_num_threads(), tensors[0]
    if not along or first.numel() <= budget:
        yield tensors
        return
    dim, size = along[0], first.shape[along[0]]
    step = max(1, budget * size // first.numel())
    count = ceil_div(size, step)
    pieces = [[tensor] * count if tensor.shape[dim] == 1 else tensor.split(step, dim) for tensor in tensors]
    for tile in zip(*pieces, strict=True):
        yield from tiles(*tile, along=along[1:])


def tiles_with_scratch(count: int, *tensors: Tensor, along: Sequence[int]) -> Iterator[tuple[Tensor, ...]]:
    """As `tiles`, with `count` float32 tensors of the first one's shape after them. Each tile reuses their memory."""
    scratch: dict[torch.Size, list[Tensor]] = {}
    for tile in tiles(*tensors, along=along):
        if (shape := tile[0].shape) not in scratch:
            scratch[shape] = [tile[0].new_empty(shape, dtype=torch.float32) for _ in range(count)]
        yield *tile, *scratch[shape]


def widened(tile: Tensor, scratch: Tensor) -> Tensor:
    """The tile in float32, to be read only."""
    return tile if tile.dtype is torch.float32 else scratch.copy_(tile)
