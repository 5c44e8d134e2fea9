"""Where the experts of an expert-parallel layer live, and which of them each token visits."""

from typing import NamedTuple

import torch
from torch import Tensor

from torch_npu._card.units import ceil_div
from torch_npu._ops.call import FusedCall
from torch_npu._ops.checks import limit, require
from torch_npu._ops.moe.router import active_tokens, require_within


class Routes(NamedTuple):
    """A token's visits are its shared experts, and then its choices."""

    slots: Tensor  # tokens by visits: rank * experts_per_rank + the expert's place there, or -1 for no visit
    counts: Tensor  # ranks by experts_per_rank

    def starts(self) -> Tensor:
        """For each visit, where the rows for its slot begin among all that this rank sends."""
        counts = self.counts.flatten()
        return (counts.cumsum(0) - counts)[self.slots]


class ExpertCall(FusedCall):
    """The first `shared_expert_rank_num` ranks hold a replica of one shared expert each, and the others the routed."""

    is_v2 = True

    expert_ids: Tensor
    group_ep: str
    ep_world_size: int
    ep_rank_id: int
    moe_expert_num: int
    x_active_mask: Tensor | None
    expert_shard_type: int
    shared_expert_num: int
    shared_expert_rank_num: int
    global_bs: int
    group_tp: str = ""
    tp_world_size: int = 0
    tp_rank_id: int = 0
    comm_alg: str = ""
    elastic_info: Tensor | None = None
    performance_info: Tensor | None = None
    shared_expert_x: Tensor | None = None
    # After the routed experts come those that give zero, copy the token, and mix in a constant.
    zero_expert_num: int = 0
    copy_expert_num: int = 0
    const_expert_num: int = 0

    def check_placement(self) -> None:
        size, rank = self.ep_world_size, self.ep_rank_id
        ranks, shared = self.shared_expert_rank_num, self.shared_expert_num
        text = f"ep_rank_id should be in [0, ep_world_size), but got ep_world_size: {size}, ep_rank_id: {rank}. "
        require(0 <= rank < size, "ep_rank_id", f"lie in [0, {size})", rank, upstream=text)
        text = "shared_expert_rank_num should be in [0, ep_world_size)"
        require(0 <= ranks < size, "shared_expert_rank_num", f"lie in [0, {size})", ranks, upstream=text)
        fits = shared in (0, 1) if ranks == 0 else shared > 0 and ranks % shared == 0
        require(fits, "shared_expert_num", f"divide shared_expert_rank_num, {ranks}, or be 1 without any", shared)
        experts = self.moe_expert_num
        require(
            experts > 0 and experts % (size - ranks) == 0, "moe_expert_num", f"be a multiple of {size - ranks}", experts
        )
        require(self.expert_shard_type == 0, "expert_shard_type", "be 0", self.expert_shard_type)
        require(self.global_bs >= 0, "global_bs", "not be negative", self.global_bs)
        require(self.tp_world_size >= 0, "tp_world_size", "not be negative", self.tp_world_size)
        require(min(self.special) >= 0, "the numbers of zero, copy and const experts", "not be negative", self.special)

    @property
    def special(self) -> tuple[int, int, int]:
        return self.zero_expert_num, self.copy_expert_num, self.const_expert_num

    @property
    def shared_experts(self) -> int:
        return self.shared_expert_num if self.shared_expert_rank_num else 0

    @property
    def experts_per_rank(self) -> int:
        return self.moe_expert_num // (self.ep_world_size - self.shared_expert_rank_num)

    @property
    def local_experts(self) -> int:
        return 1 if self.ep_rank_id < self.shared_expert_rank_num else self.experts_per_rank

    @property
    def all_tokens(self) -> int:
        return self.global_bs or self.expert_ids.shape[0] * self.ep_world_size

    @property
    def capacity(self) -> int:
        """The most rows that this rank can be sent."""
        if self.ep_rank_id >= self.shared_expert_rank_num:
            return self.all_tokens * min(self.experts_per_rank, self.expert_ids.shape[1])
        replicas = self.shared_expert_rank_num // self.shared_experts
        return self.all_tokens // self.ep_world_size * ceil_div(self.ep_world_size, replicas)

    def active_choices(self) -> Tensor:
        if self.x_active_mask is None:
            return torch.ones_like(self.expert_ids, dtype=torch.bool)
        if self.x_active_mask.dim() == 2:
            return self.x_active_mask.bool()
        return active_tokens("x_active_mask", self.x_active_mask)[:, None].expand_as(self.expert_ids)

    def routes(self, active: Tensor) -> Routes:
        ids, each = self.expert_ids, self.experts_per_rank
        require_within("expert_ids", ids[active], 0, self.moe_expert_num + sum(self.special))
        is_routed = active & (ids < self.moe_expert_num)
        distinct = ids.where(is_routed, -1 - torch.arange(ids.shape[1])).sort(1).values.diff(dim=1).all()
        limit(distinct, "expert_ids", "name different experts in each row", "a repeated one")
        slots = (ids.long() + self.shared_expert_rank_num * each).where(is_routed, -1)
        if self.shared_experts:
            replicas = self.shared_expert_rank_num // self.shared_experts
            hosts = torch.arange(self.shared_experts) * replicas + self.ep_rank_id % replicas
            slots = torch.cat([(hosts * each).where(active.any(1, keepdim=True), -1), slots], 1)
        counts = slots[slots >= 0].bincount(minlength=self.ep_world_size * each)
        return Routes(slots, counts.view(self.ep_world_size, -1))
