"""Caches that hold tokens in blocks, and the tables that say which blocks make up each sequence."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torch_npu._card.units import ceil_div
from torch_npu._ops.checks import limit_dtype, require


class Pages(NamedTuple):
    """Dimension 0 counts blocks and `token_dim` their tokens. The others, in order, run over heads, then channels."""

    cache: Tensor
    token_dim: int
    heads: int

    @property
    def block_size(self) -> int:
        return self.cache.shape[self.token_dim]

    @property
    def width(self) -> int:
        return (
            math.prod(size for dim, size in enumerate(self.cache.shape) if dim not in (0, self.token_dim)) // self.heads
        )

    def gather(self, blocks: Tensor, length: int) -> Tensor:
        """The first `length` tokens of these blocks, as [1, heads, length, width]."""
        tokens = self.cache.index_select(0, blocks).movedim(self.token_dim, 1)
        return tokens.reshape(1, len(blocks) * self.block_size, self.heads, self.width)[:, :length].transpose(1, 2)


def blocks_of_each(block_table: Tensor, lengths: list[int], pages: Pages) -> list[Tensor]:
    """The card reads whatever memory a bad table points to. Here that is an error."""
    limit_dtype("block_table", block_table, [torch.int32])
    require(pages.block_size > 0, "the cache", "have blocks of at least one token", pages.cache.shape)
    counts = [ceil_div(length, pages.block_size) for length in lengths]
    least = [len(counts), max(counts, default=0)]
    fits = block_table.dim() == 2 and block_table.shape[0] >= least[0] and block_table.shape[1] >= least[1]
    require(fits, "block_table", f"have at least shape {least} for these lengths", block_table.shape)
    each = [block_table[index, :count].long() for index, count in enumerate(counts)]
    if least[1]:
        lowest, highest = map(int, torch.cat(each).aminmax())
        wrong = lowest if lowest < 0 else highest
        require(0 <= wrong < len(pages.cache), "block_table", f"name blocks from 0 to {len(pages.cache) - 1}", wrong)
    return each
