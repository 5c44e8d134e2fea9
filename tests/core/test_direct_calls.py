"""The core's short ways to the host give what the long way gives, and step aside for any call that is not plain."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

from tests.findings import found, reporting
from tests.tensors import FLOATS, npu, whole_numbers

CALLS = {
    "matmul": lambda x, y: x @ y.T,
    "matmul_of_a_batch": lambda x, y: x.view(2, 2, 6) @ y.T,
    "matmul_of_later_rows": lambda x, y: x[1:].view(3, 1, 6) @ y.T,
    "matmul_of_strided_rows": lambda x, y: x.view(2, 2, 6).transpose(0, 1) @ y.T,
    "matmul_of_no_rows": lambda x, y: x[:0].view(2, 0, 6) @ y.T,
    "matmul_of_no_columns": lambda x, y: x.view(2, 2, 6) @ y[:0].T,
    "matmul_of_negated_views": lambda x, y: x._neg_view() @ y.T,
    "cat": lambda x, y: torch.cat([x, y, x], -1),
    "cat_of_two_dtypes": lambda x, y: torch.cat([x, y.float()]),
    "mean": lambda x, y: x.mean(0, keepdim=True),
    "sum": lambda x, y: x.T.sum((0,), dtype=torch.float32),
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", CALLS)
def test_results_are_the_cpus(name, dtype, mode):
    x, y = whole_numbers(2, 4, 6, dtype=dtype)
    with mode():
        actual, expected = (
            CALLS[name](x.to("npu:1"), y.to("npu:1").requires_grad_()),
            CALLS[name](x, y.requires_grad_()),
        )
    assert (str(actual.device), actual.requires_grad) == ("npu:1", expected.requires_grad)
    assert actual.is_contiguous()
    torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=0)


def test_matmul_leaves_its_arguments_as_they_were():
    x, weight = npu(2, 3, 4), npu(4, 5)
    assert (x @ weight).shape == (2, 3, 5)
    assert (x.shape, x.sum(0).shape) == ((2, 3, 4), (3, 4))


def test_matmul_is_seen_by_forward_mode_transforms_and_dispatch_modes():
    x, weight = npu(2, 3, 4), npu(4, 5)
    expected = x @ weight
    with torch.no_grad():
        with forward_ad.dual_level():
            assert torch.equal(forward_ad.unpack_dual(forward_ad.make_dual(x, x) @ weight).tangent, expected)
        assert torch.equal(torch.vmap(lambda rows: rows @ weight)(x), expected)
        with FlopCounterMode(display=False) as counter:
            x @ weight
    assert counter.get_total_flops() == 2 * x.numel() * 5


def test_matmul_follows_autocast():
    with torch.no_grad(), torch.autocast("npu", torch.bfloat16):
        assert (npu(2, 3, 4) @ npu(4, 5)).dtype is torch.bfloat16


@pytest.mark.parametrize("call", [lambda x: x @ x.T, lambda x: torch.cat([x, x]), lambda x: x.mean(0)])
def test_a_graph_records_them(call):
    x = npu(2, 3)
    with torch.npu.graph(graph := torch.npu.NPUGraph()):
        result = call(x)
    x.add_(1)
    graph.replay()
    assert torch.equal(result, call(x))


@pytest.mark.parametrize("call", [lambda x: x @ x.new_zeros(2, 2), lambda x: torch.cat([x, x]), lambda x: x.sum(0)])
def test_the_cards_rules_see_them(call):
    x = npu(*[1] * 8, 2)
    with reporting() as report:
        call(x)
    assert "more than 8 dimensions" in str(found(report, "unconfirmed"))


@pytest.mark.parametrize(
    "call",
    [lambda x: x @ x.T, lambda x: torch.cat([x.expand(-1, 1 << 19)] * 2), lambda x: x.expand(1, -1, 1 << 20).sum(0)],
)
def test_a_result_too_large_for_the_card_is_refused(call):
    with pytest.raises(torch.OutOfMemoryError, match=r"NPU out of memory\. Tried to allocate 4096\.00 GiB"):
        call(torch.ones(1 << 20, 1, device="npu"))
