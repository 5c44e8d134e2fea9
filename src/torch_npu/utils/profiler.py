"""The one-step profiler of Ascend's model zoo."""

import sys
import time
import warnings
from pathlib import Path
from typing import Any

import torch

from torch_npu import profiler


class Profile:
    """Call `start` and `end` around each step. If a `profile_type` is set, the program exits after `start_step`.

    As on the card, there is one for the whole process, and the first call's arguments stand.
    """

    _instance: "Profile | None" = None

    def __new__(cls, *args: Any, **kwargs: Any) -> "Profile":
        cls._instance = cls._instance or super().__new__(cls)
        return cls._instance

    def __init__(
        self,
        start_step: int = 10,
        save_path: str = "./npu_profiling",
        profile_type: str | None = None,
        use_npu: bool = True,
        record_shape: bool = True,
        experimental_config: profiler._ExperimentalConfig | None = None,
        **kwargs: Any,
    ) -> None:
        if vars(self):
            return
        self._profile: Any = None
        if profile_type == "TORCH":
            self._profile = torch.autograd.profiler.profile(**kwargs)
        elif profile_type == "ASCEND_PROFILER":
            handler = profiler.tensorboard_trace_handler(save_path)
            options: dict[str, Any] = {"record_shapes": record_shape, "experimental_config": experimental_config}
            self._profile = profiler.profile(on_trace_ready=handler, **options | kwargs)
        elif profile_type:
            warnings.warn(
                f"Nothing is profiled: profile_type is {profile_type!r}, not TORCH or ASCEND_PROFILER.", stacklevel=2
            )
        self._steps_to_go, self._folder, self._is_in_step = start_step, Path(save_path), False

    def start(self) -> None:
        if self._is_in_step:
            raise RuntimeError("start interface can only be called once before end")
        self._is_in_step = True
        self._steps_to_go -= 1
        if self._profile and self._steps_to_go == 0:
            self._profile.__enter__()

    def end(self) -> None:
        if not self._is_in_step:
            raise RuntimeError("end must follow a call of start")
        self._is_in_step = False
        if self._profile and self._steps_to_go == 0:
            self._profile.__exit__(None, None, None)
            if not isinstance(self._profile, profiler.profile):
                self._folder.mkdir(parents=True, exist_ok=True)
                self._profile.export_chrome_trace(str(self._folder / time.strftime("torch_prof_%Y%m%d%H%M%S.json")))
            sys.exit()
