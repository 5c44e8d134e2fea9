"""SwiGLU, then quantisation with float32 scales."""

import itertools
from functools import cached_property

import torch
from torch import Tensor

from torch_npu._card.chips import A2_AND_LATER, ONLY_950
from torch_npu._card.dtypes import FLOATS
from torch_npu._ops.call import FusedCall, leave_unwritten
from torch_npu._ops.checks import limit, limit_dtype, not_emulated, require, require_choice, require_shape, required
from torch_npu._ops.quant.codec import LARGEST, encode
from torch_npu._ops.quant.dtypes import DType, integer_kind
from torch_npu._ops.quant.glu import activate, for_groups, group_counts, halved, split_rows, swiglu_gradient
from torch_npu._ops.quant.limits import check_group_index, limit_not_nz
from torch_npu._ops.quant.scaling import largest_magnitude
from torch_npu._ops.registry import fused
from torch_npu._ops.tiles import tiles

_STATIC_HIFLOAT8 = "quant_mode=2"


def _require_halves(x: Tensor) -> None:
    fits = x.dim() > 1 and x.shape[-1] % 2 == 0
    text = "x last dim size should be even" * (x.dim() > 1)
    require(fits, "x", "have 2 or more dimensions, the last of even size", x.shape, upstream=text)


@fused(
    "npu_swiglu_quant(Tensor x, *, Tensor? smooth_scales=None, Tensor? offsets=None, Tensor? group_index=None,"
    " bool activate_left=False, int quant_mode=0, int group_list_type=0, ScalarType? dst_type=None)"
    " -> (Tensor, Tensor)",
    chips=A2_AND_LATER,
    needs_values="that group_index counts no more rows than there are",
)
class SwigluQuant(FusedCall):
    """Unlike its kin, it returns the factor that the values were multiplied by, and packs two int4 in an int8."""

    x: Tensor
    smooth_scales: Tensor | None
    offsets: Tensor | None
    group_index: Tensor | None
    activate_left: bool
    quant_mode: int
    group_list_type: int
    dst_type: torch.dtype | None

    @cached_property
    def kind(self) -> DType:
        return integer_kind("dst_type", self.dst_type, "dtype must be torch.int8 for int8 or torch.quint4x2 for int4")

    @cached_property
    def tables(self) -> list[Tensor | None]:
        groups, width = 1 if self.group_index is None else len(self.group_index), self.x.shape[-1] // 2
        offsets = for_groups("offsets", None if self.quant_mode else self.offsets, groups, width)
        return [for_groups("smooth_scales", self.smooth_scales, groups, width), offsets]

    def check(self) -> None:
        x, mode, style = self.x, self.quant_mode, self.group_list_type
        text = f"quant_mode only support 0(static) or 1(dynamic), but got {mode}"
        require(mode in (0, 1), "quant_mode", "be 0 or 1", mode, upstream=text)
        text = f"group_list_type only support 0(cumsum) or 1(count), but got {style}"
        require(style in (0, 1), "group_list_type", "be 0 or 1", style, upstream=text)
        shapes = [None if table is None else list(table.shape) for table in (self.smooth_scales, self.offsets)]
        text = "smooth_scales and offsets should have the same shape when quant_mode is 0"
        limit(mode or shapes[0] == shapes[1], "offsets", f"have shape {shapes[0]}", shapes[1], upstream=text)
        _require_halves(x)
        text = f"x last dim size should not be larger than 8192, but got {x.shape[-1]}"
        limit(x.shape[-1] <= 8192, "x", "have at most 8192 columns", x.shape, upstream=text)
        text = f"x shape last dim must be divded by 4 when dst_type is torch.quint4x2, but got {x.shape[-1]}"
        require(
            self.kind is DType.int8 or x.shape[-1] % 4 == 0, "x", "have a multiple of 4 columns", x.shape, upstream=text
        )
        limit_dtype("x", x, FLOATS)
        limit_not_nz(x=x)
        if self.group_index is not None:
            check_group_index("group_index", self.group_index, torch.int32)
        for name, table in zip(("smooth_scales", "offsets"), self.tables, strict=True):
            limit_dtype(name, table, [torch.float32])

    def shapes(self) -> tuple[Tensor, Tensor]:
        x, width = self.x, self.x.shape[-1] // (2 if self.kind is DType.int8 else 4)
        return x.new_empty((*x.shape[:-1], width), dtype=torch.int8), x.new_empty(x.shape[:-1], dtype=torch.float32)

    def compute(self) -> tuple[Tensor, Tensor]:
        (codes, scale), rows, top = self.shapes(), self.x.shape[:-1].numel(), LARGEST[self.kind]
        counts = group_counts(self.group_index, rows, is_cumulative=self.group_list_type == 0)
        matrices = self.x.flatten(0, -2), codes.flatten(0, -2), scale.view(rows, 1)
        *groups, unused = split_rows(counts, *matrices)
        leave_unwritten(unused[1])
        leave_unwritten(unused[2] if self.quant_mode else scale)
        for group, parts in enumerate(groups):
            smooth, offset = (None if table is None else table[group] for table in self.tables)
            for tile, out, factor in tiles(*parts, along=[0]):
                y = activate(tile.float(), 1, self.activate_left)
                y = y if smooth is None else y.mul_(smooth)
                if self.quant_mode:
                    y *= factor.copy_(top / largest_magnitude(y))
                elif offset is not None:
                    y += offset
                steps = encode(y.clamp_(-top - 1, top), DType.int8)
                out.copy_(steps if self.kind is DType.int8 else (steps[:, 0::2] & 15) | (steps[:, 1::2] << 4))
        return codes, scale


class _WeightedSwiglu(FusedCall):
    x: Tensor
    weight: Tensor | None
    group_index: Tensor | None
    clamp_limit: float

    def check(self) -> None:
        _require_halves(self.x)
        limit_dtype("x", self.x, FLOATS)
        if self.weight is not None:
            rows = self.x.shape[:-1].numel()
            require(
                self.weight.numel() == rows, "weight", f"have one element for each of {rows} rows", self.weight.shape
            )
        if self.group_index is not None:
            check_group_index("group_index", self.group_index, torch.int64)

    def ends(self) -> list[int]:
        """Groups are cut off at the last row, as in upstream's tests."""
        counts = [self.x.shape[:-1].numel()] if self.group_index is None else self.group_index.tolist()
        require(min(counts) >= 0, "group_index", "count the rows of each group", counts)
        return list(itertools.accumulate(counts))

    def weighted(self, y: Tensor) -> Tensor:
        return y if self.weight is None else y * self.weight.reshape(len(y), 1)


@fused(
    "npu_swiglu_group_quant(Tensor x, *, Tensor? weight=None, Tensor? group_index=None, Tensor? scale=None,"
    " int dst_type=291, int quant_mode=0, int block_size=0, bool round_scale=False, float clamp_limit=-1.0,"
    " float dst_type_max=15.0, bool output_origin=False) -> (Tensor, Tensor, Tensor)",
    chips=ONLY_950,
    missing=(_STATIC_HIFLOAT8,),
    # Upstream's derivative wants the gradient of the uint8 result, which autograd never has.
    backward_raises=True,
    needs_values="that group_index has no negative count",
)
class SwigluGroupQuant(_WeightedSwiglu):
    """Upstream makes results only for modes 2 and 3, which are HiFloat8 whatever `dst_type` says."""

    scale: Tensor | None
    dst_type: int
    quant_mode: int
    block_size: int
    round_scale: bool
    dst_type_max: float
    output_origin: bool

    def check(self) -> None:
        super().check()
        require_choice("quant_mode", self.quant_mode, (2, 3))
        if self.quant_mode == 2:
            not_emulated(_STATIC_HIFLOAT8)
        require(self.dst_type_max > 0, "dst_type_max", "be positive", self.dst_type_max)

    def shapes(self) -> tuple[Tensor, Tensor, Tensor]:
        x, groups = self.x, 0 if self.quant_mode == 2 else 1 if self.group_index is None else self.group_index.numel()
        origin = x.new_empty(halved(x) if self.output_origin else 0)
        return x.new_empty(halved(x), dtype=torch.uint8), x.new_empty(groups, dtype=torch.float32), origin

    def compute(self) -> tuple[Tensor, Tensor, Tensor]:
        (codes, scales, origin), ends = self.shapes(), self.ends()
        mode = 2 if self.clamp_limit > 0 else 0
        y = self.weighted(activate(self.x.flatten(0, -2).float(), 1, True, mode, self.clamp_limit))
        if self.output_origin:
            origin.copy_(y.view(origin.shape))
        leave_unwritten(codes.flatten(0, -2)[ends[-1] :])
        for scale, (start, end) in zip(scales, itertools.pairwise([0, *ends]), strict=True):
            scale.copy_(largest_magnitude(y[start:end], (0, 1)).clamp_(min=1e-8).squeeze() / self.dst_type_max)
            codes.flatten(0, -2)[start:end] = encode(y[start:end] / scale, DType.hifloat8)
        return codes, scales, origin


@fused(
    "npu_swiglu_group_quant_backward(Tensor grad_y, Tensor x, *, Tensor? weight=None, Tensor? y_origin=None,"
    " Tensor? group_index=None, float clamp_limit=0.0) -> (Tensor, Tensor)",
    chips=ONLY_950,
    needs_values="that group_index has no negative count",
)
class SwigluGroupQuantBackward(_WeightedSwiglu):
    grad_y: Tensor
    y_origin: Tensor | None

    def check(self) -> None:
        super().check()
        require_shape("grad_y", self.grad_y, tuple(halved(self.x)))
        if self.weight is not None:
            require_shape("y_origin", required("y_origin", self.y_origin, "with weight"), self.grad_y.shape)

    def shapes(self) -> tuple[Tensor, Tensor]:
        x, weight = self.x, self.weight
        dweight = x.new_empty(0, dtype=torch.float32) if weight is None else weight.new_empty(weight.shape)
        return x.new_empty(x.shape), dweight

    def compute(self) -> tuple[Tensor, Tensor]:
        (dx, dweight), grad, used = self.shapes(), self.grad_y.flatten(0, -2).float(), self.ends()[-1]
        found = swiglu_gradient(self.x.flatten(0, -2), self.weighted(grad), clamp_limit=self.clamp_limit)
        dx.flatten(0, -2).copy_(found)[used:] = 0
        if self.weight is not None and self.y_origin is not None:
            dweight.view(-1).copy_((grad * self.y_origin.flatten(0, -2)).sum(1))[used:] = 0
        return dx, dweight
