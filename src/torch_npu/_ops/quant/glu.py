"""What the ops that quantise after SwiGLU share: the activation, its gradient, and their groups of rows."""

import itertools
import math

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_npu._ops.checks import require


def for_groups(argument: str, values: Tensor | None, groups: int, width: int) -> Tensor | None:
    """A row of `width`, or a single value, for each group."""
    if values is None:
        return None
    if values.numel() == groups * width and (values.dim() == 1 or values.shape[-1:] == (width,)):
        return values.reshape(groups, width)
    require(values.numel() == groups, argument, f"have shape [{groups}, {width}]", values.shape)
    return values.reshape(groups, 1)


def group_counts(group_index: Tensor | None, rows: int, *, is_cumulative: bool = False) -> list[int]:
    if group_index is None:
        return [rows]
    counts = group_index.tolist()
    if is_cumulative:
        counts = [end - start for start, end in itertools.pairwise([0, *counts])]
    fits = min(counts) >= 0 and sum(counts) <= rows
    require(fits, "group_index", f"count the rows of each group, {rows} or fewer in all", counts)
    return counts


def split_rows(counts: list[int], *matrices: Tensor) -> list[tuple[Tensor, ...]]:
    """Each group's rows of every matrix, and last the rows that no group has."""
    sizes = [*counts, len(matrices[0]) - sum(counts)]
    return list(zip(*(matrix.split(sizes) for matrix in matrices), strict=True))


def activate(
    x: Tensor, dim: int, left: bool, mode: int = 0, clamp_limit: float = 0, alpha: float = 1, bias: float = 0
) -> Tensor:
    """SwiGLU in float32. Modes 1 and 2 clamp, and mode 1 takes gate and value from alternate places."""
    if mode == 1:
        gate, value = x.unflatten(dim, (x.shape[dim] // 2, 2)).unbind(dim + 1)
    else:
        gate, value = x.tensor_split(2, dim)[:: 1 if left else -1]
    if mode == 0:
        return F.silu(gate).mul_(value)
    gate = gate.clamp(max=clamp_limit)
    return (gate * alpha).sigmoid_().mul_(gate).mul_(value.clamp(-clamp_limit, clamp_limit).add_(bias))


def swiglu_gradient(x: Tensor, grad: Tensor, left: bool = True, clamp_limit: float = 0) -> Tensor:
    """In float32. With a positive limit, nothing flows through the values that reach it."""
    order = 1 if left else -1
    gate, value = x.float().tensor_split(2, -1)[::order]
    dgate = dvalue = grad.float()
    if clamp_limit > 0:
        dgate, dvalue = dgate * (gate < clamp_limit), dvalue * (value.abs() < clamp_limit)
        gate, value = gate.clamp(max=clamp_limit), value.clamp(-clamp_limit, clamp_limit)
    return torch.cat([torch.ops.aten.silu_backward(dgate * value, gate), F.silu(gate).mul_(dvalue)][::order], -1)


def check_clamped_glu(clamp: float, alpha: float, bias: float) -> None:
    text = "clamp_limit should be positive finite"
    require(0 < clamp < math.inf, "clamp_limit", "be positive and finite", clamp, upstream=text)
    for name, value in (("glu_alpha", alpha), ("glu_bias", bias)):
        require(math.isfinite(value), name, "be finite", value, upstream=f"{name} should be finite")


def halved(x: Tensor, dim: int = -1) -> list[int]:
    shape = list(x.shape)
    shape[dim] //= 2
    return shape
