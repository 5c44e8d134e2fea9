"""The gradient of `repeat_interleave` in half precision. PyTorch's rounds after each repeat, if those are a tensor.

Upstream sums a single count's with `sum`, and several counts' in one kernel: see its
op_plugin/ops/opapi/RepeatInterleaveBackwardKernelOpApi.cpp.
"""

from typing import Any

import torch
from torch import Tensor

from torch_npu._card.dtypes import HALF
from torch_npu._core.dispatch import find_op, register_kernel

_OP = "aten::repeat_interleave.self_Tensor"


def _repeat_interleave(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    repeat = find_op(_OP).decompose
    if x.dtype in HALF and x.requires_grad and torch.is_grad_enabled():
        return repeat(x.float(), *args, **kwargs).to(x.dtype)
    return repeat(x, *args, **kwargs)


register_kernel(_OP, _repeat_interleave, above_autograd=True)
