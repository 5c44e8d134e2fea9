"""The arguments of inference attention, and the shapes and dtypes of its results."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from torch_npu._card.errors import Code
from torch_npu._ops.attention.layouts import require_heads, shape_in
from torch_npu._ops.attention.sparse_modes import INT_MAX
from torch_npu._ops.checks import one_of, require
from torch_npu._ops.quant.dtypes import BYTE_FLOAT_KINDS, FP4_KINDS, DType, kind_of, resolve, storage_dtype
from torch_npu._ops.versions import VersionedCall

_LAYOUTS = (
    *("BSH", "BSND", "BNSD", "TND", "NTD", "NSD", "BNSD_BSND", "BSH_BNSD", "BSND_BNSD"),
    *("NTD_TND", "TND_NTD", "BSH_NBSD", "BSND_NBSD", "BNSD_NBSD"),
)
_UPSTREAMS_LAYOUTS = (
    "layout only support BSH, BSND, TND, NTD, BNSD_BSND, BSH_BNSD, BSND_BNSD, NTD_TND, BSH_NBSD, BSND_NBSD, "
    "BNSD_NBSD, TND_NTD, but got "
)


class InferenceCall(VersionedCall):
    """Named as in `npu_fused_infer_attention_score`, and then what its version 2 adds."""

    query: Tensor
    key: Tensor
    value: Tensor
    pse_shift: Tensor | None = None
    atten_mask: Tensor | None = None
    actual_seq_lengths: Sequence[int] | None = None
    actual_seq_lengths_kv: Sequence[int] | None = None
    dequant_scale1: Tensor | None = None
    quant_scale1: Tensor | None = None
    dequant_scale2: Tensor | None = None
    quant_scale2: Tensor | None = None
    quant_offset2: Tensor | None = None
    antiquant_scale: Tensor | None = None
    antiquant_offset: Tensor | None = None
    key_antiquant_scale: Tensor | None = None
    key_antiquant_offset: Tensor | None = None
    value_antiquant_scale: Tensor | None = None
    value_antiquant_offset: Tensor | None = None
    block_table: Tensor | None = None
    query_padding_size: Tensor | None = None
    kv_padding_size: Tensor | None = None
    key_shared_prefix: Tensor | None = None
    value_shared_prefix: Tensor | None = None
    actual_shared_prefix_len: Sequence[int] | None = None
    query_rope: Tensor | None = None
    key_rope: Tensor | None = None
    key_rope_antiquant_scale: Tensor | None = None  # reserved: the card does not read it
    num_heads: int = 1
    scale: float = 1.0
    pre_tokens: int = INT_MAX
    next_tokens: int = INT_MAX
    input_layout: str = "BSH"
    num_key_value_heads: int = 0
    sparse_mode: int = 0
    inner_precise: int = 0
    block_size: int = 0
    antiquant_mode: int = 0
    key_antiquant_mode: int = 0
    value_antiquant_mode: int = 0
    softmax_lse_flag: bool = False
    dequant_scale_query: Tensor | None = None
    quant_scale_p: Tensor | None = None
    learnable_sink: Tensor | None = None
    query_quant_mode: int = 0
    query_dtype: int | None = None
    key_dtype: int | None = None
    value_dtype: int | None = None
    out_dtype: int | None = None
    has_decoding_kernel = True  # which takes single queries, and reads fewer arguments
    limits_prompts_with_scaled_keys = False  # only version 2's page does
    is_checked_by_upstream = True  # and not only by CANN

    @cached_property
    def layout(self) -> str:
        return self.input_layout.partition("_")[0]

    @property
    def out_layout(self) -> str:
        return self.input_layout.rpartition("_")[2]

    @cached_property
    def packed(self) -> bool:
        return "T" in self.layout

    @cached_property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_heads

    @cached_property
    def query_sizes(self) -> tuple[int, int, int]:
        """Batch, length and head size. A layout with no B has one batch."""
        sizes = dict(zip(self.layout.replace("T", "S"), self.query.shape, strict=True))
        return sizes.get("B", 1), sizes["S"], sizes["D"] if "D" in sizes else sizes["H"] // self.num_heads

    @property
    def is_padded(self) -> bool:
        return self.query_padding_size is not None or self.kv_padding_size is not None

    def check_ranks(self) -> None:
        """What the results' shapes depend on."""
        layout, rank, heads = self.input_layout, len(self.layout), self.num_heads
        if layout not in _LAYOUTS:
            self._refuse("input_layout", f"be {one_of(_LAYOUTS)}", layout, _UPSTREAMS_LAYOUTS + layout)
        if heads <= 0:
            text = f"num_heads should be greater than 0, but the actual value is{heads}"
            self._refuse(self.name("num_heads"), "be greater than 0", heads, text)
        if self.query.dim() != rank:
            text = "query's dim should be consistent with that of Layout"
            self._refuse("query", f"have {rank} dimensions", self.query.shape, text)
        if self.block_table is None and self.value.dim() != rank:
            text = "when Page Attention not enabled, value'dim should equal to query's dim!"
            self._refuse("value", f"have {rank} dimensions", self.value.shape, text)
        if self.block_table is not None and self.value.dim() not in (3, 4, 5):
            text = f"when Page Attention enabled, value's dim should be 3/4/5, but got {self.value.dim()}"
            self._refuse("value", "have 3, 4 or 5 dimensions", self.value.shape, text)

    def _refuse(self, argument: str, needed: str, got: object, upstream: str) -> None:
        require(False, argument, needed, got, Code.VALUE, upstream=upstream if self.is_checked_by_upstream else "")

    def check(self) -> None:
        self.check_ranks()
        divides = self.kv_heads > 0 and self.num_heads % self.kv_heads == 0
        require(divides, "num_key_value_heads", f"divide the {self.num_heads} query heads", self.kv_heads)
        require_heads("query", self.query, self.layout, self.num_heads)

    def kind(self, operand: str) -> DType:
        kind = kind_of(operand, getattr(self, operand), getattr(self, f"{operand}_dtype"))
        return DType.int4 if kind is DType.int32 else kind

    def numbers_per_element(self, operand: str) -> int:
        return 2 * getattr(self, operand).element_size() if self.kind(operand) in (DType.int4, *FP4_KINDS) else 1

    @property
    def out_kind(self) -> DType:
        if self.quant_scale2 is not None:
            return resolve("out_dtype", self.out_dtype, DType.int8)
        if self.kind("query") in (DType.int8, *BYTE_FLOAT_KINDS):
            wide = DType.float16 if self.query_rope is None else kind_of("query_rope", self.query_rope)
            return resolve("out_dtype", self.out_dtype, wide)
        return self.kind("query")

    @cached_property
    def result_types(self) -> tuple[tuple[list[int], torch.dtype], ...]:
        (batch, queries, width), heads = self.query_sizes, self.num_heads
        value_width = self.value.shape[-1] * self.numbers_per_element("value")
        if self.value.dim() == 5:
            value_width *= self.value.shape[2]
        elif self.value.dim() == 3 and (self.block_table is not None or "H" in self.layout):
            value_width //= self.kv_heads
        shape = shape_in(self.out_layout, batch, heads, queries, value_width or width)
        lse_shape = shape_in("TND" if self.packed else "BNSD", batch, heads, queries, 1)
        return (shape, storage_dtype(self.out_kind)), (lse_shape if self.softmax_lse_flag else [0], torch.float32)

    def empty_results(self) -> tuple[Tensor, Tensor]:
        out, lse = (self.query.new_empty(shape, dtype=dtype) for shape, dtype in self.result_types)
        return out, lse

    def shapes(self) -> Any:
        self.check_ranks()
        return self.empty_results()
