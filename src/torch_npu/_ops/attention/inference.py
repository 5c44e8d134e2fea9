"""Inference attention: checks a call, then gives each of its parts to the engine."""

from dataclasses import replace

import torch
from torch import Tensor

from torch_npu._card.per_chip import PerChip
from torch_npu._ops.attention import inference_operands as operands
from torch_npu._ops.attention.biases import DenseBias
from torch_npu._ops.attention.engine import attend_once
from torch_npu._ops.attention.inference_call import InferenceCall
from torch_npu._ops.attention.inference_limits import limit_operands, limit_parts
from torch_npu._ops.attention.inference_operands import Stored, extent_of
from torch_npu._ops.attention.inference_parts import Masking, Part, parts_of, require_cover
from torch_npu._ops.attention.layouts import as_bnsd, length_of
from torch_npu._ops.attention.paging import Pages, blocks_of_each
from torch_npu._ops.attention.scoring import Scoring
from torch_npu._ops.checks import limit_dtype, not_emulated, require, require_shape
from torch_npu._ops.quant.dtypes import kind_of

NEEDS_VALUES = "block ids in range, the fixed triangle's values, and padding sizes that fit"
_HAS_HIGH_PERFORMANCE_MODE = PerChip(True, A5=False)
_READS_QUANT_SCALE_P = PerChip(False, A5=True)


class Plan:
    """A call that has queries and keys. Making it checks the call, and reads no values."""

    def __init__(self, call: InferenceCall) -> None:
        _check_optional_tensors(call)
        batch, queries, _ = call.query_sizes
        self.call, self.batch = call, len(call.actual_seq_lengths or ()) if call.packed else batch
        self.key, self.value = operands.stored(call, "key", self.batch), operands.stored(call, "value", self.batch)
        rope_width, self.rope = operands.check_query(call, self.key), _key_rope(call)
        _require_matching(call, rope_width, self.key, self.value, self.rope)
        self.decoding = queries == 1 and call.has_decoding_kernel and not call.packed and self.rope is None
        limit_operands(call, self.key, self.value, self.decoding)
        operands.check_matmul_scales(call)
        operands.check_output_scales(call, self.value.width)
        self.parts = parts_of(call, self.batch, self.key, reads_padding=False)
        _check_position_bias(call, self.batch)
        self.masking = Masking(call, self.batch, self.parts, self.decoding)
        self._require_cover(self.parts)
        limit_parts(call, self.key, self.parts, self.masking, self.decoding)

    def _require_cover(self, parts: list[Part]) -> None:
        require_cover("pse_shift", self.call.pse_shift, parts)
        require_cover("atten_mask", self.masking.whole, parts)
        for stored in (self.key, self.value):
            if stored.scale is not None:
                stored.require_scales_for(max(p.place.columns.stop if stored.prefix is None else p.keys for p in parts))

    def _placed_parts(self) -> list[Part]:
        call, parts = self.call, self.parts
        if call.is_padded:
            parts = parts_of(call, self.batch, self.key, reads_padding=True)
            self._require_cover(parts)
        if call.block_table is None:
            return parts
        assert isinstance(self.key.source, Pages)
        each = blocks_of_each(call.block_table, [part.keys for part in parts], self.key.source)
        return [p._replace(place=p.place._replace(blocks=blocks)) for p, blocks in zip(parts, each, strict=True)]

    def run(self, out: Tensor, lse: Tensor) -> None:
        call, key, rope, parts = self.call, self.key, self.rope, self._placed_parts()
        query, out_view = operands.scaled_query(call, key), as_bnsd(out, call.out_layout, call.num_heads)
        score_factor, weight_scale, out_factor = operands.matmul_scales(call)
        common = Scoring(
            call.scale * score_factor,
            sink=call.learnable_sink,
            rounds_products=not self.decoding and _keeps_products_in_float16(call),
            weight_scale=weight_scale,
        )
        for part, (window, hidden) in zip(parts, self.masking.of_each(parts), strict=True):
            if not length_of(part.rows):
                continue
            rows = (slice(0, 1) if call.packed else part.sequences, slice(None), part.rows)
            keys = key.read(part.place) if rope is None else torch.cat([key.read(part.place), rope.read(part.place)], 3)
            bias = None if call.pse_shift is None else DenseBias(part.cut_from(call.pse_shift))
            scoring = replace(common, window=window, hidden=hidden, bias=bias)
            part_out, part_lse = attend_once(query[rows], keys, self.value.read(part.place), scoring)
            out_view[rows] = operands.narrowed(call, part_out if out_factor == 1 else part_out * out_factor)
            if call.softmax_lse_flag:
                as_bnsd(lse, "TND" if call.packed else "BNSD", call.num_heads)[rows] = part_lse[..., None]


def _keeps_products_in_float16(call: InferenceCall) -> bool:
    """The prompt kernel's high-performance mode. Upstream's test_prompt_flash_attention.py passes only if it does."""
    all_float16 = call.query.dtype == call.key.dtype == torch.float16
    plain = call.pse_shift is None and call.query_rope is None
    return call.inner_precise % 2 == 1 and all_float16 and plain and _HAS_HIGH_PERFORMANCE_MODE.here


def _check_optional_tensors(call: InferenceCall) -> None:
    for pair in (("query_rope", "key_rope"), ("key_shared_prefix", "value_shared_prefix")):
        first, second = (getattr(call, field) is None for field in pair)
        require(first == second, " and ".join(pair), "come together", "only one")
    has_scale = call.antiquant_offset is None or call.antiquant_scale is not None
    require(has_scale, "antiquant_offset", "be None without antiquant_scale", "a tensor")
    if padded := call.is_padded:
        for field in ("query_padding_size", "kv_padding_size"):
            size = getattr(call, field)
            limit_dtype(field, size, [torch.int64])
            require(size is None or size.numel() == 1, field, "be one number", getattr(size, "shape", None))
    if call.key_shared_prefix is not None:
        plain = call.block_table is None and not (padded or call.packed)
        require(plain, "key_shared_prefix", "be None with a paged cache, left padding or a T layout", "a tensor")
    require(not (padded and call.packed), "the padding sizes", "be None in a T layout", "a tensor")
    if call.block_table is not None:
        require(call.kv_padding_size is None, "kv_padding_size", "be None with a paged cache", "a tensor")
    require_shape("learnable_sink", call.learnable_sink, (call.num_heads,))
    if call.quant_scale_p is not None and _READS_QUANT_SCALE_P.here:
        not_emulated("quant_scale_p")


def _key_rope(call: InferenceCall) -> Stored | None:
    if call.key_rope is None or call.query_rope is None:
        return None
    limit_dtype("key_rope", call.key_rope, [call.query_rope.dtype])
    source, width = operands.source_of(call, "key_rope")
    return Stored(source, kind_of("key_rope", call.key_rope), width)


def _require_matching(call: InferenceCall, rope_width: int, key: Stored, value: Stored, rope: Stored | None) -> None:
    extent, (batch, _, width) = extent_of(key.source), call.query_sizes
    for name, other in (("value", value), ("key_rope", rope)):
        if other is not None:
            require(extent_of(other.source) == extent, name, "hold as many tokens as key", getattr(call, name).shape)
    if call.block_table is None:
        require(extent[0] == batch, "key", f"have the query's batch, {batch}", call.key.shape)
    if key.prefix is not None and value.prefix is not None:
        same = key.prefix.shape[2] == value.prefix.shape[2]
        require(same, "value_shared_prefix", "be as long as key_shared_prefix", value.prefix.shape[2])
    require(key.width == width, "key", f"have the query's head size, {width}", key.width)
    require(value.width, "value", "have a head size above 0", call.value.shape)
    if rope is not None:
        require(rope.width == rope_width, "key_rope", f"have the head size of query_rope, {rope_width}", rope.width)


def _check_position_bias(call: InferenceCall, batch: int) -> None:
    if (pse := call.pse_shift) is not None:
        limit_dtype("pse_shift", pse, [torch.float16 if call.query.dtype == torch.int8 else call.query.dtype])
        fits = pse.dim() == 4 and pse.shape[0] in (1, batch) and pse.shape[1] == call.num_heads
        require(fits, "pse_shift", f"have shape [{batch} or 1, {call.num_heads}, queries, keys]", pse.shape)
