"""A reshape and a permutation in one op."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from torch_npu._ops.checks import require
from torch_npu._ops.registry import fused
from torch_npu._ops.tensor.common import copy_of


def _require_permutation(perm: Sequence[int], rank: int) -> None:
    require(sorted(perm) == list(range(rank)), "perm", f"be a permutation of {rank} dimensions", list(perm))


@fused(
    "npu_confusion_transpose(Tensor self, int[] perm, int[] shape, bool transpose_first) -> Tensor",
    differentiable=("self",),
    backward=lambda grad, self, perm, transpose_first: torch.ops.npu.npu_confusion_transpose_backward(
        grad, perm, self.shape, not transpose_first
    ),
)
def npu_confusion_transpose(x: Tensor, perm: Sequence[int], shape: Sequence[int], transpose_first: bool) -> Tensor:
    _require_permutation(perm, x.dim() if transpose_first else len(shape))
    fits = all(size >= 0 for size in shape) and math.prod(shape) == x.numel()
    require(fits, "shape", f"hold the {x.numel()} elements of the input", list(shape))
    y = x.permute(list(perm)).reshape(shape) if transpose_first else x.reshape(shape).permute(list(perm))
    return copy_of(y)


@fused(
    "npu_confusion_transpose_backward(Tensor grad, int[] perm, SymInt[] shape, bool transpose_first) -> Tensor",
)
def npu_confusion_transpose_backward(
    grad: Tensor, perm: Sequence[int], shape: Sequence[int], transpose_first: bool
) -> Tensor:
    """`perm` is the forward op's, `shape` is its input's, and `transpose_first` is the opposite of its own."""
    _require_permutation(perm, grad.dim() if transpose_first else len(shape))
    inverse = sorted(range(len(perm)), key=perm.__getitem__)
    return npu_confusion_transpose(
        grad, inverse, shape if transpose_first else [shape[d] for d in perm], transpose_first
    )
