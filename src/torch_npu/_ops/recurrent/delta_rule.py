"""The gated delta rule (arXiv:2412.06464): `S = a S + b (v - a S k) k^T` and `o = S q`, with `a = exp(g)`."""

import math
from typing import Any

import torch
from torch import Tensor

from torch_npu._card.chips import A2_A3, A2_AND_LATER
from torch_npu._card.per_chip import PerChip
from torch_npu._ops.attention.layouts import pieces_of, spans_of
from torch_npu._ops.call import FusedCall, leave_unwritten
from torch_npu._ops.checks import limit, limit_dtype, require, require_rank, require_shape
from torch_npu._ops.registry import fused

_CHUNK = 64
_STATE_DTYPES = PerChip[tuple[torch.dtype, ...]]((torch.bfloat16,), A5=(torch.bfloat16, torch.float32))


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


class _DeltaRule(FusedCall):
    query: Tensor
    key: Tensor
    value: Tensor
    beta: Tensor | None
    actual_seq_lengths: Tensor
    scale: float | None
    g: Tensor | None

    def _check_rank(self) -> None:
        require(self.value.dim() == 3, "value", "have 3 dimensions", self.value.shape, upstream="value dim should be 3")

    def empty_output(self) -> Tensor:
        self._check_rank()
        return self.value.new_empty(self.value.shape, dtype=torch.bfloat16)

    def check_tokens(self, most_heads: int, widest: int) -> None:
        query, value = self.query, self.value
        self._check_rank()
        # The chunked op's page gives scale a default of 1, but upstream's source demands one.
        limit(self.scale is not None, "scale", "be given", None, upstream="scale cannot be empty")
        tokens, heads, width = value.shape
        require_rank("query", query, 3)
        fits = query.numel() and value.numel() and len(query) == tokens and heads % query.shape[1] == 0
        require(fits, "query", f"have {tokens} tokens and a number of heads that divides {heads}", query.shape)
        require_shape("key", self.key, query.shape)
        require_shape("beta", self.beta, (tokens, heads))
        require_shape("g", self.g, (tokens, heads))
        require(self.actual_seq_lengths is not None, "actual_seq_lengths", "be given", None)
        require_rank("actual_seq_lengths", self.actual_seq_lengths, 1)
        for name in ("query", "key", "value", "beta"):
            limit_dtype(name, getattr(self, name), [torch.bfloat16])
        limit_dtype("g", self.g, [torch.float32])
        limit_dtype("actual_seq_lengths", self.actual_seq_lengths, [torch.int32])
        fits = heads <= most_heads and width <= widest
        limit(fits, "value", f"have at most {most_heads} heads of size {widest}", value.shape)
        limit(query.shape[2] <= widest, "key", f"have a head size of at most {widest}", query.shape)

    def spans_in(self, out: Tensor) -> list[slice]:
        counts, tokens = self.actual_seq_lengths.long().tolist(), len(out)
        fits = counts and min(counts) >= 0 and sum(counts) <= tokens
        require(fits, "actual_seq_lengths", f"be lengths, not running sums, within the {tokens} tokens given", counts)
        leave_unwritten(out[sum(counts) :])
        return spans_of(counts)

    def operands(self, rows: slice | Tensor) -> tuple[Tensor, ...]:
        """The scaled query, key, value, beta and g of some tokens, as [tokens, heads, width or 1] in float32."""
        value = self.value[rows].float()
        q, k = (x[rows].float().repeat_interleave(value.shape[1] // x.shape[1], 1) for x in (self.query, self.key))
        beta = torch.ones_like(value[..., :1]) if self.beta is None else self.beta[rows][..., None].float()
        g = torch.zeros_like(beta) if self.g is None else self.g[rows][..., None].float()
        return q if self.scale is None else q * self.scale, k, value, beta, g


@fused(
    "npu_chunk_gated_delta_rule(Tensor query, Tensor key, Tensor value, *, Tensor? beta=None, "
    "Tensor? initial_state=None, Tensor? actual_seq_lengths=None, float? scale=None, Tensor? g=None) -> (Tensor, "
    "Tensor)",
    chips=A2_AND_LATER,
    needs_values="lengths that fit",
)
class ChunkedDeltaRule(_DeltaRule):
    initial_state: Tensor

    def check(self) -> None:
        require(self.value.numel(), "value", "not be empty", self.value.shape, upstream="value cannot be empty")
        for name in ("beta", "initial_state", "actual_seq_lengths"):
            require(getattr(self, name) is not None, name, "be given", None, upstream=f"{name} cannot be empty")
        self.check_tokens(most_heads=64, widest=128)
        shape = len(self.actual_seq_lengths), *self.value.shape[1:], self.key.shape[2]
        require_shape("initial_state", self.initial_state, shape)
        limit_dtype("initial_state", self.initial_state, _STATE_DTYPES.here)

    def shapes(self) -> tuple[Tensor, Tensor]:
        require(self.initial_state is not None, "initial_state", "be given", None)
        return self.empty_output(), self.initial_state.new_empty(self.initial_state.shape)

    def compute(self) -> tuple[Tensor, Tensor]:
        out, final_state = self.shapes()
        for index, span in enumerate(self.spans_in(out)):
            state = self.initial_state[index].to(torch.float32, copy=True)
            for rows in pieces_of(span, _CHUNK):
                out[rows] = _advance(state, *(x.transpose(0, 1) for x in self.operands(rows))).transpose(0, 1)
            final_state[index] = state
        return out, final_state


@fused(
    "npu_recurrent_gated_delta_rule(Tensor query, Tensor key, Tensor value, Tensor(a!) state, *, Tensor? beta=None, "
    "float? scale=None, Tensor? actual_seq_lengths=None, Tensor? ssm_state_indices=None, "
    "Tensor? num_accepted_tokens=None, Tensor? g=None, Tensor? gk=None) -> Tensor",
    chips=A2_A3,
    needs_values="lengths, accepted counts and state indices in range",
)
class RecurrentDeltaRule(_DeltaRule):
    """Each token leaves its state in its own slot. A sequence starts from the slot of its last accepted token."""

    state: Tensor
    ssm_state_indices: Tensor
    num_accepted_tokens: Tensor | None
    gk: Tensor | None

    def check(self) -> None:
        self.check_tokens(most_heads=256, widest=512)
        (tokens, heads, width), key_width, state = self.value.shape, self.key.shape[2], self.state
        require_shape("state", state, (*state.shape[:1], heads, width, key_width))
        limit_dtype("state", state, [torch.bfloat16])
        limit(len(state) >= tokens, "state", f"have a slot for each of the {tokens} tokens", state.shape)
        require(self.ssm_state_indices is not None, "ssm_state_indices", "be given", None)
        require_shape("ssm_state_indices", self.ssm_state_indices, (tokens,))
        require_shape("num_accepted_tokens", self.num_accepted_tokens, self.actual_seq_lengths.shape)
        require_shape("gk", self.gk, (tokens, heads, key_width))
        limit_dtype("ssm_state_indices", self.ssm_state_indices, [torch.int32])
        limit_dtype("num_accepted_tokens", self.num_accepted_tokens, [torch.int32])
        limit_dtype("gk", self.gk, [torch.float32])

    def shapes(self) -> Any:
        return self.empty_output()

    def compute(self) -> Any:
        return self.advance(self.state)

    def advance(self, states: Tensor) -> Tensor:
        out = self.empty_output()
        spans = self.spans_in(out)
        lengths, slots = self.actual_seq_lengths.long(), self.ssm_state_indices[: spans[-1].stop].long()
        limit(((lengths >= 1) & (lengths <= 8)).all(), "actual_seq_lengths", "be from 1 to 8", lengths.tolist())
        if len(wrong := slots[(slots < 0) | (slots >= len(states))]):
            require(False, "ssm_state_indices", f"be from 0 to {len(states) - 1}", int(wrong[0]))
        accepted = torch.ones_like(lengths) if self.num_accepted_tokens is None else self.num_accepted_tokens.long()
        fits = ((accepted >= 1) & (accepted <= lengths) | (lengths == 0)).all()
        require(fits, "num_accepted_tokens", "be from 1 to each sequence's length", accepted.tolist())
        starts, live = lengths.cumsum(0) - lengths, lengths > 0
        starts, lengths = starts[live], lengths[live]
        state = states[slots[starts + accepted[live] - 1]].float()
        for step in range(int(lengths.max()) if len(lengths) else 0):
            if not (going := lengths > step).all():
                state, starts, lengths = state[going], starts[going], lengths[going]
            query, key, value, beta, g = self.operands(rows := starts + step)
            state.mul_((g if self.gk is None else g + self.gk[rows]).exp()[:, :, None])
            state.addcmul_(beta[..., None] * (value[..., None] - state @ key[..., None]), key[:, :, None])
            out[rows] = (state @ query[..., None])[..., 0].to(out.dtype)
            states[slots[rows]] = state.to(states.dtype)
        return out


@fused(
    "npu_recurrent_gated_delta_rule_functional(Tensor query, Tensor key, Tensor value, Tensor state, *, "
    "Tensor? beta=None, float? scale=None, Tensor? actual_seq_lengths=None, Tensor? ssm_state_indices=None, "
    "Tensor? num_accepted_tokens=None, Tensor? g=None, Tensor? gk=None) -> (Tensor, Tensor)",
    chips=A2_A3,
    needs_values="lengths, accepted counts and state indices in range",
)
class RecurrentDeltaRuleFunctional(RecurrentDeltaRule):
    def check(self) -> None:
        text = "initial_state dim should be 4"
        require(self.state.dim() == 4, "state", "have 4 dimensions", self.state.shape, upstream=text)
        super().check()

    def shapes(self) -> tuple[Tensor, Tensor]:
        return self.empty_output(), self.state.new_empty(self.state.shape)

    def compute(self) -> tuple[Tensor, Tensor]:
        states = self.state.clone(memory_format=torch.contiguous_format)
        return self.advance(states), states
