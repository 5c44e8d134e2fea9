"""How an op's body refuses a call. Each error gives the op, the argument, what is needed and what arrived."""

from collections.abc import Collection, Sequence
from contextvars import ContextVar
from typing import NoReturn

import torch
from torch import Tensor

from torch_npu._card import findings, runtime
from torch_npu._card.chips import Family
from torch_npu._card.errors import Code, aclnn_failure, refusal
from torch_npu._card.per_chip import PerChip
from torch_npu._card.rules.cann import MAX_RANK
from torch_npu._ops.upstream import APIS

# The limits that upstream's pages give on sizes, dtypes and layouts are mostly those of the chips before the 950.
HAS_PAGE_LIMITS = PerChip(True, A5=False)

running_op: ContextVar[str] = ContextVar("running_op", default="")
running_args: ContextVar[tuple[object, ...]] = ContextVar("running_args", default=())
# Patterns are traced with toy shapes that no card would take, so the card's limits do not apply to fake tensors.
is_tracing: ContextVar[bool] = ContextVar("is_tracing", default=False)


def require(
    holds: object, argument: str, needed: str, got: object, code: Code | None = Code.PARAM, *, upstream: str = ""
) -> None:
    """Without this the result has no meaning. Reads as "`argument` must `needed`, but got `got`".

    Where upstream's own C++ makes the check, `upstream` is its text, and `code` its error code or None. Other checks
    are CANN's, and read as a failure of the op's aclnn call.
    """
    if not holds:
        raise _error(argument, needed, got, code, upstream)


def limit(
    holds: object, argument: str, needed: str, got: object, code: Code | None = Code.PARAM, *, upstream: str = ""
) -> None:
    """As `require`, for what the card demands and the maths does not. Unless the rules raise, the op must go on."""
    if not holds:
        refuse(_error(argument, needed, got, code, upstream))


def refuse(error: Exception, source: str = "", fix: str = "") -> None:
    """As `limit`, for an error whose words callers match on. The source is by default the op's own page."""
    if not is_tracing.get():
        findings.refuse(running_op.get(), error, source=source or _own_page(), fix=fix, args=running_args.get())


def note(text: str, fix: str = "", source: str = "") -> None:
    """The card takes this call, but does something that its author may not expect."""
    if not is_tracing.get():
        findings.note_difference(running_op.get(), text, source=source or _own_page(), fix=fix)


def limit_dtype(argument: str, tensor: Tensor | None, dtypes: Collection[torch.dtype]) -> None:
    if tensor is not None and tensor.dtype not in dtypes:
        limit(False, argument, f"have dtype {one_of(dtypes)}", tensor.dtype, Code.TYPE)


def limit_chip(families: Collection[Family], argument: str = "this op") -> None:
    chip = runtime.chip()
    if chip.family not in families:
        names = one_of([family.value for family in families])
        limit(False, argument, f"run on a chip of the {names} series", chip.name, Code.NOT_SUPPORT)


def on_this_chip() -> str:
    return f"on {runtime.chip().name}"


def limit_not_empty(**tensors: Tensor) -> None:
    for argument, tensor in tensors.items():
        limit(tensor.numel(), argument, "not be empty", tensor.shape)


def limit_choice(argument: str, value: object, choices: Collection[object], when: str) -> None:
    if value not in choices:
        limit(False, argument, f"be {one_of(choices)} {when}", value)


def limit_rank(argument: str, tensor: Tensor, most: int = MAX_RANK) -> None:
    if tensor.dim() > most:
        limit(False, argument, f"have at most {most} dimensions", tensor.shape)


def required(argument: str, tensor: Tensor | None, when: str = "") -> Tensor:
    """An optional tensor that this call cannot do without."""
    if tensor is None:
        raise _error(argument, f"be given {when}".rstrip(), None, Code.PARAM)
    return tensor


def require_integers(argument: str, tensor: Tensor) -> None:
    require(not tensor.is_floating_point(), argument, "hold integers", tensor.dtype)


def require_rank(argument: str, tensor: Tensor | None, *ranks: int) -> None:
    if tensor is not None and tensor.dim() not in ranks:
        require(False, argument, f"have {one_of(ranks)} dimensions", tensor.shape)


def require_shape(argument: str, tensor: Tensor | None, *shapes: tuple[int, ...]) -> None:
    if tensor is not None and not any(tensor.shape == tuple(shape) for shape in shapes):
        require(False, argument, f"have shape {one_of([list(shape) for shape in shapes])}", tensor.shape)


def require_choice(argument: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        require(False, argument, f"be {one_of(choices)}", value)


def wrapped_dim(argument: str, dim: int, rank: int) -> int:
    rank = max(rank, 1)
    require(-rank <= dim < rank, argument, f"be from {-rank} to {rank - 1}", dim)
    return dim % rank


def require_sizes(argument: str, sizes: Sequence[int], count: int | None = None, least: int = 0) -> None:
    fits = count in (None, len(sizes)) and all(size >= least for size in sizes)
    require(fits, argument, f"hold {'only' if count is None else count} sizes of {least} or more", sizes)


def broadcasts_to(shape: Sequence[int], target: Sequence[int]) -> bool:
    sizes = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(size in (1, full) for size, full in sizes)


def not_emulated(option: str) -> NoReturn:
    """The op's `missing` list must name the option too."""
    raise NotImplementedError(f"{running_op.get()}: the card supports {option}, and the emulator does not yet.")


def _own_page() -> str:
    return f"upstream's documentation of torch_npu.{running_op.get()}"


def _error(argument: str, needed: str, got: object, code: Code | None, upstream: str = "") -> RuntimeError:
    ours = f"{running_op.get()}: {argument} must {needed}, but got {_show(got)}."
    if upstream:
        return RuntimeError(f"{refusal(upstream, code) if code else upstream}\n{ours}")
    api = APIS.get(running_op.get())
    return aclnn_failure(api, ours) if api and not is_tracing.get() else refusal(ours, code or Code.PARAM)


def _show(value: object) -> str:
    if isinstance(value, torch.Size):
        return f"shape {list(value)}"
    return "''" if isinstance(value, str) and not value else str(value).removeprefix("torch.")


def one_of(choices: Collection[object]) -> str:
    *others, last = map(_show, choices)
    return f"{', '.join(others)} or {last}" if others else last
