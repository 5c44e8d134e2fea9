from pathlib import Path

import pytest
import torch

from tests.loopback import LOOPBACK
from tests.process import run_python
from torch_npu.contrib._renaming import as_hccl, as_npu

RUN_ALL = f"import runpy; runpy.run_path({str(Path(__file__).with_name('transferred.py'))!r})['run_all']()"


def test_the_variable_redirects_a_program():
    assert "13 passed" in run_python(RUN_ALL, TORCH_TRANSFER_TO_NPU=" 1", **LOOPBACK).stdout


def test_the_import_redirects_a_program_that_has_loaded_dynamo():
    late = "import torch._dynamo; torch.compile(lambda x: x + 1, backend='eager')(torch.ones(1))"
    code = f"{late}; from torch_npu.contrib import transfer_to_npu; {RUN_ALL}"
    assert "13 passed" in run_python(code, **LOOPBACK).stdout


def test_a_bad_variable_is_named():
    result = run_python("import torch_npu", check=False, TORCH_TRANSFER_TO_NPU="yes")
    assert result.stderr.splitlines()[-1].startswith("ValueError: Invalid value for TORCH_TRANSFER_TO_NPU: yes")


@pytest.mark.parametrize("value", ["cpu", "barracuda", "cuda_weights.pt", torch.device("meta"), 0, None])
def test_other_values_are_left_alone(value):
    assert as_npu(value) is value


def test_backends_by_device():
    assert as_hccl("cpu:gloo,cuda:nccl") == "cpu:gloo,npu:hccl"
