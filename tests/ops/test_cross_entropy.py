"""The fused loss against PyTorch's own."""

import pytest
import torch
import torch.nn.functional as F

import torch_npu


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_cross_entropy_with_every_option(reduction):
    x, target, weight = torch.randn(6, 5, requires_grad=True), torch.tensor([0, 2, 4, 2, 1, 3]), torch.rand(5)
    options = {"reduction": reduction, "ignore_index": 2, "label_smoothing": 0.3}
    expected = F.cross_entropy(x, target, weight, **options).reshape(-1)
    loss = torch_npu.npu_cross_entropy_loss(x.npu(), target.npu(), weight.npu(), **options)[0]
    torch.testing.assert_close(loss.cpu(), expected)
    with torch_npu.emu.rules("off"):  # the card has no backward for these
        torch.testing.assert_close(torch.autograd.grad(loss.sum(), x), torch.autograd.grad(expected.sum(), x))
