"""BERT's self-attention, with heads of 64 features. A kernel is [in, out]."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_npu._card.formats import Format
from torch_npu._ops.encoder.multi_head import split_heads
from torch_npu.contrib._errors import deprecated, expect

__all__ = ["npu_fused_attention", "npu_fused_attention_with_layernorm"]

_HEAD = 64
_WIDTHS = (768, 1024)
_has_checked = False


def _is_format_matched(tensors: Sequence[Tensor]) -> bool:
    """The states, the mask and the kernels, then the biases and the norm's parameters."""
    formats = [torch.ops.npu.get_npu_format(tensor) for tensor in tensors]
    return formats == [Format.FRACTAL_NZ] * 5 + [Format.ND] * (len(tensors) - 5)


def _check_compatibility_once(states: Tensor, mask: Tensor, *parameters: Tensor) -> None:
    """As on the card, only a process's first call is checked."""
    global _has_checked
    if _has_checked:
        return
    _has_checked = True
    for what, holds in {
        "format": _is_format_matched([states, mask, *parameters]),
        "shape of hidden_states": states.dim() == 2 and len(states) % 32 == 0 and states.shape[1] in _WIDTHS,
        "shape of attention_mask": mask.dim() == 4 and mask.shape[1:3] == (1, mask.shape[3]),
        "shape of kernel": all(len(kernel) in _WIDTHS for kernel in parameters[:3]),
    }.items():
        expect(holds, f"fused attention check compatibility failed, {what} not matches", RuntimeError)


def _attend(states: Tensor, mask: Tensor, parameters: Sequence[Tensor], scale: float, keep_prob: float) -> Tensor:
    shape = len(mask), states.shape[1] // _HEAD, len(states) // len(mask), _HEAD
    pairs = zip(parameters[:3], parameters[3:], strict=True)
    heads = (split_heads(torch.ops.npu.npu_linear(states, kernel.t(), bias), shape) for kernel, bias in pairs)
    return torch.ops.npu.npu_fused_attention_score(*heads, mask, scale, keep_prob)


def npu_fused_attention(
    hidden_states: Tensor,
    attention_mask: Tensor,
    query_kernel: Tensor,
    key_kernel: Tensor,
    value_kernel: Tensor,
    query_bias: Tensor,
    key_bias: Tensor,
    value_bias: Tensor,
    scale: float = 1,
    keep_prob: float = 0,
) -> Tensor:
    """The context of each of the rows [batch * length, width]. The default `keep_prob` drops everything."""
    parameters = query_kernel, key_kernel, value_kernel, query_bias, key_bias, value_bias
    _check_compatibility_once(hidden_states, attention_mask, *parameters)
    return _attend(hidden_states, attention_mask, parameters, scale, keep_prob)


def npu_fused_attention_with_layernorm(
    hidden_states: Tensor,
    attention_mask: Tensor,
    query_kernel: Tensor,
    key_kernel: Tensor,
    value_kernel: Tensor,
    query_bias: Tensor,
    key_bias: Tensor,
    value_bias: Tensor,
    gamma: Tensor,
    beta: Tensor,
    scale: float = 1,
    keep_prob: float = 0,
) -> tuple[Tensor, Tensor]:
    """`npu_fused_attention` of the normalised states, and those states."""
    deprecated("npu_fused_attention_with_layernorm", "torch_npu.npu_fusion_attention and torch.nn.LayerNorm")
    parameters = query_kernel, key_kernel, value_kernel, query_bias, key_bias, value_bias
    _check_compatibility_once(hidden_states, attention_mask, *parameters, gamma, beta)
    norm = F.layer_norm(hidden_states, gamma.shape, gamma, beta)
    return _attend(norm, attention_mask, parameters, scale, keep_prob), norm
