"""Turns a Chrome trace into the files of upstream's ASCEND_PROFILER_OUTPUT folder."""

import csv
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from torch_npu.profiler._trace import Event

OUTPUT_FOLDER = "ASCEND_PROFILER_OUTPUT"
_OPERATOR_COLUMNS = (
    "Name",
    "Input Shapes",
    "Call Stack",
    "Host Self Duration(us)",
    "Host Total Duration(us)",
    "Device Self Duration(us)",
    "Device Total Duration(us)",
    "Device Self Duration With AICore(us)",
    "Device Total Duration With AICore(us)",
)
_OPERATOR_CATEGORIES = ("cpu_op", "user_annotation")


@dataclass
class _Call:
    event: Event
    stack: list[str]
    self_time: float


def write(events: list[Event], folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    (folder / "trace_view.json").write_text(json.dumps(events))
    if calls := _operator_calls(events):
        _write_table(folder / "operator_details.csv", _OPERATOR_COLUMNS, _operator_rows(calls))


def folded_stacks(events: list[Event]) -> Iterator[str]:
    """Lines for a flame graph: the Python frames from the outside in, then an operator's own microseconds."""
    for call in _operator_calls(events):
        if call.stack:
            yield f"{';'.join(call.stack)} {round(call.self_time)}\n"


def _operator_calls(events: list[Event]) -> list[_Call]:
    calls: list[_Call] = []
    running: dict[object, list[_Call]] = defaultdict(list)
    frames: dict[object, list[Event]] = defaultdict(list)
    timed = (event for event in events if event["ph"] in ("X", "i"))
    for event in sorted(timed, key=lambda event: (event["ts"], -event.get("dur", 0))):
        outer, python = running[event["tid"]], frames[event["tid"]]
        while outer and _has_ended(outer[-1].event, event):
            outer.pop()
        while python and _has_ended(python[-1], event):
            python.pop()
        if event.get("cat") == "python_function":
            python.append(event)
        elif event.get("cat") in _OPERATOR_CATEGORIES:
            if outer:
                outer[-1].self_time -= event["dur"]
            calls.append(_Call(event, [frame["name"] for frame in python], event["dur"]))
            outer.append(calls[-1])
    return calls


def _has_ended(outer: Event, event: Event) -> bool:
    return outer["ts"] + outer["dur"] <= event["ts"]


def _operator_rows(calls: list[_Call]) -> Iterator[Sequence[object]]:
    """The device's columns stay empty."""
    for call in calls:
        if not call.event["name"].startswith("ProfilerStep#"):
            shapes = ";".join(",".join(map(str, dims)) for dims in call.event.get("args", {}).get("Input Dims", ()))
            stack = ";\n".join(reversed(call.stack))
            yield call.event["name"], shapes, stack, round(call.self_time, 3), call.event["dur"], *[None] * 4


def _write_table(path: Path, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    with path.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file:
        writer = csv.writer(file)
        writer.writerow(columns)
        writer.writerows(map(_as_text, row) for row in rows)


def _as_text(cell: object) -> object:
    """A spreadsheet would run a name that starts like a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell
