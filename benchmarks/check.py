"""What the card's rules and `npu-emu check` cost."""

import contextlib
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from unittest import mock

import torch

from benchmarks.harness import Ratio, peak_memory, time_ratio
from torch_npu._watch import journaling


@contextlib.contextmanager
def _checking(hazards: bool) -> Iterator[None]:
    variables = mock.patch.dict(os.environ, NPU_EMU_HAZARDS=str(int(hazards)))
    with variables, tempfile.TemporaryDirectory() as folder, journaling.reporting_to(Path(folder)):
        yield


def _llama_step() -> Callable[[], float]:
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=1000, hidden_size=128, intermediate_size=256, num_hidden_layers=4, num_attention_heads=4
    )
    model = LlamaForCausalLM(config).npu()
    optimizer = torch.optim.AdamW(model.parameters())
    tokens = torch.randint(1000, (2, 32), device="npu")

    def step() -> float:
        optimizer.zero_grad()
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def _checked_step(hazards: bool) -> float:
    """Starting a report reinstalls the rules, so each turn does that outside the timed steps."""
    step = _llama_step()

    def seconds() -> float:
        step()
        started = time.perf_counter()
        for _ in range(3):
            step()
        return time.perf_counter() - started

    ratios = []
    for _ in range(15):
        with _checking(hazards):
            checked = seconds()
        ratios.append(checked / seconds())
    return statistics.median(ratios)


def _checked_add(hazards: bool) -> float:
    host = torch.ones(16)
    device = host.npu()
    with _checking(hazards):
        return time_ratio(lambda: device + device, lambda: host + host)


def _repeats(count: int) -> Callable[[], None]:
    def run() -> None:
        x = torch.ones((), device="npu")
        with _checking(hazards=False):
            for _ in range(count):
                x.item()

    return run


def _memory_of_repeats() -> float:
    return peak_memory(_repeats, 1_000_000, with_inputs=True) / peak_memory(_repeats, 1000, with_inputs=True)


def _ops_on_two_streams(count: int) -> Callable[[], None]:
    """The host never waits, so no use is ever known to have ended."""

    def run() -> None:
        x, main, side = torch.ones(1000, device="npu"), torch.npu.current_stream(), torch.npu.Stream()
        with _checking(hazards=True):
            for index in range(count // 4):
                y = x[index % 1000 :] + torch.empty(1, device="npu").fill_(1)
                side.wait_stream(main)
                with side:
                    y.mul_(2)
                main.wait_stream(side)

    return run


def _memory_of_hazards() -> float:
    few, many = (peak_memory(_ops_on_two_streams, count, with_inputs=True) for count in (10_000, 1_000_000))
    return many / few


CASES = [
    Ratio("16-element add under npu-emu check --no-hazards", "the CPU", lambda: _checked_add(False)),
    Ratio("small Llama training step under npu-emu check --no-hazards", "unchecked", lambda: _checked_step(False)),
    Ratio("small Llama training step under npu-emu check", "unchecked", lambda: _checked_step(True)),
    Ratio("memory for a million repeats of one finding", "a thousand repeats", _memory_of_repeats),
    Ratio("memory for a million ops with hazards on", "ten thousand", _memory_of_hazards),
]
