"""Ops on compressed data, which are refused with a reason."""

import pytest
import torch

import torch_npu


def test_hans_says_why_it_is_refused():
    with pytest.raises(NotImplementedError, match="compressed format"):
        torch_npu.npu_hans_encode(torch.ones(64, device="npu"))


def test_the_compressed_matmul_says_why_it_refuses():
    with pytest.raises(NotImplementedError, match="nothing public defines"):
        torch_npu.npu_matmul_compress_dequant()
