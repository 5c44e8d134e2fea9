"""A sum, RMS normalisation, then quantisation. Nothing is rounded between them."""

from collections.abc import Collection
from functools import cached_property

import torch
from torch import Tensor

from torch_npu._card.chips import A2_AND_LATER, INFERENCE_AND_LATER, ONLY_950
from torch_npu._card.dtypes import FLOATS, HALF
from torch_npu._card.per_chip import PerChip
from torch_npu._ops.call import FusedCall, leave_unwritten
from torch_npu._ops.checks import limit, limit_dtype, limit_not_empty, limit_rank, on_this_chip, require, require_shape
from torch_npu._ops.norm.rms import rms_norm
from torch_npu._ops.quant.codec import empty_codes, require_packable
from torch_npu._ops.quant.dtypes import FP8_KINDS, INT_KINDS, DType, resolve, storage_dtype
from torch_npu._ops.quant.limits import limit_absent, limit_not_nz, limit_target
from torch_npu._ops.quant.microscaling import MxCall
from torch_npu._ops.quant.scaling import quantize_rows
from torch_npu._ops.quant.static import quantize
from torch_npu._ops.registry import fused
from torch_npu._ops.tiles import tiles

_ADDENDS = PerChip[tuple[torch.dtype, ...]](HALF, A5=FLOATS, INFERENCE_310P=(torch.float16,))
TIES_SCALES_TO_INPUT = PerChip(True, A5=False)
_LEAST_ROW = PerChip(0, INFERENCE_310P=32)


def _check_rank(name: str, x: Tensor, least: int, most: int) -> None:
    if not least <= x.dim() <= most:
        text = f"The {name} should be in {least}~{most}D"
        require(False, name, f"have {least} or more dimensions, up to {most}", x.shape, upstream=text)


def _check_addends(x1: Tensor, x2: Tensor, least: int, most: int) -> None:
    _check_rank("x1", x1, least, most)
    _check_rank("x2", x2, least, most)
    if x1.shape != x2.shape:
        require(
            False, "x2", f"have shape {list(x1.shape)}", x2.shape, upstream="The shape of x1 and x2 must be the same"
        )
    limit_dtype("x1", x1, HALF)
    limit_dtype("x2", x2, [x1.dtype])


def _check_rows(x: Tensor, dtypes: Collection[torch.dtype], **vectors: Tensor | None) -> None:
    for argument, vector in vectors.items():
        limit_dtype(argument, vector, dtypes)
        require_shape(argument, vector, x.shape[-1:])


def normalize(wide: Tensor, gamma: Tensor, beta: Tensor | None, epsilon: float) -> tuple[Tensor, Tensor]:
    y, rstd = rms_norm(wide, gamma, epsilon)
    return y if beta is None else y.add_(beta), rstd


@fused(
    "npu_add_rms_norm_quant(Tensor x1, Tensor x2, Tensor gamma, Tensor scales1, Tensor? zero_points1,"
    " Tensor? beta=None, Tensor? scales2=None, Tensor? zero_points2=None, *, int axis=-1, float epsilon=1e-06,"
    " bool div_mode=True, int? dst_type=None) -> (Tensor, Tensor, Tensor)",
    chips=INFERENCE_AND_LATER,
)
class AddRmsNormQuant(FusedCall):
    x1: Tensor
    x2: Tensor
    gamma: Tensor
    scales1: Tensor
    zero_points1: Tensor | None
    beta: Tensor | None
    scales2: Tensor | None
    zero_points2: Tensor | None
    axis: int
    epsilon: float
    div_mode: bool
    dst_type: int | None

    @cached_property
    def kind(self) -> DType:
        return resolve("dst_type", self.dst_type)

    def check(self) -> None:
        x1, gamma, is_half = self.x1, self.gamma, self.x1.dtype is torch.float16
        require(self.axis == -1, "axis", "be -1", self.axis, upstream="axis only support -1.")
        limit_target("dst_type", self.kind, [DType.int8])
        limit_rank("x1", x1)
        limit_dtype("x1", x1, _ADDENDS.here)
        limit_not_nz(x1=x1, x2=self.x2)
        require_shape("x2", self.x2, x1.shape)
        fits = gamma.dim() and x1.shape[-gamma.dim() :] == gamma.shape
        require(fits, "gamma", "match the end of x1's shape", gamma.shape)
        if x1.shape[-1] < _LEAST_ROW.here:
            limit(False, "x1", f"have rows of {_LEAST_ROW.here} or more elements {on_this_chip()}", x1.shape)
        for argument, tensor in (("x2", self.x2), ("gamma", gamma), ("beta", self.beta)):
            limit_dtype(argument, tensor, [x1.dtype])
        require_shape("beta", self.beta, gamma.shape)
        require(self.scales2 is not None or self.zero_points2 is None, "scales2", "be given with zero_points2", None)
        for number, scales, offsets in (("1", self.scales1, self.zero_points1), ("2", self.scales2, self.zero_points2)):
            for argument, tensor, for_half in (
                ("scales" + number, scales, torch.float32),
                ("zero_points" + number, offsets, torch.int32),
            ):
                require_shape(argument, tensor, gamma.shape, (1,))
                if tensor is not None and TIES_SCALES_TO_INPUT.here:
                    limit_dtype(argument, tensor, [for_half if is_half else x1.dtype])
                    limit(tensor.shape == gamma.shape, argument, "have the shape of gamma", tensor.shape)

    def shapes(self) -> tuple[Tensor, Tensor, Tensor]:
        x1 = self.x1
        return empty_codes(x1, self.kind), empty_codes(x1, self.kind), x1.new_empty(x1.shape)

    def compute(self) -> tuple[Tensor, Tensor, Tensor]:
        results = self.shapes()
        for a, b, y1, y2, total in tiles(self.x1, self.x2, *results, along=range(self.x1.dim() - self.gamma.dim())):
            wide = a.float() + b
            total.copy_(wide)
            y = normalize(wide, self.gamma, self.beta, self.epsilon)[0]
            y1.copy_(quantize(y, self.scales1, self.zero_points1, self.kind, divide=self.div_mode))
            if self.scales2 is not None:
                y2.copy_(quantize(y, self.scales2, self.zero_points2, self.kind, divide=self.div_mode))
        if self.scales2 is None:
            leave_unwritten(results[1])
        return results


@fused(
    "npu_add_rms_norm_dynamic_quant(Tensor x1, Tensor x2, Tensor gamma, *, Tensor? smooth_scale1=None,"
    " Tensor? smooth_scale2=None, Tensor? beta=None, float epsilon=1e-6, bool[2]? output_mask=None, int? y_dtype=None)"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    chips=A2_AND_LATER,
)
class AddRmsNormDynamicQuant(FusedCall):
    x1: Tensor
    x2: Tensor
    gamma: Tensor
    smooth_scale1: Tensor | None
    smooth_scale2: Tensor | None
    beta: Tensor | None
    epsilon: float
    output_mask: list[bool] | None
    y_dtype: int | None

    @cached_property
    def kind(self) -> DType:
        return resolve("y_dtype", self.y_dtype)

    @cached_property
    def wanted(self) -> list[bool]:
        if not (mask := self.output_mask):
            return [True, self.smooth_scale1 is not None and self.smooth_scale2 is not None]
        text = "When the output_mask is not empty, at least one of y1 and y2 must be output. "
        require(len(mask) == 2 and any(mask), "output_mask", "be two flags, not both False", mask, upstream=text)
        return list(mask)

    def check(self) -> None:
        x1, smooth = self.x1, {"smooth_scale1": self.smooth_scale1, "smooth_scale2": self.smooth_scale2}
        limit_target("y_dtype", self.kind, INT_KINDS)
        _check_addends(x1, self.x2, 2, 8)
        text = "The last dim input shape must be divisible by 8 if y dtype is torch_npu.int4 or torch.quint4x2"
        require_packable(x1.shape, self.kind, text)
        limit_not_empty(x1=x1)
        limit_not_nz(x1=x1, x2=self.x2)
        _check_rows(x1, (x1.dtype,), gamma=self.gamma, beta=self.beta, **smooth)
        for (argument, tensor), is_wanted in zip(smooth.items(), self.wanted, strict=True):
            if not is_wanted:
                limit_absent(f"when y{argument[-1]} is not computed", **{argument: tensor})

    def shapes(self) -> tuple[Tensor, ...]:
        """A result that is not wanted has no dimensions."""
        x1, kind = self.x1, self.kind
        codes = (empty_codes(x1, kind) if want else x1.new_empty((), dtype=storage_dtype(kind)) for want in self.wanted)
        scales = (x1.new_empty(x1.shape[:-1] if want else (), dtype=torch.float32) for want in self.wanted)
        return *codes, x1.new_empty(x1.shape), *scales

    def compute(self) -> tuple[Tensor, ...]:
        results = y1, y2, total, scale1, scale2 = self.shapes()
        factors, outputs = [], []
        branches = (self.smooth_scale1, y1, scale1), (self.smooth_scale2, y2, scale2)
        for is_wanted, (factor, codes, scale) in zip(self.wanted, branches, strict=True):
            if is_wanted:
                factors.append(factor)
                outputs += [codes, scale[..., None]]
            else:
                leave_unwritten(codes)
                leave_unwritten(scale)
        for a, b, total_tile, *outs in tiles(self.x1, self.x2, total, *outputs, along=range(self.x1.dim() - 1)):
            wide = a.float() + b
            total_tile.copy_(wide)
            y = normalize(wide, self.gamma, self.beta, self.epsilon)[0]
            for factor, codes, scale in zip(factors, outs[0::2], outs[1::2], strict=True):
                codes[...], scale[..., 0] = quantize_rows(y if factor is None else y * factor, self.kind)
        return results


class _NormToMx(MxCall):
    gamma: Tensor
    beta: Tensor | None
    epsilon: float

    def check_parameters(self, x: Tensor) -> None:
        self.recipe.check(round_up_for=FP8_KINDS)
        _check_rows(x, dict.fromkeys((x.dtype, torch.float32)), gamma=self.gamma)
        _check_rows(x, (self.gamma.dtype,), beta=self.beta)

    def empty(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return *self.recipe.empty(x), x.new_empty((*x.shape[:-1], 1), dtype=torch.float32)

    def of_sum(self, *addends: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        results = codes, scale, rstd = self.empty(addends[0])
        parts = tiles(*addends, codes, scale.flatten(-2), rstd, along=range(codes.dim() - 1))
        for *terms, codes_tile, scale_tile, rstd_tile in parts:
            y, rstd_tile[...] = normalize(sum(terms[1:], terms[0].float()), self.gamma, self.beta, self.epsilon)
            codes_tile[...], paired = self.recipe.apply(y)
            scale_tile.copy_(paired.flatten(-2))
        return results


@fused(
    "npu_rms_norm_dynamic_mx_quant(Tensor x, Tensor gamma, *, Tensor? beta=None, float epsilon=1e-06, int scale_alg=0,"
    ' str round_mode="rint", int dst_type=296) -> (Tensor, Tensor, Tensor)',
    chips=ONLY_950,
)
class RmsNormDynamicMxQuant(_NormToMx):
    x: Tensor

    def check(self) -> None:
        _check_rank("x", self.x, 1, 7)
        text = "The last dim x shape must be divisible by 2 if output dtype is torch_npu.float4_e2m1 or "
        require_packable(self.x.shape, self.recipe.kind, text + "torch_npu.float4_e1m2")
        limit_dtype("x", self.x, HALF)
        self.check_parameters(self.x)

    def shapes(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.empty(self.x)

    def compute(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.of_sum(self.x)


@fused(
    "npu_add_rms_norm_dynamic_mx_quant(Tensor x1, Tensor x2, Tensor gamma, *, Tensor? beta=None, float epsilon=1e-06,"
    ' int scale_alg=0, str round_mode="rint", int dst_type=296) -> (Tensor, Tensor, Tensor, Tensor)',
    chips=ONLY_950,
)
class AddRmsNormDynamicMxQuant(_NormToMx):
    x1: Tensor
    x2: Tensor

    def check(self) -> None:
        _check_addends(self.x1, self.x2, 1, 7)
        text = "The last dim input shape must be divisible by 2 if y dtype is torch_npu.float4_e2m1fn_x2 or "
        require_packable(self.x1.shape, self.recipe.kind, text + "torch_npu.float4_e1m2")
        self.check_parameters(self.x1)

    def shapes(self) -> tuple[Tensor, ...]:
        codes, scale, rstd = self.empty(self.x1)
        return codes, self.x1.new_empty(self.x1.shape), scale, rstd

    def compute(self) -> tuple[Tensor, ...]:
        codes, scale, rstd = self.of_sum(self.x1, self.x2)
        return codes, (self.x1 + self.x2).to(self.x1.dtype), scale, rstd
