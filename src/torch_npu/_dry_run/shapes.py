"""The shapes of an op's results, from its meta kernel. That is slow and layers repeat, so answers are kept."""

import functools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_npu._core.dispatch import HOST, PYTHON_HOST_KEYS, call_with_all_arguments, find_op

META = torch.device("meta")
# Their meta kernels take mixed dtypes that their real kernels may not.
_LAX_ABOUT_DTYPES = re.compile(
    r"aten::(add(b?mm|mv)|baddbmm|_?convolution|native_(layer|group|batch)_norm|_?index_(put|add|copy|reduce)(_impl)?"
    r"|masked_scatter|put)_?(\.\w+)?"
)
_SIZE_ARGUMENTS = ("normalized_shape", "groups", "group", "N", "C", "HxW")


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    def on(self, device: torch.device) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=device)

    @property
    def nbytes(self) -> int:
        return torch.Size(self.shape).numel() * self.dtype.itemsize


class NoShapes(Exception):
    """The op has no meta kernel, or its shapes depend on values."""


def of_results(name: str, args: list[Any], is_detoured: bool) -> tuple[Any, ...]:
    """One for each result of the schema, with a `Layout` for each tensor. Raises what the op would."""
    if (results := _of_results(name, _frozen(args), is_detoured)) is None:
        raise NoShapes
    return results


def one_for_each_result(op: torch._ops.OpOverload, returned: Any) -> list[Any]:
    count = len(op._schema.returns)
    return [returned] if count == 1 else list(returned) if count else []


class _Number(NamedTuple):
    """As keys, 1, 1.0 and True would be one."""

    kind: type
    value: Any


def _frozen(value: Any) -> Any:
    if isinstance(value, Tensor):
        return Layout(value.shape, value.stride(), value.dtype)
    if isinstance(value, list | tuple):
        return tuple(map(_frozen, value))
    if isinstance(value, bool | float | complex):
        return _Number(type(value), value)
    return META if isinstance(value, torch.device) else None if isinstance(value, torch.Generator) else value


def _thawed(value: Any) -> Any:
    if isinstance(value, Layout):
        return value.on(META)
    if isinstance(value, _Number):
        return value.value
    return list(map(_thawed, value)) if isinstance(value, tuple) else value


@functools.lru_cache(maxsize=1 << 14)
def _of_results(name: str, args: tuple[Any, ...], is_detoured: bool) -> tuple[Any, ...] | None:
    op = find_op(name)
    # Our own kernel knows the dtypes that the card takes and gives, but may need values where the meta kernel does not.
    kernels = [functools.partial(op.redispatch, PYTHON_HOST_KEYS)] * is_detoured + [op]
    if _LAX_ABOUT_DTYPES.fullmatch(name) and len({arg.dtype for arg in args if isinstance(arg, Layout)}) > 1:
        _check_dtypes(op, args, kernels[0])
    for kernel in kernels:
        try:
            results = call_with_all_arguments(op, _thawed(args), kernel)
        except (NotImplementedError, RuntimeError, TypeError) as error:
            if not _wants_values(error):
                raise
        else:
            return tuple(map(_described, one_for_each_result(op, results)))
    return None


def _check_dtypes(op: torch._ops.OpOverload, args: tuple[Any, ...], kernel: Callable[..., Any]) -> None:
    """Asks the real kernel, with every size cut to 1."""

    def least(value: Any, is_size: bool) -> Any:
        if isinstance(value, Layout):
            return torch.zeros([1] * len(value.shape), dtype=value.dtype, device=HOST)
        if type(value) is tuple:
            return [least(item, is_size) for item in value]
        return 1 if is_size else _thawed(value)

    names = (argument.name for argument in op._schema.arguments)
    small = [least(value, name in _SIZE_ARGUMENTS) for name, value in zip(names, args, strict=True)]
    try:
        call_with_all_arguments(op, small, kernel)
    except (RuntimeError, IndexError, ValueError) as error:
        if "type" in str(error):  # any other complaint may be about the cut sizes
            raise


def _wants_values(error: Exception) -> bool:
    text = str(error).lower()
    return "meta" in text or "data-dependent" in text or "data-independent" in text


def _described(result: Any) -> Any:
    if isinstance(result, list | tuple):
        return list(map(_described, result))
    return Layout(result.shape, result.stride(), result.dtype) if isinstance(result, Tensor) else result
