import contextlib
import os
import re
import subprocess
import sys
from pathlib import Path

from conformance.loopback import free_port
from tests.loopback import LOOPBACK

EXAMPLE = Path(__file__).parents[2] / "examples" / "parallel_training.py"


def test_two_torchrun_nodes_match_one_cpu_process():
    port = free_port()
    launch = f"-m torch.distributed.run --nnodes 2 --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    with contextlib.ExitStack() as cleanup:
        nodes = []
        for node in "01":
            command = [sys.executable, *launch.split(), "--local-addr", "127.0.0.1", "--node-rank", node, EXAMPLE]
            nodes.append(subprocess.Popen(command, env=os.environ | LOOPBACK, stdout=subprocess.PIPE, text=True))
            cleanup.callback(nodes[-1].terminate)
        outputs = [node.communicate(timeout=500)[0] for node in nodes]
    assert [node.returncode for node in nodes] == [0, 0]
    differences = re.findall(r"by at most (\S+)", outputs[0])
    assert len(differences) == 3 and all(float(difference) <= 1e-5 for difference in differences)
