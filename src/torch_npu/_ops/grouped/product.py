"""One group's product, for each way in which its operands can be quantised."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_npu._card.dtypes import SCALE_WORDS
from torch_npu._card.units import ceil_div
from torch_npu._ops.checks import require, require_shape, required
from torch_npu._ops.grouped.groups import Group, multiply_into
from torch_npu._ops.quant import mx
from torch_npu._ops.quant.codec import decode_quant_param, decode_scale, encode
from torch_npu._ops.quant.dtypes import INT_KINDS, DType
from torch_npu._ops.quant.scaled_product import multiply, sum_over_groups
from torch_npu._ops.quant.scaling import spread

_TILE = 128
ACTIVATIONS: dict[int, Callable[[Tensor], Tensor]] = {
    0: lambda y: y,
    1: torch.relu_,
    2: lambda y: F.gelu(y, approximate="tanh"),
    4: lambda y: (y * 1.702).sigmoid_().mul_(y),
    5: F.silu,
}


class Scales(NamedTuple):
    """One group's part of each argument that goes with its two matrices. Scales of one byte are e8m0."""

    scale: Tensor | None = None
    token_scale: Tensor | None = None
    bias: Tensor | None = None
    antiquant_scale: Tensor | None = None
    antiquant_offset: Tensor | None = None
    offset: Tensor | None = None  # for int8 by int4: added to the scaled weight, with a row for each run of terms

    def check(self, m: int, k: int, n: int, x_kind: DType) -> None:
        """For a product of `[m, k]` and `[k, n]` that is not a plain sum of integers."""
        tokens, is_float = self.token_scale, x_kind not in INT_KINDS
        if self.scale is None and tokens is None and is_float:
            if self.antiquant_scale is not None:
                require_shape("each group's antiquant_offset", self.antiquant_offset, self.antiquant_scale.shape)
                _check_runs("antiquant_scale", self.antiquant_scale, k, n)
            return
        scale = self.of_weight()
        if scale.itemsize == 1:
            _check_mx("x", tokens, (m, k), 1)
            _check_mx("weight", scale, (k, n), 0)
        elif is_float and scale.dim() == 2:
            require_shape("each group's scale", scale, (ceil_div(k, _TILE), ceil_div(n, _TILE)))
            required("per_token_scale", tokens, "with a scale for each tile")
            require_shape("each group's scale of x", tokens, (m, ceil_div(k, _TILE)))
        else:
            _check_runs("scale", scale, k, n)
            if self.scale is not None and self.antiquant_scale is not None:
                _check_runs("antiquant_scale", self.antiquant_scale, k, n)
                require_shape("each group's scale", scale, (n,))
            require_shape("each group's scale of x", tokens, (m,), (m, 1), (1,), ())

    def of_weight(self) -> Tensor:
        scale = self.antiquant_scale if self.scale is None else self.scale
        return required("scale", scale, "unless int8 operands give int32")


def _check_runs(argument: str, scale: Tensor, k: int, n: int) -> None:
    """A row of scales for each of some equal runs of the weight's rows."""
    runs, width = (1, 1, *scale.shape)[-2:]
    fits = scale.dim() <= 2 and runs and k % runs == 0 and (width == n or scale.numel() == 1)
    require(fits, f"each group's {argument}", f"have shape [{n}], or [G, {n}] where G divides {k}", scale.shape)


def _check_mx(name: str, scale: Tensor | None, shape: tuple[int, int], axis: int) -> None:
    """The scales may be in pairs, or one by one."""
    if scale is not None and scale.dim() == 2 and scale.itemsize == 1:
        blocks, other = scale.shape[axis], scale.shape[1 - axis]
        if other == shape[1 - axis] and ceil_div(blocks, 2) == ceil_div(shape[axis], 2 * mx.BLOCK):
            return
    mx.require_scale(f"each group's scale of {name}", scale, shape, axis)


def write_product(out: Tensor, x: Tensor, weight: Tensor, scales: Scales, activation: int) -> None:
    """`x` and `weight` are decoded."""
    if scales.scale is None and scales.token_scale is None and x.is_floating_point():
        multiply_into(out, x, restored_weight(weight, scales, x.dtype), scales.bias)
        if activation:
            out.copy_(ACTIVATIONS[activation](out.float()))
    elif out.dtype is torch.int32:
        total = multiply(x, weight)
        out.copy_(total if scales.bias is None else total.add_(scales.bias))
    else:
        y = ACTIVATIONS[activation](scaled_product(x, weight, scales))
        if out.dtype is torch.int8 and scales.scale is not None and scales.scale.dtype in SCALE_WORDS:
            y += decode_quant_param(scales.scale)[1]
        out.copy_(encode(y, DType.int8) if out.dtype is torch.int8 else y)


def restored_weight(weight: Tensor, scales: Scales, dtype: torch.dtype) -> Tensor:
    """In the activations' dtype. With float16 scales each step rounds, as in upstream's test."""
    scale, offset = scales.antiquant_scale, scales.antiquant_offset
    if scale is None:
        return weight
    scale = torch.atleast_2d(scale if scale.dtype is torch.float16 else decode_scale(scale))
    runs = weight.unflatten(0, (len(scale), len(weight) // len(scale))).to(scale.dtype, copy=True)
    if offset is not None:
        runs += torch.atleast_2d(offset)[:, None]
    return runs.mul_(scale[:, None]).flatten(0, 1).to(dtype)


def scaled_product(x: Tensor, weight: Tensor, scales: Scales) -> Tensor:
    """The float32 product of quantised operands. An integer bias joins the sum, and a float one the scaled result."""
    scale, token_scale, bias = scales.of_weight(), scales.token_scale, scales.bias
    if scale.itemsize == 1:
        y = _with_mx_scales(x, required("the scale of x", token_scale), 1) @ _with_mx_scales(weight, scale, 0)
    elif x.is_floating_point() and scale.dim() == 2:
        y = sum_over_groups(x, weight, _TILE, spread(scale.float(), 1, _TILE, weight.shape[1]), token_scale)
    else:
        rows = torch.atleast_2d(decode_scale(scale))
        if scales.scale is not None and scales.antiquant_scale is not None:
            runs = torch.atleast_2d(scales.antiquant_scale.float())
            y = sum_over_groups(x, weight, len(weight) // len(runs), runs).mul_(rows)
        elif len(rows) > 1:
            y = sum_over_groups(x, weight, len(weight) // len(rows), rows)
        else:
            y = multiply(x, weight)
            if bias is not None and not bias.is_floating_point():
                y, bias = y.add_(bias), None
            y = y.float().mul_(rows)
        y = _times_token_scale(y, token_scale)
    return y if bias is None else y.add_(bias)


def _times_token_scale(y: Tensor, token_scale: Tensor | None) -> Tensor:
    return y if token_scale is None else y.mul_(token_scale.reshape(-1, 1))


def _with_mx_scales(values: Tensor, scale: Tensor, axis: int) -> Tensor:
    paired = mx.pair(scale.view(torch.uint8), axis) if scale.dim() == 2 else scale
    return mx.dequantize(values.float(), paired, axis=axis)


def split_product(x: Tensor, weight: Tensor, scales: Scales, *, sums: torch.dtype) -> Tensor:
    """int8 by int4, in float32. The card multiplies the two halves of each byte apart, which together make `x - 8`.

    The bias is there to undo that, so it comes before the tokens' scales. `sums` holds each half's running total.
    """
    rows = torch.atleast_2d(decode_scale(scales.of_weight()))
    halves, size = torch.cat((x >> 4, (x & 15) - 8)), len(weight) // len(rows)
    total = x.new_zeros((len(halves), weight.shape[1]), dtype=sums)
    for run, row in enumerate(rows):
        terms = slice(run * size, (run + 1) * size)
        total += multiply(halves[:, terms], weight[terms]).float().mul_(row).to(sums)
    y = torch.add(total[len(x) :].float(), total[: len(x)], alpha=16)
    if scales.offset is not None:
        y += x.unflatten(1, (len(rows), size)).sum(2).float() @ torch.atleast_2d(scales.offset).float()
    return _times_token_scale(y if scales.bias is None else y.add_(scales.bias), scales.token_scale)


def block_of_terms(sizes: tuple[int, int, int], scale: Tensor, token_scale: Tensor | None, groups: int) -> int:
    """Checks the scales where the terms of the sum are split. Gives the terms in a block, or 0 for none."""
    (m, k, n), is_mx = sizes, scale.itemsize == 1
    block = 2 * mx.BLOCK if is_mx else _TILE
    blocks, pair = k // block + groups, (2,) * is_mx
    shapes = (blocks, n, 2) if is_mx else (blocks, ceil_div(n, _TILE)), (m, blocks, *pair)
    if is_mx or (token_scale is not None and (scale.shape, token_scale.shape) == shapes):
        require_shape("the scale of weight", scale, shapes[0])
        require_shape("the scale of x", required("the scale of x", token_scale, "with MX scales"), shapes[1])
        return block
    require_shape("the scale of weight", scale, (groups, n), (groups, 1), (groups,))
    require_shape("the scale of x", token_scale, (groups, m), (groups, 1), (groups,))
    return 0


def scales_of_terms(scale: Tensor | None, token_scale: Tensor | None, group: Group, block: int) -> Scales:
    """Blocks start afresh in each group, so one that starts at term `k` has its scales from `k // block + group`."""
    if scale is None:
        return Scales()
    if not block or token_scale is None:
        return Scales(scale[group.expert], None if token_scale is None else token_scale[group.expert])
    first, count = group.start // block + group.expert, ceil_div(group.end - group.start, block)
    return Scales(scale.narrow(0, first, count), token_scale.narrow(1, first, count))
