"""The stand-ins for `torch.ops._C_ascend`, against plain formulas."""

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map_only

import _torch_npu_vllm.ops  # noqa: F401
import torch_npu
from tests.tensors import ints
from torch_npu._cli.main import main

HALF = {"rtol": 1e-2, "atol": 1e-2}


def call(name, *args, **kwargs):
    """Runs the op on copies on the npu, and writes them back. Tracing must give the same shapes and dtypes."""
    op = getattr(torch.ops._C_ascend, name)
    moved = tree_map_only(torch.Tensor, lambda tensor: tensor.npu(), (args, kwargs))
    results = op(*moved[0], **moved[1])
    with FakeTensorMode() as mode:
        fakes = tree_map_only(torch.Tensor, mode.from_tensor, moved)
        traced = op(*fakes[0], **fakes[1])
    real, fake = (tree_map_only(torch.Tensor, lambda x: (x.shape, x.dtype), found) for found in (results, traced))
    assert real == fake
    for given, used in zip(tree_leaves((args, kwargs)), tree_leaves(moved), strict=True):
        if isinstance(given, torch.Tensor):
            given.copy_(used)
    return tree_map_only(torch.Tensor, torch.Tensor.cpu, results)


def test_other_ops_name_themselves_and_none_is_listed_as_upstreams(capsys):
    with pytest.raises(AttributeError, match=r"_C_ascend\.npu_hc_post is not emulated"):
        torch.ops._C_ascend.npu_hc_post()
    main(["ops", "--markdown"])
    assert "bgmv" not in capsys.readouterr().out


@pytest.mark.parametrize("has_bias", [False, True])
def test_norms(has_bias):
    x1, x2, gamma, beta = torch.randn(3, 8), torch.randn(3, 8), torch.randn(8), torch.randn(8)
    y, _, total = call("npu_add_rms_norm_bias", x1, x2, gamma, beta if has_bias else None, 1e-5)
    assert_close((y, total), (F.rms_norm(x1 + x2, [8], gamma, 1e-5) + beta * has_bias, x1 + x2))
    assert_close(call("npu_gemma_rms_norm", x1, gamma)[0], F.rms_norm(x1, [8], gamma + 1, 1e-6))


def test_batch_matmul_transpose_equals_the_devices_bmm():
    a, b, c = (torch.randn(shape).half().npu() for shape in ((8, 4, 512), (4, 512, 128), (8, 4, 128)))
    torch.ops._C_ascend.batch_matmul_transpose(a, b, c)
    assert torch.equal(c, torch.bmm(a.transpose(0, 1), b).transpose(0, 1))


def test_batch_matmul_transpose_and_scatter():
    a, b, out = torch.randn(2, 3, 4).half(), torch.randn(3, 4, 5).half(), torch.empty(2, 3, 5).half()
    call("batch_matmul_transpose", a, b, out)
    assert_close(out.float(), torch.einsum("thk,hkn->thn", a.float(), b.float()), **HALF)
    cache = torch.zeros(3, 2)
    call("npu_scatter_nd_update_v2", cache, ints([2]), torch.ones(1, 2))
    assert cache.sum(1).tolist() == [0, 0, 2]


@pytest.mark.parametrize(("kind", "choice"), [("bgmv", [[1, 1, -1, 0, 0]]), ("sgmv", [[1, -1, 0], [2, 1, 2]])])
def test_lora(kind, choice):
    choice = list(map(torch.tensor, choice))
    x, down, up = torch.randn(5, 16).half(), torch.randn(2, 1, 4, 16).half(), torch.randn(2, 1, 8, 4).half()
    low, y = torch.full((5, 4), 7.0), torch.randn(5, 12).half()  # `low` is left over from another layer
    expected = y.float()
    for token, adapter in ((0, 1), (1, 1), (3, 0), (4, 0)):
        expected[token, 3:11] += up[adapter, 0].float() @ down[adapter, 0].float() @ x[token].float() / 2
    call(f"{kind}_shrink", x, down, *choice, low, 0.5)
    assert low[2].tolist() == [7] * 4
    assert torch.equal(call(f"{kind}_expand", low, up, *choice, y, 3, 8), y)
    assert_close(y.float(), expected, **HALF)
    with pytest.raises(RuntimeError, match="index must be below 1"):
        call(f"{kind}_shrink", x, down[:1], *choice, low, 0.5)
    with pytest.raises(RuntimeError, match="slice must lie in 12 columns"):
        call(f"{kind}_expand", low, up, *choice, y, 5, 8)
    with pytest.raises(RuntimeError, match="only support half and bf16"):
        call(f"{kind}_shrink", x.float(), down, *choice, low, 0.5)


@pytest.mark.parametrize(("renorm", "norm_type"), [(0, 0), (1, 0), (0, 1), (1, 1)])
def test_gating(renorm, norm_type):
    x, bias = torch.randn(5, 8), torch.randn(8)
    scores = x.sigmoid() if norm_type else x.softmax(1)
    chosen = (scores + bias).topk(3).indices
    weights = scores.gather(1, chosen)
    weights = 2.5 * (weights / weights.sum(1, keepdim=True) if renorm or norm_type else weights)
    found = call("moe_gating_top_k", x, 3, 1, 1, 1, renorm, norm_type, False, 2.5, 1e-20, bias)
    assert_close(found[:2], (weights, chosen.int()))


def assert_is_quantised_swiglu(codes, scales, wide, limit):
    gate, value = wide.chunk(2, 1)
    y = F.silu(gate.clamp(max=limit or torch.inf)) * value.clamp(-limit or -torch.inf, limit or torch.inf)
    assert_close(scales, y.abs().amax(1) / 127, rtol=1e-4, atol=0)
    assert (codes - y / scales[:, None]).abs().max() < 0.51


@pytest.mark.parametrize(("mode", "limit"), [(0, 0.0), (1, 0.0), (1, 1.5)])
def test_dequant_swiglu_quant(mode, limit):
    x, by_column, by_row = torch.randint(-9, 9, (3, 16), dtype=torch.int32), torch.rand(16), torch.rand(3, 1)
    options = {"quant_mode": 1, "swiglu_mode": mode, "clamp_limit": limit}
    found = call("npu_dequant_swiglu_quant", x, weight_scale=by_column, activation_scale=by_row, **options)
    assert_is_quantised_swiglu(*found, x * by_column * by_row, limit)


@pytest.mark.parametrize("limit", [0.0, 2.0])
@pytest.mark.parametrize("version", ["_weight_nz", "_weight_nz_tensor_list", "", "_v2"])
def test_grouped_swiglu(version, limit):
    x, weight = torch.randint(-99, 99, (6, 16), dtype=torch.int8), torch.randint(-8, 8, (3, 16, 16), dtype=torch.int8)
    # A scale in an int64 keeps only some of its bits.
    scale, by_row, experts = (torch.rand(3, 16) / 100).bfloat16().float(), torch.rand(6), [0, 0, 2, 2, 2]
    wide = torch.einsum("tk,tkn->tn", x[:5].float(), weight[experts].float()) * scale[experts] * by_row[:5, None]
    options, groups = {"swiglu_limit": limit}, torch.tensor([2, 2, 5])
    if version == "_weight_nz_tensor_list":
        weight, scale = list(weight), list(scale)
    elif version != "_weight_nz":
        correction = 8 * weight.sum(1) * scale
        weight = torch_npu.npu_convert_weight_to_int4pack(weight.flatten(0, 1).int().npu()).cpu().view(3, 16, 2)
        scale = scale.view(torch.int32).long()
        if version:
            options |= {"weight_assist_matrix": [correction], "group_list_type": 1}
            weight, scale, groups = [weight], [scale], torch.tensor([2, 0, 3])
        else:
            options["bias"] = correction
    codes, scales, *_ = call(f"grouped_matmul_swiglu_quant{version}", x, weight, scale, by_row, groups, **options)
    assert_is_quantised_swiglu(codes[:5], scales[:5], wide, limit)


def test_convolution_through_prefill_and_rejected_drafts():
    x, weight, bias = torch.randn(9, 8).half(), torch.randn(4, 8).half(), torch.randn(8).half()
    expected = F.silu(F.conv1d(F.pad(x.T.float(), (3, 0)), weight.T[:, None].float(), bias.float(), groups=8)).T
    state = torch.randn(3, 5, 8).half()
    others = state[:2].clone()

    def step(tokens, mode, continues=None, accepted=None, slot=2):
        """The second sequence is padding."""
        tokens, starts = torch.cat((tokens, x[:1])), ints(0, len(tokens), len(tokens) + 1)
        continues, accepted = (None if value is None else ints(value, 1) for value in (continues, accepted))
        arguments = (tokens, weight, state, bias, starts, ints(slot, -1), continues, accepted, 1, -1, mode)
        return call("npu_causal_conv1d_custom", torch.zeros_like(tokens), *arguments)[:-1].float()

    assert_close(step(x[:2], 0, continues=0), expected[:2], **HALF)
    assert_close(step(x[2:4], 0, continues=1), expected[2:4], **HALF)
    assert_close(step(x[4:5], 1), expected[4:5], **HALF)
    assert_close(step(x[[5, 6, 0]], 1, accepted=1)[:2], expected[5:7], **HALF)
    assert_close(step(x[7:], 1, accepted=2), expected[7:], **HALF)
    assert torch.equal(state[:2], others)
    with pytest.raises(RuntimeError, match="slot must be below 3"):
        step(x[:1], 1, slot=3)


def delta_rule(query, key, value, beta, g, state):
    """Two heads that share a key. Gives the outputs, and the [value, key] states after each token."""
    outputs, states = [], []
    for q, k, v, b, log in zip(query[:, 0].float(), key[:, 0].float(), value.float(), beta.float(), g, strict=True):
        state = state * log.exp()[:, None, None]
        state = state + (b[:, None] * (v - state @ k))[..., None] * k
        outputs.append(state @ q / 2)
        states.append(state)
    return torch.stack(outputs), torch.stack(states)


def delta_inputs(tokens):
    query, key = F.normalize(torch.randn(2, tokens, 1, 4), dim=-1).bfloat16()
    return query, key, torch.randn(tokens, 2, 6).bfloat16(), torch.rand(tokens, 2).bfloat16(), -torch.rand(tokens, 2)


def test_recurrent_delta_rule_resumes_from_the_accepted_token():
    query, key, value, beta, g = inputs = delta_inputs(4)
    state = torch.randn(5, 2, 6, 4)
    outputs, states = delta_rule(*(x[1:] for x in inputs), state[2])
    options = {"beta": beta, "g": g, "scale": 0.5, "ssm_state_indices": ints(0, 4, 2, 3)}
    options |= {"actual_seq_lengths": ints(1, 3, 0), "num_accepted_tokens": ints(2, 1)}
    found = call("npu_recurrent_gated_delta_rule", query, key, value, state, **options)
    assert_close((found[1:].float(), state[[4, 2, 3]]), (outputs, states), **HALF)
    with pytest.raises(RuntimeError, match=r"ssm_state_indices must be in \[0, 4\)"):
        call("npu_recurrent_gated_delta_rule", query, key, value, state[:4], **options)


def test_chunked_delta_rule_equals_the_recurrence():
    inputs, first_states = delta_inputs(9), torch.randn(2, 2, 4, 6)
    query, key, value, beta, g = (x.transpose(0, 1).float() for x in inputs)
    w, u, logs = torch.empty(2, 9, 4), torch.empty(2, 9, 6), torch.empty(2, 9)
    for rows in (slice(0, 4), slice(4, 6), slice(6, 9)):
        logs[:, rows] = g[:, rows].cumsum(1)
        total, strength, keys = logs[:, rows, None], beta[:, rows, None], key[:, rows]
        mixing = (strength * (total - total.mT).exp() * (keys @ keys.mT)).tril(-1) + torch.eye(keys.shape[1])
        w[:, rows], u[:, rows] = (mixing.inverse() @ (strength * x) for x in (total.exp() * keys, value[:, rows]))
    query, key, w, u = (x[None].half() for x in (query, key, w, u))
    options = {"g": logs[None], "cu_seqlens": [0, 6, 9], "chunk_indices": [0, 0, 0, 1, 1, 0], "chunk_size": 4}
    starts, writes, last_states = call(
        "chunk_gated_delta_rule_fwd_h", key, w, u, initial_state=first_states, output_final_state=True, **options
    )
    found = call("chunk_fwd_o", query, key, writes, starts, 0.5, **options)[0].transpose(0, 1).float()
    for rows, first, last in zip((slice(0, 6), slice(6, 9)), first_states, last_states, strict=True):
        outputs, states = delta_rule(*(x[rows] for x in inputs), first.mT)
        assert_close((found[rows], last.mT), (outputs, states[-1]), **HALF)


def test_draft_inputs():
    given = (ints(1, 2, 3, 4, 5), ints(10, 11, 12, 20, 21), ints(8, 9), ints(0, 3, 5), ints(1, 4), 0, 99, 2)
    shifted = [result.tolist() for result in call("npu_copy_and_expand_eagle_inputs", *given, True, 7)]
    assert shifted[:2] == [[2, 8, 99, 0, 5, 9, 99], [10, 11, 12, 0, 20, 21, 22]]
    assert shifted[2:] == [[0, 0, 0, 1, 0, 0, 0], [0, 0, 1, 0, 0, 0, 1], [1, 2, 5, 6], [0, 1, 2, 4, 5]]
    assert call("npu_copy_and_expand_eagle_inputs", *given, False, 9)[0].tolist() == [1, 2, 8, 99, 0, 4, 5, 9, 99]
    past_the_ends = (*given[:4], ints(3, 5), *given[5:])
    ids, _, _, masked, *_ = call("npu_copy_and_expand_eagle_inputs", *past_the_ends, True, 8)
    assert (ids.tolist(), masked.tolist()) == ([2, 3, 4, 8, 5, 5, 9, 99], [0] * 7 + [1])
    with pytest.raises(RuntimeError, match="must lie within the 5 tokens"):
        call("npu_copy_and_expand_eagle_inputs", *past_the_ends, False, 12)
    with pytest.raises(RuntimeError, match="total_draft_tokens must be at least 9"):
        call("npu_copy_and_expand_eagle_inputs", *given, False, 8)


@pytest.mark.parametrize("cache_mode", ["krope_ctkv", "nzcache"])
def test_mla_preprocess_gives_the_scores_of_the_unabsorbed_layer(cache_mode):
    """The oracle reads weights in a checkpoint's order, and turns each rotary pair as a complex number."""
    x, key_up, angles = torch.randn(3, 64).half(), torch.randn(2, 8, 32).half(), torch.rand(3, 8) * 6
    gamma1, beta1, gamma2 = torch.rand(3, 32).half()
    down, up = (
        (torch.randint(-9, 9, shape, dtype=torch.int8), torch.rand(shape[0]) / 20, step, zero)
        for shape, step, zero in (((80, 64), 1 / 16, 4), ((48, 32), 1 / 64, -7))
    )

    def linear(x, weight, scales, step, zero):
        rounded = torch.fake_quantize_per_tensor_affine(x.float(), step, zero, -128, 127)
        return F.linear(rounded, weight * scales[:, None])

    def turned(pairs):
        return torch.complex(pairs[..., ::2], pairs[..., 1::2]) * (1j * angles).exp()

    compressed, latent, key = linear(x, *down).split([32, 32, 16], 1)
    compressed = F.rms_norm(compressed, [32], gamma1.float(), 1e-6) + beta1
    latent = F.rms_norm(latent, [32], gamma2.float(), 1e-6)
    queries = linear(compressed, *up).view(3, 2, 24).transpose(0, 1)
    scores = queries[..., :8] @ (latent @ key_up.float().mT).mT + (turned(queries[..., 8:]) @ turned(key).mH).real

    def loaded(order, weight, scales, step, zero):
        """As vllm-ascend lays a layer out for the op."""
        tiles = weight[order].unflatten(1, (-1, 32)).transpose(0, 1)[None]
        steps = torch.tensor([step]).half(), ints(zero).to(torch.int8), -zero * weight[order].sum(1).int()
        return (tiles, scales[order] * step), steps

    halves = torch.arange(16).view(8, 2).T.flatten()
    first, first_steps = loaded(torch.cat((torch.arange(32, 64), 64 + halves, torch.arange(32))), *down)
    head = torch.cat((torch.arange(8), 8 + halves))
    second, second_steps = loaded(torch.cat((head, 24 + head)), *up)
    cos, sin = (part.repeat(1, 2).half() for part in (angles.cos(), angles.sin()))
    caches = torch.zeros(2, 4, 1, 32).half(), torch.zeros(2, 4, 1, 16).half()
    outs = torch.empty(3, 2, 32).half(), caches[0], torch.empty(3, 2, 16).half(), caches[1], torch.empty(3, 32).half()
    weights = (*first, gamma1, beta1, *second, gamma2, cos, sin, key_up, *(cache.clone() for cache in caches))
    modes = (None, None, cache_mode, "per_tensor_quant_asymm", True)
    call("mla_preprocess", x, *weights, ints(6, -1, 1), *first_steps, *second_steps, *modes, *outs)

    plain = (cache.view(2, -1, 4, 16).transpose(1, 2) if cache_mode == "nzcache" else cache for cache in caches)
    cached = torch.cat([cache.reshape(8, -1) for cache in plain], 1).float()
    found = torch.cat((outs[0], outs[2]), 2).float().transpose(0, 1) @ cached[[6, 1]].T
    assert_close(found, scores[..., ::2], rtol=0, atol=2e-3 * scores.abs().max().item())
    assert_close((cached[[6, 1], :32], outs[4].float()), (latent[::2], compressed), **HALF)
    assert cached.any(1).nonzero().flatten().tolist() == [1, 6]
