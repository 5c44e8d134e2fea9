"""Every custom op that upstream has, and whether it is emulated."""

import enum
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from torch_npu._card.chips import Family
from torch_npu._ops.registry import REGISTRY

UPSTREAM_NAMES = tuple(Path(__file__).with_name("upstream_names.txt").read_text().split())
_HANS = "Upstream does not describe the compressed format, so no bytes made here would be the card's."
# Why an op stays refused.
_REASONS = {
    "npu_hans_encode": _HANS,
    "npu_hans_decode": _HANS,
    "npu_matmul_compress_dequant": (
        "Its weight comes compressed for the 310P's hardware decompressor, in a format that nothing public defines."
    ),
}


class State(enum.Enum):
    EMULATED = "emulated"
    PARTLY = "partly emulated"
    NOT_YET = "not yet"


class Entry(NamedTuple):
    name: str
    state: State
    chips: str = ""
    has_gradient: bool = False
    missing: str = ""


def entries() -> list[Entry]:
    """One for each name, over all of its overloads."""
    return [_entry(name) for name in sorted({*UPSTREAM_NAMES, *(op.name for op in REGISTRY.values())})]


def exports() -> dict[str, Callable[..., Any]]:
    """The op names of `torch_npu`. Programs import them at module level, so even those not emulated must exist."""
    return {name: _refusing(name) for name in UPSTREAM_NAMES} | {op.name: op.packet for op in REGISTRY.values()}


def _entry(name: str) -> Entry:
    overloads = [op for op in REGISTRY.values() if op.name == name]
    if not overloads:
        return Entry(name, State.NOT_YET, missing=_REASONS.get(name, ""))
    missing = "; ".join(dict.fromkeys(option for op in overloads for option in op.missing))
    families = [family.value for family in Family if any(family in op.chips for op in overloads)]
    chips = "all" if len(families) == len(Family) else ", ".join(families)
    state = State.PARTLY if missing else State.EMULATED
    return Entry(name, state, chips, any(op.differentiable for op in overloads), missing)


def _refusing(name: str) -> Callable[..., NoReturn]:
    def refuse(*args: object, **kwargs: object) -> NoReturn:
        text = f"torch_npu.{name}: the card has this op, and the emulator does not yet. {_REASONS.get(name, '')}"
        raise NotImplementedError(text.rstrip())

    refuse.__name__ = refuse.__qualname__ = name
    refuse.__module__ = "torch_npu"
    return refuse
