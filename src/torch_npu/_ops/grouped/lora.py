"""Adding each token's own LoRA update to a layer's output."""

import torch
from torch import Tensor

from torch_npu._aten import wide
from torch_npu._card.chips import INFERENCE_AND_LATER
from torch_npu._ops.call import FusedCall
from torch_npu._ops.checks import limit, limit_dtype, limit_not_empty, require, require_integers, require_shape
from torch_npu._ops.registry import fused

_NEEDS_VALUES = "that indices name adapters that exist"


@fused(
    "npu_batch_gather_matmul(Tensor self, Tensor x, Tensor weight_b, Tensor indices, Tensor? weight_a=None,"
    " int layer_idx=0, float scale=1e-3, int y_offset=0, int y_slice_size=-1) -> Tensor",
    writes=("self",),
    chips=INFERENCE_AND_LATER,
    needs_values=_NEEDS_VALUES,
)
@fused(
    "npu_batch_gather_matmul_(Tensor(a!) self, Tensor x, Tensor weight_b, Tensor indices, Tensor? weight_a=None,"
    " int layer_idx=0, float scale=1e-3, int y_offset=0, int y_slice_size=-1) -> Tensor(a!)",
    writes=("self",),
    chips=INFERENCE_AND_LATER,
    needs_values=_NEEDS_VALUES,
)
class BatchGatherMatmul(FusedCall):
    """On the card both versions write to `self`. An index of -1 chooses no adapter."""

    input: Tensor
    x: Tensor
    weight_b: Tensor
    indices: Tensor
    weight_a: Tensor | None
    layer_idx: int
    scale: float
    y_offset: int
    y_slice_size: int

    def check(self) -> None:
        y, x, up, indices, prefix = self.input, self.x, self.weight_b, self.indices, "batch_gather_matmul: Input "
        text = prefix + "y and x should be 2D tensor"
        require(y.dim() == x.dim() == 2, "self and x", "have 2 dimensions", [y.dim(), x.dim()], upstream=text)
        require(
            up.dim() == 4, "weight_b", "have 4 dimensions", up.shape, upstream=prefix + "weight_b should be 4D tensor"
        )
        text = prefix + "indices tensor should be the same size as the y shape 0"
        require(indices.shape == y.shape[:1], "indices", f"have shape [{len(y)}]", indices.shape, upstream=text)
        require_integers("indices", indices)
        adapters, layers, width, rank = up.shape
        require_shape("x", x, (len(y), rank if self.weight_a is None else x.shape[1]))
        require_shape("weight_a", self.weight_a, (adapters, layers, rank, x.shape[1]))
        require(0 <= self.layer_idx < layers, "layer_idx", f"be below {layers}", self.layer_idx)
        size = y.shape[1] if self.y_slice_size == -1 else self.y_slice_size
        require(size == width, "y_slice_size", f"be the {width} rows of each matrix in weight_b", size)
        require(
            0 <= self.y_offset <= y.shape[1] - width, "y_offset", f"keep {width} columns inside self", self.y_offset
        )
        for name, tensor in (("self", y), ("x", x), ("weight_b", up), ("weight_a", self.weight_a)):
            limit_dtype(name, tensor, [torch.float16])
        limit_dtype("indices", indices, [torch.int32])
        limit_not_empty(x=x, weight_b=up)
        is_aligned = x.shape[1] % 16 == width % 16 == 0
        limit(is_aligned, "x and weight_b", "have widths that are multiples of 16", [x.shape[1], width])
        if self.weight_a is not None:
            limit(rank % 16 == 0 and rank <= 128, "weight_a", "have a rank that is a multiple of 16, up to 128", rank)

    def shapes(self) -> None:
        return None

    def compute(self) -> None:
        chosen, (adapters, _, width, _) = self.indices.unique().tolist(), self.weight_b.shape
        require(all(-1 <= index < adapters for index in chosen), "indices", f"be -1, or below {adapters}", chosen)
        for adapter in (index for index in chosen if index >= 0):
            rows = (self.indices == adapter).nonzero()[:, 0]
            y = self.x[rows]
            # Each step rounds, as in upstream's test of the op.
            for weight in (self.weight_a, self.weight_b):
                y = y if weight is None else wide.matmul(y, weight[adapter, self.layer_idx].t(), self.input.dtype)
            self.input.narrow(1, self.y_offset, width)[rows] += y.mul_(self.scale)
