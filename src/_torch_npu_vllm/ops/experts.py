"""Choosing experts, and the first half of a quantised expert."""

import math
from collections.abc import Sequence
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_npu._card.dtypes import FLOATS
from torch_npu._ops.call import FusedCall, leave_unwritten
from torch_npu._ops.checks import limit_dtype, not_emulated, require, require_choice, require_rank, require_shape
from torch_npu._ops.grouped.groups import COUNTS, ENDS, check_group_list, read_groups
from torch_npu._ops.grouped.product import Scales, scaled_product, split_product
from torch_npu._ops.quant.codec import decode
from torch_npu._ops.quant.dtypes import DType
from torch_npu._ops.quant.scaling import quantize_rows
from torch_npu._ops.registry import fused

_SOFTMAX = 0


@fused(
    "moe_gating_top_k(Tensor x, int k, int k_group, int group_count, int group_select_mode, int renorm, int norm_type, "
    "bool out_flag, float routed_scaling_factor, float eps, Tensor? bias_opt=None) "
    "-> (Tensor y, Tensor expert_idx, Tensor out)",
    namespace="_C_ascend",
    on_host=False,
)
def moe_gating_top_k(
    x: Tensor,
    k: int,
    k_group: int,
    group_count: int,
    group_select_mode: int,
    renorm: int,
    norm_type: int,
    out_flag: bool,
    routed_scaling_factor: float,
    eps: float,
    bias_opt: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Upstream's op, which can also make the chosen softmax weights sum to 1."""
    limit_dtype("x", x, FLOATS)
    limit_dtype("bias_opt", bias_opt, [x.dtype])
    require_choice("renorm", renorm, (0, 1))
    weights, chosen, scores = torch.ops.npu.npu_moe_gating_top_k(
        x.float(),
        k,
        bias=None if bias_opt is None else bias_opt.float(),
        k_group=k_group,
        group_count=group_count,
        group_select_mode=group_select_mode,
        norm_type=norm_type,
        out_flag=out_flag,
        eps=eps,
    )
    if renorm and norm_type == _SOFTMAX:
        weights = weights / (weights.sum(1, keepdim=True) + eps)
    return (weights * routed_scaling_factor).to(x.dtype), chosen, scores


@fused(
    "npu_dequant_swiglu_quant(Tensor x, *, Tensor? weight_scale=None, Tensor? activation_scale=None, "
    "Tensor? bias=None, Tensor? quant_scale=None, Tensor? quant_offset=None, Tensor? group_index=None, "
    "bool activate_left=True, int quant_mode=0, int swiglu_mode=0, float clamp_limit=0.0, float glu_alpha=1.0, "
    "float glu_bias=0.0) -> (Tensor y, Tensor scale)",
    namespace="_C_ascend",
    on_host=False,
    missing=("activate_left=False with swiglu_mode=1",),
)
def npu_dequant_swiglu_quant(
    x: Tensor,
    *,
    weight_scale: Tensor | None,
    bias: Tensor | None,
    activate_left: bool,
    swiglu_mode: int,
    clamp_limit: float,
    **same: object,
) -> tuple[Tensor, Tensor]:
    """Upstream's op, except that mode 1 takes halves and not pairs, and that a limit of 0 is none."""
    require_choice("swiglu_mode", swiglu_mode, (0, 1))
    require(0 <= clamp_limit < math.inf, "clamp_limit", "be finite and not negative", clamp_limit)
    require(x.dim() > 1 and x.shape[-1] % 2 == 0, "x", "have 2 or more dimensions, the last of them even", x.shape)
    if swiglu_mode == 1:
        if not activate_left:
            not_emulated("activate_left=False with swiglu_mode=1")
        weight_scale, bias = (None if part is None else _as_pairs(part, x.shape[-1]) for part in (weight_scale, bias))
        x = _as_pairs(x, x.shape[-1])
    limit = clamp_limit or torch.finfo(torch.float32).max
    return torch.ops.npu.npu_dequant_swiglu_quant(
        x,
        weight_scale=weight_scale,
        bias=bias,
        activate_left=activate_left,
        swiglu_mode=swiglu_mode,
        clamp_limit=limit,
        **same,
    )


def _as_pairs(halves: Tensor, width: int) -> Tensor:
    return torch.stack(halves.chunk(2, -1), -1).flatten(-2) if halves.shape[-1:] == (width,) else halves


def _each_expert(given: Tensor | Sequence[Tensor], is_stacked: bool) -> Sequence[Tensor]:
    tensors = [given] if isinstance(given, Tensor) else given
    return tensors[0].unbind() if is_stacked else tensors


@fused(
    "grouped_matmul_swiglu_quant(Tensor x, Tensor weight, Tensor weight_scale, Tensor x_scale, Tensor group_list, *, "
    "Tensor? bias=None, Tensor? offset=None, float swiglu_limit=0.0) "
    "-> (Tensor output, Tensor output_scale, Tensor output_offset)",
    namespace="_C_ascend",
    missing=("offset",),
    needs_values="group_list within the rows",
)
@fused(
    "grouped_matmul_swiglu_quant_weight_nz(Tensor x, Tensor weight, Tensor weight_scale, Tensor x_scale, "
    "Tensor group_list, *, Tensor? bias=None, Tensor? offset=None, float swiglu_limit=0.0) "
    "-> (Tensor output, Tensor output_scale, Tensor output_offset)",
    namespace="_C_ascend",
    missing=("offset",),
    needs_values="group_list within the rows",
)
@fused(
    "grouped_matmul_swiglu_quant_weight_nz_tensor_list(Tensor x, Tensor[] weight, Tensor[] weight_scale, "
    "Tensor x_scale, Tensor group_list, *, Tensor? bias=None, Tensor? offset=None, float swiglu_limit=0.0) "
    "-> (Tensor output, Tensor output_scale, Tensor output_offset)",
    namespace="_C_ascend",
    missing=("offset",),
    needs_values="group_list within the rows",
)
class GroupedSwiglu(FusedCall):
    """int8 rows by int8 weights, or by int4 ones packed in int32, whose `bias` makes up for the split of each byte."""

    x: Tensor
    weight: Tensor | list[Tensor]
    weight_scale: Tensor | list[Tensor]
    x_scale: Tensor
    group_list: Tensor
    bias: Tensor | None
    swiglu_limit: float
    offset: Tensor | None = None
    group_list_type: int = ENDS

    @cached_property
    def is_stacked(self) -> bool:
        return isinstance(self.weight, Tensor) or self.weight[0].dim() == 3

    @cached_property
    def matrices(self) -> Sequence[Tensor]:
        return _each_expert(self.weight, self.is_stacked)

    @cached_property
    def scales(self) -> Sequence[Tensor]:
        return _each_expert(self.weight_scale, self.is_stacked)

    @cached_property
    def corrections(self) -> Sequence[Tensor]:
        return () if self.bias is None else self.bias.unbind()

    def check(self) -> None:
        x = self.x
        if self.offset is not None:
            not_emulated("offset")
        require_rank("x", x, 2)
        require(x.dtype is torch.int8, "x", "have dtype int8", x.dtype)
        require_shape("x_scale", self.x_scale, (len(x),), (len(x), 1))
        require(len(self.weight) and len(self.weight_scale), "weight and weight_scale", "hold an expert", "none")
        experts, first = len(self.matrices), self.matrices[0]
        require(first.dtype in (torch.int8, torch.int32), "weight", "have dtype int8 or int32", first.dtype)
        require(len(self.scales) == experts, "weight_scale", f"have {experts} experts", len(self.scales))
        require_rank("each expert's weight_scale", self.scales[0], 1, 2)
        is_packed, columns = first.dtype is torch.int32, self.scales[0].shape[-1]
        require(columns % 2 == 0, "weight_scale", "have an even number of columns", self.scales[0].shape)
        check_group_list(self.group_list, self.group_list_type, experts)
        for matrix, scale in zip(self.matrices, self.scales, strict=True):
            Scales(scale, self.x_scale).check(x.shape[0], x.shape[1], columns, DType.int8)
            require_shape("each expert's weight", matrix, (x.shape[1], columns // 8 if is_packed else columns))
        count = len(self.corrections)
        require(count == experts * is_packed, "the bias", "have a row for each int4 expert, and no other", count)
        for correction in self.corrections:
            require_shape("each expert's bias", correction, (columns,))

    def shapes(self) -> tuple[Tensor, ...]:
        scale = self.weight_scale if isinstance(self.weight_scale, Tensor) else self.weight_scale[0]
        rows, floats = self.x.shape[0], torch.float32
        codes = self.x.new_empty((rows, scale.shape[-1] // 2), dtype=torch.int8)
        return codes, self.x.new_empty(rows, dtype=floats), self.x.new_empty((), dtype=floats)

    def compute(self) -> tuple[Tensor, ...]:
        codes, scales, *_ = results = self.shapes()
        for result in results:
            leave_unwritten(result)
        for expert, start, end in read_groups(self.group_list, self.group_list_type, len(self.matrices), len(codes)):
            if start < end:
                gate, value = self.product(expert, slice(start, end)).chunk(2, 1)
                if (limit := self.swiglu_limit) > 0:
                    gate, value = gate.clamp(max=limit), value.clamp(-limit, limit)
                codes[start:end], scales[start:end] = quantize_rows(F.silu(gate).mul_(value))
        return results

    def product(self, expert: int, rows: slice) -> Tensor:
        x, matrix, scales = self.x[rows], self.matrices[expert], Scales(self.scales[expert], self.x_scale[rows])
        if not self.corrections:
            return scaled_product(x, matrix, scales)
        scales = scales._replace(bias=self.corrections[expert])
        return split_product(x, decode(matrix, DType.int4), scales, sums=torch.float32)


@fused(
    "grouped_matmul_swiglu_quant_v2(Tensor x, Tensor[] weight, Tensor[] weight_scale, Tensor x_scale, "
    "Tensor group_list, Tensor? smooth_scale=None, Tensor[]? weight_assist_matrix=None, Tensor? bias=None, "
    "int? dequant_mode=0, int? dequant_dtype=0, int? quant_mode=0, int? quant_dtype=0, bool transpose_weight=False, "
    "int group_list_type=0, int[2] tuning_config=[], float swiglu_limit=0.0) -> (Tensor output, Tensor output_scale)",
    namespace="_C_ascend",
    missing=("smooth_scale", "bias", "dequant_dtype", "quant_mode", "quant_dtype", "transpose_weight"),
    needs_values="group_list within the rows",
)
class GroupedSwigluV2(GroupedSwiglu):
    """The scales' shape says what `dequant_mode` does."""

    weight_assist_matrix: list[Tensor] | None

    @cached_property
    def corrections(self) -> Sequence[Tensor]:
        return _each_expert(self.weight_assist_matrix, self.is_stacked) if self.weight_assist_matrix else ()

    def check(self) -> None:
        for name in ("smooth_scale", "bias", "dequant_dtype", "quant_mode", "quant_dtype", "transpose_weight"):
            if isinstance(value := getattr(self, name), Tensor) or value:
                not_emulated(name)
        require_choice("group_list_type", self.group_list_type, (ENDS, COUNTS))
        super().check()

    def shapes(self) -> tuple[Tensor, ...]:
        return super().shapes()[:2]
