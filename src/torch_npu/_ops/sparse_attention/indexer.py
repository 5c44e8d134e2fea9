"""The lightning indexer. It scores a key by `sum(weights * relu(query @ key))` over heads, and keeps the best."""

import math
from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from torch_npu._card.chips import A2_AND_LATER
from torch_npu._card.dtypes import HALF
from torch_npu._card.per_chip import PerChip
from torch_npu._ops.attention.paging import limit_contiguous
from torch_npu._ops.call import FusedCall
from torch_npu._ops.checks import limit, limit_dtype, require, require_shape
from torch_npu._ops.quant.codec import decode
from torch_npu._ops.quant.dtypes import DType, kind_of, limit_kind
from torch_npu._ops.registry import fused
from torch_npu._ops.sparse_attention.quantised_cache import quantised_kind
from torch_npu._ops.sparse_attention.sequences import (
    NARROW_WINDOW,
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

_TAKES_ANY_HEADS = PerChip(True, A5=False)
_TAKES_FLOAT32_WEIGHTS = PerChip(True, A5=False)
_NAMES = "layout_query", "layout_key", "actual_seq_lengths_query", "actual_seq_lengths_key"
_ALL_HALF = (torch.float16,) * 3
_WIDE_SCALES = (torch.bfloat16, torch.float32, torch.float32)
# The dtypes of the weights and of the two scales.
_FACTOR_DTYPES = {
    DType.int8: [_ALL_HALF],
    DType.float8_e4m3fn: [_ALL_HALF, _WIDE_SCALES],
    DType.hifloat8: [_WIDE_SCALES],
}

Scorer = Callable[[slice, int], Tensor]  # the scores that some rows give to that many of a sequence's first keys


class IndexerGradients:
    """Gathers the gradients of query, key and weights from those of the selected keys' scores."""

    def __init__(self, query: Tensor, key: Tensor, weights: Tensor) -> None:
        self._inputs = query, key, weights
        self._query, self._key, self._weights = by_token(query), key, weights.flatten(0, -2)
        self._dquery, self._dweights = (x.new_zeros(x.shape) for x in (self._query, self._weights))
        self._dkey = key.new_zeros(key.shape[:-1].numel(), key.shape[-1], dtype=torch.float32)

    def add(self, chosen: Selection, gradient_of: Callable[[Tensor], Tensor]) -> None:
        rows, slots, hidden = chosen
        query, keys, weights = (x.float() for x in (self._query[rows], take(self._key, slots), self._weights[rows]))
        active = (query @ keys.mT).relu_()
        grad = gradient_of((weights[:, None] @ active)[:, 0]).masked_fill(hidden, 0)
        self._dweights[rows] = (active @ grad[..., None])[..., 0]
        dproducts = active.sign_().mul_(weights[..., None]).mul_(grad[:, None])
        self._dquery[rows] = dproducts @ keys
        self._dkey.index_add_(0, slots.flatten(), (dproducts.mT @ query).flatten(0, 1))

    def results(self) -> tuple[Tensor, ...]:
        grads = self._dquery, self._dkey, self._dweights
        return tuple(grad.to(x.dtype).view(x.shape) for grad, x in zip(grads, self._inputs, strict=True))


def check_shapes(query: Tensor, key: Tensor, weights: Tensor, suffix: str = "") -> None:
    width, heads = query.shape[-1], query.shape[-2]
    require(key.shape[-1] == width, f"key{suffix}", f"have the head size of query{suffix}, {width}", key.shape)
    require_shape("weights", weights, query.shape[:-1])
    limit(width == 128, f"query{suffix}", "have a head size of 128", query.shape)
    limit(heads <= 64, f"query{suffix}", "have at most 64 heads", heads)
    if not _TAKES_ANY_HEADS.here:
        limit(heads in (8, 16, 24, 32, 64), f"query{suffix}", "have 8, 16, 24, 32 or 64 heads on the 950", heads)


def check_dtypes(query: Tensor, key: Tensor, weights: Tensor, suffix: str = "") -> None:
    limit_dtype(f"query{suffix}", query, HALF)
    limit_dtype(f"key{suffix}", key, [query.dtype])
    limit_dtype("weights", weights, [query.dtype, torch.float32] if _TAKES_FLOAT32_WEIGHTS.here else [query.dtype])


class _Indexer(FusedCall):
    query: Tensor
    key: Tensor
    weights: Tensor
    actual_seq_lengths_query: Tensor | None
    actual_seq_lengths_key: Tensor | None
    block_table: Tensor | None
    layout_query: str
    layout_key: str
    sparse_count: int
    sparse_mode: int
    pre_tokens: int
    next_tokens: int

    @cached_property
    def token_layout(self) -> Layout:
        lengths = self.actual_seq_lengths_query, self.actual_seq_lengths_key
        return Layout(self.layout_query, self.layout_key, *lengths, _NAMES, self.sparse_mode, self.block_table)

    def check(self) -> None:
        require_not_empty("query", self.query)
        require_not_empty("key", self.key)
        self._check_count()
        self.token_layout.check(self.query, self.key)
        check_shapes(self.query, self.key, self.weights)
        limit_window(self.pre_tokens, self.next_tokens)

    def _check_count(self) -> None:
        text = f"sparse count should be greater than 0, but now is {self.sparse_count}"
        require(self.sparse_count > 0, "sparse_count", "be positive", self.sparse_count, None, upstream=text)

    def empty_indices(self) -> Tensor:
        self.token_layout.check_ranks(self.query, self.key)
        self._check_count()
        return self.query.new_empty(*self.query.shape[:-2], self.key.shape[-2], self.sparse_count, dtype=torch.int32)

    def keep_best(self, scorer: Callable[[Tensor], Scorer], indices: Tensor, values: Tensor | None) -> None:
        """Best first, and the earlier key on a tie. Places left over get an index of -1 and a value of -inf."""
        indices = by_token(indices.fill_(-1))[:, 0]
        values = None if values is None else by_token(values.fill_(-math.inf))[:, 0]
        for sequence in self.token_layout.sequences(self.query, self.key):
            score = scorer(sequence.slots)
            for rows, visible in sequence.chunks(self.query.shape[-2] * len(sequence.slots)):
                keys = int(visible[-1])
                hidden = torch.arange(keys, device="cpu") >= visible
                best = score(rows, keys).masked_fill_(hidden, -math.inf).sort(dim=1, descending=True, stable=True)
                count = min(keys, indices.shape[1])
                indices[rows, :count] = best.indices.masked_fill_(hidden, -1)[:, :count]
                if values is not None:
                    values[rows, :count] = best.values[:, :count]


def relevance(query: Tensor, keys: Tensor, weights: Tensor) -> Tensor:
    """[rows, keys], from [rows, heads, width], float32 [keys, width] and [rows, heads]."""
    return (query.float() @ keys.T).relu_().mul_(weights[..., None]).sum(1)


def _backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    weights: Tensor,
    result0: Tensor,
    actual_seq_lengths_query: Tensor | None,
    actual_seq_lengths_key: Tensor | None,
    layout_query: str,
    layout_key: str,
    sparse_mode: int,
) -> tuple[Tensor, ...]:
    lengths = actual_seq_lengths_query, actual_seq_lengths_key
    # A call without values has an empty gradient, which the op below explains.
    if layout_key != layout_query and grad.numel():
        raise RuntimeError("npu_lightning_indexer has no backward for a paged cache.")
    grad_op = torch.ops.npu.npu_lightning_indexer_grad
    return tuple(grad_op(query, key, grad, result0, weights, *lengths, layout_query, sparse_mode))


@fused(
    "npu_lightning_indexer(Tensor query, Tensor key, Tensor weights, *, Tensor? actual_seq_lengths_query=None, "
    'Tensor? actual_seq_lengths_key=None, Tensor? block_table=None, str layout_query="BSND", str layout_key="BSND", '
    "int sparse_count=2048, int sparse_mode=3, int pre_tokens=9223372036854775807, "
    "int next_tokens=9223372036854775807, bool return_value=False) -> (Tensor, Tensor)",
    differentiable=("query", "key", "weights"),
    differentiable_results=(1,),
    backward=_backward,
    chips=A2_AND_LATER,
    needs_values=NEEDS_VALUES,
)
class LightningIndexer(_Indexer):
    return_value: bool

    def check(self) -> None:
        super().check()
        check_dtypes(self.query, self.key, self.weights)
        count = self.sparse_count
        fits = count <= 2048 or (count <= 8192 and count % 1024 == 0)
        limit(fits, "sparse_count", "be at most 2048, or a multiple of 1024 up to 8192", count)
        limit(not (self.token_layout.paged and self.return_value), "return_value", "be False in PA_BSND", True)
        self.token_layout.limit_strides(key=self.key)

    def shapes(self) -> tuple[Tensor, Tensor]:
        indices = self.empty_indices()
        return indices, self.query.new_empty(indices.shape if self.return_value else 0)

    def compute(self) -> tuple[Tensor, Tensor]:
        queries, weights = by_token(self.query), self.weights.flatten(0, -2).float()

        def scorer(slots: Tensor) -> Scorer:
            keys = take(self.key, slots).float()
            return lambda rows, seen: relevance(queries[rows], keys[:seen], weights[rows])

        indices, values = self.shapes()
        self.keep_best(scorer, indices, values if self.return_value else None)
        return indices, values


@fused(
    "npu_lightning_indexer_grad(Tensor query, Tensor key, Tensor dy, Tensor sparse_indices, Tensor weights, "
    'Tensor? actual_seq_lengths_query=None, Tensor? actual_seq_lengths_key=None, str? layout="BSND", '
    "int? sparse_mode=3, int? pre_tokens=9223372036854775807, int? next_tokens=9223372036854775807) -> (Tensor, "
    "Tensor, Tensor)",
    chips=A2_AND_LATER,
    missing=(NARROW_WINDOW,),
    needs_values="lengths that fit, and a window that hides no key",
)
class LightningIndexerGrad(FusedCall):
    query: Tensor
    key: Tensor
    dy: Tensor
    sparse_indices: Tensor
    weights: Tensor
    actual_seq_lengths_query: Tensor | None
    actual_seq_lengths_key: Tensor | None
    layout: str | None
    sparse_mode: int | None
    pre_tokens: int | None
    next_tokens: int | None

    @cached_property
    def token_layout(self) -> Layout:
        layout, lengths = self.layout or "BSND", (self.actual_seq_lengths_query, self.actual_seq_lengths_key)
        return Layout(layout, layout, *lengths, ("layout", "layout", *_NAMES[2:]), self.sparse_mode or 0)

    def check(self) -> None:
        require(self.dy.numel(), "dy", "be the gradient of values from a call with return_value=True", self.dy.shape)
        self.token_layout.check(self.query, self.key)
        check_shapes(self.query, self.key, self.weights)
        check_dtypes(self.query, self.key, self.weights)
        tokens, count = self.query.shape[:-2], self.dy.shape[-1:]
        for name in ("dy", "sparse_indices"):
            require_shape(name, getattr(self, name), (*tokens, 1, *count), (*tokens, *count))
        check_indices(self.sparse_indices)

    def shapes(self) -> tuple[Tensor, ...]:
        return tuple(x.new_empty(x.shape) for x in (self.query, self.key, self.weights))

    def compute(self) -> tuple[Tensor, ...]:
        query, key = self.query, self.key
        self.token_layout.refuse_narrow_window(query, key, self.pre_tokens, self.next_tokens)
        grad, indices = (x.reshape(query.shape[:-2].numel(), -1) for x in (self.dy, self.sparse_indices))
        gradients = IndexerGradients(query, key, self.weights)
        for chosen in selections(self.token_layout.sequences(query, key), indices, 1, query.shape[-1]):
            gradients.add(chosen, grad[chosen.rows, : chosen.slots.shape[1]].float().expand_as)
        return gradients.results()


@fused(
    "npu_quant_lightning_indexer(Tensor query, Tensor key, Tensor weights, Tensor query_dequant_scale, "
    "Tensor key_dequant_scale, int query_quant_mode, int key_quant_mode, *, Tensor? actual_seq_lengths_query=None, "
    'Tensor? actual_seq_lengths_key=None, Tensor? block_table=None, str layout_query="BSND", str layout_key="BSND", '
    "int sparse_count=2048, int sparse_mode=3, int pre_tokens=9223372036854775807, "
    "int next_tokens=9223372036854775807, int? query_dtype=None, int? key_dtype=None) -> Tensor",
    chips=A2_AND_LATER,
    needs_values=NEEDS_VALUES,
)
class QuantLightningIndexer(_Indexer):
    query_dequant_scale: Tensor
    key_dequant_scale: Tensor
    query_quant_mode: int
    key_quant_mode: int
    query_dtype: int | None
    key_dtype: int | None

    @property
    def factor_dtypes(self) -> tuple[torch.dtype, ...]:
        return self.weights.dtype, self.query_dequant_scale.dtype, self.key_dequant_scale.dtype

    def check(self) -> None:
        super().check()
        require_shape("query_dequant_scale", self.query_dequant_scale, self.query.shape[:-1])
        require_shape("key_dequant_scale", self.key_dequant_scale, self.key.shape[:-1])
        require(self.query_quant_mode == 0, "query_quant_mode", "be 0", self.query_quant_mode)
        require(self.key_quant_mode == 0, "key_quant_mode", "be 0", self.key_quant_mode)
        kind, dtypes = quantised_kind("query", self.query, self.query_dtype), self.factor_dtypes
        limit_kind("key", quantised_kind("key", self.key, self.key_dtype), [kind])
        needed = f"have dtypes {' or '.join(map(str, _FACTOR_DTYPES[kind]))} with {kind}"
        limit(dtypes in _FACTOR_DTYPES[kind], "weights, query_dequant_scale and key_dequant_scale", needed, dtypes)
        limit(self.sparse_count <= 2048, "sparse_count", "be at most 2048", self.sparse_count)
        for name in ("key", "key_dequant_scale"):
            limit_contiguous(name, getattr(self, name), self.token_layout.paged)

    def shapes(self) -> Tensor:
        return self.empty_indices()

    def compute(self) -> Tensor:
        key, queries = self.key, by_token(self.query)
        kind, key_kind = kind_of("query", self.query, self.query_dtype), kind_of("key", key, self.key_dtype)
        factors = (self.weights * self.query_dequant_scale).flatten(0, -2)[:, None].float()

        def scorer(slots: Tensor) -> Scorer:
            keys = decode(take(key.view(torch.uint8), slots).view(key.dtype), key_kind).float()
            scales = take(self.key_dequant_scale[..., None], slots)[:, 0].float()

            def score(rows: slice, seen: int) -> Tensor:
                active = (decode(queries[rows], kind).float() @ keys[:seen].T).relu_()
                if self.factor_dtypes == _ALL_HALF:  # as the reference in upstream's test rounds them
                    active.copy_(active.div_(1024).half())
                return (factors[rows] @ active)[:, 0].mul_(scales[:seen])

            return score

        self.keep_best(scorer, indices := self.shapes(), None)
        return indices
