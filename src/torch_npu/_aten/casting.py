"""Runs an op's CPU kernel on arguments cast as the card casts them. `cast_tables` says which op gets which casts."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch_npu._aten import undeclared_writes
from torch_npu._aten.overloads import has_kernel, overloads_of
from torch_npu._card.dtypes import FLOATS, HALF
from torch_npu._core import native
from torch_npu._core.dispatch import argument_names, as_one_kernel, find_op, register_host_kernel, register_kernel

_KEYS_THAT_SERVE_THE_CPU = ("CPU", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")
# In `Casts.results`: the dtype to which the arguments promote.
PROMOTED = "<promoted>"


@dataclass(frozen=True)
class Casts:
    # Calls in these dtypes run in float32, and their results are rounded once.
    wide: tuple[torch.dtype, ...] = ()
    # So do calls that mix float dtypes.
    promotes: bool = False
    # Arguments that the CPU's kernel widens by itself, once it sees a float32 parameter beside them.
    widened_by_kernel: tuple[str, ...] = ()
    # For each result, its dtype or the argument whose dtype it has. By default, the first float argument's.
    results: tuple[str | torch.dtype, ...] = ()
    # Arguments that may be int32 where the CPU demands int64.
    indices: tuple[str, ...] = ()

    def trigger(self) -> native.Trigger:
        dtypes = (*self.wide, torch.int32) if self.indices else self.wide
        return native.Trigger(dtypes=dtypes, mixed=FLOATS if self.promotes else ())


class _CastingKernel:
    def __init__(self, name: str, casts: Casts, is_composite: bool) -> None:
        self._name, self._casts, self._is_composite = name, casts, is_composite

    @functools.cached_property
    def _arguments(self) -> list[torch._C.Argument]:
        return find_op(self._name)._schema.arguments

    @functools.cached_property
    def _outs(self) -> set[str]:
        return {argument.name for argument in self._arguments if argument.is_out}

    @functools.cached_property
    def _written(self) -> set[str]:
        declared = (arg.name for arg in self._arguments if arg.alias_info and arg.alias_info.is_write)
        return {*declared, *undeclared_writes.of(self._name)}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        op, names = find_op(self._name), argument_names(self._name)
        given = dict(zip(names, args, strict=False), **kwargs)
        floats = self._floats_to_widen(given)
        cast = given | {name: self._widen(name, tensor) for name, tensor in self._not_left_to_kernel(floats).items()}
        if floats and given.get("dtype") is not None:
            cast["dtype"] = torch.float32
        for name in self._casts.indices:
            if isinstance(given.get(name), Tensor) and given[name].dtype is torch.int32:
                cast[name] = given[name].long()

        run = op.decompose if self._is_composite else op
        results = run(*(cast[name] for name in names[: len(args)]), **{name: cast[name] for name in kwargs})

        for name in self._written.intersection(given):
            if cast[name] is not given[name]:
                given[name].resize_(cast[name].shape).copy_(cast[name])
        if not floats:
            return results
        if isinstance(results, Tensor):
            return self._narrow(results, 0, given, cast, floats)
        return results and tuple(self._narrow(x, index, given, cast, floats) for index, x in enumerate(results))

    def _floats_to_widen(self, given: dict[str, Any]) -> dict[str, Tensor]:
        """Nothing if the call is for the CPU's kernel to take, or refuse, as it stands."""
        floats = {
            name: value
            for name, value in given.items()
            if isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())
        }
        dtypes = {tensor.dtype for tensor in floats.values()}
        if given.get("dtype") not in (None, *dtypes.intersection(HALF)) or not dtypes.issubset(FLOATS):
            return {}
        is_wide = self._casts.promotes if len(dtypes) > 1 else not dtypes.isdisjoint(self._casts.wide)
        return floats if is_wide else {}

    def _not_left_to_kernel(self, floats: dict[str, Tensor]) -> dict[str, Tensor]:
        others = {name: x for name, x in floats.items() if name not in self._casts.widened_by_kernel}
        is_uniform = len({x.dtype for name, x in floats.items() if name not in others}) == 1
        return others if is_uniform and floats.get("weight") is not None and not self._outs else floats

    def _widen(self, name: str, tensor: Tensor) -> Tensor:
        if name in self._outs and tensor.dtype in HALF:
            return torch.empty_like(tensor, dtype=torch.float32)
        return tensor.float()

    def _narrow(
        self, result: Any, index: int, given: dict[str, Any], cast: dict[str, Any], floats: dict[str, Tensor]
    ) -> Any:
        for name in self._written.intersection(floats):
            if result is cast[name]:
                return given[name]
        if not isinstance(result, Tensor) or result.dtype is not torch.float32:
            return result
        like = self._casts.results[index] if self._casts.results else ""
        if like == PROMOTED:
            like = functools.reduce(torch.promote_types, (tensor.dtype for tensor in floats.values()))
        return result.to(like if isinstance(like, torch.dtype) else floats.get(like, next(iter(floats.values()))).dtype)


def register(op_name: str, casts: Casts) -> None:
    """Covers the functional, in-place and `out=` forms."""
    for name in overloads_of(op_name):
        if any(has_kernel(name, key) for key in _KEYS_THAT_SERVE_THE_CPU):
            register_host_kernel(name, _CastingKernel(name, casts, False), casts.trigger())


def register_composite(op_name: str, casts: Casts) -> None:
    """For an op that is one kernel on the card and several in PyTorch. Its casts run on the device, under autograd."""
    for name in overloads_of(op_name):
        kernel = as_one_kernel()(_CastingKernel(name, casts, True))
        register_kernel(name, kernel, above_autograd=True)
