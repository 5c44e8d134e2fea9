"""What the core asks of a dry run. Tensors are the host's, and `args` has one value for each argument of the schema."""

import functools
import re
from typing import Any

import torch
from torch import Tensor

from torch_npu._card import findings
from torch_npu._card.dtypes import INDICES
from torch_npu._card.settings import RulesMode
from torch_npu._core import launch, native
from torch_npu._core.dispatch import HOST, PYTHON_HOST_KEYS, argument_names, call_with_all_arguments, find_op
from torch_npu._core.values import tensors_in
from torch_npu._dry_run import bounds, notes, shapes, stand_ins
from torch_npu._dry_run.shapes import Layout, NoShapes
from torch_npu._ops.registry import REGISTRY, FusedOp

_READS = ("aten::_local_scalar_dense", "aten::equal")
# Stand-ins must neither fail an assertion nor make a loss scaler skip the optimizer's step.
_VERDICTS = re.compile(r"aten::(_assert_async|_amp_foreach_non_finite_check_and_unscale_|_linalg_check_errors)")
# Their counts and row numbers steer the program, and depend only on the small arguments.
_ROUTES_TOKENS = re.compile(r"npu::.*(init_routing|re_routing|token_permute(?!.*grad))")
_ROUTED_WIDTH = 32
_MOST_COMPUTED = 256 << 20


def has_hollow_result(name: str, args: list[Any]) -> bool:
    """A call on small arguments is about to allocate much. It may be only a temporary."""
    try:
        layouts = shapes.of_results(name, args, False) if name != launch.OP else ()
    except Exception:  # the kernel will say what is wrong
        return False
    return any(native.would_be_hollow(layout.nbytes, layout.dtype) for layout in _layouts_in(layouts))


def is_skipped(name: str, args: list[Any]) -> bool:
    """A call has a stand-in or a hollow argument, and may tell the host about it."""
    read = args if name in _READS else bounds.depends_on_values(name, _by_name(name, args))
    if any(not native.holds_values(x) and (name in _READS or not native.is_hollow(x)) for x in tensors_in(read)):
        notes.stand_in_read(name, read)
    return bool(_VERDICTS.match(name))


def results(name: str, args: list[Any], is_detoured: bool, failure: str) -> list[Any] | None:
    """Stands in for a kernel, which may have failed on stand-ins. None leaves the call to the kernel after all."""
    given = _by_name(name, args)
    if name == launch.OP:
        return _launch(given, failure)
    if _VERDICTS.match(name):
        return []
    if name in _READS:
        return None if failure else [stand_ins.scalar(name, args[0])]
    fused = _fused_ops(len(REGISTRY)).get(name)
    try:
        made = _of_fused_op(fused, args, given) if fused else _of_op(name, args, given, is_detoured)
    except NoShapes:
        if not failure and sum(tensor.nbytes for tensor in tensors_in(args)) > _MOST_COMPUTED:
            raise NotImplementedError(
                f"A dry run cannot tell the shapes of the results of {name}, which has no meta kernel for this call. "
                "For an op of your own, add one with torch.library.register_fake."
            ) from None
        return None
    if failure:
        notes.unchecked(name, f"failed on stand-ins, and went on: {failure.strip().splitlines()[0]}")
    return made


def _launch(given: dict[str, Any], failure: str) -> list[Any] | None:
    """A collective must still meet the other ranks', and leaves out large payloads by itself."""
    if not given["name"].startswith("hccl "):
        notes.unchecked(given["name"], f"failed on stand-ins: {failure.splitlines()[0]}" if failure else "was not run")
    elif failure:
        return None
    else:
        given["work"](*given["reads"], *given["writes"])
    return []


def _of_op(name: str, args: list[Any], given: dict[str, Any], is_detoured: bool) -> list[Any]:
    if bounds.depends_on_values(name, given):
        layouts = bounds.of_results(name, given)
    else:
        layouts = shapes.of_results(name, args, is_detoured)
    made = []
    for layout, out in zip(layouts, _returned_arguments(name), strict=False):
        if out is None:
            made.append(_new(layout))
        elif out.is_out and isinstance(layout, Layout):
            made.append(_resized(given[out.name], layout))
        else:  # an op that works in place leaves what was there
            made.append(given[out.name] if name == "aten::copy_" else None)
    for tensor in tensors_in(made):
        stand_ins.fill(tensor, name, given)
    return made


def _resized(out: Tensor, layout: Layout) -> Tensor:
    """A kernel that was stopped at its allocation has left the new shape without the storage."""
    is_large = native.would_be_hollow(out.nbytes, out.dtype) and not native.is_hollow(out)
    if is_large and out.untyped_storage().nbytes() < out.nbytes:
        out.resize_(0)
    return out if out.shape == layout.shape else out.resize_(layout.shape)


def _of_fused_op(op: FusedOp, args: list[Any], given: dict[str, Any]) -> list[Any]:
    overload = find_op(op.kernel_name)
    made = shapes.one_for_each_result(overload, call_with_all_arguments(overload, args, op.without_values))
    if op.needs_values:
        notes.unchecked(op.qualified_name, f"needs values to check: {op.needs_values}")
    made = [_new(result) for result in made]
    for tensor in tensors_in(made):
        stand_ins.fill(tensor, op.qualified_name, given)
    if _ROUTES_TOKENS.match(op.qualified_name):
        _route_narrow_tokens(overload, args, made)
    return made


def _route_narrow_tokens(op: torch._ops.OpOverload, args: list[Any], made: list[Any]) -> None:
    """Gives the integer results their true values, by routing tokens of a few zeros each."""
    tokens = args[0]
    try:
        with stand_ins.keeping_values(), findings.using_mode(RulesMode.OFF):
            narrow = [tokens.new_zeros(*tokens.shape[:-1], _ROUTED_WIDTH), *args[1:]]
            routed = call_with_all_arguments(op, narrow, functools.partial(op.redispatch, PYTHON_HOST_KEYS))
    except (RuntimeError, ValueError, IndexError, NotImplementedError):
        return notes.assumed(op.name(), "gave zeros for its counts and row numbers")
    for result, true in zip(tensors_in(made), tensors_in(routed), strict=False):
        if result.dtype in INDICES and result.shape == true.shape:
            result.copy_(true)


def _new(result: Any) -> Any:
    if isinstance(result, Layout):
        return result.on(HOST)
    if isinstance(result, Tensor):
        return torch.empty(result.shape, dtype=result.dtype, device=HOST)
    return list(map(_new, result)) if isinstance(result, list | tuple) else result


def _layouts_in(values: Any) -> list[Layout]:
    if isinstance(values, Layout):
        return [values]
    return [layout for value in values for layout in _layouts_in(value)] if isinstance(values, list | tuple) else []


def _by_name(name: str, args: list[Any]) -> dict[str, Any]:
    return dict(zip(argument_names(name), args, strict=True))


@functools.cache
def _returned_arguments(name: str) -> list[torch._C.Argument | None]:
    """For each result, the argument that it is."""
    schema = find_op(name)._schema
    written = {frozenset(arg.alias_info.before_set): arg for arg in schema.arguments if arg.alias_info}
    return [written.get(frozenset(out.alias_info.before_set)) if out.alias_info else None for out in schema.returns]


@functools.lru_cache(maxsize=1)
def _fused_ops(count: int) -> dict[str, FusedOp]:
    """By their kernels' names. `count` tells when a companion package has added ops."""
    return {op.kernel_name: op for op in REGISTRY.values()}
