"""A whole attention layer. Every step is a result that the backward reads, so each is rounded."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from torch_npu._card.errors import Code
from torch_npu._ops.call import FusedCall
from torch_npu._ops.checks import broadcasts_to, limit, limit_dtype, require, require_rank, require_shape
from torch_npu._ops.encoder.dropout import draw, dropped, require_mask, require_probability, softmax_gradient
from torch_npu._ops.misc.bits import pack_bits, unpack_bits
from torch_npu._ops.registry import fused
from torch_npu._ops.tensor.common import product

_WEIGHTS = ("query_weight", "key_weight", "value_weight", "out_proj_weight")
_BIASES = ("query_bias", "key_bias", "value_bias", "out_proj_bias")


def split_heads(rows: Tensor, shape: Sequence[int]) -> Tensor:
    """From [batch * length, heads * width] to `shape`, which is [batch, heads, length, width]."""
    return rows.reshape(shape[0], shape[2], shape[1], shape[3]).transpose(1, 2).contiguous()


def join_heads(heads: Tensor) -> Tensor:
    return heads.transpose(1, 2).flatten(2).flatten(0, 1).contiguous()


class _Layer(FusedCall):
    query: Tensor
    key: Tensor
    value: Tensor
    query_weight: Tensor
    key_weight: Tensor
    value_weight: Tensor
    out_proj_weight: Tensor
    query_bias: Tensor | None
    key_bias: Tensor | None
    value_bias: Tensor | None
    out_proj_bias: Tensor | None
    dropout_mask: Tensor | None
    attn_head_num: int
    attn_dim_per_head: int
    src_len: int
    tgt_len: int
    dropout_prob: float
    softmax_use_float: bool

    def width(self) -> int:
        return self.attn_head_num * self.attn_dim_per_head

    def step_shapes(self) -> list[tuple[int, ...]]:
        """Of the queries' heads, the keys' and values' heads, and the scores."""
        lead, depth = (self.query.shape[0] // self.tgt_len, self.attn_head_num), self.attn_dim_per_head
        return [(*lead, self.tgt_len, depth), (*lead, self.src_len, depth), (*lead, self.tgt_len, self.src_len)]

    def check(self) -> None:
        names = "tgt_len, src_len, attn_head_num, attn_dim_per_head"
        sizes = [self.tgt_len, self.src_len, self.attn_head_num, self.attn_dim_per_head]
        require(min(sizes) > 0, names, "be positive", sizes, upstream=f"{names} should not equal zero.")
        aligned = all(size % 16 == 0 for size in sizes)
        limit(aligned, names, "be multiples of 16", sizes, Code.VALUE, upstream=f"{names} should align to 16.")
        require_rank("query", self.query, 2)
        limit_dtype("query", self.query, [torch.float16])
        width, scores = self.width(), self.step_shapes()[2]
        for name, length in (("query", self.tgt_len), ("key", self.src_len), ("value", self.src_len)):
            require_shape(name, getattr(self, name), (scores[0] * length, width))
        for weight, bias in zip(_WEIGHTS, _BIASES, strict=True):
            require_shape(weight, getattr(self, weight), (width, width))
            require_shape(bias, getattr(self, bias), (width,), (1, width))
        require_probability("dropout_prob", self.dropout_prob)
        if self.dropout_prob and self.dropout_mask is not None:
            require_mask(self.dropout_mask, math.prod(scores), per_byte=8)

    def flags(self) -> Tensor:
        if self.dropout_prob and self.dropout_mask is not None:
            return unpack_bits(self.dropout_mask)
        count = math.prod(self.step_shapes()[2])
        flags = torch.ones(count, dtype=torch.bool)
        return draw(flags, 1 - self.dropout_prob) if self.dropout_prob else flags


def _backward(
    grad: Tensor,
    results: list[Tensor],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_weight: Tensor,
    key_weight: Tensor,
    value_weight: Tensor,
    out_proj_weight: Tensor,
    query_bias: Tensor | None,
    key_bias: Tensor | None,
    value_bias: Tensor | None,
    out_proj_bias: Tensor | None,
    dropout_prob: float,
    softmax_use_float: bool,
) -> tuple[Tensor, ...]:
    inputs = query, key, value, query_weight, key_weight, value_weight, out_proj_weight
    biases = query_bias, key_bias, value_bias, out_proj_bias
    _, mask, *steps = results
    (_, heads, tgt_len, depth), src_len = steps[0].shape, steps[1].shape[2]
    return torch.ops.npu.npu_multi_head_attention_backward(
        *inputs, *biases, *steps, grad, mask, heads, depth, src_len, tgt_len, dropout_prob, softmax_use_float
    )


@fused(
    "npu_multi_head_attention(Tensor query, Tensor key, Tensor value, Tensor query_weight, Tensor key_weight,"
    " Tensor value_weight, Tensor attn_mask, Tensor out_proj_weight, Tensor? query_bias, Tensor? key_bias,"
    " Tensor? value_bias, Tensor? out_proj_bias, Tensor? dropout_mask, int attn_head_num, int attn_dim_per_head,"
    " int src_len, int tgt_len, float dropout_prob, bool softmax_use_float)"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    differentiable=(*_WEIGHTS, "query", "key", "value", *_BIASES),
    backward=_backward,
    random=True,
)
class MultiHeadAttention(_Layer):
    attn_mask: Tensor

    def check(self) -> None:
        super().check()
        shape, scores = self.attn_mask.shape, self.step_shapes()[2]
        require(broadcasts_to(shape, scores), "attn_mask", f"broadcast to {list(scores)}", shape)

    def shapes(self) -> tuple[Tensor, ...]:
        (queries, keys, scores), empty = self.step_shapes(), self.query.new_empty
        rows = self.query.shape[0], self.width()
        mask = empty(math.prod(scores) // 8, dtype=torch.uint8)
        softmax = empty(scores, dtype=torch.float32 if self.softmax_use_float else None)
        return empty(rows), mask, empty(queries), empty(keys), empty(keys), softmax, empty(scores), empty(rows)

    def compute(self) -> tuple[Tensor, ...]:
        (queries, keys, scores), dtype, flags = self.step_shapes(), self.query.dtype, self.flags()
        q = split_heads(product(self.query, self.query_weight.t(), self.query_bias), queries) * queries[3] ** -0.5
        k = split_heads(product(self.key.to(dtype), self.key_weight.t(), self.key_bias), keys)
        v = split_heads(product(self.value.to(dtype), self.value_weight.t(), self.value_bias), keys)
        softmax = (product(q, k.mT) + self.attn_mask).softmax(-1, dtype=torch.float32)
        weights = dropped(softmax.to(dtype), flags, 1 - self.dropout_prob)
        context = join_heads(product(weights, v))
        y = product(context, self.out_proj_weight.t(), self.out_proj_bias)
        length = math.prod(scores) // 8
        mask = pack_bits(flags[: 8 * length], length)
        return y, mask, q, k, v, softmax if self.softmax_use_float else softmax.to(dtype), weights, context


@fused(
    "npu_multi_head_attention_backward(Tensor query, Tensor key, Tensor value, Tensor query_weight, Tensor key_weight,"
    " Tensor value_weight, Tensor out_proj_weight, Tensor? query_bias, Tensor? key_bias, Tensor? value_bias,"
    " Tensor? out_proj_bias, Tensor query_res, Tensor key_res, Tensor value_res, Tensor attn_scores, Tensor attn_res,"
    " Tensor context, Tensor y_grad, Tensor dropout_mask, int attn_head_num, int attn_dim_per_head, int src_len,"
    " int tgt_len, float dropout_prob, bool softmax_use_float)"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)"
)
class MultiHeadAttentionBackward(_Layer):
    query_res: Tensor
    key_res: Tensor
    value_res: Tensor
    attn_scores: Tensor
    attn_res: Tensor
    context: Tensor
    y_grad: Tensor

    def check(self) -> None:
        super().check()
        (queries, keys, scores), rows = self.step_shapes(), self.query.shape
        saved = "query_res", "key_res", "value_res", "attn_scores", "attn_res", "context", "y_grad"
        for name, shape in zip(saved, (queries, keys, keys, scores, scores, rows, rows), strict=True):
            require_shape(name, getattr(self, name), shape)

    def shapes(self) -> tuple[Tensor, ...]:
        width, batch = self.width(), self.query.shape[0] // self.tgt_len
        return (
            *(getattr(self, name).new_empty(width, width) for name in _WEIGHTS),
            self.query.new_empty(self.query.shape[0], width),
            *(x.new_empty(batch * self.src_len, width) for x in (self.key, self.value)),
            *(self.query.new_empty(1, width) for _ in _BIASES),
        )

    def compute(self) -> tuple[Tensor, ...]:
        dy, shape = self.y_grad, self.query_res.shape
        dcontext = split_heads(product(dy, self.out_proj_weight), shape)
        dweights = dropped(product(dcontext, self.value_res.mT), self.flags(), 1 - self.dropout_prob)
        dscores = softmax_gradient(dweights, self.attn_scores).to(dy.dtype)
        dq = join_heads(product(dscores, self.key_res)) * shape[3] ** -0.5
        dk, dv = join_heads(product(dscores.mT, self.query_res)), join_heads(product(self.attn_res.mT, dcontext))
        grads, sources = (dq, dk, dv, dy), (self.query, self.key, self.value, self.context)
        found = (
            *(product(grad.t().float(), source) for grad, source in zip(grads, sources, strict=True)),
            *(product(grad.float(), getattr(self, name)) for grad, name in zip(grads[:3], _WEIGHTS, strict=False)),
            *(grad.float().sum(0) for grad in grads),
        )
        return tuple(out.copy_(gradient) for out, gradient in zip(self.shapes(), found, strict=True))
