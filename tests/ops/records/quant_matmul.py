"""Quantised matmuls. The oracles dequantise both operands in float64 and multiply them."""

import functools

import torch

from tests.ops.quant import reference as ref
from tests.ops.quant.reference import E2M1, E4M3, E5M2, E8M0, HIF8, INT4, random, stretch
from tests.ops.record import Call, record

INT8, F16, BF16, F32 = torch.int8, torch.float16, torch.bfloat16, torch.float32
MX = {"scale_dtype": E8M0, "pertoken_scale_dtype": E8M0}
matmul_record = functools.partial(record, compare=ref.same_with_exact_integers)


def scales(*shape):
    return (torch.rand(shape) + 0.5) / 300


def quant_matmul(
    x1,
    x2,
    scale,
    *,
    offset=None,
    pertoken_scale=None,
    bias=None,
    output_dtype=INT8,
    x1_dtype=None,
    x2_dtype=None,
    group_sizes=None,
    y_scale=None,
    **scale_dtypes,
):
    a, b, factor = ref.load(x1, x1_dtype), ref.load(x2, x2_dtype), ref.scale_of(scale)
    is_integer, bias = x1.dtype in (INT8, torch.int32), torch.zeros(1) if bias is None else bias
    if scale.element_size() == 1:
        y = ref.mx_values(a, pertoken_scale, -1) @ ref.mx_values(b, scale, -2) + bias
    elif y_scale is not None:
        y = a @ (b * stretch(factor, b.shape, 32, 1)) * ref.scale_of(y_scale)
    elif scale.dim() > 1 and x2.dtype == torch.int32:
        factor, size = stretch(factor, b.shape, group_sizes[2], 1), group_sizes[2]
        y = (
            (a - 8) @ (b * factor) + offset
            if x1.dtype == INT8
            else a @ ((b - stretch(offset, b.shape, size, 1)) * factor)
        )
        y = y * pertoken_scale
    elif scale.dim() > 1 and pertoken_scale is not None:
        rows = group_sizes[0] if group_sizes else 1
        y = (a * stretch(pertoken_scale, a.shape, rows, 128)) @ (b * stretch(factor, b.shape, 128, 128)) + bias
    elif output_dtype == torch.int32:
        y = a @ b + bias
    elif pertoken_scale is None and not (is_integer and output_dtype == BF16):
        y = (a @ b + bias) * ref.fp19(factor) + (ref.offset_of(scale) if offset is None else offset.round())
    else:
        factor = factor if pertoken_scale is None else factor * pertoken_scale[:, None]
        y = (a @ b + bias) * factor if bias.dtype == torch.int32 else a @ b * factor + bias
    return ref.store(y, output_dtype)


def integer_samples():
    a, b, bias, tokens = random(INT8, 10, 64), random(INT8, 64, 24), torch.randint(-9999, 9999, (24,)).int(), scales(10)
    yield Call(a, b, scales(24), pertoken_scale=tokens, bias=torch.randn(24), output_dtype=F16)
    yield Call(a, random(INT8, 24, 64).t(), scales(24).bfloat16(), pertoken_scale=tokens, bias=bias, output_dtype=BF16)
    yield Call(a, b, scales(1), bias=torch.randn(24).bfloat16() * 50, output_dtype=BF16)
    yield Call(a, b, scales(24), bias=bias, offset=torch.randn(24) * 9)
    yield Call(a, b, ref.quant_param(scales(24), torch.randn(24) * 9))
    yield Call(a, b, ref.quant_param(scales(1, 24)), bias=bias, output_dtype=F16)
    yield Call(a, b, scales(1), bias=bias, output_dtype=torch.int32)
    yield Call(
        random(INT8, 2, 1, 10, 64), random(INT8, 3, 64, 24), scales(24), pertoken_scale=tokens, output_dtype=BF16
    )
    yield Call(random(INT8, 2, 10, 64), b, scales(24), bias=torch.stack([bias, -bias])[:, None], output_dtype=F16)
    yield Call(random(INT8, 300, 8), random(INT8, 8, 512), scales(512), pertoken_scale=scales(300), output_dtype=BF16)
    yield Call(random(INT4, 10, 64), random(INT4, 64, 24), ref.quant_param(scales(24)), bias=bias, output_dtype=F16)
    yield Call(random(INT4, 10, 64), random(INT4, 24, 64).t(), scales(24), pertoken_scale=tokens, output_dtype=BF16)

    groups = {"pertoken_scale": scales(3, 1), "group_sizes": [0, 0, 256], "output_dtype": F16}
    offset = torch.randint(-3, 3, (2, 16)).half()
    yield Call(random(INT4, 3, 512), random(INT4, 16, 512).t(), torch.rand(2, 16), offset=offset, **groups)
    yield Call(
        random(INT8, 3, 512),
        random(INT4, 512, 16),
        ref.quant_param(torch.rand(2, 16)),
        offset=torch.randn(16) * 99,
        **groups,
    )
    blocks = {"pertoken_scale": scales(3, 2), "group_sizes": [1, 128, 128], "output_dtype": BF16}
    yield Call(random(INT8, 3, 256), random(INT8, 256, 256), scales(2, 2), bias=torch.randn(256), **blocks)


def float_samples():
    a, b, bias = random(E4M3, 5, 96), random(E5M2, 96, 16), torch.randn(16)
    yield Call(a, b, scales(16), bias=bias * 50, output_dtype=F32)
    yield Call(a, b, scales(1), pertoken_scale=torch.rand(1), output_dtype=F16)
    hifloat8 = {"x1_dtype": HIF8, "x2_dtype": HIF8, "output_dtype": F32}
    yield Call(
        random(HIF8, 96, 5).t(), random(HIF8, 96, 16), scales(16), pertoken_scale=torch.rand(5), bias=bias, **hifloat8
    )
    yield Call(
        random(HIF8, 3, 200), random(HIF8, 130, 200).t(), scales(2, 2).t(), pertoken_scale=scales(3, 2), **hifloat8
    )
    blocks = {"pertoken_scale": scales(2, 2, 2), "group_sizes": [128, 128, 128]}
    yield Call(random(HIF8, 2, 130, 200), random(HIF8, 2, 200, 5), scales(2, 2, 1), **blocks, **hifloat8)
    yield Call(a[:0], b, scales(16), output_dtype=F32)

    tokens = {"pertoken_scale": random(E8M0, 5, 2, 2), **MX}
    transposed = random(E8M0, 16, 2, 2).transpose(0, 1)
    yield Call(a, b, random(E8M0, 2, 16, 2), bias=bias, group_sizes=[1, 1, 32], output_dtype=F32, **tokens)
    native = [random(E8M0, *shape).view(torch.float8_e8m0fnu) for shape in ((2, 2, 16, 2), (2, 5, 2, 2))]
    yield Call(random(E4M3, 2, 5, 96), random(E4M3, 2, 96, 16), native[0], pertoken_scale=native[1], output_dtype=BF16)
    fp4 = {"x1_dtype": E2M1, "x2_dtype": E2M1, "output_dtype": F32}
    yield Call(random(E2M1, 5, 96), random(E2M1, 16, 96).t(), transposed, **tokens, **fp4)
    tokens_down = random(E8M0, 2, 6, 2).transpose(0, 1)
    yield Call(
        random(E2M1, 96, 6).t(), random(E2M1, 96, 16), random(E8M0, 2, 16, 2), pertoken_scale=tokens_down, **MX, **fp4
    )
    yield Call(
        a, random(E2M1, 16, 96).t(), transposed, x2_dtype=E2M1, bias=bias[None].half(), output_dtype=F16, **tokens
    )
    per_group = {"y_scale": ref.quant_param(scales(1, 16)), "group_sizes": [0, 0, 32], "output_dtype": BF16}
    yield Call(a, random(E2M1, 96, 16).view(F32), torch.rand(3, 16).bfloat16(), **per_group)


def quant_matmul_bad_inputs():
    a, b, one = random(INT8, 4, 32), random(INT8, 32, 16), torch.ones(1)
    yield Call(a[0], b, one), "x1 must have 2 to 6 dimensions"
    yield Call(a.half(), b, one), "x1 must be int8, int4"
    yield Call(a, b.t(), one), "x2 must have as many rows as x1 has columns, 32"
    yield Call(a.expand(2, 4, 32), b.expand(3, 32, 16), one), "x2 must have batch dimensions that broadcast"
    yield Call(a, b, torch.ones(4)), r"scale must have shape \[1\], \[16\]"
    yield Call(a, b, one, pertoken_scale=torch.ones(16), output_dtype=F16), r"pertoken_scale must have shape \[4\]"
    yield Call(a, b, one, pertoken_scale=torch.ones(4, 1), output_dtype=F16), r"pertoken_scale must have shape \[4\]"
    yield Call(a, b, one, bias=torch.ones(4).int()), r"bias must have shape \[16\]"
    yield Call(a, b, one, output_dtype=F32), "output_dtype must be float16, int8, bfloat16 or int32"
    yield Call(a, b, one.bfloat16(), output_dtype=F16), r"scale must be .*on Ascend910B3 with .*output_dtype float16"
    yield Call(a, b, one, offset=one, output_dtype=F16), "offset must be None"
    yield Call(a, b, ref.quant_param(one, one), output_dtype=F16).needs_values(), "carry an offset only when"
    yield Call(a, b, one, group_sizes=[1, 32]), "group_sizes must be 3 sizes"
    yield Call(a, b, one, bias=torch.ones(1, 16).int()), "bias must have 1 dimension"
    yield Call(a, b, one, pertoken_scale=one, output_dtype=F16), r"pertoken_scale must have shape \[4\]"
    yield Call(random(INT4, 32, 8 * 4).t(), random(INT4, 32, 16), one, output_dtype=F16), "x1 must be contiguous"
    int4 = random(INT4, 4, 512), random(INT4, 512, 16), torch.ones(2, 16)
    yield Call(*int4, pertoken_scale=torch.ones(4, 1), output_dtype=F16), "offset must be given"
    yield Call(a[:0], b, one), "x1 must not be empty"
    yield Call(random(INT8, 1, 8), random(INT8, 8, 65536), one), "x2 must have rows of at most 65535"
    yield Call(a, b, one, x1_dtype=HIF8, x2_dtype=HIF8), "x1 must be int8 or int4 on Ascend910B3"
    yield Call(a, b.int(), one.long(), pertoken_scale=torch.ones(4), output_dtype=F16), "the emulator does not yet"
    a, b, tokens = random(E4M3, 4, 128), random(E4M3, 128, 16), {"pertoken_scale": random(E8M0, 4, 2, 2), **MX}
    yield Call(a, b, random(E8M0, 4, 16), output_dtype=F16, **tokens).on("950"), r"scale must have shape \[2, 16, 2\]"
    yield (
        Call(a, b, random(E8M0, 16, 2, 2).transpose(0, 1), output_dtype=F16, **tokens).on("950"),
        "transpose are not same",
    )
    tiles = {"pertoken_scale": torch.ones(4, 1), "output_dtype": F16}
    yield Call(a, random(E4M3, 256, 128).t(), torch.ones(2, 3), **tiles).on("950"), "transpose are not same"


matmul_record(
    "npu::npu_quant_matmul",
    samples=lambda: [*integer_samples(), *(call.on("950") for call in float_samples())],
    oracle=quant_matmul,
    bad_inputs=quant_matmul_bad_inputs,
)


def add_quant_matmul(total, x1, x2, x2_scale, *, x1_scale, x1_dtype=None, x2_dtype=None, **options):
    a, b = ref.load(x1, x1_dtype), ref.load(x2, x2_dtype)
    if x2_scale.dim() == 1:
        return (total + (a * x1_scale) @ (b * x2_scale)).float()
    return (total + ref.mx_values(a, x1_scale, -1) @ ref.mx_values(b, x2_scale, -2)).float()


def add_quant_matmul_samples():
    total, hifloat8 = torch.randn(6, 10), {"x1_dtype": HIF8, "x2_dtype": HIF8}
    yield Call(total, random(HIF8, 70, 6).t(), random(HIF8, 70, 10), torch.rand(1), x1_scale=torch.rand(1), **hifloat8)
    mx = {"x1_scale": random(E8M0, 6, 2, 2), "x1_scale_dtype": E8M0, "x2_scale_dtype": E8M0}
    yield Call(total, random(E4M3, 6, 70), random(E5M2, 70, 10), random(E8M0, 2, 10, 2), group_sizes=[1, 1, 32], **mx)


def add_quant_matmul_bad_inputs():
    x, one = random(E4M3, 4, 4), torch.ones(1)
    yield Call(torch.ones(4, 3), x, x, one, x1_scale=one), r"self must have shape \[4, 4\]"
    yield Call(torch.ones(4, 4), x, x, one, x1_scale=one), "x1 must be hifloat8 with float32 scales"


for suffix, oracle in (
    ("", add_quant_matmul),
    ("_", lambda total, *args, **kwargs: total.copy_(add_quant_matmul(total, *args, **kwargs))),
):
    matmul_record(
        f"npu::npu_add_quant_matmul{suffix}",
        samples=add_quant_matmul_samples,
        oracle=oracle,
        bad_inputs=add_quant_matmul_bad_inputs,
        chip="950",
    )


def transpose_quant_batchmatmul(x1, x2, dtype, *, x2_scale, x1_scale=None, perm_x2=None, x1_dtype=None, **options):
    a, b, equation = ref.load(x1, x1_dtype), ref.load(x2, x1_dtype), "mbk,bnk->mbn" if perm_x2 else "mbk,bkn->mbn"
    if x2_scale.dim() == 4:
        a, b = ref.mx_values(a, x1_scale, -1), ref.mx_values(b, x2_scale, -1 if perm_x2 else -2)
    else:
        a, b = a if x1_scale is None else a * x1_scale[:, None, None], b * ref.scale_of(x2_scale)
    return ref.store(torch.einsum(equation, a, b).contiguous(), dtype)


def transpose_quant_batchmatmul_samples():
    def e8m0(*shape):
        return random(E8M0, *shape).view(torch.float8_e8m0fnu)

    a, b, hifloat8 = random(HIF8, 5, 2, 32), random(HIF8, 2, 32, 16), {"x1_dtype": HIF8, "x2_dtype": HIF8}
    yield Call(a, b, F16, x1_scale=torch.rand(1), x2_scale=scales(16), **hifloat8)
    yield Call(a, b, HIF8, x2_scale=ref.quant_param(scales(16)), **hifloat8)
    yield Call(random(E5M2, 3, 2, 512), random(E4M3, 2, 512, 128), BF16, x1_scale=torch.rand(3), x2_scale=scales(128))
    a, mx = random(E4M3, 5, 3, 128), {"x1_scale": e8m0(5, 3, 2, 2), "group_sizes": [0, 0, 32], "perm_x1": [1, 0, 2]}
    yield Call(a, random(E4M3, 3, 128, 6), BF16, x2_scale=e8m0(3, 2, 6, 2), **mx)
    yield Call(a, random(E4M3, 3, 6, 128), F16, x2_scale=e8m0(3, 6, 2, 2), perm_x2=[0, 2, 1], **mx)


def transpose_quant_batchmatmul_bad_inputs():
    a, b = random(E4M3, 4, 2, 8), random(E4M3, 2, 8, 6)
    yield Call(a, b, F16, perm_x1=[0, 1, 2]), r"perm_x1 must be \[1, 0, 2\]"
    yield Call(a, b, F16), "x2_scale must be given"
    yield Call(a, b[:1], F16, x2_scale=scales(6)), "x2 must have x1's 2 batches"
    yield Call(a, b, F16, x1_scale=scales(4), x2_scale=scales(6)), r"x2 must hold matrices of \[512, 128\]"


matmul_record(
    "npu::npu_transpose_quant_batchmatmul",
    samples=transpose_quant_batchmatmul_samples,
    oracle=transpose_quant_batchmatmul,
    bad_inputs=transpose_quant_batchmatmul_bad_inputs,
    chip="950",
)


def weight_quant_batchmatmul(
    x, weight, scale, offset=None, quant_scale=None, quant_offset=None, bias=None, group_size=0, precise=0, kind=None
):
    w, factor, offset = ref.load(weight, kind), ref.scale_of(scale), 0 if offset is None else offset.double()
    if group_size:
        factor, offset = (stretch(t + 0 * factor, w.shape, group_size, 1) for t in (factor, offset))
    w = (w + offset).half().double() if scale.dtype == F16 else w + offset
    y = x.double() @ (w * factor).to(x.dtype).double() + (0 if bias is None else bias)
    if quant_scale is None:
        return y.to(x.dtype)
    zero_point = ref.offset_of(quant_scale) if quant_offset is None else quant_offset.round()
    return ref.store(y * ref.fp19(ref.scale_of(quant_scale)) + zero_point, INT8)


def weight_quant_batchmatmul_samples():
    x, w, scale = torch.randn(10, 80).half(), random(INT8, 80, 16), scales(16).half()
    yield Call(x, w, scale, torch.randn(16).half(), None, None, torch.randn(1, 16).half())
    yield Call(x.bfloat16(), w, scales(1).bfloat16(), None, None, None, torch.randn(16))
    yield Call(x, random(INT4, 80, 16), scales(3, 16).half(), torch.randn(3, 16).half(), None, None, None, 32, 1)
    yield Call(x.bfloat16(), random(INT4, 16, 80).t(), scales(16, 2).bfloat16().t(), None, None, None, None, 64)
    yield Call(x, w, scale, None, torch.rand(16) * 50, torch.randn(16) * 9)
    yield Call(x, w, scale, None, ref.quant_param(torch.rand(1, 16) * 50, torch.randn(1, 16) * 9))
    yield Call(x[:, :64], random(INT8, 64, 64).t(), ref.quant_param(scales(64)), torch.randint(-9, 9, (64,)).int())
    yield Call(x.view(2, 5, 80), random(INT8, 2, 80, 16), scale[None]).on("310P")
    yield Call(torch.randn(1, 1024).half(), random(INT8, 1024, 600), scales(600).half())
    runs = scales(1024).bfloat16(), torch.randn(1024).bfloat16()
    # Several runs of terms, the last one short.
    yield Call(torch.randn(2, 200).bfloat16(), random(INT8, 200, 1024), *runs)
    yield Call(torch.randn(65, 80).bfloat16(), w, scale.bfloat16(), torch.randn(16).bfloat16())
    yield Call(x, random(HIF8, 80, 16), scale, None, None, None, None, 0, 0, HIF8).on("950")
    yield Call(x, random(E4M3, 80, 16), scale).on("950")
    yield Call(x, random(E2M1, 80, 16).view(F32), random(E8M0, 3, 16), None, None, None, None, 32).on("950")


def weight_quant_batchmatmul_bad_inputs():
    x, w, scale = torch.ones(2, 64).half(), random(INT8, 64, 16), torch.ones(16).half()
    yield Call(x, w.t(), scale), "weight must have as many rows as x has columns"
    yield Call(x[None], w, scale), "x must have at most 2 dimensions"
    yield Call(x, w, scale, scale[None]), "antiquant_offset must have the shape of antiquant_scale"
    yield Call(x, w, scale, None, torch.ones(16)).on("310P"), "quant_scale must be None on Ascend310P3"
    yield Call(x, random(INT4, 64, 16), scale).on("310P"), "weight must be int8 on Ascend310P3"
    yield Call(x, w, scale.long()).on("310P"), "antiquant_scale must have dtype float16,"
    square, words = random(INT8, 64, 64), ref.quant_param(scales(64))
    yield Call(x, square, words), "weight must be a transposed view of int8"
    yield Call(x.repeat(49, 1), square.t(), words), "x must have at most 96 rows"
    yield Call(x, random(INT8, 16, 64).t(), words[:16]), "multiples of 64"
    yield Call(x, square.t(), words[:1]), "one for each channel"
    yield Call(x, square.t(), words, None, words), "quant_scale must be None with an int64"
    yield Call(torch.ones(2, 65536).half().t(), w[:2], scale), "a transposed x must have at most 65535 rows"
    yield Call(x, w, scale.float()), "antiquant_scale must have dtype float16, int64 or uint64"
    yield Call(x, w, scale.expand(2, 16)), "antiquant_scale must have shape"
    yield Call(x, w, scale, None, None, None, None, 64), "antiquant_group_size must be 0, or a multiple of 32 below"
    yield Call(x, w, scale, None, None, torch.ones(16)), "quant_scale must be given with quant_offset"
    yield Call(x.bfloat16(), w, scale.bfloat16(), None, None, None, scale.bfloat16()), "bias must have dtype float32"


matmul_record(
    "npu::npu_weight_quant_batchmatmul",
    samples=weight_quant_batchmatmul_samples,
    oracle=weight_quant_batchmatmul,
    bad_inputs=weight_quant_batchmatmul_bad_inputs,
)

record(
    "npu::npu_convert_weight_to_int4pack",
    samples=lambda: [
        Call(torch.randint(-8, 8, (5, 16)).int()),
        Call(torch.randint(-8, 8, (2, 3, 8)).int()).on("950"),
        Call(ref.load(random(E2M1, 4, 16), E2M1).float()).on("950"),
    ],
    oracle=lambda weight: ref.store(weight, INT4 if weight.dtype == torch.int32 else E2M1).view(weight.dtype),
    bad_inputs=lambda: [
        (Call(torch.ones(2, 12).int()), "last dimension that is a multiple of 8"),
        (Call(torch.ones(8, 8).int().t()), "weight must be contiguous"),
        (Call(torch.ones(2, 8)), "weight must have dtype int32"),
    ],
    compare=ref.same_bits,
)
