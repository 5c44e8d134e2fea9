"""Upstream's names that other projects use outside its main packages."""

import gc
from unittest import mock

import pytest
import torch

import torch_npu
from tests.process import run_python


def test_swapped_tensors_take_no_device_memory():
    before = torch.npu.memory_allocated(1)
    view = torch_npu.empty_with_swapped_memory([1024, 1024], dtype=torch.float16, device="npu:1").fill_(3)[1:]
    gc.collect()
    assert (view.device, view.dtype, torch.npu.memory_allocated(1)) == (torch.device("npu:1"), torch.float16, before)
    assert torch.ones_like(view).mul_(view).eq(3).all()
    assert torch_npu.empty_with_swapped_memory([0, 2]).shape == (0, 2)
    with pytest.raises(ValueError, match="Expected a npu device"):
        torch_npu.empty_with_swapped_memory([1], device="cpu")


def test_private_names_that_projects_use():
    side, before = torch.npu.Stream(), torch.npu.current_stream()
    torch_npu._C._npu_setStream(stream_id=side.stream_id, device_index=side.device_index, device_type=side.device_type)
    now = torch.npu.current_stream()
    torch.npu.set_stream(before)
    assert now == side != before
    assert torch.qint8 in torch_npu.unsupported_dtype and torch.int8 not in torch_npu.unsupported_dtype


def test_a_mock_stream_can_be_entered_while_the_setter_is_replaced():
    with mock.patch("torch_npu._C._npu_setStream") as setter, torch.npu.stream(stream := mock.MagicMock()):
        setter.assert_called_once_with(stream.stream_id, stream.device_index, stream.device_type)


def test_lazy_packages_and_borrowed_helpers(tmp_path):
    run_python(f"""
        import sys, torch, torch_npu
        assert not {{"torch_npu.optim", "torch_npu.profiler", "torch_npu.contrib", "torch._dynamo"}} & set(sys.modules)
        assert torch_npu.optim.NpuFusedAdamW and not hasattr(torch_npu, "nothing")

        import torch_npu._inductor
        from torch_npu.dynamo.trace_rule import torch_non_c_binding_in_graph_functions_npu
        from torch_npu._init.patches.monkey_patches import _apply_patches
        from torch_npu.op_plugin.atb._atb_ops import _register_atb_extensions
        from torch_npu.utils.profiler import Profile

        moves = torch.nn.Module.to
        torch_npu._apply_all_patches()
        assert torch.nn.Module.to is moves

        kinds = torch_npu.profiler.ProfilerActivity
        _apply_patches([
            ["profiler.profile", torch_npu.profiler.profile],
            ["profiler.ProfilerActivity.CUDA", kinds.NPU],
            ["profiler.ProfilerActivity.CPU", kinds.CPU],
        ])
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            torch.ones(2, device="npu").neg()
        profile.export_chrome_trace("{tmp_path}/patched.json")

        for step in (1, 2, 3):
            Profile(start_step=2, save_path="{tmp_path}", profile_type="ASCEND_PROFILER").start()
            torch.ones(2, device="npu").cos()
            Profile().end()
        raise AssertionError("the second step ends the program")
    """)
    assert "aten::neg" in (tmp_path / "patched.json").read_text()
    (table,) = tmp_path.glob("*/*/operator_details.csv")
    assert table.read_text().count("aten::cos") == 1
