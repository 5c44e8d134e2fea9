"""A connection between some ranks: Gloo, on host tensors, with every wait bounded and every fault named."""

import contextlib
import struct
import threading
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from torch_npu._card.errors import Code, Module, suffix
from torch_npu._core.dispatch import HOST
from torch_npu._hccl import presence
from torch_npu._hccl.neighbours import Neighbours

_LABEL_BYTES = 96
_CARRIED_BYTES = 64
_DTYPES = sorted({value for value in vars(torch).values() if isinstance(value, torch.dtype)}, key=str)
_DTYPE_NUMBERS = {dtype: number for number, dtype in enumerate(_DTYPES)}
_DTYPE_BITS = 8
_UNUSED_TAG = 1
_LOOK_FOR_EXITS_AFTER = 0.1  # seconds between polls

Parts = Mapping[int, Tensor]  # flat host tensors, by peer


class Limit(NamedTuple):
    seconds: float
    setting: str


class Fault(Exception):
    """The link is lost. Its text says why."""

    def __init__(self, text: str, code: Code) -> None:
        super().__init__(text)
        self.code = code


def failure(operation: str, text: str, code: Code) -> RuntimeError:
    return dist.DistBackendError(f"HCCL {operation} failed: {text}" + suffix(Module.DIST, code))


class Link:
    """`names` are the members' global ranks, for messages. `rank` and all peers are positions in it."""

    never_waits = False
    most_carried = _CARRIED_BYTES  # what `agree` can take along

    def __init__(
        self,
        store: dist.Store,
        key: str,
        rank: int,
        names: Sequence[int],
        identity: str,
        limit: Limit,
        closing: threading.Event,
    ) -> None:
        self._closing = closing
        self.rank, self.size, self._names = rank, len(names), names
        self._peers = [peer for peer in range(self.size) if peer != rank]
        self._row = struct.Struct(f"{_LABEL_BYTES}s{2 * self.size}q{_CARRIED_BYTES}x")
        self._table = bytearray(self._row.size * self.size)
        starts = range(0, len(self._table), self._row.size)
        self._rows = [memoryview(self._table)[start : start + self._row.size] for start in starts]
        self._neighbours, self._is_swapping = Neighbours(), False
        self._route_rows()
        self._carried_as: dict[tuple[torch.dtype, int], Sequence[Tensor]] = {}
        self.begin("", limit)
        with self._watching("the store"):
            # A store's client serves one thread at a time, and Gloo blocks in it.
            self._group_store = store.clone()  # type: ignore[attr-defined]
            store = dist.PrefixStore(f"hccl/{key}", self._group_store)
            session = self._meet(store, identity)
            self.identities = [store.get(f"{session}/{peer}").decode() for peer in range(self.size)]
        with self._watching():
            store = dist.PrefixStore(session, store)
            self._gloo: Any = dist.ProcessGroupGloo(store, rank, self.size, self._time_left())
        # Without a barrier, Gloo fails a rank that is still connecting when a faster one has finished and closed.
        with self._watching():
            self._neighbours.find(session, rank, self.size, barrier=lambda: self.agree("connect", {}, {}))
        self._route_rows()

    def begin(self, operation: str, limit: Limit) -> None:
        self._operation, self._limit = operation, limit
        self._deadline = time.monotonic() + limit.seconds

    def close(self) -> None:
        """The peers see it at once. Tracebacks may hold on to this object, so dropping it is not enough."""
        self._neighbours.close()
        del self._gloo, self._group_store

    def interrupt(self) -> None:
        """From another thread. Gloo fails all of a group's waits when one times out, and offers no other way."""
        self._neighbours.hang_up()
        for peer in self._peers:
            with contextlib.suppress(RuntimeError, AttributeError):  # or the link has closed meanwhile
                self._gloo.recv([host_buffer(1, torch.uint8)], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))

    def agree(self, label: str, sends: Parts, receives: Parts, carry: Tensor | None = None) -> Sequence[Tensor]:
        """Raises on every rank unless all make the same call, and each is sent what it expects.

        Gloo itself would abort the process on a difference in size, and mix the bytes of different dtypes.
        Returns each rank's `carry`, to be used before the next call.
        """
        codes = [_encode(parts.get(peer)) for parts in (sends, receives) for peer in range(self.size)]
        self._row.pack_into(self._rows[self.rank], 0, label.encode(), *codes)
        carried: Sequence[Tensor] = ()
        if carry is not None:
            if (kind := (carry.dtype, carry.nbytes)) not in self._carried_as:
                ends = (row[-_CARRIED_BYTES:][: carry.nbytes] for row in self._rows)
                self._carried_as[kind] = [torch.frombuffer(end, dtype=carry.dtype) for end in ends]
            carried = self._carried_as[kind]
            carried[self.rank].copy_(carry)
        self._swap_rows()
        if difference := self._find_difference(list(self._row.iter_unpack(self._table))):
            raise failure(self._operation, f"the ranks disagree: {difference}.", Code.PARAM)
        return carried

    def exchange(self, label: str, sends: Parts, receives: Parts) -> None:
        """Sends and receives all the parts at once, straight from and into their memory."""
        self.agree(label, sends, receives)
        sends = _apart_from(receives, sends, self.rank)
        if self.rank in receives and receives[self.rank].numel():
            receives[self.rank].view(torch.uint8).copy_(sends[self.rank].view(torch.uint8))
        self._transfer(sends, receives)

    def all_reduce(self, values: Tensor, op: dist.ReduceOp.RedOpType) -> None:
        """The ranks must have agreed."""
        if self.size > 1 and values.numel():
            options = dist.AllreduceOptions()
            options.reduceOp, options.timeout = dist.ReduceOp(op), self._time_left()
            with self._watching():
                self._gloo.allreduce([values], options).wait()

    def _route_rows(self) -> None:
        """Gloo takes the rows that no socket does."""
        rows = [torch.frombuffer(row, dtype=torch.uint8) for row in self._rows]
        self._distant_rows = {peer: rows[peer] for peer in self._peers if peer not in self._neighbours.sockets}
        self._own_row = dict.fromkeys(self._distant_rows, rows[self.rank])

    def _swap_rows(self) -> None:
        # After an error from a signal's handler, this call would take the last one's rows for its own.
        if self._is_swapping:
            raise Fault("an earlier call was interrupted.", Code.HCCL)
        self._is_swapping, peer = True, self.rank
        try:
            for peer in self._neighbours.sockets:
                self._neighbours.send(peer, self._rows[self.rank])
            if self._distant_rows:
                self._transfer(self._own_row, self._distant_rows)
            for peer in self._neighbours.sockets:
                self._neighbours.receive(peer, self._rows[peer], self._seconds_left())
        except (ConnectionError, TimeoutError) as error:
            if isinstance(error, TimeoutError) and time.monotonic() < self._deadline:
                raise  # the program's own alarm
            raise self._fault(f"rank {self._names[peer]}", error) from None
        self._is_swapping = False

    def _transfer(self, sends: Parts, receives: Parts) -> None:
        pending = []
        peer = self.rank
        try:
            for parts, post in ((receives, "recv"), (sends, "send")):
                for peer, part in parts.items():
                    if peer != self.rank and part.numel():
                        pending.append((peer, getattr(self._gloo, post)([part], peer, 0)))
            for peer, work in pending:  # noqa: B007
                work.wait(self._time_left())
        except RuntimeError as error:
            raise self._fault(f"rank {self._names[peer]}", error) from None

    def _meet(self, store: dist.Store, identity: str) -> str:
        """Waits for all members, and returns a fresh key prefix: a store outlives groups, and even restarted jobs."""
        token = uuid.uuid4().hex
        if self.rank == 0:
            session = token
        else:
            store.set(f"hello/{self.rank}", token)
            for _ in self._polling([0]):
                if store.check([f"welcome/{token}"]):
                    break
            session = store.get(f"welcome/{token}").decode()
        store.set(f"{session}/{self.rank}", identity)
        absent = list(self._peers)
        for _ in self._polling(absent):
            absent[:] = [peer for peer in absent if not store.check([f"{session}/{peer}"])]
            if not absent:
                break
            for peer in absent if self.rank == 0 else ():
                if store.check([f"hello/{peer}"]):
                    store.set(f"welcome/{store.get(f'hello/{peer}').decode()}", session)
        return session

    def _polling(self, absent: list[int]) -> Iterator[None]:
        pause = 0.001
        while time.monotonic() < self._deadline and not self._closing.is_set():
            yield
            for peer in self._peers if pause > _LOOK_FOR_EXITS_AFTER else ():
                if presence.has_exited(self._group_store, self._names[peer]):
                    raise Fault(f"rank {self._names[peer]} has exited without joining.", Code.HCCL)
            time.sleep(pause)
            pause = min(pause * 1.3, 0.2)
        who = ", ".join(f"rank {self._names[peer]}" for peer in absent)
        raise Fault(f"{who} did not join within {self._limit.seconds:g} s ({self._limit.setting}).", Code.TIMEOUT)

    def _time_left(self) -> timedelta:
        return timedelta(seconds=self._seconds_left())

    def _seconds_left(self) -> float:
        # To Gloo, zero means no limit. It counts in whole milliseconds, and must not give up before the deadline.
        return max(self._deadline - time.monotonic(), 0) + 0.002

    @contextlib.contextmanager
    def _watching(self, who: str = "another rank") -> Iterator[None]:
        try:
            yield
        except (RuntimeError, OSError) as error:
            raise self._fault(who, error) from None

    def _fault(self, who: str, error: Exception) -> Fault:
        if time.monotonic() >= self._deadline:
            seconds, setting = self._limit
            return Fault(f"timed out after {seconds:g} s ({setting}) waiting for {who}.", Code.TIMEOUT)
        return Fault(f"lost the connection to {who}, which has probably failed or exited. {error}", Code.HCCL)

    def _find_difference(self, rows: list[tuple]) -> str:
        names, size = self._names, self.size
        for rank, row in enumerate(rows):
            if row[0] != rows[0][0]:
                first, other = (label.rstrip(b"\0").decode() for label in (rows[0][0], row[0]))
                return f"rank {names[0]} called {first}, and rank {names[rank]} called {other}"
        for sender in range(size):
            for receiver in range(size):
                sent, expected = rows[sender][1 + receiver], rows[receiver][1 + size + sender]
                if sent != expected:
                    return (
                        f"rank {names[sender]} sends {_describe(sent)}, "
                        f"and rank {names[receiver]} expects {_describe(expected)}"
                    )
        return ""


def host_buffer(count: int, dtype: torch.dtype) -> Tensor:
    return torch.empty(count, dtype=dtype, device=HOST)


def _encode(part: Tensor | None) -> int:
    """Programs pass placeholders of any dtype where nothing travels."""
    return part.numel() << _DTYPE_BITS | _DTYPE_NUMBERS[part.dtype] if part is not None and part.numel() else 0


def _describe(code: int) -> str:
    count, number = divmod(code, 1 << _DTYPE_BITS)
    return f"{count} values of {str(_DTYPES[number]).removeprefix('torch.')}" if count else "nothing"


def _apart_from(receives: Parts, sends: Parts, rank: int) -> Parts:
    """Copies the parts that arriving ones would overwrite. An all-gather in place has none."""
    spans = {peer: (part.data_ptr(), part.data_ptr() + part.nbytes) for peer, part in receives.items()}
    if rank in sends and rank in spans and sends[rank].data_ptr() == spans[rank][0]:
        del spans[rank]
    safe: dict[int, Tensor] = {}
    for part in sends.values():
        if id(part) not in safe:
            start, end = part.data_ptr(), part.data_ptr() + part.nbytes
            safe[id(part)] = part.clone() if any(start < high and low < end for low, high in spans.values()) else part
    return {peer: safe[id(part)] for peer, part in sends.items()}
