"""Reading whole sequences out of a paged cache."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from torch_npu._card.dtypes import INDICES
from torch_npu._card.errors import aclnn_failure
from torch_npu._core import dispatch
from torch_npu._ops.cache import pages
from torch_npu._ops.checks import limit_dtype, refuse, require, require_rank, require_shape
from torch_npu._ops.registry import fused
from torch_npu._ops.versions import VersionedCall

_LENGTHS = "no negative lengths or offsets"


@fused(
    "npu_gather_pa_kv_cache(Tensor key_cache, Tensor value_cache, Tensor block_tables, Tensor seq_lens, Tensor(a!) key,"
    " Tensor(b!) value, *, Tensor? seq_offset=None, bool is_seq_lens_cumsum=False) -> ()",
    needs_values=_LENGTHS,
)
class Gather(VersionedCall):
    """Sequences follow one another until the results are full. A block that does not exist reads as zeros."""

    key_cache: Tensor
    value_cache: Tensor
    block_tables: Tensor
    seq_lens: Tensor
    key: Tensor
    value: Tensor
    seq_offset: Tensor | None
    is_seq_lens_cumsum: bool

    needs_one_index_dtype = True

    def check(self) -> None:
        key, value, tables, nz = self.key, self.value, self.block_tables, pages.has_nz_format(self.key_cache)
        require_rank("key", key, 2, 3)
        require_rank("value", value, 2, 3)
        require(len(value) == len(key), "value", f"have room for {len(key)} tokens, as key has", value.shape)
        pages.check_layout("key", self.key_cache, key, nz)
        pages.check_layout("value", self.value_cache, value, nz)
        blocks, value_blocks = ((len(cache), cache.shape[1 + nz]) for cache in (self.key_cache, self.value_cache))
        require(blocks[1], "key_cache", "have a block size above 0", self.key_cache.shape)
        require(value_blocks == blocks, "value_cache", "have the blocks of key_cache", self.value_cache.shape)
        for field in ("block_tables", "seq_lens", "seq_offset"):
            limit_dtype(self.name(field), getattr(self, field), INDICES)
        if self.seq_lens.dtype is not tables.dtype and self.needs_one_index_dtype:
            # CANN's words, as a card printed them.
            kinds = [f"DT_{str(tensor.dtype).removeprefix('torch.').upper()}" for tensor in (tables, self.seq_lens)]
            text = f"The data type of blockTables[{kinds[0]}] and seqLens[{kinds[1]}] are not equal."
            refuse(aclnn_failure("aclnnGatherPaKvCache", text))
        require_rank(self.name("block_tables"), tables, 2)
        require_shape(self.name("seq_lens"), self.seq_lens, (len(tables) + self.is_seq_lens_cumsum,))
        require_shape(self.name("seq_offset"), self.seq_offset, (len(tables),))

    def shapes(self) -> Any:
        return None

    def compute(self) -> Any:
        key, tables, offsets, nz = self.key, self.block_tables, self.seq_offset, pages.has_nz_format(self.key_cache)
        keys, values = pages.by_slot(self.key_cache, nz), pages.by_slot(self.value_cache, nz)
        block_count, block_size = keys.shape[:2]
        lengths = self.seq_lens.long().diff() if self.is_seq_lens_cumsum else self.seq_lens.long()
        for field, tensor in (("seq_lens", lengths), ("seq_offset", offsets)):
            if tensor is not None and tensor.numel():
                require(tensor.min() >= 0, self.name(field), "give no negative count of tokens", int(tensor.min()))

        ends = lengths.clamp(max=len(key)).cumsum(0)
        tokens = torch.arange(min(len(key), int(ends[-1]) if len(ends) else 0), device=key.device)
        sequence = torch.searchsorted(ends, tokens, right=True)
        position = tokens - torch.cat((ends.new_zeros(1), ends))[sequence]
        # An offset counts in whole blocks only.
        column = position // block_size + (0 if offsets is None else offsets.long()[sequence] // block_size)
        listed = column < tables.shape[1]
        block = torch.full_like(column, -1)
        block[listed] = tables[sequence[listed], column[listed]].long()
        exists = (block >= 0) & (block < block_count)
        block, place = block[exists], position[exists] % block_size
        for source, result in ((keys, pages.as_bits(key)), (values, pages.as_bits(self.value))):
            result[tokens[exists]] = source[block, place].reshape(len(block), *result.shape[1:])
            result[tokens[~exists]] = 0


@fused(
    "npu_gather_pa_kv_cache_functional(Tensor key_cache, Tensor value_cache, Tensor block_tables, Tensor seq_lens,"
    " Tensor key, Tensor value, *, Tensor? seq_offset=None, bool is_seq_lens_cumsum=False) -> (Tensor, Tensor)",
    needs_values=_LENGTHS,
)
class GatherIntoCopies(Gather):
    def shapes(self) -> tuple[Tensor, Tensor]:
        return self.key.new_empty(self.key.shape), self.value.new_empty(self.value.shape)

    def compute(self) -> tuple[Tensor, Tensor]:
        key, value = self.key.clone(), self.value.clone()
        Gather.compute(self.replace(key=key, value=value))
        return key, value


@fused(
    "npu_paged_cache_load.out(Tensor key_cache, Tensor value_cache, Tensor block_table, Tensor context_lens, *,"
    " Tensor? seq_starts=None, bool cumsum=False, Tensor(a!) key, Tensor(b!) value) -> (Tensor(a!), Tensor(b!))",
    writes=("key", "value"),
    namespace="atb",
    needs_values=_LENGTHS,
)
class PagedCacheLoad(Gather):
    block_table: Tensor
    context_lens: Tensor
    seq_starts: Tensor | None
    cumsum: bool

    needs_one_index_dtype = False
    names: ClassVar = {
        "block_tables": "block_table",
        "seq_lens": "context_lens",
        "seq_offset": "seq_starts",
        "is_seq_lens_cumsum": "cumsum",
    }


def _load_into_new(
    keys: Tensor,
    values: Tensor,
    table: Tensor,
    lengths: Tensor,
    *,
    seq_starts: Tensor | None = None,
    cumsum: bool = False,
) -> tuple[Tensor, Tensor]:
    """As upstream does, it reads the lengths on the host to size the results."""
    counts = lengths.flatten().tolist()
    if min(counts, default=0) < 0:
        raise RuntimeError("Invalid context_lens: negative value encountered")
    tokens = sum(counts[-1:] if cumsum else counts)
    key, value = (cache.new_empty((tokens, *cache.shape[2:])) for cache in (keys, values))
    load = torch.ops.atb.npu_paged_cache_load.out
    return load(keys, values, table, lengths, seq_starts=seq_starts, cumsum=cumsum, key=key, value=value)


dispatch.library("atb").define(
    "npu_paged_cache_load(Tensor key_cache, Tensor value_cache, Tensor block_table, Tensor context_lens, *,"
    " Tensor? seq_starts=None, bool cumsum=False) -> (Tensor, Tensor)"
)
dispatch.register_kernel("atb::npu_paged_cache_load", _load_into_new, "CompositeImplicitAutograd")
