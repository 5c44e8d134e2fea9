"""The models that the benchmarks step, each as a function with no arguments."""

import functools
from collections.abc import Callable

import torch
from torch import nn

from torch_npu._core import native

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
Step = Callable[[], object]


def transformer_step(device: str, dtype: torch.dtype, batch: int = 4) -> Step:
    layers = [nn.TransformerEncoderLayer(512, 8, 2048, dropout=0, batch_first=True) for _ in range(2)]
    return _training_step(nn.Sequential(*layers), torch.randn(batch, 128, 512), device, dtype)


def convnet_step(device: str, dtype: torch.dtype, batch: int = 16) -> Step:
    layers: list[nn.Module] = []
    for narrow, wide in ((3, 32), (32, 64), (64, 128)):
        layers += [nn.Conv2d(narrow, wide, 3, padding=1), nn.BatchNorm2d(wide), nn.ReLU()]
        layers += [nn.Conv2d(wide, wide, 3, padding=1), nn.BatchNorm2d(wide), nn.ReLU(), nn.MaxPool2d(2)]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10))
    return _training_step(model, torch.randn(batch, 3, 32, 32), device, dtype)


def smollm_prefill(device: str, dtype: torch.dtype, length: int = 256) -> Step:
    model, tokens = _smollm(device, dtype), torch.arange(length, device=device)[None]
    return torch.no_grad()(lambda: model(tokens, logits_to_keep=1))


def smollm_decode(device: str, dtype: torch.dtype, length: int = 128) -> Step:
    """One token after a prompt of `length`."""
    model, token = _smollm(device, dtype), torch.ones(1, 1, dtype=torch.int64, device=device)
    with torch.no_grad():
        cache = model(torch.arange(length, device=device)[None], logits_to_keep=1).past_key_values

    @torch.no_grad()
    def step() -> None:
        model(token, past_key_values=cache)
        cache.crop(-1)

    return step


@functools.lru_cache(maxsize=2)
def _smollm(device: str, dtype: torch.dtype) -> nn.Module:
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=dtype).to(device)
    if device == "cpu":
        # Both read the same bytes: where two copies of the weights lie in memory changes a step by a few percent.
        for parameter, on_npu in zip(model.parameters(), _smollm("npu", dtype).parameters(), strict=True):
            parameter.data = native.twin(on_npu)
    return model


def _training_step(model: nn.Module, inputs: torch.Tensor, device: str, dtype: torch.dtype) -> Step:
    model, inputs = model.to(device, dtype), inputs.to(device, dtype)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)

    def step() -> None:
        optimizer.zero_grad()
        model(inputs).float().square().sum().backward()
        optimizer.step()

    return step
