"""The routes through the rotary ops that their records do not take."""

import pytest
import torch

import torch_npu
from tests.findings import differences, observing
from tests.ops.records.rotary import rotary_mul, rotary_mul_samples
from torch_npu._card import runtime


def test_the_gradient_with_constant_angles():
    for call in rotary_mul_samples():
        x, cos, sin, *mode = call.args
        grad = torch.randn_like(x)
        with runtime.emulating(call.chip or "A2"):
            y = torch_npu.npu_rotary_mul(x.requires_grad_().npu(), cos.npu(), sin.npu(), *mode)
            actual = torch.autograd.grad(y, x, grad.npu())
        torch.testing.assert_close(actual, torch.autograd.grad(rotary_mul(*call.args), x, grad))


def test_a_rotation_matrix_replaces_the_mode_and_has_no_backward():
    (x, cos, sin), matrix = torch.randn(3, 2, 3, 4, 8), torch.randn(8, 8)
    y = torch_npu.npu_rotary_mul(x.npu().requires_grad_(), cos.npu(), sin.npu(), rotate=matrix.npu())
    torch.testing.assert_close(y.cpu(), x * cos + x @ matrix * sin)
    with pytest.raises(RuntimeError, match="backward is not supported when rotate is given"):
        y.sum().backward()


def test_apply_rotary_pos_emb_returns_the_views_it_was_given():
    qkv = torch.ones(1, 2, 3, 64, device="npu")
    query, key, _ = qkv.chunk(3, 2)
    results = torch_npu.npu_apply_rotary_pos_emb(query, key, query * 2, query * 0)
    assert results[0] is query and results[1] is key
    assert qkv.mean((0, 1, 3)).tolist() == [2, 2, 1]


def test_a_second_table_is_reported(monkeypatch):
    monkeypatch.setattr("torch_npu._ops.rotary.positions._first_table", {})
    first, second = torch.rand(2, 4, 8, device="npu")
    with observing() as seen:
        for table in (first, first.clone(), second):
            query, key = torch.ones(2, 1, 8, device="npu")
            torch_npu._npu_rotary_embedding(torch.tensor([1], device="npu"), query, key, 8, table, True)
    assert [finding.op for finding in differences(seen)] == ["_npu_rotary_embedding"]
