"""What each function that a kernel calls means here."""

import builtins
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime.jit import JITFunction, KernelInterface

from _torch_npu_triton import functions, numerics, reductions, rewrite, strays, windows
from _torch_npu_triton.blocks import Block, block_of, planned, to_block, unwrap
from _torch_npu_triton.functions import elementwise


def resolve(function: Any) -> Callable[..., Any]:
    """Every call in a kernel asks here first. So Triton's own functions stay as they are, for a GPU to use."""
    if found := _MEANINGS.get(id(function)):
        return found
    if isinstance(function, KernelInterface):
        return body_of(function)
    if hasattr(function, "takes_blocks"):
        return function
    if tl.core.is_builtin(function):
        return _MEANINGS.setdefault(id(function), planned(function))
    if getattr(function, "__module__", None) == "triton.language.extra.libdevice":
        raise NotImplementedError(f"On Ascend, {function.__name__} is in triton.language.extra.cann.libdevice.")
    return function


def as_jit(kernel: Any) -> JITFunction:
    """Under `TRITON_INTERPRET=1` the decorator gives an object that knows less about its function."""
    while not callable(getattr(kernel.fn, "__get__", None)):
        kernel = kernel.fn
    if isinstance(kernel, JITFunction):
        return kernel
    if "_npu_jit" not in vars(kernel):
        kernel._npu_jit = JITFunction(kernel.fn, **kernel.kwargs)
    return kernel._npu_jit


def body_of(kernel: Any) -> Callable[..., Any]:
    kernel = kernel if isinstance(kernel, JITFunction) else as_jit(kernel)
    source, body = vars(kernel).get("_npu_body", (None, None))
    if source is not kernel.src:
        body = rewrite.compile_body(kernel, _HELPERS)
        kernel._npu_body = kernel.src, body
    return body


def _assigned(value: Any) -> Any:
    return to_block(value) if isinstance(value, (int, float)) else value


def _logical(method: Callable[..., Any], decides: bool) -> Callable[..., Any]:
    """`and` and `or`. Only a constant cuts the rest short."""
    combine = planned(method)

    def call(left: Any, rest: Callable[[], Any]) -> Any:
        if not isinstance(left, Block):
            return left if bool(left) is decides else rest()
        right = rest()
        if not isinstance(right, Block):
            return right if bool(right) is decides else left
        return combine(left, right)

    return call


def _extreme(of_blocks: Callable[..., Any], of_constants: Callable[..., Any]) -> Callable[..., Any]:
    pair = planned(of_blocks)

    def call(*args: Any, **kwargs: Any) -> Any:
        if not any(isinstance(arg, Block) for arg in args):
            return of_constants(*args)
        return functools.reduce(functools.partial(pair, **kwargs), args)

    return call


def _max(input: Block, axis: int | None = None, *args: Any, propagate_nan: Any = False, **kwargs: Any) -> Any:
    result = body_of(tl.max)(input, axis, *args, **kwargs)
    if propagate_nan in (False, tl.PropagateNan.NONE) or isinstance(result, tuple):
        return result
    return type(result)(np.max(numerics.widen(input.data), axis).reshape(result.shape).astype(result.data.dtype))


def _reducing(ufunc: np.ufunc, general: Callable[..., Any]) -> Callable[..., Any]:
    """A shorter way for the plain calls, which kernels make in their inner loops."""

    def call(input: Block, axis: int | None = None, *args: Any, **kwargs: Any) -> Any:
        if args or kwargs or input.data.itemsize < 4:
            return general(input, axis, *args, **kwargs)
        return block_of(ufunc.reduce(input.data, axis, input.data.dtype), input.dtype)

    return call


def _combining(apply: Callable[..., Any]) -> Callable[..., Any]:
    return lambda input, axis, combine_fn, *args, **kwargs: apply(input, axis, resolve(combine_fn), *args, **kwargs)


def _is_instance(value: Any, kinds: Any) -> bool:
    kinds = kinds if isinstance(kinds, tuple) else (kinds,)
    counterpart = tl.tensor if isinstance(value, Block) else tl.tuple if isinstance(value, tuple) else tl.constexpr
    return counterpart in kinds or isinstance(value, kinds)


def _cache_hints(modifier: str, policy: str) -> dict[str, str]:
    """They have no effect, but the front end checks them. A call with no keywords finds its plan sooner."""
    return {"cache_modifier": modifier, "eviction_policy": policy} if modifier or policy else {}


def _load(
    pointer: Any,
    mask: Any = None,
    other: Any = None,
    boundary_check: Any = (),
    padding_option: str = "",
    cache_modifier: str = "",
    eviction_policy: str = "",
    volatile: bool = False,
    care_padding: bool = True,
) -> Block:
    if pointer.__class__ is not windows.BlockPointer:
        if boundary_check or padding_option:
            raise ValueError("boundary_check and padding_option are only for block pointers.")
        return strays.load(pointer, mask, other, **_cache_hints(cache_modifier, eviction_policy))
    if mask is not None or other is not None:
        raise ValueError("A block pointer takes no mask and no other.")
    return pointer.read(boundary_check, padding_option)


def _store(
    pointer: Any,
    value: Any,
    mask: Any = None,
    boundary_check: Any = (),
    cache_modifier: str = "",
    eviction_policy: str = "",
) -> None:
    if pointer.__class__ is not windows.BlockPointer:
        if boundary_check:
            raise ValueError("boundary_check is only for block pointers.")
        _store_to_pointers(pointer, value, mask, **_cache_hints(cache_modifier, eviction_policy))
    elif mask is not None:
        raise ValueError("A block pointer takes no mask.")
    else:
        pointer.write(value, boundary_check)


def _refuse(name: str) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> None:
        raise NotImplementedError(f"tl.{name} is not emulated.")

    return call


_IN_TL: dict[str, Callable[..., Any]] = {
    **{name: elementwise(getattr(np, name)) for name in ("cos", "exp", "exp2", "log", "log2", "sin", "sqrt", "floor")},
    "abs": elementwise(np.abs, takes_ints=True),
    "ceil": elementwise(np.ceil, takes_ints=True),
    "div_rn": elementwise(np.divide),
    "erf": elementwise(functions.from_torch(torch.erf)),
    "fma": elementwise(numerics.multiply_add, takes_ints=True),
    "rsqrt": elementwise(lambda x: 1 / np.sqrt(x)),
    "sqrt_rn": elementwise(np.sqrt),
    "umulhi": elementwise(numerics.multiply_high, takes_ints=True),
    "associative_scan": _combining(reductions.scan),
    "reduce": _combining(reductions.reduce),
    "max": _reducing(np.fmax, _max),
    "min": _reducing(np.fmin, lambda *args, **kwargs: body_of(tl.min)(*args, **kwargs)),
    "sum": _reducing(np.add, lambda *args, **kwargs: body_of(tl.sum)(*args, **kwargs)),
    "cast": functions.cast,
    "flip": functions.flip,
    "sort": functions.sort,
    "topk": functions.topk,
    "load": _load,
    "store": _store,
    "where": strays.where,
    "make_block_ptr": windows.make_block_ptr,
    "make_tensor_descriptor": windows.Descriptor,
    "load_tensor_descriptor": windows.Descriptor.load,
    "store_tensor_descriptor": windows.Descriptor.store,
    "range": functions.loop,
    "static_range": functions.static_range,
    "static_assert": functions.static_assert,
    "static_print": print,
    "device_assert": functions.device_assert,
    "device_print": functions.device_print,
    "constexpr": lambda value: value,
    "condition": lambda arg1, disable_licm=False: arg1,
    "tuple": tuple,
    **dict.fromkeys(("max_constancy", "max_contiguous", "multiple_of"), lambda input, values: input),
    **dict.fromkeys(("assume", "debug_barrier"), lambda *args: None),
    **{name: _refuse(name) for name in ("dot_scaled", "inline_asm_elementwise", "map_elementwise")},
}
# By `id`, because hashing a kernel reads the source of all that it calls.
_MEANINGS: dict[int, Callable[..., Any]] = {
    **{id(getattr(tl, name)): meaning for name, meaning in _IN_TL.items()},
    id(tl.core._reduce_with_indices): _combining(reductions.reduce_with_indices),
    id(tl.core.advance): windows.advance,
    id(builtins.range): functions.loop,
    id(builtins.print): functions.device_print,
    id(builtins.min): _extreme(tl.minimum, min),
    id(builtins.max): _extreme(tl.maximum, max),
    id(builtins.isinstance): _is_instance,
}
_store_to_pointers = planned(tl.store)
_not = planned(tl.tensor.__not__)
_HELPERS = rewrite.Helpers(
    resolve=resolve,
    unwrap=unwrap,
    assigned=_assigned,
    value_of=lambda owner: getattr(owner, "value", owner),
    both=_logical(tl.tensor.logical_and, decides=False),
    either=_logical(tl.tensor.logical_or, decides=True),
    negate=lambda value: _not(value) if isinstance(value, Block) else not value,
    check=functions.device_assert,
)


def add_method(name: str, function: Any) -> None:
    setattr(Block, name, lambda *args, **kwargs: resolve(function)(*args, **kwargs))


def _add_methods() -> None:
    for name, member in vars(tl.tensor).items():
        if not name.startswith("_") and callable(member):
            add_method(name, vars(tl).get(name, member))
    Block.to = functions.cast  # type: ignore[attr-defined]
    windows.BlockPointer.load, windows.BlockPointer.store = _load, _store  # type: ignore[attr-defined]


_add_methods()
