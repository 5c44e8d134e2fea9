"""RMS normalisation."""

import torch
from torch import Tensor

from torch_npu._card import runtime
from torch_npu._card.chips import INFERENCE_AND_LATER, Family
from torch_npu._ops.checks import FLOATS, limit, limit_dtype, limit_rank, require, require_shape
from torch_npu._ops.no_derivative import refuse_backward
from torch_npu._ops.registry import fused
from torch_npu._ops.tiles import tiles, tiles_with_scratch, widened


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


def _rstd_shape(x: Tensor, gamma: Tensor) -> tuple[int, ...]:
    return tuple(size if dim < x.dim() - gamma.dim() else 1 for dim, size in enumerate(x.shape))


def _empty_results(x: Tensor, gamma: Tensor, epsilon: float = 0) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(_rstd_shape(x, gamma), dtype=torch.float32)


def _limit_input(name: str, x: Tensor) -> None:
    limit_dtype(name, x, FLOATS)
    limit_rank(name, x)


@fused(
    "npu_rms_norm(Tensor self, Tensor gamma, float epsilon=1e-06) -> (Tensor, Tensor)",
    differentiable=("self", "gamma"),
    backward=lambda grad, self, gamma, result1: torch.ops.npu.npu_rms_norm_backward(grad, self, gamma, result1),
    fake=_empty_results,
)
def npu_rms_norm(x: Tensor, gamma: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    chip = runtime.chip()
    _limit_input("input", x)
    limit_dtype("gamma", gamma, dict.fromkeys((x.dtype, torch.float32 if chip.is_a2_or_later else x.dtype)))
    if chip.family is Family.INFERENCE_310P and x.dim():
        limit(x.shape[-1] * x.itemsize >= 32, "input", f"have rows of 32 bytes or more on {chip.name}", x.shape)
    return rms_norm(x, gamma, epsilon)


@fused(
    "npu_rms_norm_backward(Tensor dy, Tensor self, Tensor gamma, Tensor rstd) -> (Tensor, Tensor)",
    differentiable=(),
    fake=lambda dy, x, gamma, rstd: (x.new_empty(x.shape), x.new_empty(gamma.shape, dtype=torch.float32)),
)
def npu_rms_norm_backward(dy: Tensor, x: Tensor, gamma: Tensor, rstd: Tensor) -> tuple[Tensor, Tensor]:
    _limit_input("input", x)
    limit_dtype("rstd", rstd, [torch.float32])
    kept, normalized = _split_dims(x, gamma)
    require_shape("dy", dy, x.shape)
    rows = x.shape[: len(kept)].numel()
    require(rstd.numel() == rows, "rstd", f"have one element for each of the {rows} rows", rstd.shape)

    gamma = gamma.float()
    dx, dgamma = x.new_empty(x.shape), gamma.new_zeros(gamma.shape)
    for x_tile, dy_tile, rstd_tile, dx_tile in tiles(x, dy, rstd.reshape(_rstd_shape(x, gamma)), dx, along=kept):
        unit, wide_dy = x_tile * rstd_tile, dy_tile.float()
        scratch = wide_dy * unit
        dgamma += scratch.sum_to_size(gamma.shape)
        along_unit = scratch.mul_(gamma).mean(normalized, keepdim=True)
        dx_tile.copy_(torch.mul(wide_dy, gamma, out=scratch).sub_(unit.mul_(along_unit)).mul_(rstd_tile))
    return dx, dgamma


@fused(
    "npu_add_rms_norm(Tensor x1, Tensor x2, Tensor gamma, float epsilon=1e-06) -> (Tensor, Tensor, Tensor)",
    differentiable=(),
    fake=lambda x1, x2, gamma, epsilon: (*_empty_results(x1, gamma), x1.new_empty(x1.shape)),
    chips=INFERENCE_AND_LATER,
)
def npu_add_rms_norm(x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    _limit_input("x1", x1)
    limit_dtype("x2", x2, [x1.dtype])
    limit_dtype("gamma", gamma, [x1.dtype])
    limit(x1.numel(), "x1", "not be empty", x1.shape)
    require_shape("x2", x2, x1.shape)
    # The sum is normalised as it is returned, rounded, as in upstream's test of the op.
    total = (x1 + x2).to(x1.dtype)
    return *rms_norm(total, gamma, epsilon), total


@fused(
    "npu_gemma_rms_norm(Tensor self, Tensor gamma, float epsilon=1e-06) -> (Tensor, Tensor)",
    differentiable=(),
    fake=_empty_results,
)
def npu_gemma_rms_norm(x: Tensor, gamma: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    _limit_input("input", x)
    limit_dtype("gamma", gamma, FLOATS)
    return rms_norm(x, gamma.float() + 1, epsilon)


refuse_backward("npu::npu_add_rms_norm")
