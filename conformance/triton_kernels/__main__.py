"""Runs one case of each of another project's Triton tests, unchanged.

DIR is a checkout of vllm-ascend or of Liger-Kernel, and this Python must have what that project needs. Other arguments
go to pytest. The exit status is 1 if a test fails that known_failures.tsv does not list.
"""

import argparse
import os
import sys
from pathlib import Path

from conformance import known
from conformance.pytest_runner import run_pytest
from conformance.triton_kernels.projects import Liger, VllmAscend


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m conformance.triton_kernels", description=__doc__)
    parser.add_argument("checkout", type=Path, metavar="DIR")
    args, for_pytest = parser.parse_known_args()
    project = next((each() for each in (VllmAscend, Liger) if (args.checkout / each.KERNELS).is_dir()), None)
    if project is None:
        parser.error(f"{args.checkout} has neither {VllmAscend.KERNELS} nor {Liger.KERNELS}")
    os.chdir(args.checkout)
    return run_pytest(project.prepare(), for_pytest, project, known.load(Path(__file__).parent))


if __name__ == "__main__":
    sys.exit(main())
