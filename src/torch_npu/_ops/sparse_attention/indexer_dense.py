"""The indexer's warm-up, in which its loss runs over every key that a query may see."""

import functools
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from torch_npu._card.chips import A2_A3
from torch_npu._ops.attention.layouts import length_of, require_3d_or_4d
from torch_npu._ops.call import leave_unwritten
from torch_npu._ops.checks import limit_dtype, require, require_shape
from torch_npu._ops.registry import fused
from torch_npu._ops.sparse_attention import selected
from torch_npu._ops.sparse_attention.indexer import IndexerGradients, relevance
from torch_npu._ops.sparse_attention.indexer_loss import IndexerLoss, IndexerTraining
from torch_npu._ops.sparse_attention.sequences import NARROW_WINDOW, Selection, by_token

_LEAST_WEIGHT = 1e-8  # in the logarithms, as in upstream's test


class _Dense(IndexerTraining):
    @property
    def index_statistics_shape(self) -> tuple[int, ...]:
        return (*self.query_index.shape[:-3], self.key_index.shape[-2], self.query_index.shape[-3])

    def check(self) -> None:
        require(self.token_layout.sparse_mode == 3, "sparse_mode", "be 3", self.sparse_mode)
        super().check()
        for rows, columns in self.token_layout.spans(self.query_index, self.key_index):
            sizes = length_of(rows), length_of(columns)
            require(sizes[0] <= sizes[1], "each sequence", "have no more queries than keys", sizes)

    def chunks(self, elements_per_key: int) -> Iterator[tuple[slice, slice, Tensor]]:
        """A few rows at a time, with the keys that any of them sees, and which of those each does not."""
        for sequence in self.token_layout.sequences(self.query_index, self.key_index):
            for rows, visible in sequence.chunks(elements_per_key * len(sequence.slots)):
                first, keys = int(sequence.slots[0]), int(visible[-1])
                yield rows, slice(first, first + keys), torch.arange(keys, device="cpu") >= visible


@fused(
    "npu_dense_lightning_indexer_softmax_lse(Tensor query_index, Tensor key_index, Tensor weights, *, "
    'SymInt[]? actual_seq_qlen=None, SymInt[]? actual_seq_klen=None, str? layout="BSND", int? sparse_mode=3, '
    "int? pre_tokens=9223372036854775807, int? next_tokens=9223372036854775807) -> (Tensor, Tensor)",
    chips=A2_A3,
    missing=(NARROW_WINDOW,),
)
class DenseIndexerStatistics(_Dense):
    def check(self) -> None:
        require_3d_or_4d("query", self.query_index)
        require_3d_or_4d("key", self.key_index)
        super().check()

    def shapes(self) -> tuple[Tensor, ...]:
        return tuple(self.query_index.new_empty(self.index_statistics_shape, dtype=torch.float32) for _ in range(2))

    def compute(self) -> tuple[Tensor, ...]:
        top, total = self.shapes()
        queries, keys = by_token(self.query_index), by_token(self.key_index)[:, 0].float()
        weights = self.weights.flatten(0, -2).float()
        for rows, columns, hidden in self.chunks(queries.shape[1]):
            scores = relevance(queries[rows], keys[columns], weights[rows]).masked_fill_(hidden, -math.inf)
            top.view(-1)[rows] = peak = scores.amax(1)
            total.view(-1)[rows] = scores.sub_(peak[:, None]).exp_().sum(1)
        for result in (top, total):
            leave_unwritten(result.view(-1)[self.token_layout.spans(self.query_index, self.key_index)[-1][0].stop :])
        return top, total


def _add_divergence(loss: Tensor, target: Tensor, lse: Tensor, hidden: Tensor, scores: Tensor) -> Tensor:
    """Returns the gradient of the scores."""
    predicted = scores.sub_(lse).masked_fill_(hidden, -math.inf).exp_()
    loss += (target * (target.clamp(min=_LEAST_WEIGHT).log() - predicted.clamp(min=_LEAST_WEIGHT).log())).sum()
    return predicted.sub_(target)


@fused(
    "npu_dense_lightning_indexer_grad_kl_loss(Tensor query, Tensor key, Tensor query_index, Tensor key_index, "
    "Tensor weights, Tensor softmax_max, Tensor softmax_sum, Tensor softmax_max_index, Tensor softmax_sum_index, "
    "float scale_value, *, Tensor? query_rope=None, Tensor? key_rope=None, SymInt[]? actual_seq_qlen=None, "
    'SymInt[]? actual_seq_klen=None, str? layout="BSND", int? sparse_mode=3, int? pre_tokens=9223372036854775807, '
    "int? next_tokens=9223372036854775807) -> (Tensor, Tensor, Tensor, Tensor)",
    chips=A2_A3,
    missing=(NARROW_WINDOW,),
)
class DenseIndexerLoss(_Dense, IndexerLoss):
    softmax_max_index: Tensor
    softmax_sum_index: Tensor

    def check(self) -> None:
        super().check()
        heads = self.query.shape[-2]
        require(self.key.shape[-2] == heads, "key", f"have the query's {heads} heads", self.key.shape)
        selected.check_operands(self.query, self.key, self.query_rope, self.key_rope, width=128)
        for name in ("softmax_max", "softmax_sum"):
            require_shape(name, getattr(self, name), selected.statistics_shape(self.query, heads))
            require_shape(f"{name}_index", getattr(self, f"{name}_index"), self.index_statistics_shape)
            for field in (name, f"{name}_index"):
                limit_dtype(field, getattr(self, field), [torch.float32])

    def compute(self) -> tuple[Tensor, ...]:
        queries = by_token(selected.joined(self.query, self.query_rope)).transpose(0, 1)
        keys = by_token(selected.joined(self.key, self.key_rope)).permute(1, 2, 0).float()
        lse = (self.softmax_max.float() + self.softmax_sum.float().log()).movedim(-3, 0).reshape(len(keys), -1, 1)
        index_lse = (self.softmax_max_index.float() + self.softmax_sum_index.float().log()).reshape(-1, 1)
        gradients = IndexerGradients(self.query_index, self.key_index, self.weights)
        loss = keys.new_zeros(1, dtype=torch.float64)
        for rows, columns, hidden in self.chunks(self.query_index.shape[-1]):
            logs = (queries[:, rows].float() @ keys[..., columns]).mul_(self.scale_value).sub_(lse[:, rows])
            target = logs.masked_fill_(hidden, -math.inf).exp_().mean(0)
            slots = torch.arange(columns.start, columns.stop, device="cpu").expand_as(hidden)
            add = functools.partial(_add_divergence, loss, target, index_lse[rows], hidden)
            gradients.add(Selection(rows, slots, hidden), add)
        return *gradients.results(), loss.float()
