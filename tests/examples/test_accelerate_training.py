import os
import subprocess
import sys
from pathlib import Path

from conformance.loopback import free_port
from tests.loopback import LOOPBACK

EXAMPLE = Path(__file__).parents[2] / "examples" / "accelerate_training.py"


def test_the_launcher_finds_two_devices_and_matches_one_cpu_process():
    port = free_port()
    launch = "-m accelerate.commands.launch --multi_gpu --num_processes 2 --mixed_precision fp16"
    address = f"--main_process_ip 127.0.0.1 --main_process_port {port}"
    command = [sys.executable, *launch.split(), *address.split(), EXAMPLE]
    run = subprocess.run(command, env=os.environ | LOOPBACK, capture_output=True, text=True, timeout=500)
    assert run.returncode == 0, run.stdout + run.stderr
    assert "MULTI_NPU on 2 of npu, mixed precision fp16" in run.stdout
