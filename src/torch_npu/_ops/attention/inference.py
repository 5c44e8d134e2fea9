"""Inference attention: finds each sequence's queries, keys and mask, and gives them to the engine."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from torch_npu._card.runtime import on_950
from torch_npu._ops.attention import inference_operands as operands
from torch_npu._ops.attention import sparse_modes
from torch_npu._ops.attention.biases import DenseBias
from torch_npu._ops.attention.engine import attend_once
from torch_npu._ops.attention.inference_call import InferenceCall
from torch_npu._ops.attention.inference_limits import apply_limits
from torch_npu._ops.attention.inference_operands import Place, Stored, extent_of
from torch_npu._ops.attention.layouts import as_bnsd, length_of, spans_ending_at
from torch_npu._ops.attention.paging import Pages, blocks_of_each
from torch_npu._ops.attention.scoring import EVERYTHING, Scoring, Window
from torch_npu._ops.attention.sparse_modes import COMPRESSED_SIZE, WHOLE_MASK_MODES, SparseMode
from torch_npu._ops.checks import limit, limit_dtype, not_emulated, require, require_choice, require_shape
from torch_npu._ops.quant.dtypes import kind_of

_TREE_MASK = 9


class _Part(NamedTuple):
    """Sequences that the engine takes together."""

    sequences: slice
    rows: slice
    place: Place
    # The part's corner in a mask or bias, and its count of keys with the shared prefix.
    top: int
    left: int
    keys: int

    def cut_from(self, argument: str, matrices: Tensor) -> Tensor:
        least = [self.top + length_of(self.rows), self.left + self.keys]
        covers = matrices.shape[2] >= least[0] and matrices.shape[3] >= least[1]
        require(covers, argument, f"cover {least[0]} queries and {least[1]} keys", list(matrices.shape[2:]))
        return matrices[
            self.sequences if len(matrices) > 1 else slice(None), :, self.top : least[0], self.left : least[1]
        ]


def infer(call: InferenceCall) -> tuple[Tensor, Tensor]:
    out, lse = call.empty_results()
    out.view(-1).view(torch.uint8).zero_()
    lse.fill_(-torch.inf)
    if not (out.numel() and call.key.numel()):
        return out, lse
    _require_pairs(call)
    batch, _, queries, _ = as_bnsd(call.query, call.layout, 1).shape
    if call.packed:
        batch = len(call.actual_seq_lengths or ())
    key, value = operands.stored(call, "key", batch), operands.stored(call, "value", batch)
    query, rope = operands.scaled_query(call, key), _key_rope(call)
    _require_matching(call, query, key, value, rope)
    decoding = queries == 1 and call.has_decoding_kernel and not call.packed and rope is None
    apply_limits(call, key.width, value.width, decoding)
    score_factor, weight_scale, out_factor = operands.matmul_scales(call)
    common = Scoring(
        call.scale * score_factor,
        sink=call.learnable_sink,
        rounds_products=not decoding and _keeps_products_in_float16(call),
        weight_scale=weight_scale,
    )

    parts = _parts(call, batch, queries, key)
    pse = _position_bias(call, batch)
    out_view = as_bnsd(out, call.out_layout, call.num_heads)
    for part, (window, hidden) in zip(parts, _masks(call, batch, parts, decoding), strict=True):
        if not length_of(part.rows):
            continue
        rows = (slice(0, 1) if call.packed else part.sequences, slice(None), part.rows)
        keys = key.read(part.place) if rope is None else torch.cat([key.read(part.place), rope.read(part.place)], 3)
        bias = None if pse is None else DenseBias(part.cut_from("pse_shift", pse))
        scoring = replace(common, window=window, hidden=hidden, bias=bias)
        part_out, part_lse = attend_once(query[rows], keys, value.read(part.place), scoring)
        out_view[rows] = operands.narrowed(call, part_out if out_factor == 1 else part_out * out_factor)
        if call.softmax_lse_flag:
            as_bnsd(lse, "TND" if call.packed else "BNSD", call.num_heads)[rows] = part_lse[..., None]
    return out, lse


def _keeps_products_in_float16(call: InferenceCall) -> bool:
    """The prompt kernel's high-performance mode. Upstream's test_prompt_flash_attention.py passes only if it does."""
    all_float16 = call.query.dtype == call.key.dtype == torch.float16
    plain = call.pse_shift is None and call.query_rope is None
    return call.inner_precise % 2 == 1 and all_float16 and plain and not on_950()


def _require_pairs(call: InferenceCall) -> None:
    for pair in (("query_rope", "key_rope"), ("key_shared_prefix", "value_shared_prefix")):
        first, second = (getattr(call, field) is None for field in pair)
        require(first == second, " and ".join(pair), "come together", "only one")
    padded = call.query_padding_size is not None or call.kv_padding_size is not None
    if call.key_shared_prefix is not None:
        plain = call.block_table is None and not (padded or call.packed)
        require(plain, "key_shared_prefix", "be None with a paged cache, left padding or a T layout", "a tensor")
    require(not (padded and call.packed), "the padding sizes", "be None in a T layout", "a tensor")
    require(
        call.kv_padding_size is None or call.block_table is None,
        "kv_padding_size",
        "be None with a paged cache",
        "a tensor",
    )
    require_shape("learnable_sink", call.learnable_sink, (call.num_heads,))
    if call.quant_scale_p is not None and on_950():  # other chips do not read it
        not_emulated("quant_scale_p")


def _key_rope(call: InferenceCall) -> Stored | None:
    if call.key_rope is None or call.query_rope is None:
        return None
    limit_dtype("key_rope", call.key_rope, [call.query_rope.dtype])
    source, width = operands.source_of(call, "key_rope")
    return Stored(source, kind_of("key_rope", call.key_rope), width)


def _require_matching(call: InferenceCall, query: Tensor, key: Stored, value: Stored, rope: Stored | None) -> None:
    extent = extent_of(key.source)
    for name, other in (("value", value), ("key_rope", rope)):
        if other is not None:
            require(extent_of(other.source) == extent, name, "hold as many tokens as key", getattr(call, name).shape)
    if call.block_table is None:
        require(extent[0] == len(query), "key", f"have the query's batch, {len(query)}", call.key.shape)
    if key.prefix is not None and value.prefix is not None:
        same = key.prefix.shape[2] == value.prefix.shape[2]
        require(same, "value_shared_prefix", "be as long as key_shared_prefix", value.prefix.shape[2])
    width = as_bnsd(call.query, call.layout, call.num_heads).shape[3]
    require(key.width == width, "key", f"have the query's head size, {width}", key.width)
    require(value.width, "value", "have a head size above 0", call.value.shape)
    if rope is not None:
        wanted = query.shape[3] - width
        require(rope.width == wanted, "key_rope", f"have the head size of query_rope, {wanted}", rope.width)


def _parts(call: InferenceCall, batch: int, queries: int, key: Stored) -> list[_Part]:
    query_name, key_name = call.name("actual_seq_lengths"), call.name("actual_seq_lengths_kv")
    given = call.actual_seq_lengths_kv
    if call.packed:
        require(batch and given, f"{query_name} and {key_name}", "be given in a T layout", None)
        rows = spans_ending_at(query_name, call.actual_seq_lengths or (), queries)
    elif (
        queries == 1 and call.has_decoding_kernel
    ):  # the card reads neither the lengths nor the padding of single queries
        rows = [slice(0, 1)] * batch
    else:
        rows = _padded_spans(query_name, call.actual_seq_lengths, batch, queries, call.query_padding_size)

    each = [slice(index, index + 1) for index in range(batch)]
    if isinstance(key.source, Pages):
        assert call.block_table is not None
        require(given, key_name, "be given with block_table", None)
        lengths = _lengths(key_name, given or (), batch)
        blocks = blocks_of_each(call.block_table, lengths, key.source)
        places = [Place(each[index], slice(0, lengths[index]), blocks[index]) for index in range(batch)]
    elif call.packed:
        require(len(given or ()) == batch, key_name, f"have {batch} entries like {query_name}", given)
        places = [Place(slice(0, 1), span) for span in spans_ending_at(key_name, given or (), key.source.shape[2])]
    else:
        spans = _padded_spans(key_name, given, batch, key.source.shape[2], call.kv_padding_size, lenient=queries == 1)
        if rows.count(rows[0]) == spans.count(spans[0]) == batch and key.scale is None and key.prefix is None:
            each, rows, spans = [slice(0, batch)], rows[:1], spans[:1]
        places = [Place(index, span) for index, span in zip(each, spans, strict=True)]

    prefix = 0 if key.prefix is None else key.prefix.shape[2]
    parts = []
    for sequences, row, place in zip(each, rows, places, strict=True):
        top, left = (0, 0) if call.packed else (row.start, place.columns.start)
        parts.append(_Part(sequences, row, place, top, left, prefix + length_of(place.columns)))
    return parts


def _lengths(argument: str, given: Sequence[int], batch: int) -> list[int]:
    require(len(given) == 1 or len(given) >= batch, argument, f"have 1 entry, or at least {batch}", given)
    lengths = list(given) * batch if len(given) == 1 else list(given[:batch])
    require(min(lengths) >= 0, argument, "have no negative entry", given)
    return lengths


def _padded_spans(
    argument: str, given: Sequence[int] | None, batch: int, size: int, padding: Tensor | None, lenient: bool = False
) -> list[slice]:
    """`padding` is the gap after the last token of each sequence. Without it they start at 0."""
    if not given:
        return [slice(0, size)] * batch
    lengths = _lengths(argument, given, batch)
    require(max(lengths) <= size, argument, f"be at most the length of its tensor, {size}", given)
    if padding is None:
        return [slice(0, length) for length in lengths]
    require(padding.numel() == 1, "a padding size", "be one number", padding.shape)
    stop = size - max(0, int(padding))
    require(lenient or max(lengths) <= stop, argument, f"fit in the {stop} tokens before the padding", given)
    return [slice(stop - length, stop) if length <= stop else slice(0, 0) for length in lengths]


def _position_bias(call: InferenceCall, batch: int) -> Tensor | None:
    if (pse := call.pse_shift) is not None:
        limit_dtype("pse_shift", pse, [torch.float16 if call.query.dtype == torch.int8 else call.query.dtype])
        fits = pse.dim() == 4 and pse.shape[0] in (1, batch) and pse.shape[1] == call.num_heads
        require(fits, "pse_shift", f"have shape [{batch} or 1, {call.num_heads}, queries, keys]", pse.shape)
    return pse


def _masks(
    call: InferenceCall, batch: int, parts: list[_Part], decoding: bool
) -> Iterator[tuple[Window, Tensor | None]]:
    mask, mode, before, after = call.atten_mask, call.sparse_mode, call.pre_tokens, call.next_tokens
    require_choice("sparse_mode", mode, (0, 1, 2, 3, 4, _TREE_MASK))
    limit_dtype("atten_mask", mask, (torch.bool, torch.int8, torch.uint8))
    if mask is None:
        limit(mode == 0 or decoding, "atten_mask", f"be given when sparse_mode is {mode}", None)
        if mode == 0 or decoding:
            queries, keys = max(length_of(part.rows) for part in parts), max(part.keys for part in parts)
            if not (decoding and mode == SparseMode.RIGHT_DOWN_CAUSAL):
                sparse_modes.note_missing_mask(mode, before, after, queries, keys)
            mode = SparseMode.ALL_MASK
    elif decoding and (mode in WHOLE_MASK_MODES or mask.shape[-2:] != (COMPRESSED_SIZE, COMPRESSED_SIZE)):
        mode = SparseMode.ALL_MASK
    elif mode == _TREE_MASK:
        yield from _tree_masks(call, mask, batch, parts)
        return
    elif mode not in WHOLE_MASK_MODES:
        honoured = not decoding or mode == SparseMode.RIGHT_DOWN_CAUSAL or on_950()
        limit(honoured, "input_layout", f"be TND for sparse_mode {mode} to apply to a single query", call.input_layout)
        sparse_modes.limit_compressed_mask(mask, mode)
        mask = None
    elif call.query_padding_size is not None or call.kv_padding_size is not None:
        mode = SparseMode.ALL_MASK
    whole = None if mask is None else _as_matrices(mask, batch, decoding)
    for part in parts:
        window = sparse_modes.window_of(mode, before, after, length_of(part.rows), part.keys)
        hidden = None if whole is None else part.cut_from("atten_mask", whole).bool()
        if hidden is not None:
            sparse_modes.note_doubtful_mask(hidden, window, length_of(part.rows), call.inner_precise >= 2)
        yield window, hidden


def _as_matrices(mask: Tensor, batch: int, decoding: bool) -> Tensor:
    matrices = mask
    if mask.dim() == 2:
        matrices = mask[:, None, None] if decoding else mask[None, None]
    elif mask.dim() == 3:
        matrices = mask[:, None]
    fits = matrices.dim() == 4 and matrices.shape[0] in (1, batch) and matrices.shape[1] == 1
    require(fits, "atten_mask", f"have shape [{batch} or 1, 1, queries, keys], or that without its 1s", mask.shape)
    return matrices


def _tree_masks(call: InferenceCall, mask: Tensor, batch: int, parts: list[_Part]) -> Iterator[tuple[Window, Tensor]]:
    """Each sequence's square covers its last keys, which are its drafted tokens. All see the keys before those."""
    sizes = [length_of(part.rows) for part in parts]
    if call.packed:
        require_shape("atten_mask", mask, (sum(size * size for size in sizes),))
        pieces = mask.split([size * size for size in sizes])
        squares = [piece.reshape(1, size, size) for piece, size in zip(pieces, sizes, strict=True)]
    else:
        queries = call.query.shape[call.layout.index("S")]
        require_shape("atten_mask", mask, (batch, queries, queries))
        squares = [mask[part.sequences, :size, :size] for part, size in zip(parts, sizes, strict=True)]
    for part, size, square in zip(parts, sizes, squares, strict=True):
        require(size <= part.keys, "each sequence", "have no more queries than keys for a tree mask", (size, part.keys))
        yield EVERYTHING, torch.nn.functional.pad(square.bool(), (part.keys - size, 0))[:, None]
