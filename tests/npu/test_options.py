import pytest
import torch

from torch_npu._card import options, runtime
from torch_npu.npu import _tuning

npu = torch.npu


@pytest.fixture(autouse=True)
def no_options_set(monkeypatch):
    monkeypatch.setattr(options, "_values", {})


@pytest.mark.parametrize(
    ("chip", "default", "when_set"), [("A2", False, True), ("310P", True, True), ("950", False, False)]
)
def test_formats_and_jit_depend_on_the_chip(chip, default, when_set):
    with runtime.emulating(chip):
        assert (options.allow_internal_format(), not npu.is_jit_compile_false()) == (default, default)
        npu.config.allow_internal_format = True
        npu.set_compile_mode(jit_compile=True)
        assert (options.allow_internal_format(), not npu.is_jit_compile_false()) == (when_set, when_set)


def test_hf32():
    assert (npu.matmul.allow_hf32, npu.conv.allow_hf32, npu.aclnn.allow_hf32) == (False, True, True)
    npu.matmul.allow_hf32, npu.aclnn.allow_hf32 = True, False
    with npu.aclnn.flags():
        assert npu.conv.allow_hf32
    assert (npu.matmul.allow_hf32, npu.conv.allow_hf32) == (True, False)
    with pytest.raises(TypeError, match="must be a bool"):
        npu.conv.allow_hf32 = "no"


@pytest.mark.parametrize(
    ("option", "error"),
    [
        ({"ACL_AICORE_NUM": 33}, ValueError),
        ({"FAST": 1}, RuntimeError),
        ({"mdldumpswitch": "enable"}, NotImplementedError),
    ],
)
def test_one_bad_option_sets_none(option, error):
    with pytest.raises(error, match=next(iter(option))):
        npu.set_option({"jitCompile": "enable"} | option)
    assert npu.is_jit_compile_false()


def test_the_program_overrides_the_environment(monkeypatch):
    monkeypatch.setenv("TORCH_NPU_USE_COMPATIBLE_IMPL", "1 ")
    assert npu.are_compatible_impl_enabled()
    npu.use_compatible_impl(False)
    assert not npu.are_compatible_impl_enabled()


def test_core_limits(monkeypatch):
    monkeypatch.setattr(_tuning, "_device_limits", {})
    with pytest.raises(RuntimeError, match="at most 20"):
        npu.set_device_limit(0, cube_num=21)
    npu.set_device_limit(0, cube_num=12)
    stream = npu.Stream()
    npu.set_stream_limit(stream, vector_num=8)
    assert npu.get_stream_limit(stream) == {"cube_core_num": 12, "vector_core_num": 8}
    npu.reset_stream_limit(stream)
    assert npu.get_stream_limit(stream) == {"cube_core_num": 12, "vector_core_num": 40}
    with pytest.raises(RuntimeError, match="once"):
        npu.set_device_limit(1, cube_num=12)


def test_determinism_covers_a_region_both_ways():
    seen = []
    x = torch.ones(2, device="npu", requires_grad=True)
    inside = npu.enable_deterministic_with_backward(x) * 2
    inside.register_hook(lambda _: seen.append(npu._get_deterministic_level()))
    seen.append(npu._get_deterministic_level())
    loss = npu.disable_deterministic_with_backward(inside).sum()
    seen.append(npu._get_deterministic_level())
    loss.backward()
    assert [*seen, npu._get_deterministic_level()] == [1, 0, 1, 0] and x.grad.tolist() == [2, 2]
