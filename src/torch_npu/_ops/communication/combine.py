"""Returns the experts' rows by the way that dispatch sent them, and sums each token's with its weights."""

from typing import Any

import torch
from torch import Tensor

from torch_npu._card.chips import A2_AND_LATER, Family
from torch_npu._card.dtypes import HALF
from torch_npu._ops.checks import (
    HAS_PAGE_LIMITS,
    limit,
    limit_dtype,
    not_emulated,
    require,
    require_choice,
    require_shape,
    required,
)
from torch_npu._ops.communication.expert_limits import EXPERT_IDS, TENSOR_PARALLEL, check_experts, require_matrices
from torch_npu._ops.communication.placement import ExpertCall, Routes
from torch_npu._ops.communication.ranks import Ranks
from torch_npu._ops.moe import router
from torch_npu._ops.norm.rms import rms_norm
from torch_npu._ops.registry import fused

_QUANTIZED_TRANSFER = "quantised communication (comm_quant_mode)"


class _Combining(ExpertCall):
    expand_x: Tensor
    ep_send_counts: Tensor
    expert_scales: Tensor
    tp_send_counts: Tensor | None
    expand_scales: Tensor | None
    comm_quant_mode: int
    # The v2 op calls it `assist_info_for_combine`.
    expand_idx: Tensor
    ori_x: Tensor | None = None
    const_expert_alpha_1: Tensor | None = None
    const_expert_alpha_2: Tensor | None = None
    const_expert_v: Tensor | None = None
    # These are reserved.
    activation_scale: Tensor | None = None
    weight_scale: Tensor | None = None
    group_list: Tensor | None = None
    out_dtype: int = 0
    group_list_type: int = 0

    def ordinals(self) -> tuple[str, Tensor]:
        return "expand_idx", self.expand_idx

    def _special_operands(self) -> list[tuple[str, Tensor, int]]:
        """What the copy and constant experts read, each with its name and its number of rows."""
        constants = self.const_expert_num
        operands = [
            ("ori_x", self.ori_x, len(self.expert_ids) if self.copy_expert_num or constants else 0),
            ("const_expert_alpha_1", self.const_expert_alpha_1, constants),
            ("const_expert_alpha_2", self.const_expert_alpha_2, constants),
            ("const_expert_v", self.const_expert_v, constants),
        ]
        return [(name, required(name, x, "for copy and const experts"), rows) for name, x, rows in operands if rows]

    def check(self) -> None:
        x, ids, counts, (name, ordinals) = self.expand_x, self.expert_ids, self.ep_send_counts, self.ordinals()
        require_matrices(self, "expand_x", x)
        check_experts(self, x)
        require(x.is_floating_point(), "expand_x", "be a float", x.dtype)
        limit_dtype("expand_x", x, HALF)
        require_shape("expert_scales", self.expert_scales, ids.shape)
        limit_dtype("expert_scales", self.expert_scales, [torch.float32])
        if HAS_PAGE_LIMITS.here:  # vllm-ascend passes 4 on the 950
            require_choice("comm_quant_mode", self.comm_quant_mode, (0, 2))
        if self.comm_quant_mode:
            not_emulated(_QUANTIZED_TRANSFER)
        for reserved in ("activation_scale", "weight_scale", "group_list", *["shared_expert_x"] * (not self.is_v2)):
            require(getattr(self, reserved) is None, reserved, "be None, since it is reserved", "a tensor")
        limit_dtype("ep_send_counts", counts, [torch.int32])
        is_whole = counts.numel() >= self.local_experts * self.ep_world_size
        require(is_whole, "ep_send_counts", "be dispatch's ep_recv_counts", counts.shape)
        limit_dtype(name, ordinals, [torch.int32])
        require(ordinals.numel() >= ids.numel(), name, "be what dispatch returned", ordinals.shape)
        if (shared := self.shared_expert_x) is not None:
            fits = shared.dim() in (2, 3) and shared.flatten(0, -2).shape == (len(ids), x.shape[1])
            require(fits, "shared_expert_x", f"have the result's {len(ids)} rows of {x.shape[1]}", shared.shape)
            limit_dtype("shared_expert_x", shared, [x.dtype])
        for name, operand, rows in self._special_operands():
            require_shape(name, operand, (rows, x.shape[1]))
            limit_dtype(name, operand, [x.dtype])

    def shapes(self) -> Any:
        require_matrices(self, "expand_x", self.expand_x)
        return self.expand_x.new_empty((self.expert_ids.shape[0], self.expand_x.shape[1]))

    def compute(self) -> Any:
        return self.total().to(self.expand_x.dtype)

    def total(self) -> Tensor:
        """In float32."""
        active = self.active_choices()
        routes, sent = self.routes(active), self._counts()
        places, ranks = self._places(routes), Ranks("group_ep", self.group_ep)
        by_rank = self.expand_x[router.transposing_order(sent)]
        rows = ranks.swap(by_rank, sent.sum(0).tolist(), routes.counts.sum(1).tolist())
        weights = torch.constant_pad_nd(self.expert_scales.float(), (self.shared_experts, 0), 1.0)
        total = router.combine(rows, places, weights.where(places >= 0, 0.0), torch.float32)
        if self.shared_expert_x is not None:
            total += self.shared_expert_x.flatten(0, -2)
        if operands := self._special_operands():
            total += self._special_experts(active, *(operand.float() for _, operand, _ in operands))
        return total

    def _counts(self) -> Tensor:
        """The rows that each expert here has for each rank."""
        totals = self.ep_send_counts.flatten()[: self.local_experts * self.ep_world_size].long()
        counts, rows = totals.diff(prepend=totals.new_zeros(1)), len(self.expand_x)
        needed = f"be dispatch's ep_recv_counts, rising to at most {rows}"
        require(counts.min() >= 0 and totals[-1] <= rows, "ep_send_counts", needed, totals.tolist())
        return counts.view(self.local_experts, self.ep_world_size)

    def _places(self, routes: Routes) -> Tensor:
        """For each visit, its row among those that come back, or -1."""
        (name, ordinals), visited = self.ordinals(), routes.slots >= 0
        shared, chosen = visited.tensor_split([self.shared_experts], 1)
        within = torch.cat([shared.cumsum(0) - 1, ordinals.flatten()[: chosen.numel()].view(chosen.shape).long()], 1)
        fits = (within >= 0) & (within < routes.counts.flatten()[routes.slots])
        require(fits[visited].all(), name, "be what dispatch returned for these expert_ids", "a place that no row has")
        return (routes.starts() + within).where(visited, -1)

    def _special_experts(self, active: Tensor, x: Tensor, *constants: Tensor) -> Tensor:
        copies, weights = self.copy_expert_num, self.expert_scales.float()
        index = self.expert_ids.long() - self.moe_expert_num - self.zero_expert_num
        added = x * weights.where(active & (index >= 0) & (index < copies), 0.0).sum(1, keepdim=True)
        if constants:
            alpha_1, alpha_2, v = constants
            shares = x.new_zeros((len(x), len(v)))
            shares.scatter_add_(
                1, (index - copies).clamp(0, len(v) - 1), weights.where(active & (index >= copies), 0.0)
            )
            added += x * (shares @ alpha_1) + shares @ (alpha_2 * v)
        return added


@fused(
    "npu_moe_distribute_combine(Tensor expand_x, Tensor expert_ids, Tensor expand_idx, Tensor ep_send_counts,"
    " Tensor expert_scales, str group_ep, int ep_world_size, int ep_rank_id, int moe_expert_num, *,"
    " Tensor? tp_send_counts=None, Tensor? x_active_mask=None, Tensor? activation_scale=None,"
    " Tensor? weight_scale=None, Tensor? group_list=None, Tensor? expand_scales=None, Tensor? shared_expert_x=None,"
    ' str group_tp="", int tp_world_size=0, int tp_rank_id=0, int expert_shard_type=0, int shared_expert_num=1,'
    " int shared_expert_rank_num=0, int global_bs=0, int out_dtype=0, int comm_quant_mode=0, int group_list_type=0)"
    " -> Tensor",
    chips=A2_AND_LATER,
    missing=(TENSOR_PARALLEL, _QUANTIZED_TRANSFER),
    needs_values=EXPERT_IDS,
)
class Combine(_Combining):
    is_v2 = False


@fused(
    "npu_moe_distribute_combine_v2(Tensor expand_x, Tensor expert_ids, Tensor assist_info_for_combine,"
    " Tensor ep_send_counts, Tensor expert_scales, str group_ep, int ep_world_size, int ep_rank_id,"
    " int moe_expert_num, *, Tensor? tp_send_counts=None, Tensor? x_active_mask=None, Tensor? expand_scales=None,"
    " Tensor? shared_expert_x=None, Tensor? elastic_info=None, Tensor? ori_x=None, Tensor? const_expert_alpha_1=None,"
    " Tensor? const_expert_alpha_2=None, Tensor? const_expert_v=None, Tensor? performance_info=None,"
    ' str group_tp="", int tp_world_size=0, int tp_rank_id=0, int expert_shard_type=0, int shared_expert_num=1,'
    ' int shared_expert_rank_num=0, int global_bs=0, int comm_quant_mode=0, str comm_alg="", int zero_expert_num=0,'
    " int copy_expert_num=0, int const_expert_num=0) -> Tensor",
    chips=A2_AND_LATER,
    missing=(TENSOR_PARALLEL, _QUANTIZED_TRANSFER, "elastic_info"),
    needs_values=EXPERT_IDS,
)
class CombineV2(_Combining):
    assist_info_for_combine: Tensor

    def ordinals(self) -> tuple[str, Tensor]:
        return "assist_info_for_combine", self.assist_info_for_combine


@fused(
    "npu_moe_distribute_combine_add_rms_norm(Tensor expand_x, Tensor expert_ids, Tensor expand_idx,"
    " Tensor ep_send_counts, Tensor expert_scales, Tensor residual_x, Tensor gamma, str group_ep, int ep_world_size,"
    " int ep_rank_id, int moe_expert_num, *, Tensor? tp_send_counts=None, Tensor? x_active_mask=None,"
    " Tensor? activation_scale=None, Tensor? weight_scale=None, Tensor? group_list=None, Tensor? expand_scales=None,"
    " Tensor? shared_expert_x=None, Tensor? elastic_info=None, Tensor? ori_x=None, Tensor? const_expert_alpha_1=None,"
    ' Tensor? const_expert_alpha_2=None, Tensor? const_expert_v=None, str group_tp="", int tp_world_size=0,'
    " int tp_rank_id=0, int expert_shard_type=0, int shared_expert_num=1, int shared_expert_rank_num=0,"
    ' int global_bs=0, int out_dtype=0, int comm_quant_mode=0, int group_list_type=0, str comm_alg="",'
    " float norm_eps=1e-06, int zero_expert_num=0, int copy_expert_num=0, int const_expert_num=0)"
    " -> (Tensor, Tensor, Tensor)",
    chips=(Family.A3, Family.A5),
    missing=(TENSOR_PARALLEL, _QUANTIZED_TRANSFER, "elastic_info"),
    needs_values=EXPERT_IDS,
)
class CombineAddRmsNorm(_Combining):
    residual_x: Tensor
    gamma: Tensor
    norm_eps: float

    def check(self) -> None:
        super().check()
        (tokens, choices), hidden = self.expert_ids.shape, self.expand_x.shape[1]
        require_shape("residual_x", self.residual_x, (tokens, 1, hidden))
        require_shape("gamma", self.gamma, (hidden,))
        if HAS_PAGE_LIMITS.here:
            limit(choices <= 8, "expert_ids", "have at most 8 columns", self.expert_ids.shape)
            for name, tensor in (("expand_x", self.expand_x), ("residual_x", self.residual_x), ("gamma", self.gamma)):
                limit_dtype(name, tensor, [torch.bfloat16])

    def shapes(self) -> tuple[Tensor, ...]:
        x, (tokens, hidden) = self.residual_x, super().shapes().shape
        rstd = x.new_empty((tokens, 1, 1), dtype=torch.float32)
        return x.new_empty((tokens, 1, hidden)), rstd, x.new_empty((tokens, 1, hidden))

    def compute(self) -> tuple[Tensor, ...]:
        total, dtype = self.total()[:, None] + self.residual_x, self.residual_x.dtype
        y, rstd = rms_norm(total, self.gamma, self.norm_eps)
        return y.to(dtype), rstd, total.to(dtype)
