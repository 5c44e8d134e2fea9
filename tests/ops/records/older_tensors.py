"""The older ops that copy, fill and search tensors, and those on the device's state."""

import itertools

import numpy as np
import torch
import torch.nn.functional as F

from tests.ops.record import Call, simple, with_out
from tests.tensors import ints, ones, pullback

with_out(
    "npu_transpose",
    lambda x, perm: x.permute(perm).contiguous(),
    lambda: [Call(torch.randn(2, 3, 4), [2, 0, 1]), Call(torch.randn(2, 3).half(), [0, -1])],
    (Call(ones(2, 3), [0, 0]), "name each of the 2 dimensions once"),
)
with_out(
    "npu_broadcast",
    lambda x, size: x.expand(size).contiguous(),
    lambda: [Call(torch.randn(3, 1), [2, 3, 4]), Call(torch.rand(2) > 0.5, [2])],
    (Call(ones(3), [2]), r"broadcast to \[2\]"),
)
with_out(
    "npu_slice",
    lambda x, at, size: x[at[0] : at[0] + size[0], at[1] : at[1] + size[1]].contiguous(),
    lambda: [Call(torch.randn(4, 5), [1, 2], [3, 2]), Call(torch.randn(4, 5), [4, 0], [0, 5])],
    (Call(ones(3), [2], [2]), "stay within dimension 0"),
    (Call(ones(3), [0], [-1]), "sizes of 0 or more"),
)
with_out(
    "npu_reshape",
    lambda x, shape: x.reshape(shape),
    lambda: [Call(torch.randn(2, 6), [3, 4])],
    (Call(ones(3), [2]), "as many elements"),
)
with_out(
    "npu_stride_copy",
    lambda x, shape, stride, at: x.view(-1)[
        at + torch.arange(shape[0])[:, None] * stride[0] + torch.arange(shape[1]) * stride[1]
    ],
    lambda: [Call(torch.randn(4, 4), [2, 3], [1, 4], 2)],
    (Call(ones(3), [2], [1, 1], 0), "stride must hold 1 sizes"),
)
with_out(
    "npu_sort_v2",
    lambda x, dim, down: torch.from_numpy(np.sort(x.half().numpy() * (-1) ** down, dim) * (-1) ** down).to(x.dtype),
    lambda: [Call(torch.randn(3, 5).half(), -1, False), Call(torch.randn(3, 5), 0, True)],
    (Call(ones(3), 1, False), "dim must be from -1 to 0"),
)

# The arguments of npu_indexing, and the same in NumPy's notation.
SLICES = {
    ((0, 1, 0), (2, 3, 4), (1, 1, 3)): np.s_[0:2, 1:3, 0:4:3],
    ((1, -1, 9), (0, 0, -9), (1, -1, -2), 0, 1): np.s_[1:, -1:0:-1, 9:-9:-2],
    ((0, 0, -2), (0, 0, 0), (1, 1, 1), 0, 0, 2, 1, 4): np.s_[None, ..., -2],
    ((1, 0), (1, 2), (1, -1), 2): np.s_[1:1, :2:-1],
}
with_out(
    "npu_indexing",
    lambda x, *args: torch.from_numpy(x.numpy()[SLICES[args]].copy()),
    lambda: [Call(torch.randn(2, 3, 4), *args).on("950" if args[3:] else "A2") for args in SLICES],
    (Call(ones(3), [0], [2], [0]), "stride should not be 0"),
    (Call(ones(3), [0], [-1], [1]), "give by themselves on Ascend910B"),
    (Call(ones(3), [0, 0], [1, 1], [1, 1]), "index at most 1 dimensions"),
    (Call(ones(3), [3], [4], [1], 0, 0, 0, 0, 1), "be in range"),
)
simple(
    "npu_pad",
    lambda x, pads: torch.from_numpy(np.pad(x.numpy(), np.array([*pads, 0, 0, 0][:4]).reshape(2, 2))),
    lambda: [Call(torch.randn(2, 3), [1, 2, 3, 0]), Call(torch.randn(2, 3), [2])],
    (Call(ones(3), [-1, 0]), "sizes of 0 or more"),
)
simple(
    "one_",
    lambda x: x.copy_(torch.ones_like(x)),
    lambda: [Call(torch.randn(2, 3))],
    (Call(None), "be a tensor|no tensor arguments"),
)


def one_hot(x, axis, depth, on, off):
    flags = torch.stack([x == index for index in range(depth)], axis)
    return torch.where(flags, on, off)


simple(
    "npu_one_hot",
    one_hot,
    lambda: [Call(ints(0, 3, 5, -1), -1, 4, 0.9, 0.1), Call(ints(0, 2, 1, 1).view(2, 2), 1, 3, 7, 2).on("950")],
    (Call(ints(0), -1, -2), "depth must not be negative"),
    (Call(ints(0), -1, -2).on("950"), "not yet support negative depth"),
    (Call(ints(), -1, 0).on("950"), "can not infer total number of classes"),
    (Call(ints(0), -1, 2, 1.0, 0).on("950"), "must have the same dtype"),
)


def fill_ranges(x, start, end, value, axis):
    x = x.clone()
    for i, j in np.ndindex(*start.shape):
        target = x[j] if axis == x.dim() - 1 > 0 else x.movedim(axis, -1)
        target[..., start[i, j] : end[i, j]] = value[i]
    return x


def range_samples():
    ranges = ints(0, 2, 1, 3).view(2, 2), ints(2, 3, 3, 4).view(2, 2), torch.tensor([7.0, 8.0])
    return [Call(torch.randn(shape), *ranges, axis) for shape, axis in (((3, 2, 5), 2), ((5, 2), 0), ((5,), 0))]


simple(
    "npu_masked_fill_range",
    fill_ranges,
    range_samples,
    (Call(ones(3), ints(0), ints(1), ones(1)), "Expected noempty 2D start"),
    (Call(ones(3), ints(0)[None], ints(1)[None], ones(1).half()), "value dtype should be equal"),
)
simple(
    "npu_stride_add",
    lambda a, b, i, j, n: sum(F.pad(x, (0, 0, 0, 0, 0, 16))[:, 16 * at : 16 * (at + n)] for x, at in ((a, i), (b, j))),
    lambda: [Call(torch.randn(2, 40, 2, 2), torch.randn(2, 32, 2, 2), 1, 0, 2)],
    (Call(ones(1, 16, 1, 1), ones(1, 16, 1, 1), 1, 0, 1), "leave 1 of its 1 blocks"),
)


def scatter(x, indices, updates, dim):
    x = x.clone()
    for place in np.ndindex(*indices.shape):
        x.movedim(dim, -1)[place][indices[place]] = updates[place]
    return x


simple(
    "npu_scatter",
    scatter,
    lambda: [Call(torch.randn(2, 3), ints(1, 0, 1), torch.randn(3), 0)],
    (Call(ones(2, 3), ints(0, 0), ones(2), 0), "indices must have shape"),
    (Call(ones(2, 3), ints(0, 3), ones(2), 1).needs_values(), "indices must be from 0 to 2"),
)
for kind, reduce in (("max", torch.max), ("min", torch.min)):
    simple(
        f"npu_{kind}.dim",
        lambda *args, reduce=reduce: (reduce(*args).values, reduce(*args).indices.int()),
        lambda: [Call(torch.randn(2, 3, 4), 1, False), Call(torch.randn(5).half(), -1, True)],
        (Call(ones(0, 2), 0), "not be empty along dimension 0"),
    )
    simple(
        f"npu_{kind}_backward",
        lambda grad, dim, indices, sizes, _: scatter(torch.zeros(sizes), indices, grad, dim),
        lambda: [Call(torch.randn(2), 1, ints(2, 0), [2, 3], False)],
        (Call(ones(2), 2, ints(0, 0), [2, 3], False), "dim must be from -2 to 1"),
    )


def gradient(function, x, grad):
    return pullback(function, [x.double()], grad.double())[0].to(grad.dtype)


def renorm(x, p, dim, most):
    norms = x.abs().pow(p).sum(1 - dim % 2, keepdim=True).pow(1 / p)
    return x * (most / norms).clamp(max=1)


simple(
    "npu_renorm_backward",
    lambda grad, x, *args: gradient(lambda x: renorm(x, *args), x, grad),
    lambda: [Call(*torch.randn(2, 4, 3), 2, 0, 1.5), Call(*torch.randn(2, 4, 3).half(), 1.5, -1, 0.5)],
    (Call(ones(2, 2), ones(2, 2), 0, 0, 1), "p must be positive"),
)


def repeat_samples(*counts):
    x = torch.randn(2, 3)
    return [Call(torch.randn_like(x.repeat_interleave(n, dim)), x, n, dim) for n, dim in counts]


def repeat_backward(grad, x, repeats, dim):
    return gradient(lambda x: x.repeat_interleave(repeats, dim), x, grad)


simple(
    "repeat_interleave_backward_int",
    repeat_backward,
    lambda: repeat_samples((2, 0), (3, None), (1, -1)),
    (Call(ones(2), ones(2), 0), "repeats must be not zero"),
    (Call(ones(3), ones(2), 2), "shape of the repeated input"),
)
simple(
    "repeat_interleave_backward_tensor",
    repeat_backward,
    lambda: repeat_samples((torch.tensor([2, 0, 3]), -1), (torch.tensor(2), None)),
    (Call(ones(3), ones(2), ints(1, 1, 1)), "repeats must have shape"),
    (Call(ones(3), ones(2), ints(1, 1)).needs_values(), "add up to 3"),
)


def ifmr(x, low, high, cumsum, least, most, start, end, step, with_offset):
    edges = np.linspace(low.item(), high.item(), len(cumsum) + 1)
    bottom, top = edges[np.searchsorted(cumsum.numpy() / x.numel(), [1 - least, most])]
    tried = []
    for factor in np.arange(start, end, step):
        scale = (max(top, 0) * factor - min(bottom, 0)) / 255 if with_offset else max(-bottom, top) * factor / 127
        offset = -128 - round(min(bottom, 0) / scale) if with_offset else 0
        error = torch.fake_quantize_per_tensor_affine(x, scale, offset, -128, 127) - x
        tried.append((error.square().sum(), scale, offset))
    return tuple(torch.tensor([value], dtype=torch.float32) for value in min(tried)[1:])


def ifmr_samples():
    for x, with_offset in itertools.product([torch.randn(5, 40)], (True, False)):
        bounds = x.min()[None], x.max()[None]
        yield Call(x, *bounds, x.histc(32).cumsum(0).int(), 0.999, 0.999, 0.7, 1.25, 0.1, with_offset)


simple(
    "npu_ifmr",
    ifmr,
    ifmr_samples,
    (Call(ones(2), ones(1), ones(1), ints(2), 1, 1, 0.7, 1.3, 0, True), "rising factors"),
)

# tests/ops/test_older_ops.py raises the flag.
BAD_MODE = Call(ones(8), 2), "mode only supported for ORIGINAL_MODE"
simple(
    "npu_alloc_float_status",
    lambda x: torch.zeros(8),
    lambda: [Call(ones(2).half())],
    (Call(None), "be a tensor|no tensor arguments"),
)
simple("npu_clear_float_status", lambda x: torch.zeros(8), lambda: [Call(ones(8))], BAD_MODE)
simple("npu_get_float_status", lambda x: torch.zeros(8).int(), lambda: [Call(ones(8))], BAD_MODE)
simple(
    "_amp_foreach_non_finite_check",
    lambda grads: False,
    lambda: [Call([ones(2)])],
    (Call([]), "not be empty|no tensor arguments"),
)
simple(
    "npu_prefetch",
    lambda *args: None,
    lambda: [Call(ones(4), None, 100, 15), Call(ones(4), ones(1), 1)],
    (Call(ones(4), None, 0), "max_size should be greater than zero"),
    (Call(ones(4), None, 1, 16), "tensor size: 16, offset: 16"),
)
