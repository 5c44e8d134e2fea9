"""One call as a rule sees it, and what a rule can say about it."""

import functools
from typing import Any

import torch
from torch import Tensor

from torch_npu._card import findings, options
from torch_npu._card.findings import Finding, Kind
from torch_npu._card.rules import upstream
from torch_npu._card.rules.upstream import Kernel, Route
from torch_npu._core import dispatch
from torch_npu._core.values import tensors_in


class Call:
    def __init__(self, name: str, args: list[Any], results: list[Any] | None = None) -> None:
        self.name = name
        self.op = name.removeprefix("aten::")
        self.args = args
        self.results = results or []
        self.settled = False  # no further rule need look at it
        self.replacement: torch.dtype | torch.memory_format | None = None  # for the argument of its type
        self.error: BaseException | None = None
        self.reason_to_wait = ""

    def __getitem__(self, argument: str) -> Any:
        """None if this overload has no such argument."""
        position = _positions(self.name).get(argument)
        return None if position is None else self.args[position]

    @property
    def kernel(self) -> Kernel:
        return upstream.kernels()[self.op]

    @property
    def takes_older_kernel(self) -> bool:
        """JIT compilation sends an op to its aclop kernel, to which the aclnn kernel's limits do not apply."""
        return self.kernel.route is Route.BOTH and options.jit_compile()

    @functools.cached_property
    def tensors(self) -> list[tuple[str, Tensor]]:
        """The arguments that hold data on the device, with their names."""
        return [
            (argument, tensor)
            for argument, position in _positions(self.name).items()
            for tensor in tensors_in(self.args[position])
            if tensor.device.type == "npu" and tensor.numel()
        ]

    @functools.cached_property
    def dtypes(self) -> list[tuple[str, torch.dtype]]:
        """What the kernel computes in. A factory such as `ones_like` only writes its result."""
        if "device" not in _positions(self.name):
            return [(argument, tensor.dtype) for argument, tensor in self.tensors]
        if self["device"] is not None and self["device"].type != "npu":
            return []
        return [("self", self["dtype"])] if self["dtype"] else [("self", t.dtype) for _, t in self.tensors[:1]]

    def refuse(self, error: Exception, source: str, fix: str = "") -> None:
        self.settled = True
        findings.refuse(self.name, error, source=source, fix=fix, args=self.args)

    def doubt(self, text: str, source: str, fix: str = "") -> None:
        """The card may refuse this, but nothing confirms it."""
        self.settled = True
        self.note(Kind.UNCONFIRMED, text, source, fix)

    def wait(self, reason: str) -> None:
        """The host waits for the device here."""
        self.settled, self.reason_to_wait = True, reason

    def note(self, kind: Kind, text: str = "", source: str = "", fix: str = "") -> None:
        findings.note(Finding(kind, self.name, text, source, fix, self.args))


@functools.cache
def _positions(name: str) -> dict[str, int]:
    return {argument: position for position, argument in enumerate(dispatch.argument_names(name))}
