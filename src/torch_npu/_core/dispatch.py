"""Python functions as kernels of the device."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from torch_npu._core import native

HOST = torch.device("cpu")
ALWAYS = native.Trigger(always=True)
# The core looks for Python kernels under these otherwise unused keys.
_PYTHON_HOST_KEY, WHOLE_KEY = "PrivateUse3", "PrivateUse2"
PYTHON_HOST_KEYS = torch._C.DispatchKeySet(torch._C._dispatch_key_parse(_PYTHON_HOST_KEY))
# Where a fused op goes once the core has found no tangent among its arguments.
_FUSED_AUTOGRAD_KEY = "AutogradOther"


@functools.cache
def library(namespace: str) -> torch.library.Library:
    """A fragment, so that other packages can still define ops in the namespace."""
    return torch.library.Library(namespace, "FRAGMENT")


@functools.cache
def find_op(name: str) -> torch._ops.OpOverload:
    namespace, _, rest = name.partition("::")
    packet, _, overload = rest.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")


@functools.cache
def argument_names(name: str) -> tuple[str, ...]:
    return tuple(argument.name for argument in find_op(name)._schema.arguments)


def run_kernel(kernel: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Python kernels run beneath this frame, which Dynamo is told to leave alone with all that it calls."""
    return kernel(*args, **kwargs)


def register_kernel(name: str, kernel: Callable[..., Any], key: str = "", *, above_autograd: bool = False) -> None:
    """`kernel` gets the npu tensors themselves, with no device check, and works through other ops.

    above_autograd: those ops are differentiated, in place of this one.
    key: for another dispatch key than that of dense npu tensors.
    """
    if kernel is not torch.library.fallthrough_kernel:  # PyTorch knows that one by its identity
        kernel = functools.partial(run_kernel, kernel)
    library(name.partition("::")[0]).impl(name, kernel, key or WHOLE_KEY)
    if not key:
        native.route_as_whole(name, above_autograd)


def register_autograd_kernel(name: str, kernel: Callable[..., Any], key: str = _FUSED_AUTOGRAD_KEY) -> None:
    """`kernel` first gets a function that runs the op below autograd. Calling the op anew would be profiled twice."""
    op = find_op(name)

    def with_keys(keys: torch.DispatchKeySet, /, *args: Any, **kwargs: Any) -> Any:
        def below_autograd(*args: Any, **kwargs: Any) -> Any:
            with torch._C._AutoDispatchBelowAutograd():
                return op.redispatch(keys & torch._C._after_autograd_keyset, *args, **kwargs)

        return kernel(below_autograd, *args, **kwargs)

    library(op.namespace).impl(name, functools.partial(run_kernel, with_keys), key, with_keyset=True)


def register_host_kernel(
    name: str, kernel: Callable[..., Any], when: native.Trigger = ALWAYS, any_device: tuple[str, ...] = ()
) -> None:
    """`kernel` gets host twins and returns host tensors; calls on which `when` does not fire go to the CPU's kernel.

    It runs without autograd, autocast or the program's modes. Trailing arguments at their defaults are not passed.
    """
    register_kernel(name, kernel, _PYTHON_HOST_KEY)
    native.route_to_host(name, any_device)
    native.detour(name, when)


@contextlib.contextmanager
def as_one_kernel() -> Iterator[None]:
    """The ops in this block stand for one kernel of the card's, so their own rules do not apply."""
    outer = native.set_beneath_watched_op(True)
    try:
        yield
    finally:
        native.set_beneath_watched_op(outer)


def draw_seed_and_offset() -> tuple[int, int]:
    """Inside a host kernel, the next draw of the device's default generator, for `native.host_generator`."""
    return native.draw(native.default_generator(native.device_of_running_call()))


def call_with_all_arguments(
    op: torch._ops.OpOverload, values: list[Any], kernel: Callable[..., Any] | None = None
) -> Any:
    """Calls `op`, or `kernel` in its place, with one value for each argument of its schema."""
    pairs = list(zip(op._schema.arguments, values, strict=True))
    return (kernel or op)(
        *(value for argument, value in pairs if not argument.kwarg_only),
        **{argument.name: value for argument, value in pairs if argument.kwarg_only},
    )


def register_fake(name: str, kernel: Callable[..., Any]) -> None:
    """As `torch.library.register_fake`, without its search for the caller's source line, which import cannot afford."""
    holder = torch._library.simple_registry.singleton.find(name).fake_impl
    holder.register(kernel, "torch_npu", lib=library(name.partition("::")[0]))
