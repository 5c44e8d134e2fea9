import torch

from tests.ops.record import Call, record
from tests.tensors import FLOATS


def state(*shape, dtype=torch.float32):
    return [torch.randn(shape, dtype=dtype), torch.randn(shape, dtype=dtype), torch.rand(shape, dtype=dtype)]


def stored(out, results):
    return tuple(tensor.copy_(result) for tensor, result in zip(out, results, strict=True))


def adam(*args, out):
    *scalars, grad, _, nesterov = args
    power1, power2, lr, beta1, beta2, eps = torch.tensor(scalars, dtype=grad.dtype).tolist()
    var, m, v, g = (tensor.double() for tensor in (*out, grad))
    m, v = beta1 * m + (1 - beta1) * g, beta2 * v + (1 - beta2) * g**2
    direction = beta1 * m + (1 - beta1) * g if nesterov else m
    return stored(out, (var - lr * (1 - power2) ** 0.5 / (1 - power1) * direction / (v.sqrt() + eps), m, v))


ADAM = 0.81, 0.9025, 0.1, 0.9, 0.95, 0.01

record(
    "npu::npu_apply_adam.out",
    samples=lambda: [
        Call(*ADAM, torch.randn(3, 5, dtype=dtype), None, nesterov, out=state(3, 5, dtype=dtype))
        for dtype in reversed(FLOATS)
        for nesterov in (None, True)
    ],
    oracle=adam,
    bad_inputs=lambda: [
        (Call(*ADAM, torch.ones(4), None, None, out=state(3)), r"grad must have shape \[3\]"),
        (Call(*ADAM, torch.ones(3), None, None, out=state(3)[:2]), "out must be the three tensors"),
    ],
)


def adam_w(*args, out):
    *scalars, grad, _, _, maximize = args
    power1, power2, lr, decay, beta1, beta2, eps = torch.tensor(scalars, dtype=grad.dtype).tolist()
    var, m, v, g = (tensor.double() for tensor in (*out, -grad if maximize else grad))
    m, v = beta1 * m + (1 - beta1) * g, beta2 * v + (1 - beta2) * g**2
    m_hat, v_hat = m / (1 - power1 * beta1), v / (1 - power2 * beta2)
    return stored(out, (var - lr * (decay * var + m_hat / (v_hat.sqrt() + eps)), m, v))


ADAM_W = 0.9, 0.95, 0.1, 0.2, 0.9, 0.95, 0.01

record(
    "npu::npu_apply_adam_w.out",
    samples=lambda: [
        *(
            Call(*ADAM_W, torch.randn(3, 5, dtype=dtype), None, False, maximize, out=state(3, 5, dtype=dtype))
            for dtype in reversed(FLOATS)
            for maximize in (None, True)
        ),
        Call(*ADAM_W, torch.randn(300_000), None, None, None, out=state(300_000)),  # several tiles
    ],
    oracle=adam_w,
    bad_inputs=lambda: [
        (Call(*ADAM_W, torch.ones(3).half(), None, None, None, out=state(3)), "grad must have dtype float32"),
        (Call(*ADAM_W, torch.ones(3), None, True, None, out=state(3)), "max_grad_norm must be given"),
        (Call(*ADAM_W, torch.ones(3), torch.ones(3), True, None, out=state(3)), "amsgrad must be False"),
    ],
)
