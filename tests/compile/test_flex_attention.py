import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

pytestmark = [pytest.mark.xdist_group("compile"), pytest.mark.filterwarnings("ignore:flex_attention called without")]
LENGTH = 24


def flex_arguments(query, key, value):
    causal = create_block_mask(lambda batch, head, row, column: row >= column, 1, 1, LENGTH, LENGTH, device="npu")
    return query, key, value, lambda score, batch, head, row, column: score + (column - row) / 8, causal


def by_formula(query, key, value):
    distance = torch.arange(LENGTH) - torch.arange(LENGTH)[:, None]
    scores = query @ key.mT / query.shape[-1] ** 0.5 + distance / 8
    return scores.masked_fill(distance > 0, -torch.inf).softmax(-1) @ value


@pytest.mark.parametrize(("compiled", "autocast"), [(False, False), (True, False), (False, True), (True, True)])
def test_values_and_gradients(compiled, autocast):
    on_cpu = [torch.randn(1, LENGTH, 2, 16).transpose(1, 2).requires_grad_() for _ in range(3)]
    on_npu = [tensor.detach().npu().requires_grad_() for tensor in on_cpu]
    attend, arguments = torch.compile(flex_attention) if compiled else flex_attention, flex_arguments(*on_npu)
    with torch.autocast("npu", enabled=autocast):
        actual = attend(*arguments)
        actual.float().square().sum().backward()
    expected = by_formula(*on_cpu)
    expected.square().sum().backward()
    assert actual.dtype is (torch.float16 if autocast else torch.float32)
    tolerance = 1e-2 if autocast else 1e-5
    torch.testing.assert_close(
        [tensor.float().cpu() for tensor in (actual, *(leaf.grad for leaf in on_npu))],
        [expected, *(leaf.grad for leaf in on_cpu)],
        rtol=tolerance,
        atol=tolerance,
    )
