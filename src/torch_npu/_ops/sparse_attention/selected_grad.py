"""The gradients of attention over selected keys."""

from functools import cached_property

import torch
from torch import Tensor

from torch_npu._card.chips import A2_AND_LATER
from torch_npu._ops.attention.engine import Attended, attend_backward
from torch_npu._ops.attention.layouts import require_3d_or_4d
from torch_npu._ops.attention.scoring import Scoring
from torch_npu._ops.call import FusedCall
from torch_npu._ops.checks import limit_dtype, require, require_shape
from torch_npu._ops.registry import fused
from torch_npu._ops.sparse_attention import selected
from torch_npu._ops.sparse_attention.sequences import NARROW_WINDOW, Layout, by_token, take

_SOURCES = ("query", "key", "value", "query_rope", "key_rope")


@fused(
    "npu_sparse_flash_attention_grad(Tensor query, Tensor key, Tensor value, Tensor sparse_indices, Tensor d_out, "
    "Tensor out, Tensor softmax_max, Tensor softmax_sum, float scale_value, int sparse_block_size, "
    "Tensor? query_rope=None, Tensor? key_rope=None, Tensor? actual_seq_qlen=None, Tensor? actual_seq_kvlen=None, "
    'str? layout="BSND", int? sparse_mode=3, int? pre_tokens=9223372036854775807, '
    "int? next_tokens=9223372036854775807, int? attention_mode=0) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    chips=A2_AND_LATER,
    missing=(NARROW_WINDOW,),
    needs_values="lengths that fit, and a window that hides no key",
)
class SparseAttentionGrad(FusedCall):
    query: Tensor
    key: Tensor
    value: Tensor
    sparse_indices: Tensor
    d_out: Tensor
    out: Tensor
    softmax_max: Tensor
    softmax_sum: Tensor
    scale_value: float
    sparse_block_size: int
    query_rope: Tensor | None
    key_rope: Tensor | None
    actual_seq_qlen: Tensor | None
    actual_seq_kvlen: Tensor | None
    layout: str | None
    sparse_mode: int | None
    pre_tokens: int | None
    next_tokens: int | None
    attention_mode: int | None  # upstream does not pass it to the card

    @cached_property
    def token_layout(self) -> Layout:
        layout, names = self.layout or "BSND", ("layout", "layout", "actual_seq_qlen", "actual_seq_kvlen")
        mode = 3 if self.sparse_mode is None else self.sparse_mode
        return Layout(layout, layout, self.actual_seq_qlen, self.actual_seq_kvlen, names, mode)

    def check(self) -> None:
        query, key, top = self.query, self.key, self.softmax_max
        for name in _SOURCES:
            require_3d_or_4d(name, getattr(self, name))
        self.token_layout.check(query, key)
        selected.check_selection(query, self.sparse_indices, self.sparse_block_size)
        selected.check_operands(query, key, self.query_rope, self.key_rope)
        require_shape("value", self.value, key.shape)
        limit_dtype("value", self.value, [query.dtype])
        require_shape("d_out", self.d_out, query.shape)
        require_shape("out", self.out, query.shape)
        require(top.numel(), "softmax_max", "come from a call with return_softmax_lse=True", top.shape)
        require_shape("softmax_max", top, selected.statistics_shape(query))
        require_shape("softmax_sum", self.softmax_sum, selected.statistics_shape(query))

    def shapes(self) -> tuple[Tensor, ...]:
        sources = (getattr(self, name) for name in _SOURCES)
        return tuple(self.query.new_empty(0) if x is None else x.new_empty(x.shape) for x in sources)

    def compute(self) -> tuple[Tensor, ...]:
        query, key, value = self.query, self.key, self.value
        self.token_layout.refuse_narrow_window(query, key, self.pre_tokens, self.next_tokens)
        chosen = selected.selections_of(self.token_layout, query, key, self.sparse_indices, self.sparse_block_size)
        joined = selected.joined(query, self.query_rope)
        queries, grad, out = (by_token(x)[:, :, None] for x in (joined, self.d_out, self.out))
        top, total = (x.float().reshape(queries.shape[:3]) for x in (self.softmax_max, self.softmax_sum))
        dquery, tokens = queries.new_zeros(queries.shape), key.shape[:-1].numel()
        dkey, dvalue = (key.new_zeros(tokens, x.shape[-1], dtype=torch.float32) for x in (queries, value))
        for rows, slots, hidden in chosen:
            keys, values = selected.take_joined(key, self.key_rope, slots)[:, None], take(value, slots)[:, None]
            forward = Attended(out[rows].float(), top[rows], total[rows])
            scoring = Scoring(self.scale_value, hidden=hidden[:, None, None])
            grads = attend_backward(grad[rows], queries[rows], keys, values, forward, scoring)
            dquery[rows] = grads.query
            dkey.index_add_(0, slots.flatten(), grads.key.flatten(0, 2))
            dvalue.index_add_(0, slots.flatten(), grads.value.flatten(0, 2))

        width = query.shape[-1]
        parts = dquery[..., :width], dkey[:, :width], dvalue, dquery[..., width:], dkey[:, width:]
        return tuple(grad.copy_(part.reshape(grad.shape)) for grad, part in zip(self.shapes(), parts, strict=True))
