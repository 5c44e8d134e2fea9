"""Filtering logits by top-k, top-p and min-p, and choosing a token from what is left."""

import math

import torch
from torch import Tensor

from torch_npu._card.chips import A2_AND_LATER
from torch_npu._card.dtypes import FLOATS
from torch_npu._card.units import round_up
from torch_npu._ops.call import FusedCall, leave_unwritten
from torch_npu._ops.checks import limit_dtype, require, require_choice, require_rank, require_shape
from torch_npu._ops.registry import fused


@fused(
    "npu_top_k_top_p_sample(Tensor logits, Tensor top_k, Tensor top_p, Tensor? q=None, float? eps=1e-8,"
    " bool? is_need_logits=False, int? top_k_guess=32, Tensor? min_ps=None, int? ks_max=1024,"
    " bool? input_is_logits=True, str? post_sample='qSample', Generator? generator=None) -> (Tensor, Tensor)",
    chips=A2_AND_LATER,
    random=True,
)
class Sample(FusedCall):
    logits: Tensor
    top_k: Tensor
    top_p: Tensor
    q: Tensor | None
    eps: float | None
    is_need_logits: bool | None
    top_k_guess: int | None  # only tunes the card's speed
    min_ps: Tensor | None
    ks_max: int | None
    input_is_logits: bool | None
    post_sample: str | None
    generator: torch.Generator | None  # the core puts the host's stand-in for the next draw here

    def check(self) -> None:
        logits = self.logits
        require_rank("logits", logits, 2)
        require(logits.numel(), "logits", "not be empty", logits.shape)
        limit_dtype("logits", logits, FLOATS)
        limit_dtype("top_k", self.top_k, [torch.int32])
        limit_dtype("top_p", self.top_p, [logits.dtype])
        for name, tensor in (("top_k", self.top_k), ("top_p", self.top_p), ("min_ps", self.min_ps)):
            require_shape(name, tensor, (len(logits),), (len(logits), 1))
        require(self.ks_max is None or self.ks_max > 0, "ks_max", "be positive", self.ks_max)
        require_choice("post_sample", self.post_sample or "qSample", ("qSample", "multiNomial", "None"))
        if self.post_sample in (None, "qSample"):
            require_shape("q", self.q, logits.shape)
            limit_dtype("q", self.q, [torch.float32])

    def shapes(self) -> tuple[Tensor, Tensor]:
        empty, shape = self.logits.new_empty, self.logits.shape
        return empty(shape[:1], dtype=torch.int64), empty(shape, dtype=torch.float32)

    def compute(self) -> tuple[Tensor, Tensor]:
        tokens, probs, kept = self._candidates()
        if self.post_sample == "multiNomial":
            picks = torch.multinomial(probs, 1, True, generator=self.generator)
        else:
            if self.q is not None and self.post_sample != "None":
                probs = probs / (self.q.abs() + (1e-8 if self.eps is None else self.eps))
            picks = probs.masked_fill(~kept, -math.inf).argmax(1, keepdim=True)
        if self.is_need_logits:
            dropped = torch.empty_like(kept).scatter_(1, tokens, ~kept)
            selected = self.logits.float().masked_fill(dropped, 0 if self.input_is_logits is False else -math.inf)
        else:
            leave_unwritten(selected := self.shapes()[1])
        return tokens.gather(1, picks)[:, 0], selected

    def _candidates(self) -> tuple[Tensor, Tensor, Tensor]:
        """Each row's tokens, with those that are kept first, their probabilities, and which are kept."""
        values, tokens = self.logits.float().sort(dim=1, descending=True, stable=True)
        k, p, size = self.top_k.reshape(-1, 1), self.top_p.reshape(-1, 1).float(), values.shape[1]
        min_p = torch.zeros_like(p) if self.min_ps is None else self.min_ps.reshape(-1, 1).float()
        ranks = torch.arange(size)
        uses_k = (k >= 1) & (k <= min(round_up(self.ks_max or 1024, 8), 1024, size))
        kept = ~uses_k | (ranks < k)
        probs = values if self.input_is_logits is False else values.masked_fill(~kept, -math.inf).softmax(1)
        kept &= (p >= 1) | (probs.cumsum(1) - probs < p)
        kept &= (min_p < 1) & (probs >= probs[:, :1] * min_p)
        kept[:, 0] = True
        # The card does not sort a row that skips both top-k and top-p, so `q` meets its tokens in their own order.
        order = (ranks.where(uses_k | (p < 1), tokens) + size * ~kept).argsort(1)
        return tokens.gather(1, order), probs.masked_fill(~kept, 0).gather(1, order), kept.gather(1, order)
