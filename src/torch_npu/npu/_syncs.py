"""The debug mode that reports when the host waits for a stream."""

import warnings

from torch_npu._card.errors import Code
from torch_npu.npu._common import ending

_MODES = ("default", "warn", "error")
_mode = 0


def set_sync_debug_mode(debug_mode: int | str) -> None:
    global _mode
    if isinstance(debug_mode, str) and debug_mode not in _MODES:
        raise RuntimeError(
            f"invalid value of debug_mode, expected one of `default`, `warn`, `error`{ending(Code.PARAM)}"
        )
    mode = _MODES.index(debug_mode) if isinstance(debug_mode, str) else debug_mode
    if mode not in range(len(_MODES)):
        raise RuntimeError(f"invalid value of debug_mode, expected one of 0,1,2{ending(Code.VALUE)}")
    if mode:
        warnings.warn(
            "The emulator's synchronization debug mode sees only Stream.synchronize(), not the waits inside ops "
            "such as item(). Capture the code in an NPUGraph to find those.",
            stacklevel=2,
        )
    _mode = mode


def get_sync_debug_mode() -> int:
    return _mode


def report_wait() -> None:
    if _MODES[_mode] == "error":
        raise RuntimeError(f"called a synchronizing NPU operation{ending(Code.ACL)}")
    if _MODES[_mode] == "warn":
        warnings.warn("called a synchronizing NPU operation", stacklevel=3)
