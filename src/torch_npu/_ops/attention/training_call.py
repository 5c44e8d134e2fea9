"""One call of training attention: its checks, and its division into the engine's jobs."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_npu._card import findings
from torch_npu._card.dtypes import FLOATS, MASKS
from torch_npu._card.errors import Code, aclnn_failure, refusal
from torch_npu._card.per_chip import PerChip
from torch_npu._core import native
from torch_npu._ops.attention import sparse_modes
from torch_npu._ops.attention.layouts import as_bnsd, checked_bnsd, length_of, require_3d_or_4d, spans_ending_at
from torch_npu._ops.attention.scoring import EVERYTHING, Window
from torch_npu._ops.attention.sparse_modes import INT_MAX, WHOLE_MASK_MODES, SparseMode
from torch_npu._ops.checks import broadcasts_to, limit, limit_dtype, require, require_choice, require_shape, running_op
from torch_npu._ops.misc.bits import mask_bytes
from torch_npu._ops.versions import VersionedCall

_LAYOUTS = ("BSH", "SBH", "BNSD", "BSND", "TND")
_COMPRESSED_PSE_ROWS = 1024
_DRAWS_A_WHOLE_DROPOUT_MASK = PerChip(True, A5=False)
_LONGEST = 1 << 20
_TAKES_ROPE_IN_ANY_LAYOUT = PerChip(False, A5=True)


class Part(NamedTuple):
    """Sequences that the engine takes together. `sequences` picks their rows of `pse` and their `prefix`."""

    sequences: slice
    batches: slice
    rows: slice
    columns: slice

    @property
    def queries(self) -> tuple[slice, slice, slice]:
        return self.batches, slice(None), self.rows

    @property
    def keys(self) -> tuple[slice, slice, slice]:
        return self.batches, slice(None), self.columns


class TrainingCall(VersionedCall):
    """Named as in `npu_fusion_attention_v2`."""

    query: Tensor
    key: Tensor
    value: Tensor
    head_num: int
    input_layout: str
    pse: Tensor | None = None
    padding_mask: Tensor | None = None  # reserved: the card does not read it
    atten_mask: Tensor | None = None
    scale: float = 1.0
    keep_prob: float = 1.0
    pre_tokens: int = INT_MAX
    next_tokens: int = INT_MAX
    inner_precise: int = 0
    prefix: Sequence[int] | None = None
    actual_seq_qlen: Any = None  # in version 3 these two, the seed and the offset are tensors
    actual_seq_kvlen: Any = None
    sparse_mode: int = 0
    gen_mask_parallel: bool = True  # this and the next choose a stream
    sync: bool = False
    softmax_layout: str = ""
    sink: Tensor | None = None
    dropout_mask: Tensor | None = None
    seed: Any = 0
    offset: Any = 0
    query_rope: Tensor | None = None
    key_rope: Tensor | None = None
    pse_type: int = 1
    q_start_idx: Sequence[int] | None = None
    kv_start_idx: Sequence[int] | None = None

    @cached_property
    def layout(self) -> str:
        return self.input_layout.upper()

    @cached_property
    def packed(self) -> bool:
        return self.layout == "TND"

    @cached_property
    def ends(self) -> tuple[list[int], list[int]]:
        return list(self.actual_seq_qlen or ()), list(self.actual_seq_kvlen or ())

    def check(self) -> None:
        self.check_as_upstream()
        self.check_operands()
        self.check_sequences()

    def check_as_upstream(self) -> None:
        """The checks that upstream makes before it calls the card, in its words."""
        _check(self.head_num > 0, f"head_num must > 0, but got {self.head_num}")
        for name in ("query", "key", "value", "query_rope", "key_rope"):
            require_3d_or_4d(name, getattr(self, name))
        _check(0 < self.keep_prob <= 1, f"The keep_prob value must be in range of (0, 1], but got {self.keep_prob:g}")
        text = f"The input_layout should be BSH/SBH/BNSD/BSND/TND(case-insensitive), but got {self.input_layout}"
        _check(self.layout in _LAYOUTS, text)
        _check(self.softmax_layout in ("", "TND"), "only supported softmax_layout=TND")
        _check(self.packed or not self.softmax_layout, "softmax_layout=TND only supported when input_layout_str=TND")
        modes, named = ((0, 1, 2, 3, 4, 6, 7, 8), "[0,5) or (5,8]") if self.packed else (range(7), "[0,6]")
        text = f"The sparse_mode value must be in range of {named}, but got {self.sparse_mode}"
        _check(self.sparse_mode in modes, text)
        if self.packed:
            counts = [0 if ends is None else len(ends) for ends in (self.actual_seq_qlen, self.actual_seq_kvlen)]
            text = "the size of actual_seq_qlen and actual_seq_kvlen must be the same and cannot be empty."
            _check(0 < counts[0] == counts[1], text)

    @cached_property
    def kv_heads(self) -> int:
        if "N" in self.layout:
            return self.key.shape[self.layout.index("N")]
        width = self.query.shape[2] // self.head_num
        return (self.key.shape[2] // width if width else 0) or self.head_num

    def check_operands(self) -> None:
        limit_dtype("query", self.query, FLOATS)
        for name in ("key", "value", "query_rope", "key_rope"):
            limit_dtype(name, getattr(self, name), [self.query.dtype])
        query = checked_bnsd("query", self.query, self.layout, self.head_num)
        divides = self.key.dim() == self.query.dim() and self.kv_heads and self.head_num % self.kv_heads == 0
        require(divides, "key", f"have the query's layout and a divisor of its {self.head_num} heads", self.key.shape)
        key = checked_bnsd("key", self.key, self.layout, self.kv_heads)
        value = checked_bnsd("value", self.value, self.layout, self.kv_heads)
        batch, _, queries, width = query.shape
        require(key.shape[::3] == (batch, width), "key", f"have batch {batch} and head size {width}", self.key.shape)
        require(value.shape[:3] == key.shape[:3], "value", "have the key's batch and length", self.value.shape)
        limit(value.shape[3] <= width, "value", f"have a head size of at most the key's, {width}", value.shape[3])
        limit(width <= 768, "query", "have a head size of at most 768", width)
        limit(self.head_num <= 256, "head_num", "be at most 256", self.head_num)
        limit(batch <= 2 * _LONGEST, "query", f"have at most {2 * _LONGEST} sequences", batch)
        longest = max(queries, key.shape[2])
        limit(longest <= _LONGEST, "query and key", f"have at most {_LONGEST} tokens", longest)
        limit_dtype("atten_mask", self.atten_mask, MASKS)
        limit_dtype("sink", self.sink, [torch.float32])
        require_shape("sink", self.sink, (self.head_num,))
        if self.query_rope is None or self.key_rope is None:
            require(self.query_rope is self.key_rope, "query_rope and key_rope", "come together", "only one")
            return
        limit(self.packed or _TAKES_ROPE_IN_ANY_LAYOUT.here, "input_layout", "be TND with key_rope", self.layout)
        query_rope = checked_bnsd("query_rope", self.query_rope, self.layout, self.head_num)
        key_rope = checked_bnsd("key_rope", self.key_rope, self.layout, self.kv_heads)
        require(query_rope.shape[:3] == query.shape[:3], "query_rope", "match the query", self.query_rope.shape)
        matches = key_rope.shape == (*key.shape[:3], query_rope.shape[3])
        require(matches, "key_rope", "match the key, with the head size of query_rope", self.key_rope.shape)

    def view(self, tensor: Tensor, heads: int | None = None) -> Tensor:
        return as_bnsd(tensor, self.layout, heads or self.head_num)

    @cached_property
    def parts(self) -> list[Part]:
        batch, _, queries, _ = self.view(self.query).shape
        keys = self.view(self.key, self.kv_heads).shape[2]
        if self.packed:
            return self._packed_parts(queries, keys)
        given = all(ends is not None and len(ends) for ends in (self.actual_seq_qlen, self.actual_seq_kvlen))
        limit(not given, "input_layout", "be TND with lengths", self.layout)
        each = [slice(index, index + 1) for index in range(batch)] if self._has_prefix else [slice(0, batch)]
        return [Part(batches, batches, slice(0, queries), slice(0, keys)) for batches in each if batch]

    def _packed_parts(self, queries: int, keys: int) -> list[Part]:
        query_ends, key_ends = map(list, self.ends)
        while query_ends and query_ends[-1] == key_ends[-1] == 0:  # sequences that take no part
            del query_ends[-1], key_ends[-1]
        rows = spans_ending_at("actual_seq_qlen", query_ends, queries)
        columns = spans_ending_at("actual_seq_kvlen", key_ends, keys)
        return [Part(slice(i, i + 1), slice(0, 1), rows[i], columns[i]) for i in range(len(rows)) if length_of(rows[i])]

    def count_weights(self, parts: list[Part]) -> int:
        return self.head_num * sum(length_of(p.batches) * length_of(p.rows) * length_of(p.columns) for p in parts)

    def check_sequences(self) -> None:
        if not (parts := self.parts):
            return
        batch = len(self.ends[0]) if self.packed else parts[-1].batches.stop
        limit(not self.packed or batch <= 2048, "actual_seq_qlen", "have at most 2048 entries", batch)
        queries, keys = max(length_of(p.rows) for p in parts), max(length_of(p.columns) for p in parts)
        self._check_mask(batch, queries, keys)
        self._check_pse(batch, queries, keys, parts)
        if (mask := self.dropout_mask) is not None and self.keep_prob < 1:
            require(mask.dtype == torch.uint8, "dropout_mask", "have dtype uint8", mask.dtype)
            count = self.count_weights(parts)
            require(8 * mask.numel() >= count, "dropout_mask", f"hold a bit for each of {count} weights", mask.shape)
        if self._has_prefix:
            self._check_prefix(batch, self.prefix or ())
        if self.atten_mask is not None and any(self._mode_of(part) in (0, SparseMode.BAND) for part in parts):
            reach = (self.pre_tokens, self.next_tokens)
            limit(sum(reach) >= 0, "the tokens before and after", "leave a window between them", reach)
        if self.keep_prob < 1 and self.dropout_mask is None and _DRAWS_A_WHOLE_DROPOUT_MASK.here:
            native.need_workspace(mask_bytes(self.count_weights(parts)))

    def _check_prefix(self, batch: int, prefix: Sequence[int]) -> None:
        require(len(prefix) == batch, "prefix", f"have one length for each of {batch} sequences", prefix)
        limit(batch <= 32, "query", "have at most 32 sequences with a prefix", batch)
        for part in self.parts:
            keys = length_of(part.columns)
            least = max(0, keys - length_of(part.rows))
            holds = least <= prefix[part.sequences.start] <= keys
            limit(holds, "prefix", f"lie between {least} and the key length, {keys}", prefix)

    @property
    def _has_prefix(self) -> bool:
        return self.atten_mask is not None and self.sparse_mode in (SparseMode.PREFIX, SparseMode.PREFIX_COMPRESSED)

    def _mode_of(self, part: Part) -> int:
        # These modes are for a sequence whose queries are split between devices; the piece here is a band.
        split = {SparseMode.RIGHT_DOWN_CAUSAL_BAND.value: -1, SparseMode.BAND_LEFT_UP_CAUSAL.value: 0}
        mode = self.sparse_mode
        return SparseMode.BAND if mode in split and part is self.parts[split[mode]] else mode

    def window_of(self, part: Part) -> Window:
        if self.atten_mask is None:
            return EVERYTHING
        prefix = max(0, self.prefix[part.sequences.start]) if self._has_prefix and self.prefix else 0
        sizes = length_of(part.rows), length_of(part.columns)
        return sparse_modes.window_of(self._mode_of(part), self.pre_tokens, self.next_tokens, *sizes, prefix)

    def _check_mask(self, batch: int, queries: int, keys: int) -> None:
        full = (batch, self.head_num, queries, keys)
        if (mask := self.atten_mask) is None:
            sparse_modes.note_missing_mask(self.sparse_mode, self.pre_tokens, self.next_tokens, queries, keys)
        elif self.sparse_mode not in WHOLE_MASK_MODES:
            sparse_modes.limit_compressed_shape(mask, self.sparse_mode)
        elif self.packed:
            covers = mask.dim() == 2 and mask.shape[0] >= queries and mask.shape[1] >= keys
            require(covers, "atten_mask", f"have shape [{queries}, {keys}], that of the longest sequences", mask.shape)
        elif mask.shape[-2:] != full[2:] or mask.shape[:-2] not in (full[:2], (batch, 1), (1, 1), ()):
            self._refuse_mask(mask, full)

    def _refuse_mask(self, mask: Tensor, full: tuple[int, ...]) -> None:
        error = aclnn_failure(
            "aclnnFlashAttentionScore",
            f"get unsupported atten_mask shape, the shape is {list(mask.shape)}. "
            + "B=[{}], N=[{}], Sq=[{}], Skv=[{}], ".format(*full)
            + "supported atten_mask shape can be [B, N, Sq, Skv], [B, 1, Sq, Skv], [1, 1, Sq, Skv] and [Sq, Skv].",
            561103,
        )
        if not broadcasts_to(mask.shape, full):
            raise error
        source = "https://github.com/vllm-project/vllm-ascend/issues/6573"
        findings.refuse(running_op.get(), error, source=source, fix="Expand the mask to [B, 1, Sq, Skv].", args=[mask])

    def _check_pse(self, batch: int, queries: int, keys: int, parts: list[Part]) -> None:
        require_choice("pse_type", self.pse_type, range(4))
        if (pse := self.pse) is None:
            require(self.pse_type < 2, "pse", f"hold the slopes when pse_type is {self.pse_type}", None)
            return
        limit(self.sparse_mode < 7, "pse", f"be None when sparse_mode is {self.sparse_mode}", pse.shape)
        if self.packed:
            holds = len(parts) == parts[-1].sequences.stop and all(length_of(part.columns) for part in parts)
            limit(holds, "pse", "be None when a sequence is empty", pse.shape)
        limit_dtype("pse", pse, [torch.float32 if self.pse_type >= 2 else self.query.dtype])
        if self.pse_type >= 2:
            require_shape("pse", pse, (self.head_num,), (1, self.head_num), (batch, self.head_num))
        elif self.compresses_pse(pse, queries):
            shapes = dict.fromkeys((b, self.head_num, _COMPRESSED_PSE_ROWS, keys) for b in (batch, 1))
            require_shape("pse", pse, *shapes)
            square = all(length_of(part.rows) == length_of(part.columns) for part in parts)
            causal = self.sparse_mode in (2, 3) or (self.sparse_mode == 0 and self.next_tokens == 0)
            holds = square and causal and self.atten_mask is not None
            require(holds, "attention", "be causal, with as many keys as queries, when pse is compressed", "other")
        else:
            sizes = ((batch, queries), (batch, 1), (1, queries))
            require_shape("pse", pse, *dict.fromkeys((b, self.head_num, rows, keys) for b, rows in sizes))

    def compresses_pse(self, pse: Tensor, queries: int) -> bool:
        return self.packed or (queries > _COMPRESSED_PSE_ROWS and pse.shape[2:3] == (_COMPRESSED_PSE_ROWS,))


def _check(holds: object, text: str) -> None:
    if not holds:
        raise refusal(text, Code.PARAM)
