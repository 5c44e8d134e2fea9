"""Runs vllm-ascend's own tests, unchanged: its unit tests for an A2, or those of the kernels that have stand-ins.

DIR is a checkout of vllm-ascend, installed for this Python. Other arguments go to pytest. The exit status is 1 if a
test fails that known_failures.tsv does not list.
"""

import argparse
import gc
import os
import sys
from pathlib import Path

from conformance import known
from conformance.loopback import ON_THIS_MACHINE
from conformance.pytest_runner import run_pytest

OPS = Path("tests/e2e/nightly/single_node/ops")
STAND_INS = [
    "test_add_rms_norm_bias",
    "test_batch_matmul_transpose",
    "test_bgmv_expand",
    "test_bgmv_shrink",
    "test_copy_and_expand_eagle_inputs",
    "test_dequant_swiglu_quant",
    "test_gmm_swiglu_quant_weight_nz_tensor_list",
    "test_grouped_matmul_swiglu_quant",
    "test_mla_preprocess",
    "test_npu_moe_gating_top_k",
    "test_recurrent_gated_delta_rule",
]


def unit_tests() -> list[str]:
    return sorted(map(str, Path("tests/ut").glob("**/a2")))


def op_tests() -> list[str]:
    # The conftest.py further up imports clients for model hubs, and these tests need nothing of it.
    return [f"--confcutdir={OPS}", *(f"{OPS}/singlecard_ops/{name}.py" for name in STAND_INS)]


SUITES = {"unit": unit_tests, "ops": op_tests}


class FrozenImports:
    """Most tests end with a garbage collection, which would take far longer than they do."""

    def pytest_collection_finish(self) -> None:
        gc.freeze()


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m conformance.vllm_tests", description=__doc__)
    parser.add_argument("checkout", type=Path, metavar="DIR")
    parser.add_argument("suite", type=str.lower, choices=SUITES)
    args, for_pytest = parser.parse_known_args()
    if not (args.checkout / OPS).is_dir():
        parser.error(f"{args.checkout} has no {OPS}")
    listed = known.load(Path(__file__).parent)
    # Without `npu-smi` on the path, the unit tests put a mock in torch_npu's place.
    os.environ.update(ON_THIS_MACHINE, PATH=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    if args.suite == "unit":
        os.environ.setdefault("NPU_EMU_MEMORY", "2GiB")  # some configure an engine, which must fit the host
    os.chdir(args.checkout)
    # Its tests import one another as `tests`, which is also the name of ours.
    sys.path.insert(0, os.getcwd())
    return run_pytest(SUITES[args.suite](), for_pytest, FrozenImports(), listed)


if __name__ == "__main__":
    sys.exit(main())
