"""The test record of a fused op. Modules in `records/` call `record` once for each op or overload."""

import copy
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.utils._pytree import tree_map

from torch_npu._card.formats import Format
from torch_npu._core import native

RECORDS = {}


class Call:
    """Arguments, as CPU tensors. The tests move them to the npu, except those wrapped in `OnHost`."""

    def __init__(self, *args, **kwargs):
        self.args, self.kwargs = args, kwargs
        self.chip = self.tolerance = None
        self.has_backward = True
        self.has_formats = False
        self.is_bad_in_values = False

    def on(self, chip):
        self.chip = chip
        return self

    def forward_only(self):
        """For a mode in which a differentiable op has no backward."""
        self.has_backward = False
        return self

    def with_formats(self):
        """For a first sample with a tiled argument or result, which the card would not let opcheck copy or compare."""
        self.has_formats = True
        return self

    def needs_values(self):
        """For a bad input that only a tensor's values give away. The op must say so, with `needs_values=`."""
        self.is_bad_in_values = True
        return self

    def within(self, *, rtol, atol):
        """For results that the op's definition rounds more than once. Say why at the call."""
        self.tolerance = {"rtol": rtol, "atol": atol}
        return self


@dataclass
class OnHost:
    tensor: torch.Tensor


@dataclass
class Tiled:
    """A tensor that has the format FRACTAL_NZ on the npu."""

    tensor: torch.Tensor


def arguments_on(device, call):
    def move(value):
        if isinstance(value, Tiled):
            moved = move(value.tensor)
            if moved.device.type == "npu":
                native.set_format(moved, Format.FRACTAL_NZ)
            return moved
        if isinstance(value, OnHost):
            return value.tensor.clone()
        return value.detach().to(device, copy=True) if isinstance(value, torch.Tensor) else value

    return tree_map(move, (call.args, call.kwargs))


def altered(call, changes):
    """A copy of `call`. Keys are the positions or names of arguments. A function is applied to the present value."""
    args, kwargs = list(call.args), dict(call.kwargs)
    for key, change in changes.items():
        holder = args if isinstance(key, int) else kwargs
        holder[key] = change(holder[key]) if callable(change) else change
    result = copy.copy(call)
    result.args, result.kwargs = tuple(args), kwargs
    return result


@dataclass
class Record:
    samples: Callable
    oracle: Callable
    bad_inputs: Callable
    chip: str
    compare: Callable | None


def record(name, *, samples, oracle, bad_inputs, chip="A2", compare=None):
    """
    name: as the registry has it, such as "npu::npu_rms_norm".
    samples: yields a `Call` for every mode. The first is also given to opcheck.
    oracle: called like the op, on CPU tensors, and written without looking at the body. It returns the op's dtypes and
        writes to the arguments that the op writes to. If the op has gradients, autograd through it gives theirs.
        A result of `...` is one that the card leaves undefined.
    bad_inputs: yields a `Call` and a pattern that its error must match.
    compare: `compare(actual, expected)` for each result, where closeness is the wrong test, as for packed bits.
    """
    assert name not in RECORDS, name
    RECORDS[name] = Record(samples, oracle, bad_inputs, chip, compare)


def simple(name, oracle, samples, *bad_inputs, **options):
    """A shorter `record`. `samples` is a function, so that the tensors are drawn under each test's seed."""
    record(f"npu::{name}", samples=samples, oracle=oracle, bad_inputs=lambda: bad_inputs, **options)


def with_out(name, oracle, samples, *bad_inputs):
    """`simple`, for the op and for its `.out` overload."""
    simple(name, oracle, samples, *bad_inputs)
    simple(
        f"{name}.out",
        lambda *args, out: out.copy_(oracle(*args)),
        lambda: [Call(*call.args, out=torch.zeros_like(oracle(*call.args))).on(call.chip) for call in samples()],
        *[(Call(*call.args, out=torch.ones(2)), pattern) for call, pattern in bad_inputs[:1]],
    )
