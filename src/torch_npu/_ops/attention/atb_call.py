"""What the ATB library's attention ops share. Tokens lie end to end, and results mostly go to a tensor given."""

from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_npu._card.dtypes import HALF
from torch_npu._ops.attention.atb_masks import FRACTAL, is_fractal
from torch_npu._ops.attention.engine import attend_once
from torch_npu._ops.attention.layouts import as_bnsd, checked_bnsd, spans_of
from torch_npu._ops.attention.paging import Pages, blocks_of_each, check_table
from torch_npu._ops.attention.scoring import Scoring
from torch_npu._ops.checks import limit, limit_dtype, note, require, require_rank
from torch_npu._ops.versions import VersionedCall

Lengths = Tensor | Sequence[int]

CACHE_MODES = ("krope_ctkv", "int8_nzcache", "nzcache")
NEEDS_LENGTHS = "lengths that fit the query, the keys and the mask"
NEEDS_BLOCKS = "block ids in range, and the fixed triangle's values"
NEEDS_BOTH = f"{NEEDS_LENGTHS}; {NEEDS_BLOCKS}"


class Span(NamedTuple):
    """One sequence."""

    number: int
    rows: slice
    keys: int


def _checked_tokens(argument: str, tensor: Tensor, heads: int, dtype: torch.dtype) -> Tensor:
    require_rank(argument, tensor, 2, 3)
    limit_dtype(argument, tensor, [dtype])
    return checked_bnsd(argument, tensor, "TND" if tensor.dim() == 3 else "TH", heads)


def _numbers(argument: str, lengths: Lengths) -> list[int]:
    listed: list[int] = lengths.tolist() if isinstance(lengths, Tensor) else list(lengths)
    require(min(listed, default=0) >= 0, argument, "have no negative entry", listed)
    return listed


def named_mode(argument: str, given: str | None, choices: Collection[str], default: str = "") -> str:
    """Unless one is named, the default is the first choice."""
    mode = (default or next(iter(choices))) if given is None else given
    text = f"Unsupported {argument} value: '{mode}'"
    require(mode in choices, argument, f"be one of {', '.join(choices)}", mode, None, upstream=text)
    return mode


class AtbAttention(VersionedCall):
    query: Tensor
    num_heads: int
    num_kv_heads: int
    scale_value: float
    out: Tensor
    seq_len: Lengths | None = None  # each sequence's count of queries, which is otherwise 1
    context_lens: Lengths | None = None  # and of keys, which is otherwise that of its queries

    @property
    def kv_heads(self) -> int:
        return self.num_kv_heads or self.num_heads

    @property
    def out_dtype(self) -> torch.dtype:
        return self.query.dtype

    @cached_property
    def queries(self) -> Tensor:
        heads, kv_heads, name = self.num_heads, self.kv_heads, self.name
        require(heads > 0, name("num_heads"), "be greater than 0", heads)
        require(
            kv_heads > 0 and heads % kv_heads == 0, name("num_kv_heads"), f"divide the {heads} query heads", kv_heads
        )
        queries = _checked_tokens(name("query"), self.query, heads, self.query.dtype)
        limit(queries.shape[3] <= 576, name("query"), "have a head size of at most 576", queries.shape[3])
        return queries

    def check(self) -> None:
        self.check_query()
        width = self.check_keys()
        if (out := getattr(self, "out", None)) is not None:
            wanted = [self.queries.shape[2], self.num_heads, width]
            target = _checked_tokens(self.name("out"), out, self.num_heads, self.out_dtype)
            require(target.shape[2:] == (wanted[0], width), self.name("out"), f"have shape {wanted}", out.shape)
        self.check_lengths()
        self.check_mask()
        if self.lengths_are_lists:
            self.check_spans(self.spans)

    @property
    def lengths_are_lists(self) -> bool:
        return not (isinstance(self.seq_len, Tensor) or isinstance(self.context_lens, Tensor))

    def check_query(self) -> None:
        limit_dtype(self.name("query"), self.query, HALF)
        _ = self.queries

    def check_keys(self) -> int:
        """Returns the head size of the values."""
        raise NotImplementedError

    def check_mask(self) -> None:
        """What does not depend on the lengths."""

    def check_lengths(self) -> None:
        for field in ("seq_len", "context_lens"):
            if isinstance(lengths := getattr(self, field), Tensor):
                fits = lengths.dim() == 1 and not lengths.is_floating_point()
                require(fits, self.name(field), "be a vector of integers", lengths.shape)
                limit_dtype(self.name(field), lengths, (torch.int32, torch.uint32))
        if self.context_lens is not None:
            count = len(self.context_lens)
            if self.seq_len is None:
                self._fit_in_query(count)
            else:
                needed = f"have {count} entries like {self.name('context_lens')}"
                require(len(self.seq_len) == count, self.name("seq_len"), needed, len(self.seq_len))

    def _fit_in_query(self, used: int) -> None:
        held = self.queries.shape[2]
        require(used <= held, "the sequences", f"fit in the query's {held} tokens", used)
        # No error, since vllm-ascend pads the query to the size of a captured graph.
        if used < held:
            note(
                "The lengths cover fewer tokens than the query has. The other rows of the output are not written.",
                "Give a length for every token, or read only the rows that they cover.",
                source="upstream's op_plugin/ops/atb/, which does not compare the two",
            )

    @cached_property
    def spans(self) -> list[Span]:
        keys = None if self.context_lens is None else _numbers(self.name("context_lens"), self.context_lens)
        if self.seq_len is None:
            return [Span(index, slice(index, index + 1), count) for index, count in enumerate(keys or ())]
        counts = _numbers(self.name("seq_len"), self.seq_len)
        self._fit_in_query(sum(counts))
        return [Span(index, *pair) for index, pair in enumerate(zip(spans_of(counts), keys or counts, strict=True))]

    def check_spans(self, spans: list[Span]) -> None:
        """What depends on the lengths, and on no other values."""

    def check_values(self) -> None:
        """Of the mask."""

    def scoring(self, span: Span) -> Scoring:
        return Scoring(self.scale_value)

    def keys_and_values(self) -> Iterator[tuple[Tensor, Tensor]]:
        raise NotImplementedError

    def attended(self, queries: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Each sequence's rows, output and lse. All is checked before the first."""
        if not self.lengths_are_lists:
            self.check_spans(self.spans)
        self.check_values()
        for span, (key, value) in zip(self.spans, self.keys_and_values(), strict=True):
            yield span.rows, *attend_once(queries[:, :, span.rows], key, value, self.scoring(span))

    def by_head(self, tensor: Tensor) -> Tensor:
        return as_bnsd(tensor, "TND" if tensor.dim() == 3 else "TH", self.num_heads)

    def unused_rows(self, result: Tensor) -> Tensor:
        return result[self.spans[-1].rows.stop if self.spans else 0 :]

    def attend_into(self, out: Tensor) -> None:
        target = self.by_head(out)
        for rows, part, _ in self.attended(self.queries):
            target[:, :, rows] = part

    def shapes(self) -> Any:
        return None

    def compute(self) -> Any:
        self.attend_into(self.out)


class DenseAttention(AtbAttention):
    key: Tensor
    value: Tensor

    @cached_property
    def stored(self) -> tuple[Tensor, Tensor]:
        dtype, heads = self.query.dtype, self.kv_heads
        key = _checked_tokens(self.name("key"), self.key, heads, dtype)
        return key, _checked_tokens("value", self.value, heads, dtype)

    def check_keys(self) -> int:
        (key, value), width = self.stored, self.queries.shape[3]
        require(key.shape[3] == width, self.name("key"), f"have the query's head size, {width}", key.shape[3])
        return value.shape[3]

    def check_spans(self, spans: list[Span]) -> None:
        used, held = sum(span.keys for span in spans), min(x.shape[2] for x in self.stored)
        require(used <= held, "key and value", f"hold the {used} tokens of {self.name('seq_len')}", held)

    @property
    def columns(self) -> list[slice]:
        return spans_of(span.keys for span in self.spans)

    def keys_and_values(self) -> Iterator[tuple[Tensor, Tensor]]:
        key, value = self.stored
        for columns in self.columns:
            yield key[:, :, columns], value[:, :, columns]


class PagedAttention(AtbAttention):
    key_cache: Tensor
    value_cache: Tensor
    block_table: Tensor
    workspace: Tensor | None = None

    takes_flat_tokens = False  # [blocks, block size, heads * head size]

    def pages_of(self, field: str) -> Pages:
        cache, heads, name = getattr(self, field), self.kv_heads, self.name(field)
        require(cache is not None, name, "be given", None)
        limit_dtype(name, cache, [self.query.dtype])
        if is_fractal(cache):
            require(cache.shape[1] * FRACTAL % heads == 0, name, f"hold {heads} heads", cache.shape)
            return Pages(cache, 2, heads)
        flat = self.takes_flat_tokens and cache.dim() == 3 and cache.shape[2] % heads == 0
        fits = flat or (cache.dim() == 4 and cache.shape[2] == heads)
        require(fits, name, f"have shape [blocks, block size, {heads}, head size]", cache.shape)
        return Pages(cache, 1, heads)

    @cached_property
    def keys(self) -> Pages:
        return self.pages_of("key_cache")

    @cached_property
    def values(self) -> Pages:
        return self.pages_of("value_cache")

    def check_key_cache(self) -> None:
        keys, width, name = self.keys, self.queries.shape[3], self.name("key_cache")
        require(keys.width == width, name, f"have the query's head size, {width}", keys.width)
        limit(keys.block_size % 16 == 0, name, "have a block size that is a multiple of 16", keys.block_size)

    def check_keys(self) -> int:
        self.check_key_cache()
        same = (len(self.values.cache), self.values.block_size) == (len(self.key_cache), self.keys.block_size)
        needed = f"have as many blocks as {self.name('key_cache')}, of its size"
        require(same, self.name("value_cache"), needed, self.value_cache.shape)
        return self.values.width

    def check_lengths(self) -> None:
        super().check_lengths()
        assert self.context_lens is not None
        if not self.lengths_are_lists:
            check_table(self.block_table, len(self.context_lens), 0, self.keys)

    def check_spans(self, spans: list[Span]) -> None:
        check_table(self.block_table, len(spans), max((span.keys for span in spans), default=0), self.keys)

    def read(self, blocks: Tensor, length: int) -> tuple[Tensor, Tensor]:
        return self.keys.gather(blocks, length), self.values.gather(blocks, length)

    def keys_and_values(self) -> Iterator[tuple[Tensor, Tensor]]:
        lengths = [span.keys for span in self.spans]
        return map(self.read, blocks_of_each(self.block_table, lengths, self.keys), lengths)
