"""One bit for each element, the first of eight in the lowest bit of a byte."""

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_npu._card.units import ceil_div, round_up
from torch_npu._ops.checks import limit, limit_dtype, require, require_rank
from torch_npu._ops.registry import fused

_SIGNED = (torch.float16, torch.float32)


def mask_bytes(count: int) -> int:
    """The card pads a dropout mask to 128 bits."""
    return round_up(count, 128) // 8


def pack_bits(flags: Tensor, length: int) -> Tensor:
    """`length` bytes, padded with zero bits."""
    padded = F.pad(flags.reshape(-1).to(torch.uint8), (0, 8 * length - flags.numel()))
    return (padded.view(length, 8) << _places(flags)).sum(1, dtype=torch.uint8)


def unpack_bits(packed: Tensor) -> Tensor:
    return ((packed.reshape(-1, 1) >> _places(packed)) & 1).view(-1).bool()


def _places(like: Tensor) -> Tensor:
    return torch.arange(8, dtype=torch.uint8, device=like.device)


@fused("npu_sign_bits_pack(Tensor self, int size) -> Tensor", differentiable=())
def npu_sign_bits_pack(x: Tensor, size: int) -> Tensor:
    require_rank("input", x, 1)
    limit_dtype("input", x, _SIGNED)
    length = ceil_div(x.shape[0], 8)
    require(size > 0 and length % size == 0, "size", f"divide the {length} packed bytes", size)
    return pack_bits(~(x < 0), length).view(size, length // size)


@fused("npu_sign_bits_unpack(Tensor input, int size, ScalarType dtype) -> Tensor", differentiable=())
def npu_sign_bits_unpack(packed: Tensor, size: int, dtype: torch.dtype) -> Tensor:
    require_rank("input", packed, 1)
    require(packed.dtype == torch.uint8, "input", "have dtype uint8", packed.dtype)
    limit(dtype in _SIGNED, "dtype", "be float16 or float32", dtype)
    length = 8 * packed.shape[0]
    require(size > 0 and length % size == 0, "size", f"divide the {length} unpacked elements", size)
    return (unpack_bits(packed).to(dtype) * 2 - 1).view(size, length // size)
