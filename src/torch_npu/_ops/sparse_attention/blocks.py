"""Attention under a mask of blocks, of which only those that are on are computed."""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from torch_npu._card import findings
from torch_npu._card.chips import A2_A3
from torch_npu._card.dtypes import HALF
from torch_npu._card.units import ceil_div
from torch_npu._ops.attention.engine import Attended, attend_backward, attend_once
from torch_npu._ops.attention.layouts import as_bnsd, length_of, require_heads, spans_of
from torch_npu._ops.attention.scoring import Scoring
from torch_npu._ops.call import FusedCall
from torch_npu._ops.checks import limit, limit_dtype, note, require, require_choice, require_rank, require_shape
from torch_npu._ops.moe.expected import scalar_type
from torch_npu._ops.registry import fused


class _Part(NamedTuple):
    """Queries of one head that see the same keys. Its methods take BNSD tensors and keep their rank."""

    batch: int
    head: int
    kv_head: int
    rows: slice
    columns: Tensor

    def queries(self, tensor: Tensor) -> Tensor:
        return tensor[self.batch, self.head, self.rows][None, None]

    def keys(self, tensor: Tensor) -> Tensor:
        return tensor[self.batch, self.kv_head].index_select(0, self.columns)[None, None]

    def add_to_keys(self, tensor: Tensor, part: Tensor) -> None:
        tensor[self.batch, self.kv_head].index_add_(0, self.columns, part[0, 0].float())


class _BlockSparse(FusedCall):
    query: Tensor
    key: Tensor
    value: Tensor
    block_sparse_mask: Tensor
    block_shape: list[int] | None
    actual_seq_lengths: list[int] | None
    actual_seq_lengths_kv: list[int] | None
    q_input_layout: str
    kv_input_layout: str
    num_key_value_heads: int
    scale_value: float

    @property
    def block(self) -> list[int]:
        return self.block_shape or []

    @cached_property
    def spans(self) -> tuple[list[slice], list[slice]]:
        rows = _spans("actual_seq_lengths", self.actual_seq_lengths, self.query)
        return rows, _spans("actual_seq_lengths_kv", self.actual_seq_lengths_kv, self.key)

    def check(self) -> None:
        query, key, layout, kv_heads = self.query, self.key, self.q_input_layout, self.num_key_value_heads
        if len(set(dtypes := [x.dtype for x in (query, key, self.value)])) > 1:
            names = [scalar_type(dtype) for dtype in dtypes]
            text = "query, key, value must have the same dtype, got query={}, key={}, value={}".format(*names)
            limit(False, "key and value", "have the query's dtype", dtypes, upstream=text)
        require_choice("q_input_layout", layout, ("TND", "BNSD"))
        require_choice("kv_input_layout", self.kv_input_layout, (layout,))
        require_rank("query", query, len(layout))
        heads, width = query.shape[1], query.shape[-1]
        require(0 < kv_heads <= heads and heads % kv_heads == 0, "num_key_value_heads", f"divide {heads}", kv_heads)
        require_heads("key", key, layout, kv_heads)
        require(key.shape[-1] == width, "key", f"have the query's head size, {width}", key.shape)
        require_shape("value", self.value, key.shape)
        limit_dtype("query", query, HALF)
        _check_block_shape(self.block)
        rows, columns = self.spans
        together = bool(self.actual_seq_lengths) == bool(self.actual_seq_lengths_kv)
        limit(together, "actual_seq_lengths and actual_seq_lengths_kv", "come together", "only one")
        require(len(columns) == len(rows), "key", f"hold the query's {len(rows)} sequences", len(columns))
        longest = (max(map(length_of, spans), default=0) for spans in (rows, columns))
        blocks = [ceil_div(length, size) for length, size in zip(longest, self.block, strict=False)]
        shape = self.block_sparse_mask.shape
        fits = len(shape) == 4 and shape[:2] == (len(rows), heads) and shape[2] >= blocks[0] and shape[3] >= blocks[1]
        require(fits, "block_sparse_mask", f"have shape {[len(rows), heads, *blocks]}", shape)
        limit_dtype("block_sparse_mask", self.block_sparse_mask, [torch.int8, torch.int32, torch.bool])

    def parts(self) -> Iterator[_Part]:
        (height, width), group = self.block[:2], self.query.shape[1] // self.num_key_value_heads
        for index, (queries, keys) in enumerate(zip(*self.spans, strict=True)):
            if not (length_of(queries) and length_of(keys)):
                continue
            batch = index if self.q_input_layout == "BNSD" else 0
            block_of_key = torch.arange(length_of(keys), device="cpu") // width
            for head, mask in enumerate(self.block_sparse_mask[index, :, : ceil_div(length_of(queries), height)] != 0):
                patterns, counts = mask.unique_consecutive(dim=0, return_counts=True)
                start = queries.start
                for pattern, count in zip(patterns, counts.tolist(), strict=True):
                    run = slice(start, start := min(start + count * height, queries.stop))
                    if len(seen := pattern[block_of_key].nonzero()):
                        yield _Part(batch, head, head // group, run, seen[:, 0] + keys.start)


def _check_block_shape(block_shape: list[int]) -> None:
    require(len(block_shape) >= 2 and min(block_shape[:2]) > 0, "block_shape", "be two positive sizes", block_shape)
    limit(block_shape[1] % 128 == 0, "block_shape[1]", "be a multiple of 128", block_shape[1])


def _spans(name: str, lengths: list[int] | None, tensor: Tensor) -> list[slice]:
    """Unlike the other attention ops, this one takes plain lengths in TND too."""
    if tensor.dim() == 3:
        require(lengths, name, "be specified in layout TND", lengths)
        assert lengths
        fits = min(lengths) >= 0 and sum(lengths) <= len(tensor)
        require(fits, name, f"be lengths, not running sums, within the {len(tensor)} tokens given", lengths)
        return spans_of(lengths)
    batch, _, most, _ = tensor.shape
    lengths = lengths or [most] * batch
    fits = len(lengths) == batch and all(0 <= length <= most for length in lengths)
    require(fits, name, f"be {batch} lengths from 0 to {most}", lengths)
    return [slice(0, length) for length in lengths]


def _backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    result0: Tensor,
    result1: Tensor,
    block_sparse_mask: Tensor,
    block_shape: list[int],
    actual_seq_lengths: list[int] | None,
    actual_seq_lengths_kv: list[int] | None,
    q_input_layout: str,
    kv_input_layout: str,
    num_key_value_heads: int,
    scale_value: float,
    softmax_lse_flag: int | None,
) -> tuple[Tensor, ...]:
    if not softmax_lse_flag:
        findings.note_difference(
            "npu_block_sparse_attention",
            "The backward reads softmax_lse, which the card writes only on request.",
            source="upstream's documentation of torch_npu.npu_block_sparse_attention",
            fix="Pass softmax_lse_flag=1.",
        )
    operands = grad, query, key, value, result0, result1, block_sparse_mask, block_shape
    options = actual_seq_lengths, actual_seq_lengths_kv, q_input_layout, kv_input_layout, num_key_value_heads
    return tuple(torch.ops.npu.npu_block_sparse_attention_backward(*operands, *options, scale_value))


@fused(
    "npu_block_sparse_attention(Tensor query, Tensor key, Tensor value, Tensor block_sparse_mask, int[] block_shape, "
    '*, str q_input_layout="TND", str kv_input_layout="TND", int num_key_value_heads=1, float scale_value=0.0, '
    "int inner_precise=1, int[]? actual_seq_lengths=None, int[]? actual_seq_lengths_kv=None, int? softmax_lse_flag=0)"
    " -> (Tensor, Tensor)",
    differentiable=("query", "key", "value"),
    backward=_backward,
    chips=A2_A3,
)
class BlockSparseAttention(_BlockSparse):
    inner_precise: int
    softmax_lse_flag: int | None

    def check(self) -> None:
        super().check()
        query, precision = self.query, self.inner_precise
        limit(query.shape[-1] in (64, 128), "query", "have a head size of 64 or 128", query.shape)
        limit(self.softmax_lse_flag in (None, 0, 1), "softmax_lse_flag", "be 0 or 1", self.softmax_lse_flag)
        limit(precision in (0, 1), "inner_precise", "be 0 or 1", precision)
        limit(query.dtype != torch.bfloat16 or precision == 0, "inner_precise", "be 0 with bfloat16", precision)
        if not self.scale_value:
            note("scale_value is 0, its default, so every key gets the same weight.")

    def shapes(self) -> tuple[Tensor, Tensor]:
        query = self.query
        require_rank("query", query, 3, 4)
        _check_block_shape(self.block)
        return query.new_empty(query.shape), query.new_empty(*query.shape[:-1], 1, dtype=torch.float32)

    def compute(self) -> tuple[Tensor, Tensor]:
        (out, lse), scoring = self.shapes(), Scoring(self.scale_value)
        tensors = self.query, self.key, self.value, out.zero_(), lse.fill_(-math.inf)
        queries, keys, values, outs, lses = (as_bnsd(x, self.q_input_layout, 0) for x in tensors)
        for part in self.parts():
            attended, logs = attend_once(part.queries(queries), part.keys(keys), part.keys(values), scoring)
            part.queries(outs).copy_(attended)
            part.queries(lses).copy_(logs[..., None])
        return out, lse


@fused(
    "npu_block_sparse_attention_backward(Tensor d_out, Tensor query, Tensor key, Tensor value, Tensor attention_out, "
    "Tensor softmax_lse, Tensor block_sparse_mask, int[]? block_shape, int[]? actual_seq_lengths, "
    "int[]? actual_seq_lengths_kv, str q_input_layout, str kv_input_layout, int num_key_value_heads, "
    "float scale_value) -> (Tensor, Tensor, Tensor)",
    chips=A2_A3,
)
class BlockSparseAttentionBackward(_BlockSparse):
    d_out: Tensor
    attention_out: Tensor
    softmax_lse: Tensor

    @property
    def block(self) -> list[int]:
        return self.block_shape if self.block_shape and len(self.block_shape) >= 2 else [128, 128]

    def check(self) -> None:
        for name, layout in (("actual_seq_lengths", "q_input_layout"), ("actual_seq_lengths_kv", "kv_input_layout")):
            if getattr(self, layout) == "TND" and not getattr(self, name):
                require(False, name, "be given", None, upstream=f"{name} must be specified when {layout} is TND")
        super().check()
        query, width = self.query, self.query.shape[-1]
        text = f"head_dim must be <= 128, but got {width}" if width > 128 else ""
        limit(width == 128, "query", "have a head size of 128", query.shape, upstream=text)
        require_shape("d_out", self.d_out, query.shape)
        require_shape("attention_out", self.attention_out, query.shape)
        require_shape("softmax_lse", self.softmax_lse, (*query.shape[:-1], 1))

    def shapes(self) -> tuple[Tensor, ...]:
        return tuple(x.new_empty(x.shape) for x in (self.query, self.key, self.value))

    def compute(self) -> tuple[Tensor, ...]:
        sources = self.query, self.key, self.value
        results = [x.new_zeros(x.shape, dtype=torch.float32) for x in sources]
        tensors = self.d_out, *sources, self.attention_out, self.softmax_lse, *results
        grad, queries, keys, values, out, lse, dquery, dkey, dvalue = (
            as_bnsd(x, self.q_input_layout, 0) for x in tensors
        )
        for part in self.parts():
            logs = part.queries(lse)[..., 0].float()
            forward = Attended(part.queries(out).float(), logs, torch.ones_like(logs))
            operands = part.queries(grad), part.queries(queries), part.keys(keys), part.keys(values)
            grads = attend_backward(*operands, forward, Scoring(self.scale_value))
            part.queries(dquery).copy_(grads.query)
            part.add_to_keys(dkey, grads.key)
            part.add_to_keys(dvalue, grads.value)
        return tuple(result.to(x.dtype) for result, x in zip(results, sources, strict=True))
