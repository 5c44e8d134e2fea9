"""Versions of an op that share a record, though their schemas spell its arguments differently."""

from typing import Any, ClassVar

from torch import Tensor

from torch_npu._ops.call import FusedCall
from torch_npu._ops.checks import limit


class VersionedCall(FusedCall):
    names: ClassVar[dict[str, str]] = {}  # for a field of the shared record, the argument that fills it

    def __init__(self, **arguments: Any) -> None:
        self.__dict__ = arguments
        arguments.update({field: arguments[name] for field, name in self.names.items() if name in arguments})

    def name(self, field: str) -> str:
        return self.names.get(field, field)

    def limit_absent(self, when: str, *fields: str) -> None:
        for field in fields:
            if (given := getattr(self, field)) is not None:
                limit(False, self.name(field), f"be None {when}", given.shape if isinstance(given, Tensor) else given)
