"""ATB's multi-head latent attention over a prompt, whose keys come a run at a time."""

import math
from collections.abc import Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor

from torch_npu._card.chips import A2_A3
from torch_npu._ops.attention import atb_masks as masks
from torch_npu._ops.attention.atb_call import DenseAttention, Span, named_mode
from torch_npu._ops.attention.scoring import EVERYTHING, Scoring, Window
from torch_npu._ops.attention.update import merged
from torch_npu._ops.call import leave_unwritten
from torch_npu._ops.checks import limit_dtype, require, require_rank, require_shape, required
from torch_npu._ops.registry import fused

_NEEDS_VALUES = "lengths that fit, and the fixed triangle's values"
_TRIANGLE_SIDE = 512
_MODES = {
    "kernel_type": ("kernel_type_high_precision", "kernel_type_default"),
    "mask_type": ("no_mask", "mask_type_triu"),
    "input_layout": ("type_bsnd",),
    "calc_type": ("calc_type_first_ring", "calc_type_default"),
}


@fused(
    "npu_ring_mla.out(Tensor q_nope, Tensor q_rope, Tensor k_nope, Tensor k_rope, Tensor value, Tensor mask, "
    "Tensor seqlen, int head_num, int kv_head_num, *, Tensor? pre_out=None, Tensor? prev_lse=None, float qk_scale=1, "
    "str? kernel_type=None, str? mask_type=None, str? input_layout=None, str? calc_type=None, Tensor(a!) output, "
    "Tensor(b!) softmax_lse) -> (Tensor(a!), Tensor(b!))",
    namespace="atb",
    writes=("output", "softmax_lse"),
    any_device=("seqlen",),
    chips=A2_A3,
    needs_values=_NEEDS_VALUES,
)
class RingInto(DenseAttention):
    q_nope: Tensor
    q_rope: Tensor
    k_nope: Tensor
    k_rope: Tensor
    mask: Tensor
    seqlen: Tensor  # of both queries and keys, or a row of each
    head_num: int
    kv_head_num: int
    pre_out: Tensor | None
    prev_lse: Tensor | None
    qk_scale: float
    kernel_type: str | None
    mask_type: str | None
    input_layout: str | None
    calc_type: str | None
    output: Tensor
    softmax_lse: Tensor

    names: ClassVar = {
        "query": "q_nope",
        "key": "k_nope",
        "seq_len": "seqlen",
        "num_heads": "head_num",
        "num_kv_heads": "kv_head_num",
        "scale_value": "qk_scale",
        "out": "output",
    }

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        if self.seqlen is not None and self.seqlen.shape[:-1] == (2,):
            self.seq_len, self.context_lens = self.seqlen

    def check(self) -> None:
        for name, choices in _MODES.items():
            named_mode(name, getattr(self, name), choices)
        for name in ("q_nope", "k_nope", "value"):
            require_rank(name, getattr(self, name), 3)
        super().check()
        for name, plain in (("q_rope", self.q_nope), ("k_rope", self.k_nope)):
            require_shape(name, getattr(self, name), (*plain.shape[:2], *self.q_rope.shape[-1:]))
            limit_dtype(name, getattr(self, name), [self.q_nope.dtype])
        out, lse = self.result_shapes()
        statistics = {"softmax_lse": getattr(self, "softmax_lse", None)}
        if self.calc_type == "calc_type_default":
            require_shape("pre_out", required("pre_out", self.pre_out, "with calc_type_default"), out)
            limit_dtype("pre_out", self.pre_out, [self.q_nope.dtype])
            statistics["prev_lse"] = required("prev_lse", self.prev_lse, "with calc_type_default")
        for name, tensor in statistics.items():
            require_shape(name, tensor, lse)
            limit_dtype(name, tensor, [torch.float32])

    def result_shapes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        tokens = self.q_nope.shape[0]
        return (tokens, self.head_num, self.value.shape[2]), (self.head_num, tokens)

    def check_mask(self) -> None:
        if self.mask_type == "mask_type_triu":
            shape = required("mask", self.mask, "with mask_type_triu").shape
            fits = len(shape) <= 3 and shape[-2:] == (_TRIANGLE_SIDE,) * 2 and shape.numel()
            require(fits, "mask", f"have shape [{_TRIANGLE_SIDE}, {_TRIANGLE_SIDE}]", shape)

    def check_values(self) -> None:
        if self.mask_type == "mask_type_triu":
            masks.limit_triangle_values(self.mask)

    def scoring(self, span: Span) -> Scoring:
        # As in upstream's test, the first query sees the first key however many keys there are.
        return Scoring(self.scale_value, Window(last=0) if self.mask_type == "mask_type_triu" else EVERYTHING)

    def keys_and_values(self) -> Iterator[tuple[Tensor, Tensor]]:
        for columns, (key, value) in zip(self.columns, super().keys_and_values(), strict=True):
            yield torch.cat([key, self.k_rope[columns].transpose(0, 1)[None]], 3), value

    def fill(self, out: Tensor, lse: Tensor) -> None:
        for rows, part, logs in self.attended(torch.cat([self.queries, self.by_head(self.q_rope)], 3)):
            if self.calc_type == "calc_type_default" and self.pre_out is not None and self.prev_lse is not None:
                earlier, earlier_logs = self.by_head(self.pre_out)[:, :, rows], self.prev_lse[None, :, rows]
                part, logs = merged([logs, earlier_logs], [part, earlier])
            self.by_head(out)[:, :, rows], lse[:, rows] = part, logs[0]

    def compute(self) -> Any:
        self.fill(self.output, self.softmax_lse)


@fused(
    "npu_ring_mla(Tensor q_nope, Tensor q_rope, Tensor k_nope, Tensor k_rope, Tensor value, Tensor mask, "
    "Tensor seqlen, int head_num, int kv_head_num, *, Tensor? pre_out=None, Tensor? prev_lse=None, float qk_scale=1, "
    "str? kernel_type=None, str? mask_type=None, str? input_layout=None, str? calc_type=None) -> (Tensor, Tensor)",
    namespace="atb",
    any_device=("seqlen",),
    chips=A2_A3,
    needs_values=_NEEDS_VALUES,
)
class Ring(RingInto):
    def shapes(self) -> tuple[Tensor, Tensor]:
        out, lse = self.result_shapes()
        return self.q_nope.new_empty(out), self.q_nope.new_empty(lse, dtype=torch.float32)

    def compute(self) -> tuple[Tensor, Tensor]:
        out, lse = self.shapes()
        self.fill(out, lse)
        leave_unwritten(self.unused_rows(out))
        leave_unwritten(self.unused_rows(lse.T), -math.inf)
        return out, lse
