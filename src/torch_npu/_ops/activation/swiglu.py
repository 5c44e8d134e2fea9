"""SiLU-gated linear units."""

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_npu._card.chips import A2_AND_LATER
from torch_npu._ops.activation.gating import halved_dim, halved_shape, halves
from torch_npu._ops.checks import limit_dtype, require, require_rank, require_shape
from torch_npu._ops.registry import fused
from torch_npu._ops.tiles import tiles, tiles_with_scratch, widened


@fused(
    "npu_swiglu(Tensor self, int dim=-1) -> Tensor",
    differentiable=("self",),
    backward=lambda grad, self, dim: torch.ops.npu.npu_swiglu_backward(grad, self, dim),
    fake=lambda x, dim: x.new_empty(halved_shape(x, dim)),
)
def npu_swiglu(x: Tensor, dim: int) -> Tensor:
    gate, value = halves(x, halved_dim("input", x, dim))
    if x.dtype is torch.float32:
        return F.silu(gate).mul_(value)
    y = x.new_empty(gate.shape)
    for gate_tile, value_tile, y_tile, a, b in tiles_with_scratch(2, gate, value, y, along=range(x.dim())):
        y_tile.copy_(F.silu(a.copy_(gate_tile), inplace=True).mul_(b.copy_(value_tile)))
    return y


@fused(
    "npu_swiglu_backward(Tensor grad_output, Tensor self, int dim=-1) -> Tensor",
    differentiable=(),
    fake=lambda grad, x, dim: x.new_empty(x.shape),
)
def npu_swiglu_backward(grad: Tensor, x: Tensor, dim: int) -> Tensor:
    dim = halved_dim("input", x, dim)
    limit_dtype("grad_output", grad, [x.dtype])
    require_shape("grad_output", grad, halved_shape(x, dim))
    dx = x.new_empty(x.shape)
    parts = grad, *halves(x, dim), *halves(dx, dim)
    for grad_tile, gate, value, dgate, dvalue, a, b, c in tiles_with_scratch(3, *parts, along=range(x.dim())):
        grad_tile, gate = widened(grad_tile, a), widened(gate, b)
        torch.mul(grad_tile, widened(value, c), out=c)
        dgate.copy_(torch.ops.aten.silu_backward.grad_input(c, gate, grad_input=c))
        dvalue.copy_(torch.ops.aten.silu.out(gate, out=c).mul_(grad_tile))
    return dx


@fused(
    "npu_clipped_swiglu(Tensor x, *, Tensor? group_index=None, int dim=-1, float alpha=1.702, float limit=7.0,"
    " float bias=1.0, bool interleaved=True) -> Tensor",
    differentiable=(),
    fake=lambda x, *, dim, **_: x.new_empty(halved_shape(x, dim)),
    chips=A2_AND_LATER,
)
def npu_clipped_swiglu(
    x: Tensor, *, group_index: Tensor | None, dim: int, alpha: float, limit: float, bias: float, interleaved: bool
) -> Tensor:
    dim = halved_dim("x", x, dim)
    limit_dtype("group_index", group_index, [torch.int64])
    require_rank("group_index", group_index, 1)
    # The dimensions from `dim` on are merged first, so interleaved pairs are neighbours in the last of them.
    rows = x.reshape(x.shape[:dim].numel(), x.shape[dim:].numel())
    used = len(rows) if group_index is None else int(group_index.sum())
    require(used >= 0, "group_index", "have a sum that is not negative", used)

    y = x.new_empty(len(rows), rows.shape[1] // 2)
    y[used:] = 0
    gate, value = (rows[:used, ::2], rows[:used, 1::2]) if interleaved else halves(rows[:used], 1)
    for gate_tile, value_tile, y_tile in tiles(gate, value, y[:used], along=(0, 1)):
        clipped = gate_tile.float().clamp(max=limit)
        y_tile.copy_((alpha * clipped).sigmoid_().mul_(clipped).mul_(value_tile.float().clamp(-limit, limit) + bias))
    return y.view(halved_shape(x, dim))
