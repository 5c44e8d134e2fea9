"""The loss that trains the indexer: how far the softmax of its scores is from the attention that it serves."""

import functools
import math
from functools import cached_property

import torch
from torch import Tensor

from torch_npu._card.chips import A2_A3
from torch_npu._card.dtypes import FLOATS
from torch_npu._ops.attention.layouts import length_of, require_3d_or_4d
from torch_npu._ops.call import FusedCall
from torch_npu._ops.checks import limit, limit_dtype, not_emulated, require, require_shape
from torch_npu._ops.registry import fused
from torch_npu._ops.sparse_attention import selected
from torch_npu._ops.sparse_attention.indexer import IndexerGradients, check_dtypes, check_shapes
from torch_npu._ops.sparse_attention.sequences import NARROW_WINDOW, Layout, by_token

_LONGEST = 128 * 1024


class IndexerTraining(FusedCall):
    query_index: Tensor
    key_index: Tensor
    weights: Tensor
    actual_seq_qlen: list[int] | None
    actual_seq_klen: list[int] | None
    layout: str | None
    sparse_mode: int | None
    pre_tokens: int | None
    next_tokens: int | None

    most_queries = _LONGEST

    @cached_property
    def token_layout(self) -> Layout:
        layout, names = self.layout or "BSND", ("layout", "layout", "actual_seq_qlen", "actual_seq_klen")
        lengths = (self.actual_seq_qlen, self.actual_seq_klen) if layout == "TND" else (None, None)
        return Layout(layout, layout, *lengths, names, 3 if self.sparse_mode is None else self.sparse_mode)

    def check(self) -> None:
        query, key = self.query_index, self.key_index
        self.token_layout.check(query, key)
        for name, tensor in (("actual_seq_qlen", query), ("actual_seq_klen", key)):
            if tensor.dim() == 4 and (given := getattr(self, name)):
                batch, length = tensor.shape[:2]
                whole = [length] * batch, [length * (index + 1) for index in range(batch)]
                require(list(given) in whole, name, "describe whole sequences in layout BSND", given)
        self.token_layout.refuse_narrow_window(query, key, self.pre_tokens, self.next_tokens)
        check_shapes(query, key, self.weights, "_index")
        check_dtypes(query, key, self.weights, "_index")
        limit(query.shape[-2] in (8, 16, 32, 64), "query_index", "have 8, 16, 32 or 64 heads", query.shape[-2])
        spans = self.token_layout.spans(query, key)
        limit(len(spans) <= 256, "query_index", "hold at most 256 sequences", len(spans))
        queries, keys = (max(map(length_of, each)) for each in zip(*spans, strict=True))
        limit(queries <= self.most_queries, "a sequence", f"have at most {self.most_queries} queries", queries)
        limit(keys <= _LONGEST, "a sequence", f"have at most {_LONGEST} keys", keys)


class IndexerLoss(IndexerTraining):
    query: Tensor
    key: Tensor
    softmax_max: Tensor
    softmax_sum: Tensor
    scale_value: float
    query_rope: Tensor | None
    key_rope: Tensor | None

    def check(self) -> None:
        query, query_index = self.query, self.query_index
        for name in ("query", "query_rope", "key", "key_rope"):
            require_3d_or_4d(name, getattr(self, name))
        self.token_layout.check_ranks(query, self.key)
        fits = query_index.dim() == query.dim() and query_index.shape[:-2] == query.shape[:-2] and query_index.numel()
        require(fits, "query_index", f"have heads for the query's tokens, {list(query.shape[:-2])}", query_index.shape)
        require_shape("key_index", self.key_index, (*self.key.shape[:-2], 1, query_index.shape[-1]))
        super().check()
        limit_dtype("query_index", query_index, [query.dtype])
        limit(query.shape[-2] in (32, 64, 128), "query", "have 32, 64 or 128 heads", query.shape[-2])

    def shapes(self) -> tuple[Tensor, ...]:
        grads = (x.new_empty(x.shape) for x in (self.query_index, self.key_index, self.weights))
        return *grads, self.query.new_empty(1, dtype=torch.float32)


def _add_divergence(loss: Tensor, target: Tensor, hidden: Tensor, scores: Tensor) -> Tensor:
    """Returns the gradient of the scores."""
    logs = scores.masked_fill_(hidden, -math.inf).log_softmax(1)
    loss += (torch.xlogy(target, target) - target * logs).masked_fill_(hidden, 0).sum()
    return logs.exp_().sub_(target)


@fused(
    "npu_sparse_lightning_indexer_grad_kl_loss(Tensor query, Tensor key, Tensor query_index, Tensor key_index, "
    "Tensor weights, Tensor sparse_indices, Tensor softmax_max, Tensor softmax_sum, float scale_value, *, "
    "Tensor? query_rope=None, Tensor? key_rope=None, SymInt[]? actual_seq_qlen=None, SymInt[]? actual_seq_klen=None, "
    'str? layout="BSND", int? sparse_mode=3, int? pre_tokens=9223372036854775807, '
    "int? next_tokens=9223372036854775807, Tensor? sinks=None) -> (Tensor, Tensor, Tensor, Tensor)",
    chips=A2_A3,
    missing=("sinks", NARROW_WINDOW),
)
class SparseIndexerLoss(IndexerLoss):
    sparse_indices: Tensor
    sinks: Tensor | None

    most_queries = 8192

    def check(self) -> None:
        if self.sinks is not None:  # upstream says that they correct the target, and not how
            not_emulated("sinks")
        super().check()
        require(self.key.shape[-2] == 1, "key", "have one head", self.key.shape)
        selected.check_operands(self.query, self.key, self.query_rope, self.key_rope)
        for name in ("softmax_max", "softmax_sum"):
            require_shape(name, getattr(self, name), selected.statistics_shape(self.query))
        limit_dtype("softmax_max", self.softmax_max, FLOATS)
        limit_dtype("softmax_sum", self.softmax_sum, [torch.float32])
        selected.check_selection(self.query, self.sparse_indices)
        count = self.sparse_indices.shape[-1]
        limit(count % 1024 == 0 and count <= 8192, "sparse_indices", "list a multiple of 1024 keys, up to 8192", count)

    def compute(self) -> tuple[Tensor, ...]:
        queries = by_token(selected.joined(self.query, self.query_rope))
        lse = (self.softmax_max.float() + self.softmax_sum.float().log()).reshape(*queries.shape[:2], 1)
        gradients = IndexerGradients(self.query_index, self.key_index, self.weights)
        loss = queries.new_zeros(1, dtype=torch.float64)
        for chosen in selected.selections_of(self.token_layout, self.query, self.key, self.sparse_indices):
            rows, slots, hidden = chosen
            scores = queries[rows].float() @ selected.take_joined(self.key, self.key_rope, slots).float().mT
            logs = scores.mul_(self.scale_value).sub_(lse[rows]).masked_fill_(hidden[:, None], -math.inf)
            # The heads' weights, summed and normalised. In logs, they cannot all underflow.
            target = logs.logsumexp(1).softmax(1)
            gradients.add(chosen, functools.partial(_add_divergence, loss, target, hidden))
        return *gradients.results(), loss.float()
