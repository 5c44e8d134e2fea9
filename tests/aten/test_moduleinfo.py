"""PyTorch's ModuleInfo database: each module on the npu against the same module on the CPU."""

import copy
import functools

import pytest
import torch
from torch.testing._internal.common_modules import module_db

import torch_npu
from tests.aten.databases import (
    assert_matches,
    assert_same_kind,
    copy_to,
    draws_random_numbers,
    gradients,
    sample_of,
)
from tests.tensors import HALVES

pytestmark = pytest.mark.filterwarnings("ignore")


def cases():
    for info in module_db:
        for dtype in (torch.float32, *HALVES):
            for training in (True, False) if info.train_and_eval_differ else (True,):
                name = f"{info.name}-{str(dtype).removeprefix('torch.')}"
                yield pytest.param(info, dtype, training, id=name + ("" if training else "-eval"))


def check(info, sample, dtype, training):
    """False if the CPU cannot run this sample."""
    args, kwargs = copy_to((sample.constructor_input.args, sample.constructor_input.kwargs), "cpu")
    original = info.module_cls(*args, **kwargs).to(dtype).train(training)
    inputs = (sample.forward_input.args, sample.forward_input.kwargs)

    @functools.cache
    def run(device, widen=False):
        module = copy.deepcopy(original).to(device, torch.float32 if widen else dtype)
        args, kwargs = copy_to(inputs, device, widen)
        with torch.set_grad_enabled(training):
            results = module(*args, **kwargs)
        return results, gradients(results, (args, kwargs, list(module.parameters()))), list(module.buffers())

    try:
        if info.is_lazy:
            args, kwargs = copy_to(inputs, "cpu")
            original(*args, **kwargs)
        expected = run("cpu")
    except RuntimeError:
        return False
    actual = run("npu")
    try:
        assert_matches(actual, expected, (lambda: run("cpu", True)) if dtype in HALVES else None)
    except AssertionError as error:
        if not draws_random_numbers(lambda: run.__wrapped__("cpu")):
            raise AssertionError(f"{original}, {sample.desc}") from error
        assert_same_kind(actual, expected)
    return True


@pytest.mark.parametrize(("info", "dtype", "training"), sample_of(cases(), 60))
def test_module_matches_the_cpu(info, dtype, training):
    with torch_npu.emu.rules("off"):
        samples = info.module_inputs_func(info, device="npu", dtype=dtype, requires_grad=training, training=training)
        checked = [check(info, sample, dtype, training) for sample in sample_of(samples, 4, 40)]
    if not any(checked):
        pytest.skip("no sample runs on the CPU")
