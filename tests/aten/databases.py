"""What the tests over PyTorch's OpInfo and ModuleInfo databases share.

They run a seeded sample. `ALL_OPS=1 pytest tests/aten` runs every entry.
"""

import os
import random

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from tests.tensors import HALVES

EVERYTHING = os.environ.get("ALL_OPS", "").strip().lower() not in ("", "0", "false", "no")


def sample_of(items, count, count_for_everything=None):
    items = list(items)
    count = (count_for_everything or len(items)) if EVERYTHING else count
    chosen = random.Random(0).sample(range(len(items)), min(count, len(items)))
    return [items[index] for index in sorted(chosen)]


def tensors_in(values):
    return [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]


def copy_tensor(x, device):
    """The same values, strides, offset and lazy conjugation, as a leaf."""
    if x.layout != torch.strided:
        return x.detach().to(device).requires_grad_(x.requires_grad)
    whole = torch.empty(0, dtype=torch.uint8, device=x.device).set_(x.untyped_storage()).to(device, copy=True)
    copy = torch.empty(0, dtype=x.dtype, device=device)
    copy.set_(whole.untyped_storage(), x.storage_offset(), x.shape, x.stride())
    return (copy.conj() if x.is_conj() else copy).requires_grad_(x.requires_grad)


def copy_to(values, device, widen=False):
    """Copies what is on the npu. With `widen`, half precision becomes float32."""

    def convert(value):
        if isinstance(value, torch.Tensor):
            copy = copy_tensor(value, device if value.is_npu else value.device)
            return copy.detach().float().requires_grad_(copy.requires_grad) if widen and copy.dtype in HALVES else copy
        if isinstance(value, torch.dtype):
            return torch.float32 if widen and value in HALVES else value
        is_device = isinstance(value, str | torch.device) and str(value).startswith("npu")
        return device if is_device else value

    # The tree functions would turn a torch.Size into a tuple.
    return tree_map(convert, values, is_leaf=lambda value: isinstance(value, torch.Size))


def gradients(results, inputs):
    """For a fixed gradient of each result, made of values that every float dtype holds exactly."""
    results = [x for x in tensors_in(results) if x.requires_grad]
    inputs = [x for x in tensors_in(inputs) if x.requires_grad]
    if not results or not inputs:
        return []
    generator = torch.Generator().manual_seed(0)
    seeds = [(torch.randint(-8, 9, x.shape, generator=generator) / 8).to(x.device, x.dtype) for x in results]
    return list(torch.autograd.grad(results, inputs, seeds, allow_unused=True))


def assert_same_kind(actual, expected):
    actual, expected = tensors_in(actual), tensors_in(expected)
    assert [(x.shape, x.dtype) for x in actual] == [(x.shape, x.dtype) for x in expected]


def assert_matches(actual, expected, in_float32=None):
    """A half-precision result may differ from the CPU's only by being about as near to the float32 one, or nearer."""
    actual, expected = tree_leaves(actual), tree_leaves(expected)
    assert len(actual) == len(expected)
    for index, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        if not isinstance(theirs, torch.Tensor):
            assert ours == theirs or (ours != ours and theirs != theirs)
            continue
        ours, theirs = ours.detach().cpu(), theirs.detach()
        tolerance = {"rtol": 1e-4, "atol": 1e-4} if theirs.dtype in (torch.float32, torch.complex64) else {}
        try:
            torch.testing.assert_close(ours, theirs, equal_nan=True, **tolerance)
        except AssertionError:
            if in_float32 is None or (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
                raise
            if not _is_about_as_near(ours, theirs, tree_leaves(in_float32())[index].detach()):
                raise


def _is_about_as_near(ours, theirs, exact):
    def error(x):
        agrees = (x == exact.to(x.dtype)) | (x.isnan() & exact.isnan())
        return (x.double() - exact.double()).abs().nan_to_num(torch.inf, torch.inf).masked_fill(agrees, 0).max()

    step = torch.finfo(ours.dtype).eps * exact.nan_to_num(0, 0, 0).abs().max() if ours.is_floating_point() else 0
    return error(ours) <= 2 * (error(theirs) + step)


class _NoticeDraws(TorchDispatchMode):
    has_drawn = False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.has_drawn |= any(argument.name == "generator" for argument in op._schema.arguments)
        self.has_drawn |= torch.Tag.nondeterministic_seeded in op.tags and "attention" not in op.name()
        return op(*args, **(kwargs or {}))


def draws_random_numbers(run):
    with _NoticeDraws() as mode:
        run()
    return mode.has_drawn
