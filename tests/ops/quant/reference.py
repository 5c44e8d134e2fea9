"""Narrow types through numpy, ml_dtypes and en_dtypes, for the oracles of the quantisation ops."""

import math

import en_dtypes
import ml_dtypes
import numpy as np
import torch

import torch_npu
from tests.tensors import as_bytes

INT4, HIF8 = torch.quint4x2, torch_npu.hifloat8
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
E2M1, E1M2, E8M0 = torch_npu.float4_e2m1fn_x2, torch_npu.float4_e1m2fn_x2, torch_npu.float8_e8m0fnu

NUMPY_TYPES = {
    HIF8: en_dtypes.hifloat8,
    E4M3: ml_dtypes.float8_e4m3fn,
    E5M2: ml_dtypes.float8_e5m2,
    E2M1: ml_dtypes.float4_e2m1fn,
    E1M2: en_dtypes.float4_e1m2,
}
TOP = {torch.int8: 127, torch.uint8: 255, torch.int32: 2**31 - 1, INT4: 7}
TOP |= {HIF8: 32768, E4M3: 448, E5M2: 57344, E2M1: 6, E1M2: 1.75}
_ROUND = {"rint": np.rint, "floor": np.floor, "ceil": np.ceil, "trunc": np.trunc}
_ROUND["round"] = lambda values: np.sign(values) * np.floor(np.abs(values) + 0.5)


def store(values, kind, rounding="rint"):
    """Rounds, saturates and packs."""
    values = values.double().numpy()
    if kind in NUMPY_TYPES:
        values = np.clip(values, -TOP[kind], TOP[kind])
        if kind in (E2M1, E1M2) and rounding != "rint":
            steps = np.where(np.abs(values) < 2, 0.5, np.where(np.abs(values) < 4, 1, 2)) if kind == E2M1 else 0.25
            values = np.copysign(_ROUND[rounding](values / steps) * steps, values)
        codes = values.astype(np.float32).astype(NUMPY_TYPES[kind]).view(np.uint8)
        codes = torch.from_numpy(codes[..., ::2] + 16 * codes[..., 1::2] if kind in (E2M1, E1M2) else codes)
        return codes.view(kind) if kind in (E4M3, E5M2) else codes
    if kind not in TOP:
        return torch.from_numpy(values).to(kind)
    whole = np.clip(_ROUND[rounding](values), 0 if kind == torch.uint8 else -TOP[kind] - 1, TOP[kind]).astype(np.int64)
    if kind == INT4:
        return torch.from_numpy(sum(whole[..., at::8] % 16 * 16**at for at in range(8)).astype(np.int32))
    return torch.from_numpy(whole).to(kind)


def load(stored, kind=None):
    """The float64 values of a stored tensor. A transposed matrix has its four-bit values down the columns."""
    kind = kind or {torch.int32: INT4, torch.float32: E2M1}.get(stored.dtype, stored.dtype)
    if kind == E8M0:
        return 2.0 ** (stored.view(torch.uint8).double() - 127)
    if kind not in (*NUMPY_TYPES, INT4):
        return stored.double()
    if stored.dim() > 1 and not stored.is_contiguous() and stored.mT.is_contiguous():
        return load(stored.mT, kind).mT
    codes = stored.contiguous().view(torch.uint8).numpy()
    if kind in (INT4, E2M1, E1M2):
        codes = np.stack([codes % 16, codes // 16], -1).reshape(*codes.shape[:-1], -1)
    return torch.from_numpy(
        (codes + 8.0) % 16 - 8 if kind == INT4 else codes.view(NUMPY_TYPES[kind]).astype(np.float64)
    )


def random(kind, *shape):
    """Stored values of `shape`, which counts four-bit values singly."""
    if kind == E8M0:
        return torch.randint(123, 129, shape, dtype=torch.uint8)
    return store(torch.randn(shape) * (60 if kind == torch.int8 else 3), kind)


def fp19(scale, rounding=math.trunc):
    """Eleven significant bits."""
    parts = map(math.frexp, scale.flatten().tolist())
    values = [math.ldexp(rounding(mantissa * 2048) / 2048, exponent) for mantissa, exponent in parts]
    return torch.tensor(values, dtype=torch.float64).view(scale.shape)


def quant_param(scale, offset=None, round_mode=0):
    bits = fp19(scale, round if round_mode else math.trunc).float().numpy().view(np.uint32).astype(np.int64)
    int9 = 0 if offset is None else np.clip(np.rint(offset.numpy()), -256, 255).astype(np.int64) % 512
    return torch.from_numpy(bits + 2**46 + int9 * 2**37)


def scale_of(scale):
    if scale.dtype == torch.int64:
        return fp19(torch.from_numpy((scale.numpy() % 2**32).astype(np.uint32).view(np.float32)))
    return load(scale, E8M0) if scale.element_size() == 1 else scale.double()


def offset_of(scale):
    return (scale // 2**37 + 256) % 512 - 256 if scale.dtype == torch.int64 else 0


def stretch(scale, shape, rows, columns):
    """A scale for every element of a matrix, from one for each block of `rows` by `columns`."""
    return scale[..., torch.arange(shape[-2]) // rows, :][..., torch.arange(shape[-1]) // columns]


def per_token(x, kind, top=None, rounding="rint"):
    scale = x.abs().amax(-1, keepdim=True) / (top or TOP[kind])
    return store((x / scale).nan_to_num(), kind, rounding), scale[..., 0].float()


def mx_exponent(peak, kind, scale_alg=0, top=None):
    if peak == 0:
        return -127
    if scale_alg == 0:
        return math.floor(math.log2(peak)) - {E4M3: 8, E5M2: 15, E2M1: 2, E1M2: 0}[kind]
    return math.ceil(math.log2(peak / (top or TOP[kind])))


def mx_quant(
    x, *, axis=-1, round_mode="rint", dst_type=E2M1, block_size=32, scale_alg=0, dst_type_max=0, max_low_bound=0
):
    axis %= x.dim()
    lines = x.double().movedim(axis, -1).numpy().copy()
    scale = np.zeros((*lines.shape[:-1], math.ceil(lines.shape[-1] / block_size / 2), 2), np.uint8)
    for line in np.ndindex(lines.shape[:-1]):
        for index, start in enumerate(range(0, lines.shape[-1], block_size)):
            block = lines[line][start : start + block_size]
            exponent = mx_exponent(max(np.abs(block).max(), max_low_bound), dst_type, scale_alg, dst_type_max)
            block /= 2.0**exponent
            scale[line][index // 2, index % 2] = exponent + 127
    codes = store(torch.from_numpy(lines).movedim(-1, axis).contiguous(), dst_type, round_mode)
    return codes, torch.from_numpy(scale).movedim(-2, axis)


def mx_values(values, scale, axis):
    """`values` times their MX scales, for the last axis or the one before it."""
    positions = torch.arange(values.shape[axis])
    factors = load(scale, E8M0).movedim(axis - 1, -2)[..., positions // 64, positions // 32 % 2]
    return values * factors.movedim(-1, axis)


def same_bits(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert torch.equal(as_bytes(actual), as_bytes(expected))


def same_but_for_ties(actual, expected):
    """Float32 and float64 can fall on two sides of a rounding boundary, for one code in a hundred at most."""
    if expected.element_size() > 1 and expected.is_floating_point():
        rtol = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}[expected.dtype]
        largest = expected.abs().max().item() if expected.numel() else 0
        return torch.testing.assert_close(actual, expected, rtol=rtol, atol=1e-5 * largest)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert (as_bytes(actual) != as_bytes(expected)).sum() <= expected.numel() * expected.element_size() // 100
    if expected.dtype == torch.int8:
        assert ((actual.int() - expected).abs() <= 1).all()


def same_with_exact_integers(actual, expected):
    """For ops whose int32 and int64 results are indices or sums. Unlike packed codes, they have no ties."""
    (same_bits if expected.dtype in (torch.int32, torch.int64) else same_but_for_ties)(actual, expected)
