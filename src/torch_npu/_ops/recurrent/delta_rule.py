"""The gated delta rule (arXiv:2412.06464): `S = a S + b (v - a S k) k^T` and `o = S q`, with `a = exp(g)`."""

import math
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from torch_npu._card.chips import A2_AND_LATER
from torch_npu._card.runtime import on_950
from torch_npu._ops.attention.layouts import spans_ending_at
from torch_npu._ops.checks import limit, limit_dtype, require, require_rank, require_shape
from torch_npu._ops.registry import fused

_CHUNK = 64


def _advance(state: Tensor, query: Tensor, key: Tensor, value: Tensor, beta: Tensor, g: Tensor) -> Tensor:
    """Takes `state` through a chunk, in place, and returns the outputs. The others are [heads, tokens, width or 1]."""
    # decay[i, j] is what is left at token i of a write at token j. Summing each span afresh avoids cancellation.
    later = torch.ones(g.shape[1], g.shape[1], dtype=torch.bool, device="cpu").tril_(-1)
    decay = _exp_(torch.where(later, g, 0).cumsum(1)).tril_()
    kept = _exp_(g.cumsum(1))
    # Each write depends linearly on the earlier ones, so one triangular solve finds them all.
    residual = beta * (value - kept * (key @ state.mT))
    writes = torch.linalg.solve_triangular(beta * decay * (key @ key.mT), residual, upper=False, unitriangular=True)
    out = torch.baddbmm(kept * (query @ state.mT), decay * (query @ key.mT), writes)
    state.mul_(kept[:, -1:]).baddbmm_(writes.mT * decay[:, -1:], key)
    return out


def _exp_(logs: Tensor) -> Tensor:
    """Denormal factors would slow the products."""
    return torch.threshold_(logs, -60, -math.inf).exp_()


def _empty_results(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> tuple[Tensor, Tensor]:
    require_rank("value", value, 3)
    require(value.numel(), "value", "not be empty", value.shape)
    state = options["initial_state"]
    require(state is not None, "initial_state", "be given", None)
    return value.new_empty(value.shape, dtype=torch.bfloat16), state.new_empty(state.shape)


@fused(
    "npu_chunk_gated_delta_rule(Tensor query, Tensor key, Tensor value, *, Tensor? beta=None, "
    "Tensor? initial_state=None, Tensor? actual_seq_lengths=None, float? scale=None, Tensor? g=None) "
    "-> (Tensor, Tensor)",
    differentiable=(),
    fake=_empty_results,
    chips=A2_AND_LATER,
)
def npu_chunk_gated_delta_rule(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> tuple[Tensor, Tensor]:
    out, final_state = _empty_results(query, key, value, **options)
    for name in ("beta", "actual_seq_lengths"):
        require(options[name] is not None, name, "be given", None)
    beta, states, lengths, g = (options[name] for name in ("beta", "initial_state", "actual_seq_lengths", "g"))
    # The documentation gives scale a default of 1, but upstream's source demands one.
    limit(options["scale"] is not None, "scale", "be given", None)
    scale = 1.0 if options["scale"] is None else options["scale"]
    tokens, heads, width = value.shape
    require_rank("query", query, 3)
    fits = query.numel() and len(query) == tokens and heads % query.shape[1] == 0
    require(fits, "query", f"have {tokens} tokens and a number of heads that divides {heads}", query.shape)
    require_shape("key", key, query.shape)
    require_shape("beta", beta, (tokens, heads))
    require_shape("g", g, (tokens, heads))
    require_rank("actual_seq_lengths", lengths, 1)
    require_shape("initial_state", states, (len(lengths), heads, width, key.shape[2]))
    for name, tensor in (("query", query), ("key", key), ("value", value), ("beta", beta)):
        limit_dtype(name, tensor, [torch.bfloat16])
    limit_dtype("initial_state", states, [torch.bfloat16] + [torch.float32] * on_950())
    limit_dtype("g", g, [torch.float32])
    limit_dtype("actual_seq_lengths", lengths, [torch.int32])
    limit(heads <= 64 and width <= 128, "value", "have at most 64 heads of size 128", value.shape)
    limit(key.shape[2] <= 128, "key", "have a head size of at most 128", key.shape)
    counts = lengths.long().tolist()
    fits = counts and min(counts) >= 0 and sum(counts) <= tokens
    require(fits, "actual_seq_lengths", f"be lengths, not running sums, within the {tokens} tokens given", counts)

    g = beta.new_zeros(beta.shape) if g is None else g
    out[sum(counts) :] = 0
    for index, span in enumerate(spans_ending_at("actual_seq_lengths", list(accumulate(counts)), tokens)):
        state = states[index].to(torch.float32, copy=True)
        for start in range(span.start, span.stop, _CHUNK):
            rows = slice(start, min(start + _CHUNK, span.stop))
            q, k = (x[rows].transpose(0, 1).float().repeat_interleave(heads // x.shape[1], 0) for x in (query, key))
            v, strength, logs = (x[rows].transpose(0, 1).float() for x in (value, beta[..., None], g[..., None]))
            out[rows] = _advance(state, q * scale, k, v, strength, logs).transpose(0, 1)
        final_state[index] = state
    return out, final_state
