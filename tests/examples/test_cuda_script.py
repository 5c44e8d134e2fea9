import os
import re
import subprocess
import sys
from pathlib import Path

from conformance.loopback import free_port
from tests.loopback import LOOPBACK

EXAMPLE = Path(__file__).parents[2] / "examples" / "cuda_script.py"


def test_two_ranks_learn_the_same_weights():
    port = free_port()
    launch = f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    command = [sys.executable, *launch.split(), "--local-addr", "127.0.0.1", EXAMPLE]
    output = subprocess.check_output(command, env=os.environ | LOOPBACK, text=True, timeout=500)
    first, second = sorted(re.findall(r"(npu:\d) \(Ascend910B3\): accuracy (\S+), weights sum to (-?[\d.]+)", output))
    assert (first[0], second[0]) == ("npu:0", "npu:1")
    assert first[1:] == second[1:] and float(first[1]) > 0.9
