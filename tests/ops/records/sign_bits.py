import numpy as np
import torch

from tests.ops.record import Call, record

record(
    "npu::npu_sign_bits_pack",
    samples=lambda: [Call(torch.randn(32), 2), Call(torch.randn(17).half(), 3), Call(torch.tensor([0.0, -0.0, -1]), 1)],
    oracle=lambda x, size: torch.from_numpy(np.packbits(x.numpy() >= 0, bitorder="little")).view(size, -1),
    bad_inputs=lambda: [
        (Call(torch.ones(17), 2), "size must divide the 3 packed bytes"),
        (Call(torch.ones(8), 0), "size must divide"),
        (Call(torch.ones(2, 8), 1), "input must have 1 dimensions"),
    ],
)


def bits(packed):
    return torch.tensor([byte >> place & 1 for byte in packed.tolist() for place in range(8)])


record(
    "npu::npu_sign_bits_unpack",
    samples=lambda: [Call(torch.randint(256, (6,)).byte(), 4, dtype) for dtype in (torch.float16, torch.float32)],
    oracle=lambda packed, size, dtype: torch.tensor([-1, 1], dtype=dtype)[bits(packed)].view(size, -1),
    bad_inputs=lambda: [
        (Call(torch.ones(2).byte(), 3, torch.float32), "size must divide the 16"),
        (Call(torch.ones(2).byte(), 1, torch.bfloat16), "dtype must be float16 or float32"),
    ],
)
