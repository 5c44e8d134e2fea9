"""The ops chained as programs chain them, and the behaviour that a record's samples do not reach."""

import pytest
import torch

import torch_npu


def relative_error(actual, expected):
    return ((actual.cpu().float() - expected).norm() / expected.norm()).item()


@pytest.fixture
def layer():
    x, weight = torch.randn(9, 160).bfloat16(), torch.randn(24, 160).bfloat16()
    return x.npu(), weight.npu(), x.float() @ weight.float().t()


@pytest.mark.parametrize(("kind", "error"), [(torch.int8, 0.015), (torch.quint4x2, 0.2)])
def test_integer_linear(layer, kind, error):
    x, weight, expected = layer
    (a, a_scale), (b, b_scale) = (torch_npu.npu_dynamic_quant(tensor, dst_type=kind) for tensor in (x, weight))
    y = torch_npu.npu_quant_matmul(a, b.t(), b_scale, pertoken_scale=a_scale, output_dtype=torch.bfloat16)
    assert relative_error(y, expected) < error


@pytest.mark.parametrize(("kind", "error"), [(torch.float8_e4m3fn, 0.06), (torch_npu.float4_e2m1fn_x2, 0.2)])
@pytest.mark.parametrize("rows", [1, 9])
def test_mx_linear_with_either_layout_of_the_weight(ascend_950, layer, kind, error, rows):
    x, weight, expected = layer
    a, a_scale = torch_npu.npu_dynamic_mx_quant(x[:rows], dst_type=kind)
    b, b_scale = torch_npu.npu_dynamic_mx_quant(weight, dst_type=kind)
    options = {"pertoken_scale": a_scale, "output_dtype": torch.float32, "group_sizes": [1, 1, 32]}
    options |= dict.fromkeys(("scale_dtype", "pertoken_scale_dtype"), torch_npu.float8_e8m0fnu)
    options |= dict.fromkeys(("x1_dtype", "x2_dtype"), kind) if isinstance(kind, int) else {}
    y = torch_npu.npu_quant_matmul(a, b.t(), b_scale.transpose(0, 1), **options)
    assert relative_error(y, expected[:rows]) < error
    down_columns = torch_npu.npu_dynamic_mx_quant(weight.t().contiguous(), axis=0, dst_type=kind)
    torch.testing.assert_close(torch_npu.npu_quant_matmul(a, *down_columns, **options), y)


def test_w4a8_offset_restores_the_plain_product():
    x, weight = torch.randint(-128, 128, (2, 512), dtype=torch.int8), torch.randint(-8, 8, (512, 8)).int()
    y = torch_npu.npu_quant_matmul(
        x.npu(),
        torch_npu.npu_convert_weight_to_int4pack(weight.npu()),
        torch_npu.npu_trans_quant_param(torch.full((16,), 0.5).npu()).view(2, 8),
        offset=(8 * 0.5 * weight.sum(0)).npu(),
        pertoken_scale=torch.ones(2, 1).npu(),
        output_dtype=torch.float16,
    )
    assert torch.equal(y.cpu(), (x.int() @ weight * 0.5).half())


def test_packing_keeps_the_nz_label_and_the_order_of_values():
    weight = torch.randint(-8, 8, (32, 64)).int().npu()
    packed = torch_npu.npu_convert_weight_to_int4pack(torch_npu.npu_format_cast(weight, 29))
    assert torch_npu.get_npu_format(packed) == 29
    assert torch.equal(packed.cpu(), torch_npu.npu_convert_weight_to_int4pack(weight).cpu())


def test_packing_truncates_what_is_no_fp4_value(ascend_950):
    packed = torch_npu.npu_convert_weight_to_int4pack(torch.tensor([[5, 0.75, 8, -1.9, 0.5, 6, -0.0, 0.25]]).npu())
    assert packed.cpu().view(torch.int32).item() == 0x0871B006


def test_the_950_drops_swiglu_mode_unless_a_target_is_named(ascend_950):
    def codes(**options):
        return torch_npu.npu_dequant_swiglu_quant(x, quant_mode=1, **options)[0].cpu()

    x = torch.randn(4, 64).half().npu()
    assert torch.equal(codes(swiglu_mode=1), codes())
    assert not torch.equal(codes(swiglu_mode=1, dst_type=torch.int8), codes())


def test_a_block_with_inf_or_nan_spoils_only_itself(ascend_950):
    x = torch.ones(1, 96).bfloat16()
    x[0, 0], x[0, 40] = torch.inf, torch.nan
    codes, scale = torch_npu.npu_dynamic_mx_quant(x.npu(), dst_type=torch.float8_e4m3fn)
    assert scale.flatten().tolist() == [255, 255, 119, 0]
    assert codes.cpu()[0, 64:].float().unique().tolist() == [256]
