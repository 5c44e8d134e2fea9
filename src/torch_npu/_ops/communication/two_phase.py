"""Dispatch and combine, each cut into a setup and a teardown. Only their shapes are public."""

import torch
from torch import Tensor

from torch_npu._card.units import ceil_div, round_up
from torch_npu._ops.checks import require, require_choice
from torch_npu._ops.communication.placement import ExpertCall
from torch_npu._ops.quant.dtypes import resolve, storage_dtype
from torch_npu._ops.registry import fused

_REASON = (
    "Upstream has no page for it, and the buffers that setup hands to teardown have a private layout."
    " Use npu_moe_distribute_dispatch_v2 and npu_moe_distribute_combine_v2."
)
_PER_GROUP, _MX = 3, 4


class _Phase(ExpertCall):
    comm_type: int
    quant_mode: int
    comm_quant_mode: int
    comm_cmd_info: Tensor

    def sizes(self, name: str, rows: Tensor) -> tuple[int, int, int]:
        """The tokens, their choices and the hidden size."""
        for argument, tensor in ((name, rows), ("expert_ids", self.expert_ids)):
            text = f"The dims of input {argument} should be 2 dimensional, but got {tensor.dim()}-dimensional."
            require(tensor.dim() == 2, argument, "have 2 dimensions", tensor.shape, upstream=text)
        size, rank, shared = self.ep_world_size, self.ep_rank_id, self.shared_expert_rank_num
        require(0 <= rank < size, "ep_rank_id", f"lie in [0, {size})", rank)
        require(0 <= shared <= size // 2, "shared_expert_rank_num", f"lie in [0, {size // 2}]", shared)
        return self.expert_ids.shape[0], self.expert_ids.shape[1], rows.shape[1]


@fused(
    "npu_moe_distribute_dispatch_setup(Tensor x, Tensor expert_ids, str group_ep, int ep_world_size, int ep_rank_id,"
    " int moe_expert_num, *, Tensor? scales=None, Tensor? x_active_mask=None, int expert_shard_type=0,"
    " int shared_expert_num=1, int shared_expert_rank_num=0, int quant_mode=0, int global_bs=0, int comm_type=0,"
    ' str comm_alg="", int? y_dtype=None) -> (Tensor, Tensor, Tensor)',
    refused=_REASON,
)
class DispatchSetup(_Phase):
    x: Tensor
    scales: Tensor | None
    y_dtype: int | None

    def shapes(self) -> tuple[Tensor, ...]:
        x, (tokens, choices, hidden) = self.x, self.sizes("x", self.x)
        require_choice("quant_mode", self.quant_mode, range(5))
        row_bytes = (
            2 * hidden,
            hidden,
            round_up(hidden, 32) + 4,
            round_up(hidden, 128) + 4 * ceil_div(hidden, 128),
            round_up(hidden, 256) + round_up(ceil_div(hidden, 32), 2),
        )[self.quant_mode]
        rows = tokens * (choices + self.shared_expert_num)
        width = round_up(row_bytes, 512) // (1 if self.quant_mode else 2)
        dtype = x.dtype if self.y_dtype is None else storage_dtype(resolve("y_dtype", self.y_dtype))
        counts = tokens * choices, (rows + self.ep_world_size * self.local_experts) * 16
        return x.new_empty((rows, width), dtype=dtype), *(x.new_empty(count, dtype=torch.int32) for count in counts)


@fused(
    "npu_moe_distribute_dispatch_teardown(Tensor x, Tensor y, Tensor expert_ids, Tensor comm_cmd_info, str group_ep,"
    " int ep_world_size, int ep_rank_id, int moe_expert_num, *, int expert_shard_type=0, int shared_expert_num=1,"
    " int shared_expert_rank_num=0, int quant_mode=0, int global_bs=0, int expert_token_nums_type=1, int comm_type=0,"
    ' str comm_alg="") -> (Tensor, Tensor, Tensor, Tensor)',
    refused=_REASON,
)
class DispatchTeardown(_Phase):
    x: Tensor
    y: Tensor
    expert_token_nums_type: int

    def shapes(self) -> tuple[Tensor, ...]:
        y, hidden, shared = self.y, self.sizes("x", self.x)[2], self.shared_expert_rank_num
        rows = self.all_tokens // shared if self.ep_rank_id < shared else self.capacity
        by_mode = {_PER_GROUP: [ceil_div(hidden, 128)], _MX: [round_up(ceil_div(hidden, 32), 2)]}
        groups = by_mode.get(self.quant_mode, [])
        return (
            y.new_empty((rows, hidden)),
            y.new_empty((rows, *groups), dtype=torch.float8_e8m0fnu if self.quant_mode == _MX else torch.float32),
            y.new_empty(rows * 128, dtype=torch.int32),
            y.new_empty(self.local_experts, dtype=torch.int64),
        )


@fused(
    "npu_moe_distribute_combine_setup(Tensor expand_x, Tensor expert_ids, Tensor assist_info_for_combine, str group_ep,"
    " int ep_world_size, int ep_rank_id, int moe_expert_num, *, int expert_shard_type=0, int shared_expert_num=1,"
    ' int shared_expert_rank_num=0, int global_bs=0, int comm_quant_mode=0, int comm_type=0, str comm_alg="")'
    " -> (Tensor, Tensor)",
    refused=_REASON,
)
class CombineSetup(_Phase):
    expand_x: Tensor
    assist_info_for_combine: Tensor

    def shapes(self) -> tuple[Tensor, Tensor]:
        x, hidden = self.expand_x, self.sizes("expand_x", self.expand_x)[2]
        width = round_up(round_up(hidden, 32) + 4 * ceil_div(hidden, 8), 512)
        commands = x.new_empty((x.shape[0] + self.ep_world_size) * 16, dtype=torch.int32)
        return x.new_empty((x.shape[0], width), dtype=torch.int8), commands


@fused(
    "npu_moe_distribute_combine_teardown(Tensor expand_x, Tensor quant_expand_x, Tensor expert_ids, Tensor expand_idx,"
    " Tensor expert_scales, Tensor comm_cmd_info, str group_ep, int ep_world_size, int ep_rank_id, int moe_expert_num,"
    " *, Tensor? x_active_mask=None, Tensor? shared_expert_x=None, int expert_shard_type=0, int shared_expert_num=1,"
    ' int shared_expert_rank_num=0, int global_bs=0, int comm_quant_mode=0, int comm_type=0, str comm_alg="")'
    " -> Tensor",
    refused=_REASON,
)
class CombineTeardown(_Phase):
    expand_x: Tensor
    quant_expand_x: Tensor
    expand_idx: Tensor
    expert_scales: Tensor

    def shapes(self) -> Tensor:
        tokens, _, hidden = self.sizes("expand_x", self.expand_x)
        return self.expand_x.new_empty((tokens, hidden))
