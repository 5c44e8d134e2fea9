"""Merging the results of attention over separate runs of keys."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torch_npu._card.chips import A2_AND_LATER
from torch_npu._card.dtypes import FLOATS
from torch_npu._card.errors import Code, refusal
from torch_npu._ops.attention.layouts import COPIES, length_of, spans_ending_at
from torch_npu._ops.call import FusedCall
from torch_npu._ops.checks import limit, limit_dtype, require, require_choice, require_rank, require_shape
from torch_npu._ops.moe.expected import scalar_type
from torch_npu._ops.registry import fused


def merged(lses: Sequence[Tensor], outs: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """The output and its lse, in float32. A part that saw no key has no weight, even if no other part saw one."""
    stacked = torch.stack(list(lses)).float()
    weights = stacked.softmax(0).masked_fill_(stacked.isneginf(), 0)
    out = stacked.new_zeros(outs[0].shape)
    for weight, part in zip(weights, outs, strict=True):
        out.addcmul_(part, weight[..., None])
    return out, stacked.logsumexp(0)


@fused(
    "npu_attention_update(Tensor[] lse, Tensor[] local_out, int update_type) -> (Tensor, Tensor)", chips=A2_AND_LATER
)
class AttentionUpdate(FusedCall):
    lse: list[Tensor]
    local_out: list[Tensor]
    update_type: int

    def check(self) -> None:
        counts = len(self.lse), len(self.local_out)
        require_choice("update_type", self.update_type, (0, 1))
        require(0 < counts[0] == counts[1], "lse and local_out", "have one length, above 0", counts)
        limit(counts[0] <= 16, "lse", "have at most 16 parts", counts[0])
        first = self.local_out[0]
        require_rank("local_out", first, 2)
        limit_dtype("local_out", first, FLOATS)
        fits = first.shape[1] % 8 == 0 and first.shape[1] <= 512
        limit(fits, "local_out", "have a head size that is a multiple of 8, up to 512", first.shape[1])
        for part_lse, part in zip(self.lse, self.local_out, strict=True):
            require_shape("lse", part_lse, first.shape[:1])
            require_shape("local_out", part, first.shape)
            limit_dtype("lse", part_lse, [torch.float32])
            limit_dtype("local_out", part, [first.dtype])

    def shapes(self) -> tuple[Tensor, Tensor | None]:
        first = self.local_out[0]
        lse = first.new_empty(self.lse[0].shape, dtype=torch.float32) if self.update_type else None
        return first.new_empty(first.shape), lse

    def compute(self) -> tuple[Tensor, Tensor | None]:
        out, lse = merged(self.lse, self.local_out)
        return out.to(self.local_out[0].dtype), lse if self.update_type else None


@fused(
    "npu_ring_attention_update(Tensor prev_attn_out, Tensor prev_softmax_max, Tensor prev_softmax_sum, "
    "Tensor cur_attn_out, Tensor cur_softmax_max, Tensor cur_softmax_sum, *, Tensor? actual_seq_qlen=None, "
    'str input_layout="SBH", str input_softmax_layout="") -> (Tensor, Tensor, Tensor)',
    chips=A2_AND_LATER,
    needs_values="lengths that fit",
)
class RingUpdate(FusedCall):
    """Takes results of `npu_fusion_attention`, whose packed statistics hold each sequence head by head by default."""

    prev_attn_out: Tensor
    prev_softmax_max: Tensor
    prev_softmax_sum: Tensor
    cur_attn_out: Tensor
    cur_softmax_max: Tensor
    cur_softmax_sum: Tensor
    actual_seq_qlen: Tensor | None
    input_layout: str
    input_softmax_layout: str

    def check(self) -> None:
        out, other, top, ends = self.prev_attn_out, self.cur_attn_out, self.prev_softmax_max, self.actual_seq_qlen
        layout, order = self.input_layout, self.input_softmax_layout
        statistics = top, self.prev_softmax_sum, self.cur_softmax_max, self.cur_softmax_sum
        _check(layout in ("SBH", "TND"), f"input_layout only supports 'SBH' or 'TND', but got {layout}")
        _check(order in ("", "SBH", "TND"), f"input_softmax_layout only supports '', 'SBH' or 'TND', but got {order}")
        _check(out.shape == other.shape, "prev_attn_out and cur_attn_out must have the same shape.")
        _check(out.dtype == other.dtype, "prev_attn_out and cur_attn_out must have the same dtype.")
        text = "attn_out dtype only supports float16, float32 or bfloat16, but got "
        _check(out.dtype in FLOATS, text + scalar_type(out.dtype), Code.TYPE)
        _check(all(x.shape == top.shape for x in statistics), "softmax tensors must keep the same shape.")
        _check(all(x.dtype == torch.float32 for x in statistics), "softmax tensors must use float32.", Code.TYPE)
        _check(top.shape[-1:] == (COPIES,), "softmax tensors require the last dimension to be 8.")
        _check(out.dim() == 3, f"prev_attn_out must be a 3D tensor, but got {out.dim()}D.")
        _check(layout == "SBH" or ends is not None, "actual_seq_qlen is required when input_layout is 'TND'.")
        rank = 4 if layout == "SBH" else 3
        _check(top.dim() == rank, f"softmax tensors must be {rank}D when input_layout is '{layout}'.")
        _check(ends is None or ends.dtype == torch.int64, "actual_seq_qlen must use int64 dtype.", Code.TYPE)
        if layout == "TND":
            require_rank("actual_seq_qlen", ends, 1)
            require_shape("prev_softmax_max", top, (*out.shape[:2], COPIES))
        else:
            require_shape("prev_softmax_max", top, (out.shape[1], top.shape[1], out.shape[0], COPIES))
            heads = top.shape[1]
            require(heads and out.shape[2] % heads == 0, "prev_attn_out", f"hold {heads} heads", out.shape)

    def shapes(self) -> tuple[Tensor, ...]:
        return tuple(x.new_empty(x.shape) for x in (self.prev_attn_out, self.prev_softmax_max, self.prev_softmax_sum))

    def compute(self) -> tuple[Tensor, ...]:
        out, top, total = self.shapes()
        torch.maximum(self.prev_softmax_max, self.cur_softmax_max, out=top)
        earlier = (self.prev_softmax_max - top).exp_().mul_(self.prev_softmax_sum)
        later = (self.cur_softmax_max - top).exp_().mul_(self.cur_softmax_sum)
        torch.add(earlier, later, out=total)
        shares = [self._by_token(mass[..., 0] / total[..., 0]) for mass in (earlier, later)]
        shape = *shares[0].shape[:-1], out.shape[2] // (top.shape[1] if self.input_layout == "SBH" else 1)
        mixed = (self.prev_attn_out.reshape(shape) * shares[0]).addcmul_(self.cur_attn_out.reshape(shape), shares[1])
        return out.copy_(mixed.reshape(out.shape)), top, total

    def _by_token(self, share: Tensor) -> Tensor:
        if self.input_layout == "SBH":
            return share.permute(2, 0, 1)[..., None]
        if self.input_softmax_layout != "TND" and self.actual_seq_qlen is not None:
            ends, (tokens, heads) = self.actual_seq_qlen.tolist(), share.shape
            require(ends[-1:] == [tokens], "actual_seq_qlen", f"end at the {tokens} tokens given", ends)
            spans = spans_ending_at("actual_seq_qlen", ends, tokens)
            share = torch.cat([share[span].reshape(heads, length_of(span)).T for span in spans])
        return share[..., None]


def _check(holds: object, text: str, code: Code = Code.VALUE) -> None:
    if not holds:
        raise refusal(text, code)
