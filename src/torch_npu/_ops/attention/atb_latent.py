"""ATB's multi-head latent attention over a paged cache, for one token of each sequence."""

from functools import cached_property, partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from torch_npu._card.chips import A2_A3
from torch_npu._card.dtypes import HALF
from torch_npu._ops.attention.atb_call import CACHE_MODES, PagedAttention, Span, named_mode
from torch_npu._ops.attention.paging import Pages
from torch_npu._ops.attention.scoring import Scoring
from torch_npu._ops.call import leave_unwritten
from torch_npu._ops.checks import is_tracing, limit_dtype, not_emulated, require, require_rank, require_shape, required
from torch_npu._ops.registry import fused

_SPECULATIVE = "the masks and calc_type_spec of speculative decoding"
_BLOCKS = "block ids in range"
_CALC_TYPES = ("calc_type_undefined", "calc_type_spec", "calc_type_ring")

_latent_op = partial(fused, namespace="atb", chips=A2_A3, missing=(_SPECULATIVE,))


@_latent_op(
    "npu_multi_head_latent_attention(Tensor q_nope, Tensor q_rope, Tensor ctkv, Tensor k_rope, Tensor block_tables, "
    "SymInt[] context_lens, int q_headnum, float qk_scale, int kv_headnum, *, Tensor? mask=None, "
    "SymInt[]? qseqlen=None, Tensor? qk_descale=None, Tensor? pv_descale=None, str? mask_type=None, "
    "str? calc_type=None, str? cache_mode=None) -> Tensor",
    needs_values=_BLOCKS,
)
class Latent(PagedAttention):
    """The latent is both key and value. In int8, weights are rounded to 127ths of the largest."""

    q_nope: Tensor
    q_rope: Tensor
    ctkv: Tensor
    k_rope: Tensor
    block_tables: Tensor
    q_headnum: int
    qk_scale: float
    kv_headnum: int
    mask: Tensor | None
    qseqlen: list[int] | None
    qk_descale: Tensor | None
    pv_descale: Tensor | None
    mask_type: str | None
    calc_type: str | None
    cache_mode: str | None

    names: ClassVar = {
        "query": "q_nope",
        "key_cache": "ctkv",
        "block_table": "block_tables",
        "num_heads": "q_headnum",
        "scale_value": "qk_scale",
        "num_kv_heads": "kv_headnum",
        "out": "output",
    }

    @property
    def out_dtype(self) -> torch.dtype:
        return self.q_rope.dtype

    @property
    def is_int8(self) -> bool:
        return self.cache_mode == "int8_nzcache"

    def check_query(self) -> None:
        mask_type = named_mode("mask_type", self.mask_type, ("undefined", "mask_type_spec", "mask_type_free"))
        calc_type = named_mode("calc_type", self.calc_type, _CALC_TYPES)
        named_mode("cache_mode", self.cache_mode, CACHE_MODES)
        has_drafts = calc_type == "calc_type_spec" or any(length != 1 for length in self.qseqlen or ())
        if has_drafts or mask_type != "undefined" or self.mask is not None:  # upstream has no page or test for them
            not_emulated(_SPECULATIVE)
        require_rank("q_nope", self.q_nope, 3)
        limit_dtype("q_rope", self.q_rope, HALF)
        limit_dtype("q_nope", self.q_nope, [torch.int8 if self.is_int8 else self.q_rope.dtype])
        require_shape("q_rope", self.q_rope, (*self.q_nope.shape[:2], *self.q_rope.shape[-1:]))
        for name in ("qk_descale", "pv_descale") if self.is_int8 else ():
            scale = required(name, getattr(self, name), "with cache_mode int8_nzcache")
            require_shape(name, scale, (self.queries.shape[1],))
            limit_dtype(name, scale, [torch.float32])

    def _pages(self, name: str, like: Tensor) -> Pages:
        cache, heads, width, run = getattr(self, name), self.kv_heads, like.shape[2], 32 // like.itemsize
        require_rank(name, cache, 4)
        limit_dtype(name, cache, [like.dtype])
        if self.cache_mode in (None, "krope_ctkv"):
            require_shape(name, cache, (*self.ctkv.shape[:2], heads, width))
            return Pages(cache, 1, heads)
        require(heads * width % run == 0, name, "have tokens of whole 32-byte runs", like.shape)
        require_shape(name, cache, (len(self.ctkv), heads * width // run, self.ctkv.shape[2], run))
        return Pages(cache, 2, heads)

    @cached_property
    def keys(self) -> Pages:
        return self._pages("ctkv", self.q_nope)

    @cached_property
    def values(self) -> Pages:
        """The rotary parts, which join the keys."""
        return self._pages("k_rope", self.q_rope)

    def check_keys(self) -> int:
        self.check_key_cache()
        _ = self.values
        return self.keys.width

    def read(self, blocks: Tensor, length: int) -> tuple[Tensor, Tensor]:
        latent, rope = super().read(blocks, length)
        return torch.cat([latent, rope], 3), latent

    def scoring(self, span: Span) -> Scoring:
        return Scoring(self.scale_value, weight_scale=127 if self.is_int8 else None)

    def fill(self, out: Tensor, lse: Tensor | None = None) -> None:
        latent, factor = self.queries, None
        if self.is_int8 and self.qk_descale is not None and self.pv_descale is not None:
            latent, factor = latent * self.qk_descale[:, None, None], self.pv_descale[:, None, None] / 127
        for rows, part, logs in self.attended(torch.cat([latent, self.by_head(self.q_rope)], 3)):
            self.by_head(out)[:, :, rows] = part if factor is None else part * factor
            if lse is not None:
                self.by_head(lse)[:, :, rows] = logs[..., None]

    def shapes(self) -> Any:
        return self.q_rope.new_empty(self.q_nope.shape)

    def compute(self) -> Any:
        self.fill(out := self.shapes())
        leave_unwritten(self.unused_rows(out))
        return out


@_latent_op(
    "npu_multi_head_latent_attention.out(Tensor q_nope, Tensor q_rope, Tensor ctkv, Tensor k_rope, "
    "Tensor block_tables, SymInt[] context_lens, int q_headnum, float qk_scale, int kv_headnum, *, Tensor? mask=None, "
    "SymInt[]? qseqlen=None, Tensor? qk_descale=None, Tensor? pv_descale=None, str? mask_type=None, "
    "str? calc_type=None, str? cache_mode=None, Tensor(a!) output) -> Tensor(a!)",
    writes=("output",),
    needs_values=_BLOCKS,
)
class LatentInto(Latent):
    output: Tensor

    def shapes(self) -> None:
        return None

    def compute(self) -> None:
        self.fill(self.output)


@_latent_op(
    "npu_multi_head_latent_attention.lse(Tensor q_nope, Tensor q_rope, Tensor ctkv, Tensor k_rope, "
    "Tensor block_tables, SymInt[] context_lens, int q_headnum, float qk_scale, int kv_headnum, bool return_lse, *, "
    "Tensor? mask=None, SymInt[]? qseqlen=None, Tensor? qk_descale=None, Tensor? pv_descale=None, "
    "str? mask_type=None, str? calc_type=None, str? cache_mode=None, Tensor? workspace=None) -> (Tensor, Tensor)",
    needs_values=_BLOCKS,
)
class LatentWithLse(Latent):
    return_lse: bool

    def shapes(self) -> Any:
        # Upstream's meta function gives an lse whatever the calc_type.
        has_lse = self.return_lse and (self.calc_type == "calc_type_ring" or is_tracing.get())
        return super().shapes(), self.q_rope.new_empty(*self.q_nope.shape[:2], 1) if has_lse else None

    def compute(self) -> Any:
        self.fill(*(results := self.shapes()))
        for result in results:
            if result is not None:
                leave_unwritten(self.unused_rows(result))
        return results


@_latent_op(
    "npu_multi_head_latent_attention.lse_out(Tensor q_nope, Tensor q_rope, Tensor ctkv, Tensor k_rope, "
    "Tensor block_tables, SymInt[] context_lens, int q_headnum, float qk_scale, int kv_headnum, bool return_lse, *, "
    "Tensor? mask=None, SymInt[]? qseqlen=None, Tensor? qk_descale=None, Tensor? pv_descale=None, "
    "str? mask_type=None, str? calc_type=None, str? cache_mode=None, Tensor? workspace=None, Tensor(a!) output, "
    "Tensor(b!) lse) -> (Tensor(a!), Tensor(b!))",
    writes=("output", "lse"),
    needs_values=_BLOCKS,
)
class LatentWithLseInto(LatentInto):
    return_lse: bool
    lse: Tensor

    def check(self) -> None:
        super().check()
        if self.calc_type == "calc_type_ring":
            require_shape("lse", self.lse, (*self.q_nope.shape[:2], 1))
            limit_dtype("lse", self.lse, [self.out_dtype])

    def compute(self) -> None:
        self.fill(self.output, self.lse if self.calc_type == "calc_type_ring" else None)


@_latent_op(
    "_npu_multi_head_latent_attention_get_workspace.lse(Tensor q_nope, Tensor q_rope, Tensor ctkv, Tensor k_rope, "
    "Tensor block_tables, SymInt[] context_lens, int q_headnum, float qk_scale, int kv_headnum, bool return_lse, *, "
    "Tensor? mask=None, SymInt[]? qseqlen=None, Tensor? qk_descale=None, Tensor? pv_descale=None, "
    "str? mask_type=None, str? calc_type=None, str? cache_mode=None) -> Tensor",
)
class LatentWorkspace(LatentWithLse):
    def shapes(self) -> Tensor:
        return self.q_nope.new_empty(0, dtype=torch.uint8)

    compute = shapes  # the emulator needs none
