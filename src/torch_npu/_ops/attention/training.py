"""The forward and backward passes of training attention."""

from collections.abc import Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor

from torch_npu._card.per_chip import PerChip
from torch_npu._core.dispatch import draw_seed_and_offset
from torch_npu._ops.attention import sparse_modes
from torch_npu._ops.attention.biases import AlibiSlopes, CompressedAlibi, DenseBias
from torch_npu._ops.attention.dropout import Dropout
from torch_npu._ops.attention.engine import Attended, attend, attend_backward
from torch_npu._ops.attention.layouts import COPIES, length_of, require_3d_or_4d, shape_in
from torch_npu._ops.attention.scoring import Bias, Scoring
from torch_npu._ops.attention.training_call import Part, TrainingCall
from torch_npu._ops.checks import limit, limit_dtype, require, require_rank, require_shape

Results = tuple[Any, ...]

SOURCES = ("query", "key", "value", "pse", "query_rope", "key_rope", "sink")
_BACKWARD_READS_NUMELS = PerChip(True, A5=False)


class _Pass(TrainingCall):
    def result_shapes(self) -> tuple[list[int], list[int]]:
        """Of the output, and of each statistic."""
        for name in ("query", "key", "value"):
            require_rank(name, getattr(self, name), len(self.layout))
        batch, _, queries, _ = self.view(self.query, 1).shape
        width = self.value.shape[-1] // (1 if "N" in self.layout else self.kv_heads)
        statistic = shape_in("TND" if self.packed else "BNSD", batch, self.head_num, queries, COPIES)
        return shape_in(self.layout, batch, self.head_num, queries, width), statistic

    def operands(self) -> tuple[Tensor, Tensor, Tensor]:
        """In the engine's order, and with the rotary parts appended."""
        query, key = self.view(self.query), self.view(self.key, self.kv_heads)
        if self.query_rope is not None and self.key_rope is not None:
            query = torch.cat([query, self.view(self.query_rope)], 3)
            key = torch.cat([key, self.view(self.key_rope, self.kv_heads)], 3)
        return query, key, self.view(self.value, self.kv_heads)

    def statistic_of(self, part: Part, statistic: Tensor) -> Tensor:
        """As [batch, heads, queries, copies]. Whatever its shape, a packed one holds each sequence head by head."""
        if not self.packed:
            return statistic[part.batches]
        rows = statistic[part.rows]
        return rows.transpose(0, 1)[None] if self.softmax_layout else rows.view(1, self.head_num, len(rows), COPIES)

    def jobs(self, seed: int, offset: int, dpse: Tensor | None = None) -> Iterator[tuple[Part, Scoring]]:
        whole, start = self._whole_mask(), 0
        stream = None if self.dropout_mask is None else self.dropout_mask.flatten()
        for part in self.parts:
            queries, keys = length_of(part.rows), length_of(part.columns)
            window, hidden = self.window_of(part), None
            if whole is not None:
                hidden = _rows_for(whole, part)[..., :queries, :keys].expand(-1, -1, queries, keys)
                sparse_modes.note_doubtful_mask(hidden, window, queries, self.inner_precise == 2)
            dropout = Dropout(self.keep_prob, seed, offset, stream, queries, keys, start)
            start += self.count_weights([part])
            bias = self._bias(part, dpse)
            yield part, Scoring(self.scale, window, hidden, bias, self.sink, dropout if self.keep_prob < 1 else None)

    def _whole_mask(self) -> Tensor | None:
        if (mask := self.atten_mask) is None:
            return None
        if self.sparse_mode in sparse_modes.WHOLE_MASK_MODES:
            return mask.bool()[(None,) * (4 - mask.dim())]
        sparse_modes.limit_compressed_values(mask, self.sparse_mode)
        return None

    def _bias(self, part: Part, dpse: Tensor | None) -> Bias | None:
        if self.pse is None:
            return None
        shape = (-1, self.head_num) if self.pse_type >= 2 else self.pse.shape
        pse, grad = _rows_for(self.pse.view(shape), part), None if dpse is None else _rows_for(dpse.view(shape), part)
        if self.pse_type >= 2:
            diagonal = (self.q_start_idx or [0])[0] - (self.kv_start_idx or [0])[0]
            return AlibiSlopes(pse, diagonal, self.pse_type == 3, grad)
        kind = CompressedAlibi if self.compresses_pse(pse, length_of(part.rows)) else DenseBias
        return kind(pse, self.scale if self.pse_type == 1 else 1.0, grad)


def _rows_for(tensor: Tensor, part: Part) -> Tensor:
    return tensor if len(tensor) == 1 else tensor[part.sequences]


class Forward(_Pass):
    @property
    def draws_its_seed(self) -> bool:
        return True

    def empty_results(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        out, statistic = self.result_shapes()
        top, total = (self.query.new_empty(statistic, dtype=torch.float32) for _ in range(2))
        return self.query.new_empty(out), top, total, self.query.new_empty(0)

    def shapes(self) -> Results:
        self.check_as_upstream()
        return *self.empty_results(), 0, 0, int(self.count_weights(self.parts))

    def compute(self) -> Results:
        query, key, value = self.operands()
        out, top, total, unused = (result.zero_() for result in self.empty_results())
        seed, offset = self.seed, self.offset
        if self.keep_prob < 1 and self.dropout_mask is None and self.draws_its_seed:
            seed, offset = ((number + 2**63) % 2**64 - 2**63 for number in draw_seed_and_offset())
        for part, scoring in self.jobs(seed, offset):
            attended = attend(query[part.queries], key[part.keys], value[part.keys], scoring)
            self.view(out)[part.queries] = attended.out
            self.statistic_of(part, top).copy_(attended.max[..., None])
            self.statistic_of(part, total).copy_(attended.sum[..., None])
        return out, top, total, unused, seed, offset, self.count_weights(self.parts)


class Backward(_Pass):
    dy: Tensor
    softmax_max: Tensor
    softmax_sum: Tensor
    softmax_in: Tensor | None  # reserved: the card does not read it
    attention_in: Tensor
    scale_value: float
    numels: int | None = None

    sources: ClassVar[tuple[str, ...]] = SOURCES

    def check_operands(self) -> None:
        require_3d_or_4d("dy", self.dy)
        super().check_operands()
        out, statistic = self.result_shapes()
        for name in ("dy", "attention_in", "softmax_max", "softmax_sum"):
            tensor, is_statistic = getattr(self, name), name.startswith("softmax")
            require(tensor is not None, name, "be the forward pass's", None)
            require_shape(name, tensor, tuple(statistic if is_statistic else out))
            limit_dtype(name, tensor, [torch.float32 if is_statistic else self.query.dtype])

    def check_sequences(self) -> None:
        super().check_sequences()
        if self.keep_prob < 1 and self.numels is not None and _BACKWARD_READS_NUMELS.here:
            holds = self.numels >= self.count_weights(self.parts)
            limit(holds, "numels", "be the forward pass's when keep_prob is below 1", self.numels)

    def shapes(self) -> Results:
        grads = {name: x.new_empty(x.shape) for name in self.sources if (x := getattr(self, name)) is not None}
        grads.setdefault("sink", self.query.new_empty(0, dtype=torch.float32))
        return tuple(grads.get(name) for name in self.sources)

    def compute(self) -> Results:
        return self.gradients(self.seed, self.offset)

    def gradients(self, seed: int, offset: int) -> Results:
        (q, k, v), view, kv_heads = self.operands(), self.view, self.kv_heads
        grads = {name: x.zero_() for name, x in zip(self.sources, self.shapes(), strict=True) if x is not None}
        dpse = None if self.pse is None else grads["pse"].float()
        statistics = self.softmax_max.contiguous(), self.softmax_sum.contiguous()
        for part, scoring in self.jobs(seed, offset, dpse):
            rows, columns = part.queries, part.keys
            forward = Attended(view(self.attention_in)[rows], *(self.statistic_of(part, s)[..., 0] for s in statistics))
            found = attend_backward(view(self.dy)[rows], q[rows], k[columns], v[columns], forward, scoring)
            _spread(found.query, [view(grads[name])[rows] for name in ("query", "query_rope") if name in grads])
            _spread(found.key, [view(grads[name], kv_heads)[columns] for name in ("key", "key_rope") if name in grads])
            view(grads["value"], kv_heads)[columns] = found.value
            if found.sink is not None:
                grads["sink"] += found.sink
        if dpse is not None:
            grads["pse"].copy_(dpse)
        return tuple(grads.get(name) for name in self.sources)


def _spread(joined: Tensor, targets: list[Tensor]) -> None:
    for target, piece in zip(targets, joined.split([target.shape[3] for target in targets], 3), strict=True):
        target.copy_(piece)
