import math

import torch

from tests.ops.record import Call, record
from tests.tensors import FLOATS, pullback


def swiglu(x, dim=-1):
    half = x.shape[dim] // 2
    wide = x.double()
    a, b = wide.narrow(dim, 0, half), wide.narrow(dim, half, half)
    return (a / (1 + (-a).exp()) * b).to(x.dtype)


def swiglu_samples():
    for dtype in FLOATS:
        yield Call(torch.randn(3, 4, 10, dtype=dtype))
        yield Call(torch.randn(3, 4, 10, dtype=dtype).mT, 2)
    yield Call(torch.randn(2, 7).half(), 0)
    yield Call(torch.randn(0, 8))
    yield Call(torch.randn(600_000).half())  # several tiles


record(
    "npu::npu_swiglu",
    samples=swiglu_samples,
    oracle=swiglu,
    bad_inputs=lambda: [
        (Call(torch.ones(2, 5)), "input must have an even size in dimension -1"),
        (Call(torch.ones(2, 4), 2), r"dim must be a dimension of shape \[2, 4\], but got 2"),
        (Call(torch.ones(2, 4).int()), "input must have dtype"),
    ],
)

record(
    "npu::npu_swiglu_backward",
    samples=lambda: [Call(torch.randn_like(swiglu(*call.args)), *call.args) for call in swiglu_samples()],
    oracle=lambda grad, x, dim=-1: pullback(lambda x: swiglu(x, dim), [x], grad)[0],
    bad_inputs=lambda: [(Call(torch.ones(2, 4), torch.ones(2, 4)), r"grad_output must have shape \[2, 2\]")],
)


def clipped_swiglu(x, *, group_index=None, dim=-1, alpha=1.702, limit=7.0, bias=1.0, interleaved=True):
    shape = list(x.shape)
    shape[dim] //= 2
    rows = x.reshape(math.prod(x.shape[:dim]), -1).tolist()
    y = torch.zeros(len(rows), len(rows[0]) // 2, dtype=torch.float64)
    for i, row in enumerate(rows[: None if group_index is None else sum(group_index.tolist())]):
        for j in range(half := len(row) // 2):
            a, b = (row[2 * j], row[2 * j + 1]) if interleaved else (row[j], row[half + j])
            a, b = min(a, limit), max(-limit, min(b, limit))
            y[i, j] = a / (1 + math.exp(-alpha * a)) * (b + bias)
    return y.view(shape).to(x.dtype)


record(
    "npu::npu_clipped_swiglu",
    samples=lambda: [
        *(Call(torch.randn(5, 12, dtype=dtype) * 6) for dtype in FLOATS),
        Call(torch.randn(2, 3, 8), group_index=torch.tensor([1, 0, 3]), alpha=0.7, limit=0.5, bias=1.2),
        Call(torch.randn(2, 8), group_index=torch.tensor([9])),
        *(Call(torch.randn(3, 4, 5), dim=1, interleaved=interleaved) for interleaved in (True, False)),
    ],
    oracle=clipped_swiglu,
    bad_inputs=lambda: [
        (Call(torch.ones(2, 3)), "x must have an even size"),
        (Call(torch.ones(4)), "x must have at least 2 dimensions"),
        (Call(torch.ones(2, 4), group_index=torch.tensor([1]).int()), "group_index must have dtype int64"),
        (Call(torch.ones(2, 4), group_index=torch.tensor([-1])).needs_values(), "not negative"),
    ],
)


def gelu(x, *, approximate="none"):
    z = x.double()
    odd = torch.erf(z / 2**0.5) if approximate == "none" else torch.tanh((2 / math.pi) ** 0.5 * (z + 0.044715 * z**3))
    return (z * (1 + odd) / 2).to(x.dtype)


def fast_gelu(x):
    return (x.double() / (1 + (-1.702 * x.double()).exp())).to(x.dtype)


def silu(x):
    return (x.double() / (1 + (-x.double()).exp())).to(x.dtype)


def pointwise_inputs():
    return [
        *(torch.randn(3, 7, dtype=dtype) * 2 for dtype in FLOATS),
        torch.randn(4, 3).t(),
        torch.randn(()),
        torch.ones(0),
    ]


def pointwise_bad_inputs():
    return [(Call(torch.ones(3).int()), "input must have dtype"), (Call(torch.ones([1] * 9)), "at most 8 dimensions")]


for name, oracle in {
    "npu::npu_fast_gelu": fast_gelu,
    "npu::fast_gelu": fast_gelu,
    "npu::npu_silu": silu,
    "npu::npu_silu_": lambda x: x.copy_(silu(x)),
}.items():
    record(name, samples=lambda: map(Call, pointwise_inputs()), oracle=oracle, bad_inputs=pointwise_bad_inputs)

record(
    "npu::npu_gelu",
    samples=lambda: [Call(x, approximate=form) for x in pointwise_inputs() for form in ("none", "tanh")],
    oracle=gelu,
    bad_inputs=lambda: [*pointwise_bad_inputs(), (Call(torch.ones(3), approximate="erf"), "must be none or tanh")],
)


def gelu_backward(grad, x, **options):
    grad, x = (tensor.to(torch.result_type(grad, x)) for tensor in torch.broadcast_tensors(grad, x))
    return pullback(lambda x: gelu(x, **options), [x], grad)[0]


record(
    "npu::npu_gelu_backward",
    samples=lambda: [
        *(Call(torch.randn_like(x), x, approximate=form) for x in pointwise_inputs() for form in ("none", "tanh")),
        Call(torch.randn(3, 1), torch.randn(4).half()),
    ],
    oracle=gelu_backward,
    bad_inputs=lambda: [(Call(torch.ones(2), torch.ones(3)), "grad_output must broadcast")],
)

record(
    "npu::npu_fast_gelu_backward",
    samples=lambda: [Call(torch.randn_like(x), x) for x in pointwise_inputs()],
    oracle=lambda grad, x: pullback(fast_gelu, [x], grad)[0],
    bad_inputs=lambda: [(Call(torch.ones(2), torch.ones(3)), "grad must have shape")],
)

record(
    "npu::npu_silu_backward",
    samples=lambda: [Call(torch.randn_like(x), x, silu(x)) for x in pointwise_inputs()],
    oracle=lambda grad, x, y: pullback(silu, [x], grad)[0],
    bad_inputs=lambda: [(Call(torch.ones(3), torch.ones(3), torch.ones(2)), "x1 must have shape")],
)


def geglu(x, dim=-1, approximate=1, activate_left=False):
    left, right = x.double().chunk(2, dim)
    activated = gelu(left if activate_left else right, approximate=["none", "tanh"][approximate])
    return (activated * (right if activate_left else left)).to(x.dtype), activated.to(x.dtype)


def geglu_samples():
    for dtype in FLOATS:
        yield Call(torch.randn(3, 4, 10, dtype=dtype))
    yield Call(torch.randn(3, 4, 5), 1, 0)
    yield Call(torch.randn(3, 8), -1, 0, True)


record(
    "npu::npu_geglu",
    samples=geglu_samples,
    oracle=geglu,
    bad_inputs=lambda: [(Call(torch.ones(3)), "even size"), (Call(torch.ones(4), 0, 2), "approximate must be 0 or 1")],
)


def geglu_grad_samples():
    for call in geglu_samples():
        y, activated = geglu(*call.args)
        yield Call(torch.randn_like(y), call.args[0], activated, *call.args[1:])


record(
    "npu::npu_geglu_grad",
    samples=geglu_grad_samples,
    oracle=lambda grad, x, activated, *options: pullback(lambda x: geglu(x, *options)[0], [x], grad)[0],
    bad_inputs=lambda: [(Call(torch.ones(2), torch.ones(4), torch.ones(4)), r"gelu must have shape \[2\]")],
)


def masked_softmax(x, mask, scale=1, fixed_triu_mask=False):
    scores = torch.where(mask, -10000, x.double() * scale)
    weights = (scores - scores.amax(-1, keepdim=True).detach()).exp()
    return (weights / weights.sum(-1, keepdim=True)).to(x.dtype)


def masked_softmax_samples():
    mask = torch.rand(2, 1, 32, 64) > 0.5
    mask[0, 0, 3] = True
    for dtype in FLOATS:
        yield Call(torch.randn(2, 3, 32, 64, dtype=dtype), mask, 0.7, False)
    yield Call(torch.randn(1, 2, 32, 64), mask[0, 0], -2, False)


def masked_softmax_bad_inputs():
    x, mask = torch.ones(1, 1, 32, 32), torch.ones(32, 32).bool()
    yield Call(x[..., :31], mask[:, :31], 1, False), "two multiples of 32"
    yield Call(x, mask.byte(), 1, False), "mask must have dtype bool"
    yield Call(x, mask[:5], 1, False), "mask must broadcast"
    yield Call(x, mask, 1, True), "fixed_triu_mask must be False"


record(
    "npu::npu_scaled_masked_softmax",
    samples=masked_softmax_samples,
    oracle=masked_softmax,
    bad_inputs=masked_softmax_bad_inputs,
)


def masked_softmax_backward(grad, y, mask, scale, fixed_triu_mask):
    jacobian = y.double().diag_embed() - y.double()[..., None] * y.double()[..., None, :]
    return ((jacobian @ grad.double()[..., None])[..., 0] * scale * ~mask).to(grad.dtype)


record(
    "npu::npu_scaled_masked_softmax_backward",
    samples=lambda: [
        Call(torch.randn_like(call.args[0]), masked_softmax(*call.args), *call.args[1:])
        for call in masked_softmax_samples()
    ],
    oracle=masked_softmax_backward,
    bad_inputs=lambda: [(Call(call.args[0], *call.args), pattern) for call, pattern in masked_softmax_bad_inputs()],
)


def gelu_mul(x, **options):
    gate, value = x.double().chunk(2, -1)
    return (gelu(gate, **options) * value).to(x.dtype)


record(
    "npu::npu_gelu_mul",
    samples=lambda: [
        *(Call(torch.randn(3, 2, 10, dtype=dtype)) for dtype in FLOATS),
        Call(torch.randn(1024, 2).t(), approximate="tanh"),
    ],
    oracle=gelu_mul,
    bad_inputs=lambda: [
        (Call(torch.ones(2, 3)), "input must have an even size"),
        (Call(torch.ones(4)), "input must have at least 2 dimensions"),
        (Call(torch.ones(1, 1026)), "at most 200000 rows of at most 1024"),
        (Call(torch.ones(200_001, 2)), "at most 200000 rows of at most 1024"),
        (Call(torch.ones(2, 4), approximate="erf"), "approximate must be none or tanh"),
    ],
)
