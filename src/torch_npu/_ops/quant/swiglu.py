"""Dequantisation of a matmul's int32 result, SwiGLU, and quantisation for the next matmul."""

from functools import cached_property

import torch
from torch import Tensor

from torch_npu._card.chips import A2_AND_LATER
from torch_npu._card.dtypes import FLOATS, HALF
from torch_npu._card.per_chip import PerChip
from torch_npu._ops.call import FusedCall, leave_unwritten
from torch_npu._ops.checks import limit, limit_dtype, note, on_this_chip, require
from torch_npu._ops.quant.codec import ROUND_MODES, empty_codes, encode, require_packable, require_rounding
from torch_npu._ops.quant.dtypes import BYTE_FLOAT_KINDS, FP4_KINDS, DType, require_kind, resolve
from torch_npu._ops.quant.glu import activate, check_clamped_glu, for_groups, group_counts, halved, split_rows
from torch_npu._ops.quant.limits import check_group_index, limit_absent, limit_not_nz
from torch_npu._ops.quant.scaling import quantize_rows
from torch_npu._ops.registry import fused
from torch_npu._ops.tiles import tiles

# Before the 950, upstream drops dst_type, round_mode and activate_dim, and the page's limits hold.
_READS_TARGET = PerChip(False, A5=True)


@fused(
    "npu_dequant_swiglu_quant(Tensor x, *, Tensor? weight_scale=None, Tensor? activation_scale=None, Tensor? bias=None,"
    " Tensor? quant_scale=None, Tensor? quant_offset=None, Tensor? group_index=None, bool activate_left=False,"
    " int quant_mode=0, int? dst_type=None, int? round_mode=None, int? activate_dim=None, int swiglu_mode=0,"
    " float clamp_limit=7.0, float glu_alpha=1.702, float glu_bias=1.0) -> (Tensor, Tensor)",
    chips=A2_AND_LATER,
    needs_values="that group_index counts no more rows than there are",
)
class DequantSwigluQuant(FusedCall):
    x: Tensor
    weight_scale: Tensor | None
    activation_scale: Tensor | None
    bias: Tensor | None
    quant_scale: Tensor | None
    quant_offset: Tensor | None
    group_index: Tensor | None
    activate_left: bool
    quant_mode: int
    dst_type: int | None
    round_mode: int | None
    activate_dim: int | None
    swiglu_mode: int
    clamp_limit: float
    glu_alpha: float
    glu_bias: float

    @cached_property
    def target(self) -> tuple[DType, str, int]:
        """The type, the rounding and the dimension to halve."""
        x, rank = self.x, self.x.dim()
        require(rank > 1, "x", "have 2 or more dimensions", x.shape, upstream="x dim should larger than 1")
        kind, rounding, dim = DType.int8, 0, -1
        if _READS_TARGET.here:
            kind, rounding = resolve("dst_type", self.dst_type), self.round_mode or 0
            dim = -1 if self.activate_dim is None else self.activate_dim
            require_kind("dst_type", kind, (DType.int8, *BYTE_FLOAT_KINDS, *FP4_KINDS))
            text = f"round_mode only support [0, 1, 2, 3, 4], but got{rounding}"
            require(0 <= rounding <= 4, "round_mode", "be from 0 to 4", rounding, upstream=text)
            text = f"activate_dim should less than {rank - 1}"
            require(-rank <= dim < rank, "activate_dim", "be a dimension of x", dim, upstream=text)
        text = "x last dim should be even"
        require(x.shape[dim] % 2 == 0, "x", f"have an even size in dimension {dim}", x.shape, upstream=text)
        return kind, ROUND_MODES[rounding], dim % rank

    @cached_property
    def tables(self) -> list[Tensor | None]:
        """`weight_scale`, `bias`, `quant_scale` and `quant_offset`, with a row for each group."""
        x, groups = self.x, 1 if self.group_index is None else len(self.group_index)
        width = halved(x, self.target[2])[-1]
        # As in upstream's test of the op, floats need no dequantisation.
        return [
            for_groups("weight_scale", None if x.is_floating_point() else self.weight_scale, groups, x.shape[-1]),
            for_groups("bias", self.bias, groups, x.shape[-1]),
            for_groups("quant_scale", self.quant_scale, groups, width),
            for_groups("quant_offset", self.quant_offset, groups, width),
        ]

    @property
    def drops_swiglu_mode(self) -> bool:
        return _READS_TARGET.here and self.dst_type is self.round_mode is self.activate_dim is None

    def check_options(self) -> None:
        quant_mode, mode = self.quant_mode, self.swiglu_mode
        text = f"quant_mode only support 0 or 1, but got{quant_mode}"
        require(quant_mode in (0, 1), "quant_mode", "be 0 or 1", quant_mode, upstream=text)
        text = f"swiglu_mode only support 0, 1 or 2, but got {mode}"
        require(mode in (0, 1, 2), "swiglu_mode", "be 0, 1 or 2", mode, upstream=text)
        check_clamped_glu(self.clamp_limit, self.glu_alpha, self.glu_bias)
        if mode and self.drops_swiglu_mode:
            note(
                "On the 950, swiglu_mode is ignored unless dst_type, round_mode or activate_dim is given.",
                "Pass dst_type=torch.int8.",
                source="upstream's op_plugin/ops/opapi/DequantSwigluQuantOpApi.cpp",
            )

    def check(self) -> None:
        x, tokens, (kind, rounding, dim) = self.x, self.activation_scale, self.target
        self.check_options()
        require_rounding(kind, rounding)
        text = "Y last dim should be even when the type of y is float4_e1m2 or float4_e2m1"
        require_packable(halved(x, dim), kind, text)
        limit_dtype("x", x, (torch.int32, *HALF))
        limit_not_nz(x=x)
        limit_dtype("weight_scale", self.weight_scale, [torch.float32])
        limit_dtype("activation_scale", tokens, [torch.float32])
        limit_dtype("quant_scale", self.quant_scale, FLOATS if self.quant_mode else [torch.float32])
        limit_dtype("quant_offset", self.quant_offset, FLOATS)
        limit_dtype("bias", self.bias, (torch.int32, *FLOATS))
        if x.is_floating_point():
            require(tokens is None and self.bias is None, "activation_scale and bias", f"be None for {x.dtype}", "one")
        if tokens is not None:
            rows = x.shape[:-1].numel()
            require(tokens.numel() == rows, "activation_scale", f"have {rows} elements", tokens.shape)
        if self.group_index is not None:
            check_group_index("group_index", self.group_index, torch.int64)
            require(dim == x.dim() - 1, "activate_dim", "be the last dimension with group_index", dim)
            if not _READS_TARGET.here:
                limit_absent(f"with group_index {on_this_chip()}", bias=self.bias)
                fits = x.shape[-1] % 128 == 0 and x.shape[-1] <= 2 * 10496
                limit(fits, "x", "have halves of a multiple of 64, up to 10496, with group_index", x.shape)
        _, bias, _, _ = self.tables  # which checks their shapes
        if not _READS_TARGET.here and not x.is_floating_point():
            limit_dtype("bias", bias, [torch.int32])
            limit(tokens is not None, "activation_scale", "be given for int32", None)

    def shapes(self) -> tuple[Tensor, Tensor]:
        kind, _, dim = self.target
        shape = halved(self.x, dim)
        return empty_codes(self.x, kind, shape), self.x.new_empty(shape[:-1], dtype=torch.float32)

    def of_group(self, group: int, values: Tensor, token_scale: Tensor, dim: int) -> tuple[Tensor, Tensor | float]:
        weight_scale, bias, scale, offset = (None if table is None else table[group] for table in self.tables)
        if bias is not None and not bias.is_floating_point():
            values, bias = values + bias, None
        wide = values.float()
        wide = wide * token_scale if weight_scale is None else (wide * weight_scale).mul_(token_scale)
        wide = wide if bias is None else wide.add_(bias)
        mode, (kind, rounding, _) = 0 if self.drops_swiglu_mode else self.swiglu_mode, self.target
        y = activate(wide, dim, self.activate_left, mode, self.clamp_limit, self.glu_alpha, self.glu_bias)
        if self.quant_mode == 1:
            return quantize_rows(y if scale is None else y.mul_(scale), kind, round_mode=rounding)
        y = y if scale is None else y.div_(scale)
        return encode(y if offset is None else y.add_(offset), kind, rounding), 0.0

    def compute(self) -> tuple[Tensor, Tensor]:
        x, dim, rows = self.x, self.target[2], self.x.shape[:-1].numel()
        codes, scale = self.shapes()
        tokens = x.new_ones(rows, dtype=torch.float32) if self.activation_scale is None else self.activation_scale
        if dim != x.dim() - 1:
            codes[...], scale[...] = self.of_group(0, x, tokens.reshape(*x.shape[:-1], 1), dim)
        else:
            counts = group_counts(self.group_index, rows)
            matrices = (x.flatten(0, -2), tokens.reshape(rows, 1), codes.flatten(0, -2), scale.view(rows, 1))
            *groups, unused = split_rows(counts, *matrices)
            leave_unwritten(unused[2])
            leave_unwritten(unused[3])
            for group in (index for index, count in enumerate(counts) if count):
                for values, token_scale, codes_tile, scale_tile in tiles(*groups[group], along=[0]):
                    codes_tile[...], scale_tile[:, 0] = self.of_group(group, values, token_scale, 1)
        if self.quant_mode == 0:
            leave_unwritten(scale)
        return codes, scale
