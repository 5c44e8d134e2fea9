"""The form of a fused op: a typed record of the call, with its checks, its result shapes and its maths."""

from functools import cached_property
from typing import Any

from torch import Tensor
from typing_extensions import Self, dataclass_transform

from torch_npu._core import native


@dataclass_transform(kw_only_default=True)
class FusedCall:
    """A subclass annotates one field for each argument, named as in the schema, where `self` is `input`.

    A field with a value in the class is one that some version of the op lacks. What two parts both need is a
    `cached_property`. It is no dataclass, since making several hundred of those takes longer than the whole import.
    """

    def __init__(self, /, **arguments: Any) -> None:
        self.__dict__ = arguments

    def check(self) -> None:
        """Refuses all that can be refused without reading a tensor's values. It changes no field."""

    def shapes(self) -> Any:
        """Empty results, made with `new_empty`. Tracing calls it without `check`, and with symbolic sizes."""
        raise NotImplementedError

    def compute(self) -> Any:
        """The maths, after `check`, with the few checks that need values."""
        raise NotImplementedError

    def replace(self, **changes: Any) -> Self:
        kind = type(self)
        fields = {name: x for name, x in vars(self).items() if not isinstance(getattr(kind, name, 0), cached_property)}
        return kind(**fields | changes)


def leave_unwritten(part: Tensor, fill: float = 0) -> None:
    """For the part of a result that the card's kernel does not write. No program may rely on what it holds."""
    part.fill_(fill)
    if native.is_watching(native.Watching.HAZARDS):
        native.note_unwritten(part)
