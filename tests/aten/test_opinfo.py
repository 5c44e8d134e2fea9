"""PyTorch's OpInfo database: each op on the npu against the same op on the CPU."""

import functools

import pytest
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_map_only

import torch_npu
from tests.aten.databases import (
    assert_matches,
    assert_same_kind,
    copy_to,
    draws_random_numbers,
    gradients,
    sample_of,
    tensors_in,
)
from tests.tensors import HALVES

pytestmark = pytest.mark.filterwarnings("ignore")

UNDEFINED_VALUES = {"empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"}
# In half precision these return their saved statistics in float32, as the card does.
WIDE_STATISTICS = {"_native_batch_norm_legit", "native_batch_norm", "native_layer_norm"}
EXPECTED_FAILURES = dict.fromkeys(("sparse.mm.reduce", "sparse.sampled_addmm"), "the CSR layout is not emulated")


def cases():
    for op in op_db:
        for dtype in (torch.float32, *HALVES, torch.int64):
            if dtype in op.supported_dtypes("cpu"):
                name = f"{op.full_name}-{str(dtype).removeprefix('torch.')}"
                reason = EXPECTED_FAILURES.get(op.full_name)
                yield pytest.param(
                    op,
                    dtype,
                    id=name,
                    marks=[pytest.mark.xfail(reason=reason, raises=NotImplementedError)] if reason else [],
                )


def call(function, arguments, **more):
    first, args, kwargs = arguments
    return function(first, *args, **kwargs, **more)


def forward_and_backward(op, sample, arguments):
    results = call(op, arguments)
    return results, gradients(sample.output_process_fn_grad(results), arguments)


def in_place(op, sample, arguments):
    with torch.no_grad():
        result = call(op.inplace_variant, arguments)
    assert not isinstance(result, torch.Tensor) or result is arguments[0]
    return arguments[0]


def with_out(op, sample, arguments):
    with torch.no_grad():
        out = tree_map_only(torch.Tensor, lambda x: x.new_empty(0), call(op, arguments))
        call(op, arguments, out=tuple(out) if isinstance(out, tuple) else out)
    return out


def check(form, op, sample, dtype):
    """False if the CPU cannot run this sample in this form."""

    @functools.cache
    def run(device, widen=False):
        return form(op, sample, copy_to((sample.input, sample.args, sample.kwargs), device, widen))

    try:
        expected = run("cpu")
    except Exception:
        return False
    actual = run("npu")
    if op.name in WIDE_STATISTICS:
        actual, expected = tree_map_only(torch.Tensor, lambda x: x.to(dtype), (actual, expected))
    try:
        assert_matches(actual, expected, (lambda: run("cpu", True)) if dtype in HALVES else None)
    except AssertionError as error:
        if op.name not in UNDEFINED_VALUES and not draws_random_numbers(lambda: run.__wrapped__("cpu")):
            raise AssertionError(f"{form.__name__} of {sample.summary()}") from error
        assert_same_kind(actual, expected)
    if (
        all(x.is_npu for x in tensors_in(sample.input))
        and tensors_in(sample.input)
        and op.name != "to"
        and "device" not in sample.kwargs
    ):
        assert all(x.is_npu for x in tensors_in(actual[0] if form is forward_and_backward else actual))
    return True


@pytest.mark.parametrize(("op", "dtype"), sample_of(cases(), 400))
def test_op_matches_the_cpu(op, dtype):
    is_differentiable = (
        op.supports_autograd and dtype in op.supported_backward_dtypes("cpu") and dtype.is_floating_point
    )
    forms = [forward_and_backward, *[in_place] * bool(op.inplace_variant), *[with_out] * op.supports_out]
    # The rules have their own tests. Here the card must compute whatever the CPU does.
    with torch_npu.emu.rules("off"):
        samples = sample_of(op.sample_inputs("npu", dtype, requires_grad=is_differentiable), 5, 40)
        checked = [check(form, op, sample, dtype) for sample in samples for form in forms]
    if not any(checked):
        pytest.skip("no sample runs on the CPU")
