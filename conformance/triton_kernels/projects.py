"""For each project: which tests there are, and which case of each runs. Both are pytest plugins."""

import math
import os
import sys
from pathlib import Path

import pytest
import torch

from conformance.loopback import ON_THIS_MACHINE


def by_test(items: list[pytest.Item]) -> list[list[pytest.Item]]:
    cases: dict[str, list[pytest.Item]] = {}
    for item in items:
        cases.setdefault(item.nodeid.partition("[")[0], []).append(item)
    return list(cases.values())


class VllmAscend:
    """The first case of each test."""

    KERNELS = Path("vllm_ascend/ops/triton")
    OPS = Path("tests/e2e/nightly/single_node/ops")

    def prepare(self) -> list[str]:
        os.environ.update(ON_THIS_MACHINE)
        # Its tests import one another as `tests`, which is also the name of ours.
        sys.path.insert(0, os.getcwd())
        # All that these tests need of tests/e2e/conftest.py, which also imports clients for model hubs.
        from vllm_ascend.utils import adapt_patch

        adapt_patch(True)
        adapt_patch(False)
        return [str(self.OPS / "singlecard_ops/triton"), f"--confcutdir={self.OPS}"]

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        items[:] = [cases[0] for cases in by_test(items)]

    def pytest_runtest_teardown(self, item: pytest.Item, nextitem: pytest.Item | None) -> None:
        """Some files leave a default device behind, which breaks others that pass when run alone."""
        if nextitem is not None and nextitem.path != item.path:
            torch.set_default_device(None)


class Liger:
    """The smallest case of each test of an op that has an Ascend kernel, if it is small and takes one device."""

    KERNELS = Path("src/liger_kernel/ops/backends/_ascend/ops")
    LARGEST = 2**21

    def prepare(self) -> list[str]:
        # Liger would ask CANN for the size of a core's buffer, which is 192 KiB on an A2.
        os.environ.update(ASCEND_UB_CAPACITY_BITS=str(192 * 1024 * 8), LIGER_KERNEL_IMPL="ascend")
        sys.path[:0] = [os.getcwd(), os.path.abspath("src")]
        files = (Path(f"test/transformers/test_{kernel.name}") for kernel in sorted(self.KERNELS.glob("*.py")))
        return [str(file) for file in files if file.exists()]

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        smallest = (min(cases, key=self._size) for cases in by_test(items))
        items[:] = [case for case in smallest if self._size(case) <= self.LARGEST and "dtensor" not in case.name]

    def _size(self, case: pytest.Item) -> int:
        """The product of its whole-number parameters."""
        values = case.callspec.params.values() if hasattr(case, "callspec") else ()
        numbers = (each for value in values for each in (value if isinstance(value, tuple) else [value]))
        return math.prod(number for number in numbers if isinstance(number, int) and number > 0)
