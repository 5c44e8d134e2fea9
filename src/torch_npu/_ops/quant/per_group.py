"""Quantisation with given scales for each group of rows."""

import torch
from torch import Tensor

from torch_npu._card.chips import A2_AND_LATER, ONLY_950
from torch_npu._card.dtypes import FLOATS, INDICES
from torch_npu._ops.call import FusedCall
from torch_npu._ops.checks import limit, limit_dtype, limit_rank, require, require_rank, require_shape
from torch_npu._ops.quant.codec import empty_codes
from torch_npu._ops.quant.dtypes import BYTE_FLOAT_KINDS, integer_kind, require_kind, resolve
from torch_npu._ops.quant.limits import HYBRID, check_group_index, check_usual_rounding, group_spans, limit_not_nz
from torch_npu._ops.quant.scaling import largest_magnitude
from torch_npu._ops.quant.static import quantize
from torch_npu._ops.registry import fused


@fused(
    "npu_group_quant(Tensor x, Tensor scale, Tensor group_index, *, Tensor? offset=None, ScalarType? dst_dtype=None)"
    " -> Tensor",
    chips=A2_AND_LATER,
    needs_values="that group_index ascends to the number of rows",
)
class GroupQuant(FusedCall):
    x: Tensor
    scale: Tensor
    group_index: Tensor
    offset: Tensor | None
    dst_dtype: torch.dtype | None

    def check(self) -> None:
        require_rank("x", self.x, 2)
        check_group_index("group_index", self.group_index, *INDICES)
        require_shape("scale", self.scale, (len(self.group_index), self.x.shape[1]))
        require_shape("offset", self.offset, (1,), ())
        limit_dtype("x", self.x, FLOATS)
        limit_dtype("scale", self.scale, FLOATS)
        limit_dtype("offset", self.offset, [self.scale.dtype])
        limit_not_nz(x=self.x)

    def shapes(self) -> Tensor:
        return empty_codes(self.x, integer_kind("dst_dtype", self.dst_dtype))

    def compute(self) -> Tensor:
        codes, kind = self.shapes(), integer_kind("dst_dtype", self.dst_dtype)
        for scale, rows in zip(self.scale, group_spans("group_index", self.group_index, len(self.x)), strict=True):
            codes[rows] = quantize(self.x[rows], scale, self.offset, kind, divide=False)
        return codes


@fused(
    'npu_quant_max(Tensor x, Tensor scale, *, str round_mode="rint", int dst_dtype=291, Tensor? group_list=None)'
    " -> (Tensor, Tensor)",
    chips=ONLY_950,
    missing=(HYBRID,),
    needs_values="that group_list ascends to the number of rows",
)
class QuantMax(FusedCall):
    """Upstream does not read a `group_list` of one entry."""

    x: Tensor
    scale: Tensor
    round_mode: str
    dst_dtype: int
    group_list: Tensor | None

    @property
    def groups(self) -> int:
        return 1 if self.group_list is None or self.group_list.numel() <= 1 else self.group_list.shape[0]

    def check(self) -> None:
        kind = resolve("dst_dtype", self.dst_dtype)
        require_kind("dst_dtype", kind, BYTE_FLOAT_KINDS)
        check_usual_rounding(kind, self.round_mode)
        require(self.x.dim(), "x", "have a dimension", self.x.shape)
        limit_rank("x", self.x)
        limit_dtype("x", self.x, FLOATS)
        limit_dtype("scale", self.scale, [torch.float32])
        require_shape("scale", self.scale, (self.groups,))
        if self.group_list is not None and self.groups > 1:
            check_group_index("group_list", self.group_list, torch.int64)
            limit(self.groups <= 384, "group_list", "have at most 384 groups", self.groups)

    def shapes(self) -> tuple[Tensor, Tensor]:
        return empty_codes(self.x, resolve("dst_dtype", self.dst_dtype)), self.x.new_empty(self.groups)

    def compute(self) -> tuple[Tensor, Tensor]:
        (codes, peaks), x, ends = self.shapes(), self.x, self.group_list
        spans = [slice(None)] if ends is None or self.groups == 1 else group_spans("group_list", ends, len(x))
        for scale, peak, rows in zip(self.scale, peaks, spans, strict=True):
            codes[rows] = quantize(x[rows], scale, None, resolve("dst_dtype", self.dst_dtype), divide=False)
            peak.copy_(largest_magnitude(x[rows], list(range(x.dim()))).squeeze())
        return codes, peaks
