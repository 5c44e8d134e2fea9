"""The quantiser against ml_dtypes and en_dtypes, which implement the same formats independently."""

import math

import numpy as np
import pytest
import torch

import torch_npu
from tests.ops.quant.reference import E1M2, E2M1, E4M3, E5M2, HIF8, NUMPY_TYPES, TOP
from torch_npu._ops.quant import codec, dtypes, mx, scaling
from torch_npu._ops.quant.dtypes import DType

PUBLIC = {
    DType.hifloat8: HIF8,
    DType.float8_e4m3fn: E4M3,
    DType.float8_e5m2: E5M2,
    DType.float4_e2m1fn_x2: E2M1,
    DType.float4_e1m2fn_x2: E1M2,
}
FLOAT8 = (DType.hifloat8, DType.float8_e4m3fn, DType.float8_e5m2)
each_float = pytest.mark.parametrize("kind", PUBLIC, ids=str)


def every_bfloat16_and_its_neighbours():
    bits = torch.arange(-(2**15), 2**15, dtype=torch.int32) << 16
    values = torch.cat([bits - 1, bits, bits + 1]).view(torch.float32)
    return values[~values.isnan()]


def round_trip(values, kind, *args, **kwargs):
    return codec.decode(codec.encode(torch.as_tensor(values), kind, *args, **kwargs), kind)


@each_float
def test_rounding_and_saturation(kind):
    values = every_bfloat16_and_its_neighbours()
    held = values.clamp(-TOP[PUBLIC[kind]], TOP[PUBLIC[kind]]).numpy()
    np.testing.assert_array_equal(round_trip(values, kind), held.astype(NUMPY_TYPES[PUBLIC[kind]]).astype(np.float32))


@pytest.mark.parametrize("kind", FLOAT8, ids=str)
def test_overflow_without_saturation(kind):
    values = torch.cat([every_bfloat16_and_its_neighbours(), torch.tensor([math.nan])])
    expected = values.numpy().astype(NUMPY_TYPES[PUBLIC[kind]]).astype(np.float32)
    np.testing.assert_array_equal(round_trip(values, kind, saturate=False), expected)


@each_float
def test_every_code_decodes(kind):
    stored = np.arange(256, dtype=np.uint8)
    codes = stored if kind in FLOAT8 else np.stack([stored % 16, stored // 16], -1).ravel()
    expected = codes.view(NUMPY_TYPES[PUBLIC[kind]]).astype(np.float32)
    np.testing.assert_array_equal(codec.decode(torch.from_numpy(stored), kind), expected)


@pytest.mark.parametrize(
    ("mode", "integers", "fp4"),
    [
        ("rint", [0, -2, 2, 0, 127, -128, 0, 1], [0.5, -2, 2, 0.5, 6, -6, 0, 1]),
        ("round", [1, -3, 3, 0, 127, -128, 0, 1], [0.5, -3, 3, 0.5, 6, -6, 0, 1]),
        ("floor", [0, -3, 2, 0, 127, -128, 0, 0], [0.5, -3, 2, 0, 6, -6, 0, 0.5]),
        ("ceil", [1, -2, 3, 1, 127, -128, 0, 1], [0.5, -2, 3, 0.5, 6, -6, 0, 1]),
        ("trunc", [0, -2, 2, 0, 127, -128, 0, 0], [0.5, -2, 2, 0, 6, -6, 0, 0.5]),
    ],
)
def test_round_modes(mode, integers, fp4):
    values = [0.5, -2.5, 2.5, 0.49999997, math.inf, -300, math.nan, 0.75]
    assert round_trip(values, DType.int8, mode).tolist() == integers
    assert round_trip(values, DType.float4_e2m1fn_x2, mode).tolist() == fp4


def test_int32_saturates_without_wrapping():
    assert codec.encode(torch.tensor([3e9, -3e9]), DType.int32).tolist() == [2**31 - 1, -(2**31)]


def test_int4_is_packed_lowest_first():
    assert codec.encode(torch.tensor([1.0, 2, 3, 4, 5, -1, -99, 99]), DType.int4).tolist() == [0x78F54321]


@pytest.mark.parametrize("shape", [(3, 16), (2, 3, 8), (1, 16), (0, 8), (3, 0)])
def test_int4_unfolds_along_memory(shape):
    values = torch.randint(-8, 8, shape, dtype=torch.int8)
    packed = codec.pack_int4(values)
    assert torch.equal(codec.decode(packed, DType.int4, -1), values)
    assert torch.equal(codec.decode(packed.mT, DType.int4, -2), values.mT)
    if min(packed.shape) > 1:
        assert torch.equal(codec.decode(packed.mT, DType.int4), values.mT)


def test_quant_param_round_trip():
    word = codec.encode_quant_param(torch.tensor([-1.5 - 2**-11, 1 + 2**-10]), torch.tensor([-300, 2.5]))
    scale, offset = codec.decode_quant_param(word)
    assert scale.tolist() == [-1.5, 1 + 2**-10] and offset.tolist() == [-256, 2]


def test_both_spellings_of_a_dtype_agree():
    for number, kind in dtypes._SCALAR_TYPES.items():
        if number not in (12, 13, 14, 16):
            assert torch.ops.aten.empty([0], dtype=number, device="meta").dtype == getattr(torch, kind.name)
            assert dtypes.resolve("dtype", getattr(torch_npu, kind.name)) is kind
    assert (torch_npu.int4, torch_npu.hifloat8, torch_npu.float4_e2m1fn_x2) == (285, 290, 296)


def test_a_row_of_zeros_stays_zero():
    for kind in (DType.int8, *FLOAT8):
        codes, scale = scaling.quantize_rows(torch.zeros(1, 4), kind)
        assert codec.decode(codes, kind).tolist() == [[0] * 4] and scale.tolist() == [0]


@pytest.mark.parametrize(
    ("scale_alg", "expected"), [(0, [0, 127, 127, 128, 255, 255]), (1, [0, 127, 128, 128, 255, 255])]
)
def test_shared_exponents(scale_alg, expected):
    peaks = torch.tensor([0, 448, 449, 512, math.inf, math.nan])
    assert mx.shared_exponents(peaks, DType.float8_e4m3fn, scale_alg).tolist() == expected


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_mx_round_trip_of_values_that_fit(axis):
    x = torch.randint(-7, 8, (70, 33, 4)) * 2.0 ** torch.randint(-4, 4, (70, 33, 4))
    codes, scale = mx.quantize(x, DType.float8_e4m3fn, axis=axis)
    assert torch.equal(mx.dequantize(codes.float(), scale, axis=axis), x)
