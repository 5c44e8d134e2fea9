"""SmolLM2-135M-Instruct on `npu`, through transformers and peft as they are.

`generate` compares greedy tokens with the CPU's. `tune` trains LoRA adapters with Trainer, in float16 with gradient
checkpointing, then resumes from the half-way checkpoint and compares the two runs.

On a CPU without bfloat16 instructions, `npu` computes products and attention in float32. They round differently, so
expect the bfloat16 tokens to differ there.
"""

import argparse
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel, Trainer, TrainingArguments, set_seed

import torch_npu  # noqa: F401

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = (Path(__file__).parent / "data" / "ferry.txt").read_text()


def greedy_tokens(model: PreTrainedModel, prompt: Tensor, device: str, length: int = 40) -> list[int]:
    prompt = prompt.to(device)
    output = model.to(device).generate(
        prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=length, do_sample=False
    )
    return output[0, prompt.shape[1] :].tolist()


def fine_tune(
    load: Callable[[], PreTrainedModel], rows: Tensor, folder: str, steps: int, resume_from: str | None = None
) -> tuple[list[float], dict[str, Tensor]]:
    """Each step's loss, and the adapters' final weights. A checkpoint is saved half-way."""
    set_seed(0)
    model = get_peft_model(load(), LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", lora_dropout=0.1))
    settings = TrainingArguments(
        folder,
        max_steps=steps,
        save_steps=steps // 2,
        logging_steps=1,
        per_device_train_batch_size=4,
        learning_rate=2e-3,
        fp16=True,
        gradient_checkpointing=True,
        report_to="none",
    )
    trainer = Trainer(model, settings, train_dataset=[{"input_ids": row, "labels": row} for row in rows])
    trainer.train(resume_from_checkpoint=resume_from)
    assert model.device.type == "npu"
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return losses, {name: weight.cpu() for name, weight in get_peft_model_state_dict(model).items()}


def tune_twice(load: Callable[[], PreTrainedModel], rows: Tensor, steps: int) -> tuple[list[float], bool]:
    """The losses, and whether a resumed run ends with the very same ones and the very same weights."""
    with tempfile.TemporaryDirectory() as folder:
        losses, weights = fine_tune(load, rows, f"{folder}/whole", steps)
        checkpoint = f"{folder}/whole/checkpoint-{steps // 2}"
        resumed_losses, resumed = fine_tune(load, rows, f"{folder}/resumed", steps, checkpoint)
    return losses, losses == resumed_losses and all(torch.equal(weights[name], resumed[name]) for name in weights)


def generate() -> bool:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    chat = [{"role": "user", "content": "Why is the sea salty?"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    verdicts = []
    for dtype in (torch.float32, torch.bfloat16):
        model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)
        on_cpu, on_npu = (greedy_tokens(model, prompt["input_ids"], device) for device in ("cpu", "npu"))
        verdicts.append(on_cpu == on_npu)
        print(f"{dtype}: {tokenizer.decode(on_npu)!r}\n  same tokens as the CPU: {verdicts[-1]}")
    return all(verdicts)


def tune() -> bool:
    rows = AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt")["input_ids"][0].unfold(0, 40, 40)[:8]
    losses, identical = tune_twice(lambda: AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32), rows, 12)
    print(f"Loss went from {losses[0]:.2f} to {losses[-1]:.2f}. The resumed run is the same bit for bit: {identical}")
    return identical and losses[-1] < losses[0]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=["generate", "tune"])
    sys.exit(not (generate() if parser.parse_args().job == "generate" else tune()))
