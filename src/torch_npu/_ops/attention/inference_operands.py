"""Inference attention's keys and values, dense or paged, and its quantised inputs and output."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from torch_npu._card.dtypes import SCALE_WORDS
from torch_npu._card.per_chip import PerChip
from torch_npu._ops.attention.inference_call import InferenceCall
from torch_npu._ops.attention.layouts import as_bnsd, checked_bnsd, length_of, shape_in
from torch_npu._ops.attention.paging import Pages
from torch_npu._ops.checks import limit, limit_dtype, not_emulated, require, require_choice, require_rank, require_shape
from torch_npu._ops.quant import codec
from torch_npu._ops.quant.dtypes import BYTE_FLOAT_KINDS, FLOAT_KINDS, FP4_KINDS, HALF_KINDS, DType, limit_kind

FLOAT8_WITHOUT_ROPE = "a float8 query without query_rope"
PAGED_GROUP_SCALES = "scales per group of channels in a paged cache"
_NARROW_FLOATS = PerChip[tuple[DType, ...]]((), A5=(*BYTE_FLOAT_KINDS, *FP4_KINDS))
_SCALE_MODES = PerChip(range(6), A5=range(7))
_MATMUL_SCALES = ("dequant_scale1", "quant_scale1", "dequant_scale2")
_GROUP = 32  # channels that share a scale in mode 6


class Place(NamedTuple):
    """Where the keys of some sequences are."""

    batches: slice
    columns: slice
    blocks: Tensor | None = None


def _read(source: Tensor | Pages, place: Place) -> Tensor:
    if isinstance(source, Pages):
        assert place.blocks is not None
        return source.gather(place.blocks, length_of(place.columns))
    return source[place.batches, :, place.columns]


@dataclass
class Stored:
    """Keys or values. Scale and offset are pages, or [batch, heads, tokens, channels] where any size may be 1."""

    source: Tensor | Pages
    kind: DType
    width: int
    scale: Tensor | Pages | None = None
    offset: Tensor | Pages | None = None
    prefix: Tensor | None = None

    def require_scales_for(self, keys: int) -> None:
        if isinstance(self.scale, Tensor) and self.scale.shape[2] > 1:
            require(self.scale.shape[2] >= keys, "a scale per token", f"cover every key, {keys}", self.scale.shape[2])

    def read(self, place: Place) -> Tensor:
        codes = _read(self.source, place)
        if self.prefix is not None:
            codes = torch.cat([self.prefix.expand(len(codes), -1, -1, -1), codes], 2)
            place = place._replace(columns=slice(0, codes.shape[2]))
        if self.kind in FLOAT_KINDS:
            return codes
        numbers = codec.decode(codes, self.kind, -1).float()
        if self.offset is not None:
            numbers += self._factor(self.offset, place)
        return numbers if self.scale is None else numbers.mul_(self._factor(self.scale, place))

    def _factor(self, factor: Tensor | Pages, place: Place) -> Tensor:
        if isinstance(factor, Pages):
            return _read(factor, place)
        factor = factor[place.batches if len(factor) > 1 else slice(None)]
        if factor.shape[2] > 1:
            factor = factor[:, :, place.columns]
        factor = codec.decode_scale(factor)
        return factor if factor.shape[3] in (1, self.width) else factor.repeat_interleave(_GROUP, 3)


def source_of(call: InferenceCall, argument: str) -> tuple[Tensor | Pages, int]:
    """With the count of stored elements in each head."""
    tensor: Tensor = getattr(call, argument)
    if call.block_table is None:
        dense = checked_bnsd(argument, tensor, call.layout, call.kv_heads)
        return dense, dense.shape[3]
    require_rank(argument, tensor, 3, 4, 5)
    pages = Pages(tensor, tensor.dim() - 2, call.kv_heads)
    has_heads = tensor.shape[2] % call.kv_heads == 0 if tensor.dim() == 3 else tensor.shape[1] == call.kv_heads
    heads, size = call.kv_heads, call.block_size
    forms = f"[blocks, {size}, {heads} * D], [blocks, {heads}, {size}, D] or [blocks, {heads}, D / n, {size}, n]"
    require(has_heads and pages.block_size == size, argument, f"be {forms} when block_size is {size}", tensor.shape)
    return pages, pages.width


def extent_of(source: Tensor | Pages) -> tuple[int, int]:
    """Blocks and their size, or batch and length."""
    return (len(source.cache), source.block_size) if isinstance(source, Pages) else (len(source), source.shape[2])


def stored(call: InferenceCall, argument: str, batch: int) -> Stored:
    source, elements = source_of(call, argument)
    result = Stored(source, call.kind(argument), elements * call.numbers_per_element(argument))
    if (prefix := getattr(call, f"{argument}_shared_prefix")) is not None:
        result.prefix = _shared_prefix(call, argument, prefix, elements)
    name, mode = f"{argument}_antiquant_scale", getattr(call, f"{argument}_antiquant_mode")
    scale, offset = getattr(call, name), getattr(call, f"{argument}_antiquant_offset")
    if scale is None and call.antiquant_scale is not None:
        name, mode = "antiquant_scale", call.antiquant_mode
        require_choice("antiquant_mode", mode, (0, 1))
        scale, offset = (_half_for(argument, both) for both in (call.antiquant_scale, call.antiquant_offset))
    name = call.name(name)
    if result.kind in FLOAT_KINDS or call.dequant_scale1 is not None:
        limit_kind(argument, result.kind, [call.kind("query")], "like the query, unless it is quantised")
        require(scale is offset is None, name, f"be None, with no offset, when {argument} is not to be scaled", "one")
        return result
    limit_kind(argument, result.kind, (*HALF_KINDS, DType.int8, DType.int4, *_NARROW_FLOATS.here))
    require(scale is not None, name, f"be given when {argument} is {result.kind}", None)
    require(scale.numel(), name, "not be empty", scale.shape)
    require_shape(name.replace("scale", "offset"), offset, scale.shape)
    result.scale = _laid_out(name, scale, mode, result, batch, call.kv_heads)
    result.offset = None if offset is None else _laid_out(name, offset, mode, result, batch, call.kv_heads)
    return result


def _half_for(argument: str, both: Tensor | None) -> Tensor | None:
    if both is None:
        return None
    require(both.shape[:1] == (2,), "antiquant_scale and antiquant_offset", "have 2 rows: key, value", both.shape)
    return both[int(argument == "value")]


def _shared_prefix(call: InferenceCall, argument: str, prefix: Tensor, elements: int) -> Tensor:
    name = f"{argument}_shared_prefix"
    dense = checked_bnsd(name, prefix, call.layout, call.kv_heads)
    require(dense.shape[::3] == (1, elements), name, f"have batch 1 and the head size of {argument}", prefix.shape)
    require(prefix.dtype == getattr(call, argument).dtype, name, f"have the dtype of {argument}", prefix.dtype)
    given = call.actual_shared_prefix_len
    limit(len(given or ()) <= 1, "actual_shared_prefix_len", "have one entry", given)
    length = (given or [dense.shape[2]])[0]
    require(0 <= length <= dense.shape[2], "actual_shared_prefix_len", f"be at most {dense.shape[2]}", length)
    return dense[:, :, :length]


def _laid_out(name: str, factor: Tensor, mode: int, owner: Stored, batch: int, heads: int) -> Tensor | Pages:
    require_choice(f"the mode of {name}", mode, _SCALE_MODES.here)
    if mode in (4, 5):
        require(isinstance(owner.source, Pages), "block_table", f"be given when {name} is in mode {mode}", None)
        blocks, size = extent_of(owner.source)
        require_shape(name, factor, (blocks, size) if mode == 4 else (blocks, heads, size))
        return Pages(factor, factor.dim() - 1, 1 if mode == 4 else heads)
    if mode == 6 and isinstance(owner.source, Pages):
        not_emulated(PAGED_GROUP_SCALES)
    tokens = factor.shape[-2 if mode == 6 else -1] if factor.dim() > 1 else 1
    shape, meaning = {
        0: ((1, heads, 1, owner.width), f"1 number, or {heads} heads by {owner.width} channels"),
        1: ((batch, 1, tokens, 1), f"{batch} sequences by their tokens"),
        2: ((1, heads, 1, 1), f"a number for each of {heads} heads"),
        3: ((batch, heads, tokens, 1), f"{batch} sequences by {heads} heads by their tokens"),
        6: ((batch, heads, tokens, owner.width // _GROUP), f"a number for each {_GROUP} channels of each token"),
    }[mode]
    if mode == 0 and factor.numel() == 1:
        return factor.view(1, 1, 1, 1)
    require(factor.numel() == torch.Size(shape).numel(), name, f"hold {meaning} in mode {mode}", factor.shape)
    return factor.reshape(shape)


def check_query(call: InferenceCall, key: Stored) -> int:
    """Returns the head size of its rotary part."""
    kind, (batch, queries, _), heads = call.kind("query"), call.query_sizes, call.num_heads
    rope = None if call.query_rope is None else checked_bnsd("query_rope", call.query_rope, call.layout, heads)
    if rope is not None:
        matches = rope.shape[:3] == (batch, heads, queries)
        require(matches, "query_rope", "match the query but for its head size", rope.shape)
    if kind in BYTE_FLOAT_KINDS and (rope is None or call.dequant_scale_query is None):
        not_emulated(FLOAT8_WITHOUT_ROPE)
    if (factor := call.dequant_scale_query) is None:
        limit_kind("query", kind, (*HALF_KINDS, DType.int8))
    else:
        limit_kind("query", kind, (DType.int8, *BYTE_FLOAT_KINDS), "with dequant_scale_query")
        require_choice("query_quant_mode", call.query_quant_mode, [3])
        require(rope is not None, "query_rope", "be given with dequant_scale_query", None)
        per_tensor = isinstance(key.scale, Tensor) and key.scale.numel() == 1 and key.offset is None
        require(per_tensor, "dequant_scale_key", "be one number, with no offset, when the query is quantised", "other")
        shape = shape_in(call.layout.replace("H", "ND"), batch, heads, queries, 1)
        require_shape("dequant_scale_query", factor, tuple(shape[:-1]), tuple(shape))
    return 0 if rope is None else rope.shape[3]


def scaled_query(call: InferenceCall, key: Stored) -> Tensor:
    """As [batch, heads, queries, width], with its rotary part appended."""
    query = as_bnsd(call.query, call.layout, call.num_heads)
    if call.query_rope is None:
        return query
    rope = as_bnsd(call.query_rope, call.layout, call.num_heads)
    if call.dequant_scale_query is None:
        return torch.cat([query, rope], 3)
    assert isinstance(key.scale, Tensor)
    layout, (batch, heads, queries, _) = call.layout.replace("H", "ND"), query.shape
    factor = call.dequant_scale_query.reshape(shape_in(layout, batch, heads, queries, 1))
    # The card scales the sum of both products, so callers divide query_rope by the two scales beforehand.
    joined = torch.cat([codec.decode(query, call.kind("query"), -1).float(), rope.float() * key.scale], 3)
    return joined.mul_(as_bnsd(factor, layout, heads))


def check_matmul_scales(call: InferenceCall) -> None:
    wanted = call.query.dtype == torch.int8 and call.dequant_scale_query is None
    for field in _MATMUL_SCALES:
        scale, name = getattr(call, field), call.name(field)
        if wanted:
            holds = scale is not None and scale.numel() == 1
            require(holds, name, "be one number when the query is int8", getattr(scale, "shape", None))
            limit_dtype(name, scale, [torch.float32, *SCALE_WORDS] if field.startswith("dequant") else [torch.float32])
        elif scale is not None:
            require(False, name, "be None unless the query is int8", scale.shape)


def matmul_scales(call: InferenceCall) -> tuple[float, float | None, float]:
    """For int8 throughout: the factors of the scores, of the weights before they are rounded, and of the output."""
    if call.dequant_scale1 is None:
        return 1.0, None, 1.0
    first, second, third = (float(codec.decode_scale(getattr(call, field))) for field in _MATMUL_SCALES)
    return first, second, third


def check_output_scales(call: InferenceCall, width: int) -> None:
    scale, offset = call.quant_scale2, call.quant_offset2
    name, offset_name, channels = call.name("quant_scale2"), call.name("quant_offset2"), call.num_heads * width
    if scale is None:
        require(offset is None, offset_name, f"be None without {name}", "a tensor")
        return
    limit_dtype(name, scale, [torch.float32, torch.bfloat16] if call.query.dtype == torch.bfloat16 else [torch.float32])
    require(scale.numel() in (1, channels), name, f"hold 1 or {channels} numbers", scale.shape)
    require_shape(offset_name, offset, scale.shape)
    limit_dtype(offset_name, offset, [scale.dtype])
    kind = call.out_kind
    limit(kind in (DType.int8, *BYTE_FLOAT_KINDS), "out_dtype", f"be int8 or a float8 with {name}", kind)


def narrowed(call: InferenceCall, out: Tensor) -> Tensor:
    scale, offset = call.quant_scale2, call.quant_offset2
    if scale is None:
        return out
    shape = (out.shape[1], 1, out.shape[3]) if scale.numel() > 1 else ()
    out = out * scale.reshape(shape)
    return codec.encode(out if offset is None else out.add_(offset.reshape(shape)), call.out_kind)
