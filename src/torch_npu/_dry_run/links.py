"""hccl in a dry run: between processes without the hollow payloads, or with one process standing for one rank."""

from collections.abc import Iterable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from torch_npu._core import native
from torch_npu._core.dispatch import HOST
from torch_npu._hccl.link import Link, Parts

_VALUES, _STAND_INS, _HOLLOW = range(3)
_Reduce = dist.ReduceOp.RedOpType

# What a lone rank is taken to receive: the last integers of that size that it sent, such as a pipeline's shapes.
_last_sent: dict[tuple[torch.dtype, int], Tensor] = {}


def _content(parts: Iterable[Tensor]) -> int:
    return max(map(_content_of, parts), default=_VALUES)


def _content_of(part: Tensor) -> int:
    if native.is_hollow(part):
        return _HOLLOW
    return _VALUES if native.holds_values(part) else _STAND_INS


def _mark(parts: Iterable[Tensor]) -> None:
    for part in parts:
        native.mark_stand_in(part)


class DryLink(Link):
    """The ranks still check that they agree. Whether a tensor is hollow may differ between them, so they ask."""

    most_carried = 0

    def exchange(self, label: str, sends: Parts, receives: Parts) -> None:
        self.agree(label, sends, receives)
        content = self._worst_content([*sends.values(), *(x for x in receives.values() if native.is_hollow(x))])
        if content != _HOLLOW:
            super().exchange(label, sends, receives)
        if content != _VALUES:
            _mark(receives.values())

    def all_reduce(self, values: Tensor, op: _Reduce) -> None:
        content = self._worst_content([values])
        if content != _HOLLOW:
            super().all_reduce(values, op)
        if content != _VALUES:
            _mark([values])

    def _worst_content(self, parts: Iterable[Tensor]) -> int:
        content = torch.tensor([_content(parts)], device=HOST)
        super().all_reduce(content, dist.ReduceOp.MAX)
        return int(content)


class LoneLink(Link):
    """Connects to nobody. Every other rank is taken to be like this one, and so to hold the same values."""

    never_waits = True
    most_carried = 0

    def __init__(self, store: dist.Store, key: str, rank: int, names: Sequence[int], *_: object) -> None:
        self.rank, self.size = rank, len(names)
        self.identities = [str(name) for name in names]

    def close(self) -> None:
        """There is no connection."""

    interrupt = close

    def agree(self, label: str, sends: Parts, receives: Parts, carry: Tensor | None = None) -> Sequence[Tensor]:
        """Ranks that are alike agree."""
        return ()

    def exchange(self, label: str, sends: Parts, receives: Parts) -> None:
        if label == "send":
            for part in receives.values():
                part.fill_(1)  # to a vote, such as whether every stage of a pipeline knows its shapes, all say yes
            for part in sends.values():
                if not part.is_floating_point() and not native.is_hollow(part):
                    _last_sent[part.dtype, part.numel()] = part.clone()
        if _content([*sends.values(), *receives.values()]) != _HOLLOW:
            given = {peer: part.clone() for peer, part in sends.items()}
            for peer, part in receives.items():
                # An all-to-all gets back what it sends, so its counts match the rows that follow them.
                guesses = (given.get(peer if label == "all_to_all" else self.rank), given.get(self.rank))
                for guess in (*guesses, _last_sent.get((part.dtype, part.numel())) if label == "send" else None):
                    if guess is not None and (guess.dtype, guess.numel()) == (part.dtype, part.numel()):
                        part.copy_(guess)
                        break
        _mark(part for peer, part in receives.items() if peer != self.rank)

    def all_reduce(self, values: Tensor, op: _Reduce) -> None:
        if op == dist.ReduceOp.SUM:
            values.mul_(self.size)
        elif op == dist.ReduceOp.PRODUCT:
            values.pow_(self.size)
        elif op == dist.ReduceOp.BXOR:
            values.mul_(self.size % 2)
        _mark([values] * (self.size > 1))
