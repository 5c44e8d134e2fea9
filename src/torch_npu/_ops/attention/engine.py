"""Softmax attention and its gradients on host tensors, in memory linear in sequence length.

Query, key and value are [batch, heads, length, width], of any float dtypes and strides. Each key head serves an equal
run of query heads. The caller has checked the shapes.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from torch_npu._aten.wide import has_fast_products
from torch_npu._ops.attention.layouts import length_of
from torch_npu._ops.attention.scoring import Scoring, block_of

# The maximum of a row that sees no key. Being finite, it lets partial results be merged without NaNs.
NO_SCORE = torch.finfo(torch.float32).min

_TILE_ROWS = 256
_FEWEST_ROWS = 32
_TILE_ELEMENTS_PER_THREAD = 1 << 18  # what a core's cache holds


class Attended(NamedTuple):
    """In float32. A query that sees no key has an output of 0, a maximum of NO_SCORE and a sum of 1."""

    out: Tensor
    max: Tensor  # [batch, heads, queries]
    sum: Tensor  # of exp(score - max), before dropout

    @property
    def lse(self) -> Tensor:
        return self.max + self.sum.log()


class Gradients(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    sink: Tensor | None


class _Block(NamedTuple):
    """Some queries of every head, and the keys that they may see."""

    rows: slice
    columns: slice
    addend: Tensor | None  # the bias and -inf where hidden, for as many of the last columns as it has


class _Tile(NamedTuple):
    """The part of a block that is computed at once."""

    block: _Block
    batches: slice
    heads: slice
    kv_heads: slice

    @property
    def queries(self) -> tuple[slice, slice, slice]:
        return self.batches, self.heads, self.block.rows

    @property
    def keys(self) -> tuple[slice, slice, slice]:
        return self.batches, self.kv_heads, self.block.columns

    def grouped(self, tensor: Tensor) -> Tensor:
        """Stacks the rows of the query heads that share a key head, so that one product serves them all."""
        return tensor.reshape(tensor.shape[0], length_of(self.kv_heads), -1, tensor.shape[-1])

    def product(self, by_query: Tensor, by_key: Tensor, scratch: Tensor | None = None) -> Tensor:
        """In the memory of `scratch`, if given: the page faults of a fresh tile cost more than its softmax."""
        out = None if scratch is None else scratch.resize_(0)
        return torch.matmul(self.grouped(by_query), by_key, out=out).view(*by_query.shape[:3], -1)


def attend(query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Attended:
    """In tiles, since PyTorch's flash kernel would need a second pass over all scores to find their maxima."""
    query = _widened(query) * (1 if scoring.rounds_products else scoring.scale)
    if query.shape[2] > _block_rows(query, key):  # otherwise each key is read once, and is widened in the cache
        key, value = _widened(key), _widened(value)
    out = query.new_zeros(*query.shape[:3], value.shape[3])
    top = query.new_full((*query.shape[:3], 1), NO_SCORE)
    total, scratch = torch.zeros_like(top), query.new_empty(0)
    for block in _blocks(query, key, scoring):
        for tile in _tiles(block, query, key):
            scores = _scores(tile, query, key, scoring, scratch)
            top[tile.queries] = peak = scores.amax(-1, keepdim=True).clamp_(min=NO_SCORE)
            weights = _exp_(scores.sub_(peak))
            total[tile.queries] = weights.sum(-1, keepdim=True)
            if scoring.dropout:
                weights.mul_(_kept(tile, query, scoring))
            if scoring.weight_scale is not None:
                weights.mul_(scoring.weight_scale).round_().clamp_(-128, 127)
            out[tile.queries] = tile.product(weights, value[tile.keys].float())
    if scoring.sink is not None:
        sink = scoring.sink.float().view(-1, 1, 1)
        peak = torch.maximum(top, sink)
        shrink = (top - peak).exp_()
        out, total, top = out.mul_(shrink), total * shrink + (sink - peak).exp_(), peak
    return Attended(out.div_(total.clamp_(min=1)), top[..., 0], total[..., 0])


def attend_once(query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> tuple[Tensor, Tensor]:
    """For callers with no backward: the output, and the log of each softmax's denominator, -inf with no key."""
    causal = _flash_causality(query, key, value, scoring)
    # Tiles spare widening all of a large cache for the sake of a few queries.
    if causal is not None and scoring.sink is None and (query.shape[2] >= _FEWEST_ROWS or key.numel() <= 1 << 20):
        stacked = query if causal else query.reshape(*key.shape[:2], -1, query.shape[3])
        q, k, v = (x.float() if x.stride(3) == 1 else _widened(x) for x in (stacked, key, value))
        out, lse = torch._scaled_dot_product_flash_attention_for_cpu(q, k, v, is_causal=causal, scale=scoring.scale)
        if lse.all():  # the kernel takes a short row of NaNs for an empty one, and gives zeros
            return out.reshape(query.shape), lse.reshape(query.shape[:3])
    attended = attend(query, key, value, scoring)
    return attended.out, attended.lse.masked_fill_(attended.max == NO_SCORE, -math.inf)


def attend_backward(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, forward: Attended, scoring: Scoring
) -> Gradients:
    """The gradients are float32 or have the inputs' dtype. That of the bias goes to its `add_grad`."""
    flash = _flash_backward(grad, query, key, value, forward, scoring)
    if flash and scoring.sink is None:
        return Gradients(*flash, None)
    grad = _widened(grad)
    expected = (grad * forward.out).sum(-1, keepdim=True)
    grads = flash or _tiled_backward(grad, _widened(query), _widened(key), _widened(value), forward, expected, scoring)
    if scoring.sink is None:
        return Gradients(*grads, None)
    share = (scoring.sink.float().view(-1, 1) - forward.max).exp_() / forward.sum
    return Gradients(*grads, -(share * expected[..., 0]).sum((0, 2)))


def _flash_causality(query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> bool | None:
    """The `is_causal` with which PyTorch's flash kernels give these scores, if there is one."""
    extras = scoring.hidden is not None or scoring.bias or scoring.dropout
    rounds = scoring.rounds_products or scoring.weight_scale is not None
    if extras or rounds or value.shape[3] != key.shape[3] or not (query.numel() and key.numel()):
        return None
    first, last, prefix = scoring.window
    if first > 1 - query.shape[2]:
        return None
    if last >= key.shape[2] - 1:
        return False
    return True if last == 0 and prefix <= 1 else None


def _flash_backward(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, forward: Attended, scoring: Scoring
) -> tuple[Tensor, Tensor, Tensor] | None:
    """None where PyTorch's kernel does not serve."""
    if (causal := _flash_causality(query, key, value, scoring)) is None:
        return None
    queries, keys = query.shape[2], key.shape[2]
    # In bfloat16 the kernel rounds the weights before each product, which is worth it only for long sequences.
    narrow = query.dtype == torch.bfloat16 and min(queries, keys) >= 1024 and has_fast_products(query.dtype)
    tensors = (
        x.to(query.dtype if narrow else torch.float32).contiguous() for x in (grad, query, key, value, forward.out)
    )
    lse = forward.lse.transpose(1, 2).contiguous().transpose(1, 2)
    kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
    grads: tuple[Tensor, Tensor, Tensor] = kernel(*tensors, lse, 0.0, causal, scale=scoring.scale)
    return grads


def _tiled_backward(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, forward: Attended, expected: Tensor, scoring: Scoring
) -> tuple[Tensor, Tensor, Tensor]:
    query = query * scoring.scale
    # Dividing these by the sum spares dividing the weights.
    top, grad, expected = forward.max[..., None], grad / forward.sum[..., None], expected / forward.sum[..., None]
    dquery, dkey, dvalue = map(torch.zeros_like, (query, key, value))
    scratch, dscratch = query.new_empty(0), query.new_empty(0)
    for block in _blocks(query, key, scoring):
        dbias = query.new_empty(
            *query.shape[:2], length_of(block.rows), length_of(block.columns) if scoring.bias else 0
        )
        for tile in _tiles(block, query, key):
            weights = used = _exp_(_scores(tile, query, key, scoring, scratch).sub_(top[tile.queries]))
            dweights = tile.product(grad[tile.queries], value[tile.keys].mT, dscratch)
            if scoring.dropout:
                kept = _kept(tile, query, scoring)
                used, dweights = weights * kept, dweights.mul_(kept)
            dscores = dweights.sub_(expected[tile.queries]).mul_(weights)
            dquery[tile.queries] = tile.product(dscores, key[tile.keys])
            dkey[tile.keys].add_(tile.grouped(dscores).mT @ tile.grouped(query[tile.queries]))
            dvalue[tile.keys].add_(tile.grouped(used).mT @ tile.grouped(grad[tile.queries]))
            if scoring.bias:
                dbias[tile.batches, tile.heads] = dscores
        if scoring.bias:
            scoring.bias.add_grad(block.rows, block.columns, dbias)
    return dquery.mul_(scoring.scale), dkey, dvalue


def _exp_(scores: Tensor) -> Tensor:
    """In place. PyTorch's `exp` is many times slower, most of all on -inf, and denormal weights would slow products."""
    return torch.threshold_(scores.mul_(math.log2(math.e)), -100, -math.inf).exp2_()


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.float32, memory_format=torch.contiguous_format).contiguous()


def _block_rows(query: Tensor, key: Tensor) -> int:
    return max(_FEWEST_ROWS, _TILE_ROWS * key.shape[1] // query.shape[1])


def _blocks(query: Tensor, key: Tensor, scoring: Scoring) -> Iterator[_Block]:
    if not (query.numel() and key.numel()):
        return
    queries, keys = query.shape[2], key.shape[2]
    step = _block_rows(query, key)
    # Causal blocks then shrink, so that each can reuse the memory of the one before.
    for start in reversed(range(0, queries, step)):
        rows = slice(start, min(start + step, queries))
        columns = scoring.window.keys_seen(rows, keys)
        if scoring.hidden is not None and length_of(columns) > _TILE_ROWS:
            columns = _without_hidden_ends(block_of(scoring.hidden, rows, columns), columns)
        if columns.start < columns.stop:
            yield _Block(rows, columns, _addend(rows, columns, scoring))


def _without_hidden_ends(hidden: Tensor, columns: slice) -> slice:
    seen = (hidden.view(torch.uint8).amin((0, 1, 2)) == 0).nonzero()
    return slice(columns.start + int(seen[0]), columns.start + int(seen[-1]) + 1) if len(seen) else slice(0, 0)


def _addend(rows: slice, columns: slice, scoring: Scoring) -> Tensor | None:
    hidden = None if scoring.hidden is None else block_of(scoring.hidden, rows, columns)
    if (edge := scoring.window.first_hidden(rows, columns)) < columns.stop:
        whole = hidden is not None or scoring.bias
        outside = scoring.window.hides(rows, columns if whole else slice(edge, columns.stop))[None, None]
        hidden = outside if hidden is None else hidden | outside
    bias = scoring.bias.block(rows, columns) if scoring.bias else None
    if hidden is None:
        return bias
    return torch.where(hidden, -torch.inf, hidden.new_zeros((), dtype=torch.float32) if bias is None else bias)


def _tiles(block: _Block, query: Tensor, key: Tensor) -> Iterator[_Tile]:
    batch, kv_heads, group = key.shape[0], key.shape[1], query.shape[1] // key.shape[1]
    size = max(group * length_of(block.rows), key.shape[3]) * length_of(block.columns)
    # With whole matrices for each thread, scores stay in one core's cache from op to op.
    fitting = max(1, _TILE_ELEMENTS_PER_THREAD // size) * torch.get_num_threads()
    batch_step = max(1, fitting // kv_heads)
    for first in range(0, batch, batch_step):
        for head in range(0, kv_heads, fitting):
            stop = min(head + fitting, kv_heads)
            batches = slice(first, min(first + batch_step, batch))
            yield _Tile(block, batches, slice(head * group, stop * group), slice(head, stop))


def _scores(tile: _Tile, query: Tensor, key: Tensor, scoring: Scoring, scratch: Tensor) -> Tensor:
    scores = tile.product(query[tile.queries], key[tile.keys].float().mT, scratch)
    if scoring.rounds_products:
        scores.copy_(scores.half()).mul_(scoring.scale)
    if (addend := tile.block.addend) is not None:
        scores[..., -addend.shape[3] :].add_(addend.expand(*query.shape[:2], -1, -1)[tile.batches, tile.heads])
    return scores


def _kept(tile: _Tile, query: Tensor, scoring: Scoring) -> Tensor:
    """A tile's matrices are consecutive: it has either one batch or every head."""
    assert scoring.dropout
    batches, heads = length_of(tile.batches), length_of(tile.heads)
    kept = scoring.dropout(tile.batches.start * query.shape[1] + tile.heads.start, batches * heads, tile.block.rows)
    return kept.unflatten(0, (batches, heads))[..., tile.block.columns]
