"""Run a program once, past the card's refusals, and report all that it would meet on the card."""

import argparse
import contextlib
import itertools
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from torch_npu._card.settings import LONE_RANK_VARIABLE, SettingError, parse_chip, read_settings, wants_dry_run
from torch_npu._card.units import ceil_div
from torch_npu._report.accepting import BaselineError, read_baseline
from torch_npu._report.gather import Entry, Report, Verdict, gather
from torch_npu._watch import hazards, journaling

_USAGE = "%(prog)s [OPTIONS] (SCRIPT | -m MODULE) [ARGS]"
_GRACE_SECONDS = 1
_MOST_RANKS = 1 << 16
_DEVICES_OF_NODE = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = _USAGE
    parser.epilog = (
        "Exits with 0 if the card would run the program, 1 if it would refuse or there is a hazard, 2 on wrong "
        "usage or if the program fails for its own reasons, and 130 if interrupted."
    )
    parser.add_argument("--soc", metavar="CHIP", type=_chips, help="the chip, such as A3, or several: A2,310P,950")
    parser.add_argument("--dry-run", action="store_true", help="check and size a large job without computing it")
    parser.add_argument("--world", metavar="N", type=int, help="in a dry run, be one rank of this many")
    parser.add_argument("--rank", metavar="R", type=int, help="which rank to be; 0 by default")
    parser.add_argument("--no-hazards", action="store_true", help="do not look for races and unwritten memory")
    parser.add_argument("--json", metavar="FILE", type=_output, help="also write the report as JSON")
    parser.add_argument("--html", metavar="FILE", type=_output, help="also write the report as one HTML file")
    parser.add_argument("--sarif", metavar="FILE", type=_output, help="also write the findings as SARIF 2.1.0")
    parser.add_argument("--baseline", metavar="FILE", type=_baseline, help="accept an earlier JSON report's findings")
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as `python -m` does")
    parser.add_argument("script", metavar="SCRIPT [ARGS]", nargs=argparse.REMAINDER, help="the program to run")
    parser.set_defaults(usage_error=parser.error)


def run(args: argparse.Namespace) -> int:
    command = _command(args)
    for first, second in itertools.combinations(("json", "html", "sarif"), 2):
        if getattr(args, first) and getattr(args, first) == getattr(args, second):
            args.usage_error(f"--{first} and --{second} name the same file")
    reports = []
    for chip in args.soc or [None]:
        reports.append(_check(args, command, chip))
        if reports[-1]["verdict"] == Verdict.INTERRUPTED.value:
            break
    return _publish(reports, args)


def _check(args: argparse.Namespace, command: list[str], soc: str | None) -> Report:
    environment = dict(os.environ, **({"NPU_EMU_SOC": soc} if soc else {}))
    if args.dry_run:
        environment["NPU_EMU_DRY_RUN"] = "1"
    if args.world is not None or args.rank is not None:
        environment |= _as_one_rank(args, environment)
    environment[hazards.VARIABLE] = "0" if args.no_hazards else "1"
    chip = read_settings(environment).chip.name
    baseline = args.baseline.get(chip, []) if args.baseline else []
    if args.baseline and chip not in args.baseline:
        print(f"npu-emu check: the baseline has no report for {chip}, so it accepts nothing there", file=sys.stderr)
    with tempfile.TemporaryDirectory(prefix="npu-emu-check-", ignore_cleanup_errors=True) as folder:
        started = time.monotonic_ns()
        status, interrupted = _run_program(
            [sys.executable, *command], environment | {journaling.FOLDER_VARIABLE: folder}
        )
        report = gather(Path(folder), ["python", *command], chip, started, status, interrupted, baseline)
    if args.world and report["dry_run"]:
        report["dry_run"].update(world=args.world, rank=args.rank or 0)
    return report


def _as_one_rank(args: argparse.Namespace, environment: dict[str, str]) -> dict[str, str]:
    """What torchrun would set, on nodes of NPU_EMU_DEVICES devices each."""
    world, rank = args.world, args.rank or 0
    if world is None or not wants_dry_run(environment):
        args.usage_error("--rank needs --world" if world is None else "--world needs --dry-run")
    if not 1 <= world <= _MOST_RANKS:
        args.usage_error(f"--world must be from 1 to {_MOST_RANKS}")
    if not 0 <= rank < world:
        args.usage_error(f"--rank must be from 0 to {world - 1}")
    if args.module and args.module[0].startswith(("torch.distributed.", "accelerate.commands.", "deepspeed.launcher")):
        args.usage_error("--world takes the launcher's place: name the script itself")
    devices = {"NPU_EMU_DEVICES": environment.get("NPU_EMU_DEVICES", "").strip() or str(_DEVICES_OF_NODE)}
    local = min(max(len(read_settings(environment | devices).visible_devices), 1), world)
    numbers = {
        **dict.fromkeys(("RANK", "ROLE_RANK"), rank),
        **dict.fromkeys(("WORLD_SIZE", "ROLE_WORLD_SIZE"), world),
        "LOCAL_RANK": rank % local,
        "LOCAL_WORLD_SIZE": local,
        "GROUP_RANK": rank // local,
        "GROUP_WORLD_SIZE": ceil_div(world, local),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": 29500,  # never opened
        "TORCHELASTIC_RUN_ID": "dry-run",
        LONE_RANK_VARIABLE: 1,
    }
    return devices | {name: str(value) for name, value in numbers.items()}


def _chips(text: str) -> list[str]:
    names = [name for name in re.split("[,;\uff0c\u3001]", text) if name.strip()] or [text]
    try:
        return list(dict.fromkeys(parse_chip(name, "The chip").name for name in names))
    except SettingError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _baseline(text: str) -> dict[str, list[Entry]]:
    try:
        return read_baseline(Path(os.path.expanduser(text)))
    except BaselineError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _output(text: str) -> Path:
    """Checked before the run, which may be long."""
    path = Path(os.path.abspath(os.path.expanduser(text)))
    if path.suffix.lower() == ".py":
        raise argparse.ArgumentTypeError(f"{text} is a Python file. Name the report's own file before the script.")
    if os.path.isdir(path):
        raise argparse.ArgumentTypeError(f"{text!r} is a folder. Name a file.")
    if not os.path.isdir(path.parent):
        raise argparse.ArgumentTypeError(f"the folder {path.parent} does not exist")
    if not os.access(path if os.path.exists(path) else path.parent, os.W_OK):
        raise argparse.ArgumentTypeError(f"cannot write to {text}")
    return path


def _command(args: argparse.Namespace) -> list[str]:
    if args.module:
        return ["-m", *args.module, *args.script]
    script = args.script[1:] if args.script[:1] == ["--"] else args.script
    if not script:
        args.usage_error("name a script, or a module with -m")
    if not os.path.exists(script[0]):
        hint = ". Leave out `python`, and give a launcher as a module: -m torch.distributed.run"
        args.usage_error(f"there is no script {script[0]}{hint * script[0].startswith(('python', 'torchrun'))}")
    return ["--", *script] if script[0].startswith("-") else script


def _run_program(command: list[str], environment: dict[str, str]) -> tuple[int, bool]:
    """Its exit code, and whether it was interrupted. A second Ctrl-C kills it."""
    received: list[int] = []
    with subprocess.Popen(command, env=environment, close_fds=False) as program:
        previous = {
            n: signal.signal(n, lambda number, _: received.append(number)) for n in (signal.SIGINT, signal.SIGTERM)
        }
        while not received and not _ends_within(program, 0.1):
            pass
        # A signal to the whole process group has reached the program too, and a second would spoil its clean-up.
        if received and not _ends_within(program, _GRACE_SECONDS) and not _came_from_keyboard(received[0]):
            program.send_signal(received[0])
        while not _ends_within(program, 0.1):
            if len(received) > 1:
                program.kill()
    for number, handler in previous.items():
        signal.signal(number, handler)
    return program.returncode, bool(received) or program.returncode == -signal.SIGINT


def _ends_within(program: subprocess.Popen[bytes], seconds: float) -> bool:
    with contextlib.suppress(subprocess.TimeoutExpired):
        program.wait(seconds)
    return program.returncode is not None


def _came_from_keyboard(number: int) -> bool:
    with contextlib.suppress(OSError):
        return number == signal.SIGINT and os.tcgetpgrp(0) == os.getpgrp()
    return False


def _publish(reports: Sequence[Report], args: argparse.Namespace) -> int:
    from torch_npu._report import page, sarif, terminal

    is_list = len(args.soc or ()) > 1
    code = max(report["exit_code"] for report in reports)
    for path, render in (
        (args.json, lambda: json.dumps(reports if is_list else reports[0], indent=2) + "\n"),
        (args.html, lambda: page.render(*reports)),
        (args.sarif, lambda: sarif.render(reports)),
    ):
        try:
            if path:
                path.write_text(render(), encoding="utf-8")
        except OSError as error:
            print(f"npu-emu check: cannot write {path}: {error.strerror}", file=sys.stderr)
            code = Verdict.FAILED.exit_code
    for report in reports:
        terminal.show(report)
    if is_list:
        terminal.compare(reports)
    return code
