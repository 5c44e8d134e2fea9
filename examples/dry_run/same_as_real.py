"""Runs small programs of different kinds for real and dry. It fails unless memory and refusals are exactly the same.

python examples/dry_run/same_as_real.py
"""

import json
import os
import re
import subprocess
import sys
import warnings

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import torch_npu


def transformer_training():
    """Built on the CPU, with autocast, a loss scaler, dropout and checkpointing."""
    embedding, head = nn.Embedding(2048, 256), nn.Linear(256, 2048)
    layer = nn.TransformerEncoderLayer(256, 4, 1024, dropout=0.1, batch_first=True)
    model = nn.ModuleList([embedding, layer, head]).npu()
    optimizer, scaler = torch.optim.AdamW(model.parameters()), torch.npu.amp.GradScaler(init_scale=8.0)
    for _ in range(2):
        tokens = torch.randint(2048, (8, 256)).npu()
        with torch.autocast("npu", torch.float16):
            logits = head(checkpoint(layer, embedding(tokens), use_reentrant=False))
            loss = nn.functional.cross_entropy(logits.flatten(0, 1), tokens.flatten())
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()


def convolutions():
    """With batch norm, and a memory format that the card refuses."""
    stages = nn.Conv2d(3, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(32, 64, 3)
    model = nn.Sequential(*stages, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)).npu()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    images = torch.randn(32, 3, 64, 64).npu()
    images.contiguous(memory_format=torch.channels_last)
    nn.functional.cross_entropy(model(images), torch.randint(10, (32,)).npu()).backward()
    optimizer.step()


def generation():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": 4096, "hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 2}
    model = LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=8, num_key_value_heads=2)).npu()
    model.generate(torch.randint(3, 4096, (1, 1024)).npu(), min_new_tokens=4, max_new_tokens=4, do_sample=True)


def fused_experts():
    """Ascend's fused ops, and a call that one of them refuses."""
    x, weights = torch.randn(1024, 512).half().npu(), torch.randn(8, 512, 512).half().npu()
    x = torch_npu.npu_rms_norm(x, x.new_ones(512))[0]
    scores, experts, _ = torch_npu.npu_moe_gating_top_k_softmax(x @ weights[0, :, :8], None, 2)
    rows, order, counts, _ = torch_npu.npu_moe_init_routing_v2(
        x, experts, expert_num=8, expert_tokens_num_type=1, expert_tokens_num_flag=True, active_expert_range=[0, 8]
    )
    assert sum(counts.tolist()) == 2048
    [rows] = torch_npu.npu_grouped_matmul(
        [rows], [weights], group_list=counts, split_item=2, group_type=0, group_list_type=1
    )
    torch_npu.npu_moe_token_unpermute(torch_npu.npu_swiglu(rows), order, scores)
    torch_npu.npu_swiglu(x.int())


def graphs_and_streams():
    x, weight, side = torch.randn(512, 1024).npu(), torch.randn(1024, 1024).npu(), torch.npu.Stream()
    side.wait_stream(torch.npu.current_stream())
    with torch.npu.stream(side):
        (x @ weight).record_stream(torch.npu.default_stream())
    with torch.npu.graph(graph := torch.npu.NPUGraph()):
        y = (x @ weight).relu().softmax(-1)
    graph.replay()
    y.sum().item()


def out_of_memory():
    x = torch.randn(1 << 18, 16).npu()
    x @ x.T


PROGRAMS = (transformer_training, convolutions, generation, fused_experts, graphs_and_streams, out_of_memory)


def measure(program):
    torch.npu.empty_cache()
    torch.npu.reset_peak_memory_stats()
    with warnings.catch_warnings(record=True) as caught, torch_npu.emu.rules("warn"):
        warnings.simplefilter("always")
        try:
            program()
        except torch.OutOfMemoryError as error:
            warnings.warn(str(error), torch_npu.emu.CardWarning, stacklevel=1)
    texts = (str(warning.message) for warning in caught if warning.category is torch_npu.emu.CardWarning)
    refusals = [re.sub(r"\S+-\d\d:\d\d:\d\d|PID: ?\d+", "", text) for text in texts]
    return torch.npu.max_memory_allocated(), torch.npu.max_memory_reserved(), refusals


def run(dry):
    environment = os.environ | {"NPU_EMU_DRY_RUN": str(int(dry))}
    return json.loads(subprocess.check_output([sys.executable, __file__, "measure"], env=environment).splitlines()[-1])


def main():
    real, dry = run(dry=False), run(dry=True)
    for program, *outcomes in zip(PROGRAMS, real, dry, strict=True):
        for kind, (peak, reserved, refusals) in zip(("real", "dry"), outcomes, strict=True):
            print(f"{program.__name__:21}{kind:5}peak {peak:>11,}  reserved {reserved:>11,}  refusals {len(refusals)}")
    assert real == dry


if __name__ == "__main__":
    if sys.argv[1:] == ["measure"]:
        print(json.dumps([measure(program) for program in PROGRAMS]))
    else:
        main()
