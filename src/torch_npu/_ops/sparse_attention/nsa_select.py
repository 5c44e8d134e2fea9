"""Native sparse attention, last step: each query attends to the blocks of keys that were chosen for it."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from torch_npu._card.chips import A2_A3
from torch_npu._card.units import ceil_div
from torch_npu._ops.attention.engine import Attended, attend, attend_backward
from torch_npu._ops.attention.layouts import COPIES, length_of, pieces_of
from torch_npu._ops.attention.paging import blocks_of_each
from torch_npu._ops.attention.scoring import Scoring
from torch_npu._ops.checks import limit, limit_dtype, require, require_shape
from torch_npu._ops.registry import fused
from torch_npu._ops.sparse_attention import sequences
from torch_npu._ops.sparse_attention.nsa_call import Packed, Paged

_INDICES = "topk_indices in range"
_LONGEST = 128 * 1024
_WIDTHS = (192, 128)


def _places(blocks: Tensor, size: int) -> Tensor:
    return (blocks.long()[..., None] * size + torch.arange(size, device="cpu")).flatten(-2)


def _require_below(indices: Tensor, least: int, blocks: int) -> None:
    if len(wrong := indices[(indices < least) | (indices >= blocks)]):
        require(False, "topk_indices", f"be from {least} to {blocks - 1}", int(wrong[0]))


class _Selection(Packed):
    topk_indices: Tensor

    def check(self) -> None:
        group, size = self.check_packed(), self.select_block_size
        self.limit_absent("as the card does not support it", "atten_mask")
        require_shape("topk_indices", self.topk_indices, (len(self.query), self.key.shape[1], self.select_block_count))
        limit_dtype("topk_indices", self.topk_indices, [torch.int32])
        limit(group <= 32, "each key head", "serve at most 32 query heads", group)
        limit(self.head_num <= 128, "head_num", "be at most 128", self.head_num)
        limit(len(self.spans) <= 65536, "query", "hold at most 65536 sequences", len(self.spans))
        for rows, columns in self.spans:
            keys, least = length_of(columns), size * self.select_block_count
            limit(keys >= least and keys % size == 0, "a sequence", f"have whole blocks, of {least} keys or more", keys)
            limit(max(keys, length_of(rows)) <= _LONGEST, "a sequence", f"have at most {_LONGEST} tokens", keys)

    def chunks(self) -> Iterator[tuple[slice, Tensor]]:
        """A few tokens at a time, with the [tokens, key heads, keys] rows that they select in a flattened key."""
        (_, heads, width), size = self.key.shape, self.select_block_size
        step = max(1, sequences.CHUNK_ELEMENTS // (heads * width * size * self.select_block_count))
        for span, columns in self.spans:
            _require_below(self.topk_indices[span], 0, length_of(columns) // size)
            for rows in pieces_of(span, step):
                places = _places(self.topk_indices[rows], size) + columns.start
                yield rows, places * heads + torch.arange(heads, device="cpu")[:, None]


def _backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    result0: Tensor,
    result1: Tensor,
    result2: Tensor,
    topk_indices: Tensor,
    scale_value: float,
    head_num: int,
    select_block_size: int,
    select_block_count: int,
    actual_seq_qlen: list[int],
    actual_seq_kvlen: list[int],
) -> tuple[Tensor, ...]:
    tensors = grad, query, key, value, result0, result1, result2, topk_indices
    lengths = {"actual_seq_qlen": actual_seq_qlen, "actual_seq_kvlen": actual_seq_kvlen}
    grad_op = torch.ops.npu.npu_nsa_select_attention_grad
    return tuple(grad_op(*tensors, scale_value, head_num, select_block_size, select_block_count, **lengths))


@fused(
    "npu_nsa_select_attention(Tensor query, Tensor key, Tensor value, Tensor topk_indices, float scale_value, "
    "int head_num, int select_block_size, int select_block_count, *, Tensor? atten_mask=None, "
    "int[]? actual_seq_qlen=None, int[]? actual_seq_kvlen=None) -> (Tensor, Tensor, Tensor)",
    differentiable=("query", "key", "value"),
    backward=_backward,
    chips=A2_A3,
    needs_values=_INDICES,
)
class SelectAttention(_Selection):
    def check(self) -> None:
        super().check()
        widths = self.key.shape[2], self.value.shape[2]
        limit(widths == _WIDTHS, "the head sizes", "be 192 and 128", widths)

    def shapes(self) -> tuple[Tensor, ...]:
        query = self.query
        statistics = (query.new_empty(*query.shape[:2], COPIES, dtype=torch.float32) for _ in range(2))
        return query.new_empty(*query.shape[:2], self.value.shape[2]), *statistics

    def compute(self) -> tuple[Tensor, ...]:
        (out, top, total), key, value = self.shapes(), self.key.flatten(0, 1), self.value.flatten(0, 1)
        for rows, chosen in self.chunks():
            queries = self.query[rows].float().unflatten(1, (self.key.shape[1], -1))
            scores = (queries @ key[chosen].float().mT).mul_(self.scale_value)
            peak = scores.amax(3, keepdim=True)
            mass = scores.sub_(peak).exp_().sum(3, keepdim=True)
            weights = scores.div_(mass).to(out.dtype).float()  # as the reference in upstream's test rounds them
            out[rows], top[rows], total[rows] = (x.flatten(1, 2) for x in (weights @ value[chosen].float(), peak, mass))
        return out, top, total


@fused(
    "npu_nsa_select_attention_grad(Tensor grad, Tensor query, Tensor key, Tensor value, Tensor attention_out, "
    "Tensor softmax_max, Tensor softmax_sum, Tensor topk_indices, float scale_value, int head_num, "
    "int select_block_size, int select_block_count, *, Tensor? atten_mask=None, int[]? actual_seq_qlen=None, "
    "int[]? actual_seq_kvlen=None) -> (Tensor, Tensor, Tensor)",
    chips=A2_A3,
    needs_values=_INDICES,
)
class SelectAttentionGrad(_Selection):
    grad: Tensor
    attention_out: Tensor
    softmax_max: Tensor
    softmax_sum: Tensor

    def check(self) -> None:
        super().check()
        for name in ("grad", "attention_out"):
            require_shape(name, getattr(self, name), (*self.query.shape[:2], self.value.shape[2]))
        for name in ("softmax_max", "softmax_sum"):
            require_shape(name, getattr(self, name), (*self.query.shape[:2], COPIES))
            limit_dtype(name, getattr(self, name), [torch.float32])

    def shapes(self) -> tuple[Tensor, ...]:
        return tuple(x.new_empty(x.shape) for x in (self.query, self.key, self.value))

    def compute(self) -> tuple[Tensor, ...]:
        (dquery, *results), key, value = self.shapes(), self.key.flatten(0, 1), self.value.flatten(0, 1)
        totals = [x.new_zeros(x.shape, dtype=torch.float32) for x in (key, value)]
        for rows, chosen in self.chunks():
            statistics = (x[rows, :, :1].float() for x in (self.softmax_max, self.softmax_sum))
            forward = Attended(self.attention_out[rows, :, None].float(), *statistics)
            operands = self.grad[rows, :, None], self.query[rows, :, None], key[chosen], value[chosen]
            grads = attend_backward(*operands, forward, Scoring(self.scale_value))
            dquery[rows] = grads.query[:, :, 0]
            for total, grad in zip(totals, (grads.key, grads.value), strict=True):
                total.index_add_(0, chosen.flatten(), grad.flatten(0, 2))
        return dquery, *(result.copy_(total.view(result.shape)) for result, total in zip(results, totals, strict=True))


@fused(
    "npu_nsa_select_attention_infer(Tensor query, Tensor key, Tensor value, Tensor topk_indices, float scale_value, "
    "int head_num, int key_value_head_num, int select_block_size, int select_block_count, int page_block_size, *, "
    'str layout="BSND", Tensor? atten_mask=None, Tensor? block_table=None, int[]? actual_seq_qlen=None, '
    "int[]? actual_seq_kvlen=None) -> Tensor",
    chips=A2_A3,
    needs_values=f"{_INDICES}, and block ids in range",
)
class SelectDecoding(Paged):
    """An index of -1 ends the list."""

    topk_indices: Tensor

    def check(self) -> None:
        self.check_layout("BSH", "BSND", "TND")
        group, heads = self.check_paged(cache_rank=4 if self.layout == "BSND" else 3), self.key_value_head_num
        batch, size, count = len(self.query), self.select_block_size, self.select_block_count
        require_shape("topk_indices", self.topk_indices, (batch, heads, count), (batch, 1, heads, count))
        limit_dtype("topk_indices", self.topk_indices, [torch.int32])
        limit(batch <= 3072, "query", "have at most 3072 sequences", batch)
        limit(heads <= 256, "key_value_head_num", "be at most 256", heads)
        limit(group <= 16, "each key head", "serve at most 16 query heads", group)
        widths = self.pages("key").width, self.pages("value").width
        limit(widths == _WIDTHS, "the head sizes", "be 192 and 128", widths)
        limit(self.page_block_size <= 128, "page_block_size", "be at most 128", self.page_block_size)
        limit(size % 16 == 0, "select_block_size", "be a multiple of 16", size)

    def shapes(self) -> Any:
        self.check_layout("BSH", "BSND", "TND")
        width = self.value.shape[3] if self.layout == "BSND" else self.value.shape[2] // self.key_value_head_num
        return self.query.new_empty(*self.query.shape[:-1], width * (self.head_num if self.layout == "BSH" else 1))

    def compute(self) -> Any:
        out, lengths = self.shapes().zero_(), self.actual_seq_kvlen or []
        page, size = self.page_block_size, self.select_block_size
        kv_heads, group = self.key_value_head_num, self.head_num // self.key_value_head_num
        head = torch.arange(kv_heads, device="cpu")[:, None]
        caches = [x.unflatten(2, (kv_heads, -1)) if x.dim() == 3 else x for x in (self.key, self.value)]
        for number, table in enumerate(blocks_of_each(self.block_table, lengths, self.pages("key"))):
            indices = self.topk_indices[number].reshape(kv_heads, -1)
            indices = indices.masked_fill((indices == -1).cummax(1).values, -1)
            _require_below(indices, -1, ceil_div(lengths[number], size))
            if not len(table):
                continue
            places = _places(indices, size)
            hidden = (places < 0) | (places >= lengths[number])
            places.masked_fill_(hidden, 0)
            key, value = (cache[table[places // page], places % page, head][None] for cache in caches)
            scoring = Scoring(self.scale_value, hidden=hidden.repeat_interleave(group, 0)[None, :, None])
            query = self.query[number].reshape(1, self.head_num, 1, -1)
            out[number] = attend(query, key, value, scoring).out.view(out.shape[1:])
        return out
