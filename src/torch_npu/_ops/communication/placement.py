"""Where the experts of an expert-parallel layer live, and which of them each token visits."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_npu._card.units import ceil_div
from torch_npu._ops.checks import limit, limit_dtype, require, require_shape
from torch_npu._ops.moe.router import require_within

_SPECIAL = ("zero_expert_num", "copy_expert_num", "const_expert_num")

Given = dict[str, Any]


class Routes(NamedTuple):
    """A token's visits are its shared experts, and then its choices."""

    slots: Tensor  # tokens by visits: rank * experts_per_rank + the expert's place there, or -1 for no visit
    counts: Tensor  # ranks by experts_per_rank

    def starts(self) -> Tensor:
        """For each visit, where the rows for its slot begin among all that this rank sends."""
        counts = self.counts.flatten()
        return (counts.cumsum(0) - counts)[self.slots]


@dataclass(frozen=True)
class Placement:
    """The first `shared_ranks` ranks hold a replica of one shared expert each, and the others the routed experts."""

    size: int
    rank: int
    experts: int
    shared_experts: int
    shared_ranks: int
    special: tuple[int, ...]  # how many experts after the routed ones give zero, copy the token, or mix in a constant
    is_v2: bool

    @staticmethod
    def read(size: int, rank: int, experts: int, given: Given) -> "Placement":
        shared_ranks, shared, is_v2 = given["shared_expert_rank_num"], given["shared_expert_num"], "comm_alg" in given
        require(0 <= rank < size, "ep_rank_id", f"lie in [0, {size})", rank)
        require(0 <= shared_ranks < size, "shared_expert_rank_num", f"lie in [0, {size})", shared_ranks)
        fits = shared in (0, 1) if shared_ranks == 0 else shared > 0 and shared_ranks % shared == 0
        require(
            fits, "shared_expert_num", f"divide shared_expert_rank_num, {shared_ranks}, or be 1 without any", shared
        )
        routed_ranks = size - shared_ranks
        require(
            experts > 0 and experts % routed_ranks == 0, "moe_expert_num", f"be a multiple of {routed_ranks}", experts
        )
        require(given["expert_shard_type"] == 0, "expert_shard_type", "be 0", given["expert_shard_type"])
        require(given["global_bs"] >= 0, "global_bs", "not be negative", given["global_bs"])
        require(given["tp_world_size"] >= 0, "tp_world_size", "not be negative", given["tp_world_size"])
        special = tuple(given.get(name, 0) for name in _SPECIAL)
        require(min(special) >= 0, "the numbers of zero, copy and const experts", "not be negative", special)
        return Placement(size, rank, experts, shared if shared_ranks else 0, shared_ranks, special, is_v2)

    @property
    def experts_per_rank(self) -> int:
        return self.experts // (self.size - self.shared_ranks)

    @property
    def local_experts(self) -> int:
        return 1 if self.rank < self.shared_ranks else self.experts_per_rank

    def capacity(self, global_bs: int, choices: int) -> int:
        """The most rows that this rank can be sent."""
        if self.rank >= self.shared_ranks:
            return global_bs * min(self.experts_per_rank, choices)
        replicas = self.shared_ranks // self.shared_experts
        return global_bs // self.size * ceil_div(self.size, replicas)

    def routes(self, expert_ids: Tensor, active: Tensor) -> Routes:
        require_within("expert_ids", expert_ids[active], 0, self.experts + sum(self.special))
        is_routed = active & (expert_ids < self.experts)
        distinct = expert_ids.where(is_routed, -1 - torch.arange(expert_ids.shape[1])).sort(1).values.diff(dim=1).all()
        limit(distinct, "expert_ids", "name different experts in each row", "a repeated one")
        slots = (expert_ids.long() + self.shared_ranks * self.experts_per_rank).where(is_routed, -1)
        if self.shared_experts:
            replicas = self.shared_ranks // self.shared_experts
            hosts = torch.arange(self.shared_experts) * replicas + self.rank % replicas
            slots = torch.cat([(hosts * self.experts_per_rank).where(active.any(1, keepdim=True), -1), slots], 1)
        counts = slots[slots >= 0].bincount(minlength=self.size * self.experts_per_rank)
        return Routes(slots, counts.view(self.size, -1))


def active_choices(expert_ids: Tensor, placement: Placement, given: Given) -> Tensor:
    mask = given["x_active_mask"]
    if mask is None:
        return torch.ones_like(expert_ids, dtype=torch.bool)
    limit(placement.is_v2, "x_active_mask", "be None: only the v2 ops take it", "a tensor")
    limit_dtype("x_active_mask", mask, [torch.bool])
    require_shape("x_active_mask", mask, expert_ids.shape[:1], expert_ids.shape)
    mask = mask.bool()
    if mask.dim() == 2:
        return mask
    limit(not (mask[1:] & ~mask[:-1]).any(), "x_active_mask", "have all its true values first", "a true after a false")
    return mask[:, None].expand_as(expert_ids)
