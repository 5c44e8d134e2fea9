"""ATB's attention over prompts, whose keys are dense or, with a prefix, paged."""

from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from torch_npu._card.chips import A2_A3
from torch_npu._ops.attention import atb_masks as masks
from torch_npu._ops.attention.atb_call import (
    NEEDS_BLOCKS,
    NEEDS_BOTH,
    NEEDS_LENGTHS,
    AtbAttention,
    DenseAttention,
    PagedAttention,
    Span,
    named_mode,
)
from torch_npu._ops.attention.atb_masks import (
    ALIBI,
    ALIBI_COMPRESS,
    ALIBI_COMPRESS_SQRT,
    DISTANCES,
    NORM,
    NORM_COMPRESS,
)
from torch_npu._ops.attention.biases import DenseBias
from torch_npu._ops.attention.layouts import length_of
from torch_npu._ops.attention.scoring import Scoring
from torch_npu._ops.call import leave_unwritten
from torch_npu._ops.checks import limit, limit_dtype, not_emulated, note, require, require_choice, required
from torch_npu._ops.registry import fused

_MASKS_VALUES = "the mask's values"
_CAUSAL_WITHOUT_MASK = 9
_NAMED_MASKS = {
    "mask_type_norm_compress": NORM_COMPRESS,
    "mask_type_alibi_compress": ALIBI_COMPRESS,
    "mask_type_alibi_compress_sort": ALIBI_COMPRESS_SQRT,  # so spelt upstream
    "mask_type_causal_mask": _CAUSAL_WITHOUT_MASK,
}

_with_lengths_in_a_tensor = partial(fused, namespace="atb", any_device=("seq_len",))
_with_alibi = partial(fused, namespace="atb", chips=A2_A3, missing=(masks.OTHER_ALIBI,))


class Masked(AtbAttention):
    """A float16 NORM mask is added to the scores. A bfloat16 one is 1 where it hides, as vllm-ascend builds it."""

    mask: Tensor
    slopes: Tensor | None = None

    @property
    def kind(self) -> int:
        return NORM_COMPRESS

    def check_mask(self) -> None:
        if self.slopes is not None and self.kind not in DISTANCES:
            note("Only a compressed ALiBi mask_type reads slopes.", "Pass that mask_type, or no slopes.")
        if self.kind == _CAUSAL_WITHOUT_MASK:
            if self.mask is not None:
                note("This mask_type is causal, and does not read the mask.", "Pass the mask's own mask_type.")
            return
        required("mask", self.mask)
        if self.kind == NORM_COMPRESS:
            masks.check_triangle(self.mask)
            return
        limit_dtype("mask", self.mask, [self.query.dtype])
        if self.kind in DISTANCES:
            masks.check_distances(self.mask, self.slopes, self.num_heads)
        elif self.mask.dim() == 4 and not masks.is_fractal(self.mask):
            require(
                self.mask.shape[1] in (1, self.num_heads), "mask", f"have 1 or {self.num_heads} heads", self.mask.shape
            )

    @property
    def matrices(self) -> Tensor:
        """An ALiBi mask of three dimensions has a matrix for each head, and a NORM mask one for each sequence."""
        return self.mask[None] if self.kind == ALIBI and self.mask.dim() == 3 else self.mask

    @property
    def hides_with_ones(self) -> bool:
        return self.kind == NORM and self.mask.dtype == torch.bfloat16

    def check_spans(self, spans: list[Span]) -> None:
        super().check_spans(spans)
        if self.kind == ALIBI and self.mask.dim() == 3:
            require(len(self.mask) == self.num_heads, "mask", f"have {self.num_heads} heads", self.mask.shape)
        for span in spans if self.kind in (NORM, ALIBI) else ():
            masks.require_cover(self.matrices, span.number, slice(0, span.keys), span.keys)

    def check_values(self) -> None:
        if self.kind == NORM_COMPRESS:
            masks.limit_triangle_values(self.mask)
        elif self.kind in DISTANCES:
            masks.require_distance_values(self.mask, self.kind)
        elif self.hides_with_ones:
            holds = all(not span.keys or self._part(span).min() >= 0 for span in self.spans)
            limit(holds, "a bfloat16 mask", "be 1 where it hides and 0 elsewhere", "negative values")

    def _part(self, span: Span) -> Tensor:
        return masks.cut(self.matrices, span.number, slice(0, span.keys), span.keys)

    def scoring(self, span: Span) -> Scoring:
        if self.kind not in (NORM, ALIBI):
            return masks.causal(self.scale_value, span.rows, span.keys, self.kind, self.slopes)
        if self.hides_with_ones:
            return Scoring(self.scale_value, hidden=self._part(span).bool())
        return Scoring(self.scale_value, bias=DenseBias(self._part(span)))


class _Version2(Masked):
    kernel_type: int
    mask_type: int

    mask_types: ClassVar[tuple[int, ...]]

    @property
    def kind(self) -> int:
        return self.mask_type

    def check(self) -> None:
        require_choice("kernel_type", self.kernel_type, (0, 1))
        require_choice("mask_type", self.mask_type, self.mask_types)
        if self.mask_type == masks.ALIBI_LEFT_ALIGN:
            not_emulated(masks.OTHER_ALIBI)
        super().check()


@_with_lengths_in_a_tensor(
    "_npu_flash_attention(Tensor query, Tensor key, Tensor value, Tensor mask, Tensor seq_len, float scale_value, "
    "int num_heads, int num_kv_heads, Tensor(a!) out) -> ()",
    needs_values=f"{NEEDS_LENGTHS}; {_MASKS_VALUES}",
)
class Flash(Masked, DenseAttention):
    kind = NORM


@_with_alibi(
    "_npu_flash_attention_v2.out(Tensor query, Tensor key, Tensor value, SymInt[] seq_len, *, Tensor? mask=None, "
    "Tensor? slopes=None, int kernel_type=0, int mask_type=2, float scale_value=1, int num_heads=0, "
    "int num_kv_heads=0, Tensor(a!) out) -> Tensor(a!)",
    writes=("out",),
    needs_values=_MASKS_VALUES,
)
class FlashV2(_Version2, DenseAttention):
    # Upstream gives the card no tensors for the other types.
    mask_types = (NORM, ALIBI, *DISTANCES, masks.ALIBI_LEFT_ALIGN)


@_with_lengths_in_a_tensor(
    "_npu_flash_attention_v3(Tensor query, Tensor key, Tensor value, Tensor mask, Tensor seq_len, float scale_value, "
    "int num_heads, int num_kv_heads, *, int ? mask_type = 3, Tensor(a!) out) -> ()",
    needs_values=f"{NEEDS_LENGTHS}; {_MASKS_VALUES}",
)
class FlashV3(Masked, DenseAttention):
    mask_type: int | None

    def check(self) -> None:
        require(self.mask_type in (3, None), "mask_type", "be 3, MASK_TYPE_NORM_COMPRESS", self.mask_type)
        super().check()


@_with_lengths_in_a_tensor(
    "_npu_flash_attention_unpad(Tensor query, Tensor key, Tensor value, Tensor seq_len, float scale_value, "
    "int num_heads, int num_kv_heads, Tensor(a!) out) -> ()",
    needs_values=NEEDS_LENGTHS,
)
@_with_lengths_in_a_tensor(
    "_npu_flash_attention_unpad_v2(Tensor query, Tensor key, Tensor value, Tensor seq_len, float scale_value, "
    "int num_heads, int num_kv_heads, *, int ? kernel_type = 0, Tensor(a!) out) -> ()",
    needs_values=NEEDS_LENGTHS,
)
class FlashUnpad(DenseAttention):
    kernel_type: int | None = 0  # 2 is the card's faster approximation of the same exponential

    def check(self) -> None:
        require_choice("kernel_type", self.kernel_type or 0, (0, 2))
        super().check()


@fused(
    "_npu_flash_attention_qlens(Tensor query, Tensor key_cache, Tensor value_cache, Tensor block_table, Tensor mask, "
    "Tensor seq_len, Tensor context_lens, int num_kv_heads, int num_heads, float scale_value, Tensor(a!) out) -> ()",
    namespace="atb",
    any_device=("seq_len", "context_lens"),
    chips=A2_A3,
    needs_values=NEEDS_BOTH,
)
class Prefixed(Masked, PagedAttention):
    """The cache holds each sequence's earlier tokens and, after them, those of its queries."""

    takes_flat_tokens = True

    def check_spans(self, spans: list[Span]) -> None:
        super().check_spans(spans)
        for _, rows, keys in spans:
            needed = f"be at least {self.name('seq_len')}, {length_of(rows)}"
            limit(keys >= length_of(rows), self.name("context_lens"), needed, keys)


@_with_alibi(
    "_npu_flash_attention_prefix_v2.out(Tensor query, Tensor key_cache, Tensor value_cache, Tensor block_table, "
    "Tensor mask, SymInt[] seq_len, SymInt[] context_lens, *, Tensor? slopes=None, int kernel_type=1, "
    "int mask_type=3, int num_kv_heads=0, int num_heads=0, float scale_value=1, Tensor(a!) out) -> Tensor(a!)",
    writes=("out",),
    needs_values=NEEDS_BLOCKS,
)
class PrefixedV2(_Version2, Prefixed):
    mask_types = (NORM_COMPRESS, *DISTANCES)


@_with_alibi(
    "npu_self_attention_prefix_encoder.out(Tensor query, Tensor key, Tensor value, Tensor block_tables, "
    "SymInt[] seqlen, SymInt[] kv_seqlen, int q_headnum, float qk_scale, int kv_headnum, *, Tensor? mask=None, "
    "Tensor? slopes=None, str? mask_type=None, Tensor(a!) output) -> Tensor(a!)",
    writes=("output",),
    needs_values=NEEDS_BLOCKS,
)
class PrefixEncoderInto(Prefixed):
    key: Tensor
    value: Tensor
    block_tables: Tensor
    seqlen: list[int]
    kv_seqlen: list[int]
    q_headnum: int
    qk_scale: float
    kv_headnum: int
    mask_type: str | None
    output: Tensor

    names: ClassVar = {
        "key_cache": "key",
        "value_cache": "value",
        "block_table": "block_tables",
        "seq_len": "seqlen",
        "context_lens": "kv_seqlen",
        "num_heads": "q_headnum",
        "scale_value": "qk_scale",
        "num_kv_heads": "kv_headnum",
        "out": "output",
    }

    @property
    def kind(self) -> int:
        return _NAMED_MASKS[named_mode("mask_type", self.mask_type, _NAMED_MASKS, default="mask_type_causal_mask")]


@_with_alibi(
    "npu_self_attention_prefix_encoder(Tensor query, Tensor key, Tensor value, Tensor block_tables, SymInt[] seqlen, "
    "SymInt[] kv_seqlen, int q_headnum, float qk_scale, int kv_headnum, *, Tensor? mask=None, Tensor? slopes=None, "
    "str? mask_type=None) -> Tensor",
    needs_values=NEEDS_BLOCKS,
)
class PrefixEncoder(PrefixEncoderInto):
    def check_keys(self) -> int:
        width = super().check_keys()
        require(width == self.keys.width, "value", f"have the query's head size, {self.keys.width}", width)
        return width

    def shapes(self) -> Any:
        return self.query.new_empty(self.query.shape)

    def compute(self) -> Any:
        self.attend_into(out := self.shapes())
        leave_unwritten(self.unused_rows(out))
        return out
