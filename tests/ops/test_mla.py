"""What the records of the MLA ops cannot state: aliases, unwritten results and refusals that lose nothing."""

import pytest
import torch

import torch_npu
from tests.ops.record import altered, arguments_on
from tests.ops.records.mla import early_call, norm_rope_call


def test_prolog_v2_returns_the_caches_themselves():
    args, kwargs = arguments_on("npu", early_call())
    results = torch_npu.npu_mla_prolog_v2(*args, **kwargs)
    assert results[2] is args[-2] and results[3] is args[-1]


def test_results_that_were_not_asked_for_hold_nan():
    args, kwargs = arguments_on("npu", norm_rope_call("PA", is_output_kv=False))
    k_cache, ckv_cache, key, latent = torch_npu.npu_kv_rmsnorm_rope_cache(*args, **kwargs)
    assert k_cache is args[-2] and ckv_cache is args[-1]
    assert key.isnan().all() and latent.isnan().all()


def test_a_bad_second_cache_leaves_the_first_alone():
    call = norm_rope_call("PA_NZ")
    args, kwargs = arguments_on("npu", altered(call, {6: call.args[6][:2]}))
    with pytest.raises(RuntimeError, match="ckv_cache must have shape"):
        torch_npu.npu_kv_rmsnorm_rope_cache(*args, **kwargs)
    assert torch.equal(args[5].cpu(), call.args[5])
