"""Which anchors answer for which true boxes, and which of them are trained on."""

import torch
from torch import Tensor

from torch_npu._card.errors import Code
from torch_npu._core import dispatch, native
from torch_npu._ops.call import FusedCall
from torch_npu._ops.checks import limit_dtype, require, require_rank, require_shape, require_sizes
from torch_npu._ops.registry import fused
from torch_npu._ops.vision.coders import centres, limit_narrow_integers
from torch_npu._ops.vision.overlaps import require_boxes


@fused("npu_anchor_response_flags(Tensor self, int[2] featmap_size, int[2] stride, int num_base_anchors) -> Tensor")
def npu_anchor_response_flags(boxes: Tensor, size: list[int], stride: list[int], anchors: int) -> Tensor:
    """1 for the anchors of each cell that holds a box's centre. `size` is height, width, but `stride` is x, y."""
    require_sizes("featmap_size", size, 2, least=1)
    require_boxes("input", boxes)
    limit_dtype("input", boxes, [torch.float16, torch.float32])
    require_sizes("stride", stride, 2, least=1)
    require(anchors >= 0, "num_base_anchors", "not be negative", anchors)
    x, y = ((centres(boxes)[:, i] / stride[i]).nan_to_num().clamp(0, size[1 - i] - 1).long() for i in (0, 1))
    return boxes.new_zeros(size[0] * size[1], anchors, dtype=torch.uint8).index_fill_(0, y * size[1] + x, 1).view(-1)


@fused(
    "npu_grid_assign_positive(Tensor self, Tensor overlaps, Tensor box_responsible_flags, Tensor max_overlaps,"
    " Tensor argmax_overlaps, Tensor gt_max_overlaps, Tensor gt_argmax_overlaps, int num_gts, float pos_iou_thr,"
    " float min_pos_iou, bool gt_max_assign_all) -> Tensor"
)
class GridAssignPositive(FusedCall):
    """The last two steps of MMDetection's `GridAssigner`. An anchor gets 1 more than its true box's index."""

    input: Tensor
    overlaps: Tensor
    box_responsible_flags: Tensor
    max_overlaps: Tensor
    argmax_overlaps: Tensor
    gt_max_overlaps: Tensor
    gt_argmax_overlaps: Tensor
    num_gts: int
    pos_iou_thr: float
    min_pos_iou: float
    gt_max_assign_all: bool

    def check(self) -> None:
        limit_narrow_integers("argmax_overlaps", self.argmax_overlaps)
        limit_narrow_integers("gt_argmax_overlaps", self.gt_argmax_overlaps)
        require_rank("overlaps", self.overlaps, 2)
        for name in ("input", "box_responsible_flags", "max_overlaps", "argmax_overlaps"):
            require_shape(name, getattr(self, name), self.overlaps.shape[1:])
        for name in ("gt_max_overlaps", "gt_argmax_overlaps"):
            require_shape(name, getattr(self, name), self.overlaps.shape[:1])

    def shapes(self) -> Tensor:
        return self.input.new_empty(self.input.shape)

    def compute(self) -> Tensor:
        responsible, places = self.box_responsible_flags.bool(), torch.arange(len(self.input))
        is_positive = responsible & (self.max_overlaps > self.pos_iou_thr)
        assigned = torch.where(is_positive, self.argmax_overlaps + 1, self.input).to(self.input.dtype)
        for truth, best in enumerate(self.gt_max_overlaps[: max(self.num_gts, 0)]):
            if best > self.min_pos_iou:
                is_best = (
                    self.overlaps[truth] == best if self.gt_max_assign_all else places == self.gt_argmax_overlaps[truth]
                )
                assigned.masked_fill_(is_best & responsible, truth + 1)
        return assigned


@fused("npu_random_choice_with_mask(Tensor x, int count=256, int seed=0, int seed2=0) -> (Tensor, Tensor)", random=True)
class RandomChoice(FusedCall):
    """The indices of up to `count` true elements, shuffled and padded with 0, and which of them are real."""

    x: Tensor
    count: int
    seed: int
    seed2: int

    def check(self) -> None:
        x, count = self.x, self.count
        text = "The input.dtype should be bool, but get"
        require(x.dtype is torch.bool, "x", "have dtype bool", x.dtype, Code.TYPE, upstream=text)
        text = f"The input.dim should be in [1, 5], but get{x.dim()}"
        require(1 <= x.dim() <= 5, "x", "have 1 to 5 dimensions", x.shape, upstream=text)
        text = f"The count must greater than 0, but get{count}"
        require(count > 0, "count", "be positive", count, Code.VALUE, upstream=text)

    def shapes(self) -> tuple[Tensor, Tensor]:
        return self.x.new_empty(self.count, self.x.dim(), dtype=torch.int32), self.x.new_empty(self.count)

    def compute(self) -> tuple[Tensor, Tensor]:
        seeds = (self.seed % 2**63, self.seed2 % 2**63) if self.seed or self.seed2 else dispatch.draw_seed_and_offset()
        found, indices = self.x.nonzero(), self.shapes()[0].zero_()
        chosen = torch.randperm(len(found), generator=native.host_generator(*seeds))[: self.count]
        indices[: len(chosen)] = found[chosen]
        return indices, torch.arange(self.count) < len(chosen)


@fused(
    "npu_sub_sample(Tensor self, int per_images, float positive_fraction) -> Tensor",
    refused="Upstream has no page, test or caller that says which labels it keeps.",
)
class SubSample(FusedCall):
    input: Tensor
    per_images: int
    positive_fraction: float

    def shapes(self) -> Tensor:
        return self.input.new_empty(self.input.shape)
