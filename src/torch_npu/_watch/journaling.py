"""Joins this process and its children to a report: opens their journals, and closes them however they end."""

import atexit
import contextlib
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from torch_npu._card import errors, findings, places, rules, runtime
from torch_npu._card.settings import RulesMode
from torch_npu._core import native
from torch_npu._watch import hazards
from torch_npu._watch.journal import Journal

# Names the folder of the report being made. Child processes inherit it.
FOLDER_VARIABLE = "_NPU_EMU_REPORT_FOLDER"

_current: Journal | None = None
_awaiting_report: list[Callable[[], None]] = []


def when_reporting(action: Callable[[], None]) -> None:
    """For the changes to torch that only a report needs."""
    if _current:
        return action()
    _awaiting_report.append(action)


def _open(folder: Path | None) -> None:
    global _current
    _current = journal = Journal(folder) if folder else None
    findings.observer = journal.record if journal else None
    native.set_watching(native.Watching.WAITS, journal is not None)
    errors.witness = journal.record_stop if journal else None
    while journal and _awaiting_report:
        _awaiting_report.pop()()
    if journal and not native.in_bad_fork():
        if native.is_started():
            rules.install()
            hazards.follow_settings()
        runtime.when_started(lambda: journal.watch_memory(_finish), key=Journal)


def record_failure(op: str, args: Sequence[object], error: BaseException) -> None:
    """Unless the program has asked for the card's errors, in order to catch them."""
    if _current and findings.mode() is RulesMode.WARN:
        _current.record_failure(op, args, error, places.current())


def _finish() -> None:
    if _current:
        _current.record_stop(getattr(sys, "last_value", None) or sys.exc_info()[1])
        _current.close()


def _open_inherited() -> None:
    folder = os.environ.get(FOLDER_VARIABLE)
    _open(Path(folder) if folder else None)


def join_report_in_progress() -> None:
    """Called at import. From here on, this process and its forks report to the folder that the environment names."""
    os.register_at_fork(after_in_child=_open_inherited)
    if not os.environ.get(FOLDER_VARIABLE):
        return
    _open_inherited()
    atexit.register(_finish)
    previous = threading.excepthook

    def excepthook(args: threading.ExceptHookArgs) -> None:
        if _current:
            _current.record_stop(args.exc_value)
        previous(args)

    threading.excepthook = excepthook


@contextlib.contextmanager
def reporting_to(folder: Path) -> Iterator[None]:
    """Reports on this process, and on the children that it starts, for the length of the block."""
    outer = os.environ.get(FOLDER_VARIABLE)
    if _current:
        _current.close()
    os.environ[FOLDER_VARIABLE] = str(folder)
    _open_inherited()
    try:
        yield
    finally:
        if _current:
            _current.close()
        if outer:
            os.environ[FOLDER_VARIABLE] = outer
        else:
            os.environ.pop(FOLDER_VARIABLE, None)
        _open_inherited()
        if native.is_started():
            rules.install()
            hazards.follow_settings()
