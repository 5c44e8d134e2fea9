import itertools

import torch

from tests.ops.record import Call, record
from tests.tensors import FLOATS

record(
    "npu::npu_attn_softmax_",
    samples=lambda: [Call(torch.randn(2, 3, 5, dtype=dtype)) for dtype in reversed(FLOATS)],
    oracle=lambda x: x.copy_(x.double().exp() / x.double().exp().sum(-1, keepdim=True)),
    bad_inputs=lambda: [(Call(torch.ones(2, 3).int()), "input must have dtype")],
)


def softmax_backward(probabilities, grad_output, values):
    logits = probabilities.double().log().requires_grad_()
    (logits.softmax(-1) @ values.double()).backward(grad_output.double())
    return probabilities.copy_(logits.grad)


def softmax_backward_samples():
    yield Call(torch.randn(2, 3, 5).softmax(-1), torch.randn(2, 3, 4), torch.randn(2, 5, 4))
    yield Call(torch.randn(2, 3, 5).softmax(-1), torch.randn(2, 3, 4), torch.randn(5, 4))
    # The product is rounded before the softmax's backward reads it.
    half = torch.randn(3, 5).softmax(-1).half(), torch.randn(3, 4).half(), torch.randn(5, 4).half()
    yield Call(*half).within(rtol=4e-3, atol=4e-3)


record(
    "npu::npu_attn_softmax_backward_",
    samples=softmax_backward_samples,
    oracle=softmax_backward,
    bad_inputs=lambda: [
        (Call(torch.ones(3, 5), torch.ones(3, 4), torch.ones(5, 2)), "values must have rows as long as"),
        (Call(torch.ones(3, 6), torch.ones(3, 4), torch.ones(5, 4)), r"input must have shape \[3, 5\]"),
        (Call(torch.ones(2, 3, 5), torch.ones(2, 3, 4), torch.ones(3, 5, 4)), "values must have batch dimensions"),
    ],
)


def window_softmax(x, mask, bias, scale_value=1.0):
    scores = x.double().reshape(-1, *x.shape[-3:]) * scale_value
    masks = torch.zeros(1, 1, 1) if mask is None else mask.reshape(-1, *x.shape[-2:])
    for window, head in itertools.product(range(len(scores)), range(x.shape[-3])):
        scores[window, head] += masks[window % len(masks)].double() + bias.reshape(x.shape[-3:])[head]
    return scores.softmax(-1).view(x.shape).to(x.dtype)


def window_samples():
    for dtype in reversed(FLOATS):
        shapes = (2, 2, 3, 4, 5), (1, 2, 1, 4, 5), (1, 1, 3, 4, 5)
        yield Call(*(torch.randn(shape, dtype=dtype) for shape in shapes))
    yield Call(torch.randn(6, 3, 4, 5), torch.randn(3, 4, 5), torch.randn(3, 4, 5), 0.5)
    yield Call(torch.randn(4, 3, 4, 5), torch.randn(2, 1, 4, 5), torch.randn(1, 3, 4, 5))
    yield Call(torch.randn(4, 3, 4, 5), None, torch.randn(3, 4, 5), 2.0)


record(
    "npu::npu_masked_softmax_with_rel_pos_bias",
    samples=window_samples,
    oracle=window_softmax,
    bad_inputs=lambda: [
        (Call(torch.ones(3, 4, 5), None, torch.ones(3, 4, 5)), "x must have 4 or 5 dimensions"),
        (Call(torch.ones(4, 3, 4, 5), None, torch.ones(2, 4, 5)), "relative_pos_bias must have shape"),
        (Call(torch.ones(4, 3, 4, 5), torch.ones(3, 4, 5), torch.ones(3, 4, 5)), "windows that divides 4"),
        (Call(torch.ones(4, 3, 4, 5), torch.ones(2, 4, 5).bool(), torch.ones(3, 4, 5)), "atten_mask must have dtype"),
    ],
)
