import numpy as np
import torch

from tests.ops.record import Call, record


def confusion_transpose(x, perm, shape, transpose_first):
    places = np.arange(x.numel()).reshape(x.shape)
    places = places.transpose(perm).reshape(shape) if transpose_first else places.reshape(shape).transpose(perm)
    return x.flatten()[torch.from_numpy(places)]


def confusion_samples():
    yield Call(torch.randn(2, 3, 4), [1, 2, 0], [12, 2], True)
    yield Call(torch.randn(6, 4).half(), [2, 0, 1], [2, 3, 4], False)
    yield Call(torch.randn(6), [0], [6], False)


record(
    "npu::npu_confusion_transpose",
    samples=confusion_samples,
    oracle=confusion_transpose,
    bad_inputs=lambda: [
        (Call(torch.ones(2, 3), [0, 0], [6], True), "perm must be a permutation of 2 dimensions"),
        (Call(torch.ones(2, 3), [1, 0], [5], True), "shape must hold the 6 elements"),
    ],
)


def confusion_backward(grad, perm, shape, transpose_first):
    between = [grad.shape[perm.index(dim)] for dim in range(len(perm))] if transpose_first else grad.shape
    source = grad.new_zeros(shape)
    return torch.func.vjp(lambda x: confusion_transpose(x, perm, between, not transpose_first), source)[1](grad)[0]


record(
    "npu::npu_confusion_transpose_backward",
    samples=lambda: [
        Call(confusion_transpose(*call.args), call.args[1], list(call.args[0].shape), not call.args[3])
        for call in confusion_samples()
    ],
    oracle=confusion_backward,
    bad_inputs=lambda: [(Call(torch.ones(2, 3), [0, 2], [6], True), "perm must be a permutation")],
)
