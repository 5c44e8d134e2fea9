"""What a rank does alone before and after an exchange of tokens: choosing replicas, and sorting what has arrived."""

import torch
from torch import Tensor

from torch_npu._card.chips import A2_AND_LATER, Family
from torch_npu._card.dtypes import FLOATS, HALF, INDICES
from torch_npu._card.errors import Code
from torch_npu._ops.call import FusedCall, leave_unwritten
from torch_npu._ops.checks import (
    HAS_PAGE_LIMITS,
    limit,
    limit_choice,
    limit_dtype,
    note,
    on_this_chip,
    require,
    require_choice,
    require_rank,
    require_shape,
    required,
)
from torch_npu._ops.moe import router
from torch_npu._ops.quant.codec import writable
from torch_npu._ops.quant.dtypes import FP4_KINDS, DType
from torch_npu._ops.registry import fused


@fused(
    "npu_moe_re_routing(Tensor tokens, Tensor expert_token_num_per_rank, *, Tensor? per_token_scales=None,"
    " int expert_token_num_type=1, int idx_type=0, int? tokens_dtype=None) -> (Tensor, Tensor, Tensor, Tensor)",
    chips=A2_AND_LATER,
    needs_values="counts that add up to the tokens",
)
class ReRouting(FusedCall):
    tokens: Tensor
    expert_token_num_per_rank: Tensor
    per_token_scales: Tensor | None
    expert_token_num_type: int
    idx_type: int
    tokens_dtype: int | None

    def check(self) -> None:
        tokens, counts, scales = self.tokens, self.expert_token_num_per_rank, self.per_token_scales
        for name, tensor in (("tokens", tokens), ("expert_token_num_per_rank", counts)):
            text = f"{name} dim should larger than 1" * (tensor.dim() < 2)
            require(tensor.dim() == 2, name, "have 2 dimensions", tensor.shape, upstream=text)
        if self.tokens_dtype is not None:
            text = (
                "The optional parameter tokens_dtype only supports hifloat8, float4_e2m1fn_x2, float4_e1m2fn_x2 or None"
            )
            fits = self.tokens_dtype in (DType.hifloat8, *FP4_KINDS)
            require(fits, "tokens_dtype", "be one of those", self.tokens_dtype, Code.VALUE, upstream=text)
            require(tokens.itemsize == 1, "tokens", "hold bytes when tokens_dtype is given", tokens.dtype)
        limit_dtype("expert_token_num_per_rank", counts, INDICES)
        require_choice("expert_token_num_type", self.expert_token_num_type, (0, 1))
        require_choice("idx_type", self.idx_type, (0, 1))
        if scales is not None:
            require(scales.shape[:1] == tokens.shape[:1], "per_token_scales", f"have {len(tokens)} rows", scales.shape)
        if HAS_PAGE_LIMITS.here:
            limit_dtype("tokens", tokens, (*HALF, torch.int8))
            limit(0 < tokens.shape[1] < 16384, "tokens", "have from 1 to 16383 columns", tokens.shape)
            limit_dtype("per_token_scales", scales, [torch.float32])
            limit_choice("expert_token_num_type", self.expert_token_num_type, [1], on_this_chip())
            limit_choice("idx_type", self.idx_type, [0], on_this_chip())

    def shapes(self) -> tuple[Tensor, ...]:
        tokens, counts, scales = self.tokens, self.expert_token_num_per_rank, self.per_token_scales
        return (
            tokens.new_empty(tokens.shape, dtype=tokens.dtype if self.tokens_dtype is None else torch.uint8),
            tokens.new_empty(tokens.shape[:1], dtype=torch.float32)
            if scales is None
            else scales.new_empty(scales.shape),
            tokens.new_empty(tokens.shape[:1], dtype=torch.int32),
            counts.new_empty(counts.shape[1]),
        )

    def compute(self) -> tuple[Tensor, ...]:
        name, counts, room = "expert_token_num_per_rank", self.expert_token_num_per_rank, len(self.tokens)
        router.require_within(name, counts, 0, room + 1)
        used = int(counts.sum())
        require(used <= room, name, f"add up to the {room} tokens", used)
        if used < room:
            note(f"{name} adds up to fewer tokens than there are. The card leaves the rest of the results unwritten.")
        order, totals = router.transposing_order(counts), counts.sum(0)
        tokens, scales, index, report = results = self.shapes()
        index[:used] = router.invert(order) if self.idx_type else order
        leave_unwritten(index[used:])
        for result, source in ((writable(tokens), self.tokens), (writable(scales), self.per_token_scales)):
            if source is not None:
                result[:used] = source.view(result.dtype)[order]
            leave_unwritten(result[0 if source is None else used :])
        report.copy_(totals if self.expert_token_num_type else totals.cumsum(0))
        return results


@fused(
    "npu_moe_update_expert(Tensor expert_ids, Tensor eplb_table, *, Tensor? expert_scales=None,"
    " Tensor? pruning_threshold=None, Tensor? active_mask=None, int local_rank_id=-1, int world_size=-1,"
    " int balance_mode=0) -> (Tensor, Tensor)",
    chips=(Family.A3, Family.A5),
    needs_values="expert ids and counts of replicas in range, and the order of active_mask",
)
class UpdateExpert(FusedCall):
    expert_ids: Tensor
    eplb_table: Tensor  # for each logical expert, how many replicas it has, and then their ids
    expert_scales: Tensor | None
    pruning_threshold: Tensor | None
    active_mask: Tensor | None
    local_rank_id: int
    world_size: int
    balance_mode: int

    def check(self) -> None:
        ids, table, size = self.expert_ids, self.eplb_table, self.world_size
        require_rank("expert_ids", ids, 2)
        require_rank("eplb_table", table, 2)
        limit_dtype("expert_ids", ids, INDICES)
        limit_dtype("eplb_table", table, [torch.int32])
        require_choice("balance_mode", self.balance_mode, (0, 1))
        require(table.shape[1] >= 2, "eplb_table", "have at least 2 columns", table.shape)
        (tokens, choices), most = ids.shape, min(16, len(table))
        if not self.balance_mode:
            require(0 <= self.local_rank_id < size, "local_rank_id", f"lie in [0, {size})", self.local_rank_id)
            limit(2 <= size <= 768, "world_size", "be from 2 to 768", size)
            limit(table.shape[1] <= size + 1, "eplb_table", f"have from 2 to {size + 1} columns", table.shape)
        limit(0 < len(table) <= 1024, "eplb_table", "have from 1 to 1024 rows", table.shape)
        limit(0 < choices <= most, "expert_ids", f"have from 1 to {most} columns", ids.shape)
        limit(0 < tokens <= 512 or not HAS_PAGE_LIMITS.here, "expert_ids", "have from 1 to 512 rows", ids.shape)
        is_paired = (self.expert_scales is None) == (self.pruning_threshold is None)
        require(is_paired, "expert_scales and pruning_threshold", "be given together", "one of them")
        if self.active_mask is not None:
            required("expert_scales", self.expert_scales, "with active_mask")
        require_shape("expert_scales", self.expert_scales, ids.shape)
        require_shape("pruning_threshold", self.pruning_threshold, (choices,), (1, choices))
        require_shape("active_mask", self.active_mask, (tokens,))
        limit_dtype("expert_scales", self.expert_scales, FLOATS)
        limit_dtype("pruning_threshold", self.pruning_threshold, [torch.float32])
        limit_dtype("active_mask", self.active_mask, [torch.bool])

    def shapes(self) -> tuple[Tensor, Tensor]:
        ids = self.expert_ids
        return ids.new_empty(ids.shape), ids.new_empty(ids.shape, dtype=torch.bool)

    def compute(self) -> tuple[Tensor, Tensor]:
        ids, table, (mapped, kept) = self.expert_ids.long(), self.eplb_table, self.shapes()
        router.require_within("expert_ids", self.expert_ids, 0, len(table))
        counts = table[ids, 0]
        router.require_within("eplb_table's counts", counts, 1, table.shape[1])
        if self.balance_mode:
            replica = torch.arange(len(ids))[:, None] % counts
        else:
            replica = self.local_rank_id // ((self.world_size + counts - 1) // counts)
        mapped.copy_(table[ids, replica + 1])
        if self.expert_scales is None or self.pruning_threshold is None:
            leave_unwritten(kept)
            return mapped, kept
        scales = self.expert_scales.float()
        kept.copy_(scales >= scales.sum(1, keepdim=True) * self.pruning_threshold)
        if self.active_mask is not None:
            kept &= router.active_tokens("active_mask", self.active_mask)[:, None]
        return mapped, kept
