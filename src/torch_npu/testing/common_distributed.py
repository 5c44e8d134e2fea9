"""Skip conditions and process groups for tests on several devices."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch.distributed as dist

import torch_npu
from torch_npu.testing.common_utils import _skipping, _Test


class TestSkip(NamedTuple):
    exit_code: int
    message: str


TEST_SKIPS = {
    "multi-npu": TestSkip(75, "Multi-NPU condition not satisfied"),
    **{f"multi-npu-{count}": TestSkip(75, f"Need at least {count} ASCEND devices") for count in range(1, 17)},
    "hccl": TestSkip(76, "c10d not compiled with HCCL support"),
    "known_issues": TestSkip(77, "Test skipped due to known issues"),
}


def skipIfUnsupportMultiNPU(npu_number_needed: int) -> Callable[[_Test], _Test]:
    def reason() -> str | None:
        enough = torch_npu.npu.device_count() >= npu_number_needed
        return None if enough else f"needs {npu_number_needed} devices; NPU_EMU_DEVICES sets their number"

    return lambda test: _skipping(test, reason)


def init_pg(backend: str = "hccl", world_size: int = 1, rank: int = 0, file_name: str = "file://") -> None:
    """Joins the ranks through a file. With hccl, each rank takes the device of its own number."""
    if backend not in ("hccl", "gloo"):
        raise RuntimeError(f"Backend {backend} not supported!")
    if backend == "hccl":
        if torch_npu.npu.device_count() < world_size:
            raise RuntimeError(f"Need at least {world_size} ASCEND devices")
        torch_npu.npu.set_device(rank)
    dist.init_process_group(backend, init_method=f"file://{file_name}", world_size=world_size, rank=rank)


def with_comms(func: _Test) -> _Test:
    """Runs a method of PyTorch's `DTensorTestBase` in a process group: hccl, or gloo when devices are too few."""

    @functools.wraps(func)
    def run(self: Any, *args: Any, **kwargs: Any) -> None:
        backend = "hccl" if torch_npu.npu.device_count() >= self.world_size else "gloo"
        init_pg(backend, self.world_size, self.rank, self.file_name)
        torch_npu.npu.manual_seed(0)
        func(self, *args, **kwargs)
        self.destroy_pg()

    return run
