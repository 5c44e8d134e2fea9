"""vLLM on the emulator, against transformers on the CPU. It needs the venv of `make vllm`."""

import functools
import os
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.harness import Ratio, time_ratio
from conformance.loopback import ON_THIS_MACHINE
from conformance.serving.models import SMOLLM

_PROMPTS, _PROMPT_TOKENS, _NEW_TOKENS = 8, 8, 32


@functools.cache
def _engine() -> Any:
    # This process may have used the device, which a forked one then could not.
    os.environ.update(ON_THIS_MACHINE, NPU_EMU_MEMORY="2GiB", VLLM_WORKER_MULTIPROC_METHOD="spawn")
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    from vllm import LLM

    # Start-up runs the largest batch and each captured size.
    return LLM(
        SMOLLM,
        dtype="bfloat16",
        max_model_len=256,
        max_num_seqs=_PROMPTS,
        max_num_batched_tokens=_PROMPTS * _PROMPT_TOKENS,
        compilation_config={"cudagraph_capture_sizes": [_PROMPTS]},
        enable_prefix_caching=False,
    )


def _decoding(baseline_dtype: torch.dtype) -> float:
    llm = _engine()
    from vllm import SamplingParams

    tokenizer = AutoTokenizer.from_pretrained(SMOLLM)
    prompts = [tokenizer.encode(f"Question {n}: why is the sky blue?")[:_PROMPT_TOKENS] for n in range(_PROMPTS)]
    requests = [{"prompt_token_ids": prompt} for prompt in prompts]
    sampling = SamplingParams(temperature=0, max_tokens=_NEW_TOKENS, ignore_eos=True)
    model, batch = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=baseline_dtype), torch.tensor(prompts)
    lengths = {"min_new_tokens": _NEW_TOKENS, "max_new_tokens": _NEW_TOKENS}
    return time_ratio(
        lambda: llm.generate(requests, sampling, use_tqdm=False),
        lambda: model.generate(batch, attention_mask=torch.ones_like(batch), do_sample=False, **lengths),
        turns=3,
    )


_NAME = "vLLM decodes 8 prompts with SmolLM2 in bfloat16"
CASES = [
    Ratio(_NAME, "transformers' `generate` in bfloat16", lambda: _decoding(torch.bfloat16), 1.3),
    Ratio(_NAME, "transformers' `generate` in float32", lambda: _decoding(torch.float32)),
]
