"""Attention between pairs: pair (i, k) attends over each j, through pairs (i, j) and (j, k)."""

import math
from collections.abc import Iterator
from itertools import product

import torch
from torch import Tensor

from torch_npu._card.chips import A2_A3
from torch_npu._card.dtypes import HALF, MASKS
from torch_npu._ops.attention.engine import NO_SCORE
from torch_npu._ops.attention.layouts import COPIES
from torch_npu._ops.call import FusedCall
from torch_npu._ops.checks import limit, limit_dtype, require_rank, require_shape
from torch_npu._ops.registry import fused

_SOURCES = ("query_ik", "key_ij", "value_ij", "key_jk", "value_jk")
_SCORES_AT_ONCE = 1 << 21
_LONGEST = 1 << 20


def _products(ik: Tensor, ij: Tensor, jk: Tensor) -> Tensor:
    """[i, k, j]"""
    return (ik @ ij.mT).add_(torch.einsum("ikc,jkc->ikj", ik, jk))


def _sums(weights: Tensor, ij: Tensor, jk: Tensor) -> Tensor:
    """[i, k, channels]"""
    return (weights @ ij).add_(torch.einsum("ikj,jkc->ikc", weights, jk))


class _Floyd(FusedCall):
    query_ik: Tensor
    key_ij: Tensor
    value_ij: Tensor
    key_jk: Tensor
    value_jk: Tensor
    atten_mask: Tensor | None
    scale_value: float

    def check(self) -> None:
        query = self.query_ik
        require_rank("query_ik", query, 5)
        require_rank("key_ij", self.key_ij, 5)
        (batch, heads, rows, columns, width), pivots = query.shape, self.key_ij.shape[3]
        limit_dtype("query_ik", query, HALF)
        for name in _SOURCES[1:]:
            pairs = (rows, pivots) if name.endswith("ij") else (pivots, columns)
            require_shape(name, getattr(self, name), (batch, heads, *pairs, width))
            limit_dtype(name, getattr(self, name), [query.dtype])
        require_shape("atten_mask", self.atten_mask, (batch, 1, rows, 1, pivots))
        limit_dtype("atten_mask", self.atten_mask, MASKS)
        limit(
            0 < batch <= 2048 and 0 < heads <= 256, "query_ik", "have 1 to 2048 batches of 1 to 256 heads", query.shape
        )
        for letter, size, step in (("N", rows, 16), ("M", columns, 128), ("K", pivots, 128)):
            limit(0 < size <= _LONGEST and size % step == 0, letter, f"be a multiple of {step}, up to {_LONGEST}", size)
        limit(width in (32, 64, 128), "query_ik", "have a head size of 32, 64 or 128", width)

    def tiles(self) -> Iterator[tuple[tuple[int, int, slice], list[Tensor], Tensor]]:
        """Some rows of one head: where they are, their operands in float32, and their scores."""
        batch, heads, rows, columns, _ = self.query_ik.shape
        step = max(1, _SCORES_AT_ONCE // max(1, columns * self.key_ij.shape[3]))
        for head in product(range(batch), range(heads)):
            shared = [self.key_jk[head].float(), self.value_jk[head].float()]
            for start in range(0, rows, step):
                at = (head[0], head[1], slice(start, start + step))
                operands = [x[at].float() for x in (self.query_ik, self.key_ij, self.value_ij)] + shared
                scores = _products(operands[0], operands[1], shared[0]).mul_(self.scale_value)
                if self.atten_mask is not None:
                    scores.masked_fill_(self.atten_mask[at[0], 0, at[2]].bool(), -math.inf)
                yield at, operands, scores


def _backward(
    grad: Tensor,
    query_ik: Tensor,
    key_ij: Tensor,
    value_ij: Tensor,
    key_jk: Tensor,
    value_jk: Tensor,
    result0: Tensor,
    result1: Tensor,
    result2: Tensor,
    atten_mask: Tensor | None,
    scale_value: float,
) -> tuple[Tensor, ...]:
    tensors = grad, query_ik, key_ij, value_ij, key_jk, value_jk, result2, result0, result1
    return tuple(
        torch.ops.npu.npu_fused_floyd_attention_backward(*tensors, atten_mask=atten_mask, scale_value=scale_value)
    )


@fused(
    "npu_fused_floyd_attention(Tensor query_ik, Tensor key_ij, Tensor value_ij, Tensor key_jk, Tensor value_jk, *, "
    "Tensor? atten_mask=None, float scale_value=1.) -> (Tensor, Tensor, Tensor)",
    differentiable=_SOURCES,
    differentiable_results=(2,),
    backward=_backward,
    chips=A2_A3,
)
class Floyd(_Floyd):
    def shapes(self) -> tuple[Tensor, ...]:
        query = self.query_ik
        statistics = (query.new_empty(*query.shape[:4], COPIES, dtype=torch.float32) for _ in range(2))
        return *statistics, query.new_empty(query.shape)

    def compute(self) -> tuple[Tensor, ...]:
        top, total, out = self.shapes()
        for at, (_, _, value_ij, _, value_jk), scores in self.tiles():
            top[at] = peak = scores.amax(2, keepdim=True).clamp_(min=NO_SCORE)
            total[at] = mass = scores.sub_(peak).exp_().sum(2, keepdim=True).clamp_(min=1)
            out[at] = _sums(scores.div_(mass), value_ij, value_jk)
        return top, total, out


@fused(
    "npu_fused_floyd_attention_backward(Tensor grad_output, Tensor query_ik, Tensor key_ij, Tensor value_ij, "
    "Tensor key_jk, Tensor value_jk, Tensor attention_out, Tensor softmax_max, Tensor softmax_sum, *, "
    "Tensor? atten_mask=None, float scale_value=1.) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    chips=A2_A3,
)
class FloydBackward(_Floyd):
    grad_output: Tensor
    attention_out: Tensor
    softmax_max: Tensor
    softmax_sum: Tensor

    def check(self) -> None:
        super().check()
        for name in ("grad_output", "attention_out"):
            require_shape(name, getattr(self, name), self.query_ik.shape)
        for name in ("softmax_max", "softmax_sum"):
            require_shape(name, getattr(self, name), (*self.query_ik.shape[:4], COPIES))
            limit_dtype(name, getattr(self, name), [torch.float32])

    def shapes(self) -> tuple[Tensor, ...]:
        return tuple(getattr(self, name).new_empty(getattr(self, name).shape) for name in _SOURCES)

    def compute(self) -> tuple[Tensor, ...]:
        dquery, dkey_ij, dvalue_ij, *shared = self.shapes()
        dkey_jk, dvalue_jk = (x.new_zeros(x.shape, dtype=torch.float32) for x in shared)
        for at, (query, key_ij, value_ij, key_jk, value_jk), scores in self.tiles():
            weights = scores.sub_(self.softmax_max[at][..., :1]).exp_().div_(self.softmax_sum[at][..., :1])
            grad = self.grad_output[at].float()
            expected = (grad * self.attention_out[at]).sum(2, keepdim=True)
            dscores = _products(grad, value_ij, value_jk).sub_(expected).mul_(weights).mul_(self.scale_value)
            dquery[at] = _sums(dscores, key_ij, key_jk)
            dkey_ij[at], dvalue_ij[at] = dscores.mT @ query, weights.mT @ grad
            dkey_jk[at[:2]] += torch.einsum("ikj,ikc->jkc", dscores, query)
            dvalue_jk[at[:2]] += torch.einsum("ikj,ikc->jkc", weights, grad)
        return dquery, dkey_ij, dvalue_ij, shared[0].copy_(dkey_jk), shared[1].copy_(dvalue_jk)
