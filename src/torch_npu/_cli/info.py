"""Show the emulated chip and devices, the versions, and the state of the compiled core."""

import argparse
import platform

import torch

from torch_npu._card import runtime
from torch_npu._core import build
from torch_npu._report.wording import size
from torch_npu.npu import _cann
from torch_npu.version import __version__


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """There are none."""


def run(args: argparse.Namespace) -> int:
    settings = runtime.settings()
    chip, visible = settings.chip, settings.visible_devices
    rows = {
        "chip": f"{chip.name}, emulated on the CPU ({chip.family.value} series, SoC version {chip.soc_version})",
        "devices": f"{len(visible)} visible of {settings.installed_devices}: {', '.join(map(str, visible)) or 'none'}",
        "memory": f"{size(settings.memory)} for each device",
        "rules": settings.rules.value,
        "torch_npu": __version__,
        "torch": torch.__version__,
        "CANN": f"{_cann.VERSION}, modelled and not installed",
        "Python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "core": f"built, at {build.find_library()}",
    }
    for name, value in rows.items():
        print(f"{name:<11}{value}")
    return 0
