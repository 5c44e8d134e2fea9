"""What one process contributes to a porting report.

It may be killed at any moment, so nothing waits for its exit: a new finding is appended to a file of JSON lines at
once, and the numbers that keep changing live in a mapped file beside it. The ledger of memory and work is too
large for that, and is written whole about once a second.
"""

import contextlib
import json
import mmap
import os
import re
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch

from torch_npu._card import findings, places, runtime
from torch_npu._card.findings import Finding, Kind
from torch_npu._card.settings import MAX_DEVICES
from torch_npu._core import native
from torch_npu._watch import entries, leftovers
from torch_npu._watch.ledger import Ledger

# The mapped file's 64-bit slots: when the process was last seen alive, each device's peak, each finding's count,
# and in how many rounds it came.
LAST_SEEN, PEAKS, COUNTS = 0, 1, 1 + MAX_DEVICES
ROUNDS = COUNTS + (1 << 16)
_SLOTS = ROUNDS + (1 << 16)
_PLACED_FINDINGS = 50_000  # later ones are told apart only by kind and op
_SAMPLE_SECONDS = 0.02
_LEDGER_NANOSECONDS = 500_000_000
_LEDGER_PAUSE = 100  # times as long as writing it took

# Errors that the emulator cannot compute through, known by text since they may have come from another process.
_CARD_ERROR = re.compile(
    r"\bERR0\d{4} |NPU function error|NPU out of memory|Cannot re-initialize NPU|in method wrapper_NPU_"
)
# A rank that loses its peer, and a launcher that loses its child, only pass on another process's fault.
_LOST_PEER = re.compile(r"lost the connection to|has exited|an earlier \w+ failed")
_FROM_A_CHILD = ("ChildFailedError", "ProcessRaisedException", "ProcessExitedException")
_LONGEST_ERROR = 500


class Journal:
    def __init__(self, folder: Path) -> None:
        self._stem = folder / f"{os.getpid()}-{time.monotonic_ns()}"
        self._lock = threading.RLock()
        self._slot_of: dict[object, int] = {}
        self._in_forward: dict[object, object] = {}  # a finding's key, by what its recomputation would share with it
        self._computed_by: dict[int, int] = {}  # how many calls had computed when each slot last counted
        self._slots: memoryview | None = None
        self._last_refusal: tuple[places.Line, int] | None = None  # its line and its slot
        self._closed = threading.Event()
        self._first_sample = self._window_start = 0
        self._window: list[int] = []  # each device's peak since the window began
        self._written: list[int] = []
        self._ledger: Ledger | None = None
        self._ledger_due = 0

    def record(self, finding: Finding, place: places.Place | None = None) -> None:
        place = place or places.current()
        key: object = (
            finding.kind,
            finding.op,
            place,
            findings.gist(finding.text),
            *(a.line for a in finding.accesses),
        )
        with self._writing() as slots:
            if not finding.accesses and len(self._slot_of) < _PLACED_FINDINGS:
                key = self._first_pass(finding, place, key)
            if key not in self._slot_of and len(self._slot_of) >= _PLACED_FINDINGS:
                key, place = (finding.kind, finding.op), places.NOWHERE
            if key not in self._slot_of:
                self._append("finding", entries.describe(finding, place))
                self._slot_of[key] = COUNTS + len(self._slot_of)
            slot = self._slot_of[key]
            slots[slot] += 1
            # Moving or saving a model is many copies with no computing between them: one round.
            if finding.kind is Kind.SYNC and self._computed_by.get(slot) != (computed := native.computing_calls()):
                self._computed_by[slot] = computed
                slots[ROUNDS + slot - COUNTS] += 1
            if finding.kind is Kind.REFUSED:
                self._last_refusal = place.line, slot

    def _first_pass(self, finding: Finding, place: places.Place, key: object) -> object:
        """What checkpointing runs again in backward counts as the finding that it was in forward."""
        what = finding.kind, finding.op, findings.gist(finding.text)
        likenesses = (what, place.library_line or place.line), what
        if not place.backward_of:
            self._in_forward.update(dict.fromkeys(likenesses, key))
        elif torch.is_grad_enabled() or not torch._C._is_fwd_grad_enabled():  # as in a forward, or a Function's
            return next(filter(None, map(self._in_forward.get, likenesses)), key)
        return key

    def record_failure(self, op: str, args: Sequence[object], error: BaseException, place: places.Place) -> None:
        """Hears of an error that cannot be computed past, whether or not the program goes on to catch it."""
        if _is_the_cards(error):
            text, _, fix = str(error).partition(findings.FIX_PREFIX)
            self.record(Finding(Kind.REFUSED, op, text.strip(), fix=fix, args=args), place)
        if isinstance(error, torch.OutOfMemoryError) and self._ledger:
            self._ledger.search_for_roles()

    def record_stop(self, error: BaseException | None) -> None:
        """Hears of an error that ended a thread: the card's, one that followed from a refusal, or the program's own."""
        if isinstance(error, SystemExit) and error.code:  # as `torch.multiprocessing` ends a child that has raised
            error = error.__context__
        if not isinstance(error, Exception) or getattr(error, "_in_report", False):
            return
        error._in_report = True  # type: ignore[attr-defined]
        place = places.of_error(error)
        cause = next(filter(_is_the_cards, _causes(error)), error)
        with self._writing():
            if leftover := leftovers.failed_cuda_call(error):
                self.record(leftover, place)
            is_known = self._last_refusal and self._last_refusal[0] == places.of_error(cause).line
            if not is_known:
                self.record_failure(type(cause).__name__, (), cause, places.of_error(cause))
            if self._last_refusal and (is_known or _is_the_cards(cause)):
                self._append("stop", self._last_refusal[1] - COUNTS)
            elif not _LOST_PEER.search(str(error)) and type(error).__name__ not in _FROM_A_CHILD:
                rank = os.environ.get("RANK", "").strip()
                details = {"type": type(error).__name__, "message": str(error)[:_LONGEST_ERROR]}
                where = {"file": place.line.file, "line": place.line.number}
                self._append("error", details | where | {"rank": int(rank) if rank.isdecimal() else _group_rank()})

    def watch_memory(self, at_exit: Callable[[], None]) -> None:
        """`at_exit` is for a process that multiprocessing has forked, which skips atexit."""
        import multiprocessing.util

        if self._closed.is_set():
            return
        settings = runtime.settings()
        with self._writing():
            self._append(
                "start",
                {
                    "chip": settings.chip.name,
                    "capacity": settings.memory,
                    "devices": settings.visible_devices,
                    "dry_run": native.is_dry_run(),
                },
            )
            self._first_sample = self._window_start = time.monotonic_ns()
            self._window = [0] * len(settings.visible_devices)
            for device in range(len(self._window)):
                native.take_recent_peak(device)
            self._ledger = Ledger(len(self._window))
        threading.Thread(target=self._sample_until_closed, name="npu-emu memory", daemon=True).start()
        multiprocessing.util.Finalize(None, at_exit, exitpriority=0)

    def close(self) -> None:
        with self._lock:
            if self._ledger:
                self._ledger.search_for_roles()
            self._sample(last=True)
            self._closed.set()
            if self._ledger:
                self._ledger.close()
                self._ledger = None

    def _sample_until_closed(self) -> None:
        while not self._closed.wait(_SAMPLE_SECONDS):
            self._sample()

    def _sample(self, last: bool = False) -> None:
        if not self._window:
            return
        with self._writing() as slots:
            if self._closed.is_set():
                return
            slots[LAST_SEEN] = now = time.monotonic_ns()
            for device, so_far in enumerate(self._window):
                self._window[device] = max(so_far, native.take_recent_peak(device))
                slots[PEAKS + device] = max(slots[PEAKS + device], self._window[device])
            # Windows lengthen with the run, so the file grows with the logarithm of its length.
            if last or now - self._window_start >= (now - self._first_sample) / 200:
                if self._window != self._written:
                    self._append("memory", [self._window_start, self._window])
                self._written, self._window, self._window_start = self._window, [0] * len(self._window), now
            if self._ledger and (last or now >= self._ledger_due):
                self._write_ledger(self._ledger)

    def _write_ledger(self, ledger: Ledger) -> None:
        began, draft = time.thread_time_ns(), self._stem.with_suffix(".draft")
        with contextlib.suppress(FileNotFoundError):
            draft.write_text(json.dumps(ledger.read()))
            draft.replace(self._stem.with_suffix(".ledger"))
        pause = max(_LEDGER_NANOSECONDS, _LEDGER_PAUSE * (time.thread_time_ns() - began))
        self._ledger_due = time.monotonic_ns() + pause

    @contextlib.contextmanager
    def _writing(self) -> Iterator[memoryview]:
        with self._lock:
            if self._slots is None:
                self._slots = memoryview(self._map()).cast("Q")
            yield self._slots

    def _map(self) -> mmap.mmap:
        try:
            with open(self._stem.with_suffix(".slots"), "w+b") as file:
                file.truncate(_SLOTS * 8)
                return mmap.mmap(file.fileno(), 0)
        except FileNotFoundError:  # this process has outlived the report
            return mmap.mmap(-1, _SLOTS * 8)

    def _append(self, event: str, value: object) -> None:
        with contextlib.suppress(FileNotFoundError), open(self._stem.with_suffix(".jsonl"), "a") as file:
            file.write(json.dumps([event, value]) + "\n")


def _is_the_cards(error: BaseException) -> bool:
    text = str(error)
    return bool(_CARD_ERROR.search(text)) and not _LOST_PEER.search(text)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """The error, then those that it wraps."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def _group_rank() -> int | None:
    return torch.distributed.get_rank() if torch.distributed.is_initialized() else None
