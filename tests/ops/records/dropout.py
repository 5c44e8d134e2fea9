import torch

from tests.ops.record import Call, record
from tests.ops.records.sign_bits import bits

# Only at these two rates is the result not random; tests/ops/test_dropout.py covers the others.
record(
    "npu::_npu_dropout",
    samples=lambda: [Call(torch.randn(2, 64), 0.0), Call(torch.randn(256).half(), 1.0)],
    oracle=lambda x, p: (x * (1 - p), torch.full([x.numel() // 8], 0 if p else 255, dtype=torch.uint8)),
    bad_inputs=lambda: [(Call(torch.ones(2), 1.5), "p must be from 0 to 1")],
)

record(
    "npu::npu_dropout_backward",
    samples=lambda: [
        Call(torch.randn(3, 7, dtype=d), torch.randint(256, (16,)).byte(), 0.3) for d in (torch.float, torch.half)
    ],
    oracle=lambda grad, mask, p: (grad.double() * bits(mask)[:21].view(3, 7) / (1 - p)).to(grad.dtype),
    bad_inputs=lambda: [(Call(torch.ones(9), torch.ones(1).byte(), 0.5), "a bit for each of 9 elements")],
)
