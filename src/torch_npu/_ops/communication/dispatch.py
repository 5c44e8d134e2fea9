"""Sends each token to the ranks of its experts. It arrives sorted by expert, then by sender, then by token."""

import torch
from torch import Tensor

from torch_npu._card.chips import A2_AND_LATER
from torch_npu._card.dtypes import HALF
from torch_npu._card.per_chip import PerChip
from torch_npu._card.units import ceil_div, round_up
from torch_npu._ops.call import leave_unwritten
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
from torch_npu._ops.communication.placement import ExpertCall
from torch_npu._ops.communication.ranks import Ranks
from torch_npu._ops.moe.router import invert, take, transposing_order
from torch_npu._ops.quant.codec import writable
from torch_npu._ops.quant.dtypes import FP4_KINDS, resolve, storage_dtype
from torch_npu._ops.quant.scaling import quantize_rows
from torch_npu._ops.registry import fused

_OTHER_QUANTIZERS = "quantisation other than per token to int8 (quant_mode 1, 3, 4 and 5, y_dtype)"
_PER_TOKEN, _PER_GROUP, _MX_MODES = 2, 3, (4, 5)
_RANKS_PER_SERVER = 8
_QUANT_MODES = PerChip([0, _PER_TOKEN], A5=[*range(6)])
_V2_COUNTS_BY_SERVER = PerChip(True, A5=False)


@fused(
    "npu_moe_distribute_dispatch_v2(Tensor x, Tensor expert_ids, str group_ep, int ep_world_size, int ep_rank_id,"
    " int moe_expert_num, *, Tensor? scales=None, Tensor? x_active_mask=None, Tensor? expert_scales=None,"
    ' Tensor? elastic_info=None, Tensor? performance_info=None, str group_tp="", int tp_world_size=0,'
    " int tp_rank_id=0, int expert_shard_type=0, int shared_expert_num=1, int shared_expert_rank_num=0,"
    ' int quant_mode=0, int global_bs=0, int expert_token_nums_type=1, str comm_alg="", int zero_expert_num=0,'
    " int copy_expert_num=0, int const_expert_num=0, int? y_dtype=None, int? x_dtype=None, int? scales_dtype=None)"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    chips=A2_AND_LATER,
    missing=(TENSOR_PARALLEL, _OTHER_QUANTIZERS, "elastic_info"),
    needs_values=EXPERT_IDS,
)
class DispatchV2(ExpertCall):
    x: Tensor
    scales: Tensor | None
    expert_scales: Tensor | None
    quant_mode: int
    expert_token_nums_type: int
    y_dtype: int | None = None
    x_dtype: int | None = None
    scales_dtype: int | None = None

    def _dtype(self) -> torch.dtype:
        if self.y_dtype is not None:
            return storage_dtype(resolve("y_dtype", self.y_dtype))
        return torch.int8 if self.quant_mode else self.x.dtype

    def _empty_scales(self, rows: int) -> Tensor:
        x, mode = self.x, self.quant_mode
        if self.scales is not None and not mode:
            return self.scales.new_empty((rows, *self.scales.shape[1:]))
        if mode in _MX_MODES:
            return x.new_empty((rows, round_up(ceil_div(x.shape[1], 32), 2)), dtype=torch.uint8)
        return x.new_empty((rows, ceil_div(x.shape[1], 128)) if mode == _PER_GROUP else rows, dtype=torch.float32)

    def check(self) -> None:
        x, scales, mode, style = self.x, self.scales, self.quant_mode, self.expert_token_nums_type
        require_matrices(self, "x", x)
        check_experts(self, x)
        text = "The expert_token_nums_type should be 0 or 1."
        require(style in (0, 1), "expert_token_nums_type", "be 0 or 1", style, upstream=text)
        require_choice("quant_mode", mode, _QUANT_MODES.here)
        ids = self.expert_ids
        require(len(ids) == len(x), "expert_ids", f"have a row for each of the {len(x)} tokens", ids.shape)
        require_shape("expert_scales", self.expert_scales, ids.shape)
        limit_dtype("expert_scales", self.expert_scales, [torch.float32])
        if mode not in (0, _PER_TOKEN) or self._dtype() != (torch.int8 if mode else x.dtype):
            not_emulated(_OTHER_QUANTIZERS)
        if mode or not self.is_v2 or (x.is_floating_point() and x.itemsize > 1):
            limit_dtype("x", x, HALF)
            require(mode or scales is None, "scales", "be None without quantisation", "a tensor")
            require_shape("scales", scales, (self.shared_experts + self.moe_expert_num, x.shape[1]))
            limit_dtype("scales", scales, [torch.float32])
            return
        # Tokens that are already quantised travel as they are, with their scales.
        scales = required("scales", scales, "with a quantised x")
        require(
            scales.shape[:1] == x.shape[:1], "scales", "have an entry for each token of a quantised x", scales.shape
        )
        if HAS_PAGE_LIMITS.here:
            limit_dtype("x", x, (*HALF, torch.int32))
            limit(scales.dim() == 1 and scales.dtype is torch.float32, "scales", "be a float32 vector", scales.shape)

    def shapes(self) -> tuple[Tensor, ...]:
        self.check_placement()
        require_matrices(self, "x", x := self.x)
        choices, copies, size = self.expert_ids.shape[1], max(self.tp_world_size, 1), self.ep_world_size
        rows, counts = self.capacity * copies, size * self.local_experts * copies
        if self.expert_scales is not None and (not self.is_v2 or _V2_COUNTS_BY_SERVER.here):
            counts += 2 * self.all_tokens * choices * (size // _RANKS_PER_SERVER)
        ordinals = max(x.shape[0] * choices, self.capacity * 128 * self.is_v2)
        is_packed = self.y_dtype in FP4_KINDS and self.scales is None
        return (
            x.new_empty((rows, x.shape[1] // (1 + is_packed)), dtype=self._dtype()),
            self._empty_scales(rows),
            x.new_empty(ordinals, dtype=torch.int32),
            x.new_empty(self.local_experts, dtype=torch.int64),
            x.new_empty(counts, dtype=torch.int32),
            x.new_empty(self.tp_world_size, dtype=torch.int32),
            x.new_empty(self.capacity, dtype=torch.float32),
        )

    def compute(self) -> tuple[Tensor, ...]:
        x, ids, shared, ranks = self.x, self.expert_ids, self.shared_experts, Ranks("group_ep", self.group_ep)
        results = self.shapes()
        expand_x, dynamic_scales, ordinals, token_counts, recv_counts, tp_counts, expand_scales = results
        for private in (ordinals, recv_counts, tp_counts):
            private.zero_()

        routes = self.routes(self.active_choices())
        slots, visits = routes.slots.flatten(), routes.slots.shape[1]
        order = slots.argsort(stable=True)
        absent = len(slots) - int(routes.counts.sum())
        among_equals = (invert(order).view_as(routes.slots) - absent - routes.starts()).where(routes.slots >= 0, 0)
        ordinals[: ids.numel()] = among_equals[:, shared:].flatten()
        order = order[absent:]

        received = _exchange_counts(ranks, routes.counts, len(x), self.global_bs)
        by_expert = transposing_order(received)

        def deliver(rows: Tensor | None, destination: Tensor) -> None:
            count, room = 0 if rows is None else len(by_expert), len(destination)
            if rows is not None:
                arrived = ranks.swap(rows, routes.counts.sum(1).tolist(), received.sum(1).tolist())
                require(count <= room, "expert_ids", f"send a rank at most {room} rows", count)
                destination[:count] = take(arrived, by_expert)
            leave_unwritten(writable(destination)[count:])

        tokens, scales = order // visits, self.scales
        rows, row_scales = take(x, tokens), None if scales is None or self.quant_mode else take(scales, tokens)
        if self.quant_mode:
            if scales is not None:
                experts = torch.cat([torch.arange(shared).expand(len(x), -1), ids + shared], 1)
                rows = rows * scales[experts.flatten()[order]].float()
            rows, row_scales = quantize_rows(rows)
        deliver(rows, expand_x)
        deliver(row_scales, dynamic_scales)
        weights = self.expert_scales
        if weights is not None:
            weights = torch.constant_pad_nd(weights.float(), (shared, 0), 1.0).flatten()[order]
        deliver(weights, expand_scales)

        local = received.T[: self.local_experts]
        token_counts.copy_(local.sum(1) if self.expert_token_nums_type else local.sum(1).cumsum(0))
        recv_counts[: local.numel()] = local.flatten().cumsum(0)
        return results


@fused(
    "npu_moe_distribute_dispatch(Tensor x, Tensor expert_ids, str group_ep, int ep_world_size, int ep_rank_id,"
    " int moe_expert_num, *, Tensor? scales=None, Tensor? x_active_mask=None, Tensor? expert_scales=None,"
    ' str group_tp="", int tp_world_size=0, int tp_rank_id=0, int expert_shard_type=0, int shared_expert_num=1,'
    " int shared_expert_rank_num=0, int quant_mode=0, int global_bs=0, int expert_token_nums_type=1)"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    chips=A2_AND_LATER,
    missing=(TENSOR_PARALLEL, _OTHER_QUANTIZERS),
    needs_values=EXPERT_IDS,
)
class Dispatch(DispatchV2):
    is_v2 = False


def _exchange_counts(ranks: Ranks, sent: Tensor, tokens: int, global_bs: int) -> Tensor:
    """How many rows each rank sends to each expert here. All ranks learn if one has more tokens than was promised."""
    table = ranks.gather(torch.cat([torch.tensor([tokens, global_bs]), sent.flatten()]))
    batches, promises = table[:, 0].tolist(), table[:, 1].tolist()
    require(len(set(promises)) == 1, "global_bs", "be the same on all ranks", promises)
    fits = global_bs >= max(batches) * ranks.size if global_bs else len(set(batches)) == 1
    require(fits, "global_bs", f"be {max(batches) * ranks.size} or more for ranks with {batches} tokens", global_bs)
    return table[:, 2:].unflatten(1, sent.shape)[:, ranks.rank]
