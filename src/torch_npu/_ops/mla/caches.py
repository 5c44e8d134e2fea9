"""Writing the latent and the rotary key of each token to caches of shape [blocks, block size, 1, width]."""

import torch
from torch import Tensor

from torch_npu._card.units import ceil_div
from torch_npu._ops.cache.pages import store
from torch_npu._ops.checks import require, require_shape


def slots_in_blocks(name: str, blocks: Tensor, lengths: list[int], cache: Tensor) -> Tensor:
    """Each sequence fills whole blocks from their start, and takes the next ones that `blocks` lists."""
    room, block_size = cache.shape[:2]
    require(block_size > 0, "the cache", "have blocks of at least one token", block_size)
    counts = [ceil_div(length, block_size) for length in lengths]
    require(blocks.numel() == sum(counts), name, f"name {sum(counts)} blocks", blocks.shape)
    last = int(blocks.max()) if blocks.numel() else -1
    require(last < room or not room, name, f"lie within the cache's {room} blocks", f"block {last}")
    slots = blocks.reshape(-1, 1).long().clamp(min=-1) * block_size + torch.arange(block_size, device="cpu")
    each = [part.flatten()[:length] for part, length in zip(slots.split(counts), lengths, strict=True)]
    return torch.cat([slots.new_empty(0), *each])


def write(slots_name: str, slots: Tensor, *, nz: bool, **pairs: tuple[Tensor, Tensor]) -> None:
    """Takes (tokens, cache) pairs. An NZ cache has the plain shape, but each block holds runs of 32 bytes."""
    writes = {}
    pages = next(iter(pairs.values()))[1].shape[:2]
    for name, (tokens, cache) in pairs.items():
        width = tokens.shape[-1]
        require_shape(f"{name}_cache", cache, (*pages, 1, width))
        if nz:
            run = 32 // cache.itemsize
            fits = width % run == 0 and cache[:1].is_contiguous()
            require(fits, f"{name}_cache", "have contiguous blocks and tokens of whole 32-byte runs", cache.shape)
            cache = cache.view(pages[0], width // run, pages[1], run)
        writes[name] = tokens.flatten(0, -2)[:, None], cache
    store(slots_name, slots, nz=nz, **writes)
