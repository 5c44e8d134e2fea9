"""Static and dynamic quantisation with float scales."""

import itertools
import math

import torch

from tests.ops.quant import reference as ref
from tests.ops.quant.reference import E2M1, E4M3, E5M2, HIF8, INT4
from tests.ops.record import Call, record
from tests.tensors import half


def quantize(x, scales, zero_points, dtype, axis=1, div_mode=True):
    kind = {torch.qint8: torch.int8, torch.quint8: torch.uint8, torch.qint32: torch.int32}.get(dtype, dtype)
    axis = axis if div_mode or axis == -2 else -1
    lines = x.double().movedim(axis, -1)
    lines = lines / scales.double().flatten() if div_mode else lines * scales.double().flatten()
    lines = lines if zero_points is None else lines + zero_points.double().flatten()
    return ref.store(lines.movedim(-1, axis).contiguous(), INT4 if kind == torch.int32 and not div_mode else kind)


def quantize_samples():
    # Eighths and powers of two: every step is exact, and there are many ties and overflows.
    x = torch.randint(-900, 900, (3, 4, 16)) / 8

    def powers(*shape):
        return 2.0 ** torch.randint(-2, 3, shape)

    for dtype, axis in ((torch.qint8, 1), (torch.quint8, 0), (torch.qint32, -1), (torch.int8, 2)):
        yield Call(x, powers(x.shape[axis]), torch.randint(-9, 9, (x.shape[axis],)).int(), dtype, axis)
    yield Call(x.bfloat16().mT, powers(1).bfloat16(), None, torch.qint8)
    yield Call(x.half(), powers(16).half(), powers(16).half(), torch.qint8, 0, False)
    yield Call(x, powers(1, 4, 1), powers(1, 4, 1), torch.qint8, -2, False)
    yield Call(x / 8, powers(1), None, INT4, -1, False)
    yield Call(x / 8, powers(16), None, torch.int32, -1, False)
    yield Call(x.half(), powers(16).half(), None, torch.qint8, -1, False).on("310P")
    yield Call(x.half(), powers(16), None, torch.qint8, -1, False).on("950")
    yield Call(x[:0], powers(4), None, torch.qint8)
    for dtype, div_mode in itertools.product((E4M3, E5M2, HIF8), (True, False)):
        yield Call(x * 4, powers(16), powers(16), dtype, -1, div_mode).on("950")


def quantize_bad_inputs():
    x, one = torch.ones(2, 12), torch.ones(1)
    yield Call(x, torch.ones(2), None, torch.qint8), r"scales must have shape \[1\], \[12\] or \[1, 12\]"
    yield Call(x, torch.ones(2), None, torch.qint8, 5), "axis must be a dimension"
    yield Call(x, one, None, INT4, -1, False), "multiple of 8 for int4"
    yield Call(x, one, None, INT4), "dtype must be int8, uint8, int32"
    yield Call(x, one, None, E4M3), "dtype must be int8, uint8 or int32 on Ascend910B3, but got float8_e4m3fn"
    yield Call(x.half(), one, None, torch.qint8, -1, False), "scales must have dtype float16"
    yield Call(x, x[0], one, torch.qint8, -1, False), "zero_points must have the shape of scales"
    yield Call(x, one, None, torch.qint8, -2, False).on("310P"), "axis must be the last dimension"
    yield Call(x[:, :8], one, None, INT4, -1, False).on("310P"), "dtype must be int8 on Ascend310P3"
    yield Call(x, one, None, 99), "dtype must be a dtype of torch or torch_npu"
    yield Call(x, one.half(), None, torch.qint8), "scales must have dtype float32 or bfloat16"


record(
    "npu::npu_quantize",
    samples=quantize_samples,
    oracle=quantize,
    bad_inputs=quantize_bad_inputs,
    compare=ref.same_bits,
)


def anti_quant(x, scale, *, offset=None, dst_dtype=torch.float16, src_dtype=None):
    values = ref.load(x, HIF8 if x.dtype == torch.uint8 else None)
    return ((values + (0 if offset is None else offset.double())) * scale.double()).to(dst_dtype)


def anti_quant_samples():
    yield Call(ref.random(torch.int8, 3, 16), torch.randn(16), offset=torch.randn(16))
    yield Call(ref.random(torch.int8, 16), torch.randn(1).bfloat16(), dst_dtype=torch.bfloat16, src_dtype=torch.int8)
    yield Call(ref.random(INT4, 2, 3, 16), torch.randn(16), src_dtype=INT4)
    yield Call(ref.random(torch.int8, 3, 16), torch.randn(16)).on("310P")
    for kind in (HIF8, E4M3, E5M2):
        yield Call(ref.random(kind, 3, 16), torch.randn(16), dst_dtype=torch.float32).on("950")


def anti_quant_bad_inputs():
    x, one = ref.random(torch.int8, 2, 8), torch.ones(1)
    yield Call(x.float(), one), "x must have dtype int8"
    yield Call(x.int(), torch.ones(8)), r"scale must have shape \[1\], \[64\]"
    yield Call(x, torch.ones(1, 8)), "scale must have 1 dimension"
    yield Call(x.int(), one).on("310P"), "x must be int8 on Ascend310P3"
    yield Call(x, one, dst_dtype=torch.bfloat16).on("310P"), "dst_dtype must be float16,"
    yield Call(x, one, src_dtype=INT4), "src_dtype.* must be int8, but got int4"
    yield Call(x, one, dst_dtype=-10), "Input dst_type must be valid, but got UNKNOWN_SCALAR"
    yield Call(x, one, dst_dtype=torch.float32), "dst_dtype must be float16 or bfloat16"


record("npu::npu_anti_quant", samples=anti_quant_samples, oracle=anti_quant, bad_inputs=anti_quant_bad_inputs)


def trans_quant_param_samples():
    yield Call(torch.randn(50), torch.randn(50) * 200)
    yield Call(torch.randn(1), torch.randn(4) * 9)
    yield Call(torch.randn(1, 9), torch.randn(1, 9))
    yield Call(torch.randn(3, 9))
    yield Call(torch.cat([torch.randn(50), 1 + torch.arange(8) / 2048]), None, 1)


record(
    "npu::npu_trans_quant_param",
    samples=trans_quant_param_samples,
    oracle=ref.quant_param,
    bad_inputs=lambda: [
        (Call(half(4)), "scale must have dtype float32"),
        (Call(torch.ones(4), torch.ones(3)), r"offset must have shape \[1\] or \[4\]"),
        (Call(torch.ones(4, 2).t()), "scale must be contiguous"),
        (Call(torch.ones(2, 4), torch.ones(2, 4)), "scale must have one row when offset is given"),
        (Call(torch.ones(1), torch.ones(0)), "offset must not be empty"),
        (Call(torch.ones(4), None, 2), "round_mode must be 0 or 1"),
    ],
)


def dynamic_quant(asymmetric):
    def oracle(x, *, smooth_scales=None, group_index=None, dst_type=torch.int8, quant_mode="pertoken", dst_type_max=0):
        x, top = x.double().contiguous(), dst_type_max or ref.TOP[dst_type]
        if group_index is not None:
            for smooth, (start, end) in zip(smooth_scales, itertools.pairwise([0, *group_index]), strict=True):
                x.view(-1, x.shape[-1])[start:end] *= smooth
        elif smooth_scales is not None:
            x = x * (smooth_scales[:, None] if quant_mode == "perchannel" else smooth_scales)
        dims = {"pertoken": -1, "perchannel": -2, "pertensor": tuple(range(x.dim()))}[quant_mode]
        high, low = x.amax(dims, keepdim=True), x.amin(dims, keepdim=True)
        bottom = -top - 1 if dst_type in (torch.int8, INT4) else -top
        scale = (high - low) / (top - bottom) if asymmetric else torch.maximum(high, -low) / top
        offset = top - high / scale if asymmetric else torch.zeros_like(scale)
        parameters = [p.flatten() if quant_mode == "pertensor" else p.squeeze(dims) for p in (scale, offset)]
        codes = ref.store((x / scale + offset).nan_to_num(), dst_type)
        return codes, *(p.float() for p in parameters[: 1 + asymmetric])

    return oracle


def dynamic_quant_samples():
    x = half(2, 5, 64)
    yield Call(x)
    yield Call(x.bfloat16().transpose(0, 1), smooth_scales=torch.randn(64).bfloat16(), dst_type=INT4)
    yield Call(x, smooth_scales=half(4, 64), group_index=torch.tensor([0, 3, 3, 10]).int())
    yield Call(half(300, 512), smooth_scales=half(2, 512), group_index=torch.tensor([270, 300]).int())
    yield Call(x[:0])
    yield Call(x, smooth_scales=half(5), quant_mode="perchannel").on("950")
    yield Call(x, smooth_scales=half(64), quant_mode="pertensor", dst_type=E4M3).on("950")
    yield Call(x, dst_type=E5M2).on("950")
    yield Call(x, dst_type=HIF8, dst_type_max=15.0).on("950")


def dynamic_quant_bad_inputs():
    x = half(4, 12)
    yield Call(x[0]), "input must have 2 or more dimensions"
    yield Call(x.float()), "input must have dtype float16 or bfloat16"
    yield Call(x, dst_type=INT4), "multiple of 8 for int4"
    yield Call(x, dst_type=E4M3), "dst_type must be int8 or int4 on Ascend910B3"
    yield Call(x, quant_mode="perchannel"), "quant_mode must be pertoken on Ascend910B3"
    yield Call(x, quant_mode="per_token"), "quant_mode must be pertoken, perchannel or pertensor"
    yield Call(x, smooth_scales=half(4)), r"smooth_scales must have shape \[12\]"
    yield Call(x, group_index=torch.tensor([4]).int()), "smooth_scales must be given"
    yield (
        Call(x, smooth_scales=half(2, 12), group_index=torch.tensor([1, 3]).int()).needs_values(),
        "group_index must ascend",
    )


for name, is_asymmetric in (("npu::npu_dynamic_quant", False), ("npu::npu_dynamic_quant_asymmetric", True)):
    record(
        name,
        samples=dynamic_quant_samples,
        oracle=dynamic_quant(is_asymmetric),
        bad_inputs=dynamic_quant_bad_inputs,
        compare=ref.same_but_for_ties,
    )


def block_quant(
    x, *, min_scale=0, round_mode="rint", dst_type=torch.int8, row_block_size=1, col_block_size=128, dst_type_max=0
):
    x = x.double()
    scale = torch.zeros(*x.shape[:-2], math.ceil(x.shape[-2] / row_block_size), math.ceil(x.shape[-1] / col_block_size))
    for *batch, i, j in itertools.product(*map(range, scale.shape)):
        block = x[tuple(batch)][i * row_block_size :, j * col_block_size :][:row_block_size, :col_block_size]
        scale[(*batch, i, j)] = found = max(block.abs().max().item() / (dst_type_max or ref.TOP[dst_type]), min_scale)
        block /= found or 1
    return ref.store(x, dst_type), scale


def block_quant_samples():
    yield Call(half(3, 300))
    yield Call(torch.cat([half(2, 3, 128), torch.zeros(2, 3, 5).half()], -1))
    yield Call(half(20, 16).bfloat16(), min_scale=0.015)
    yield Call(half(2, 130, 70), dst_type=E4M3, row_block_size=128, col_block_size=64).on("950")
    yield Call(half(3, 200), dst_type=HIF8, round_mode="round", dst_type_max=224.0).on("950")


record(
    "npu::npu_dynamic_block_quant",
    samples=block_quant_samples,
    oracle=block_quant,
    bad_inputs=lambda: [
        (Call(half(4)), "x must have 2 or 3 dimensions"),
        (Call(half(4, 4), col_block_size=0), "col_block_size must be positive"),
        (Call(half(4, 4), col_block_size=1), "col_block_size must be 128 on Ascend910B3"),
        (Call(half(4, 4), row_block_size=128), "row_block_size must be 1 on Ascend910B3"),
        (Call(half(4, 4), dst_type=HIF8).on("950"), "round_mode must be round for hifloat8"),
        (Call(half(4, 4), dst_type=HIF8, round_mode="hybrid").on("950"), "the emulator does not yet"),
    ],
    compare=ref.same_but_for_ties,
)


def kronecker_quant(x, p1, p2, clip_ratio=None, dst_dtype=None, dst_type_max=None):
    y = x.double().flatten(1) @ torch.kron(
        p1.double().T.contiguous(), p2.double() if len(p2) else torch.eye(x.shape[2])
    )
    if dst_dtype == E2M1:
        return ref.mx_quant(y, scale_alg=2 if dst_type_max else 0, dst_type_max=dst_type_max)
    codes, scale = ref.per_token(y, INT4, 7 * (clip_ratio or 1))
    return codes.view(*x.shape[:2], -1), scale


def kronecker_quant_samples():
    # Small integers, so that the products are exact in half precision.
    x, p1, p2 = (torch.randint(-2, 3, shape).half() for shape in ((40, 5, 16), (5, 5), (16, 16)))
    yield Call(x, p1, p2, 0.9371)
    yield Call(x.bfloat16(), p1.bfloat16(), p2.bfloat16(), 0.7848, torch.int32)
    yield Call(x, p1, p2, None, E2M1).on("950")
    yield Call(x, p1, p2[:0, :0], None, E2M1, 7.0).on("950")


record(
    "npu::npu_kronecker_quant",
    samples=kronecker_quant_samples,
    oracle=kronecker_quant,
    bad_inputs=lambda: [
        (Call(half(2, 4, 8), half(8, 8), half(8, 8)), r"kronecker_p1 must have shape \[4, 4\]"),
        (Call(half(2, 4, 8), half(4, 4), half(8, 8), 0.0), "clip_ratio must be above 0"),
        (Call(half(2, 4, 8), half(4, 4), half(8, 8), None, E2M1), "dst_dtype must be int32 on Ascend910B3"),
    ],
    compare=ref.same_but_for_ties,
)
