"""What the records cannot say about casts."""

import pytest
import torch

import torch_npu
from torch_npu._card import runtime
from torch_npu._ops.quant.dtypes import DType


@pytest.mark.parametrize(
    ("values", "source", "dtype", "input_dtype", "expected"),
    [
        ([1.9, -1.9], torch.float32, torch.int32, None, [1, -1]),
        ([257, 2**24 + 1], torch.int32, torch.int8, None, [1, 1]),
        ([0.0, 0.5], torch.float16, torch.bool, None, [False, True]),
        ([7, -8, -1, 2], torch.int32, DType.int4, None, [0x87, 0x2F]),
        ([0.5, -6.0], torch.bfloat16, DType.float4_e2m1fn_x2, None, [0xF1]),
        ([0xF1], torch.uint8, torch.float32, DType.float4_e2m1fn_x2, [0.5, -6.0]),
        ([1.0], torch.float32, DType.hifloat8, None, [8]),
        ([8], torch.uint8, torch.float16, DType.hifloat8, [1.0]),
        ([1.1], torch.float32, torch.float8_e4m3fn, None, [1.125]),
    ],
)
def test_casts(values, source, dtype, input_dtype, expected):
    with runtime.emulating("950"):
        result = torch_npu.npu_dtype_cast(torch.tensor(values, dtype=source).npu(), dtype, input_dtype)
    assert result.tolist() == expected


def test_a_cast_has_second_derivatives():
    x = torch.tensor([3.0], device="npu", requires_grad=True)
    (slope,) = torch.autograd.grad(torch_npu.npu_dtype_cast(x, torch.float16) ** 3, x, create_graph=True)
    assert (slope.item(), torch.autograd.grad(slope, x)[0].item()) == (27, 18)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_cast_does_not_keep_its_input(dtype):
    leaf = torch.ones(2, dtype=dtype, device="npu", requires_grad=True)
    x = leaf.clone()
    y = torch_npu.npu_dtype_cast(x, torch.float16)
    x.zero_()
    y.sum().backward()
    assert (leaf.grad.dtype, leaf.grad.tolist()) == (dtype, [1, 1])
