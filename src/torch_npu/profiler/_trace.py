"""Chrome trace events from PyTorch's record of a run. Its own export breaks on a name that holds a quote."""

import os
import time
from collections.abc import Iterable, Iterator
from typing import Any

from torch._C._profiler import RecordScope, _EventType, _TensorMetadata

Event = dict[str, Any]

HOST_TIMES = "Host times from an emulated NPU, not a card's"
_DAY_NS = 86_400 * 10**9


def events_of(source: Any, spans: Iterable[Any]) -> list[Event]:
    """Times count from midnight UTC: that lines the ranks up, and a float can still hold the nanoseconds."""
    results = source.profiler.kineto_results
    origin, now = results.trace_start_ns() // _DAY_NS * _DAY_NS, time.time_ns()
    process = {"ph": "M", "pid": os.getpid(), "tid": 0}
    events: list[Event] = [
        process | {"name": "process_labels", "args": {"labels": HOST_TIMES}},
        process | {"name": "process_name", "args": {"name": "Python"}},
    ]

    def add(name: str, category: str, thread: int | str, start: int, end: int | None, args: dict[str, Any]) -> None:
        shape: Event = {"ph": "i", "s": "t"} if end is None else {"ph": "X", "dur": (end - start) / 1e3}
        place = {"pid": process["pid"], "tid": thread, "ts": (start - origin) / 1e3}
        events.append({"name": name, "cat": category, **shape, **place, "args": args})

    for node in _descend(results.experimental_event_tree()):
        kind, details = node.typed
        start = node.start_time_ns
        # A call that outlives the recording has no end of its own.
        end = node.end_time_ns if start <= node.end_time_ns <= now else now
        if kind == _EventType.TorchOp:
            category = "user_annotation" if details.scope == RecordScope.USER_SCOPE else "cpu_op"
            add(node.name, category, node.start_tid, start, end, _inputs(details.inputs))
        elif kind in (_EventType.PyCall, _EventType.PyCCall):
            add(node.name, "python_function", node.start_tid, start, end, {})
    for span in spans:
        # On tracks of their own, since they need not nest with the operators.
        add(span.message, "mstx", f"mstx {span.thread}", span.start_ns, span.end_ns, {"domain": span.domain})
    return events


def _descend(roots: list[Any]) -> Iterator[Any]:
    waiting = roots[::-1]
    while waiting:
        yield (node := waiting.pop())
        waiting += node.children[::-1]


def _inputs(inputs: list[Any]) -> dict[str, Any]:
    tensors = [value if isinstance(value, _TensorMetadata) else None for value in inputs]
    if not tensors:
        return {}
    return {
        "Input Dims": [tensor.sizes if tensor else [] for tensor in tensors],
        "Input type": [str(tensor.dtype).removeprefix("torch.") if tensor else "" for tensor in tensors],
    }
