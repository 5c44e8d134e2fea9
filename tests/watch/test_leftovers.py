import pytest
import torch

from tests.findings import found, reporting
from tests.tensors import npu
from torch_npu._card import runtime
from torch_npu._watch import journaling


@pytest.mark.parametrize(("device_type", "is_found"), [("cuda", True), ("npu", False)])
def test_custom_fwd_for_another_device(device_type, is_found):
    x = npu(2, dtype=torch.float16)
    with reporting() as report:

        class Twice(torch.autograd.Function):
            @staticmethod
            @torch.amp.custom_fwd(device_type=device_type, cast_inputs=torch.float32)
            def forward(ctx, x):
                return x * 2

        Twice.apply(x)
        with torch.autocast("npu"):
            result = Twice.apply(x)
    assert [entry["code"] for entry in found(report, "difference")] == ["result = Twice.apply(x)"] * is_found
    assert (result.dtype is torch.float16) == is_found


@pytest.mark.filterwarnings("ignore:(?s).*autocast")
@pytest.mark.parametrize(("chip", "is_found"), [("310P", True), ("A2", False)])
def test_bfloat16_autocast(chip, is_found):
    with runtime.emulating(chip), reporting() as report:
        torch.autocast("npu", torch.bfloat16, enabled=False), torch.autocast("npu", torch.float16)
        with torch.autocast("npu", dtype=torch.bfloat16):
            result = npu(2, 2) @ npu(2, 2)
    assert [entry["count"] for entry in found(report, "difference")] == [1] * is_found
    assert (result.dtype is torch.float32) == is_found


def test_inductor():
    def square(x):
        with torch.autocast("npu"):
            return x @ x

    x = npu(2, 2)
    with reporting() as report:
        result = torch.compile(square, fullgraph=True)(x)
    [entry] = found(report, "difference")
    assert "triton-ascend" in entry["message"] and entry["code"].startswith("result = torch.compile")
    assert result.dtype is torch.float16


@pytest.mark.skipif(torch.version.cuda is not None, reason="a CUDA build has these calls")
@pytest.mark.parametrize(
    "call", [lambda: torch.cuda.nvtx.range_push("step"), lambda: torch.cuda.get_device_capability()]
)
def test_a_call_that_needs_cuda_is_refused(call):
    with reporting() as report:
        with pytest.raises((RuntimeError, AssertionError)) as raised:
            call()
        journaling._current.record_stop(raised.value)
    [entry] = found(report, "refused")
    assert entry["stopped"] and entry["fix"] and "lambda" in entry["code"] and not report["errors"]
