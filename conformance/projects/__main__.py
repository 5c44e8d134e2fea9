"""Installs other projects at pinned versions, and runs a tiny job of each on `npu` and on the CPU.

A job fails if the two disagree, or if `npu-emu check` finds a refusal or a hazard. The exit status is then 1.
"""

import argparse
import contextlib
import importlib.util
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from conformance.loopback import ON_THIS_MACHINE, free_port
from conformance.projects.table import JOBS, Job
from conformance.projects.venvs import CLONE, install

_TIMEOUT = 1800
_SETTINGS = ON_THIS_MACHINE | {
    "EXAMPLES": str(CLONE / "examples"),
    "NPU_EMU_DEVICES": "2",
    "NPU_EMU_MEMORY": "4GiB",
    "MASTER_ADDR": "127.0.0.1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "WANDB_MODE": "disabled",
}


def start(job: Job, venv: Path, folder: Path, checkouts: Sequence[Path]) -> int | None:
    """The exit status, or None if it took too long."""
    environment = os.environ | _SETTINGS | {"MASTER_PORT": str(free_port())}
    environment["PATH"] = f"{venv / 'bin'}:{os.environ['PATH']}"
    environment["PYTHONPATH"] = ":".join(map(str, [CLONE, *checkouts]))
    script = f'eval "$(npu-emu env)" && npu-emu check --json report.json {job.command}'
    with (folder / "log.txt").open("w") as log:
        streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        process = subprocess.Popen(script, shell=True, cwd=folder, env=environment, start_new_session=True, **streams)
    try:
        return process.wait(_TIMEOUT)
    except subprocess.TimeoutExpired:
        return None
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def faults_in(report: dict[str, Any], job: Job) -> Iterator[str]:
    for finding in report["findings"]:
        if finding["kind"] in ("refused", "hazard"):
            place = finding["via"] or finding
            yield f"{finding['kind']} at {Path(place['file']).name}:{place['line']}"
    if not report["work"]:
        yield "no work on npu was recorded"
        return
    called = {row["op"].rpartition("::")[2] for row in report["work"]["by_op"]}
    yield from (f"never called {op}" for op in job.fused if op not in called)


def run(job: Job, venv: Path, folder: Path, checkouts: Sequence[Path] = ()) -> tuple[str, list[str]]:
    """What the job says of its numbers, and what is wrong."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    status = start(job, venv, folder, checkouts)
    faults = [] if status == 0 else ["timed out" if status is None else f"exit status {status}"]
    if (report := folder / "report.json").exists():
        faults += dict.fromkeys(faults_in(json.loads(report.read_text()), job))
    said = re.findall(r"Against the CPU: (.*)", (folder / "log.txt").read_text(errors="replace"))
    return "; ".join(said), faults if said else [*faults, "compared nothing"]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m conformance.projects", description=__doc__)
    parser.add_argument("jobs", nargs="*", metavar="NAME", help=f"some of {', '.join(JOBS)}")
    parser.add_argument(
        "--out", type=Path, metavar="DIR", default=CLONE / ".venv-projects", help="for venvs, which are kept, and logs"
    )
    for checkout in sorted({checkout for job in JOBS.values() for checkout in job.checkouts}):
        parser.add_argument(f"--{checkout}", dest=checkout, type=Path, metavar="DIR", help="that project's checkout")
    args = parser.parse_args()
    args.jobs = [name.strip().lower().replace("_", "-") for name in args.jobs]
    if unknown := set(args.jobs) - set(JOBS):
        parser.error(f"no job called {', '.join(sorted(unknown))}; there are {', '.join(JOBS)}")
    for name, job in JOBS.items():
        for checkout in job.checkouts:
            path = vars(args)[checkout]
            if path and not path.expanduser().is_dir():
                parser.error(f"--{checkout}: {path} is not a folder")
            if not path and name in args.jobs:
                parser.error(f"{checkout} is not on PyPI; give its checkout with --{checkout} DIR")
    if not importlib.util.find_spec("uv"):
        parser.error("the projects are installed with uv; run `pip install uv`")
    return args


def main() -> int:
    args = parse_arguments()
    root = args.out.expanduser().resolve()
    print(f"Logs are under {root / 'runs'}\n\n| Job | Against the CPU | Seconds | Result |\n|---|---|---|---|")
    failed = False
    for name in dict.fromkeys(args.jobs or JOBS):
        job = JOBS[name]
        if missing := [f"--{checkout} DIR" for checkout in job.checkouts if not vars(args)[checkout]]:
            print(f"| {name} | | | not run: needs {' and '.join(missing)} |", flush=True)
            continue
        venv, checkouts = root / "venvs" / job.venv, [vars(args)[it].expanduser().resolve() for it in job.checkouts]
        started = time.monotonic()
        try:
            install(job.venv, venv)
        except subprocess.CalledProcessError:
            said, faults = "", ["could not be installed"]
        else:
            said, faults = run(job, venv, root / "runs" / name, checkouts)
        failed |= bool(faults)
        verdict = f"FAILED: {'; '.join(faults)}" if faults else "passed"
        print(f"| {name} | {said} | {time.monotonic() - started:.0f} | {verdict} |", flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
