"""Fused attention against PyTorch's flash attention on the CPU."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention

import torch_npu
from benchmarks.harness import Ratio, peak_memory, time_ratio

HEADS, WIDTH = 8, 64


def training_step(device: str, dtype: torch.dtype, causal: bool, length: int, heads: int) -> Callable[[], Any]:
    *inputs, grad = (torch.randn(1, heads, length, WIDTH, dtype=dtype).to(device) for _ in range(4))
    inputs = [tensor.requires_grad_() for tensor in inputs]
    if device == "cpu":
        return lambda: torch.autograd.grad(scaled_dot_product_attention(*inputs, is_causal=causal), inputs, grad)
    mask = {"atten_mask": torch.ones(2048, 2048, dtype=torch.bool).triu(1).npu(), "sparse_mode": 2} if causal else {}
    attention = partial(torch_npu.npu_fusion_attention, *inputs, heads, "BNSD", scale=WIDTH**-0.5, **mask)
    return lambda: torch.autograd.grad(attention()[0], inputs, grad)


def training(dtype: torch.dtype, causal: bool, length: int = 2048, heads: int = HEADS) -> float:
    # Most CPUs have no float16 arithmetic, so their best float16 attention is the float32 one.
    baseline = torch.float32 if dtype == torch.float16 else dtype
    step = partial(training_step, causal=causal, length=length, heads=heads)
    return time_ratio(step("npu", dtype), step("cpu", baseline))


def memory_growth() -> float:
    longer, shorter = (peak_memory(training_step, "npu", torch.float16, True, length, 4) for length in (16384, 8192))
    return longer / shorter


def paged_decode(
    batch: int = 8, length: int = 2048, heads: int = 32, kv_heads: int = 8, block_size: int = 128
) -> float:
    query = torch.randn(batch, heads, 1, 128, dtype=torch.bfloat16)
    key, value = (torch.randn(batch, kv_heads, length, 128, dtype=torch.bfloat16) for _ in range(2))
    caches = [x.transpose(1, 2).reshape(-1, block_size, kv_heads * 128).npu() for x in (key, value)]
    ours = partial(
        torch_npu.npu_fused_infer_attention_score,
        query.npu(),
        *caches,
        input_layout="BNSD",
        num_heads=heads,
        num_key_value_heads=kv_heads,
        scale=128**-0.5,
        block_table=torch.randperm(len(caches[0])).view(batch, -1).int().npu(),
        block_size=block_size,
        actual_seq_lengths_kv=[length],
    )
    return time_ratio(ours, lambda: scaled_dot_product_attention(query, key, value, enable_gqa=True))


CASES = [
    *(
        Ratio(
            f"npu_fusion_attention forward and backward, length 2,048, {name}, {'causal' if causal else 'unmasked'}",
            f"CPU flash attention in {'float32' if name == 'float16' else name}",
            partial(training, getattr(torch, name), causal),
            1.3,
        )
        for name in ("float32", "float16", "bfloat16")
        for causal in (True, False)
    ),
    Ratio("npu_fusion_attention peak memory at length 16,384", "the same at 8,192", memory_growth, 2.2),
    Ratio("paged decode, 8 sequences of 2,048 tokens, bfloat16", "CPU flash attention with no paging", paged_decode),
]
