import pytest
import torch
import torch.nn.functional as F

import torch_npu
from tests.aten.databases import gradients
from tests.tensors import HALVES, whole_numbers
from torch_npu._aten import wide

aten = torch.ops.aten


@pytest.mark.parametrize("rows", [1, 600])
def test_linear_is_tiled_and_rounds_once(rows, monkeypatch):
    monkeypatch.setattr(wide, "_TILE_ELEMENTS", 1)
    x, weight, bias = whole_numbers(rows, 96), whole_numbers(520, 96), whole_numbers(520)
    expected = F.linear(x.float(), weight.float(), bias.float()).half()
    assert torch.equal(F.linear(x.npu(), weight.npu(), bias.npu()).cpu(), expected)


@pytest.mark.parametrize("tile", [1, 2000])
def test_batches_are_tiled(tile, monkeypatch):
    monkeypatch.setattr(wide, "_TILE_ELEMENTS", tile)
    a, b = whole_numbers(5, 7, 96), whole_numbers(5, 96, 9)
    assert torch.equal((a.npu() @ b.npu()).cpu(), (a.float() @ b.float()).half())


def test_addmm_in_place_and_out():
    c, a, b = whole_numbers(4, 5), whole_numbers(4, 96), whole_numbers(96, 5)
    expected = torch.addmm(c.float(), a.float(), b.float(), beta=2, alpha=0.5).half()
    c, a, b = c.npu(), a.npu(), b.npu()
    assert torch.equal(torch.addmm(c, a, b, beta=2, alpha=0.5, out=c.new_empty(0)).cpu(), expected)
    assert torch.equal(c.addmm_(a, b, beta=2, alpha=0.5).cpu(), expected)
    assert torch.addmm(c.fill_(torch.nan), a, b, beta=0).isfinite().all()


@pytest.mark.parametrize("dtype", HALVES)
def test_out_dtype_returns_the_unrounded_product(dtype):
    c, a, b = (whole_numbers(2, *shape, dtype=dtype).npu() for shape in ((4, 5), (4, 96), (96, 5)))
    product = a.cpu().float() @ b.cpu().float()
    assert torch.equal(torch.bmm(a, b, torch.float32).cpu(), product)
    assert torch.equal(torch.mm(a[0], b[0], torch.float32).cpu(), product[0])
    assert torch.equal(torch.baddbmm(c, a, b, torch.float32).cpu(), product + c.cpu())
    assert torch.equal(torch.addmm(c[0], a[0], b[0], torch.float32).cpu(), product[0] + c[0].cpu())


def test_bad_products_say_what_is_wrong():
    a = torch.ones(4, 3, dtype=torch.half, device="npu")
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        a @ a
    with pytest.raises(RuntimeError, match="same dtype"), torch_npu.emu.rules("off"):
        a @ a.T.int()
    with pytest.raises(RuntimeError, match="out tensor to have dtype"):
        torch.mm(a, a.T, out=torch.empty(0, device="npu"))
    with pytest.raises(RuntimeError, match="out_dtype must be"):
        torch.mm(a, a.T, torch.int32)
    with pytest.raises(RuntimeError, match="cannot write"):
        a[0].addmm_(a.T, a)


@pytest.mark.parametrize("shapes", [((4,), (4,)), ((4,), (2, 4, 5)), ((2, 3, 4), (4,)), ((2, 1, 3, 4), (6, 4, 5))])
def test_matmul_backward(shapes):
    a, b = (torch.randn(shape, requires_grad=True) for shape in shapes)
    grad = torch.randn((a @ b).shape)
    actual = aten.matmul_backward(grad.npu(), a.detach().npu(), b.detach().npu(), [True, True])
    torch.testing.assert_close(actual, torch.autograd.grad(a @ b, (a, b), grad), check_device=False)


def test_convolutions_that_the_cpu_lacks():
    wide_args = [torch.randn(shape, requires_grad=True) for shape in ((2, 3, 8, 8), (6, 1, 3, 3), (6,))]
    x, weight, bias = args = [value.detach().npu().requires_grad_() for value in wide_args]
    expected = F.conv2d(*wide_args, stride=2, padding=1, groups=3)
    for actual in (
        aten._conv_depthwise2d(x, weight, [3, 3], bias, [2, 2], [1, 1], [1, 1]),
        aten.convolution_overrideable(x, weight, bias, [2, 2], [1, 1], [1, 1], False, [0, 0], 3),
    ):
        torch.testing.assert_close(
            [actual, gradients(actual, args)],
            [expected, gradients(F.conv2d(*wide_args, stride=2, padding=1, groups=3), wide_args)],
            check_device=False,
        )
