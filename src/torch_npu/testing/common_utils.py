"""Inputs and skip conditions for tests written for Ascend."""

import contextlib
import functools
import itertools
import os
import unittest
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

import torch_npu

_Test = Callable[..., Any]
_Pair = tuple[torch.Tensor, torch.Tensor]


def get_npu_device() -> str:
    """The device that `SET_NPU_DEVICE` names, or the first."""
    return f"npu:{os.environ.get('SET_NPU_DEVICE', '0').strip()}"


def set_npu_device() -> str:
    device = get_npu_device()
    torch_npu.npu.set_device(device)
    return device


@contextlib.contextmanager
def freeze_rng_state() -> Iterator[None]:
    """Restores the CPU generator afterwards."""
    with torch.random.fork_rng(devices=[]):
        yield


def iter_indices(tensor: torch.Tensor) -> Iterable[Any]:
    if tensor.dim() < 2:
        return range(len(tensor) if tensor.dim() else 0)
    return itertools.product(*map(range, tensor.shape))


def is_iterable(obj: Any) -> bool:
    return bool(np.iterable(obj))


def create_common_tensor(item: Sequence[Any], minValue: float, maxValue: float, device: Any = None) -> _Pair:
    """The same uniform values on the CPU and on the device. `item` is a numpy dtype, a format (or -1) and a shape."""
    dtype, npu_format, shape = item[:3]
    return _on_both(np.random.uniform(minValue, maxValue, shape).astype(dtype), npu_format, device)


def create_dtype_tensor(
    shape: Sequence[int],
    dtype: torch.dtype,
    npu_format: int = -1,
    min_value: int = -5,
    max_value: int = 5,
    no_zero: bool = False,
    device: Any = None,
) -> _Pair:
    """As `create_common_tensor`. Any dtype but bool, float16 and float32 gives int32; only floats take the format."""
    floats = {torch.float16: np.float16, torch.float32: np.float32}
    values: np.ndarray
    if dtype in floats:
        values = np.random.uniform(min_value, max_value, shape).astype(floats[dtype])
    elif dtype == torch.bool:
        values = np.random.randint(0, 2, shape).astype(bool)
    else:
        values = np.random.randint(min_value, max_value + 1, shape).astype(np.int32)
    if no_zero:
        values[values == 0] = 1
    return _on_both(values, npu_format if dtype in floats else -1, device)


def test_2args_broadcast(fn: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]) -> list[list[np.ndarray]]:
    """The CPU's and the device's result of `fn`, for two ways of broadcasting its second argument."""
    results = []
    for other_shape in ((1, 1, 1), (4, 5)):
        pairs = [_on_both(np.random.rand(*shape).astype(np.float32), -1, None) for shape in ((2, 3, 4, 5), other_shape)]
        results.append([fn(*operands).cpu().numpy() for operands in zip(*pairs, strict=True)])
    return results


# Its name is upstream's; it is not a test.
test_2args_broadcast.__test__ = False  # type: ignore[attr-defined]


def check_operators_in_prof(
    expected_operators: Iterable[str], prof: Any, unexpected_operators: Iterable[str] | None = None
) -> bool:
    """Whether the profile holds all of the expected operators and none of the unexpected."""
    seen = {event.key.replace("cached_", "") for event in prof.key_averages()}
    return seen.issuperset(expected_operators) and seen.isdisjoint(unexpected_operators or ())


class SupportedDevices:
    """Skips the test on other chips. A chip goes by the start of its name: Ascend910B, Ascend910_93, Ascend950."""

    def __init__(self, supported_devices: list[str]) -> None:
        self.supported_devices = supported_devices

    def __call__(self, fn: _Test) -> _Test:
        return _skipping(fn, self._reason)

    def _reason(self) -> str | None:
        name = torch_npu.npu.get_device_name(0)
        length = 12 if name.startswith("Ascend910_") else 10
        key = "Ascend950" if name.startswith("Ascend950") else name[:length]
        if key in self.supported_devices:
            return None
        return f"Only run on {self.supported_devices!r}, current device is {key}."


class SkipIfNotGteCANNVersion:
    def __init__(self, base_version: str, module: str = "CANN") -> None:
        self.base_version = base_version
        self.module = module

    def __call__(self, fn: _Test) -> _Test:
        return _skipping(fn, self._reason)

    def _reason(self) -> str | None:
        if torch_npu.npu.utils._is_gte_cann_version(self.base_version, module=self.module):
            return None
        return f"needs {self.module} {self.base_version}, not {torch_npu.utils.get_cann_version(self.module)}"


class SkipIfNoLapack:
    def __call__(self, fn: _Test) -> _Test:
        return unittest.skipUnless(torch._C.has_lapack, "this PyTorch has no LAPACK")(fn)


def _skipping(test: _Test, reason_to_skip: Callable[[], str | None]) -> _Test:
    """Decides when the test runs, so that collecting it does not fix the chip."""

    @functools.wraps(test)
    def run(*args: Any, **kwargs: Any) -> Any:
        if reason := reason_to_skip():
            raise unittest.SkipTest(reason)
        return test(*args, **kwargs)

    return run


def _on_both(values: np.ndarray, npu_format: int, device: Any) -> _Pair:
    on_host = torch.from_numpy(values)
    on_device = on_host.to(get_npu_device() if device is None else device)
    return on_host, on_device if npu_format == -1 else torch.ops.npu.npu_format_cast(on_device, npu_format)
