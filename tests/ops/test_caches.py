"""Paged caches in the NZ format, and refusals that must lose nothing."""

import pytest
import torch

import torch_npu


def test_tokens_come_back_out_of_an_nz_cache():
    key, value = torch.randint(1, 99, (3, 2, 32)).char().npu(), torch.randn(3, 2, 16).half().npu()
    shapes = ((2, 2, 16, 32), torch.int8), ((2, 2, 16, 16), torch.float16)
    caches = [torch_npu.npu_format_cast(torch.zeros(shape, dtype=dtype).npu(), 29) for shape, dtype in shapes]
    torch_npu._npu_reshape_and_cache(key, value, *caches, torch.arange(16, 19).int().npu())
    assert torch.equal(caches[0].cpu()[1, :, 2], key.cpu()[2])

    results = torch.empty_like(key), torch.empty_like(value)
    torch_npu.npu_gather_pa_kv_cache(*caches, torch.tensor([[1]]).int().npu(), torch.tensor([3]).int().npu(), *results)
    assert torch.equal(results[0], key) and torch.equal(results[1], value)


def test_a_refused_scatter_writes_nothing():
    tokens, keys, values = (torch.ones(shape, device="npu") for shape in ((1, 1, 4), (2, 2, 1, 4), (1, 2, 1, 4)))
    with pytest.raises(RuntimeError, match="below the 2 slots of value_cache"):
        torch_npu._npu_reshape_and_cache(tokens * 0, tokens * 0, keys, values, torch.tensor([3]).int().npu())
    assert keys.all()


def test_paged_cache_load_sizes_its_results_from_the_lengths():
    cache, table = torch.arange(8.0).view(4, 2, 1, 1).half().npu(), torch.tensor([[3, 0], [1, 2]]).int().npu()
    for lengths, options in (([3, 1], {}), ([0, 3, 4], {"cumsum": True})):
        key, value = torch.ops.atb.npu_paged_cache_load(cache, -cache, table, table.new_tensor(lengths), **options)
        assert key.flatten().tolist() == (-value).flatten().tolist() == [6, 7, 0, 2]
    with pytest.raises(RuntimeError, match="Invalid context_lens"):
        torch.ops.atb.npu_paged_cache_load(cache, cache, table, table.new_tensor([1, -1]))
