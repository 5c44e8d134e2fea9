"""What inference attention refuses though it has a meaning. docs/attention.md lists the limits that are left out."""

import torch

from torch_npu._card.errors import aclnn_failure
from torch_npu._card.per_chip import PerChip
from torch_npu._card.units import ceil_div
from torch_npu._ops.attention.inference_call import InferenceCall
from torch_npu._ops.attention.inference_operands import Stored
from torch_npu._ops.attention.inference_parts import TREE_MASK, Masking, Part
from torch_npu._ops.attention.layouts import length_of
from torch_npu._ops.attention.paging import Pages, limit_contiguous
from torch_npu._ops.attention.sparse_modes import INT_MAX, SparseMode, window_of
from torch_npu._ops.checks import HAS_PAGE_LIMITS, limit, limit_choice, limit_dtype, on_this_chip, refuse
from torch_npu._ops.quant.dtypes import DType

_NEEDS_CONTIGUOUS_KEYS = PerChip(False, A5=True)  # https://github.com/vllm-project/vllm-ascend/pull/11834
_TAKES_BIAS_AND_INT8 = PerChip(True, INFERENCE_310P=False)
# The most sequences, and the most tokens in each.
_LARGEST_PROMPTS = PerChip((65536, 20971520), INFERENCE_310P=(128, 65535))
_LARGEST_DECODING = PerChip((65536, 262144), INFERENCE_310P=(256, 65536))

# 256 is not on upstream's page, but vllm-ascend runs Qwen3-Next with it.
_PACKED_WIDTHS = ((64, 64), (128, 128), (192, 128), (192, 192), (256, 256))
_LATENT_WIDTH = 512
_PLAIN_LAYOUTS = ("BSH", "BSND", "BNSD")
_ROPE_LAYOUTS = {
    128: (*_PLAIN_LAYOUTS, "TND", "NTD", "BSH_BNSD", "BSND_BNSD", "BNSD_BSND", "NTD_TND"),
    _LATENT_WIDTH: (*_PLAIN_LAYOUTS, "TND", "BSH_NBSD", "BSND_NBSD", "BNSD_NBSD", "TND_NTD"),
}
_PADDING = ("query_padding_size", "kv_padding_size")
_PER_TOKEN_MODES = (1, 3, 4, 5)


def limit_operands(call: InferenceCall, key: Stored, value: Stored, decoding: bool) -> None:
    if _NEEDS_CONTIGUOUS_KEYS.here:
        limit_contiguous("key", call.key, call.block_table is not None)
        limit_contiguous("value", call.value, call.block_table is not None)
    if not HAS_PAGE_LIMITS.here:
        return
    limit(call.num_heads <= 256, call.name("num_heads"), "be at most 256", call.num_heads)
    limit(key.width <= 512, "query", "have a head size of at most 512", key.width)
    precision = call.inner_precise
    limit(precision in range(2 if decoding else 4), "inner_precise", "be 0 to 3, or 0 or 1 for one query", precision)
    if call.query_rope is not None:
        _limit_latent(call, key)
    else:
        group = call.num_heads // call.kv_heads
        limit(group <= 64, "each key head", "serve at most 64 query heads", group)
        limit(decoding or call.sparse_mode != TREE_MASK, "query_rope", "be given when sparse_mode is 9", None)
    if call.out_layout == "NBSD":
        queries = call.query_sizes[1]
        limit(queries <= 16, "query", "have at most 16 tokens in each sequence for an NBSD output", queries)
    if call.packed:
        _limit_packed(call, key.width, value.width)
    if call.block_table is not None:
        _limit_paging(call, decoding)
    if key.scale is not None and call.dequant_scale_query is None:
        _limit_scaled_keys(call, key, decoding)
    if call.quant_scale2 is not None and call.quant_scale2.numel() > 1:
        when = f"with a {call.name('quant_scale2')} for each channel"
        call.limit_absent(when, *_PADDING)
        limit(not call.softmax_lse_flag, call.name("softmax_lse_flag"), f"be False {when}", True)
        limit(value.width % 32 == 0, "value", f"have a head size that is a multiple of 32 {when}", value.width)
    if call.dequant_scale1 is not None:
        limit_choice("input_layout", call.input_layout, (*_PLAIN_LAYOUTS, "BNSD_BSND"), "with an int8 query")
        call.limit_absent("with an int8 query", "block_table", "key_shared_prefix")
    if call.learnable_sink is not None:
        limit(call.packed, "input_layout", "be TND or NTD_TND with learnable_sink", call.input_layout)
        limit(value.width <= 128, "value", "have a head size of at most 128 with learnable_sink", value.width)
        limit_dtype("learnable_sink", call.learnable_sink, dict.fromkeys((torch.bfloat16, call.query.dtype)))
        call.limit_absent("with learnable_sink", "quant_scale2", "dequant_scale_query")
    if decoding:
        limit(call.query.dtype != torch.int8, "query", "not be int8 when it has one token", call.query.dtype)
        if call.pse_shift is not None:
            needed = "have a head size that is a multiple of 16 when it has one token and a pse_shift"
            limit(key.width % 16 == 0, "query", needed, key.width)
    if not _TAKES_BIAS_AND_INT8.here:
        call.limit_absent(on_this_chip(), "pse_shift", "quant_scale2", "dequant_scale1")
        limit_dtype("query", call.query, [torch.float16])


def _limit_latent(call: InferenceCall, key: Stored) -> None:
    assert call.query_rope is not None
    rope_width = call.query_rope.shape[-1] // (call.num_heads if "H" in call.layout else 1)
    limit(key.width in _ROPE_LAYOUTS, "query", "have a head size of 128 or 512 with query_rope", key.width)
    # Upstream's page has only 64, and its test 16.
    limit(rope_width in (16, 64), "query_rope", "have a head size of 64 or 16", rope_width)
    call.limit_absent("with query_rope", "pse_shift", "key_shared_prefix", "quant_scale2", *_PADDING)
    if key.width in _ROPE_LAYOUTS:
        when = f"with query_rope and a head size of {key.width}"
        limit_choice("input_layout", call.input_layout, _ROPE_LAYOUTS[key.width], when)
    if call.dequant_scale_query is None:
        limit_dtype("query_rope", call.query_rope, [call.query.dtype])
        limit(key.scale is None, "key", "not be quantised with query_rope, unless the query is", call.key.dtype)
    else:
        limit(key.width == _LATENT_WIDTH, "a quantised query", "have a head size of 512", key.width)
        limit_dtype("query_rope", call.query_rope, [torch.bfloat16])
        call.limit_absent("with a quantised query", "value_antiquant_offset")
        for field in ("dequant_scale_query", "key_antiquant_scale", "value_antiquant_scale"):
            limit_dtype(call.name(field), getattr(call, field), [torch.float32])
    if key.width == _LATENT_WIDTH:
        when = "when the head size is 512"
        heads = call.num_heads
        limit(heads <= 128 and heads.bit_count() == 1, call.name("num_heads"), f"be 1, 2, 4 ... or 128 {when}", heads)
        limit(call.kv_heads == 1, "num_key_value_heads", f"be 1 {when}", call.kv_heads)
        limit_choice("sparse_mode", call.sparse_mode, (0, 3, 4, TREE_MASK), when)


def _limit_packed(call: InferenceCall, width: int, value_width: int) -> None:
    ends, tokens = call.actual_seq_lengths or (), call.query_sizes[1]
    if call.query_rope is None:
        needed = "be 64, 128, 192 or 256 each, or 192 and 128, in a T layout"
        limit((width, value_width) in _PACKED_WIDTHS, "the head sizes", needed, (width, value_width))
        limit(value_width != 192 or call.layout == "TND", "value", "not have a head size of 192 in NTD", value_width)
    call.limit_absent("in a T layout", "pse_shift")
    limit(len(ends) <= 4096, call.name("actual_seq_lengths"), "have at most 4096 entries in a T layout", len(ends))
    if ends and (last := ends[-1]) < tokens:
        text = (
            f"When layout is TND, queryT({tokens}) must be equal to the last element of actualSequenceLengthQ({last})"
        )
        error = aclnn_failure("aclnnFusedInferAttentionScoreV3", text, 561002)
        refuse(error, "https://github.com/vllm-project/vllm-ascend/issues/6524")


def _limit_paging(call: InferenceCall, decoding: bool) -> None:
    key = call.key
    step, most = (32 if key.dtype == torch.int8 else 16), 512
    if call.packed or call.query_rope is not None:
        step, most = 16, 1024
    elif not decoding:
        step = 128
    if not decoding:
        call.limit_absent("with a paged cache", "query_padding_size")
    fits = call.block_size % step == 0 and call.block_size <= most
    limit(fits, "block_size", f"be a multiple of {step} and at most {most} for this call", call.block_size)
    if call.layout in ("BSH", "BSND") and call.query_rope is None:
        limit(key.dim() != 4, "key", f"be [blocks, block_size, H] in layout {call.layout}", key.shape)
    limit(key.dim() != 3 or key.shape[2] <= 65535, "a paged key", "have an H of at most 65535", key.shape)
    limit(not decoding or key.numel() <= INT_MAX, "a paged key", f"have at most {INT_MAX} elements", key.shape)


def _limit_scaled_keys(call: InferenceCall, key: Stored, decoding: bool) -> None:
    limit(not call.packed, "key", "not be quantised in a T layout", call.key.dtype)
    if not decoding and call.block_table is not None:
        limit(call.key.dim() == 5, "a paged int8 key", "have the 5-D NZ shape for several queries", call.key.shape)
    if key.kind is DType.int4:
        limit(key.width % 64 == 0, "an int4 key", "have a head size that is a multiple of 64", key.width)
        call.limit_absent("with an int4 key", "block_table", "kv_padding_size", "quant_scale2", "antiquant_scale")
    if call.key_antiquant_scale is None:
        per_token = call.antiquant_mode == 1
        if not decoding:
            needed = "be float16, or have one token, with antiquant_scale"
            limit(call.query.dtype == torch.float16, "query", needed, call.query.dtype)
        limit_dtype("antiquant_scale", call.antiquant_scale, [torch.float32 if per_token else call.query.dtype])
        return
    modes = call.key_antiquant_mode, call.value_antiquant_mode
    both = f"{call.name('key_antiquant_mode')} and {call.name('value_antiquant_mode')}"
    limit(modes[0] == modes[1] or (decoding and modes == (0, 1)), both, "be equal, or 0 and 1 for one query", modes)
    limit(decoding or max(modes) <= 1, both, "be 0 or 1 for several queries", modes)
    if key.kind is DType.int4:
        holds = modes[0] != 2 and call.key_antiquant_scale.numel() > 1
        limit(holds, "an int4 key", "have a scale for each channel or token", call.key_antiquant_scale.shape)
    if modes == (0, 1) and key.kind is DType.int8:
        limit(call.query.dtype == torch.float16, "query", f"be float16 when {both} differ", call.query.dtype)
    if not decoding and call.limits_prompts_with_scaled_keys:
        fits = call.query.dtype == torch.bfloat16 and call.query_sizes[1] <= 16
        needed = "be bfloat16, with at most 16 tokens, or have one token with quantised keys"
        limit(fits, "query", needed, call.query.shape)
    offsets = f"{call.name('key_antiquant_offset')} and {call.name('value_antiquant_offset')}"
    together = (call.key_antiquant_offset is None) == (call.value_antiquant_offset is None)
    limit(together, offsets, "come together", "only one")
    for operand, mode in zip(("key", "value"), modes, strict=True):
        for field in (f"{operand}_antiquant_scale", f"{operand}_antiquant_offset"):
            dtype = torch.float32 if mode in _PER_TOKEN_MODES else call.query.dtype
            limit_dtype(call.name(field), getattr(call, field), [dtype])


def limit_parts(call: InferenceCall, key: Stored, parts: list[Part], masking: Masking, decoding: bool) -> None:
    if not HAS_PAGE_LIMITS.here:
        return
    (batch, queries, width), keys = call.query_sizes, max(part.keys for part in parts)
    most, longest = (_LARGEST_DECODING if decoding else _LARGEST_PROMPTS).here
    if not decoding and width * call.query.itemsize % 32:
        most = 128
    limit(batch <= most, "query", f"have at most {most} sequences for this call", batch)
    limit(max(queries, keys) <= longest, "a sequence", f"have at most {longest} tokens", max(queries, keys))
    if call.block_table is not None and isinstance(key.source, Pages) and not call.packed:
        least = call.block_size * (call.block_table.shape[1] if decoding else ceil_div(keys, call.block_size))
        for name, matrices in (("atten_mask", masking.whole), ("pse_shift", call.pse_shift)):
            if matrices is not None:
                limit(matrices.shape[3] >= least, name, f"cover whole blocks, {least} keys", matrices.shape[3])
    if call.quant_scale2 is not None and not decoding:
        _limit_empty_rows(call, parts, masking.mode)


def _limit_empty_rows(call: InferenceCall, parts: list[Part], mode: int) -> None:
    reach = call.pre_tokens, call.next_tokens
    if mode == SparseMode.BAND:
        limit(min(reach) >= 0, "pre_tokens and next_tokens", "not be negative in a band with a quantised output", reach)
    for part in parts if call.quant_offset2 is not None else ():
        queries = length_of(part.rows)
        window = window_of(mode, *reach, queries, part.keys)
        sees = window.last >= 0 and queries + window.first <= part.keys
        limit(sees, "every query", f"see a key with {call.name('quant_offset2')}", "a window that leaves some none")
