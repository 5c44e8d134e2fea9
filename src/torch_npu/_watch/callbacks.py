"""What the core calls in Python, all off the hot path. `args` has one value for each argument of the op's schema."""

from typing import Any

import torch

from torch_npu._card import errors, findings, runtime
from torch_npu._card.rules import watch
from torch_npu._core import native, sizing
from torch_npu._watch import capture, hazards, journaling, waits


class Callbacks:
    initialize = runtime.start
    device_count = runtime.device_count_or_zero
    result_sizes = sizing.result_sizes
    host_memory_available = sizing.host_memory_available
    tape_for_call = capture.tape_for_call
    waits = waits.at_call
    is_own_code = hazards.is_own_code
    number_site = hazards.number_site
    hazard = hazards.tell
    before = watch.before
    after = watch.after

    @staticmethod
    def failed(name: str, args: list[Any], error: BaseException) -> None:
        """The outermost call has raised. A rule may raise the card's error in its place."""
        if isinstance(error, hazards.HazardError):
            return
        try:
            watch.failed(name, args, error)
        except Exception as reworded:
            journaling.record_failure(name, args, reworded)
            raise
        journaling.record_failure(name, args, error)

    @staticmethod
    def stream_call(call: native.StreamCall, device: int, stream: int, event: int) -> None:
        """`device` and `stream` are -1 where the call names none, and `event` tells one record from another."""
        waits.at_stream_call(call, (device, stream), event)
        capture.follow_stream_call(call, (device, stream), event)

    @staticmethod
    def invalid_device(index: int) -> None:
        raise errors.invalid_device(index, runtime.device_count())

    @staticmethod
    def mixed_devices(name: str, argument: str, first: torch.device, second: torch.device) -> None:
        """If this returns, the call is computed all the same."""
        findings.refuse(
            name,
            errors.mixed_devices(name, argument, first, second),
            source="Ascend/pytorch, torchnpugen/utils.py",
            fix="Move the tensors to one device with .to(device).",
        )


journaling.join_report_in_progress()
runtime.on_start(hazards.follow_settings)
