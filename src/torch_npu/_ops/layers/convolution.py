"""Convolutions in three dimensions or in either, transposed ones, and the quantised one."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_npu._card.dtypes import FLOATS, FP8, SCALE_WORDS
from torch_npu._card.per_chip import PerChip
from torch_npu._ops.call import FusedCall
from torch_npu._ops.checks import limit_dtype, not_emulated, one_of, require, require_rank, require_shape, require_sizes
from torch_npu._ops.quant.codec import decode_scale
from torch_npu._ops.quant.dtypes import DType, resolve
from torch_npu._ops.registry import fused
from torch_npu._ops.tensor.common import store

_QUANT_RESULTS = PerChip(
    {DType.float16: torch.float16},
    A5={DType.float16: torch.float16, DType.bfloat16: torch.bfloat16, DType.float32: torch.float32},
)
_FLOAT8 = "float8 and hifloat8 on the 950"


class _Convolution(FusedCall):
    """Transposed if the schema has an `output_padding`. Upstream reads as many of each list as there are axes."""

    input: Tensor
    weight: Tensor
    bias: Tensor | None = None
    stride: Sequence[int]
    padding: Sequence[int]
    output_padding: Sequence[int] | None = None
    dilation: Sequence[int]
    groups: int
    ranks: tuple[int, ...] = (4, 5)
    dtypes: tuple[torch.dtype, ...] = FLOATS

    def geometry(self) -> tuple[Any, ...]:
        """As `aten.convolution` takes it."""
        axes, extra = self.input.dim() - 2, self.output_padding
        lists = self.stride[:axes], self.padding[:axes], self.dilation[:axes]
        return *lists, extra is not None, (extra or [0] * axes)[:axes], self.groups

    def result_shape(self) -> tuple[int, ...]:
        stride, padding, dilation, is_transposed, extra, groups = self.geometry()
        sizes = []
        for axis, size in enumerate(self.input.shape[2:]):
            reach = dilation[axis] * (self.weight.shape[2 + axis] - 1) - 2 * padding[axis]
            grown = (size - 1) * stride[axis] + reach + extra[axis]
            sizes.append(1 + (grown if is_transposed else (size - reach - 1) // stride[axis]))
        return self.input.shape[0], self.weight.shape[1] * groups if is_transposed else self.weight.shape[0], *sizes

    def check(self) -> None:
        x, weight = self.input, self.weight
        require_rank("input", x, *self.ranks)
        require_rank("weight", weight, x.dim())
        limit_dtype("input", x, self.dtypes)
        require(weight.numel(), "weight", "not be empty", weight.shape)
        stride, padding, dilation, is_transposed, extra, groups = self.geometry()
        lists = ("stride", stride, 1), ("padding", padding, 0), ("dilation", dilation, 1), ("output_padding", extra, 0)
        for name, sizes, least in lists:
            require_sizes(name, sizes, x.dim() - 2, least)
        require(groups > 0 and len(weight) % groups == 0, "groups", "divide the weight's first dimension", groups)
        channels = len(weight) if is_transposed else weight.shape[1] * groups
        require(x.shape[1] == channels, "input", f"have {channels} channels", x.shape)
        shape = self.result_shape()
        require(min(shape[2:]) > 0, "input", "be large enough for the kernel and the padding", x.shape)
        require_shape("bias", self.bias, shape[1:2])

    def shapes(self) -> Any:
        return self.input.new_empty(self.result_shape())

    def compute(self) -> Any:
        bias = None if self.bias is None else self.bias.float()
        return torch.convolution(self.input.float(), self.weight.float(), bias, *self.geometry()).to(self.input.dtype)


@fused(
    "npu_convolution(Tensor input, Tensor weight, Tensor? bias, int[] stride, int[] padding, int[] dilation,"
    " int groups) -> Tensor",
    differentiable=("input", "weight", "bias"),
    backward=lambda grad, input, weight, bias, stride, padding, dilation, groups: (
        torch.ops.npu.npu_convolution_backward(
            input, grad, weight, stride, padding, dilation, groups, [True, True, bias is not None]
        )
    ),
)
@fused(
    "npu_convolution_transpose(Tensor input, Tensor weight, Tensor? bias, int[] padding, int[] output_padding,"
    " int[] stride, int[] dilation, int groups) -> Tensor",
    differentiable=("input", "weight", "bias"),
    backward=lambda grad, input, weight, bias, padding, output_padding, stride, dilation, groups: (
        torch.ops.npu.npu_convolution_transpose_backward(
            input, grad, weight, padding, output_padding, stride, dilation, groups, [True, True, bias is not None]
        )
    ),
)
class Convolution(_Convolution):
    pass


@fused(
    "npu_conv_transpose2d(Tensor input, Tensor weight, Tensor? bias, int[] padding, int[] output_padding,"
    " int[] stride, int[] dilation, int groups) -> Tensor"
)
class ConvTranspose2d(_Convolution):
    ranks = (4,)


@fused(
    "npu_conv3d(Tensor input, Tensor weight, Tensor? bias, int[] stride, int[] padding, int[] dilation, int groups)"
    " -> Tensor"
)
class Conv3d(_Convolution):
    ranks = (5,)


@fused(
    "npu_conv3d.out(Tensor input, Tensor weight, Tensor? bias, int[] stride, int[] padding, int[] dilation,"
    " int groups, *, Tensor(a!) out) -> Tensor(a!)",
    writes=("out",),
)
class Conv3dOut(Conv3d):
    out: Tensor

    def shapes(self) -> None:
        self.out.resize_(self.result_shape())

    def compute(self) -> None:
        result = super().compute()
        store(self.out.resize_(result.shape), result)


@fused(
    "npu_conv3d_backward(Tensor input, Tensor grad, Tensor weight, int[] stride, int[] padding, int[] dilation,"
    " int groups, bool[3] output_mask) -> (Tensor, Tensor, Tensor)"
)
@fused(
    "npu_conv_transpose2d_backward(Tensor input, Tensor grad_output, Tensor weight, int[] padding,"
    " int[] output_padding, int[] stride, int[] dilation, int groups, bool[3] output_mask) -> (Tensor, Tensor, Tensor)"
)
@fused(
    "npu_conv_transpose3d_backward(Tensor input, Tensor grad_output, Tensor weight, int[] padding,"
    " int[] output_padding, int[] stride, int[] dilation, int groups, bool[3] output_mask) -> (Tensor, Tensor, Tensor)"
)
class KernelBackward(_Convolution):
    """The schemas have two names for the gradient, and two for the mask. The weight's gradient is float32."""

    grad: Tensor
    grad_output: Tensor | None = None
    output_mask: Sequence[bool] = ()
    grad_input_mask: Sequence[bool] = ()

    def dy(self) -> Tensor:
        return self.grad if self.grad_output is None else self.grad_output

    def weight_dtype(self) -> torch.dtype:
        return torch.float32

    def check(self) -> None:
        super().check()
        require_shape("the gradient", self.dy(), self.result_shape())

    def shapes(self) -> tuple[Tensor | None, ...]:
        x, dy = self.input, self.dy()
        every = (
            x.new_empty(x.shape),
            x.new_empty(self.weight.shape, dtype=self.weight_dtype()),
            dy.new_empty(dy.shape[1]),
        )
        mask = self.output_mask or self.grad_input_mask
        return tuple(gradient if is_wanted else None for gradient, is_wanted in zip(every, mask, strict=True))

    def compute(self) -> tuple[Tensor | None, ...]:
        results, dy = self.shapes(), self.dy().float()
        mask = [result is not None for result in results]
        found = torch.ops.aten.convolution_backward(
            dy, self.input.float(), self.weight.float(), dy.shape[1:2], *self.geometry(), mask
        )
        return tuple(None if out is None else out.copy_(value) for out, value in zip(results, found, strict=True))


@fused(
    "npu_convolution_backward(Tensor input, Tensor grad_output, Tensor weight, int[] stride, int[] padding,"
    " int[] dilation, int groups, bool[3] output_mask) -> (Tensor, Tensor, Tensor)"
)
@fused(
    "npu_convolution_transpose_backward(Tensor input, Tensor grad, Tensor weight, int[] padding, int[] output_padding,"
    " int[] stride, int[] dilation, int groups, bool[3] grad_input_mask) -> (Tensor, Tensor, Tensor)"
)
class ConvolutionBackward(KernelBackward):
    def weight_dtype(self) -> torch.dtype:
        return self.weight.dtype


class _Int8Convolution(_Convolution):
    ranks, dtypes = (4,), (torch.int8,)


@fused(
    "npu_quant_conv2d(Tensor input, Tensor weight, Tensor scale, int[2] strides=1, int[2] pads=0, int[2] dilations=1,"
    " int groups=1, int offset_x=0, str round_mode='rint', int? output_dtype=None, Tensor? bias=None,"
    " Tensor? offset=None, int? input_dtype=None, int? weight_dtype=None) -> Tensor",
    missing=(_FLOAT8,),
)
class QuantConv2d(FusedCall):
    """`(conv(input, weight) + bias) * scale`, where the padding holds `offset_x`."""

    input: Tensor
    weight: Tensor
    scale: Tensor
    strides: Sequence[int]
    pads: Sequence[int]
    dilations: Sequence[int]
    groups: int
    offset_x: int
    round_mode: str
    output_dtype: int | None
    bias: Tensor | None
    offset: Tensor | None
    input_dtype: int | None
    weight_dtype: int | None

    def plain(self) -> _Convolution:
        return _Int8Convolution(**vars(self), stride=self.strides, padding=self.pads, dilation=self.dilations)

    def check(self) -> None:
        if self.input_dtype is not None or self.weight_dtype is not None or self.input.dtype in FP8:
            not_emulated(_FLOAT8)
        self.plain().check()
        limit_dtype("weight", self.weight, [torch.int8])
        limit_dtype("bias", self.bias, [torch.int32])
        limit_dtype("scale", self.scale, SCALE_WORDS)
        require_shape("scale", self.scale, self.weight.shape[:1])
        require(self.offset is None, "offset", "be None", "a tensor")
        self.result_dtype()

    def result_dtype(self) -> torch.dtype:
        number, dtypes = self.output_dtype, _QUANT_RESULTS.here
        require(number is not None, "output_dtype", "be given", None, None, upstream="output_dtype can not be None")
        kind = resolve("output_dtype", number)
        require(kind in dtypes, "output_dtype", f"be {one_of(dtypes.values())}", kind.name)
        return dtypes[kind]

    def shapes(self) -> Tensor:
        return self.input.new_empty(self.plain().result_shape(), dtype=self.result_dtype())

    def compute(self) -> Tensor:
        # Doubles hold the integer sums exactly.
        height, width = self.pads[:2]
        x = F.pad(self.input.double(), (width, width, height, height), value=self.offset_x)
        bias = None if self.bias is None else self.bias.double()
        sums = F.conv2d(x, self.weight.double(), bias, self.strides[:2], 0, self.dilations[:2], self.groups)
        return (sums * decode_scale(self.scale)[:, None, None]).to(self.result_dtype())
