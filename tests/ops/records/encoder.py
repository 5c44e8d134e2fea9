"""The ops for BERT and fairseq. Here dropout keeps all, or is given its mask; test_older_ops.py lets it draw."""

import torch
import torch.nn.functional as F

from tests.ops.record import Call, simple
from tests.ops.records.sign_bits import bits
from tests.tensors import ones, pullback

BAD_P = "dropout probability has to be between 0 and 1"
# Multi-head attention rounds each step to float16, and its weights' gradients reach 50.
ROUNDED_STEPS = {"rtol": 4e-3, "atol": 3e-2}


def flags(*shape):
    return torch.randint(2, shape, dtype=torch.uint8)


simple(
    "_dropout_with_byte_mask",
    lambda x, p: (x * (1 - p), torch.full(x.shape, 1 - p).byte()),
    lambda: [Call(torch.randn(2, 3), 0.0), Call(torch.randn(4).half(), 1.0)],
    (Call(ones(2), 1.5), BAD_P),
    (Call(flags(2), 0.5), "dropout only supports floating-point dtypes"),
)
simple(
    "_dropout_with_byte_mask_backward",
    lambda grad, mask, p: grad * mask / (1 - p),
    lambda: [Call(torch.randn(2, 3), flags(2, 3), 0.25)],
    (Call(ones(2), ones(2), 0.5), "mask should be torch.uint8 dtype"),
)
simple(
    "dropout_with_byte_mask",
    lambda x, p, train: x * (1 - p * train),
    lambda: [Call(torch.randn(2, 3), 1.0, True), Call(torch.randn(4), 0.5, False)],
    (Call(ones(2), -1, True), BAD_P),
)
simple(
    "npu_dropout_do_mask",
    lambda x, mask, p: (x * bits(mask)[: x.numel()].view(x.shape) / (1 - p), mask),
    lambda: [Call(torch.randn(3, 7), torch.randint(256, (16,)).byte(), 0.3)],
    (Call(ones(9), flags(1), 0.5), "a flag for each element"),
)
simple(
    "npu_dropout_gen_mask",
    lambda size, p, device: torch.full([32], 255 * (1 - p)).byte(),
    lambda: [Call([2, 128], p, device=torch.device("npu:1")) for p in (0.0, 1.0)],
    (Call([2], 2.0), BAD_P),
)


def add_softmax(x, x1, alpha, p, dim):
    """The gradient of `x1` is the result's own, as upstream's backward has it."""
    softmax = (x1.detach() + alpha * x).softmax(dim)
    return torch.ones(x.numel(), dtype=torch.uint8), softmax, softmax + (x1 - x1.detach())


def add_softmax_samples():
    # For a backward, opcheck adds every result to the first, which here holds integers.
    yield Call(*torch.randn(2, 4, 8, 128, 128), -2, 0.0, 3).forward_only()
    yield Call(*torch.randn(2, 4, 8, 128, 128), 0.5, 0.0, -1)


def add_softmax_gradients(grad, mask, softmax, alpha, p, dim):
    return alpha * pullback(lambda x: x.softmax(dim) * mask.view(x.shape) / (1 - p), [softmax.log()], grad)[0], grad


simple(
    "npu_dropout_with_add_softmax",
    add_softmax,
    add_softmax_samples,
    (Call(*ones(2, 4, 8, 2, 2), 1, 0.0, -1), "be 128, 256, 384 or 512"),
    (Call(*ones(2, 1, 1, 128, 128), 1, 0.0, -1), "a multiple of 32"),
    (Call(*ones(2, 1, 1, 2, 2), 1, 1.0, -1), "less than 1"),
)
simple(
    "npu_dropout_with_add_softmax_backward",
    add_softmax_gradients,
    lambda: [Call(torch.randn(2, 3, 4), flags(24), torch.randn(2, 3, 4).softmax(-1), 0.5, 0.2, -1)],
    (Call(ones(4), flags(3), ones(4), 1, 0.5, -1), "a flag for each element"),
)


def heads(rows, length, count):
    return rows.unflatten(0, (-1, length)).unflatten(2, (count, -1)).transpose(1, 2)


def rows_of(heads):
    return torch.cat([torch.cat(list(sequence), 1) for sequence in heads])


def multi_head(*args):
    """In float32, from and to float16."""
    y, mask, *steps = exact_multi_head(*(x.float() if getattr(x, "dtype", None) is torch.half else x for x in args))
    return y.half(), mask, *(step if index == 3 and args[-1] else step.half() for index, step in enumerate(steps))


def exact_multi_head(q, k, v, wq, wk, wv, added, wo, bq, bk, bv, bo, mask, count, depth, source, target, p, _):
    q = heads(F.linear(q, wq, bq), target, count) / depth**0.5
    k, v = heads(F.linear(k, wk, bk), source, count), heads(F.linear(v, wv, bv), source, count)
    softmax = (q @ k.mT + added).softmax(-1)
    mask = torch.full([softmax.numel() // 8], 255, dtype=torch.uint8) if mask is None else mask
    weights = softmax * bits(mask).view(softmax.shape) / (1 - p)
    context = rows_of(weights @ v)
    return F.linear(context, wo, bo), mask, q, k, v, softmax, weights, context


def multi_head_samples():
    inputs, (*weights, wo) = (torch.randn(32, 256), *torch.randn(2, 64, 256)), torch.randn(4, 256, 256) / 16
    start, sizes = [x.half() for x in (*inputs, *weights, torch.randn(2, 1, 16, 32), wo)], (16, 16, 32, 16)
    mask = torch.randint(256, (2048,)).byte()
    yield Call(*start, *torch.randn(4, 256).half(), mask, *sizes, 0.25, True).within(**ROUNDED_STEPS)
    yield Call(*start, *[None] * 5, *sizes, 0.0, False).within(**ROUNDED_STEPS)


def multi_head_backward_samples():
    args = next(multi_head_samples()).args
    y, mask, *saved = multi_head(*args)
    yield Call(*args[:6], *args[7:12], *saved, torch.randn_like(y), mask, *args[13:]).within(**ROUNDED_STEPS)


def multi_head_gradients(*args):
    (q, k, _, softmax, _, _, grad), inputs = args[11:18], args[:11]
    added = softmax.log() - q.float() @ k.float().mT
    found = pullback(lambda *x: multi_head(*x[:6], added, *x[6:], *args[18:])[0], inputs, grad)
    return *found[3:7], *found[:3], *(bias[None] for bias in found[7:])


simple(
    "npu_multi_head_attention",
    multi_head,
    multi_head_samples,
    (Call(*[ones(2, 2)] * 8, *[None] * 5, 1, 2, 2, 2, 0.0, True), "should align to 16"),
    (Call(*[ones(2, 2)] * 8, *[None] * 5, 16, 16, 0, 16, 0.0, True), "should not equal zero"),
    (Call(*[ones(2, 2)] * 8, *[None] * 5, 16, 16, 16, 16, 0.0, True), "query must have dtype float16"),
)
simple(
    "npu_multi_head_attention_backward",
    multi_head_gradients,
    multi_head_backward_samples,
    (Call(*[ones(2, 2).half()] * 19, 16, 16, 16, 16, 0.0, True), "query must have shape"),
)


def attention(q, k, v, added, scale, keep, mask=None):
    softmax = (q.double() @ k.double().mT * scale + added).softmax(-1)
    mask = torch.ones(softmax.numel(), dtype=torch.uint8) if mask is None else mask
    return rows_of(softmax * mask.view(softmax.shape) / keep @ v.double()).half(), softmax.half(), mask


def attention_samples():
    # The backward reads the softmax in float16.
    return [
        Call(*torch.randn(3, 2, 3, 4, 8).half(), torch.randn(2, 1, 4, 4).half(), 0.25, 1.0).within(rtol=4e-3, atol=4e-3)
    ]


def attention_backward_samples():
    (call,) = attention_samples()
    y, softmax, _ = attention(*call.args)
    return [Call(torch.randn_like(y), softmax, *call.args[:3], flags(96), 0.25, 0.8).within(**call.tolerance)]


def attention_gradients(grad, softmax, q, k, v, mask, scale, keep):
    added = softmax.double().log() - q.double() @ k.double().mT * scale
    return pullback(lambda *inputs: attention(*inputs, added, scale, keep, mask)[0], (q, k, v), grad)


BAD_ATTENTION = Call(*ones(4, 1, 1, 2, 2), 1, 1), "query_layer must have dtype float16"
BAD_BACKWARD = Call(*ones(5, 1, 1, 2, 2).half(), flags(3), 1, 1), "a flag for each element"
simple("npu_fused_attention_score_fwd", attention, attention_samples, BAD_ATTENTION)
simple("npu_fused_attention_score", lambda *args: attention(*args)[0], attention_samples, BAD_ATTENTION)
simple("npu_fused_attention_score_backward", attention_gradients, attention_backward_samples, BAD_BACKWARD)
simple(
    "npu_fused_attention_score_grad",
    lambda *args: [rows_of(gradient) for gradient in attention_gradients(*args)],
    attention_backward_samples,
    BAD_BACKWARD,
)


def norm_and_project(x, wq, wk, wv, gamma, beta, bq, bk, bv, length, count):
    norm = F.layer_norm(x, x.shape[1:], gamma, beta)
    projected = [heads(F.linear(norm, w.t(), b), length, count) for w, b in ((wq, bq), (wk, bk), (wv, bv))]
    return [norm, *projected, x.mean(1), x.var(1, correction=0)]


def projection_gradients(dq, dk, dv, wq, wk, wv, x, dx):
    def run(x, *parameters):
        return *(x @ w + b for w, b in zip(parameters[:3], parameters[3:], strict=True)), x * 1

    return pullback(run, (x, wq, wk, wv, *torch.zeros(3, x.shape[1])), (dq, dk, dv, dx))


simple(
    "npu_fused_attention_layernorm_qkv_fwd",
    norm_and_project,
    lambda: [Call(torch.randn(6, 8), *torch.randn(3, 8, 8), *torch.randn(4, 8), None, 3, 2)],
    (Call(*[ones(2, 2)] * 4, ones(2), ones(2), seq_len=0), "cannot be equal to 0"),
    (Call(*[ones(2, 2)] * 4, ones(2), ones(2)), r"be multiples of \[128, 12\]"),
)
simple(
    "npu_fused_attention_qkv_grad",
    projection_gradients,
    lambda: [Call(*torch.randn(3, 6, 4), *torch.randn(3, 4, 4), *torch.randn(2, 6, 4))],
    (Call(*[ones(3, 2)] * 8), "each kernel must have shape"),
)
