"""Graphs: capture a stream's work once, and replay it on the same memory."""

import contextlib
import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from torch_npu._card.errors import Code
from torch_npu._core import native
from torch_npu._watch import capture, graph_pools, hazards
from torch_npu.npu import _graph_update, _graphed_callable, streams
from torch_npu.npu._allocators import PoolId, new_pool_id, release_pool
from torch_npu.npu._common import ending, needs_card
from torch_npu.npu._devices import synchronize
from torch_npu.npu.memory import empty_cache

__all__ = [
    "NPUGraph",
    "graph",
    "graph_pool_handle",
    "graph_task_group_begin",
    "graph_task_group_end",
    "graph_task_update_begin",
    "graph_task_update_end",
    "is_current_stream_capturing",
    "make_graphed_callables",
    "super_kernel_scope_begin",
    "super_kernel_scope_end",
]

_ERROR_MODES = ("global", "thread_local", "relaxed")


def is_current_stream_capturing() -> bool:
    recording = capture.recording_on(capture.key_of()) if capture.is_open() else None
    return recording is not None and recording.replaces is None


def graph_pool_handle() -> PoolId:
    """Graphs that share a pool share reserved memory, but overwrite each other's tensors only in hazard checks."""
    return new_pool_id()


class NPUGraph:
    def __init__(self) -> None:
        self.graph_dispatch_mode = _graph_update.UpdatableCalls()
        self.auto_dispatch_capture = False
        self._recording: capture.Recording | None = None
        self._steps: list[capture.Step] | None = None
        self._pool: PoolId | None = None
        self._footprint: graph_pools.Footprint | None = None
        self._device = 0
        self._release_pool: Callable[[], object] = lambda: None

    def capture_begin(self, pool: PoolId | None = None, capture_error_mode: str = "global") -> None:
        if capture_error_mode not in _ERROR_MODES:
            raise RuntimeError(
                f"Unknown capture error mode. Expected `global`, `thread_local`, or `relaxed`, got {capture_error_mode}"
            )
        if os.environ.get("TASK_QUEUE_ENABLE", "").strip() == "2":
            raise RuntimeError(
                "Do not support TASK_QUEUE_ENABLE = 2 during NPU graph capture, please export TASK_QUEUE_ENABLE=1/0."
                + ending(Code.NOT_SUPPORT)
            )
        if self._steps is not None or self._recording:
            raise RuntimeError(
                "This NPUGraph instance already owns a captured graph. To capture a new graph, create a new instance."
            )
        stream = streams.current_stream()
        if stream == streams.default_stream():
            raise RuntimeError(
                "NPU graphs must be captured on a non-default stream. "
                "(However, after capture, it's ok to replay them on the default stream.)"
            )
        self._recording = capture.begin(capture.key_of(stream))
        self._recording.note_draw(native.default_generator(stream.device_index))
        self._pool, self._device = pool or graph_pool_handle(), stream.device_index
        self._footprint = graph_pools.Footprint(self._device, self._pool) if hazards.is_on() else None
        native.begin_pool(self._device, self._pool, stream.stream_id)
        native.retain_pool(self._device, self._pool, 1)
        self._release_pool = weakref.finalize(self, release_pool, self._device, self._pool)

    def capture_end(self) -> None:
        if not self._recording or not self._pool:
            raise RuntimeError("capture_end() called before capture_begin().")
        if capture.key_of() != self._recording.origin:
            raise RuntimeError("Capture must end on the same stream it began on.")
        recording, self._recording = self._recording, None
        native.end_pool(self._device, self._pool)
        try:
            self._steps = capture.end(recording)
        finally:
            if self._footprint:
                self._footprint.end_capture()

    def replay(self) -> None:
        if self._steps is None:
            raise RuntimeError("Called NPUGraph::replay without a preceding successful capture.")
        stream = capture.key_of(device=self._device)
        if capture.recording_on(stream):
            raise NotImplementedError("Replaying one graph while another is being captured is not emulated.")
        if self._footprint:
            self._footprint.overwrite_others()
        capture.enqueue(stream, self._steps)

    def update(self, cpu_update_input: Sequence[Mapping[str, Any]]) -> None:
        """New host-side arguments for the captured attention calls: one mapping for each, or one for all."""
        if not self.auto_dispatch_capture:
            raise RuntimeError(
                "The current graph configuration does not support update,"
                f"Try to capture by setting auto_dispatch_capture=True during capture{ending(Code.PARAM)}"
            )
        self.graph_dispatch_mode.update_capture_record(cpu_update_input)

    def reset(self) -> None:
        self._steps = None
        self._release_pool()
        self.graph_dispatch_mode = _graph_update.UpdatableCalls()

    def pool(self) -> PoolId:
        if self._steps is None or self._pool is None:
            raise RuntimeError("Called NPUGraph::pool() without a preceding successful capture.")
        return self._pool

    def register_generator_state(self, generator: torch.Generator) -> None:
        """A generator that the capture uses is found without this."""

    def enable_debug_mode(self) -> None:
        """Only `debug_dump` would show a difference."""

    def debug_dump(self, debug_path: str) -> None:
        raise needs_card("NPUGraph.debug_dump", "the dump lists CANN's tasks")

    def super_kernel_optimize(self, optimize_options: Any = None, debug_options: Any = None) -> None:
        """On the card this fuses kernels, with no effect on results."""


class graph:
    """Captures the block into `npu_graph`, on a side stream."""

    default_capture_stream: streams.Stream | None = None

    def __init__(
        self,
        npu_graph: NPUGraph,
        pool: PoolId | None = None,
        stream: streams.Stream | None = None,
        auto_dispatch_capture: bool = False,
        capture_error_mode: str = "global",
    ) -> None:
        if graph.default_capture_stream is None:
            graph.default_capture_stream = streams.Stream()
        self.capture_stream = graph.default_capture_stream if stream is None else stream
        self.npu_graph, self.capture_error_mode = npu_graph, capture_error_mode
        self.pool = () if pool is None else (pool,)
        npu_graph.auto_dispatch_capture = auto_dispatch_capture

    def __enter__(self) -> None:
        synchronize()
        empty_cache()
        with contextlib.ExitStack() as stack:
            stack.enter_context(streams.stream(self.capture_stream))
            self.npu_graph.capture_begin(next(iter(self.pool), None), self.capture_error_mode)
            stack.callback(self.npu_graph.capture_end)
            if self.npu_graph.auto_dispatch_capture:
                stack.enter_context(self.npu_graph.graph_dispatch_mode)
            self._unwind = stack.pop_all()

    def __exit__(self, exc_type: Any, exc_value: Any, traceback: Any) -> None:
        self._unwind.close()


def graph_task_group_begin(stream: torch.Stream) -> None:
    _recording_on(stream, "graph_task_group_begin", "a capture").begin_group()


def graph_task_group_end(stream: torch.Stream) -> capture.TaskGroup:
    return _recording_on(stream, "graph_task_group_end", "a capture").end_group()


def graph_task_update_begin(stream: torch.Stream, handle: capture.TaskGroup) -> None:
    """Until `graph_task_update_end`, the stream's calls do not run: they take the place of the group's."""
    if not isinstance(handle, capture.TaskGroup):
        raise TypeError(f"handle must come from graph_task_group_end, but got {type(handle).__name__}")
    capture.begin(capture.key_of(stream), replaces=handle)


def graph_task_update_end(stream: torch.Stream) -> None:
    recording = _recording_on(stream, "graph_task_update_end", "graph_task_update_begin")
    if recording.replaces is None:
        raise RuntimeError(f"graph_task_update_end needs graph_task_update_begin on its stream.{ending(Code.PARAM)}")
    recording.replaces.steps = capture.end(recording)


def make_graphed_callables(
    callables: Any,
    sample_args: Any,
    num_warmup_iters: int = 3,
    allow_unused_input: bool = False,
    pool: PoolId | None = None,
) -> Any:
    """Each callable, or the one, with its forward and its backward replayed from graphs."""
    if torch.is_autocast_enabled("npu") and torch.is_autocast_cache_enabled():
        raise RuntimeError(
            "make_graphed_callables does not support the autocast caching. Please set `cache_enabled=False`."
        )

    def captured(work: Callable[[], Any]) -> tuple[Callable[[], None], Any]:
        with graph(npu_graph := NPUGraph(), pool):
            result = work()
        return npu_graph.replay, result

    def graphed(function: Any, args: Any) -> Any:
        return _graphed_callable.wrap(function, tuple(args), captured, num_warmup_iters, allow_unused_input)

    if not isinstance(callables, tuple):
        return graphed(callables, sample_args)
    return tuple(graphed(*pair) for pair in zip(callables, sample_args, strict=True))


def super_kernel_scope_begin(scope_name: str | None = None) -> None:
    """Marks kernels for the card to fuse, with no effect on results."""
    if scope_name is not None and not scope_name.strip():
        raise RuntimeError(f"scope_name should be None or a non-empty string.{ending(Code.PARAM)}")


def super_kernel_scope_end(scope_name: str | None = None) -> None:
    super_kernel_scope_begin(scope_name)


def _recording_on(stream: torch.Stream, call: str, needed: str) -> capture.Recording:
    if recording := capture.recording_on(capture.key_of(stream)):
        return recording
    raise RuntimeError(f"{call} needs {needed} on its stream.{ending(Code.PARAM)}")
