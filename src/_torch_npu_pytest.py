"""The pytest plugin. Every pytest run in the environment loads it, so it imports torch only when an option asks."""

import contextlib
import io
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("npu", "emulated Ascend npu")
    group.addoption("--npu-soc", metavar="CHIP", help="the chip to emulate, such as A2, A3, 950 or Ascend310P3")
    group.addoption(
        "--npu-check",
        action="store_true",
        help="compute past the card's refusals, print a porting report, and fail the run on a refusal or a hazard",
    )
    group.addoption("--no-hazards", action="store_true", help="with --npu-check, do not look for hazards")


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """Before any conftest.py, which may start the devices."""
    _choose_chip(early_config.known_args_namespace.npu_soc)


def pytest_configure(config: pytest.Config) -> None:
    _choose_chip(config.option.npu_soc)
    # An xdist worker reports as any child process does.
    if config.option.npu_check and not hasattr(config, "workerinput"):
        config.pluginmanager.register(_PortingCheck(config))


def _choose_chip(name: str | None) -> None:
    if name is None:
        return
    from torch_npu._card import runtime
    from torch_npu._card.settings import SettingError, parse_chip

    try:
        chip = parse_chip(name, "--npu-soc")
        os.environ["NPU_EMU_SOC"] = chip.name
        running = runtime.chip()
    except SettingError as error:
        raise pytest.UsageError(str(error)) from None
    if running != chip:
        raise pytest.UsageError(f"--npu-soc came too late: a plugin or conftest.py has started {running.name}.")


class _PortingCheck:
    def __init__(self, config: pytest.Config) -> None:
        from torch_npu._watch import journaling

        folder = tempfile.TemporaryDirectory(prefix="npu-emu-check-", ignore_cleanup_errors=True)
        self._folder = Path(folder.name)
        self._started = time.monotonic_ns()
        self._report: dict[str, Any] | None = None
        self._recording = contextlib.ExitStack()
        hazards = {"NPU_EMU_HAZARDS": "0" if config.option.no_hazards else "1"}
        self._recording.enter_context(mock.patch.dict(os.environ, hazards))
        self._recording.enter_context(journaling.reporting_to(self._folder))
        config.add_cleanup(folder.cleanup)
        config.add_cleanup(self._recording.close)

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        from torch_npu._card import runtime
        from torch_npu._report.gather import gather

        self._recording.close()
        status = int(session.exitstatus)
        interrupted = status == pytest.ExitCode.INTERRUPTED and not session.testsfailed
        self._report = gather(self._folder, sys.argv, runtime.chip().name, self._started, status, interrupted)
        if not status and self._report["exit_code"]:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        from torch_npu._report import terminal

        if self._report:
            terminal.show(self._report, text := io.StringIO(), colour=terminalreporter.hasmarkup)
            terminalreporter.write(text.getvalue())
