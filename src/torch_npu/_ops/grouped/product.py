"""One group's product, for each way in which its operands can be quantised."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_npu._card.units import ceil_div
from torch_npu._ops.checks import require, require_shape, required
from torch_npu._ops.grouped.groups import Group, multiply_into
from torch_npu._ops.quant import mx
from torch_npu._ops.quant.codec import decode_quant_param, decode_scale, encode
from torch_npu._ops.quant.dtypes import DType
from torch_npu._ops.quant.scaled_product import multiply, sum_over_groups
from torch_npu._ops.quant.scaling import spread

TILE = 128
ACTIVATIONS: dict[int, Callable[[Tensor], Tensor]] = {
    0: lambda y: y,
    1: torch.relu_,
    2: lambda y: F.gelu(y, approximate="tanh"),
    4: lambda y: (y * 1.702).sigmoid_().mul_(y),
    5: F.silu,
}


@dataclass
class Factors:
    """Two decoded matrices, and this group's part of each other argument. Scales of one byte are e8m0."""

    x: Tensor
    weight: Tensor
    scale: Tensor | None = None
    token_scale: Tensor | None = None
    bias: Tensor | None = None
    antiquant_scale: Tensor | None = None
    antiquant_offset: Tensor | None = None


def write_product(out: Tensor, factors: Factors, activation: int = 0) -> None:
    x, bias = factors.x, factors.bias
    if factors.scale is None and factors.token_scale is None and x.is_floating_point():
        multiply_into(out, x, _restored_weight(factors), bias)
        if activation:
            out.copy_(ACTIVATIONS[activation](out.float()))
    elif out.dtype is torch.int32:
        total = multiply(x, factors.weight)
        out.copy_(total if bias is None else total.add_(bias))
    else:
        y = ACTIVATIONS[activation](scaled_product(factors))
        if out.dtype is torch.int8 and factors.scale is not None and not factors.scale.is_floating_point():
            y += decode_quant_param(factors.scale)[1]
        out.copy_(encode(y, DType.int8) if out.dtype is torch.int8 else y)


def _restored_weight(factors: Factors) -> Tensor:
    """In the activations' dtype. With float16 scales each step rounds, as in upstream's test."""
    weight, scale, offset = factors.weight, factors.antiquant_scale, factors.antiquant_offset
    if scale is None:
        return weight
    require_shape("each group's antiquant_offset", offset, scale.shape)
    scale = _by_runs_of_terms("antiquant_scale", scale if scale.dtype is torch.float16 else decode_scale(scale), weight)
    runs = weight.unflatten(0, (len(scale), len(weight) // len(scale))).to(scale.dtype, copy=True)
    if offset is not None:
        runs += offset.unsqueeze(-2)
    return runs.mul_(scale[:, None]).flatten(0, 1).to(factors.x.dtype)


def _by_runs_of_terms(argument: str, scale: Tensor, weight: Tensor) -> Tensor:
    """A row of scales for each of some equal runs of the weight's rows."""
    (k, n), rows = weight.shape, torch.atleast_2d(scale)
    fits = rows.dim() == 2 and len(rows) and k % len(rows) == 0 and (rows.shape[1] == n or rows.numel() == 1)
    require(fits, f"each group's {argument}", f"have shape [{n}], or [G, {n}] where G divides {k}", scale.shape)
    return rows


def scaled_product(factors: Factors) -> Tensor:
    """The float32 product of quantised operands. An integer bias joins the sum, and a float one the scaled result."""
    x, weight, token_scale, bias = factors.x, factors.weight, factors.token_scale, factors.bias
    scale = factors.antiquant_scale if factors.scale is None else factors.scale
    scale = required("scale", scale, "unless int8 operands give int32")
    if scale.itemsize == 1:
        y = _with_mx_scales(x, token_scale, -1, "x") @ _with_mx_scales(weight, scale, 0, "weight")
    elif x.is_floating_point() and scale.dim() == 2:
        y = _by_tiles(x, weight, token_scale, scale)
    else:
        rows = _by_runs_of_terms("scale", decode_scale(scale), weight)
        if factors.scale is not None and factors.antiquant_scale is not None:
            runs = _by_runs_of_terms("antiquant_scale", factors.antiquant_scale.float(), weight)
            require_shape("each group's scale", scale, weight.shape[1:])
            y = sum_over_groups(x, weight, len(weight) // len(runs), runs).mul_(rows)
        elif len(rows) > 1:
            y = sum_over_groups(x, weight, len(weight) // len(rows), rows)
        else:
            y = multiply(x, weight)
            if bias is not None and not bias.is_floating_point():
                y, bias = y.add_(bias), None
            y = y.float().mul_(rows)
        y = times_token_scale(y, token_scale)
    return y if bias is None else y.add_(bias)


def times_token_scale(y: Tensor, token_scale: Tensor | None) -> Tensor:
    require_shape("each group's scale of x", token_scale, (len(y),), (len(y), 1), (1,), ())
    return y if token_scale is None else y.mul_(token_scale.reshape(-1, 1))


def _with_mx_scales(values: Tensor, scale: Tensor | None, axis: int, name: str) -> Tensor:
    argument = f"each group's scale of {name}"
    require(scale is not None and scale.itemsize == 1, argument, "hold e8m0 bytes", getattr(scale, "dtype", None))
    assert scale is not None
    if scale.dim() == 2:
        scale = mx.pair(scale.view(torch.uint8), axis % 2)
    return mx.dequantize(values.float(), scale, axis=axis, argument=argument)


def _by_tiles(x: Tensor, weight: Tensor, token_scale: Tensor | None, scale: Tensor) -> Tensor:
    deep, wide = (ceil_div(size, TILE) for size in weight.shape)
    require_shape("each group's scale", scale, (deep, wide))
    require(token_scale is not None, "per_token_scale", "be given with a scale for each tile", None)
    require_shape("each group's scale of x", token_scale, (len(x), deep))
    return sum_over_groups(x, weight, TILE, spread(scale.float(), 1, TILE, weight.shape[1]), token_scale)


def split_product(factors: Factors, *, sums: torch.dtype) -> Tensor:
    """int8 by int4, in float32. The card multiplies the two halves of each byte apart, which together make `x - 8`.

    The bias is there to undo that, so it comes before the tokens' scales. `sums` holds each half's running total.
    """
    x, weight, scale = factors.x, factors.weight, factors.scale
    scale = required("scale", scale, "for int8 by int4")
    rows = _by_runs_of_terms("scale", decode_scale(scale), weight)
    halves, size = torch.cat((x >> 4, (x & 15) - 8)), len(weight) // len(rows)
    total = x.new_zeros((len(halves), weight.shape[1]), dtype=sums)
    for run, row in enumerate(rows):
        terms = slice(run * size, (run + 1) * size)
        total += multiply(halves[:, terms], weight[terms]).float().mul_(row).to(sums)
    y = torch.add(total[len(x) :].float(), total[: len(x)], alpha=16)
    return times_token_scale(y if factors.bias is None else y.add_(factors.bias), factors.token_scale)


def factors_of_terms(
    x: Tensor, weight: Tensor, scale: Tensor | None, token_scale: Tensor | None, group: Group, groups: int
) -> Factors:
    """One group's factors where the terms of the sum are split, as in a weight's gradient.

    Blocks start afresh in each group, so one that starts at term `k` has its scales from `k // block + group`.
    """
    (m, k), n = x.shape, weight.shape[1]
    factors = Factors(x[:, group.span], weight[group.span])
    if scale is None:
        return factors
    is_mx = scale.itemsize == 1
    block = 2 * mx.BLOCK if is_mx else TILE
    blocks, pair = k // block + groups, (2,) * is_mx
    shapes = (blocks, n, 2) if is_mx else (blocks, ceil_div(n, TILE)), (m, blocks, *pair)
    if is_mx or (token_scale is not None and (scale.shape, token_scale.shape) == shapes):
        require_shape("the scale of weight", scale, shapes[0])
        require_shape("the scale of x", token_scale, shapes[1])
        first, count = group.start // block + group.expert, ceil_div(group.end - group.start, block)
        factors.scale = scale.narrow(0, first, count)
        factors.token_scale = None if token_scale is None else token_scale.narrow(1, first, count)
    else:
        require_shape("the scale of weight", scale, (groups, n), (groups, 1), (groups,))
        require_shape("the scale of x", token_scale, (groups, m), (groups, 1), (groups,))
        factors.scale = scale[group.expert]
        factors.token_scale = None if token_scale is None else token_scale[group.expert]
    return factors
