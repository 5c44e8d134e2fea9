"""Pooling of regions of interest. Each bin is a weighted sum whose weights factor into rows and columns."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from torch_npu._card.dtypes import FLOATS
from torch_npu._ops.call import FusedCall
from torch_npu._ops.checks import (
    limit,
    limit_dtype,
    require,
    require_choice,
    require_rank,
    require_shape,
    require_sizes,
)
from torch_npu._ops.registry import fused

# Of one region: its image, the rows and columns that it touches, and their weights for each bin.
Window = tuple[int, slice, slice, Tensor, Tensor]
_ROIS_IN_RANGE = "finite regions, of images that exist"
_MOST_SAMPLES = 1 << 16


def _window(image: int, down: Tensor, across: Tensor) -> Window:
    rows, columns = (
        slice(int(used[0]), int(used[-1]) + 1) if len(used := weights.any(0).nonzero()) else slice(0, 0)
        for weights in (down, across)
    )
    return image, rows, columns, down[:, rows], across[:, columns]


def _require_finite(rois: Tensor, scale: float) -> None:
    require((rois.float() * scale).isfinite().all(), "rois", "be finite once scaled", "inf or nan")


class _Align(FusedCall):
    """`roi_end_mode` 0 is torchvision's `aligned=False`, 1 counts the last pixel in, and 2 and 3 are `aligned=True`."""

    input: Tensor
    rois: Tensor
    spatial_scale: float
    pooled_height: int
    pooled_width: int
    sample_num: int
    roi_end_mode: int | None

    def check(self) -> None:
        require_rank("input", self.input, 4)
        limit_dtype("input", self.input, FLOATS)
        require(self.rois.dim() == 2 and self.rois.shape[1] == 5, "rois", "have shape [n, 5]", self.rois.shape)
        require_sizes("the pooled height and width", [self.pooled_height, self.pooled_width], least=1)
        require_choice("roi_end_mode", self.roi_end_mode or 0, range(4))
        require(self.sample_num <= _MOST_SAMPLES, "sample_num", f"be at most {_MOST_SAMPLES}", self.sample_num)

    def weights(self, first: float, last: float, bins: int, size: int) -> Tensor:
        mode = 1 if self.roi_end_mode is None else self.roi_end_mode
        start, length = first * self.spatial_scale - 0.5 * (mode > 1), (last + (mode == 1) - first) * self.spatial_scale
        length = length if mode > 1 else max(length, 1)
        samples = self.sample_num if self.sample_num > 0 else math.ceil(length / bins)
        weights = torch.zeros(bins, size, dtype=torch.float32)
        if samples <= 0 or not size:
            return weights
        step, low, high = length / bins / samples, 0, bins * samples
        if self.sample_num <= 0:
            # However large the region, only the samples near the image count.
            low, high = max(low, math.floor((-1 - start) / step) - 1), min(high, math.ceil((size - start) / step) + 1)
        if low >= high:
            return weights
        index = torch.arange(high - low, dtype=torch.float64) + float(low)
        places = start + (index + 0.5) * step
        share = ((places >= -1) & (places <= size)).double() / float(samples)
        owner, places = (index // float(samples)).long().clamp(max=bins - 1), places.clamp(0, size - 1)
        weights.index_put_((owner, places.long()), (share * (1 - places.frac())).float(), accumulate=True)
        return weights.index_put_((owner, places.ceil().long()), (share * places.frac()).float(), accumulate=True)

    def windows(self, shape: Sequence[int]) -> Iterator[Window]:
        _require_finite(self.rois, self.spatial_scale)
        for image, x1, y1, x2, y2 in self.rois.tolist():
            require(0 <= image < shape[0], "rois", f"start with an image's index, below {shape[0]}", image)
            down = self.weights(y1, y2, self.pooled_height, shape[2])
            yield _window(int(image), down, self.weights(x1, x2, self.pooled_width, shape[3]))


@fused(
    "npu_roi_align(Tensor self, Tensor rois, float spatial_scale, int pooled_height, int pooled_width, int sample_num,"
    " int roi_end_mode) -> Tensor",
    needs_values=_ROIS_IN_RANGE,
)
class RoiAlign(_Align):
    def shapes(self) -> Tensor:
        shape = self.rois.shape[0], self.input.shape[1], self.pooled_height, self.pooled_width
        return self.input.new_empty(shape, dtype=torch.float16 if self.rois.dtype is torch.float16 else None)

    def compute(self) -> Tensor:
        result = self.shapes()
        for index, (image, rows, columns, down, across) in enumerate(self.windows(self.input.shape)):
            result[index] = down @ self.input[image, :, rows, columns].float() @ across.t()
        return result


@fused(
    "npu_roi_alignbk(Tensor self, Tensor rois, int[] xdiff_shape, int pooled_width, int pooled_height,"
    " float spatial_scale, int sample_num, int? roi_end_mode=None) -> Tensor",
    needs_values=_ROIS_IN_RANGE,
)
class RoiAlignBackward(_Align):
    xdiff_shape: list[int]

    def check(self) -> None:
        super().check()
        require_sizes("xdiff_shape", self.xdiff_shape, 4)
        require_shape("input", self.input, (len(self.rois), self.xdiff_shape[1], self.pooled_height, self.pooled_width))

    def shapes(self) -> Tensor:
        return self.input.new_empty(self.xdiff_shape)

    def compute(self) -> Tensor:
        dx = self.input.new_zeros(self.xdiff_shape, dtype=torch.float32)
        for grad, (image, rows, columns, down, across) in zip(self.input, self.windows(dx.shape), strict=True):
            dx[image, :, rows, columns] += down.t() @ grad.float() @ across
        return dx.to(self.input.dtype)


class _PositionSensitive(FusedCall):
    """R-FCN's pooling: bin i, j of result d is the mean of channel `(d * group_size + i) * group_size + j`."""

    rois: Tensor
    spatial_scale: float
    group_size: int
    output_dim: int

    def check(self) -> None:
        rois = self.rois
        text = f"rois only supports at least 3D tensors, rois got: {rois.dim()}D" if rois.dim() < 3 else ""
        fits = rois.dim() == 3 and rois.shape[1] == 5
        require(fits, "rois", "have shape [batch, 5, n]", rois.shape, upstream=text)
        require_sizes("group_size and output_dim", [self.group_size, self.output_dim], least=1)
        limit(self.group_size < 128, "group_size", "be less than 128", self.group_size)

    def pooled_shape(self) -> tuple[int, ...]:
        return self.rois.shape[0] * self.rois.shape[2], self.output_dim, self.group_size, self.group_size

    def weights(self, first: Tensor, last: Tensor, size: int) -> Tensor:
        start, end = (first + 0.5).floor() * self.spatial_scale, (last + 1.5).floor() * self.spatial_scale
        edges = start + torch.arange(self.group_size + 1) * ((end - start).clamp(min=0.1) / self.group_size)
        places = torch.arange(size)
        inside = ((places >= edges[:-1, None].floor()) & (places < edges[1:, None].ceil())).float()
        return inside / inside.sum(1, keepdim=True).clamp(min=1)

    def windows(self, height: int, width: int) -> Iterator[Window]:
        """A region belongs to the image that it is listed under: upstream's tests give indices that do not exist."""
        _require_finite(self.rois, self.spatial_scale)
        for image, regions in enumerate(self.rois.float().mT):
            for _, x1, y1, x2, y2 in regions:
                yield _window(image, self.weights(y1, y2, height), self.weights(x1, x2, width))


@fused(
    "npu_ps_roi_pooling(Tensor self, Tensor rois, float spatial_scale, int group_size, int output_dim) -> Tensor",
    differentiable=("self",),
    backward=lambda grad, self, rois, spatial_scale, group_size, output_dim: torch.ops.npu.npu_ps_roi_pooling_backward(
        grad, rois, spatial_scale, group_size, output_dim, self.shape[2:]
    ),
    needs_values="finite regions",
)
class PsRoiPooling(_PositionSensitive):
    input: Tensor

    def check(self) -> None:
        super().check()
        require_rank("input", self.input, 4)
        limit_dtype("input", self.input, FLOATS)
        require_shape("input", self.input, (len(self.rois), math.prod(self.pooled_shape()[1:]), *self.input.shape[2:]))

    def shapes(self) -> Tensor:
        return self.input.new_empty(self.pooled_shape())

    def compute(self) -> Tensor:
        result, maps = self.shapes(), self.input.unflatten(1, self.pooled_shape()[1:])
        for index, (image, rows, columns, down, across) in enumerate(self.windows(*maps.shape[-2:])):
            result[index] = (maps[image, ..., rows, columns] * _bin_weights(down, across)).sum((-2, -1))
        return result


def _bin_weights(down: Tensor, across: Tensor) -> Tensor:
    return down[:, None, :, None] * across[None, :, None, :]


@fused(
    "npu_ps_roi_pooling_backward(Tensor output_grad, Tensor rois, float spatial_scale, int group_size, int output_dim,"
    " SymInt[] input_size) -> Tensor",
    needs_values="finite regions",
)
class PsRoiPoolingBackward(_PositionSensitive):
    output_grad: Tensor
    input_size: list[int]

    def check(self) -> None:
        super().check()
        require_sizes("input_size", self.input_size[:2], 2)
        require_shape("output_grad", self.output_grad, self.pooled_shape())

    def shapes(self) -> Tensor:
        return self.output_grad.new_empty(self.rois.shape[0], math.prod(self.pooled_shape()[1:]), *self.input_size[:2])

    def compute(self) -> Tensor:
        size = self.input_size[:2]
        dx = self.rois.new_zeros(len(self.rois), *self.pooled_shape()[1:], *size, dtype=torch.float32)
        for grad, (image, rows, columns, down, across) in zip(self.output_grad, self.windows(*size), strict=True):
            dx[image, ..., rows, columns] += grad[..., None, None] * _bin_weights(down, across)
        return dx.flatten(1, 3).to(self.output_grad.dtype)
