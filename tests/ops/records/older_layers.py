"""The older ops that stand for one of PyTorch's layers."""

import functools

import torch
import torch.nn.functional as F

from tests.ops.record import Call, simple, with_out
from tests.tensors import ints, ones, pullback


def in_double(function):
    """Floats go in as doubles, and the results come out in the dtype of the first argument."""

    def oracle(*args):
        result = function(*(x.double() if isinstance(x, torch.Tensor) and x.is_floating_point() else x for x in args))
        return torch.utils._pytree.tree_map_only(torch.Tensor, lambda x: x.to(args[0].dtype), result)

    return oracle


simple(
    "npu_linear",
    in_double(F.linear),
    lambda: [Call(torch.randn(3, 4), torch.randn(5, 4), torch.randn(5)), Call(*torch.randn(2, 3, 4).half())],
    (Call(ones(2, 2, 2), ones(2, 2)), "input must have 2 dimensions"),
    (Call(ones(2, 2), ones(2, 2), ones(3)), "bias must broadcast"),
)
simple(
    "npu_linear_backward",
    lambda grad, *inputs: pullback(F.linear, inputs, grad),
    lambda: [Call(torch.randn(3, 5), torch.randn(3, 4), torch.randn(5, 4))],
    (Call(ones(2, 3), ones(2, 2), ones(2, 2)), "grad must have shape"),
)


def matrices():
    shapes = ((2, 3, 4), (2, 4, 5)), ((2, 1, 3, 4), (3, 4, 2)), ((4,), (2, 4, 3)), ((2, 3, 4), (4,))
    return [(torch.randn(a), torch.randn(b)) for a, b in shapes]


simple(
    "npu_bmmV2",
    lambda a, b, sizes: (a @ b).sum(0) if sizes else a @ b,
    lambda: [*(Call(*pair, []) for pair in matrices()), Call(*matrices()[0], [3, 5]).forward_only()],
    (Call(*ones(2, 2, 2, dtype=torch.int8), []), "bmm is not support int8 dtype"),
    (Call(ones(2, 3), ones(2, 3), []), "a row for each column"),
)
for side in (0, 1):
    simple(
        f"npu_bmm_v2_mat{side + 1}_backward",
        lambda grad, a, b, _, side=side: pullback(torch.matmul, (a, b), grad)[side],
        lambda side=side: [Call(torch.randn_like(a @ b), a, b, (a, b)[side].shape) for a, b in matrices()],
        (Call(ones(3), ones(2, 2), ones(2, 2), [2, 2]), "the product's shape"),
    )


@in_double
def convolve(x, weight, bias, *geometry):
    if len(geometry) == 4:
        return (F.conv2d if x.dim() == 4 else F.conv3d)(x, weight, bias, *geometry)
    padding, extra, stride, dilation, groups = geometry
    function = F.conv_transpose2d if x.dim() == 4 else F.conv_transpose3d
    return function(x, weight, bias, stride, padding, extra, groups, dilation)


def convolutions(is_transposed, *ranks):
    for axes in ranks:
        x, stride, padding, dilation = (
            torch.randn(2, 4, *[5] * axes),
            [2, 1, 1][:axes],
            [1, 0, 1][:axes],
            [1, 2, 1][:axes],
        )
        geometry = (padding, [1, 0, 0][:axes], stride, dilation) if is_transposed else (stride, padding, dilation)
        weight = torch.randn(*((4, 3) if is_transposed else (6, 2)), *[2] * axes)
        yield Call(x, weight, torch.randn(6), *geometry, 2)
        yield Call(x.half(), weight.half(), None, *geometry, 2)


def bad_convolution(is_transposed, axes):
    return ones(1, 3, *[2] * axes), ones(2, 2, *[1] * axes), *[[1] * axes] * (3 + is_transposed), 1


for register, name, is_transposed, ranks in (
    (simple, "npu_convolution", False, (2, 3)),
    (simple, "npu_convolution_transpose", True, (2, 3)),
    (simple, "npu_conv_transpose2d", True, (2,)),
    (with_out, "npu_conv3d", False, (3,)),
):
    x, weight, *geometry = bad_convolution(is_transposed, ranks[0])
    samples = functools.partial(convolutions, is_transposed, *ranks)
    register(name, convolve, samples, (Call(x, weight, None, *geometry), "input must have 2 channels"))


def convolution_gradients(x, grad, weight, *rest, weight_dtype):
    *geometry, wanted = rest
    sources = x, weight.to(weight_dtype or weight.dtype), grad.new_zeros(grad.shape[1])
    gradients = pullback(lambda *inputs: convolve(*inputs, *geometry), sources, grad)
    return [gradient if is_wanted else None for gradient, is_wanted in zip(gradients, wanted, strict=True)]


def convolution_gradient_samples(*kind):
    for call in convolutions(*kind):
        x, weight, bias, *geometry = call.args
        yield Call(x, torch.randn_like(convolve(*call.args)), weight, *geometry, [True, True, bias is not None])


for name, is_transposed, ranks, dtype in (
    ("npu_convolution_backward", False, (2, 3), None),
    ("npu_convolution_transpose_backward", True, (2, 3), None),
    ("npu_conv3d_backward", False, (3,), torch.float32),
    ("npu_conv_transpose2d_backward", True, (2,), torch.float32),
    ("npu_conv_transpose3d_backward", True, (3,), torch.float32),
):
    x, weight, *geometry = bad_convolution(is_transposed, ranks[0])
    simple(
        name,
        functools.partial(convolution_gradients, weight_dtype=dtype),
        functools.partial(convolution_gradient_samples, is_transposed, *ranks),
        (Call(x, x, weight, *geometry, [True] * 3), "input must have 2 channels"),
    )


def quant_conv(x, weight, words, stride, pads, dilation, groups, filler, _, dtype, bias):
    padded = F.pad(x.long(), (pads[1], pads[1], pads[0], pads[0]), value=filler)
    sums = F.conv2d(padded, weight.long(), bias.long(), stride, 0, dilation, groups)
    return (sums * words.int().view(torch.float32)[:, None, None]).half()


def quant_conv_samples():
    x, weight = (torch.randint(-9, 9, shape, dtype=torch.int8) for shape in ((2, 3, 4, 5), (2, 3, 2, 2)))
    words = torch.tensor([0.5, 0.375]).view(torch.int32).long()
    return [Call(x, weight, words, [2, 1], [1, 2], [1, 1], 1, 3, "rint", torch.float16, ints(5, -7))]


BYTE = ones(1, 1, 1, 1, dtype=torch.int8)
simple(
    "npu_quant_conv2d",
    quant_conv,
    quant_conv_samples,
    (Call(BYTE, BYTE, ints(1).long()), "output_dtype can not be None"),
    (Call(BYTE, BYTE, ints(1).long(), output_dtype=torch.float32), "output_dtype must be float16"),
)
simple(
    "batch_norm_reduce",
    lambda x, _: [part.transpose(0, 1).flatten(1).sum(1).float() for part in (x.double(), x.double() ** 2)],
    lambda: [Call(torch.randn(2, 3, 4, 2), 1e-5), Call(torch.randn(4, 3).half(), 1.0)],
    (Call(ones(3), 1e-5), "must more than 1"),
)


def gather_stats(x, sums, squares, running_mean, running_var, momentum, eps, counts):
    """The samples' sums are those of `x`."""
    variance, mean = torch.var_mean(x, 0, correction=0)
    if running_mean is not None:
        running_mean.mul_(1 - momentum).add_(momentum * mean)
        running_var.mul_(1 - momentum).add_(momentum * variance)
    return mean, 1 / (variance + eps).sqrt()


def gather_samples():
    x = torch.randn(7, 3)
    sums = [torch.stack([part.sum(0) for part in (x**power).split(4)]) for power in (1, 2)]
    return [Call(x, *sums, *running, 0.1, 1e-3, ints(4, 3)) for running in ([torch.rand(3), torch.rand(3)], [None] * 2)]


simple(
    "batch_norm_gather_stats_update",
    gather_stats,
    gather_samples,
    (Call(ones(2, 3), ones(2, 3), ones(2, 3), None, None, 0.1, 0.1, ints(1)), r"mean must have shape \[1, 3\]"),
)
simple(
    "npu_layer_norm_eval",
    in_double(F.layer_norm),
    lambda: [Call(torch.randn(2, 3, 4), [3, 4], *torch.randn(2, 3, 4), 0.1), Call(torch.randn(2, 8).half(), [8])],
    (Call(ones(2, 3), [2]), "the end of the input's shape"),
)


def layer_norm_gradient_samples():
    x = torch.randn(3, 6)
    return [Call(torch.randn(3, 6), x, [6], x.mean(1), x.var(1, correction=0), *torch.randn(2, 6))]


simple(
    "npu_layernorm_grad",
    lambda grad, x, shape, mean, variance, *affine: pullback(
        lambda x, *p: F.layer_norm(x, shape, *p), (x, *affine), grad
    ),
    layer_norm_gradient_samples,
    (Call(ones(2, 3), ones(2, 3), [3], ones(3), ones(2), None, None), "one element for each row"),
)


def normalize(x, lengths, together):
    parts = [row[:, :n].reshape(1 if together else len(row), -1) for row, n in zip(x, lengths, strict=True)]
    return torch.stack(
        [(row - p.mean(1, True)) / (p.std(1, keepdim=True) + 1e-5) for row, p in zip(x, parts, strict=True)]
    )


simple(
    "npu_normalize_batch",
    normalize,
    lambda: [Call(torch.randn(2, 3, 6), ints(4, 6), kind) for kind in (0, 1)],
    (Call(ones(1, 1, 2), ints(2), 2), "normalize_type expected to be in range"),
)
mish = in_double(lambda x: x * x.exp().log1p().tanh())
simple("npu_mish", mish, lambda: [Call(torch.randn(3, 4)), Call(torch.randn(5).half())], (Call(ints(1)), "have dtype"))
simple(
    "npu_mish_backward",
    lambda grad, x: pullback(mish, [x], grad)[0],
    lambda: [Call(*torch.randn(2, 3, 4))],
    (Call(ones(2), ones(3)), "grad must have shape"),
)
soft_loss = in_double(lambda x, labels: F.cross_entropy(x, labels, reduction="none"))
simple(
    "npu_softmax_cross_entropy_with_logits",
    soft_loss,
    lambda: [Call(torch.randn(3, 5, dtype=dtype), torch.randn(3, 5).softmax(1)) for dtype in (torch.float, torch.half)],
    (Call(ones(3, 5), ints(0, 1, 2)), "a weight for each class"),
)
simple(
    "npu_softmax_cross_entropy_with_logits_backward",
    lambda grad, x, labels: pullback(lambda x: soft_loss(x, labels), [x], grad)[0],
    lambda: [Call(torch.randn(3), torch.randn(3, 5), torch.randn(3, 5).softmax(1))],
    (Call(ones(5), ones(3, 5), ones(3, 5)), "grad must have shape"),
)


def bert_adam(lr, beta1, beta2, eps, grad, most, norm, decay, step_size=None, mode=0, *, out):
    var, m, v = out
    grad = grad / max(1, norm / most)
    m.copy_(beta1 * m + (1 - beta1) * grad)
    v.copy_(beta2 * v + (1 - beta2) * grad**2)
    var -= (step_size if mode else lr) * m / (v.sqrt() + eps) + lr * decay * var
    return out


simple(
    "npu_bert_apply_adam.out",
    bert_adam,
    lambda: [
        Call(0.1, 0.9, 0.99, 1e-6, torch.randn(6), *rest, out=[torch.rand(6) for _ in range(3)])
        for rest in ((1.0, 4.0, 0.2), (-1.0, 0.0, 0.1, 0.5, 1))
    ],
    (Call(0.1, 0.9, 0.99, 1e-6, ones(2), 1, 1, 0, None, 1, out=[ones(2)] * 3), "step_size must be given"),
)
