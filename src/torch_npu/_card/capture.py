"""What each stream is capturing, or waiting for.

Capture is tied to streams, not to threads, since backward may run on another thread with the forward's stream.
"""

import contextlib
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch

from torch_npu._card import capture_rules
from torch_npu._card.errors import Code, Module, refusal
from torch_npu._core import dispatch, native

StreamKey = tuple[int, int]  # the device and the stream's number
# For each stream, how many of its captured calls come before this point.
_Clock = dict[StreamKey, int]


class Calls(NamedTuple):
    tape: native.Tape
    begin: int
    end: int


class Signal:
    """The flag of an external event."""

    is_set = False


class TaskGroup:
    """Steps that can be replaced between replays."""

    def __init__(self, steps: list["Step"]) -> None:
        self.steps = steps


# A Signal stands for waiting until it is set.
Step = Calls | Signal | TaskGroup | Callable[[], object]


class Recording:
    def __init__(self, origin: StreamKey, replaces: TaskGroup | None = None) -> None:
        self.origin, self.replaces = origin, replaces
        self.tape = native.Tape()
        self.tape.runs_every_call = replaces is None
        self.steps: list[Step] = []
        self.clocks: dict[StreamKey, _Clock] = {origin: {}}
        self.events: dict[int, _Clock] = {}
        self.offsets_before: dict[torch.Generator, int] = {}
        self.replay_offsets: dict[torch.Generator, int] = {}
        self._listed_calls = 0
        self._group_start: int | None = None

    def add(self, step: Step) -> None:
        self._list_calls()
        self.steps.append(step)

    def tick(self, stream: StreamKey) -> None:
        self.clocks[stream][stream] = self.clocks[stream].get(stream, 0) + 1

    def note_draw(self, generator: torch.Generator) -> None:
        """A replay draws at the same distance from the generator's offset, which honours a restored RNG state."""
        same = (known for known in self.offsets_before if known._cdata == generator._cdata)  # type: ignore[attr-defined]
        generator = next(same, generator)
        distance = generator.get_offset() - self.offsets_before.setdefault(generator, generator.get_offset())
        self._seek(generator, distance)

    def begin_group(self) -> None:
        if self._group_start is not None:
            raise _misuse("A task group is already open on this stream.")
        self._list_calls()
        self._group_start = len(self.steps)

    def end_group(self) -> TaskGroup:
        if self._group_start is None:
            raise _misuse("graph_task_group_end was called before graph_task_group_begin.")
        self._list_calls()
        group = TaskGroup(self.steps[self._group_start :])
        self.steps[self._group_start :], self._group_start = [group], None
        return group

    def finish(self) -> list[Step]:
        """Puts back what was written and drawn, and gives the steps."""
        self._list_calls()
        self.tape.undo()
        for generator, offset in self.offsets_before.items():
            self._seek(generator, generator.get_offset() - offset)
            generator.set_offset(offset)
        generators, offsets = list(self.offsets_before), self.replay_offsets
        return [lambda: offsets.update({found: found.get_offset() for found in generators}), *self.steps]

    def _seek(self, generator: torch.Generator, distance: int) -> None:
        offsets = self.replay_offsets
        self.add(lambda: generator.set_offset((offsets[generator] + distance) % 2**64))

    def _list_calls(self) -> None:
        if (size := self.tape.size()) > self._listed_calls:
            self.steps.append(Calls(self.tape, self._listed_calls, size))
            self._listed_calls = size


_recordings: dict[StreamKey, Recording] = {}
# Streams that wait for an external event: the event's flag, and the steps that are left to run.
_waiting: dict[StreamKey, tuple[Signal, Iterator[Step]]] = {}
_thread = threading.local()


def key_of(stream: torch.Stream | None = None, device: int | None = None) -> StreamKey:
    stream = torch.accelerator.current_stream(device) if stream is None else stream
    return stream.device_index, stream.stream_id


def recording_on(stream: StreamKey) -> Recording | None:
    return None if getattr(_thread, "is_inside_step", False) else _recordings.get(stream)


def is_open() -> bool:
    return bool(_recordings)


def begin(stream: StreamKey, replaces: TaskGroup | None = None) -> Recording:
    if stream in _recordings:
        raise _misuse("This stream is already capturing.")
    _recordings[stream] = Recording(stream, replaces)
    _tell_core()
    return _recordings[stream]


def end(recording: Recording) -> list[Step]:
    for stream in recording.clocks:
        del _recordings[stream]
    _tell_core()
    steps = recording.finish()
    joined = recording.clocks[recording.origin]
    if any(clock.get(stream, 0) > joined.get(stream, 0) for stream, clock in recording.clocks.items()):
        capture_rules.refuse(
            "capture_end",
            107025,
            "capture model contains a stream that was not joined to the original stream",
            "Make the capturing stream wait for the side stream, with wait_stream, before the capture ends.",
            "https://github.com/vllm-project/vllm-ascend/issues/13792",
        )
    return steps


def record(step: Callable[[], object], writes: Iterable[torch.Tensor] = (), device: int | None = None) -> bool:
    """If the current stream is capturing, runs `step`, which must finish its work before it returns, and records it.

    For work that the core does not see, such as collectives. What it does to `writes` is undone when capture ends.
    """
    if not is_open() or not (recording := recording_on(stream := key_of(device=device))):
        return False
    for tensor in writes:
        recording.tape.save(tensor)
    with _inside_step():
        step()
    recording.add(step)
    recording.tick(stream)
    return True


def enqueue(stream: StreamKey, steps: Iterable[Step]) -> None:
    """Records the steps, or runs them up to an external event that is not yet set. `set_signal` runs the rest."""
    if recording := recording_on(stream):
        for step in steps:
            recording.add(step)
    elif stream in _waiting:
        waited_for, rest = _waiting[stream]
        _waiting[stream] = waited_for, itertools.chain(rest, _flatten(steps))
    else:
        _run(stream, _flatten(steps))


def set_signal(signal: Signal, is_set: bool) -> None:
    signal.is_set = is_set
    for stream, (waited_for, rest) in list(_waiting.items()):
        if waited_for is signal and signal.is_set:
            del _waiting[stream]
            _tell_core()
            _run(stream, rest)


def tape_for_call(name: str, args: list[Any]) -> native.Tape | None:
    """The core asks this for every call while any stream captures or waits."""
    stream = key_of(device=_device_index(args))
    _require_not_waiting(stream)
    if not (recording := recording_on(stream)):
        return None
    tags = dispatch.find_op(name).tags
    capture_rules.check_call(name, args, tags)
    given = [value for value in args if isinstance(value, torch.Generator)]
    if given or torch.Tag.nondeterministic_seeded in tags:
        recording.note_draw(given[0] if given else native.default_generator(stream[0]))
    recording.tick(stream)
    return recording.tape


def stream_call(call: str, device: int, number: int, event: int) -> None:
    """The core tells this of streams, events, seeds and twins while any stream captures or waits."""
    stream = (device, number)
    recording = recording_on(stream)
    owner = next((found for found in _recordings.values() if event in found.events), None)
    if call == "record_event" and recording:
        recording.events[event] = dict(recording.clocks[stream])
    elif call == "wait_event" and owner and recording in (None, owner):
        _recordings[stream] = owner
        clock = owner.clocks.setdefault(stream, {})
        clock.update({other: max(count, clock.get(other, 0)) for other, count in owner.events[event].items()})
    elif call in ("synchronize_stream", "synchronize_device"):
        for found in [key for key in (*_recordings, *_waiting) if key == stream or (key[0], -1) == stream]:
            _require_not_waiting(found)
            if recording_on(found):
                capture_rules.refuse_sync("synchronize")
    elif (call == "query_stream" and recording) or (call in ("query_event", "synchronize_event") and owner):
        capture_rules.refuse_sync(call)
    elif call == "reseed" and recording:
        raise RuntimeError(
            "NPUGeneratorImpl::set_current_seed can be called during stream capture only if new seed is the same as "
            "the original seed."
        )
    elif call == "twin" and recording:
        raise NotImplementedError(
            "This call reads or writes npu memory from the host, so a graph cannot capture it. Printing a tensor and "
            "sparse ops are such calls. Move it out of the capture."
        )


def _run(stream: StreamKey, steps: Iterator[Step]) -> None:
    with _inside_step():
        for step in steps:
            if isinstance(step, Calls):
                step.tape.replay(step.begin, step.end)
            elif callable(step):
                step()
            elif isinstance(step, Signal) and not step.is_set:
                _waiting[stream] = step, steps
                _tell_core()
                return


def _flatten(steps: Iterable[Step]) -> Iterator[Step]:
    """Lazily, since a group may be replaced while the replay waits just before it."""
    for step in steps:
        if isinstance(step, TaskGroup):
            yield from _flatten(step.steps)
        else:
            yield step


@contextlib.contextmanager
def _inside_step() -> Iterator[None]:
    outer, _thread.is_inside_step = getattr(_thread, "is_inside_step", False), True
    try:
        yield
    finally:
        _thread.is_inside_step = outer


def _tell_core() -> None:
    native.set_capture_open(bool(_recordings or _waiting))


def _device_index(args: list[Any]) -> int | None:
    for value in args:
        for item in value if isinstance(value, list) else [value]:
            device = item.device if isinstance(item, torch.Tensor) else item
            if isinstance(device, torch.device) and device.type == "npu":
                return device.index
    return None


def _require_not_waiting(stream: StreamKey) -> None:
    if stream in _waiting and not getattr(_thread, "is_inside_step", False):
        del _waiting[stream]
        _tell_core()
        raise RuntimeError(
            "This stream is still waiting for an ExternalEvent, so the rest of its graph has been dropped. The card "
            "would queue further work, or hang; the emulator needs the event recorded first. A graph captured with "
            "auto_dispatch_capture needs update() for every replay."
        )


def _misuse(text: str) -> RuntimeError:
    return refusal(text, Code.PARAM, Module.PTA)
