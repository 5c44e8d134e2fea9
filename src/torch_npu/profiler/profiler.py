"""`profile`, and the ways to write out what it records."""

import dataclasses
import json
import os
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch.profiler import ProfilerAction
from torch.profiler.profiler import profile as _TorchProfile

from torch_npu.npu._common import needs_card
from torch_npu.npu.mstx import _listen, _Log
from torch_npu.profiler import _recording, _trace, _views
from torch_npu.profiler.experimental_config import ExportType, _ExperimentalConfig

__all__ = ["analyse", "profile", "supported_activities", "tensorboard_trace_handler"]


class ProfilerActivity:
    """PyTorch's own values, so that its profiler survives programs that copy these onto its enum."""

    CPU = torch.profiler.ProfilerActivity.CPU
    NPU = torch.profiler.ProfilerActivity.PrivateUse1


def supported_activities() -> set[torch.profiler.ProfilerActivity]:
    return {ProfilerActivity.CPU, ProfilerActivity.NPU}


class _Source(_TorchProfile):
    """PyTorch's profiler, which also collects the mstx spans of each recorded stretch."""

    log: Any = None

    def prepare_trace(self) -> None:
        with warnings.catch_warnings():
            # It advises an option that upstream's profiler does not have.
            warnings.filterwarnings("ignore", ".*Profiler clears events")
            super().prepare_trace()

    def start_trace(self) -> None:
        super().start_trace()
        self.log = _Log()
        _listen(self.log)

    def stop_trace(self) -> None:
        _listen(None)
        super().stop_trace()


class profile:
    """Not a subclass of PyTorch's: the card's has no `key_averages` or `events`, so this has none."""

    def __init__(
        self,
        *,
        activities: Iterable[torch.profiler.ProfilerActivity] | None = None,
        schedule: Callable[[int], ProfilerAction] | None = None,
        on_trace_ready: Callable[..., Any] | None = None,
        record_shapes: bool = False,
        profile_memory: bool = False,
        with_stack: bool = False,
        with_flops: bool = False,
        with_modules: bool = False,
        experimental_config: _ExperimentalConfig | None = None,
        execution_trace_observer: Any = None,
        custom_trace_id_callback: Callable[[], str] | None = None,
        use_cuda: bool | None = None,
    ) -> None:
        chosen = set(activities or supported_activities())
        if strangers := chosen - supported_activities():
            raise ValueError(f"activities takes members of torch_npu.profiler.ProfilerActivity, but got {strangers}")
        if not isinstance(experimental_config, _ExperimentalConfig | None):
            raise TypeError("experimental_config must be a torch_npu.profiler._ExperimentalConfig or None")
        self._config = experimental_config or _ExperimentalConfig()
        unmeasured = {"with_flops": with_flops, "profile_memory": profile_memory}
        left_out = self._config._left_out() + [name for name, is_asked in unmeasured.items() if is_asked]
        if left_out:
            warnings.warn(f"The emulator's profile leaves out what these ask for: {', '.join(left_out)}.", stacklevel=2)
        self._options = {
            "activities": [
                f"ProfilerActivity.{name}" for name in ("CPU", "NPU") if vars(ProfilerActivity)[name] in chosen
            ],
            "record_shapes": record_shapes,
            "profile_memory": profile_memory,
            "with_stack": with_stack,
            "with_flops": with_flops,
            "with_modules": with_modules,
        }
        self.on_trace_ready = on_trace_ready
        self.metadata: dict[str, Any] = {}
        self._events: list[_trace.Event] | None = None
        self._is_running = False
        # The device's work is done by the host, so the host's activity is all that there is to record.
        self._source = _Source(
            activities=[ProfilerActivity.CPU],
            schedule=schedule,
            on_trace_ready=self._collect,
            record_shapes=bool(record_shapes),
            with_stack=bool(with_stack or with_modules),
            execution_trace_observer=execution_trace_observer,
            custom_trace_id_callback=custom_trace_id_callback,
        )

    def __enter__(self) -> "profile":
        self.start()
        return self

    def __exit__(self, exe_type: object, exe_val: object, exc_tb: object) -> None:
        self.stop()

    @property
    def step_num(self) -> int:
        return self._source.step_num

    @property
    def current_action(self) -> ProfilerAction:
        return self._source.current_action

    def start(self) -> None:
        if self._is_running or torch.autograd._profiler_enabled():
            warnings.warn("A profiler is already running, start takes no effect!", stacklevel=2)
            return
        self._source.start()
        self._is_running = True

    def stop(self) -> None:
        if self._is_running:
            self._is_running = False
            self._source.stop()

    def step(self) -> None:
        if self._is_running:
            self._source.step()
        else:
            warnings.warn("Profiler is stopped, step takes no effect!", stacklevel=2)

    def add_metadata(self, key: str, value: str) -> None:
        if isinstance(key, str) and isinstance(value, str):
            self.metadata[key] = value
        else:
            warnings.warn("The key and value of metadata must be string. Skip this metadata.", stacklevel=2)

    def add_metadata_json(self, key: str, value: str) -> None:
        try:
            self.metadata[str(key)] = json.loads(value)
        except (TypeError, ValueError):
            warnings.warn("The metadata value must be json format string. Skip this metadata.", stacklevel=2)

    def set_custom_trace_id_callback(self, callback: Callable[[], str]) -> None:
        self._source.set_custom_trace_id_callback(callback)

    def get_trace_id(self) -> str | None:
        return self._source.get_trace_id()

    def export_chrome_trace(self, output_path: str) -> None:
        if self._events is None:
            warnings.warn("No step has been recorded yet, so there is no trace to export.", stacklevel=2)
            return
        path = Path(output_path).expanduser()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(self._events))

    def export_stacks(self, output_path: str, metric: str = "self_cpu_time_total") -> None:
        if metric != "self_cpu_time_total":
            raise needs_card(f"export_stacks with the metric {metric!r}", "only self_cpu_time_total is measured")
        if self._events is None or not self._options["with_stack"]:
            warnings.warn("export_stacks() requires with_stack=True and a recorded step.", stacklevel=2)
            return
        Path(output_path).expanduser().write_text("".join(_views.folded_stacks(self._events)), encoding="utf-8")

    def export_memory_timeline(self, output_path: str, device: str | None = None) -> NoReturn:
        raise needs_card(
            "export_memory_timeline", "a profile records no memory. Use torch.npu.memory._record_memory_history"
        )

    @classmethod
    def enable_profiler_in_child_thread(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise needs_card("enable_profiler_in_child_thread", "a profile follows its own thread and autograd's")

    @classmethod
    def disable_profiler_in_child_thread(cls) -> NoReturn:
        raise needs_card("disable_profiler_in_child_thread", "a profile follows its own thread and autograd's")

    def _collect(self, source: _Source) -> None:
        spans = [span for span in source.log.spans if self._config._hears(span.domain)]
        self._events = _trace.events_of(source, spans)
        if self.on_trace_ready:
            self.on_trace_ready(self)

    def _save(self, parent: Path, worker_name: str | None, is_analysed: bool) -> None:
        if self._events is None:
            warnings.warn("No step has been recorded yet, so there is no trace to save.", stacklevel=3)
            return
        config = {"common_config": self._options, "experimental_config": dataclasses.asdict(self._config)}
        folder = _recording.save(self._events, config, self.metadata, parent, worker_name)
        self.metadata.clear()
        if is_analysed:
            _views.write(self._events, folder / _views.OUTPUT_FOLDER)


def tensorboard_trace_handler(
    dir_name: str | None = None, worker_name: str | None = None, analyse_flag: bool = True, async_mode: bool = False
) -> Callable[[profile], None]:
    """The files are complete when the handler returns, whatever `async_mode` says."""
    if worker_name and os.sep in str(worker_name):
        raise ValueError(f"worker_name starts a folder's name, so it cannot hold {os.sep!r}: {worker_name!r}")
    work_path = os.environ.get("ASCEND_WORK_PATH", "").strip()
    parent = Path(dir_name or (Path(work_path, "profiling_data") if work_path else ".")).expanduser().absolute()
    # Made now, so that a bad path fails before the run and not after it.
    parent.mkdir(parents=True, exist_ok=True)
    return lambda prof_inst: prof_inst._save(parent, worker_name, analyse_flag)


def analyse(profiler_path: str, max_process_number: int = 1, export_type: str | list[str] | None = None) -> None:
    """Writes the trace and tables of recordings that were saved with `analyse_flag=False`."""
    if ExportType.Db in _ExperimentalConfig(export_type=export_type or ExportType.Text).export_type:
        warnings.warn("The emulator writes no database, only the text files.", stacklevel=2)
    _recording.analyse(Path(profiler_path).expanduser())
