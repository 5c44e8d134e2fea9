"""Dropout with a mask that is made apart, or that has a byte for each element. The draws are not the card's."""

import math

import torch
from torch import Tensor

from torch_npu._card.dtypes import FLOATS
from torch_npu._card.errors import Code
from torch_npu._card.units import round_up
from torch_npu._core import dispatch, native
from torch_npu._ops.call import FusedCall
from torch_npu._ops.checks import (
    limit,
    limit_choice,
    limit_dtype,
    require,
    require_rank,
    require_shape,
    require_sizes,
    wrapped_dim,
)
from torch_npu._ops.misc.bits import mask_bytes, unpack_bits
from torch_npu._ops.registry import fused
from torch_npu._ops.tensor.common import copy_of, empty_like_each
from torch_npu._ops.tiles import tiles

SOFTMAX_SIDES = (128, 256, 384, 512)


def require_probability(argument: str, p: float) -> None:
    text = f"dropout probability has to be between 0 and 1, but got {p:g}"
    require(0 <= p <= 1, argument, "be from 0 to 1", p, Code.VALUE, upstream=text)


def require_mask(mask: Tensor, count: int, per_byte: int = 1) -> None:
    text = "mask should be torch.uint8 dtype"
    require(mask.dtype is torch.uint8, "the mask", "have dtype uint8", mask.dtype, Code.TYPE, upstream=text)
    require(mask.numel() * per_byte >= count, "the mask", "have a flag for each element", mask.shape)


def draw(mask: Tensor, keep_prob: float) -> Tensor:
    generator = native.host_generator(*dispatch.draw_seed_and_offset())
    return mask.fill_(1) if keep_prob == 1 else mask.bernoulli_(keep_prob, generator=generator)


def flags_for(x: Tensor, mask: Tensor) -> Tensor:
    return mask.reshape(-1)[: x.numel()].view(x.shape)


def dropped(x: Tensor, mask: Tensor, keep_prob: float) -> Tensor:
    """The mask has a flag for each element, and perhaps padding."""
    return (x * (1 / keep_prob if keep_prob else 0)).where(flags_for(x, mask).bool(), 0).to(x.dtype).contiguous()


def softmax_gradient(grad: Tensor, probabilities: Tensor, dim: int = -1) -> Tensor:
    return torch._softmax_backward_data(grad.float(), probabilities.float(), dim, torch.float32)


@fused(
    "_dropout_with_byte_mask(Tensor self, float p) -> (Tensor, Tensor)",
    differentiable=("self",),
    backward=lambda grad, result1, p: torch.ops.npu._dropout_with_byte_mask_backward(grad, result1, p),
    random=True,
)
class ByteDropout(FusedCall):
    input: Tensor
    p: float

    def check(self) -> None:
        require_probability("p", self.p)
        text, x = "dropout only supports floating-point dtypes", self.input
        require(x.is_floating_point(), "input", "hold floats", x.dtype, Code.TYPE, upstream=text)

    def shapes(self) -> tuple[Tensor, Tensor]:
        return self.input.new_empty(self.input.shape), self.input.new_empty(self.input.shape, dtype=torch.uint8)

    def compute(self) -> tuple[Tensor, Tensor]:
        mask = draw(self.input.new_empty(self.input.shape, dtype=torch.uint8), 1 - self.p)
        return dropped(self.input, mask, 1 - self.p), mask


@fused("_dropout_with_byte_mask_backward(Tensor grad_output, Tensor mask, float p) -> Tensor")
def _dropout_with_byte_mask_backward(grad: Tensor, mask: Tensor, p: float) -> Tensor:
    limit_dtype("grad_output", grad, FLOATS)
    require_probability("p", p)
    require_mask(mask, grad.numel())
    return dropped(grad, mask, 1 - p)


@fused("dropout_with_byte_mask(Tensor self, float p, bool train) -> Tensor", random=True)
class DropoutIfTraining(FusedCall):
    input: Tensor
    p: float
    train: bool

    def check(self) -> None:
        if self.train:
            ByteDropout(input=self.input, p=self.p).check()

    def shapes(self) -> Tensor:
        return self.input.new_empty(self.input.shape)

    def compute(self) -> Tensor:
        return ByteDropout(input=self.input, p=self.p).compute()[0] if self.train and self.p else copy_of(self.input)


# The gradient needs the mask, which only the inner op returns.
dispatch.register_autograd_kernel(
    "npu::dropout_with_byte_mask",
    lambda run, x, p, train: torch.ops.npu._dropout_with_byte_mask(x, p)[0] if train and p else x,
)


@fused(
    "npu_dropout_do_mask(Tensor self, Tensor mask, float p) -> (Tensor, Tensor)",
    differentiable=("self",),
    backward=lambda grad, result1, p: torch.ops.npu.npu_dropout_backward(grad, result1, p),
)
def npu_dropout_do_mask(x: Tensor, mask: Tensor, p: float) -> tuple[Tensor, Tensor]:
    limit_dtype("input", x, FLOATS)
    require_probability("p", p)
    require_mask(mask, x.numel(), per_byte=8)
    return dropped(x, unpack_bits(mask), 1 - p), copy_of(mask)


@fused(
    "npu_dropout_gen_mask(int[] size, float p, *, ScalarType? dtype=None, Layout? layout=None, Device? device=None,"
    " bool? pin_memory=None) -> Tensor",
    on_host=False,
    random=True,
)
class DropoutMask(FusedCall):
    size: list[int]
    p: float
    dtype: torch.dtype | None
    layout: torch.layout | None
    device: torch.device | None
    pin_memory: bool | None

    def check(self) -> None:
        require_probability("p", self.p)
        require_sizes("size", self.size)
        require(self.device is None or self.device.type == "npu", "device", "be an npu", self.device)

    def shapes(self) -> Tensor:
        return torch.empty(mask_bytes(math.prod(self.size)), dtype=torch.uint8, device=self.device or "npu")

    def compute(self) -> Tensor:
        like = torch.empty(0, device=self.device or "npu")
        seed, offset = native.draw(native.default_generator(like.device.index))
        return torch.ops.npu._npu_dropout_gen_mask(like, self.size, self.p, seed % 2**63, offset)


# With no tensor among the arguments, nothing else would choose a backend.
dispatch.register_kernel(
    "npu::npu_dropout_gen_mask",
    lambda *args, **kwargs: torch.ops.npu.npu_dropout_gen_mask.default.redispatch(
        torch.DispatchKeySet(torch.DispatchKey.PrivateUse1), *args, **kwargs
    ),
    "CompositeExplicitAutograd",
)


@fused(
    "npu_dropout_with_add_softmax(Tensor self, Tensor x1, Scalar alpha, float prob, int dim)"
    " -> (Tensor, Tensor, Tensor)",
    differentiable=("self", "x1"),
    differentiable_results=(2,),
    backward=lambda grad, result0, result1, alpha, prob, dim: torch.ops.npu.npu_dropout_with_add_softmax_backward(
        grad, result0, result1, alpha, prob, dim
    ),
    random=True,
)
class AddSoftmaxDropout(FusedCall):
    """The mask, `softmax(x1 + alpha * input)`, and that after dropout."""

    input: Tensor
    x1: Tensor
    alpha: float
    prob: float
    dim: int

    def check(self) -> None:
        x = self.input
        require_rank("input", x, 4)
        require_shape("x1", self.x1, x.shape)
        require(0 <= self.prob < 1, "prob", "be from 0 to less than 1", self.prob)
        limit_dtype("input", x, FLOATS)
        limit(wrapped_dim("dim", self.dim, 4) == 3, "dim", "be -1", self.dim)
        for side in x.shape[2:]:
            limit_choice("input's last two sizes", side, SOFTMAX_SIDES, "each")
        limit(x.shape[0] * x.shape[1] % 32 == 0, "input's first two sizes", "multiply to a multiple of 32", x.shape)

    def shapes(self) -> tuple[Tensor, ...]:
        mask = self.input.new_empty(round_up(self.x1.numel(), 128), dtype=torch.uint8)
        return mask, *empty_like_each(self.x1, self.input)

    def compute(self) -> tuple[Tensor, ...]:
        mask, softmax, result = self.shapes()
        flags = flags_for(result, draw(mask, 1 - self.prob))
        others = [dim for dim in range(4) if dim != self.dim % 4]
        for x, x1, kept, softmax_tile, tile in tiles(self.input, self.x1, flags, softmax, result, along=others):
            probabilities = x1.float().add(x.float(), alpha=self.alpha).softmax(self.dim)
            softmax_tile.copy_(probabilities)
            tile.copy_(dropped(probabilities, kept, 1 - self.prob) if self.prob else probabilities)
        return mask, softmax, result


@fused(
    "npu_dropout_with_add_softmax_backward(Tensor grad, Tensor mask, Tensor softmax_out, Scalar alpha, float prob,"
    " int dim) -> (Tensor, Tensor)"
)
class AddSoftmaxDropoutBackward(FusedCall):
    """Upstream returns `grad` itself for `x1`, which is meant to be a mask that needs no gradient."""

    grad: Tensor
    mask: Tensor
    softmax_out: Tensor
    alpha: float
    prob: float
    dim: int

    def check(self) -> None:
        require_shape("grad", self.grad, self.softmax_out.shape)
        require_mask(self.mask, self.grad.numel())
        require_probability("prob", self.prob)
        wrapped_dim("dim", self.dim, self.grad.dim())

    def shapes(self) -> tuple[Tensor, ...]:
        return empty_like_each(self.softmax_out, self.grad)

    def compute(self) -> tuple[Tensor, ...]:
        (dx, dx1), rank = self.shapes(), self.grad.dim()
        others = [dim for dim in range(rank) if dim != self.dim % rank]
        for grad, kept, softmax, tile in tiles(self.grad, flags_for(dx, self.mask), self.softmax_out, dx, along=others):
            tile.copy_(softmax_gradient(dropped(grad.float(), kept, 1 - self.prob), softmax, self.dim).mul_(self.alpha))
        return dx, dx1.copy_(self.grad)
