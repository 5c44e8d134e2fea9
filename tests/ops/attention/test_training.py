import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import torch_npu
from tests.findings import differences, observing
from tests.ops.attention_oracle import TRIANGLE, operands, softmax_attention
from torch_npu._card import runtime


def on_npu(layout="BNSD", **sizes):
    return [x.npu().requires_grad_() for x in operands(layout, **sizes)]


@pytest.mark.parametrize(
    "op",
    [torch_npu.npu_fusion_attention, torch_npu.npu_fusion_attention_v2, torch_npu.npu_fusion_attention_v3],
    ids=str,
)
def test_dropout_uses_the_mask_of_its_seed_in_both_directions(op):
    torch.manual_seed(2**64 - 1)
    inputs = on_npu(batch=1)
    out, _, _, _, seed, offset, *_ = op(*inputs, 4, "BNSD", keep_prob=0.7)
    packed = torch_npu._npu_dropout_gen_mask(out, [4, 7, 9], 1 - 0.7, int(seed), int(offset)).cpu()
    kept = (packed[:, None] >> torch.arange(8) & 1).flatten()[:252].view(4, 7, 9) / 0.7
    expected = softmax_attention(*(x.cpu()[0] for x in inputs), 1.0, kept=kept)[0].float()
    torch.testing.assert_close(out.cpu()[0], expected, rtol=1e-4, atol=1e-4)
    grads = [torch.autograd.grad(result.square().sum(), inputs) for result in (out, expected)]
    torch.testing.assert_close(*grads, rtol=1e-3, atol=1e-3)


def test_dropout_follows_the_device_generator_and_keeps_its_share():
    zeros, ones = torch.zeros(1, 1, 200, 200).npu(), torch.eye(200)[None, None].npu()

    def weights():
        return torch_npu.npu_fusion_attention(zeros, zeros, ones, 1, "BNSD", keep_prob=0.8)[0]

    state, host_state = torch.npu.get_rng_state(), torch.get_rng_state()
    first, second = weights(), weights()
    assert (first > 0).float().mean().item() == pytest.approx(0.8, abs=0.01)
    assert ((first > 0) & (second > 0)).float().mean().item() == pytest.approx(0.64, abs=0.01)
    torch.npu.set_rng_state(state)
    assert torch.equal(weights(), first) and torch.equal(torch.get_rng_state(), host_state)


def test_version_2_takes_the_callers_seed_only_on_the_950():
    for chip, taken in (("950", True), ("A2", False)):
        with runtime.emulating(chip):
            results = torch_npu.npu_fusion_attention_v2(*on_npu(), 4, "BNSD", keep_prob=0.5, seed=100, offset=200)
        assert (results[4:6] == (100, 200)) == taken


def test_tracing_dropout_is_refused_where_backward_would_get_a_stale_seed():
    def gradient(*inputs):
        return torch.autograd.grad(torch_npu.npu_fusion_attention(*inputs, 4, "BNSD", keep_prob=0.5)[0].sum(), inputs)

    with pytest.raises(RuntimeError, match="Use npu_fusion_attention_v3"):
        make_fx(gradient, tracing_mode="fake")(*on_npu())


def test_ring_attention_rebuilds_the_whole_from_blocks_of_keys():
    q, k, v = on_npu()
    whole = torch_npu.npu_fusion_attention(q, k, v, 4, "BNSD", atten_mask=TRIANGLE[:7, :9].npu())
    grad = torch.randn_like(whole[0])
    # The first queries see nothing in the second block.
    blocks = [(k[:, :, keys], v[:, :, keys], TRIANGLE[:7, keys].npu()) for keys in (slice(0, 4), slice(4, 9))]
    parts = [torch_npu.npu_fusion_attention(q, *kv, 4, "BNSD", atten_mask=mask) for *kv, mask in blocks]
    top = torch.maximum(parts[0][1], parts[1][1])
    sums = [part[2] * (part[1] - top).exp() for part in parts]
    out = sum(part[0] * (share / sum(sums))[..., :1] for part, share in zip(parts, sums, strict=True))
    torch.testing.assert_close((out, top, sum(sums)), whole[:3])
    saved = {"softmax_max": top, "softmax_sum": sum(sums), "attention_in": out}
    grads = [torch_npu.npu_fusion_attention_grad(q, *kv, grad, 4, "BNSD", atten_mask=m, **saved) for *kv, m in blocks]
    dq, dk, dv, *_ = zip(*grads, strict=True)
    expected = torch.autograd.grad(whole[0], (q, k, v), grad)
    torch.testing.assert_close((sum(dq), torch.cat(dk, 2), torch.cat(dv, 2)), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"sparse_mode": 3}, "With no atten_mask the card ignores sparse_mode"),
        ({"next_tockens": 0}, "With no atten_mask the card ignores sparse_mode"),
        ({"atten_mask": torch.eye(7, 9).bool(), "next_tockens": 1}, "shows keys outside the token window"),
        ({"atten_mask": ~TRIANGLE[2:9, :9]}, "hides every key from some query"),
        ({"atten_mask": ~TRIANGLE[2:9, :9], "inner_precise": 2}, None),
        ({"atten_mask": TRIANGLE[:7, :9], "next_tockens": 0}, None),
        ({"pre_tockens": 65536, "next_tockens": 65536}, None),
    ],
)
def test_what_the_card_does_silently_is_reported(options, text):
    inputs = on_npu()
    options = {name: value.npu() if name == "atten_mask" else value for name, value in options.items()}
    with observing() as seen:
        torch_npu.npu_fusion_attention(*inputs, 4, "BNSD", **options)
    assert [text in finding.text for finding in differences(seen)] == [True] * bool(text)


def test_a_refused_mask_is_broadcast_when_the_rules_only_warn():
    inputs, mask = on_npu(), (torch.rand(2, 1, 1, 9) < 0.4).npu()
    expected = torch_npu.npu_fusion_attention(*inputs, 4, "BNSD", atten_mask=mask.expand(2, 1, 7, 9))[0]
    with torch_npu.emu.rules("warn"), pytest.warns(torch_npu.emu.CardWarning, match="unsupported atten_mask"):
        assert torch.equal(torch_npu.npu_fusion_attention(*inputs, 4, "BNSD", atten_mask=mask)[0], expected)


@pytest.mark.parametrize("layout", ["BSH", "SBH", "BNSD"])
@pytest.mark.parametrize("empty", ["batch", "queries", "keys"])
def test_empty_inputs_give_zeros(layout, empty):
    inputs = on_npu(layout, **{empty: 0})
    out = torch_npu.npu_fusion_attention(*inputs, 4, layout)[0]
    assert out.shape == inputs[0].shape
    assert not any(tensor.any() for tensor in (out, *torch.autograd.grad(out.sum(), inputs)))


@pytest.mark.parametrize("mode", [2, 3])
def test_an_overflowed_gradient_reaches_every_input_for_the_scaler_to_see(mode):
    inputs = on_npu(dtype=torch.float16)
    out = torch_npu.npu_fusion_attention(*inputs, 4, "BNSD", atten_mask=TRIANGLE.npu(), sparse_mode=mode)[0]
    grad = torch.ones_like(out)
    grad[0, 0, 3, 0] = torch.inf
    assert not any(result.isfinite().all() for result in torch.autograd.grad(out, inputs, grad))


def test_dropout_holds_a_bit_for_each_weight_on_the_device():
    x = torch.ones(1, 1, 256, 16, device="npu")

    def peak(keep_prob):
        torch.npu.reset_peak_memory_stats()
        torch_npu.npu_fusion_attention(x, x, x, 1, "BNSD", keep_prob=keep_prob)
        return torch.npu.max_memory_allocated()

    assert peak(0.5) - peak(1.0) >= 256 * 256 // 8
