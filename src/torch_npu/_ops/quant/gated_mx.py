"""SwiGLU, or its gradient, then MX quantisation. Nothing is rounded between the two."""

import itertools
from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from torch_npu._card.chips import ONLY_950
from torch_npu._card.dtypes import HALF
from torch_npu._ops.call import leave_unwritten
from torch_npu._ops.checks import (
    limit,
    limit_dtype,
    limit_rank,
    not_emulated,
    require,
    require_choice,
    require_rank,
    require_shape,
)
from torch_npu._ops.quant.codec import require_packable
from torch_npu._ops.quant.dtypes import FP8_KINDS
from torch_npu._ops.quant.glu import activate, check_clamped_glu, group_counts, halved, swiglu_gradient
from torch_npu._ops.quant.limits import check_group_index
from torch_npu._ops.quant.microscaling import MxCall
from torch_npu._ops.registry import fused

_NEEDS_VALUES = "that group_index counts no more rows than there are"
_GROUPED_ROW_HALVES = "group_index with an activate_dim that is not the last"


class _GatedMx(MxCall):
    x: Tensor
    group_index: Tensor | None
    activate_left: bool
    group_mode: int = 1

    def check_groups(self, *, runs_down: bool) -> None:
        limit_dtype("x", self.x, HALF)
        limit_rank("x", self.x, 7)
        if self.group_index is not None:
            check_group_index("group_index", self.group_index, torch.int64)
            if runs_down:
                require_rank("x", self.x, 2)

    def empty(self, shape: Sequence[int], axis: int) -> tuple[Tensor, Tensor]:
        if self.group_index is None or axis in (-1, len(shape) - 1):
            return self.recipe.empty(self.x, shape, axis)
        return self.recipe.empty_by_groups(self.x, shape, self.group_index.shape[0])

    def quantized(self, y: Tensor, axis: int) -> tuple[Tensor, Tensor]:
        if self.group_index is None:
            return self.recipe.apply(y, axis)
        counts = group_counts(self.group_index, y.shape[:-1].numel(), is_cumulative=self.group_mode == 1)
        if axis not in (-1, y.dim() - 1):
            return self.recipe.apply_by_groups(y, list(itertools.accumulate(counts)))
        results = self.recipe.apply(y)
        for result in results:
            leave_unwritten(result.view(torch.uint8).flatten(0, y.dim() - 2)[sum(counts) :])
        return results


@fused(
    "npu_swiglu_mx_quant(Tensor x, *, Tensor? group_index=None, int activate_dim=-1, bool activate_left=False,"
    " int swiglu_mode=0, float clamp_limit=7.0, float glu_alpha=1.702, float glu_bias=1.0, int group_mode=0,"
    ' int axis=-1, int dst_type=296, str round_mode="rint", int scale_alg=0, float max_dtype_value=0)'
    " -> (Tensor, Tensor)",
    chips=ONLY_950,
    missing=(_GROUPED_ROW_HALVES,),
    needs_values=_NEEDS_VALUES,
)
class SwigluMxQuant(_GatedMx):
    activate_dim: int
    swiglu_mode: int
    clamp_limit: float
    glu_alpha: float
    glu_bias: float
    axis: int
    max_dtype_value: float  # reserved

    @cached_property
    def dims(self) -> tuple[int, int]:
        """The dimension to halve, and the one to quantise along."""
        rank = self.x.dim()
        require(rank > 1, "x", "have 2 or more dimensions", self.x.shape, upstream="x dim should larger than 1")
        for name, upstream_name, dim in (
            ("activate_dim", "activate_dim", self.activate_dim),
            ("axis", "quant_dim", self.axis),
        ):
            text = f"{upstream_name} should be in range [0, x.dim()-1]"
            require(-rank <= dim < rank, name, "be a dimension of x", dim, upstream=text)
        return self.activate_dim % rank, self.axis % rank

    def check(self) -> None:
        x, (dim, axis), mode, last = self.x, self.dims, self.swiglu_mode, self.x.dim() - 1
        text = f"swiglu_mode only support 0 or 1, but got {mode}"
        require(mode in (0, 1), "swiglu_mode", "be 0 or 1", mode, upstream=text)
        check_clamped_glu(self.clamp_limit, self.glu_alpha, self.glu_bias)
        require_choice("group_mode", self.group_mode, (0, 1))
        require(x.shape[dim] % 2 == 0, "x", f"have an even size in dimension {dim}", x.shape)
        text = "Y last dim should be even when type of y is float4_e1m2 or float4_e2m1"
        require_packable(halved(x, dim), self.recipe.kind, text)
        self.recipe.check(round_up_for=FP8_KINDS)
        limit(min(dim, axis) >= last - 1, "activate_dim and axis", "be one of the last two dimensions", [dim, axis])
        limit(dim == last or mode == 0, "swiglu_mode", "be 0 unless activate_dim is the last dimension", mode)
        self.check_groups(runs_down=axis != last)
        if self.group_index is not None:
            limit(len(self.group_index) <= 256, "group_index", "have at most 256 groups", len(self.group_index))
            if dim != last:
                not_emulated(_GROUPED_ROW_HALVES)

    def shapes(self) -> tuple[Tensor, Tensor]:
        return self.empty(halved(self.x, self.dims[0]), self.dims[1])

    def compute(self) -> tuple[Tensor, Tensor]:
        (dim, axis), glu = self.dims, (self.swiglu_mode, self.clamp_limit, self.glu_alpha, self.glu_bias)
        return self.quantized(activate(self.x.float(), dim, self.activate_left, *glu), axis)


@fused(
    "npu_swiglu_mx_quant_with_dual_axis(Tensor x, *, Tensor? group_index=None, bool activate_left=True,"
    ' str round_mode="rint", int scale_alg=1, int dst_type=24, float dst_type_max=0)'
    " -> (Tensor, Tensor, Tensor, Tensor)",
    chips=ONLY_950,
    needs_values=_NEEDS_VALUES,
)
class SwigluMxQuantWithDualAxis(_GatedMx):
    """`group_index` holds running totals."""

    def result_shape(self) -> Sequence[int]:
        return halved(self.x)

    def values(self) -> Tensor:
        return activate(self.x.float(), -1, self.activate_left)

    def check_sizes(self) -> None:
        text = "The last dim of input must be divisible by 2"
        require(self.x.shape[-1] % 2 == 0, "x", "have an even last dimension", self.x.shape, upstream=text)
        text = "The last dim of y must be divisible by 2 if y dtype is float4_e2m1 or float4_e1m2"
        require_packable(self.result_shape(), self.recipe.kind, text)

    def check(self) -> None:
        text = "The input x should be at least 2D"
        require(self.x.dim() >= 2, "x", "have 2 or more dimensions", self.x.shape, upstream=text)
        self.check_sizes()
        self.recipe.check()
        self.check_groups(runs_down=True)

    def shapes(self) -> tuple[Tensor, ...]:
        return *self.empty(self.result_shape(), -1), *self.empty(self.result_shape(), -2)

    def compute(self) -> tuple[Tensor, ...]:
        y = self.values()
        return *self.quantized(y, -1), *self.quantized(y, -2)


@fused(
    "_npu_swiglu_backward_mx_quant_with_dual_axis(Tensor x, Tensor y_grad, *, Tensor? group_index=None,"
    ' bool activate_left=True, str round_mode="rint", int scale_alg=1, int dst_type=24, float dst_type_max=0)'
    " -> (Tensor, Tensor, Tensor, Tensor)",
    chips=ONLY_950,
    needs_values=_NEEDS_VALUES,
)
class SwigluBackwardMxQuantWithDualAxis(SwigluMxQuantWithDualAxis):
    y_grad: Tensor

    def result_shape(self) -> Sequence[int]:
        return self.x.shape

    def values(self) -> Tensor:
        return swiglu_gradient(self.x, self.y_grad, self.activate_left)

    def check_sizes(self) -> None:
        width, text = self.x.shape[-1], "The last dim of input must be divisible by 64 and more than 0."
        require(width and width % 64 == 0, "x", "have a multiple of 64 columns", self.x.shape, upstream=text)
        require_shape("y_grad", self.y_grad, tuple(halved(self.x)))
