"""RMS normalisation, or its gradient, then quantisation with a given scale."""

from functools import cached_property

import torch
from torch import Tensor

from torch_npu._card.chips import INFERENCE_AND_LATER, ONLY_950, Family
from torch_npu._card.dtypes import FLOATS, HALF
from torch_npu._card.per_chip import PerChip
from torch_npu._ops.call import FusedCall
from torch_npu._ops.checks import (
    limit,
    limit_dtype,
    limit_not_empty,
    limit_rank,
    not_emulated,
    on_this_chip,
    require,
    require_shape,
)
from torch_npu._ops.norm.rms import RmsNormBackward
from torch_npu._ops.quant.codec import empty_codes, require_packable
from torch_npu._ops.quant.dtypes import BYTE_FLOAT_KINDS, INT_KINDS, DType, limit_kind, require_kind, resolve
from torch_npu._ops.quant.norms import TIES_SCALES_TO_INPUT, normalize
from torch_npu._ops.quant.static import quantize
from torch_npu._ops.registry import fused
from torch_npu._ops.tiles import tiles

_INPUTS = PerChip[tuple[torch.dtype, ...]](HALF, A5=FLOATS, INFERENCE_310P=(torch.float16,), EDGE_310B=(torch.float16,))
_LEAST_ROW_BYTES = PerChip(0, INFERENCE_310P=32)
_DYNAMIC = 'a quant_mode other than "static"'


class _NormQuant(FusedCall):
    """The scale divides, as in upstream's tests, though the first version's page has it multiply."""

    gamma: Tensor
    beta: Tensor | None
    scale: Tensor
    offset: Tensor | None
    div_mode: bool = True
    dst_dtype: int | None = None

    @cached_property
    def kind(self) -> DType:
        return resolve("dst_dtype", self.dst_dtype)

    def check_for(self, x: Tensor, *scale_shapes: tuple[int, ...]) -> None:
        require(x.dim(), "x", "have a dimension", x.shape)
        require_packable(x.shape, self.kind, "x shape last dim must be divded by 8 when int4 quantization")
        require_kind("dst_dtype", self.kind, (*INT_KINDS, *BYTE_FLOAT_KINDS))
        limit_rank("x", x)
        limit_not_empty(x=x)
        limit_dtype("x", x, _INPUTS.here)
        for name, vector in (("gamma", self.gamma), ("beta", self.beta)):
            require_shape(name, vector, x.shape[-1:], (1, x.shape[-1]))
            limit_dtype(name, vector, [x.dtype])
        require_shape("scale", self.scale, *scale_shapes)
        require_shape("offset", self.offset, *scale_shapes)
        if x.shape[-1] * x.itemsize < _LEAST_ROW_BYTES.here:
            limit(False, "x", f"have rows of {_LEAST_ROW_BYTES.here} bytes or more {on_this_chip()}", x.shape)
        if TIES_SCALES_TO_INPUT.here:
            limit_kind("dst_dtype", self.kind, INT_KINDS, on_this_chip())
            limit_dtype("scale", self.scale, [x.dtype])
            limit_dtype("offset", self.offset, [torch.int8])
        else:
            is_wide = self.scale.dtype is torch.float32
            limit_dtype("scale", self.scale, dict.fromkeys((x.dtype, torch.float32)))
            limit_dtype("offset", self.offset, (self.scale.dtype, torch.int32 if is_wide else torch.int8))

    def empty(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return empty_codes(x, self.kind), x.new_empty((*x.shape[:-1], 1), dtype=torch.float32)

    def of(self, x: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
        results, beta = self.empty(x), None if self.beta is None else self.beta.flatten()
        for tile, codes, rstd in tiles(x, *results, along=range(x.dim() - 1)):
            y, rstd[...] = normalize(tile.float(), self.gamma.flatten(), beta, epsilon)
            codes.copy_(quantize(y, self.scale, self.offset, self.kind, divide=self.div_mode))
        return results


@fused(
    "npu_rms_norm_quant(Tensor x, Tensor gamma, Tensor beta, Tensor scale, Tensor offset, float epsilon=1e-06, *,"
    " int? dst_dtype=None) -> Tensor",
    chips=(Family.EDGE_310B, *INFERENCE_AND_LATER),
)
class RmsNormQuant(_NormQuant):
    x: Tensor
    epsilon: float

    def check(self) -> None:
        self.check_for(self.x, (1,))

    def shapes(self) -> Tensor:
        return empty_codes(self.x, self.kind)

    def compute(self) -> Tensor:
        return self.of(self.x, self.epsilon)[0]


@fused(
    "npu_rms_norm_quant_v2(Tensor x, Tensor gamma, Tensor scale, *, Tensor? offset=None, Tensor? beta=None,"
    " float epsilon=1e-06, bool div_mode=True, int? dst_dtype=None) -> (Tensor, Tensor)",
    chips=ONLY_950,
)
class RmsNormQuantV2(_NormQuant):
    x: Tensor
    epsilon: float

    def check(self) -> None:
        self.check_for(self.x, (1,), self.x.shape[-1:])

    def shapes(self) -> tuple[Tensor, Tensor]:
        return self.empty(self.x)

    def compute(self) -> tuple[Tensor, Tensor]:
        return self.of(self.x, self.epsilon)


@fused(
    "_npu_quant_rms_norm(Tensor self, Tensor gamma, Tensor beta, Tensor scale, Tensor offset, Tensor(a!) output,"
    " float eps=1e-05) -> ()",
    namespace="atb",
)
class AtbQuantRmsNorm(_NormQuant):
    self: Tensor  # ATB's schemas keep this name
    output: Tensor
    eps: float

    def check(self) -> None:
        self.check_for(self.self, (1,))
        require_shape("output", self.output, self.self.shape)
        require(self.output.dtype is torch.int8, "output", "have dtype int8", self.output.dtype)

    def shapes(self) -> None:
        return None

    def compute(self) -> None:
        self.output.copy_(self.of(self.self, self.eps)[0])


@fused(
    "_npu_rms_norm_backward_quant(Tensor dy, Tensor x, Tensor rstd, Tensor gamma, Tensor scale_x, *,"
    ' Tensor? offset_x=None, bool? div_mode=True, str quant_mode="static", int? dst_type=1) -> (Tensor, Tensor)',
    chips=ONLY_950,
    missing=(_DYNAMIC,),
)
class RmsNormBackwardQuant(FusedCall):
    """The gradient is rounded to x's dtype before it is quantised, as in upstream's test of the op."""

    dy: Tensor
    x: Tensor
    rstd: Tensor
    gamma: Tensor
    scale_x: Tensor
    offset_x: Tensor | None
    div_mode: bool | None
    quant_mode: str
    dst_type: int | None

    @property
    def backward(self) -> RmsNormBackward:
        return RmsNormBackward(dy=self.dy, input=self.x, gamma=self.gamma, rstd=self.rstd)

    def check(self) -> None:
        if self.quant_mode != "static":
            not_emulated(_DYNAMIC)
        self.backward.check()
        require_kind("dst_type", resolve("dst_type", self.dst_type), (DType.int8, *BYTE_FLOAT_KINDS))
        require_shape("scale_x", self.scale_x, (1,))
        require_shape("offset_x", self.offset_x, (1,))

    def shapes(self) -> tuple[Tensor, Tensor]:
        return empty_codes(self.dy, resolve("dst_type", self.dst_type)), self.backward.shapes()[1]

    def compute(self) -> tuple[Tensor, Tensor]:
        (dx, dgamma), kind = self.backward.compute(), resolve("dst_type", self.dst_type)
        return quantize(dx, self.scale_x, self.offset_x, kind, divide=self.div_mode is not False), dgamma
