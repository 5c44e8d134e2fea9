"""What is installed, and what must run."""

from dataclasses import dataclass

PYTHON = "3.11"
TORCH = ("torch==2.13.0", "torchvision==0.28.0")
# Packages that are not pinned below get their newest release as of this day.
RELEASED_BY = "2026-12-29"

VENVS = {
    "recent": (
        *("accelerate==1.16.0", "diffusers==0.43.0", "mmengine==0.10.7", "timm==1.0.32"),
        *("transformers==5.27.1", "trl==1.20.0"),
    ),
    # Flash attention in transformers 5.6.0, the newest that LLaMA-Factory takes, has a bug of its own.
    "llama-factory": ("llamafactory==0.9.5", "transformers==5.5.4"),
    # What MindSpeed and Megatron-LM import, and what the second builds its dataset helpers with.
    "mindspeed": ("einops", "pybind11", "pyyaml", "regex", "scipy", "setuptools", "six", "transformers==5.27.1"),
    "deepspeed": ("deepspeed==0.20.4", "transformers==5.27.1"),
    "veomni": ("accelerate==1.16.0", "peft==0.18.1", "transformers==5.9.0", "veomni==0.1.12"),
    # Neither runs with LLaMA-Factory's accelerate and datasets. verl imports packages that only ms-swift asks for.
    "verl": ("accelerate==1.16.0", "ms-swift==4.6.0", "peft==0.18.1", "transformers==5.9.0", "verl==0.9.1"),
}


@dataclass(frozen=True)
class Job:
    venv: str
    # What follows `npu-emu check` in a shell. It prints a line that starts with "Against the CPU: ", and exits with 0
    # if the two agree. $EXAMPLES is our examples' folder, and $MASTER_PORT a free port.
    command: str
    # Fused ops that it must call, to show that the project took its Ascend route.
    fused: tuple[str, ...] = ()
    # Projects that are not on PyPI. The user gives their checkouts, which the job finds on its path.
    checkouts: tuple[str, ...] = ()


_ATTENTION = ("npu_fusion_attention",)
_LAYERS = (*_ATTENTION, "npu_rms_norm", "npu_rotary_mul")
_OWN = "-m conformance.projects.jobs"

JOBS = {
    "accelerate": Job(
        "recent",
        "-m accelerate.commands.launch --multi_gpu --num_processes 2 --main_process_port $MASTER_PORT "
        '"$EXAMPLES/accelerate_training.py"',
    ),
    "diffusers": Job("recent", '"$EXAMPLES/diffusion.py"', _ATTENTION),
    "flash-attention": Job("recent", '"$EXAMPLES/flash_attention.py" qwen3', _ATTENTION),
    "llama-factory": Job("llama-factory", '"$EXAMPLES/llama_factory.py"', _ATTENTION),
    "llama-factory-moe": Job("llama-factory", '"$EXAMPLES/llama_factory.py" qwen3_moe', _ATTENTION),
    "mindspeed": Job(
        "mindspeed",
        f"{_OWN}.mindspeed",
        (*_ATTENTION, "npu_rotary_mul", "npu_ring_attention_update", "npu_grouped_matmul"),
        checkouts=("mindspeed", "megatron"),
    ),
    "deepspeed": Job("deepspeed", f"{_OWN}.deepspeed", ("_fused_adamw_",)),
    "mmengine": Job("recent", f"{_OWN}.mmengine"),
    "ms-swift": Job("verl", f"{_OWN}.swift", (*_LAYERS, "npu_swiglu")),
    "timm": Job("recent", f"{_OWN}.timm"),
    "trl": Job("recent", f"{_OWN}.trl"),
    "veomni": Job("veomni", f"{_OWN}.veomni", _LAYERS),
    "verl": Job("verl", f"{_OWN}.verl", (*_LAYERS, "npu_swiglu")),
}
