"""Each refusal beside its nearest neighbour that the card accepts."""

import collections
import re

import pytest
import torch
import torch.nn.functional as F

import torch_npu
from tests.findings import found, reporting
from tests.tensors import npu
from torch_npu._card import runtime
from torch_npu._card.rules import dtypes, kernel_checks, layer_checks, syncs, tensor_checks, upstream

A2, A3, A5, P310 = "Ascend910B3", "Ascend910_9392", "Ascend950PR", "Ascend310P3"
FP8 = torch.float8_e4m3fn
LAST = torch.channels_last
NINE = (2,) * 9

pytestmark = pytest.mark.filterwarnings("ignore:ComplexHalf")


def f64(*shape):
    return npu(*shape, dtype=torch.float64)


def half(*shape):
    return npu(*shape, dtype=torch.float16)


def nz(tensor):
    return torch_npu.npu_format_cast(tensor, 29)


def attend(query, mask, is_causal=False):
    return F.scaled_dot_product_attention(query, query, query, mask, is_causal=is_causal)


def sgd_step(momentum):
    weight = npu(2).requires_grad_()
    weight.grad = npu(2)
    torch.optim.SGD([weight], momentum=momentum, fused=True).step()
    return weight


def grid_gradient(theta, size):
    F.affine_grid(theta.requires_grad_(), size, align_corners=False).sum().backward()


def repeats_gradient(x):
    x.requires_grad_().repeat_interleave(torch.tensor([1, 0, 2]).npu(), 0).sum().backward()
    return x.grad


def attend_to_pages(**options):
    cache, lengths = half(1, 1, 128, 16), {"actual_seq_lengths": [2], "actual_seq_lengths_kv": [2]}
    options |= {"block_table": npu(1, 1).int() - 1, "block_size": 128, "input_layout": "BNSD"}
    return torch_npu.npu_fused_infer_attention_score(half(1, 1, 2, 16), cache, cache, **lengths, **options)[0]


def attend_to_int8(queries, dtype):
    query, codes, scale = npu(1, queries, 32, dtype=dtype), npu(1, 2, 32, dtype=torch.int8), npu(2, dtype=dtype)
    return torch_npu.npu_fused_infer_attention_score(query, codes, codes, antiquant_scale=scale)[0]


# The chip, the call, and the pieces of the card's error in their order.
REFUSED = {
    "negative float8 padding": (A5, lambda: F.pad(npu(4, dtype=FP8), (-1, 0)), ["aclnnConstantPadNd", "negative"]),
    "to channels_last": (
        A2,
        lambda: npu(2, 3, 4, 5).to(memory_format=LAST),
        ["Only contiguous_format or preserve_format is supported.", "ERR01007 OPS feature not supported"],
    ),
    "module to channels_last": (
        A5,
        lambda: torch.nn.Conv2d(2, 3, 2).to("npu", memory_format=LAST),
        ["Only contiguous_format or preserve_format is supported."],
    ),
    "contiguous channels_last_3d": (
        A2,
        lambda: npu(2, 3, 4, 5, 2).contiguous(memory_format=torch.channels_last_3d),
        ["NPU contiguous operator only supported contiguous memory format.", "ERR01007"],
    ),
    "empty channels_last": (
        A2,
        lambda: torch.empty(2, 3, 4, 5, device="npu", memory_format=LAST),
        ["Only c10::MemoryFormat::Contiguous is supported for creating a npu tensor", "ERR01007"],
    ),
    "complex with jit": (
        P310,
        lambda: npu(2, dtype=torch.complex64),
        ["Current settings do not support Complex dtype. Please try again with jit_compile=False."],
    ),
    "repeat_interleave float64": (
        A2,
        lambda: f64(2, 3).repeat_interleave(2, dim=1),
        [
            "call aclnnRepeatInterleaveIntWithDim failed",
            "self not implemented for DT_DOUBLE, should be in dtype support list [DT_UINT8,DT_INT8,DT_INT16,DT_INT32,"
            "DT_INT64,DT_BOOL,DT_FLOAT16,DT_FLOAT,DT_BFLOAT16,].",
        ],
    ),
    "index complex": (
        A2,
        lambda: npu(4, dtype=torch.complex64)[torch.tensor([0, 1]).npu()],
        ["call aclnnIndex failed", "not implemented for DT_COMPLEX64"],
    ),
    "randn complex32": (
        A2,
        lambda: torch.randn(2, dtype=torch.complex32, device="npu"),
        [
            "call aclnnInplaceNormal failed, error code is 161002",
            "AclNN_Parameter_Error(EZ1001): Tensor self not implemented for DT_COMPLEX32, should be in dtype support",
        ],
    ),
    "randint uint64": (
        A2,
        lambda: torch.randint(0, 100, (1,), dtype=torch.uint64, device="npu"),
        ["self scalar_type:UInt64is not surpported.", "ERR01002 OPS invalid type"],
    ),
    "uint64 plus a number": (
        A3,
        lambda: torch.empty(1, dtype=torch.uint64, device="npu") + 1,
        [
            "call aclnnAdds failed, error code is 161002",
            "ERR00100 PTA call acl api failed.",
            "not implemented for DT_UINT64, should be in dtype support list [DT_FLOAT,DT_INT32,DT_INT64,DT_FLOAT16,"
            "DT_INT16,DT_INT8,DT_UINT8,DT_DOUBLE,DT_BOOL,DT_BFLOAT16,DT_COMPLEX64,DT_COMPLEX128,].",
        ],
    ),
    "cat uint64": (
        A2,
        lambda: torch.cat([npu(2, dtype=torch.uint64)] * 2),
        ["call aclnnCat failed", "tensor 0 not implemented for DT_UINT64"],
    ),
    "linear float64": (A2, lambda: F.linear(f64(2, 3), f64(4, 3)), ["aclnnMatmul", "DT_DOUBLE"]),
    "bmm int64": (A2, lambda: torch.bmm(*[npu(1, 2, 2, dtype=torch.int64)] * 2), ["aclnnBatchMatMul", "DT_INT64"]),
    "neg uint8": (A2, lambda: -npu(2, dtype=torch.uint8), ["aclnnNeg", "DT_UINT8"]),
    "cast to bfloat16": (P310, lambda: npu(2).bfloat16(), ["call aclnnCast failed", "not implemented for DT_BFLOAT16"]),
    "cast from bfloat16": ("Ascend910A", lambda: npu(2, dtype=torch.bfloat16).half(), ["aclnnCast", "DT_BFLOAT16"]),
    "compute in bfloat16": (P310, lambda: npu(2, dtype=torch.bfloat16).exp(), ["aclnnExp", "DT_BFLOAT16"]),
    "cast float8": (A2, lambda: npu(2, dtype=FP8).half(), ["call aclnnInplaceCopy failed, error code is 561103"]),
    "copy float8": (A2, lambda: npu(2, dtype=FP8).copy_(npu(2, dtype=FP8)), ["aclnnInplaceCopy", "561103"]),
    "zeros float8": (A3, lambda: torch.zeros(2, dtype=FP8, device="npu"), ["aclnnInplaceZero", "DT_FLOAT8_E4M3FN"]),
    "cast to fnuz": (A5, lambda: npu(2).to(torch.float8_e4m3fnuz), ["Float8_e4m3fnuz has not been supported"]),
    "reshape 9 dimensions": (
        A2,
        lambda: npu(*NINE).transpose(1, 5).reshape(-1),
        [
            "call aclnnInplaceCopy failed, error code is 161002",
            "AclNN_Parameter_Error(EZ1001): The self tensor cannot be larger than 8 dimensions.",
        ],
    ),
    "contiguous 9 dimensions": (A5, lambda: npu(*NINE).mT.contiguous(), ["larger than 8 dimensions"]),
    "permuted 9 dimensions to the host": (A2, lambda: npu(*NINE).mT.cpu(), ["larger than 8 dimensions"]),
    "narrow NZ weight": (
        A2,
        lambda: F.linear(half(4, 2048), nz(half(1, 2048))),
        ["aclnnMatmulWeightNz", "Not support mat2 n = 1 or k = 1 when format is FRACTAL_NZ"],
    ),
    "NZ left operand on 950": (
        A5,
        lambda: nz(half(16, 16)) @ half(16, 16),
        ["matmul got not support format in current device: (29, 2)", "ERR01001"],
    ),
    "NZ add on 950": (
        A5,
        lambda: nz(half(16, 16)) + 1,
        ["only support aclnn operator, and current operator add do not support internal format.", "ERR00007"],
    ),
    "NZ copy on 950": (A5, lambda: half(16, 16).copy_(nz(half(16, 16))), ["not supported on Ascend950"]),
    "NZ without an older kernel": (
        A2,
        lambda: torch.logit(nz(half(16, 16))),
        ["Current operator logit do not support internal format."],
    ),
    "op that the 950 lacks": (
        A5,
        lambda: torch.lstm_cell(npu(1, 2), [npu(1, 1)] * 2, npu(4, 2), npu(4, 1)),
        ["current operator lstm_cell do not have aclnn implementation"],
    ),
    "scaled_mm before the 950": (
        A2,
        lambda: torch._scaled_mm(npu(16, 16, dtype=FP8), npu(16, 16, dtype=FP8).T, npu(1), npu(1)),
        ["_scaled_mm is supported only on the Ascend950 platform and after."],
    ),
    "stable sort float64": (A2, lambda: f64(3).sort(stable=True), ["Input data type should not be float64"]),
    "bilinear float64": (
        A5,
        lambda: F.interpolate(f64(1, 1, 2, 2), scale_factor=2, mode="bilinear"),
        ["upsample_binlinear_2d not support torch.fp64 dtypes"],
    ),
    "svd float64": (A2, lambda: torch.linalg.svd(f64(2, 2)), ["svd_npu only supported Float, but getdouble"]),
    "foreach float64": (A2, lambda: torch._foreach_div([f64(2)], 2.0), ["input must be half, float or bfloat16"]),
    "float32 mask for float16": (
        A2,
        lambda: attend(half(1, 1, 4, 8), npu(4, 4)),
        ["Expected attn_mask dtype to be bool or to match query dtype, but got attn_mask.dtype: float"],
    ),
    "3-D affine grid's gradient": (
        A2,
        lambda: grid_gradient(npu(1, 3, 4), (1, 1, 2, 2, 2)),
        ["AffineGridGeneratorBackward needs 4d (spatial) input."],
    ),
    "cumprod of bool": (
        A2,
        lambda: npu(2).bool().cumprod(0, dtype=torch.float32),
        ["call aclnnCumprod failed, error code is 161002", "Tensor input not implemented for DT_BOOL"],
    ),
    "addcmul with a bool operand": (
        A2,
        lambda: npu(2).addcmul_(npu(2), npu(2).bool()),
        ["call aclnnInplaceAddcmul failed", "Tensor tensor2 not implemented for DT_BOOL"],
    ),
    "replicate bfloat16": (
        A2,
        lambda: F.pad(npu(1, 2, dtype=torch.bfloat16), (1, 1), "replicate"),
        ["call aclnnReplicationPad1d failed", "Tensor self not implemented for DT_BFLOAT16"],
    ),
    "masked_fill uint8": (
        A2,
        lambda: npu(2, dtype=torch.uint8).masked_fill(npu(2).bool(), 0),
        ["Tensor selfRef not implemented for DT_UINT8"],
    ),
    "zeros uint64": (A2, lambda: torch.zeros(2, dtype=torch.uint64, device="npu"), ["aclnnInplaceZero", "DT_UINT64"]),
    "normal bfloat16": (A2, lambda: torch.normal(*[npu(2, dtype=torch.bfloat16)] * 2), ["mean not", "DT_BFLOAT16"]),
    "abs complex": (A2, lambda: npu(2, dtype=torch.complex64).abs(), ["aclnnAbs", "DT_COMPLEX64"]),
    "foreach sub int64": (
        A2,
        lambda: torch._foreach_sub([npu(2, dtype=torch.int64)], 1),
        ["input must be half, float, int32 or bfloat16"],
    ),
    "fused SGD without momentum": (A2, lambda: sgd_step(0.0), ["momentum must be positive, but got 0"]),
    "a mask with is_causal": (
        A2,
        lambda: attend(half(1, 1, 4, 8), npu(4, 4).bool(), is_causal=True),
        ["The attn_mask should be none when is_causal is true"],
    ),
    "no heads": (A2, lambda: torch._transform_bias_rescale_qkv(npu(1, 1, 6), npu(6), 0), ["must not be 0", "ERR01003"]),
    "a shift that broadcasts": (A5, lambda: npu(2, 1).int() >> npu(4).int(), ["aclnnRightShift", "Shape of out"]),
    "a shift by a wider tensor": (A2, lambda: npu(2).int() >> npu(1).long()[0], ["aclnnRightShift", "507018"]),
    "dilated max pool": (A2, lambda: F.max_pool2d(npu(1, 4, 4), 2, dilation=2), ["dilation only support 1"]),
    "NZ to a fused op": (
        A2,
        lambda: torch_npu.npu_swiglu(nz(half(16, 16))),
        ["Current operator npu_swiglu do not support internal format.", "ERR00007"],
    ),
    "arange uint8": (
        A2,
        lambda: torch.arange(2, dtype=torch.uint8, device="npu"),
        ["aclnnArange", "Tensor out not implemented for DT_UINT8", "[DT_FLOAT16,DT_FLOAT,DT_DOUBLE,DT_INT64,DT_INT32,"],
    ),
    "arange into int16": (A3, lambda: torch.arange(2, out=npu(2).short()), ["aclnnArange", "out not", "DT_INT16"]),
    "expm1 int32": (A2, lambda: npu(2).int().expm1(), ["aclnnExpm1", "DT_INT32", "[DT_FLOAT,DT_FLOAT16,DT_INT64,"]),
    "replicate bfloat16 in 3-D": (
        A2,
        lambda: F.pad(npu(1, 2, 2, 2, dtype=torch.bfloat16), (1,) * 6, "replicate"),
        ["call aclnnReplicationPad3d failed", "self not implemented for DT_BFLOAT16"],
    ),
    "a float mask": (
        A2,
        lambda: npu(2).masked_fill(npu(2), 0),
        ["call aclnnInplaceMaskedFillScalar failed", "mask expected scalar type DT_BOOL but found DT_FLOAT."],
    ),
    "older fused op on the 950": (
        A5,
        lambda: torch_npu.npu_silu(npu(2)),
        ["only support aclnn operator, but current operator npu_silu do not have aclnn implementation", "ERR00007"],
    ),
    "older fused op in place on the 950": (A5, lambda: torch_npu.npu_silu_(npu(2)), ["operator npu_silu_ do not have"]),
    "padded queries with pages": (
        A2,
        lambda: attend_to_pages(query_padding_size=npu(1).long() - 1),
        ["query_padding_size must be None with a paged cache"],
    ),
    "a bfloat16 prompt with one scale for keys and values": (
        A2,
        lambda: attend_to_int8(2, torch.bfloat16),
        ["query must be float16, or have one token, with antiquant_scale"],
    ),
    "two devices": (A2, lambda: npu(2) + torch.ones(2), ["Expected all tensors to be on the same device"]),
}

ACCEPTED = {
    "already channels_last": (A2, lambda: npu(2, 4, 5, 3).permute(0, 3, 1, 2).contiguous(memory_format=LAST)),
    "channels_last data from the host": (A2, lambda: torch.ones(2, 3, 4, 5).contiguous(memory_format=LAST).npu()),
    "float64 arithmetic": (A2, lambda: (f64(3) + 1) * 0.5),
    "unstable sort float64": (A2, lambda: f64(3).sort().values),
    "repeat_interleave bfloat16": (A2, lambda: npu(2, 3, dtype=torch.bfloat16).repeat_interleave(2, dim=1)),
    "complex product and slice": (A2, lambda: (npu(4, dtype=torch.complex64) * 2)[1:3]),
    "randn complex64": (A2, lambda: torch.randn(2, dtype=torch.complex64, device="npu")),
    "empty uint64": (A2, lambda: torch.empty(1, dtype=torch.uint64, device="npu")),
    "unreported on the 950": (A5, lambda: f64(2, 3).repeat_interleave(2, dim=1)),
    "bfloat16 bytes on 310P": (P310, lambda: npu(2, dtype=torch.bfloat16).cpu().npu()),
    "bfloat16 cast on the way to 310P": (P310, lambda: torch.ones(2, dtype=torch.bfloat16).to("npu", torch.float16)),
    "float8 bytes": (A2, lambda: npu(2, dtype=FP8).cpu().npu().view(torch.uint8) + 1),
    "float8 as a template": (A2, lambda: torch.ones_like(npu(2, dtype=FP8), dtype=torch.float16)),
    "float8 on the 950": (A5, lambda: npu(2).to(FP8).clone().half()),
    "9 dimensions as views": (A2, lambda: npu(*NINE).mT.mT.reshape(-1)),
    "9 dimensions to the host": (A2, lambda: npu(*NINE).cpu().npu()),
    "8 dimensions": (A2, lambda: npu(*NINE[1:]).transpose(1, 5).reshape(-1)),
    "wide NZ weight": (A5, lambda: F.linear(half(4, 32), nz(half(16, 32)))),
    "narrow float32 NZ weight": (A2, lambda: F.linear(npu(4, 32), nz(npu(1, 32)))),
    "NZ add": (A2, lambda: nz(half(16, 16)) + 1),
    "NZ to the host on 950": (A5, lambda: nz(half(16, 16)).cpu().npu()),
    "foreach on mixed dtypes": (A2, lambda: torch._foreach_div([f64(2), npu(2)], 2.0)[0]),
    "broadcast bool mask": (A2, lambda: attend(half(2, 1, 4, 8), npu(2, 1, 1, 4).bool())),
    "mask of the query's dtype": (A2, lambda: attend(half(1, 1, 4, 8), half(4, 4))),
    "cumprod of integers": (A2, lambda: npu(2).bool().int().cumprod(0)),
    "addcmul of mixed floats": (A2, lambda: npu(2).addcmul_(npu(2), half(2))),
    "replicate float16": (A2, lambda: F.pad(half(1, 2), (1, 1), "replicate")),
    "masked_fill int8 under any mask": (A2, lambda: npu(2, dtype=torch.int8).masked_fill(npu(2).bool(), 0)),
    "uint8 under a mask": (A2, lambda: npu(2, dtype=torch.uint8).index_put_((npu(2).bool(),), npu(1).byte())),
    "zeros uint16": (A2, lambda: torch.zeros(2, dtype=torch.uint16, device="npu")),
    "normal_ bfloat16": (A2, lambda: npu(2, dtype=torch.bfloat16).normal_()),
    "abs of complex parts": (A2, lambda: torch.view_as_real(npu(2, dtype=torch.complex64)).abs()),
    "foreach sub that promotes": (A2, lambda: torch._foreach_sub([npu(2, dtype=torch.int64)], 0.5)[0]),
    "fused SGD with momentum": (A2, lambda: sgd_step(0.9)),
    "is_causal alone": (A2, lambda: attend(half(1, 1, 4, 8), None, is_causal=True)),
    "two heads": (A2, lambda: torch._transform_bias_rescale_qkv(npu(1, 1, 6), npu(6), 2)[0]),
    "a shift whose counts broadcast": (A2, lambda: npu(2, 4).int() >> npu(4).int()),
    "the function that shifts": (A2, lambda: torch.bitwise_right_shift(npu(2, 1).int(), npu(4).int())),
    "a shift by a number": (A2, lambda: npu(2).int() >> 1),
    "dilated max pool on the 950": (A5, lambda: F.max_pool2d(npu(1, 4, 4), 2, dilation=2)),
    "NZ to a fused op that takes it": (
        A2,
        lambda: torch_npu.npu_weight_quant_batchmatmul(half(2, 32), nz(npu(32, 32, dtype=torch.int8)), half(32)),
    ),
    "arange int32, then uint8": (A2, lambda: torch.arange(2, dtype=torch.int32, device="npu").byte()),
    "arange uint8 on the host": (A2, lambda: torch.arange(2, dtype=torch.uint8).npu()),
    "expm1 int64 and float64": (A2, lambda: npu(2).long().expm1() + f64(2).expm1()),
    "replicate float16 in 3-D": (A2, lambda: F.pad(half(1, 2, 2, 2), (1,) * 6, "replicate")),
    "nan_to_num float64": (A2, lambda: f64(2).nan_to_num()),
    "older fused op on the A3": (A3, lambda: torch_npu.npu_silu(npu(2))),
    "fused op with both kernels on the 950": (A5, lambda: torch_npu.npu_fast_gelu(npu(2))),
    "repeat_interleave's gradient": (A2, lambda: repeats_gradient(npu(3, 2, dtype=torch.bfloat16))),
    "unpadded queries with pages": (A2, attend_to_pages),
    "a float16 prompt with one scale for keys and values": (A2, lambda: attend_to_int8(2, torch.float16)),
    "a bfloat16 token with one scale for keys and values": (A2, lambda: attend_to_int8(1, torch.bfloat16)),
    "a number on the host": (A2, lambda: npu(2) + torch.tensor(1.0, dtype=torch.float64)),
}


@pytest.mark.parametrize("case", REFUSED)
def test_refused_with_the_cards_error(case):
    chip, call, pieces = REFUSED[case]
    with runtime.emulating(chip), pytest.raises(RuntimeError, match="(?s)" + ".*".join(map(re.escape, pieces))):
        call()


@pytest.mark.parametrize("case", ACCEPTED)
def test_accepted(case):
    chip, call = ACCEPTED[case]
    with runtime.emulating(chip):
        assert call().device.type == "npu"


def test_jit_compilation_refuses_complex_and_avoids_aclnn():
    torch.npu.set_compile_mode(jit_compile=True)
    try:
        with pytest.raises(RuntimeError, match="do not support Complex dtype"):
            torch.empty(2, dtype=torch.complex64, device="npu")
        assert f64(2).repeat_interleave(2).tolist() == [1, 1, 2, 2]
    finally:
        torch.npu.set_compile_mode(jit_compile=False)


def test_only_a_bare_cast_narrows_float64():
    x = npu(3)
    assert x.double().dtype == x.to(torch.float64).dtype == x.long().double().dtype == torch.float32
    assert x.to("npu", torch.float64).dtype == f64(3).double().dtype == x.cpu().double().dtype == torch.float64
    assert f64(3).to(torch.float64, copy=True).dtype == torch.float64


def test_clone_and_empty_like_ignore_channels_last():
    x = npu(2, 3, 4, 5)
    assert x.clone(memory_format=LAST).is_contiguous()
    assert torch.zeros_like(x, memory_format=LAST).is_contiguous()
    assert torch.equal(x.clone(memory_format=LAST), x)


@pytest.mark.parametrize("chip", [A2, A5])
def test_every_row_names_kernels_of_the_card(chip):
    with runtime.emulating(chip):
        kinds = (dtypes, kernel_checks, layer_checks, tensor_checks, syncs)
        assert all(rule.ops for kind in kinds for rule in kind.rules(runtime.chip()))
    assert all(upstream.overloads(name) for ops, *_ in upstream.rows("reported.tsv") for name in ops.split())


def test_no_report_contradicts_what_upstream_documents_or_tests_today():
    working = collections.defaultdict(set)
    for table in ("documented.tsv", "tested.tsv", "working.tsv"):
        for family, names, _ in upstream.rows(table):
            working[family] |= {getattr(torch, name) for name in names.split()}
    clashes = {
        op: rule.when.dtypes & working[upstream.family_of(op)]
        for rule in dtypes.rules(runtime.chip())
        for op in rule.ops
    }
    assert not {op: clash for op, clash in clashes.items() if clash}


def test_only_dtypes_that_nobody_has_seen_work_are_doubted():
    with reporting() as report:
        npu(2, dtype=torch.int32).max()
        npu(2, dtype=torch.int64).histc(2, 0, 4)
        npu(2).mul(npu(2).bool())
        npu(2).gt(f64(2))
    assert [entry["op"] for entry in found(report, "unconfirmed")] == ["aten::gt.Tensor"]
