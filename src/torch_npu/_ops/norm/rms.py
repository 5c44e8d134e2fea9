"""RMS normalisation."""

from typing import Any

import torch
from torch import Tensor

from torch_npu._card.chips import A2_AND_LATER, INFERENCE_AND_LATER
from torch_npu._card.dtypes import FLOATS, HALF
from torch_npu._card.per_chip import PerChip
from torch_npu._ops.call import FusedCall, leave_unwritten
from torch_npu._ops.checks import limit, limit_dtype, limit_not_empty, limit_rank, on_this_chip, require, require_shape
from torch_npu._ops.registry import fused
from torch_npu._ops.tiles import tiles, tiles_with_scratch, widened

_TAKES_FLOAT32_GAMMA = PerChip(False, A2=True, A3=True, A5=True)
_WRITES_THE_RSTD_OF_A_SUM = PerChip(True, INFERENCE_310P=False)
_LEAST_ROW_BYTES = PerChip(0, INFERENCE_310P=32)


def rms_norm(x: Tensor, gamma: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    """The result in x's dtype, rounded once, and the reciprocal RMS in float32."""
    kept, normalized = _split_dims(x, gamma)
    y, rstd = _empty_results(x, gamma)
    gamma = gamma.float()
    for x_tile, y_tile, rstd_tile, a, b in tiles_with_scratch(2, x, y, rstd, along=kept):
        wide, result = widened(x_tile, a), y_tile if y.dtype is torch.float32 else b
        torch.mean(torch.mul(wide, wide, out=result), normalized, keepdim=True, out=rstd_tile)
        # Rounded once: upstream's tests expect exactly 1000 for a row of zeros.
        rstd_tile.copy_(rstd_tile.double().add_(epsilon).rsqrt_())
        y_tile.copy_(torch.mul(wide, rstd_tile, out=result).mul_(gamma))
    return y, rstd


def _split_dims(x: Tensor, gamma: Tensor) -> tuple[range, list[int]]:
    kept = x.dim() - gamma.dim()
    matches = gamma.dim() and kept >= 0 and x.shape[kept:] == gamma.shape
    require(matches, "gamma", f"match the end of shape {list(x.shape)}", gamma.shape)
    return range(kept), list(range(kept, x.dim()))


def statistic_shape(x: Tensor, gamma: Tensor) -> tuple[int, ...]:
    return tuple(size if dim < x.dim() - gamma.dim() else 1 for dim, size in enumerate(x.shape))


def _empty_results(x: Tensor, gamma: Tensor) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(statistic_shape(x, gamma), dtype=torch.float32)


def check_input(name: str, x: Tensor, gamma: Tensor) -> None:
    limit_dtype(name, x, FLOATS)
    limit_rank(name, x)
    _split_dims(x, gamma)


def check_statistic(name: str, statistic: Tensor, x: Tensor, gamma: Tensor) -> None:
    limit_dtype(name, statistic, [torch.float32])
    rows = x.shape[: x.dim() - gamma.dim()].numel()
    require(statistic.numel() == rows, name, f"have one element for each of the {rows} rows", statistic.shape)


@fused(
    "npu_rms_norm(Tensor self, Tensor gamma, float epsilon=1e-06) -> (Tensor, Tensor)",
    differentiable=("self", "gamma"),
    backward=lambda grad, self, gamma, result1: torch.ops.npu.npu_rms_norm_backward(grad, self, gamma, result1),
)
class RmsNorm(FusedCall):
    input: Tensor
    gamma: Tensor
    epsilon: float

    def check(self) -> None:
        x, least = self.input, _LEAST_ROW_BYTES.here
        check_input("input", x, self.gamma)
        if self.gamma.dtype is not x.dtype:
            may_be_wider = _TAKES_FLOAT32_GAMMA.here and x.dtype is not torch.float32
            limit_dtype("gamma", self.gamma, [x.dtype, torch.float32] if may_be_wider else [x.dtype])
        if x.shape[-1] * x.itemsize < least:
            limit(False, "input", f"have rows of {least} bytes or more {on_this_chip()}", x.shape)

    def shapes(self) -> tuple[Tensor, Tensor]:
        return _empty_results(self.input, self.gamma)

    def compute(self) -> tuple[Tensor, Tensor]:
        return rms_norm(self.input, self.gamma, self.epsilon)


@fused("npu_gemma_rms_norm(Tensor self, Tensor gamma, float epsilon=1e-06) -> (Tensor, Tensor)")
class GemmaRmsNorm(RmsNorm):
    def check(self) -> None:
        check_input("input", self.input, self.gamma)
        limit_dtype("gamma", self.gamma, [self.input.dtype])
        limit_not_empty(input=self.input)

    def compute(self) -> tuple[Tensor, Tensor]:
        return rms_norm(self.input, self.gamma.float() + 1, self.epsilon)


@fused("npu_rms_norm_backward(Tensor dy, Tensor self, Tensor gamma, Tensor rstd) -> (Tensor, Tensor)")
class RmsNormBackward(FusedCall):
    dy: Tensor
    input: Tensor
    gamma: Tensor
    rstd: Tensor

    def check(self) -> None:
        x = self.input
        check_input("input", x, self.gamma)
        require_shape("dy", self.dy, x.shape)
        check_statistic("rstd", self.rstd, x, self.gamma)

    def shapes(self) -> tuple[Tensor, Tensor]:
        return self.input.new_empty(self.input.shape), self.input.new_empty(self.gamma.shape, dtype=torch.float32)

    def compute(self) -> tuple[Tensor, Tensor]:
        x, gamma = self.input, self.gamma.float()
        kept, normalized = _split_dims(x, gamma)
        dx, dgamma = self.shapes()
        dgamma.zero_()
        rstd = self.rstd.reshape(statistic_shape(x, gamma))
        for x_tile, dy_tile, rstd_tile, dx_tile in tiles(x, self.dy, rstd, dx, along=kept):
            unit, wide_dy = x_tile * rstd_tile, dy_tile.float()
            scratch = wide_dy * unit
            dgamma += scratch.sum_to_size(gamma.shape)
            along_unit = scratch.mul_(gamma).mean(normalized, keepdim=True)
            dx_tile.copy_(torch.mul(wide_dy, gamma, out=scratch).sub_(unit.mul_(along_unit)).mul_(rstd_tile))
        return dx, dgamma


@fused(
    "npu_add_rms_norm(Tensor x1, Tensor x2, Tensor gamma, float epsilon=1e-06) -> (Tensor, Tensor, Tensor)",
    backward_raises=True,
    chips=INFERENCE_AND_LATER,
)
class AddRmsNorm(FusedCall):
    x1: Tensor
    x2: Tensor
    gamma: Tensor
    epsilon: float

    def check(self) -> None:
        x1 = self.x1
        check_input("x1", x1, self.gamma)
        limit_dtype("x2", self.x2, [x1.dtype])
        limit_dtype("gamma", self.gamma, [x1.dtype])
        limit_not_empty(x1=x1)
        require_shape("x2", self.x2, x1.shape)

    def shapes(self) -> Any:
        return *_empty_results(self.x1, self.gamma), self.x1.new_empty(self.x1.shape)

    def total(self) -> Tensor:
        # The sum is normalised as it is returned, rounded, as in upstream's test of the op.
        return (self.x1 + self.x2).to(self.x1.dtype)

    def compute(self) -> Any:
        y, rstd = rms_norm(total := self.total(), self.gamma, self.epsilon)
        if not _WRITES_THE_RSTD_OF_A_SUM.here:
            leave_unwritten(rstd)
        return y, rstd, total


@fused(
    "npu_add_rms_norm_cast(Tensor x1, Tensor x2, Tensor gamma, float epsilon=1e-06)"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    chips=A2_AND_LATER,
)
class AddRmsNormCast(AddRmsNorm):
    def check(self) -> None:
        limit_dtype("x1", self.x1, HALF)
        super().check()

    def shapes(self) -> tuple[Tensor, ...]:
        return self.x1.new_empty(self.x1.shape, dtype=torch.float32), *super().shapes()

    def compute(self) -> tuple[Tensor, ...]:
        total = self.total()
        wide, rstd = rms_norm(total.float(), self.gamma, self.epsilon)
        return wide, wide.to(total.dtype, copy=True), rstd, total


@fused(
    "npu_add_rms_norm_v2(Tensor(a!) x1, Tensor(b!) x2, Tensor gamma, float epsilon=1e-06) -> Tensor",
    chips=INFERENCE_AND_LATER,
)
class AddRmsNormInPlace(AddRmsNorm):
    """`x1` becomes the result, and `x2` the sum."""

    def shapes(self) -> Tensor:
        return super().shapes()[1]

    def compute(self) -> Tensor:
        self.x1[:], rstd, self.x2[:] = super().compute()
        return rstd


@fused(
    "npu_add_rms_norm_v2_functional(Tensor x1, Tensor x2, Tensor gamma, float epsilon=1e-06)"
    " -> (Tensor, Tensor, Tensor)",
    chips=INFERENCE_AND_LATER,
)
class AddRmsNormIntoCopies(AddRmsNorm):
    def shapes(self) -> tuple[Tensor, ...]:
        y, rstd, total = super().shapes()
        return rstd, y, total

    def compute(self) -> tuple[Tensor, ...]:
        y, rstd, total = super().compute()
        return rstd, y, total
