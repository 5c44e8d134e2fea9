import torch
import torch.nn.functional as F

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


def cross_entropy(x, target, weight=None, reduction="mean", ignore_index=-100):
    wide, weight = x.double(), None if weight is None else weight.double()
    loss = F.cross_entropy(wide, target, weight, reduction=reduction, ignore_index=ignore_index)
    log_prob = wide - wide.logsumexp(1, keepdim=True)
    return loss.reshape(-1).to(x.dtype), log_prob.to(x.dtype), x.new_empty(0), x.new_empty(0)


def cross_entropy_samples():
    target = torch.tensor([3, 0, 6, 3, 1])
    for dtype in FLOATS:
        yield Call(torch.randn(5, 7, dtype=dtype), target, None, "mean", -100)
    for reduction in ("sum", "none"):
        yield Call(torch.randn(5, 7), target, torch.rand(7), reduction, 3)
    yield Call(torch.randn(300, 1000), torch.randint(1000, (300,)), None, "none", -100)  # several tiles


def cross_entropy_bad_inputs():
    x, target = torch.ones(2, 4), torch.tensor([0, 3])
    yield Call(x, target + 1), "target must hold classes from 0 to 3, but got 4"
    yield Call(x, torch.tensor([0, -100])), "a negative ignore_index ignores nothing"
    yield Call(x, target.int()), "target must have dtype int64"
    yield Call(x, target, torch.ones(3)), r"weight must have shape \[4\]"
    yield Call(x, target, reduction="max"), "reduction must be mean, sum or none"
    yield Call(x, target, return_zloss=True), "the card has no z-loss"


record(
    "npu::npu_cross_entropy_loss",
    samples=cross_entropy_samples,
    oracle=cross_entropy,
    bad_inputs=cross_entropy_bad_inputs,
)


def cross_entropy_backward(grad, log_prob, target, weight, grad_zloss, lse, *options):
    # Log-probabilities are logits of themselves.
    return torch.func.vjp(lambda x: cross_entropy(x, target, weight, *options)[0], log_prob)[1](grad)[0]


def cross_entropy_backward_samples():
    for call in cross_entropy_samples():
        (_, target, weight, *options), (loss, log_prob, *_) = call.args, cross_entropy(*call.args)
        yield Call(torch.randn_like(loss), log_prob, target, weight, None, None, *options)


def cross_entropy_backward_bad_inputs():
    args = torch.ones(1), torch.ones(2, 4), torch.tensor([0, 3])
    yield Call(*args, torch.ones(4)), "weight must be None when a mean is differentiated"
    yield Call(*args, ignore_index=0), "ignore_index must keep its default"
    yield Call(*args, reduction="sum", label_smoothing=0.1), "label_smoothing must be 0"
    yield Call(*args, reduction="none"), r"grad_loss must have shape \[2\]"


record(
    "npu::npu_cross_entropy_loss_backward",
    samples=cross_entropy_backward_samples,
    oracle=cross_entropy_backward,
    bad_inputs=cross_entropy_backward_bad_inputs,
)
