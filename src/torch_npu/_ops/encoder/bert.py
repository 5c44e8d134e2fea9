"""BERT's self-attention in two ops: layer norm with the three projections, then the attention itself."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_npu._card.dtypes import FLOATS
from torch_npu._card.errors import Code
from torch_npu._core import dispatch
from torch_npu._ops.call import FusedCall
from torch_npu._ops.checks import broadcasts_to, limit_dtype, not_emulated, require, require_rank, require_shape
from torch_npu._ops.encoder.dropout import draw, dropped, require_mask, require_probability, softmax_gradient
from torch_npu._ops.encoder.multi_head import join_heads, split_heads
from torch_npu._ops.registry import fused
from torch_npu._ops.tensor.common import product

_TRANSPOSES = "the transposing flags"


class _Attention(FusedCall):
    query_layer: Tensor
    key_layer: Tensor
    value_layer: Tensor
    scale: float
    keep_prob: float
    query_transpose: bool
    key_transpose: bool
    bmm_score_transpose_a: bool = False
    bmm_score_transpose_b: bool = False
    value_transpose: bool
    dx_transpose: bool

    def score_shape(self) -> tuple[int, ...]:
        return *self.query_layer.shape[:3], self.query_layer.shape[2]

    def row_shape(self) -> tuple[int, int]:
        batch, heads, length, depth = self.query_layer.shape
        return batch * length, heads * depth

    def half_scale(self) -> float:
        return torch.tensor(self.scale, dtype=torch.float16).item()

    def check(self) -> None:
        q, text = self.query_layer, "query_layer must be at least 4-dimensional"
        require(q.dim() == 4, "query_layer", "have 4 dimensions", q.shape, upstream=text if q.dim() < 4 else "")
        limit_dtype("query_layer", q, [torch.float16])
        require_shape("key_layer", self.key_layer, q.shape)
        require_shape("value_layer", self.value_layer, q.shape)
        require_probability("keep_prob", self.keep_prob)
        if any(value for name, value in vars(self).items() if "_transpose" in name):
            not_emulated(_TRANSPOSES)


@fused(
    "npu_fused_attention_score_fwd(Tensor query_layer, Tensor key_layer, Tensor value_layer, Tensor attention_mask,"
    " Scalar scale, float keep_prob, bool query_transpose=False, bool key_transpose=False,"
    " bool bmm_score_transpose_a=False, bool bmm_score_transpose_b=False, bool value_transpose=False,"
    " bool dx_transpose=False) -> (Tensor, Tensor, Tensor)",
    differentiable=("query_layer", "key_layer", "value_layer"),
    backward=lambda grad, result1, result2, query_layer, key_layer, value_layer, scale, keep_prob: (
        torch.ops.npu.npu_fused_attention_score_backward(
            grad, result1, query_layer, key_layer, value_layer, result2, scale, keep_prob
        )
    ),
    missing=(_TRANSPOSES,),
    random=True,
)
class AttentionScore(_Attention):
    attention_mask: Tensor

    def check(self) -> None:
        super().check()
        shape, scores = self.attention_mask.shape, self.score_shape()
        require(broadcasts_to(shape, scores), "attention_mask", f"broadcast to {list(scores)}", shape)

    def shapes(self) -> Any:
        empty = self.query_layer.new_empty
        softmax = empty(self.score_shape())
        return empty(self.row_shape()), softmax, empty(softmax.numel(), dtype=torch.uint8)

    def compute(self) -> Any:
        scores = product(self.query_layer.float(), self.key_layer.mT).mul_(self.half_scale()).add_(self.attention_mask)
        softmax, dtype = scores.softmax(-1), self.query_layer.dtype
        mask = draw(softmax.new_empty(softmax.numel(), dtype=torch.uint8), self.keep_prob)
        context = join_heads(product(dropped(softmax, mask, self.keep_prob), self.value_layer))
        return context.to(dtype), softmax.to(dtype), mask


@fused(
    "npu_fused_attention_score(Tensor query_layer, Tensor key_layer, Tensor value_layer, Tensor attention_mask,"
    " Scalar scale, float keep_prob, bool query_transpose=False, bool key_transpose=False,"
    " bool bmm_score_transpose_a=False, bool bmm_score_transpose_b=False, bool value_transpose=False,"
    " bool dx_transpose=False) -> Tensor",
    missing=(_TRANSPOSES,),
    random=True,
)
class AttentionContext(AttentionScore):
    def shapes(self) -> Tensor:
        return self.query_layer.new_empty(self.row_shape())

    def compute(self) -> Tensor:
        return super().compute()[0]


# The gradient needs the softmax and the mask, which only the inner op returns.
dispatch.register_autograd_kernel(
    "npu::npu_fused_attention_score", lambda run, *args: torch.ops.npu.npu_fused_attention_score_fwd(*args)[0]
)


@fused(
    "npu_fused_attention_score_backward(Tensor grad_output, Tensor softmax_output, Tensor query_layer,"
    " Tensor key_layer, Tensor value_layer, Tensor mask, Scalar scale, float keep_prob, bool query_transpose=False,"
    " bool key_transpose=False, bool value_transpose=False, bool dx_transpose=False) -> (Tensor, Tensor, Tensor)",
    missing=(_TRANSPOSES,),
)
class AttentionScoreBackward(_Attention):
    grad_output: Tensor
    softmax_output: Tensor
    mask: Tensor

    def check(self) -> None:
        super().check()
        grad = self.grad_output
        require(grad.numel() == self.query_layer.numel(), "grad_output", "have the result's shape", grad.shape)
        require_shape("softmax_output", self.softmax_output, self.score_shape())
        require_mask(self.mask, self.softmax_output.numel())

    def shapes(self) -> tuple[Tensor, ...]:
        return tuple(self.grad_output.new_empty(self.query_layer.shape) for _ in range(3))

    def compute(self) -> tuple[Tensor, ...]:
        dy, softmax = split_heads(self.grad_output.float(), self.query_layer.shape), self.softmax_output.float()
        dweights = dropped(product(dy, self.value_layer.mT), self.mask, self.keep_prob)
        dscores = softmax_gradient(dweights, softmax).mul_(self.half_scale())
        dv = product(dropped(softmax, self.mask, self.keep_prob).mT, dy)
        gradients = product(dscores, self.key_layer), product(dscores.mT, self.query_layer), dv
        return tuple(gradient.to(self.grad_output.dtype) for gradient in gradients)


@fused(
    "npu_fused_attention_score_grad(Tensor grad_output, Tensor softmax_output, Tensor query_layer, Tensor key_layer,"
    " Tensor value_layer, Tensor mask, Scalar scale, float keep_prob, bool query_transpose=False,"
    " bool key_transpose=False, bool value_transpose=False, bool dx_transpose=False) -> (Tensor, Tensor, Tensor)",
    missing=(_TRANSPOSES,),
)
class AttentionScoreGrad(AttentionScoreBackward):
    """The same gradients, with the heads joined."""

    def shapes(self) -> tuple[Tensor, ...]:
        return tuple(self.grad_output.new_empty(self.grad_output.shape) for _ in range(3))

    def compute(self) -> tuple[Tensor, ...]:
        return tuple(join_heads(gradient).view(self.grad_output.shape) for gradient in super().compute())


@fused(
    "npu_fused_attention_layernorm_qkv_fwd(Tensor x, Tensor kernel_query, Tensor kernel_key, Tensor kernel_value,"
    " Tensor gamma, Tensor beta, Tensor? bias_query=None, Tensor? bias_key=None, Tensor? bias_value=None,"
    " int seq_len=128, int num_heads=12, float eps=1e-05) -> Tensor[]"
)
def npu_fused_attention_layernorm_qkv_fwd(
    x: Tensor,
    kernel_query: Tensor,
    kernel_key: Tensor,
    kernel_value: Tensor,
    gamma: Tensor,
    beta: Tensor,
    bias_query: Tensor | None,
    bias_key: Tensor | None,
    bias_value: Tensor | None,
    seq_len: int,
    num_heads: int,
    eps: float,
) -> list[Tensor]:
    """The norm, the heads of its three projections, and each row's mean and variance. A kernel is [in, out]."""
    sizes, text = [seq_len, num_heads], "seq_len and num_heads cannot be equal to 0."
    require(min(sizes) > 0, "seq_len and num_heads", "be positive", sizes, Code.VALUE, upstream=text)
    require_rank("x", x, 2)
    limit_dtype("x", x, FLOATS)
    rows, width = x.shape
    require(rows % seq_len == 0 and width % num_heads == 0, "x's sizes", f"be multiples of {sizes}", x.shape)
    require_shape("gamma", gamma, (width,))
    require_shape("beta", beta, (width,))
    norm = F.layer_norm(x.float(), (width,), gamma.float(), beta.float(), eps).to(x.dtype)
    heads = []
    for kernel, bias in ((kernel_query, bias_query), (kernel_key, bias_key), (kernel_value, bias_value)):
        require_shape("each kernel", kernel, (width, width))
        require_shape("each bias", bias, (width,))
        shape = rows // seq_len, num_heads, seq_len, width // num_heads
        heads.append(split_heads(product(norm.float(), kernel, bias), shape).to(kernel.dtype))
    variance, mean = torch.var_mean(x.float(), 1, correction=0)
    return [norm, *heads, mean.to(kernel_query.dtype), variance.to(kernel_query.dtype)]


@fused(
    "npu_fused_attention_qkv_grad(Tensor grad_output_query, Tensor grad_output_key, Tensor grad_output_value,"
    " Tensor query_kernel, Tensor key_kernel, Tensor value_kernel, Tensor hidden_states, Tensor grad_output_ln)"
    " -> Tensor[]"
)
def npu_fused_attention_qkv_grad(*tensors: Tensor) -> list[Tensor]:
    """The gradients of the hidden states, with `grad_output_ln` added; of the three kernels; and of their biases."""
    grads, kernels, (x, dx) = tensors[:3], tensors[3:6], tensors[6:]
    require_rank("hidden_states", x, 2)
    require_shape("grad_output_ln", dx, x.shape)
    dkernels, dbiases = [], []
    for grad, kernel in zip(grads, kernels, strict=True):
        require_shape("each gradient", grad, x.shape)
        require_shape("each kernel", kernel, (x.shape[1], x.shape[1]))
        dx = dx + product(grad.float(), kernel.t())
        dkernels.append(product(x.float().t(), grad).to(kernel.dtype))
        dbiases.append(grad.float().sum(0).to(kernel.dtype))
    return [dx.to(x.dtype), *dkernels, *dbiases]
