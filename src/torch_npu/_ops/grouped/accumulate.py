"""Adding each expert's weight gradient to a float32 total. The groups split the terms of the sum."""

import torch
from torch import Tensor

from torch_npu._aten import wide
from torch_npu._card.chips import A2_AND_LATER, ONLY_950
from torch_npu._card.dtypes import HALF
from torch_npu._card.errors import Code
from torch_npu._card.per_chip import PerChip
from torch_npu._ops.call import FusedCall
from torch_npu._ops.checks import limit_dtype, note, require, require_choice, require_rank, require_shape
from torch_npu._ops.grouped.groups import COUNTS, ENDS, GROUPS_FIT, check_group_list, read_groups
from torch_npu._ops.grouped.product import block_of_terms, scaled_product, scales_of_terms
from torch_npu._ops.quant.codec import decode
from torch_npu._ops.quant.dtypes import BYTE_FLOAT_KINDS, FP8_KINDS, DType, kind_of, limit_kind, require_kind
from torch_npu._ops.registry import fused

_READS_GROUP_LIST_TYPE = PerChip(False, A5=True)


class _Accumulation(FusedCall):
    input: Tensor

    def add_to(self, total: Tensor) -> None:
        raise NotImplementedError

    def shapes(self) -> Tensor | None:
        return self.input.new_empty(self.input.shape)

    def compute(self) -> Tensor | None:
        total = self.input.clone(memory_format=torch.contiguous_format)
        self.add_to(total)
        return total


class _InPlace(_Accumulation):
    def shapes(self) -> None:
        return None

    def compute(self) -> None:
        self.add_to(self.input)


@fused(
    "npu_grouped_matmul_add(Tensor self, Tensor x, Tensor weight, Tensor group_list, *, bool transpose_x=True, "
    "bool transpose_weight=False, int group_type=2, int? group_list_type=0) -> Tensor",
    chips=A2_AND_LATER,
    needs_values=GROUPS_FIT,
)
class GroupedMatmulAdd(_Accumulation):
    x: Tensor
    weight: Tensor
    group_list: Tensor
    transpose_x: bool
    transpose_weight: bool
    group_type: int
    group_list_type: int | None

    def check(self) -> None:
        x, weight = self.x, self.weight
        require_choice("group_type", self.group_type, (2,))
        require_choice("transpose_x", self.transpose_x, (True,))
        require_choice("transpose_weight", self.transpose_weight, (False,))
        require_choice("group_list_type", self.group_list_type or ENDS, (ENDS, COUNTS))
        require_rank("x", x, 2)
        require_shape("weight", weight, (len(x), *weight.shape[-1:]))
        limit_dtype("x", x, HALF)
        limit_dtype("weight", weight, (x.dtype,))
        limit_dtype("self", self.input, (torch.float32,))
        if self.group_list_type and not _READS_GROUP_LIST_TYPE.here:
            note(
                "Before the 950, group_list_type is ignored and group_list is read as running totals.",
                "Pass group_list.cumsum(0).",
                source="upstream's op_plugin/ops/opapi/GroupedMatmulAddNpuOpApi.cpp",
            )
        check_group_list(self.group_list, ENDS, None)
        groups, m, n = len(self.group_list), x.shape[1], weight.shape[1]
        require_shape("self", self.input, (groups, m, n), (groups * m, n))

    def add_to(self, total: Tensor) -> None:
        x, weight, count = self.x, self.weight, len(self.group_list)
        style = self.group_list_type if _READS_GROUP_LIST_TYPE.here else ENDS
        groups = read_groups(self.group_list, style, count, len(x))
        for group, out in zip(groups, total.view(count, x.shape[1], weight.shape[1]), strict=True):
            if group.start < group.end:
                out += wide.matmul(x[group.span].t(), weight[group.span], torch.float32)


@fused(
    "npu_grouped_matmul_add_(Tensor(a!) self, Tensor x, Tensor weight, Tensor group_list, *, bool transpose_x=True, "
    "bool transpose_weight=False, int group_type=2, int? group_list_type=0) -> Tensor(a!)",
    writes=("self",),
    chips=A2_AND_LATER,
    needs_values=GROUPS_FIT,
)
class GroupedMatmulAddInPlace(GroupedMatmulAdd, _InPlace):
    pass


@fused(
    "npu_add_quant_gmm(Tensor self, Tensor x1, Tensor x2, Tensor x2_scale, Tensor group_list, *, Tensor? x1_scale=None,"
    " int? group_list_type=0, int[]? group_sizes=None, int? x1_dtype=None, int? x2_dtype=None,"
    " int? x1_scale_dtype=None, int? x2_scale_dtype=None) -> Tensor",
    chips=ONLY_950,
    needs_values=GROUPS_FIT,
)
class AddQuantGmm(_Accumulation):
    x1: Tensor
    x2: Tensor
    x2_scale: Tensor
    group_list: Tensor
    x1_scale: Tensor | None
    group_list_type: int | None
    group_sizes: list[int] | None
    x1_dtype: int | None
    x2_dtype: int | None
    x1_scale_dtype: int | None
    x2_scale_dtype: int | None

    @property
    def kinds(self) -> dict[str, DType]:
        return {"x1": kind_of("x1", self.x1, self.x1_dtype), "x2": kind_of("x2", self.x2, self.x2_dtype)}

    def block(self) -> int:
        return block_of_terms(
            (len(self.x1), len(self.x2), self.x2.shape[1]), self.x2_scale, self.x1_scale, len(self.input)
        )

    def check(self) -> None:
        x1, x2, text = self.x1, self.x2, "group_sizes is not supported currently. "
        require(self.group_sizes is None, "group_sizes", "be None", self.group_sizes, Code.VALUE, upstream=text)
        require_choice("group_list_type", self.group_list_type or ENDS, (ENDS, COUNTS))
        require_rank("x1", x1, 2)
        require_shape("x2", x2, (x1.shape[1], *x2.shape[-1:]))
        limit_dtype("self", self.input, (torch.float32,))
        scale_kind = kind_of("x2_scale", self.x2_scale, self.x2_scale_dtype)
        require_kind("x2_scale", scale_kind, (DType.float32, DType.float8_e8m0fnu))
        if self.x1_scale is not None:
            require_kind("x1_scale", kind_of("x1_scale", self.x1_scale, self.x1_scale_dtype), (scale_kind,))
        for argument, kind in self.kinds.items():
            require_kind(argument, kind, BYTE_FLOAT_KINDS)
            kinds = (DType.hifloat8,) if scale_kind is DType.float32 else FP8_KINDS
            limit_kind(argument, kind, kinds, f"with {scale_kind} scales")
        check_group_list(self.group_list, self.group_list_type, None)
        require_shape("self", self.input, (len(self.group_list), len(x1), x2.shape[1]))
        self.block()

    def add_to(self, total: Tensor) -> None:
        x1, x2, block = decode(self.x1, self.kinds["x1"]), decode(self.x2, self.kinds["x2"]), self.block()
        groups = read_groups(self.group_list, self.group_list_type, len(total), len(x2))
        for group, out in zip(groups, total, strict=True):
            if group.start < group.end:
                scales = scales_of_terms(self.x2_scale, self.x1_scale, group, block)
                out += scaled_product(x1[:, group.span], x2[group.span], scales)


@fused(
    "npu_add_quant_gmm_(Tensor(a!) self, Tensor x1, Tensor x2, Tensor x2_scale, Tensor group_list, *,"
    " Tensor? x1_scale=None, int? group_list_type=0, int[]? group_sizes=None, int? x1_dtype=None, int? x2_dtype=None,"
    " int? x1_scale_dtype=None, int? x2_scale_dtype=None) -> Tensor(a!)",
    writes=("self",),
    chips=ONLY_950,
    needs_values=GROUPS_FIT,
)
class AddQuantGmmInPlace(AddQuantGmm, _InPlace):
    pass
