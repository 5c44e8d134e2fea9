"""What each chip demands of an expert-parallel dispatch or combine."""

import os

import torch
from torch import Tensor

from torch_npu._card import runtime
from torch_npu._card.chips import A2_A3, Family
from torch_npu._card.settings import SettingError
from torch_npu._card.units import round_up
from torch_npu._ops.checks import limit, limit_dtype, not_emulated, require, require_integers, require_rank
from torch_npu._ops.communication.placement import Given, Placement
from torch_npu._ops.communication.ranks import Ranks

TENSOR_PARALLEL = "tp_world_size above 1"
UNSUPPORTED_TENSORS = ("elastic_info", "performance_info")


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
