"""Attention in which each query has its own list of keys, as in DeepSeek-V3.2."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import ClassVar

import torch
from torch import Tensor

from torch_npu._card.chips import A2_AND_LATER, ONLY_950
from torch_npu._card.dtypes import HALF
from torch_npu._card.per_chip import PerChip
from torch_npu._ops.attention.engine import NO_SCORE, attend
from torch_npu._ops.attention.scoring import Scoring
from torch_npu._ops.call import FusedCall
from torch_npu._ops.checks import limit, limit_chip, limit_dtype, note, on_this_chip, require, require_shape
from torch_npu._ops.registry import fused
from torch_npu._ops.sparse_attention.sequences import (
    NEEDS_VALUES,
    Layout,
    Selection,
    by_token,
    check_indices,
    limit_window,
    require_not_empty,
    selections,
    take,
)

LATENT, ROPE = 512, 64
_POWERS_OF_TWO = (1, 2, 4, 8, 16, 32, 64, 128)
_TAKES_ANY_HEADS_AND_NO_BLOCKS = PerChip(False, A5=True)


def check_operands(
    query: Tensor, key: Tensor, query_rope: Tensor | None, key_rope: Tensor | None, width: int = LATENT
) -> None:
    limit_dtype("query", query, HALF)
    for name, tensor in (("key", key), ("query_rope", query_rope), ("key_rope", key_rope)):
        limit_dtype(name, tensor, [query.dtype])
    require(key.shape[-1] == query.shape[-1], "key", f"have the query's head size, {query.shape[-1]}", key.shape)
    limit(query.shape[-1] == width, "query", f"have a head size of {width}", query.shape)
    require((query_rope is None) == (key_rope is None), "query_rope and key_rope", "come together", "only one")
    if query_rope is not None:
        require_shape("query_rope", query_rope, (*query.shape[:-1], *query_rope.shape[-1:]))
        require_shape("key_rope", key_rope, (*key.shape[:-1], query_rope.shape[-1]))
        limit(query_rope.shape[-1] == ROPE, "query_rope", f"have a head size of {ROPE}", query_rope.shape)


def check_selection(query: Tensor, sparse_indices: Tensor, block_size: int = 1) -> None:
    require(0 < block_size < 2**31, "sparse_block_size", "be a positive int32", block_size)
    require_shape("sparse_indices", sparse_indices, (*query.shape[:-2], 1, *sparse_indices.shape[-1:]))
    require(sparse_indices.numel(), "sparse_indices", "not be empty", sparse_indices.shape)
    check_indices(sparse_indices)


def statistics_shape(query: Tensor, kv_heads: int = 1) -> tuple[int, ...]:
    return (*query.shape[:-3], kv_heads, query.shape[-3], query.shape[-2] // kv_heads)


def joined(plain: Tensor, rope: Tensor | None) -> Tensor:
    return plain if rope is None else torch.cat((plain, rope), -1)


def take_joined(plain: Tensor, rope: Tensor | None, slots: Tensor) -> Tensor:
    return joined(take(plain, slots), None if rope is None else take(rope, slots))


def selections_of(layout: Layout, query: Tensor, key: Tensor, indices: Tensor, size: int = 1) -> Iterator[Selection]:
    return selections(layout.sequences(query, key), by_token(indices)[:, 0], size, query.shape[-1])


class SelectedAttention(FusedCall):
    query: Tensor
    key: Tensor
    value: Tensor
    sparse_indices: Tensor
    scale_value: float
    block_table: Tensor | None
    actual_seq_lengths_query: Tensor | None
    actual_seq_lengths_kv: Tensor | None
    sparse_block_size: int
    layout_query: str
    layout_kv: str
    sparse_mode: int
    pre_tokens: int
    next_tokens: int
    attention_mode: int
    sinks: Tensor | None

    largest_block: ClassVar[int]

    @cached_property
    def token_layout(self) -> Layout:
        names = "layout_query", "layout_kv", "actual_seq_lengths_query", "actual_seq_lengths_kv"
        lengths = self.actual_seq_lengths_query, self.actual_seq_lengths_kv
        return Layout(self.layout_query, self.layout_kv, *lengths, names, self.sparse_mode, self.block_table)

    def check(self) -> None:
        query, key, size, layout = self.query, self.key, self.sparse_block_size, self.layout_query
        for name in ("query", "key", "sparse_indices"):
            require_not_empty(name, getattr(self, name))
        text = f"The layout of query only support BSND and TND, but got {layout}"
        require(layout in ("BSND", "TND"), "layout_query", "be BSND or TND", layout, upstream=text)
        text = f"When the layout of query is {layout}, the query dimension must be {len(layout)}, but got {query.dim()}"
        require(query.dim() == len(layout), "query", f"have {len(layout)} dimensions", query.shape, upstream=text)
        self.token_layout.check(query, key)
        check_selection(query, self.sparse_indices, size)
        limit_window(self.pre_tokens, self.next_tokens)
        limit(self.attention_mode == 2, "attention_mode", "be 2", self.attention_mode)
        heads = query.shape[-2]
        if _TAKES_ANY_HEADS_AND_NO_BLOCKS.here:
            limit(heads <= 128, "query", "have at most 128 heads", heads)
            limit(size == 1, "sparse_block_size", f"be 1 {on_this_chip()}", size)
        else:
            limit(heads in _POWERS_OF_TWO, "query", "have a number of heads that is a power of two, up to 128", heads)
            fits = size in _POWERS_OF_TWO and size <= self.largest_block
            limit(fits, "sparse_block_size", f"be a power of two, up to {self.largest_block}", size)
        if self.token_layout.paged:
            limit(key.shape[1] % size == 0, "sparse_block_size", f"divide the block size, {key.shape[1]}", size)
        if self.sinks is not None:
            limit_chip(ONLY_950, "a call with sinks")
            limit_dtype("sinks", self.sinks, [torch.float32])
            require_shape("sinks", self.sinks, (heads,))

    def attend(self, query: Tensor, read: Callable[[Tensor], tuple[Tensor, Tensor]], width: int) -> tuple[Tensor, ...]:
        """`read` gives the keys and values in some slots. To the engine, each token is a batch with one query."""
        chosen = selections_of(self.token_layout, self.query, self.key, self.sparse_indices, self.sparse_block_size)
        queries = by_token(query)[:, :, None]
        out = query.new_zeros(*queries.shape[:3], width)
        top = query.new_full(queries.shape[:3], NO_SCORE, dtype=torch.float32)
        total = torch.ones_like(top)
        if self.sinks is not None:
            top.copy_(self.sinks[:, None])
        for rows, slots, hidden in chosen:
            keys, values = read(slots)
            scoring = Scoring(self.scale_value, hidden=hidden[:, None, None], sink=self.sinks)
            out[rows], top[rows], total[rows] = attend(queries[rows], keys[:, None], values[:, None], scoring)
        shape = statistics_shape(query)
        return out.view(*query.shape[:-1], width), top.view(shape), total.view(shape)


def _backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sparse_indices: Tensor,
    result0: Tensor,
    result1: Tensor,
    result2: Tensor,
    scale_value: float,
    sparse_block_size: int,
    query_rope: Tensor | None,
    key_rope: Tensor | None,
    actual_seq_lengths_query: Tensor | None,
    actual_seq_lengths_kv: Tensor | None,
    layout_query: str,
    layout_kv: str,
    sparse_mode: int,
) -> tuple[Tensor, ...]:
    if layout_kv != layout_query:
        raise RuntimeError("npu_sparse_flash_attention has no backward for a paged cache.")
    operands = query, key, value, sparse_indices, grad, result0, result1, result2, scale_value, sparse_block_size
    options = query_rope, key_rope, actual_seq_lengths_query, actual_seq_lengths_kv, layout_query, sparse_mode
    return tuple(torch.ops.npu.npu_sparse_flash_attention_grad(*operands, *options))


@fused(
    "npu_sparse_flash_attention(Tensor query, Tensor key, Tensor value, Tensor sparse_indices, float scale_value, *, "
    "Tensor? block_table=None, Tensor? actual_seq_lengths_query=None, Tensor? actual_seq_lengths_kv=None, "
    'Tensor? query_rope=None, Tensor? key_rope=None, int sparse_block_size=1, str layout_query="BSND", '
    'str layout_kv="BSND", int sparse_mode=3, int pre_tokens=9223372036854775807, '
    "int next_tokens=9223372036854775807, int attention_mode=0, bool return_softmax_lse=False, Tensor? sinks=None)"
    " -> (Tensor, Tensor, Tensor)",
    differentiable=("query", "key", "value", "query_rope", "key_rope"),
    backward=_backward,
    chips=A2_AND_LATER,
    needs_values=NEEDS_VALUES,
)
class SparseAttention(SelectedAttention):
    query_rope: Tensor | None
    key_rope: Tensor | None
    return_softmax_lse: bool

    largest_block = 128

    def check(self) -> None:
        super().check()
        check_operands(self.query, self.key, self.query_rope, self.key_rope)
        require_shape("value", self.value, self.key.shape)
        limit_dtype("value", self.value, [self.query.dtype])
        if self.token_layout.paged:
            limit(not self.return_softmax_lse, "return_softmax_lse", "be False in PA_BSND", True)
        self.token_layout.limit_strides(key=self.key, value=self.value, key_rope=self.key_rope)

    def shapes(self) -> tuple[Tensor, ...]:
        query = self.query
        self.token_layout.check_ranks(query, self.key)
        shape = statistics_shape(query, self.key.shape[-2]) if self.return_softmax_lse else (0,)
        return query.new_empty(query.shape), *(query.new_empty(shape, dtype=torch.float32) for _ in range(2))

    def compute(self) -> tuple[Tensor, ...]:
        key, value = self.key, self.value
        shared = value.data_ptr() == key.data_ptr() and value.stride() == key.stride() and value.dtype == key.dtype

        def read(slots: Tensor) -> tuple[Tensor, Tensor]:
            keys = take_joined(key, self.key_rope, slots)
            values = latent = keys[..., : key.shape[-1]]
            if not shared and not torch.equal(values := take(value, slots), latent):
                note("In attention_mode 2 the card takes key and value to be the same data, but they differ.")
            return keys, values

        out, top, total = self.attend(joined(self.query, self.query_rope), read, value.shape[-1])
        return (out, top, total) if self.return_softmax_lse else (out, top.new_empty(0), top.new_empty(0))
