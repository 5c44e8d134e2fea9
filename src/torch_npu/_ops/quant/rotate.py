"""A rotation of each block of columns, then quantisation."""

from functools import cached_property

import torch
from torch import Tensor

from torch_npu._aten import wide
from torch_npu._card.chips import A2_AND_LATER
from torch_npu._card.dtypes import HALF
from torch_npu._card.per_chip import PerChip
from torch_npu._ops.call import FusedCall
from torch_npu._ops.checks import (
    limit,
    limit_choice,
    limit_dtype,
    limit_rank,
    on_this_chip,
    require,
    require_rank,
    require_shape,
)
from torch_npu._ops.quant import mx
from torch_npu._ops.quant.codec import empty_codes, require_packable, require_rounding
from torch_npu._ops.quant.dtypes import FP8_KINDS, INT_KINDS, DType, limit_kind, require_kind, resolve
from torch_npu._ops.quant.limits import limit_absent
from torch_npu._ops.quant.microscaling import Recipe
from torch_npu._ops.quant.scaling import join_blocks, largest_magnitude, quantize_rows, split_blocks
from torch_npu._ops.registry import fused

_QUANTISES_TO_MX = PerChip(False, A5=True)


@fused(
    "npu_rotate_quant(Tensor x, Tensor rotation, *, Tensor? alpha=None, int? dst_dtype=None, int? axis=-1,"
    ' str? round_mode="rint", int? scale_alg=0, float? dst_type_max=0.0, bool? transpose_y=False) -> (Tensor, Tensor)',
    chips=A2_AND_LATER,
)
class RotateQuant(FusedCall):
    x: Tensor
    rotation: Tensor
    alpha: Tensor | None
    dst_dtype: int | None
    axis: int | None
    round_mode: str | None
    scale_alg: int | None
    dst_type_max: float | None
    transpose_y: bool | None

    @cached_property
    def recipe(self) -> Recipe:
        return Recipe(
            resolve("dst_dtype", self.dst_dtype), self.round_mode or "rint", self.scale_alg or 0, self.dst_type_max
        )

    def check(self) -> None:
        x, rotation, kind, axis = self.x, self.rotation, self.recipe.kind, -1 if self.axis is None else self.axis
        text = "In the current CANN version, for aclnnRotateQuant, the parameter transpose_y only supports False. "
        require(not self.transpose_y, "transpose_y", "be False", True, upstream=text + "Please set transpose_y=False.")
        text = "Param (axis) is out of input dimension range" * (not -x.dim() <= axis < x.dim())
        require(x.dim() and axis in (-1, x.dim() - 1), "axis", "be the last dimension", axis, upstream=text)
        require_kind("dst_dtype", kind, (*INT_KINDS, *FP8_KINDS, DType.float4_e2m1fn_x2))
        require_rank("rotation", rotation, 2, 3)
        width, size = x.shape[-1], rotation.shape[-1]
        fits = size and width % size == 0 and rotation.shape in ((size, size), (width // size, size, size))
        require(
            fits, "rotation", f"hold square matrices whose size divides {width}: one, or one a block", rotation.shape
        )
        limit_dtype("x", x, HALF)
        limit_dtype("rotation", rotation, [x.dtype])
        if kind in INT_KINDS:
            require_rank("x", x, 2)
            require_packable(x.shape, kind, "Input shape last dim must be divisible by 8 when int4 quantization")
            require_rounding(kind, self.recipe.round_mode)
        else:
            self.recipe.check()
            require_shape("alpha", self.alpha, (1,))
        if _QUANTISES_TO_MX.here:
            limit_kind("dst_dtype", kind, (*FP8_KINDS, DType.float4_e2m1fn_x2), on_this_chip())
            limit_choice("the size of rotation", size, (32, 64, 128), on_this_chip())
            limit_rank("x", x, 7)
            largest = self.dst_type_max
            limit(self.scale_alg == 2 or not largest, "dst_type_max", "be 0 unless scale_alg is 2", largest)
            return
        limit_kind("dst_dtype", kind, INT_KINDS, on_this_chip())
        limit(
            128 <= width <= 16000 and width % 8 == 0, "x", "be a matrix with 128 to 16000 columns, in eights", x.shape
        )
        limit(
            rotation.dim() == 2 and 16 <= size <= 1024, "rotation", "be one matrix of size 16 to 1024", rotation.shape
        )
        limit_absent(
            on_this_chip(), alpha=self.alpha, scale_alg=self.scale_alg or None, dst_type_max=self.dst_type_max or None
        )

    def shapes(self) -> tuple[Tensor, Tensor]:
        x = self.x
        if self.recipe.kind in INT_KINDS:
            return empty_codes(x, self.recipe.kind), x.new_empty(x.shape[:1], dtype=torch.float32)
        return self.recipe.empty(x)[0], x.new_empty(mx.scale_shape(x.shape), dtype=torch.float8_e8m0fnu)

    def compute(self) -> tuple[Tensor, Tensor]:
        x, rotation, size, kind = self.x, self.rotation, self.rotation.shape[-1], self.recipe.kind
        blocks = x.reshape(x.shape[:-1].numel(), x.shape[-1] // size, size).transpose(0, 1)
        # The product is rounded to the input's dtype, as in upstream's test of the op.
        y = wide.matmul(blocks, rotation, x.dtype).transpose(0, 1).reshape(x.shape)
        if kind in INT_KINDS:
            return quantize_rows(y, kind, round_mode=self.round_mode)
        if self.alpha is not None and 0 < self.alpha[0] < 1:
            blocks = split_blocks(y, y.dim() - 1, mx.BLOCK)
            bound = (largest_magnitude(blocks) * self.alpha[0]).to(y.dtype)
            y = join_blocks(blocks.clamp(-bound, bound), y.dim() - 1, y.shape[-1])
        codes, scale = self.recipe.apply(y)
        return codes, scale.view(torch.float8_e8m0fnu)
