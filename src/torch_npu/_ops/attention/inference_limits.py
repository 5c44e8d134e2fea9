"""What inference attention refuses though it has a meaning. Upstream documents no limits for the 950."""

import torch

from torch_npu._card import runtime
from torch_npu._card.chips import Family
from torch_npu._card.errors import aclnn_failure
from torch_npu._ops.attention.inference_call import InferenceCall
from torch_npu._ops.checks import limit, limit_dtype, refuse

# 256 is not on upstream's page, but vllm-ascend runs Qwen3-Next with it.
_PACKED_WIDTHS = ((64, 64), (128, 128), (192, 128), (192, 192), (256, 256))
_LATENT_WIDTH = 512
_PADDING = ("query_padding_size", "kv_padding_size")


def apply_limits(call: InferenceCall, width: int, value_width: int, decoding: bool) -> None:
    family = runtime.chip().family
    if family is Family.A5:
        return
    limit(call.num_heads <= 256, call.name("num_heads"), "be at most 256", call.num_heads)
    limit(width <= 512, "query", "have a head size of at most 512", width)
    limit(
        call.inner_precise in range(2 if decoding else 4),
        "inner_precise",
        "be 0 to 3, or 0 or 1 for one query",
        call.inner_precise,
    )
    if call.query_rope is not None:
        _limit_latent(call, width)
    else:
        group = call.num_heads // call.kv_heads
        limit(group <= 64, "each key head", "serve at most 64 query heads", group)
        if call.packed:
            needed = "be 64, 128, 192 or 256 each, or 192 and 128, in a T layout"
            limit((width, value_width) in _PACKED_WIDTHS, "the head sizes", needed, (width, value_width))
    if call.packed:
        _limit_absent(call, "in a T layout", "pse_shift")
        _limit_token_count(call)
    if call.block_table is not None:
        _limit_paging(call, decoding)
    if call.learnable_sink is not None:
        limit(call.packed, "input_layout", "be TND or NTD_TND with learnable_sink", call.input_layout)
        limit(value_width <= 128, "value", "have a head size of at most 128 with learnable_sink", value_width)
        limit_dtype("learnable_sink", call.learnable_sink, {torch.bfloat16, call.query.dtype})
    if decoding:
        limit(call.query.dtype != torch.int8, "query", "not be int8 when it has one token", call.query.dtype)
    if family is Family.INFERENCE_310P:
        _limit_absent(call, "on this chip", "pse_shift", "quant_scale2", "dequant_scale1")


def _limit_latent(call: InferenceCall, width: int) -> None:
    assert call.query_rope is not None
    rope_width = call.query_rope.shape[-1] // (call.num_heads if "H" in call.layout else 1)
    limit(width in (128, _LATENT_WIDTH), "query", "have a head size of 128 or 512 with query_rope", width)
    # Upstream's page has only 64, and its test 16.
    limit(rope_width in (16, 64), "query_rope", "have a head size of 64 or 16", rope_width)
    _limit_absent(call, "with query_rope", "pse_shift", "key_shared_prefix", "quant_scale2", *_PADDING)
    if width == _LATENT_WIDTH:
        when = "when the head size is 512"
        heads = call.num_heads
        limit(heads <= 128 and heads.bit_count() == 1, call.name("num_heads"), f"be 1, 2, 4 ... or 128 {when}", heads)
        limit(call.kv_heads == 1, "num_key_value_heads", f"be 1 {when}", call.kv_heads)
        limit(call.sparse_mode in (0, 3, 4, 9), "sparse_mode", f"be 0, 3, 4 or 9 {when}", call.sparse_mode)


def _limit_paging(call: InferenceCall, decoding: bool) -> None:
    step, most = (32 if call.key.dtype == torch.int8 else 16), 512
    if call.packed or call.query_rope is not None:
        step, most = 16, 1024
    elif not decoding:
        step = 128
    fits = call.block_size % step == 0 and call.block_size <= most
    limit(fits, "block_size", f"be a multiple of {step} and at most {most} for this call", call.block_size)
    if call.layout in ("BSH", "BSND") and call.query_rope is None:
        limit(call.key.dim() != 4, "key", f"be [blocks, block_size, H] in layout {call.layout}", call.key.shape)


def _limit_token_count(call: InferenceCall) -> None:
    tokens = call.query.shape[call.layout.index("T")]
    if call.actual_seq_lengths and (last := call.actual_seq_lengths[-1]) < tokens:
        text = (
            f"When layout is TND, queryT({tokens}) must be equal to the last element of actualSequenceLengthQ({last})"
        )
        error = aclnn_failure("aclnnFusedInferAttentionScoreV3", text, 561002)
        refuse(error, "https://github.com/vllm-project/vllm-ascend/issues/6524")


def _limit_absent(call: InferenceCall, when: str, *fields: str) -> None:
    for field in fields:
        if (tensor := getattr(call, field)) is not None:
            limit(False, call.name(field), f"be None {when}", tensor.shape)
