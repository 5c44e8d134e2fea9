import linecache
import math

import pytest
import torch

import torch_npu
from tests.hazards.checking import UNWRITTEN, checking, found_in, ready
from tests.tensors import FLOATS


def padded(dtype=torch.float32):
    y = torch.empty(8, 64, dtype=dtype, device="npu")
    y[:5] = 1
    return y


@pytest.mark.parametrize("dtype", FLOATS)
def test_padding_that_reaches_the_host_names_its_allocation(dtype):
    with checking() as found:
        (padded(dtype) @ ready(64, 4, dtype=dtype)).sum().item()
    (finding,) = found
    assert "torch.empty(8, 64" in linecache.getline(*finding.accesses[0].line)
    assert ".item()" in linecache.getline(*finding.accesses[1].line)


FLOWS = [
    lambda y: y.t().contiguous().t(),
    lambda y: y.softmax(-1),
    lambda y: y.exp().float().half(),
    lambda y: y.mul_(2),
    lambda y: torch.cat([y, y], 1),
    lambda y: y.long() + 1,
    lambda y: y.cpu() * 2,
    lambda y: y.to("npu:1"),
    lambda y: torch_npu.npu_rms_norm(y, y[0])[0],
]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("flow", FLOWS)
def test_padding_is_a_fault_only_if_it_is_not_dropped(dtype, flow):
    assert not found_in(lambda: flow(padded(dtype))[:5].tolist())
    assert found_in(lambda: flow(padded(dtype))[5:].tolist()) == {UNWRITTEN}


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    "own",
    [
        lambda y: y[:5].fill_(math.nan),
        lambda y: (y * math.nan)[:5],
        lambda y: (y - 2).log()[:5],
        lambda y: y.masked_fill(torch.ones_like(y, dtype=torch.bool), math.nan),
        lambda y: y.copy_(torch.full((64,), math.nan)),
    ],
)
def test_a_programs_own_nan_is_no_poison(dtype, own):
    with checking() as found:
        assert math.isnan(own(padded(dtype)).sum().item())
    assert not found


def test_masked_padding_and_filled_integers_are_clean():
    def program():
        y = padded()
        assert y.where(torch.arange(8, device="npu")[:, None] < 5, 0).sum().item() == 320
        torch.empty(4, dtype=torch.int64, device="npu").random_().tolist()
        torch.empty(4, dtype=torch.int64, device="npu").fill_(1 << 40).tolist()
        padded(torch.int64).clamp(0, 3).tolist()
        padded(torch.int8).fill_(127).tolist()

    assert not found_in(program)


@pytest.mark.parametrize(
    "make",
    [
        lambda x: torch.empty_like(x),
        lambda x: x.new_empty(3, dtype=torch.int32),
        lambda x: x.new_empty(3, dtype=torch.bool),
        lambda x: x.new_empty(3, dtype=torch.int8),
        lambda x: x.new_empty_strided((2, 2), (1, 2)),
        lambda x: x.resize_(64),
        lambda x: torch_npu.empty_with_format((2, 2), device="npu"),
        lambda x: torch_npu.npu_clipped_swiglu(x.view(2, 2), group_index=torch.tensor([1]).npu()),
    ],
)
def test_each_source_of_unwritten_memory(make):
    assert found_in(lambda: make(ready(4)).tolist()) == {UNWRITTEN}


def test_poison_as_an_index():
    with checking() as found:
        ids, table = padded(torch.int64), ready(2, 3)
        table[ids[:5]]
        with pytest.raises((IndexError, RuntimeError)):
            table[ids]
    assert ["fails on an index" in finding.text for finding in found] == [True]


def test_a_graphs_results_are_unwritten_until_the_replay_and_its_inputs_may_be():
    def program(replays):
        ids, table, graph = torch.empty(2, dtype=torch.int64, device="npu"), ready(2, 3), torch.npu.NPUGraph()
        with torch.npu.graph(graph):
            y = table[ids]
        ids.fill_(1)
        for _ in range(replays):
            graph.replay()
        y.tolist()

    assert (found_in(program, 0), found_in(program, 1)) == ({UNWRITTEN}, set())


@pytest.mark.parametrize(("shares", "order"), [(True, "ab"), (True, "ba"), (False, "ba")])
def test_graphs_that_share_a_pool(shares, order):
    def program():
        x, graphs = ready(64), {"a": torch.npu.NPUGraph(), "b": torch.npu.NPUGraph()}
        with torch.npu.graph(graphs["a"]):
            first = (x * 2) + 1
        with torch.npu.graph(graphs["b"], graphs["a"].pool() if shares else None):
            second = x * 5
        for name in order:
            graphs[name].replay()
        assert first.tolist() == [3] * 64
        second.tolist()

    assert found_in(program) == ({"Shared graph pool"} if shares and order == "ba" else set())


def test_a_plain_run_shows_the_poison(plain_run):
    with pytest.warns(torch_npu.emu.HazardWarning, match=UNWRITTEN):
        assert math.isnan(padded().sum().item())


@pytest.mark.parametrize("weight", [0, 1])
def test_an_unwritten_row_that_a_token_gives_no_weight(weight):
    slots, weights = torch.tensor([0, 7], dtype=torch.int32).npu(), torch.tensor([[1.0, weight]]).npu()
    found = found_in(lambda: torch_npu.npu_moe_token_unpermute(padded(), slots, weights).tolist())
    assert found == ({UNWRITTEN} if weight else set())
