"""Whole expert layers, each chained as a serving project chains the ops, against a sum over every expert."""

import pytest
import torch

import torch_npu
from tests.findings import differences, observing
from torch_npu._card import runtime

TOKENS, HIDDEN, EXPERTS, CHOICES = 11, 16, 8, 3


@pytest.fixture
def layer():
    x, weight, logits = torch.randn(TOKENS, HIDDEN), torch.randn(EXPERTS, HIDDEN, HIDDEN), torch.randn(TOKENS, EXPERTS)
    probs, experts = logits.softmax(1).topk(CHOICES)
    expected = torch.einsum("te,th,ehn->tn", torch.zeros_like(logits).scatter(1, experts, probs), x, weight)
    return x.npu(), weight.npu(), torch_npu.npu_moe_gating_top_k_softmax(logits.npu(), k=CHOICES), expected


def multiply(rows, weight, ends):
    return torch_npu.npu_grouped_matmul([rows], [weight], group_list=ends.long(), group_type=0, split_item=2)[0]


def test_the_first_route(layer):
    x, weight, (probs, experts, places), expected = layer
    rows, slots, sorted_experts = torch_npu.npu_moe_init_routing(x, places, experts, TOKENS)
    rows = multiply(rows, weight, torch_npu.npu_moe_compute_expert_tokens(sorted_experts, EXPERTS))
    result = torch_npu.npu_moe_finalize_routing(rows, None, None, None, probs, slots, experts)
    torch.testing.assert_close(result.cpu(), expected)


@pytest.mark.parametrize("finish", ["finalize", "unpermute"])
def test_two_ranges_of_experts_sum_to_the_whole(layer, finish):
    x, weight, (probs, experts, _), expected = layer
    total = 0
    for first, end in ((0, 3), (3, EXPERTS)):
        rows, slots, ends, _ = torch_npu.npu_moe_init_routing_v2(
            x, experts, expert_num=EXPERTS, active_expert_range=[first, end], expert_tokens_num_flag=True
        )
        rows = multiply(rows, weight[first:end], ends)
        if finish == "finalize":
            total += torch_npu.npu_moe_finalize_routing(rows, None, None, None, probs, slots, None, 2)
        else:
            total += torch_npu.npu_moe_token_unpermute(rows, slots.abs(), probs * (experts >= first) * (experts < end))
    torch.testing.assert_close(total.cpu(), expected)


def test_the_310p_always_gives_running_totals_and_then_counts():
    x, experts = torch.ones(3, 16).half().npu(), torch.tensor([[0, 2], [2, 3], [2, 0]]).int().npu()
    with runtime.emulating("310P"):
        *_, ends, counts = torch_npu.npu_moe_init_routing_v2(x, experts, expert_num=4, expert_tokens_num_type=1)
    assert (ends.dtype, ends.tolist(), counts.tolist()) == (torch.int32, [2, 2, 5, 6], [2, 0, 3, 1])


def test_no_tokens_give_zero_counts():
    x, experts = torch.ones(0, 16).npu(), torch.ones(0, 2).int().npu()
    results = torch_npu.npu_moe_init_routing_v2(x, experts, expert_num=4, expert_tokens_num_flag=True, quant_mode=1)
    assert [result.tolist() for result in results] == [[], [], [0, 0, 0, 0], []]
    assert (results[0].shape, results[0].dtype) == ((0, 16), torch.int8)


@pytest.mark.parametrize(("expert", "is_reported"), [(-1, True), (4, True), (99, True), (3, False)])
def test_tokens_of_unknown_experts_are_reported(expert, is_reported):
    x, experts = torch.ones(2, 4).npu(), torch.tensor([[0], [expert]]).int().npu()
    with observing() as seen:
        _, slots, *_ = torch_npu.npu_moe_init_routing_v2(x, experts, expert_num=4, active_expert_range=[0, 2])
    assert slots.tolist() == [0, -1]
    assert ["No expert gets those tokens" in finding.text for finding in seen] == [True] * is_reported


@pytest.mark.parametrize(("expert", "is_reported"), [(-1, True), (2**24, True), (2**31 - 1, False), (7, False)])
def test_ids_that_the_card_sorts_wrongly_are_reported(expert, is_reported):
    with observing() as seen:
        torch_npu.npu_moe_token_permute(torch.ones(2, 4).npu(), torch.tensor([0, expert]).int().npu())
    assert len(differences(seen)) == is_reported


def test_finished_tokens_are_reported_when_counted():
    with observing() as seen:
        assert torch_npu.npu_moe_compute_expert_tokens(torch.tensor([0, 1, 2]).int().npu(), 2).tolist() == [1, 2]
    assert len(differences(seen)) == 1


@pytest.mark.parametrize("has_probs", [False, True])
def test_unpermuting_keeps_its_rows_for_backward_only_with_probs(has_probs):
    rows, saved = torch.ones(4, 8).npu().requires_grad_(), []
    probs = torch.ones(2, 2).npu() if has_probs else None
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.shape) or x, lambda x: x):
        result = torch_npu.npu_moe_token_unpermute(rows, torch.arange(4).int().npu(), probs)
    result.sum().backward()
    assert (rows.shape in saved) == has_probs and rows.grad.eq(1).all()


def test_the_workers_ops_are_refused_and_can_be_traced():
    context = torch.zeros(8, dtype=torch.int8).npu()
    with pytest.raises(NotImplementedError, match="raw addresses"):
        torch_npu.ffn_worker_scheduler_(context)
    with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True):
        rows, groups, *_ = torch_npu.npu_ffn_worker_batching(context, 5, [2, 3, 4, 16], token_dtype=2)
    assert (rows.shape, rows.dtype, groups.shape) == ((24, 16), torch.int8, (5, 2))
