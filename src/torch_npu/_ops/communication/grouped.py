"""The experts' grouped product, after or before the all-to-all that moves their tokens.

Counts have an entry for each rank and each of a rank's experts, by rank first. Rows travel in that order, and are
multiplied in the other: by expert, and then by rank.
"""

from typing import Any

import torch
from torch import Tensor

from torch_npu._aten import wide
from torch_npu._card.chips import Family
from torch_npu._card.dtypes import HALF
from torch_npu._ops.call import FusedCall
from torch_npu._ops.checks import HAS_PAGE_LIMITS, limit, limit_dtype, require, require_rank
from torch_npu._ops.communication.ranks import Ranks
from torch_npu._ops.grouped.groups import multiply_rows
from torch_npu._ops.moe.router import transposing_order
from torch_npu._ops.registry import fused

_CHIPS = (Family.A3, Family.A5)
COUNTS_AGREE = "the ranks' counts agree"


class Exchange(FusedCall):
    """The counts, which all versions share."""

    gmm_x: Tensor
    gmm_weight: Tensor
    hcom: str
    ep_world_size: int
    send_counts: list[int]
    recv_counts: list[int]
    send_counts_tensor: Tensor | None
    recv_counts_tensor: Tensor | None
    mm_x: Tensor | None
    mm_weight: Tensor | None
    comm_mode: str | None
    permute_out_flag: bool = False

    def check_counts(self) -> None:
        size = Ranks("hcom", self.hcom, ("ep_world_size", self.ep_world_size)).size
        experts, rows, sent = len(self.gmm_weight), len(self.gmm_x), sum(self.send_counts)
        for name, counts, tensor in (
            ("send_counts", self.send_counts, self.send_counts_tensor),
            ("recv_counts", self.recv_counts, self.recv_counts_tensor),
        ):
            require(len(counts) == experts * size, name, f"have {experts} x {size} entries", len(counts))
            require(min(counts, default=0) >= 0, name, "not be negative", min(counts, default=0))
            limit(tensor is None, f"{name}_tensor", "be None", "a tensor")
        require(sent == rows, "send_counts", f"add up to the {rows} rows of gmm_x", sent)

    def agreed_counts(self, ranks: Ranks) -> tuple[Tensor, Tensor]:
        mine = torch.tensor([self.send_counts, self.recv_counts], dtype=torch.int64)
        mine = mine.view(2, ranks.size, len(self.gmm_weight))
        sent, received = ranks.gather(mine).unbind(1)
        for sender, receiver, expert in (sent != received.transpose(0, 1)).nonzero()[:1].tolist():
            needed = f"match the {sent[sender, receiver, expert]} rows that rank {sender} sends for expert {expert}"
            require(False, f"recv_counts of rank {receiver}", needed, int(received[receiver, sender, expert]))
        return mine[0], mine[1]


def _as_multiplied(name: str, x: Tensor, weight: Tensor, weight_rank: int, is_transposed: bool) -> Tensor:
    require_rank(f"{name}_x", x, 2)
    require_rank(f"{name}_weight", weight, weight_rank)
    weight, needed = weight.mT if is_transposed else weight, f"take the {x.shape[1]} columns of {name}_x"
    require(weight.shape[-2] == x.shape[1], f"{name}_weight", needed, weight.shape)
    return weight


class _Plain(Exchange):
    trans_gmm_weight: bool
    trans_mm_weight: bool

    def weight(self) -> Tensor:
        return _as_multiplied("gmm", self.gmm_x, self.gmm_weight, 3, self.trans_gmm_weight)

    def shared_expert(self) -> tuple[Tensor, Tensor] | None:
        x, weight = self.mm_x, self.mm_weight
        if x is not None and weight is not None:
            return x, _as_multiplied("mm", x, weight, 2, self.trans_mm_weight)
        require(x is None and weight is None, "mm_x and mm_weight", "be given together", "one of them")
        return None

    def shared_product(self) -> Tensor | None:
        return wide.matmul(*shared, shared[0].dtype) if (shared := self.shared_expert()) else None

    def check(self) -> None:
        weight, shared, size = self.weight(), self.shared_expert(), self.ep_world_size
        for name, (x, matrix) in ({"gmm": (self.gmm_x, weight)} | ({"mm": shared} if shared else {})).items():
            limit_dtype(f"{name}_x", x, HALF)
            limit_dtype(f"{name}_weight", matrix, [x.dtype])
            is_sized = min(matrix.shape) > 0 and max(matrix.shape) < 65536
            limit(is_sized or not HAS_PAGE_LIMITS.here, f"{name}_weight", "have sizes from 1 to 65535", matrix.shape)
        self.check_counts()
        if HAS_PAGE_LIMITS.here:
            limit(size in (8, 16, 32, 64, 128), "ep_world_size", "be 8, 16, 32, 64 or 128", size)
            is_few = len(weight) <= 32 and len(self.send_counts) <= 256
            limit(is_few, "gmm_weight", "have at most 32 experts, and 256 in all", weight.shape)
            if shared:
                limit(shared[0].shape[1] <= 12288, "mm_x", "have from 1 to 12288 columns", shared[0].shape)

    def shapes(self) -> Any:
        shared, result = self.shared_expert(), self.gmm_x.new_empty((sum(self.recv_counts), self.weight().shape[2]))
        return result, shared[0].new_empty((shared[0].shape[0], shared[1].shape[1])) if shared else None


@fused(
    "npu_alltoallv_gmm(Tensor gmm_x, Tensor gmm_weight, str hcom, int ep_world_size, int[] send_counts,"
    " int[] recv_counts, *, Tensor? send_counts_tensor=None, Tensor? recv_counts_tensor=None, Tensor? mm_x=None,"
    " Tensor? mm_weight=None, bool trans_gmm_weight=False, bool trans_mm_weight=False, bool permute_out_flag=False,"
    " str? comm_mode=None) -> (Tensor, Tensor, Tensor)",
    chips=_CHIPS,
    needs_values=COUNTS_AGREE,
)
class ExchangeThenMultiply(_Plain):
    def shapes(self) -> tuple[Tensor | None, ...]:
        results, x = super().shapes(), self.gmm_x
        return *results, x.new_empty((sum(self.recv_counts), x.shape[1])) if self.permute_out_flag else None

    def compute(self) -> tuple[Tensor | None, ...]:
        ranks = Ranks("hcom", self.hcom)
        sent, received = self.agreed_counts(ranks)
        tokens = ranks.swap(self.gmm_x, sent.sum(1).tolist(), received.sum(1).tolist())[transposing_order(received)]
        result = multiply_rows(tokens, self.weight(), received.sum(0).tolist())
        return result, self.shared_product(), tokens if self.permute_out_flag else None


@fused(
    "npu_gmm_alltoallv(Tensor gmm_x, Tensor gmm_weight, str hcom, int ep_world_size, int[] send_counts,"
    " int[] recv_counts, *, Tensor? send_counts_tensor=None, Tensor? recv_counts_tensor=None, Tensor? mm_x=None,"
    " Tensor? mm_weight=None, bool trans_gmm_weight=False, bool trans_mm_weight=False, str? comm_mode=None)"
    " -> (Tensor, Tensor)",
    chips=_CHIPS,
    needs_values=COUNTS_AGREE,
)
class MultiplyThenExchange(_Plain):
    def compute(self) -> tuple[Tensor, Tensor | None]:
        ranks = Ranks("hcom", self.hcom)
        sent, received = self.agreed_counts(ranks)
        rows = multiply_rows(self.gmm_x, self.weight(), sent.sum(0).tolist())[transposing_order(sent.T)]
        return ranks.swap(rows, sent.sum(1).tolist(), received.sum(1).tolist()), self.shared_product()
