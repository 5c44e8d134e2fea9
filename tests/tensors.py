"""Tensor helpers that tests share. The dtypes are listed here, so that a dtype the product loses is still tested."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32)


def npu(*shape, dtype=torch.float32):
    """Filled on the CPU, so that any chip takes any dtype."""
    return torch.arange(1, 1 + torch.Size(shape).numel()).remainder(7).view(shape).to(dtype).npu()


def half(*shape):
    return torch.randn(shape).half()


def ones(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype)


def ints(*numbers):
    return torch.tensor(numbers, dtype=torch.int32)


def whole_numbers(*shape, dtype=torch.float16):
    """Their products sum exactly in float32, and not in half precision."""
    return torch.randint(-20, 21, shape).to(dtype)


def strided(tensor):
    """The same values, with the first two dimensions the other way round in memory."""
    return tensor.transpose(0, 1).contiguous().transpose(0, 1)


def as_bytes(tensor):
    return tensor.cpu().reshape(-1).contiguous().view(torch.uint8)


def pullback(function, inputs, grad):
    return torch.func.vjp(function, *inputs)[1](grad)


class LargestTensor(TorchDispatchMode):
    """Notes the most elements in any op's result."""

    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.elements = max(self.elements, result.numel())
        return result
