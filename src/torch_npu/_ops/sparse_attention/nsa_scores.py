"""Native sparse attention, second step: attention over compressed keys, whose weights choose the blocks to select."""

import math
from typing import Any, ClassVar

import torch
from torch import Tensor

from torch_npu._card.chips import A2_A3
from torch_npu._card.dtypes import MASKS
from torch_npu._card.units import ceil_div
from torch_npu._ops.attention.engine import Attended, attend
from torch_npu._ops.attention.layouts import COPIES, as_bnsd, length_of, pieces_of, spans_ending_at
from torch_npu._ops.attention.paging import blocks_of_each
from torch_npu._ops.attention.scoring import Scoring
from torch_npu._ops.checks import limit, limit_dtype, require
from torch_npu._ops.registry import fused
from torch_npu._ops.sparse_attention import sequences
from torch_npu._ops.sparse_attention.nsa_call import NsaCall, Packed, Paged
from torch_npu._ops.sparse_attention.nsa_compress import check_windows


class _Scores(NsaCall):
    compress_block_size: int
    compress_stride: int
    topk_mask: Tensor | None
    actual_cmp_seq_kvlen: list[int] | None
    actual_sel_seq_kvlen: list[int] | None

    names: ClassVar = {"actual_seq_kvlen": "actual_cmp_seq_kvlen"}

    def check_blocks(self, group: int) -> None:
        size, stride, selected = self.compress_block_size, self.compress_stride, self.select_block_size
        check_windows(size, stride)
        fits = size % stride == selected % stride == 0 and selected >= size
        needed = f"be multiples of {stride}, the first no smaller"
        require(fits, "select_block_size and compress_block_size", needed, (selected, size))
        limit(128 % group == 0, "each key head", "serve a number of query heads that divides 128", group)

    def importance(self, query: Tensor, key: Tensor, lse: Tensor, hidden: Tensor | None, blocks: int) -> Tensor:
        """[key heads, queries, blocks], from one sequence's [heads, length, width]. A window counts for each block
        as often as they share a stride."""
        scores = query.float().unflatten(0, (len(key), -1)) @ key.float().mT[:, None]
        logs = scores.mul_(self.scale_value).sub_(lse.unflatten(0, (len(key), -1))[..., None])
        weights = (logs if hidden is None else logs.masked_fill_(hidden, -math.inf)).exp_().sum(1)
        step, overlap = (size // self.compress_stride for size in (self.select_block_size, self.compress_block_size))
        reach = step + overlap - 1
        shares = weights.new_tensor([min(place + 1, reach - place, overlap) for place in range(reach)])
        # The last window that counts for block b is number (b + 1) * step, as in upstream's tests.
        weights = torch.nn.functional.pad(weights, (overlap - 2, max(0, blocks * step + 1 - weights.shape[2])))
        return weights.unfold(2, reach, step)[:, :, :blocks] @ shares


def _best(importance: Tensor, count: int) -> Tensor:
    return importance.sort(dim=-1, descending=True, stable=True).indices[..., :count]


def _backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    result0: Tensor,
    result2: Tensor,
    result3: Tensor,
    scale_value: float,
    head_num: int,
    atten_mask: Tensor | None,
    actual_seq_qlen: list[int],
    actual_cmp_seq_kvlen: list[int],
) -> tuple[Tensor, ...]:
    saved = {"attention_in": result0, "softmax_max": result2, "softmax_sum": result3}
    lengths = {"actual_seq_qlen": actual_seq_qlen, "actual_seq_kvlen": actual_cmp_seq_kvlen}
    options = {"atten_mask": atten_mask, "scale_value": scale_value, "sparse_mode": 1, **saved, **lengths}
    return tuple(torch.ops.npu.npu_fusion_attention_grad(query, key, value, grad, head_num, "TND", **options)[:3])


@fused(
    "npu_nsa_compress_attention(Tensor query, Tensor key, Tensor value, float scale_value, int head_num, "
    "int compress_block_size, int compress_stride, int select_block_size, int select_block_count, *, "
    "Tensor? topk_mask=None, Tensor? atten_mask=None, int[]? actual_seq_qlen=None, int[]? actual_cmp_seq_kvlen=None, "
    "int[]? actual_sel_seq_kvlen=None) -> (Tensor, Tensor, Tensor, Tensor)",
    differentiable=("query", "key", "value"),
    backward=_backward,
    chips=A2_A3,
)
class CompressedAttention(_Scores, Packed):
    def block_counts(self) -> list[int]:
        ends = self.actual_sel_seq_kvlen or []
        require(len(ends) == len(self.spans), "actual_sel_seq_kvlen", f"have {len(self.spans)} entries", ends)
        return list(map(length_of, spans_ending_at("actual_sel_seq_kvlen", ends, ends[-1])))

    def check(self) -> None:
        group, sizes = self.check_packed(), (self.compress_block_size, self.compress_stride)
        self.check_blocks(group)
        limit(group < 128, "each key head", "serve fewer than 128 query heads", group)
        limit(sizes == (32, 16), "compress_block_size and compress_stride", "be 32 and 16", sizes)
        counts, step = self.block_counts(), self.select_block_size // self.compress_stride
        queries, keys = ([length_of(span) for span in each] for each in zip(*self.spans, strict=True))
        limit(max(keys) <= 14000, "a sequence", "have at most 14000 compressed keys", max(keys))
        expected = [ceil_div(length, step) for length in keys]
        require(counts == expected, "actual_sel_seq_kvlen", f"be the running sums of {expected}", counts)
        require(
            min(counts) >= self.select_block_count, "select_block_count", "be at most each sequence's blocks", counts
        )
        for name, columns in (("atten_mask", max(keys)), ("topk_mask", max(counts))):
            if (mask := getattr(self, name)) is not None:
                limit_dtype(name, mask, MASKS)
                covers = mask.dim() == 2 and mask.shape[0] >= max(queries) and mask.shape[1] >= columns
                require(covers, name, f"have shape [{max(queries)}, {columns}]", mask.shape)

    def shapes(self) -> tuple[Tensor, ...]:
        query, (tokens, heads) = self.query, self.query.shape[:2]
        indices = query.new_empty(tokens, self.key.shape[1], self.select_block_count, dtype=torch.int32)
        statistics = (query.new_empty(tokens, heads, COPIES, dtype=torch.float32) for _ in range(2))
        return query.new_empty(tokens, heads, self.value.shape[2]), indices, *statistics

    def compute(self) -> tuple[Tensor, ...]:
        out, indices, *statistics = self.shapes()
        for (rows, columns), blocks in zip(self.spans, self.block_counts(), strict=True):
            q, k, v = (as_bnsd(x, "TND", 0) for x in (self.query[rows], self.key[columns], self.value[columns]))
            queries, keys = length_of(rows), length_of(columns)
            hidden = None if self.atten_mask is None else self.atten_mask[:queries, :keys].bool()
            attended = attend(q, k, v, Scoring(self.scale_value, hidden=None if hidden is None else hidden[None, None]))
            out[rows] = attended.out[0].transpose(0, 1)
            # Head by head, as the backward reads them.
            for result, statistic in zip(statistics, attended[1:], strict=True):
                result[rows].view(self.head_num, queries, COPIES).copy_(statistic[0, ..., None])
            self._choose(indices[rows], q[0], k[0].float(), attended, hidden, blocks)
        return out, indices, *statistics

    def _choose(
        self, indices: Tensor, q: Tensor, k: Tensor, found: Attended, hidden: Tensor | None, blocks: int
    ) -> None:
        step, lse = max(1, sequences.CHUNK_ELEMENTS // (self.head_num * k.shape[1])), found.lse[0]
        for rows in pieces_of(slice(0, len(indices)), step):
            importance = self.importance(q[:, rows], k, lse[:, rows], None if hidden is None else hidden[rows], blocks)
            if self.topk_mask is not None:
                importance.masked_fill_(self.topk_mask[rows, :blocks].bool(), math.inf)
            indices[rows] = _best(importance, self.select_block_count).transpose(0, 1)


@fused(
    "npu_nsa_compress_attention_infer(Tensor query, Tensor key, Tensor value, float scale_value, int head_num, "
    "int key_value_head_num, int select_block_size, int select_block_count, int page_block_size, "
    'int compress_block_size, int compress_stride, *, str layout="TND", Tensor? atten_mask=None, '
    "Tensor? block_table=None, Tensor? topk_mask=None, int[]? actual_seq_qlen=None, int[]? actual_cmp_seq_kvlen=None, "
    "int[]? actual_sel_seq_kvlen=None) -> (Tensor, Tensor)",
    chips=A2_A3,
    needs_values="block ids in range",
)
class CompressedDecoding(_Scores, Paged):
    """The first block and the last two are always chosen, and are listed first."""

    def blocks_in(self, compressed: int) -> int:
        return ceil_div((compressed - 1) * self.compress_stride + self.compress_block_size, self.select_block_size)

    def check(self) -> None:
        self.check_layout("TND", "BSND")
        self.check_blocks(self.check_paged(cache_rank=3))
        self.limit_absent("as the card does not support it", "topk_mask")
        lengths, count, page = self.actual_cmp_seq_kvlen or [], self.select_block_count, self.page_block_size
        widths = self.pages("key").width, self.pages("value").width
        limit(len(lengths) <= 20, "query", "have at most 20 sequences", len(lengths))
        fits = widths[1] <= min(128, widths[0]) and widths[0] <= 192
        limit(fits, "the head sizes", "be at most 192 and 128, the first no smaller", widths)
        limit(page % 16 == 0 and page <= 128, "page_block_size", "be a multiple of 16, up to 128", page)
        limit(self.select_block_size <= 128, "select_block_size", "be at most 128", self.select_block_size)
        limit(self.compress_stride <= 64, "compress_stride", "be at most 64", self.compress_stride)
        limit(min(lengths) >= 128 and max(lengths) <= 8192, "actual_cmp_seq_kvlen", "be from 128 to 8192", lengths)
        limit(self.blocks_in(max(lengths)) <= 4096, "a sequence", "have at most 4096 blocks to select from", lengths)
        fewest = self.blocks_in(min(lengths)) if min(lengths) else 0
        require(3 <= count <= fewest, "select_block_count", f"be from 3 to the {fewest} blocks of a sequence", count)

    def shapes(self) -> tuple[Tensor, Tensor]:
        self.check_layout("TND", "BSND")
        query, heads = self.query, self.key_value_head_num
        indices = query.new_empty(*query.shape[:-2], heads, self.select_block_count, dtype=torch.int32)
        return query.new_empty(*query.shape[:-1], self.value.shape[2] // heads), indices

    def compute(self) -> Any:
        (out, indices), lengths = self.shapes(), self.actual_cmp_seq_kvlen or []
        for number, table in enumerate(blocks_of_each(self.block_table, lengths, self.pages("key"))):
            key, value = (self.pages(name).gather(table, lengths[number]) for name in ("key", "value"))
            query, blocks = self.query[number].reshape(1, self.head_num, 1, -1), self.blocks_in(lengths[number])
            attended = attend(query, key, value, Scoring(self.scale_value))
            importance = self.importance(query[0], key[0], attended.lse[0], None, blocks)[:, 0]
            importance[:, 0] = importance[:, -2:] = math.inf
            out[number], indices[number] = attended.out[0, :, 0], _best(importance, self.select_block_count)
        return out, indices
