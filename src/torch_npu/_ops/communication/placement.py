"""Where the experts of an expert-parallel layer live, and which of them each token visits."""

import os
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_npu._card import runtime
from torch_npu._card.chips import A2_A3, Family
from torch_npu._card.settings import SettingError
from torch_npu._card.units import ceil_div, round_up
from torch_npu._ops.checks import (
    limit,
    limit_dtype,
    not_emulated,
    require,
    require_integers,
    require_rank,
    require_shape,
)
from torch_npu._ops.communication.ranks import Ranks
from torch_npu._ops.moe.router import require_within

TENSOR_PARALLEL = "tp_world_size above 1"
UNSUPPORTED_TENSORS = ("elastic_info", "performance_info")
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


def checked_ranks(group: str, placement: Placement, rows: Tensor, expert_ids: Tensor, given: Given) -> Ranks:
    """The checks that dispatch and combine share. `rows` is what travels."""
    ranks = Ranks("group_ep", group, ("ep_world_size", placement.size))
    require(
        placement.rank == ranks.rank, "ep_rank_id", f"be this process's rank in the group, {ranks.rank}", placement.rank
    )
    require_rank("expert_ids", expert_ids, 2)
    require_integers("expert_ids", expert_ids)
    limit_dtype("expert_ids", expert_ids, [torch.int32])
    if given["tp_world_size"] > 1:
        not_emulated(TENSOR_PARALLEL)
    for name in UNSUPPORTED_TENSORS:
        if given.get(name) is not None:
            not_emulated(name)
    (tokens, choices), family = expert_ids.shape, runtime.chip().family
    limit(0 < choices <= 16, "expert_ids", "have from 1 to 16 columns", expert_ids.shape)
    if family in A2_A3:
        (_limit_on_a2 if family is Family.A2 else _limit_on_a3)(placement, tokens, choices, rows, given)
        most = 1024 if placement.is_v2 else 512
        limit(placement.experts <= most, "moe_expert_num", f"be at most {most}", placement.experts)
        _limit_buffer(ranks, placement, given["global_bs"] // placement.size or tokens, choices, rows, given)
    return ranks


def _is_hierarchical(given: Given) -> bool:
    by_default = [os.environ.get(f"HCCL_INTRA_{link}_ENABLE", "").strip() for link in ("PCIE", "ROCE")] == ["1", "0"]
    algorithm = given.get("comm_alg", "")
    return algorithm == "hierarchy" or (not algorithm and by_default and runtime.chip().family is Family.A2)


def _limit_sizes(tokens: int, most_tokens: int, rows: Tensor, widths: range) -> None:
    limit(0 < tokens <= most_tokens, "expert_ids", f"have from 1 to {most_tokens} rows", tokens)
    needed = f"from {widths[0]} to {widths[-1]}" + (f" in steps of {widths.step}" if widths.step > 1 else "")
    limit(rows.shape[1] in widths, "the hidden size", f"be {needed} on {runtime.chip().name}", rows.shape[1])


def _limit_on_a2(placement: Placement, tokens: int, choices: int, rows: Tensor, given: Given) -> None:
    algorithm, layered = given.get("comm_alg", ""), _is_hierarchical(given)
    limit(algorithm in ("", "fullmesh", "hierarchy"), "comm_alg", "be '', 'fullmesh' or 'hierarchy'", algorithm)
    sizes = [*range(2, 9), 16, 32, 64, 128, 256] if placement.is_v2 and not layered else [16, 32, 64]
    limit(placement.size in sizes, "ep_world_size", f"be one of {sizes}", placement.size)
    limit(not placement.shared_ranks, "shared_expert_rank_num", "be 0 on A2 chips", placement.shared_ranks)
    limit(not placement.special[2], "const_expert_num", "be 0 on A2 chips", placement.special[2])
    limit(given.get("shared_expert_x") is None, "shared_expert_x", "be None on A2 chips", "a tensor")
    if layered:
        limit(given["x_active_mask"] is None, "x_active_mask", "be None with the hierarchy algorithm", "a tensor")
        limit(
            not any(placement.special), "zero_expert_num and copy_expert_num", "be 0 with hierarchy", placement.special
        )
    elif not placement.is_v2:
        limit(placement.experts_per_rank <= 24, "moe_expert_num", "give a rank at most 24 experts", placement.experts)
    roomy = layered and placement.is_v2
    widest = 10240 if roomy else 5120 if rows.dtype is torch.int32 else 7168
    _limit_sizes(tokens, 512 if roomy else 256, rows, range(32, widest + 1, 32))


def _limit_on_a3(placement: Placement, tokens: int, choices: int, rows: Tensor, given: Given) -> None:
    algorithm = given.get("comm_alg", "")
    algorithms = ("", "fullmesh_v1", "fullmesh_v2", "hierarchy")
    limit(algorithm in algorithms, "comm_alg", f"be one of {list(algorithms)}", algorithm)
    if not placement.is_v2:
        sizes = [8, 16, 32, 64, 128, 144, 256, 288]
        limit(placement.size in sizes, "ep_world_size", f"be one of {sizes}", placement.size)
    elif algorithm == "hierarchy":
        limit(placement.size % 16 == 0, "ep_world_size", "be a multiple of 16 with hierarchy", placement.size)
    limit(placement.size >= 2, "ep_world_size", "be at least 2", placement.size)
    limit(placement.shared_experts <= 4, "shared_expert_num", "be at most 4", placement.shared_experts)
    most = 8 if not placement.is_v2 else 12 if algorithm == "fullmesh_v2" else 16
    limit(choices <= most, "expert_ids", f"have at most {most} columns", choices)
    most_tokens = 256 if algorithm in ("fullmesh_v2", "hierarchy") else 512
    _limit_sizes(tokens, most_tokens, rows, range(1024, 8193) if placement.is_v2 else range(7168, 7169))


def _limit_buffer(ranks: Ranks, placement: Placement, tokens: int, choices: int, rows: Tensor, given: Given) -> None:
    """The formulas are those of upstream's pages for the default algorithms."""
    hidden, local, size = rows.shape[1], placement.experts_per_rank, placement.size
    if _is_hierarchical(given) or not placement.is_v2:
        return
    if runtime.chip().family is Family.A2:
        needed, configured = 2 * (tokens * size * min(local, choices) * hidden * 2 + (2 << 20)), None
    else:
        sent, returned = round_up(round_up(2 * hidden, 32) + 64, 512), round_up(2 * hidden, 512)
        needed = 2 * tokens * (local * size * sent + (choices + placement.shared_experts) * returned)
        configured = ranks.configured_buffer_mib
    text = str(configured or os.environ.get("HCCL_BUFFSIZE", "")).strip() or "200"
    if not text.isdecimal():
        raise SettingError(f"HCCL_BUFFSIZE is {text!r}. Use a whole number of MB, such as 512.")
    limit(
        int(text) << 20 >= needed, "HCCL_BUFFSIZE", f"be at least {round_up(needed, 1 << 20) >> 20} for this call", text
    )
