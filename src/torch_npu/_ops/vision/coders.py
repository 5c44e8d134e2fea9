"""Between upright boxes and the offsets from anchors that a detector learns, as MMDetection defines them."""

import math
from typing import Any

import torch
from torch import Tensor

from torch_npu._card.dtypes import FLOATS
from torch_npu._card.errors import Code
from torch_npu._card.rules import saturation
from torch_npu._ops.checks import limit, limit_dtype, require, require_shape
from torch_npu._ops.registry import fused
from torch_npu._ops.vision.overlaps import require_boxes, sides

_MOST_YOLO_ANCHORS = 20480
_YOLO_FLOOR = 1e-6


def centres(boxes: Tensor) -> Tensor:
    return (boxes[:, :2].float() + boxes[:, 2:]) / 2


def _check_pair(name: str, boxes: Tensor, other_name: str, others: Tensor) -> None:
    require_boxes(name, boxes)
    require_boxes(other_name, others, boxes.shape[0])
    limit_dtype(name, boxes, FLOATS)
    limit_dtype(other_name, others, FLOATS)


@fused(
    "npu_bounding_box_encode(Tensor anchor_box, Tensor ground_truth_box, float means0, float means1, float means2,"
    " float means3, float stds0, float stds1, float stds2, float stds3) -> Tensor"
)
def npu_bounding_box_encode(anchors: Tensor, truths: Tensor, *moments: float) -> Tensor:
    """A box includes its last pixel. The results that upstream recorded are float16 values, whatever the dtype."""
    _check_pair("anchor_box", anchors, "ground_truth_box", truths)
    size = sides(anchors.float()) + 1
    ratio = ((sides(truths.float()) + 1) / size).half().float()
    # A chip without nan takes the logarithm of the magnitude.
    growth = (ratio.abs() if saturation.is_on() else ratio).log()
    deltas = torch.cat([(centres(truths) - centres(anchors)) / size, growth], 1).half().float()
    columns = [(deltas[:, i] - moments[i]) / moments[4 + i] for i in range(4)]
    return torch.stack(columns, 1).half().to(anchors.dtype)


@fused(
    "npu_bounding_box_decode(Tensor rois, Tensor deltas, float means0, float means1, float means2, float means3,"
    " float stds0, float stds1, float stds2, float stds3, int[1] max_shape, float wh_ratio_clip) -> Tensor"
)
def npu_bounding_box_decode(rois: Tensor, deltas: Tensor, *rest: Any) -> Tensor:
    *moments, max_shape, wh_ratio_clip = rest
    _check_pair("rois", rois, "deltas", deltas)
    require(len(max_shape) == 2, "max_shape", "be a height and a width", max_shape)
    require(wh_ratio_clip > 0, "wh_ratio_clip", "be positive", wh_ratio_clip)
    columns = [deltas[:, i].float() * moments[4 + i] + moments[i] for i in range(4)]
    shift, growth = torch.stack(columns, 1).split(2, 1)
    size, most = sides(rois.float()) + 1, abs(math.log(wh_ratio_clip))
    centre, reach = centres(rois) + size * shift, (size * growth.clamp(-most, most).exp() - 1) / 2
    corners = zip(torch.cat([centre - reach, centre + reach], 1).unbind(1), max_shape[::-1] * 2, strict=True)
    return torch.stack([corner.clamp(0, length - 1) for corner, length in corners], 1).to(rois.dtype)


@fused("npu_yolo_boxes_encode(Tensor self, Tensor gt_bboxes, Tensor stride, bool performance_mode=False) -> Tensor")
def npu_yolo_boxes_encode(anchors: Tensor, truths: Tensor, stride: Tensor, performance_mode: bool) -> Tensor:
    _check_pair("input", anchors, "gt_bboxes", truths)
    if (count := anchors.shape[0]) > _MOST_YOLO_ANCHORS:
        text = f"anchor_boxes only support max [{_MOST_YOLO_ANCHORS}] num, but got num {count}"
        limit(False, "input", f"hold at most {_MOST_YOLO_ANCHORS} boxes", count, upstream=text)
    require_shape("stride", stride, (count,))
    limit_narrow_integers("stride", stride, "strdie")
    offset = ((centres(truths) - centres(anchors)) / stride[:, None] + 0.5).clamp(_YOLO_FLOOR, 1 - _YOLO_FLOOR)
    growth = (sides(truths.float()) / sides(anchors.float())).clamp(min=_YOLO_FLOOR).log()
    return torch.cat([offset, growth], 1).to(truths.dtype)


def limit_narrow_integers(argument: str, tensor: Tensor, spelt: str = "") -> None:
    """`spelt` is the argument's name in upstream's text, where that misspells it."""
    fits = not tensor.is_floating_point() and tensor.dtype is not torch.int64
    text = f"int32 {spelt or argument} tensor expected but got a tensor with dtype: "
    limit(fits, argument, "have dtype int32", tensor.dtype, Code.TYPE, upstream=text)
