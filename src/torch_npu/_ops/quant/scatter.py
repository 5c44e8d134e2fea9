"""Quantising new entries into a cache."""

import torch
from torch import Tensor

from torch_npu._card.chips import INFERENCE_AND_LATER
from torch_npu._card.dtypes import INDICES
from torch_npu._card.per_chip import PerChip
from torch_npu._ops.call import FusedCall
from torch_npu._ops.checks import (
    limit,
    limit_dtype,
    require,
    require_choice,
    require_integers,
    require_rank,
    require_shape,
)
from torch_npu._ops.quant.dtypes import BYTE_FLOAT_KINDS, DType, require_kind, resolve, storage_dtype
from torch_npu._ops.quant.limits import HALF_ON_CHIP, HAS_NARROW_FLOATS, HYBRID, check_usual_rounding
from torch_npu._ops.quant.static import quantize
from torch_npu._ops.registry import fused

_TAKES_ONLY_HALF = PerChip(False, INFERENCE_310P=True)
_NEEDS_VALUES = "that indices keep the updates inside the cache"


@fused(
    "npu_quant_scatter(Tensor self, Tensor indices, Tensor updates, Tensor quant_scales,"
    " Tensor? quant_zero_points=None, int axis=-2, int quant_axis=-1, str reduce='update', int? dst_type=None,"
    " str? round_mode='rint') -> Tensor",
    chips=INFERENCE_AND_LATER,
    missing=(HYBRID,),
    needs_values=_NEEDS_VALUES,
)
class QuantScatter(FusedCall):
    """An index is where its batch's update starts along `axis`. A pair of them also names the batch."""

    input: Tensor
    indices: Tensor
    updates: Tensor
    quant_scales: Tensor
    quant_zero_points: Tensor | None
    axis: int
    quant_axis: int
    reduce: str  # upstream never reads it
    dst_type: int | None
    round_mode: str | None

    @property
    def kind(self) -> DType:
        return resolve("dst_type", self.dst_type) if HAS_NARROW_FLOATS.here else DType.int8

    def check(self) -> None:
        cache, updates, rank, kind = self.input, self.updates, self.input.dim(), self.kind
        require(3 <= rank <= 8, "self", "have 3 to 8 dimensions", cache.shape)
        require_rank("updates", updates, rank)
        require_kind("dst_type", kind, (DType.int8, *BYTE_FLOAT_KINDS))
        require(cache.dtype is storage_dtype(kind), "self", f"hold {kind}", cache.dtype)
        if HAS_NARROW_FLOATS.here:
            check_usual_rounding(kind, self.round_mode or "rint")
        fits = -rank < self.axis < rank - 1 and self.axis not in (0, -1)
        require(fits, "axis", "be neither the first nor the last dimension", self.axis)
        require_choice("quant_axis", self.quant_axis, (-1, rank - 1))
        sizes = enumerate(zip(updates.shape, cache.shape, strict=True))
        fits = all(new <= room if dim in (0, self.axis % rank) else new == room for dim, (new, room) in sizes)
        require(
            fits, "updates", f"have the sizes of self, {list(cache.shape)}, or less along 0 and axis", updates.shape
        )
        require_shape("indices", self.indices, (len(updates),), (len(updates), 2))
        require_integers("indices", self.indices)
        width, others = updates.shape[-1], (torch.bfloat16,) * (not _TAKES_ONLY_HALF.here)
        for name, table, dtype in (
            ("quant_scales", self.quant_scales, torch.float32),
            ("quant_zero_points", self.quant_zero_points, torch.int32),
        ):
            if table is not None:
                require(table.numel() == width, name, f"have {width} elements", table.shape)
                limit_dtype(name, table, (dtype, *others))
        limit_dtype("updates", updates, HALF_ON_CHIP.here)
        limit_dtype("indices", self.indices, INDICES if HAS_NARROW_FLOATS.here else [torch.int32])
        limit(width * updates.itemsize % 32 == 0, "updates", "have rows of a multiple of 32 bytes", updates.shape)

    def shapes(self) -> Tensor | None:
        return self.input.new_empty(self.input.shape)

    def write_to(self, cache: Tensor) -> Tensor:
        offset = None if self.quant_zero_points is None else self.quant_zero_points.flatten()
        codes = quantize(self.updates, self.quant_scales.flatten(), offset, self.kind, divide=True)
        codes, target = codes.movedim(self.axis, 1), cache.movedim(self.axis, 1)
        length = codes.shape[1]
        places = self.indices.tolist() if self.indices.dim() == 2 else list(enumerate(self.indices.tolist()))
        for batch, start in places:
            fits = 0 <= batch < len(target) and 0 <= start <= target.shape[1] - length
            require(fits, "indices", "keep every update inside self", [batch, start])
        for update, (batch, start) in zip(codes, places, strict=True):
            target[batch, start : start + length] = update
        return cache

    def compute(self) -> Tensor | None:
        return self.write_to(self.input.clone(memory_format=torch.contiguous_format))


@fused(
    "npu_quant_scatter_(Tensor(a!) self, Tensor indices, Tensor updates, Tensor quant_scales,"
    " Tensor? quant_zero_points=None, int axis=-2, int quant_axis=-1, str reduce='update', int? dst_type=None,"
    " str? round_mode='rint') -> Tensor(a!)",
    writes=("self",),
    chips=INFERENCE_AND_LATER,
    missing=(HYBRID,),
    needs_values=_NEEDS_VALUES,
)
class QuantScatterInPlace(QuantScatter):
    def shapes(self) -> None:
        return None

    def compute(self) -> None:
        self.write_to(self.input)
