"""The main cases at ten times their size. A ratio that stays the same shows that the cost grows with the job."""

from functools import partial

from torch import bfloat16, float16, float32

from benchmarks import attention, models
from benchmarks.device import host_memory, steps
from benchmarks.harness import Ratio, peak_memory
from benchmarks.quant import W8A8_LIMIT, w8a8


def attention_memory() -> float:
    peak = partial(peak_memory, attention.training_step, "npu", float16, True)
    return peak(20480, 4) / peak(2048, 4)


CASES = [
    Ratio(
        "SmolLM2 decode after 1,280 tokens, bfloat16",
        "the CPU's",
        partial(steps, partial(models.smollm_decode, length=1280), bfloat16, bfloat16, 301),
        1.05,
    ),
    Ratio(
        "SmolLM2 prefill of 2,560 tokens, bfloat16",
        "the CPU's",
        partial(steps, partial(models.smollm_prefill, length=2560), bfloat16, bfloat16),
        1.05,
    ),
    *(
        Ratio(
            f"{name} training step, ten times the batch, float16",
            "the CPU's in float32",
            partial(steps, partial(make, batch=batch), float16, float32, 7),
            1.3,
        )
        for name, make, batch in (("Transformer", models.transformer_step, 40), ("Convnet", models.convnet_step, 160))
    ),
    *(
        Ratio(
            f"npu_fusion_attention forward and backward, length 20,480, {name}",
            f"CPU flash attention in {baseline}",
            partial(attention.training, dtype, causal, length=20480, heads=2),
            1.3,
        )
        for name, baseline, dtype, causal in (
            ("float16, causal", "float32", float16, True),
            ("bfloat16, unmasked", "bfloat16", bfloat16, False),
        )
    ),
    Ratio("npu_fusion_attention peak memory at length 20,480", "the same at 2,048", attention_memory, 10),
    Ratio("W8A8 linear, 5,120 rows", "float32 matmul", partial(w8a8, 5120), W8A8_LIMIT),
    Ratio("Peak host memory, ten times the batch", "the CPU's", partial(host_memory, 40), 1.15),
]
