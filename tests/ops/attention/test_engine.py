"""The engine with tiles so small that every kind of edge falls inside a small problem."""

import random

import pytest
import torch

from tests.ops.attention_oracle import softmax_attention
from tests.tensors import LargestTensor
from torch_npu._ops.attention import engine
from torch_npu._ops.attention.biases import DenseBias
from torch_npu._ops.attention.dropout import Dropout
from torch_npu._ops.attention.scoring import UNLIMITED, Scoring, Window


def results_and_expected(grad, q, k, v, scoring, bias=None):
    batch, heads, queries, keys = *q.shape[:3], k.shape[2]
    forward = engine.attend(q, k, v, scoring)
    results = [forward.out, forward.lse, *engine.attend_backward(grad, q, k, v, forward, scoring)]
    results.append(scoring.bias and scoring.bias.grad)
    once = engine.attend_once(q, k, v, scoring)
    torch.testing.assert_close(
        once, (forward.out, forward.lse.where(forward.max > engine.NO_SCORE, -torch.inf)), rtol=1e-4, atol=1e-4
    )

    leaves = [None if x is None else x.double().requires_grad_() for x in (q, k, v, scoring.sink, bias)]
    q, k, v, sink, bias = leaves
    i, j, window = torch.arange(queries)[:, None], torch.arange(keys), scoring.window
    hidden = ((j < i + window.first) | (j > i + window.last)) & (j >= window.prefix)
    hidden = (hidden if scoring.hidden is None else hidden | scoring.hidden).expand(batch, heads, -1, -1)
    kept = scoring.dropout and scoring.dropout(0, batch * heads, slice(0, queries)).unflatten(0, (batch, heads))
    extras = [None if x is None else x.expand(hidden.shape) for x in (bias, kept)]
    each = []
    for b in range(batch):
        own_bias, own_kept = (None if x is None else x[b] for x in extras)
        each.append(softmax_attention(q[b], k[b], v[b], scoring.scale, hidden[b], own_bias, sink, own_kept))
    out, top, total = map(torch.stack, zip(*each, strict=True))
    out.backward(grad.double())
    lse = (top + total.log()).clamp(min=engine.NO_SCORE)
    return results, [out, lse, *(None if x is None else x.grad for x in leaves)]


@pytest.mark.parametrize("seed", range(60))
def test_any_mix_of_options_matches_the_definition(seed, monkeypatch):
    choose = random.Random(seed).choice
    monkeypatch.setattr(engine, "_TILE_ROWS", 8)
    monkeypatch.setattr(engine, "_TILE_ELEMENTS_PER_THREAD", choose([1, 3000, 30000]))
    batch, kv_heads, queries, keys = choose([1, 3]), choose([1, 3]), choose([1, 31, 70]), choose([1, 33, 70])
    heads, value_width = kv_heads * choose([1, 2]), choose([8, 8, 4])
    q, k = torch.randn(batch, queries, heads, 8).transpose(1, 2), torch.randn(batch, kv_heads, 8, keys).mT
    v, grad = torch.randn(batch, kv_heads, keys, value_width), torch.randn(batch, heads, queries, value_width)

    def sometimes(make):
        return make([choose([1, size]) for size in (batch, heads, queries)] + [keys]) if choose([0, 0, 1]) else None

    window = Window(
        choose([-UNLIMITED, -UNLIMITED, -40, -3, 2]), choose([UNLIMITED, 0, 0, 37, -35]), choose([0, 0, 1, 9])
    )
    hidden = sometimes(
        lambda shape: (torch.rand(shape) < 0.3) | torch.ones(shape).bool().triu(9) | torch.ones(shape).bool().tril(-9)
    )
    bias, sink = sometimes(torch.randn), sometimes(lambda shape: torch.randn(heads))
    dropout = sometimes(lambda shape: Dropout(0.7, seed, 4, None, queries, keys, start=3))
    dense = None if bias is None else DenseBias(bias, grad=torch.zeros_like(bias))
    results, expected = results_and_expected(grad, q, k, v, Scoring(0.4, window, hidden, dense, sink, dropout), bias)
    torch.testing.assert_close(results, expected, check_dtype=False, rtol=1e-4, atol=1e-4)


def test_long_bfloat16_gradients_stay_within_a_few_roundings():
    tensors = [torch.randn(1, 1, 1024, 16).bfloat16() for _ in range(4)]
    results, expected = results_and_expected(*tensors, Scoring(0.25, Window(last=0)))
    for result, wanted in zip(results[2:5], expected[2:5], strict=True):
        assert (result - wanted).norm() / wanted.norm() < 2**-7


def test_the_largest_temporary_grows_with_length_and_not_its_square():
    def largest(length):
        x = torch.randn(1, 1, length, 4)
        bias = DenseBias(torch.randn(1, 1, 1, length))
        scoring = Scoring(1.0, Window(last=0), bias=bias, dropout=Dropout(0.9, 0, 0, None, length, length, 0))
        with LargestTensor() as seen:
            engine.attend_backward(x, x, x, x, engine.attend(x, x, x, scoring), scoring)
        return seen.elements

    assert largest(1024) <= 2 * largest(512)
