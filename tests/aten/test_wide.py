import pytest
import torch

from tests.tensors import HALVES, whole_numbers
from torch_npu._aten import wide

SHAPES = [
    ((1, 96), (96, 40)),
    ((2, 7, 96), (96, 40)),
    ((96,), (96, 40)),
    ((7, 96), (96,)),
    ((3, 7, 96), (3, 96, 5)),
    ((600, 96), (96, 40)),
    ((40, 96), (96, 600)),
    ((0, 96), (96, 4)),
    ((3, 0), (0, 4)),
]


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    monkeypatch.setattr(wide, "_TILE_ELEMENTS", 1)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(("left", "right"), SHAPES)
def test_matmul_rounds_once(left, right, dtype):
    a, b = whole_numbers(*left, dtype=dtype), whole_numbers(*right, dtype=dtype)
    exact = a.double() @ b.double()
    for weight in (b, b.mT.contiguous().mT if b.dim() > 1 else b):
        assert torch.equal(wide.matmul(a, weight), exact.to(dtype))
        assert torch.equal(wide.matmul(a, weight, torch.float32), exact.float())


def test_matmul_sees_writes_that_skip_the_version_counter():
    a, b = torch.ones(8, 4).half(), torch.ones(4, 600).half()
    wide.matmul(a, b)
    b.data.mul_(2)
    assert wide.matmul(a, b).eq(8).all()


def test_tiled_matmul_has_gradients():
    a, b = whole_numbers(3, 4).requires_grad_(), whole_numbers(4, 600).requires_grad_()
    wide.matmul(a, b).sum().backward()
    assert torch.equal(a.grad, b.sum(1).expand(3, 4))
    assert torch.equal(b.grad, a.sum(0)[:, None].expand(4, 600))
