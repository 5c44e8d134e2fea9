import math

import pytest
import torch

import torch_npu
from tests.findings import found, reporting
from torch_npu._card import runtime
from torch_npu._card.rules import saturation


def half(*values):
    return torch.tensor(values, dtype=torch.float16).npu()


@pytest.fixture(autouse=True)
def flag_down():
    yield
    saturation.overflowed.clear()


def test_overflow_gives_the_largest_value_and_is_reported():
    with runtime.emulating("310P"), reporting() as report:
        assert (half(60000, -60000, 1) * 2).tolist() == [65504, -65504, 2]
        assert half(60000).add_(half(60000)).tolist() == [65504]
        assert (half(0) / half(0)).tolist() == [0]
        assert torch.tensor([1e6]).npu().half().tolist() == [65504]
        assert torch_npu.npu_rms_norm(half(2, 0, 0, 0), half(*[60000] * 4))[0].tolist() == [65504, 0, 0, 0]
    assert len(found(report, "difference")) == 5
    assert saturation.overflowed == {0}


def test_a_mask_of_minus_infinity_is_no_overflow():
    with runtime.emulating("310P"), reporting() as report:
        scores = half(1, 2).masked_fill(torch.tensor([False, True]).npu(), -math.inf)
        assert (scores + 1).softmax(0).tolist() == [1, 0]
    assert not found(report, "difference")


@pytest.mark.parametrize(
    ("chip", "forced", "expected"), [("A2", "0", math.inf), ("A2", "1", 65504), ("950", "1", math.inf)]
)
def test_later_chips_saturate_only_if_forced(monkeypatch, chip, forced, expected):
    runtime.start()
    with monkeypatch.context() as patch:
        patch.setenv("INF_NAN_MODE_FORCE_DISABLE", forced)
        with runtime.emulating(chip):
            result = (half(60000) * 2).item()
            patch.undo()
    assert result == expected


def test_the_old_switch_alone_is_refused(monkeypatch):
    monkeypatch.setenv("INF_NAN_MODE_ENABLE", "0")
    with pytest.raises(RuntimeError, match="INF_NAN_MODE_ENABLE shouldn't be set to 0"):
        saturation.is_on()


def test_a_graph_saturates_at_each_replay():
    with runtime.emulating("310P"):
        x, graph = half(1), torch.npu.NPUGraph()
        with torch.npu.graph(graph):
            y = x * 2
        x.fill_(60000)
        graph.replay()
        assert y.tolist() == [65504]
