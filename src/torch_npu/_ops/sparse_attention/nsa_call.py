"""What the attention ops of native sparse attention share: packed sequences in training, and paged ones after it."""

from functools import cached_property

from torch import Tensor

from torch_npu._card.dtypes import HALF
from torch_npu._card.errors import Code
from torch_npu._ops.attention.layouts import require_heads, spans_ending_at
from torch_npu._ops.attention.paging import Pages, check_table
from torch_npu._ops.checks import limit, limit_dtype, one_of, require, require_rank, required
from torch_npu._ops.versions import VersionedCall


class NsaCall(VersionedCall):
    query: Tensor
    key: Tensor
    value: Tensor
    scale_value: float
    head_num: int
    select_block_size: int
    select_block_count: int
    atten_mask: Tensor | None
    actual_seq_qlen: list[int] | None
    actual_seq_kvlen: list[int] | None

    def check_heads(self, kv_heads: int) -> int:
        """Returns how many query heads share a key head."""
        for name in ("query", "key", "value"):
            require(getattr(self, name).numel(), name, "not be empty", getattr(self, name).shape)
            limit_dtype(name, getattr(self, name), HALF if name == "query" else [self.query.dtype])
        for name in ("head_num", "select_block_size", "select_block_count"):
            require(getattr(self, name) > 0, name, "be positive", getattr(self, name))
        require(self.head_num % kv_heads == 0, "key", f"have a divisor of the query's {self.head_num} heads", kv_heads)
        return self.head_num // kv_heads


class Packed(NsaCall):
    @cached_property
    def spans(self) -> list[tuple[slice, slice]]:
        """Of each sequence's queries and keys."""
        name, ends, key_ends = self.name("actual_seq_kvlen"), self.actual_seq_qlen or [], self.actual_seq_kvlen or []
        require(0 < len(ends) == len(key_ends), f"actual_seq_qlen and {name}", "have one length, above 0", key_ends)
        rows = spans_ending_at("actual_seq_qlen", ends, len(self.query))
        require(ends[-1] == len(self.query), "actual_seq_qlen", f"end at the {len(self.query)} tokens given", ends)
        return list(zip(rows, spans_ending_at(name, key_ends, len(self.key)), strict=True))

    def check_packed(self) -> int:
        query, key, value = self.query, self.key, self.value
        for name in ("query", "key", "value"):
            require_rank(name, getattr(self, name), 3)
        group = self.check_heads(max(1, key.shape[1]))
        require_heads("query", query, "TND", self.head_num)
        require(key.shape[2] == query.shape[2], "key", f"have the query's head size, {query.shape[2]}", key.shape)
        require(value.shape[:2] == key.shape[:2], "value", "have the key's tokens and heads", value.shape)
        limit(value.shape[2] <= key.shape[2], "value", "have a head size of at most the key's", value.shape)
        sizes = self.select_block_size, self.select_block_count
        limit(sizes == (64, 16), "select_block_size and select_block_count", "be 64 and 16", sizes)
        _ = self.spans
        return group


class Paged(NsaCall):
    """For one token of each sequence."""

    key_value_head_num: int
    page_block_size: int
    layout: str
    block_table: Tensor

    def check_layout(self, *layouts: str) -> None:
        text = f"layout only support {' or '.join(layouts)} now."
        require(self.layout in layouts, "layout", f"be {one_of(layouts)}", self.layout, upstream=text)
        heads, text = self.key_value_head_num, "key_value_head_num must be greater than 0."
        require(heads > 0, "key_value_head_num", "be positive", heads, Code.VALUE, upstream=text)

    def pages(self, name: str) -> Pages:
        return Pages(getattr(self, name), 1, self.key_value_head_num)

    def check_paged(self, cache_rank: int) -> int:
        query, heads, lengths = self.query, self.key_value_head_num, self.actual_seq_kvlen or []
        group, name = self.check_heads(heads), self.name("actual_seq_kvlen")
        require_heads("query", query, self.layout, self.head_num)
        require(self.layout == "TND" or query.shape[1] == 1, "query", "have one token in each sequence", query.shape)
        for field in ("key", "value"):
            cache = getattr(self, field)
            require_rank(field, cache, cache_rank)
            has_heads = cache.shape[2] % heads == 0 if cache_rank == 3 else cache.shape[2] == heads
            fits = has_heads and cache.shape[:2] == (len(self.key), self.page_block_size)
            require(fits, field, f"hold {heads} heads in {len(self.key)} blocks of {self.page_block_size}", cache.shape)
        width = query[0].numel() // self.head_num
        require(self.pages("key").width == width, "key", f"have the query's head size, {width}", self.key.shape)
        fits = len(lengths) == len(query) and min(lengths) >= 0
        require(fits, name, f"be {len(query)} lengths", self.actual_seq_kvlen)
        check_table(required("block_table", self.block_table), len(query), max(lengths), self.pages("key"))
        self.limit_absent("as the card does not support it", "atten_mask")
        return group
