"""Writing the latent and the rotary key of each token to caches of shape [blocks, block size, 1, width]."""

import torch
from torch import Tensor

from torch_npu._card import findings
from torch_npu._card.units import ceil_div
from torch_npu._ops.cache import pages
from torch_npu._ops.checks import note, require, require_shape


def require_block_count(name: str, blocks: Tensor, lengths: list[int], cache: Tensor) -> list[int]:
    """Returns how many blocks each sequence takes."""
    require(cache.shape[1] > 0, "the cache", "have blocks of at least one token", cache.shape[1])
    counts = [ceil_div(length, cache.shape[1]) for length in lengths]
    require(blocks.numel() == sum(counts), name, f"name {sum(counts)} blocks", blocks.shape)
    return counts


def slots_in_blocks(name: str, blocks: Tensor, lengths: list[int], cache: Tensor) -> Tensor:
    """Each sequence fills whole blocks from their start, and takes the next ones that `blocks` lists."""
    (room, block_size), counts = cache.shape[:2], require_block_count(name, blocks, lengths, cache)
    last = int(blocks.max()) if blocks.numel() else -1
    require(last < room or not room, name, f"lie within the cache's {room} blocks", f"block {last}")
    slots = blocks.reshape(-1, 1).long().clamp(min=-1) * block_size + torch.arange(block_size, device="cpu")
    each = [part.flatten()[:length] for part, length in zip(slots.split(counts), lengths, strict=True)]
    return torch.cat([slots.new_empty(0), *each])


def check_caches(*, nz: bool, **pairs: tuple[int, Tensor]) -> None:
    """Takes (width of a token, cache) pairs."""
    blocks = next(iter(pairs.values()))[1].shape[:2]
    for name, (width, cache) in pairs.items():
        require_shape(f"{name}_cache", cache, (*blocks, 1, width))
        if nz:
            fits = width * cache.itemsize % 32 == 0 and cache[:1].is_contiguous()
            require(fits, f"{name}_cache", "have contiguous blocks and tokens of whole 32-byte runs", cache.shape)


def write(slots_name: str, slots: Tensor, *, nz: bool, **pairs: tuple[Tensor, Tensor]) -> None:
    """Takes (tokens, cache) pairs. An NZ cache has the plain shape, but each block holds runs of 32 bytes."""
    if findings.observer and len((used := slots[slots >= 0]).unique()) < len(used):
        note(f"{slots_name} names a slot twice. Which token the card leaves there is undefined.")
    writes = {}
    for name, (tokens, cache) in pairs.items():
        if nz:
            run = 32 // cache.itemsize
            cache = cache.view(len(cache), tokens.shape[-1] // run, cache.shape[1], run)
        writes[name] = tokens.flatten(0, -2)[:, None], cache
    pages.check_store(slots_name, slots, nz=nz, **writes)
    pages.write(slots_name, slots, nz=nz, **writes)
