"""What the records cannot say about dropout: its random masks."""

import pytest
import torch

import torch_npu


def test_dropout_keeps_its_share_and_differentiates_the_same_mask():
    x = torch.ones(100, 101, device="npu", requires_grad=True)
    y, mask = torch_npu._npu_dropout(x, 0.25)
    y.sum().backward()
    assert mask.shape == (1264,)
    assert y.unique().tolist() == pytest.approx([0, 4 / 3])
    assert (y == 0).float().mean().item() == pytest.approx(0.25, abs=0.02)
    assert torch.equal(x.grad, y.detach())


def test_dropout_draws_from_the_device_generator():
    x = torch.ones(256, device="npu")
    torch.manual_seed(3)
    host_state = torch.get_rng_state()
    first, second = (torch_npu._npu_dropout(x, 0.5)[1] for _ in range(2))
    assert torch.equal(torch.get_rng_state(), host_state)
    torch.manual_seed(3)
    assert torch.equal(torch_npu._npu_dropout(x, 0.5)[1], first)
    assert not torch.equal(first, second)
