"""Unix sockets to the ranks on this machine, for the short message with which every call starts.

Gloo's network thread spins while a caller is sending, so on few cores each of its messages can cost a time slice.
"""

import contextlib
import os
import socket
from collections.abc import Callable

_MOST_SECONDS = 2_000_000  # a socket's timeout must fit an int of milliseconds


class Neighbours:
    def __init__(self) -> None:
        self.sockets: dict[int, socket.socket] = {}  # by peer
        self._process = os.getpid()

    def find(self, session: str, rank: int, size: int, barrier: Callable[[], object]) -> None:
        """Each rank calls those below it. A call gets through only on one machine, and then both ends know."""
        found = {}
        with _open() as listener:
            listener.bind(_address(session, rank))
            listener.listen(size)
            barrier()
            for peer in range(rank):
                if (call := _open()).connect_ex(_address(session, peer)):
                    call.close()
                else:
                    call.send(str(rank).encode())
                    found[peer] = call
            barrier()
            with contextlib.suppress(BlockingIOError):
                while True:
                    call = listener.accept()[0]
                    found[int(call.recv(16, socket.MSG_DONTWAIT))] = call
        self.sockets = dict(sorted(found.items()))

    def send(self, peer: int, message: memoryview) -> None:
        """Never waits, as no rank is more than two messages ahead."""
        self.sockets[peer].send(message, socket.MSG_NOSIGNAL)

    def receive(self, peer: int, message: memoryview, seconds: float) -> None:
        self.sockets[peer].settimeout(min(seconds, _MOST_SECONDS))
        if not self.sockets[peer].recv_into(message):
            raise ConnectionError("Connection closed by peer")

    def hang_up(self) -> None:
        """Ends the waits on both sides. A forked child must leave its parent's connections alone."""
        if os.getpid() != self._process:
            return
        for call in self.sockets.values():
            with contextlib.suppress(OSError):  # closed meanwhile
                call.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.hang_up()
        for call in self.sockets.values():
            call.close()


def _open() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)


def _address(session: str, rank: int) -> str:
    """In Linux's abstract namespace, which leaves no file behind."""
    return f"\0npu-emu/{session}/{rank}"
