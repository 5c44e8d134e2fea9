"""Runs vLLM on the emulator, and compares each token's log-probability with transformers' in float32 on the CPU.

Run it with the Python of a venv that has vLLM and vllm-ascend. The exit status is 1 if a case fails.
"""

import argparse
import contextlib
import json
import linecache
import multiprocessing
import os
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import transformers

from conformance.loopback import ON_THIS_MACHINE
from conformance.serving import engine, judge
from conformance.serving.cases import CASES, TOLERANCES, Case
from conformance.serving.models import SMOLLM

_SMALL_ENGINE = {
    "max_model_len": 256,
    "max_num_seqs": 4,
    "max_num_batched_tokens": judge.STEP_TOKENS,
    "compilation_config": {"cudagraph_capture_sizes": [4]},
}
_TIMEOUT = 1200
# Importing vLLM takes as long as a case, so it is done once.
_PROCESSES = multiprocessing.get_context("forkserver")
_PROCESSES.set_forkserver_preload(["conformance.serving.engine", "vllm.entrypoints.llm"])


def start_engine(case: Case, folder: Path) -> int | None:
    """The exit status, or None if it took too long."""
    process = _PROCESSES.Process(target=engine.run_logged, args=(folder, case.checked))
    process.start()
    try:
        process.join(_TIMEOUT)
        return process.exitcode
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def code_at(place: dict[str, Any]) -> str:
    """A checkout of vllm-ascend counts as the program's own code, and an installed one does not."""
    via = place["via"]
    return place["code"] + (linecache.getline(via["file"], via["line"]) if via else "")


def unexpected_findings(case: Case, report: Path) -> Iterator[str]:
    for finding in json.loads(report.read_text())["findings"]:
        if finding["kind"] == "hazard" and any(line in code_at(finding["places"][0]) for line in case.hazards):
            continue
        if finding["kind"] in ("refused", "hazard"):
            yield f"{finding['kind']} at {Path(finding['file']).name}:{finding['line']}"


def run(name: str, root: Path) -> tuple[float, list[str]]:
    """The worst error, and what is wrong."""
    case, folder = CASES[name], root / name
    folder.mkdir(parents=True, exist_ok=True)
    model = case.build(folder / "model")
    settings = _SMALL_ENGINE | case.engine | {"model": model.source, "dtype": case.dtype}
    if model.source != SMOLLM:
        settings["skip_tokenizer_init"] = True
    batches = judge.batches(model)
    job = {"engine": settings, "batches": batches, "adapter": model.adapter, "served": case.served}
    (folder / "job.json").write_text(json.dumps(job))
    if not case.after:
        shutil.rmtree(root / "vllm-cache" / "torch_compile_cache", ignore_errors=True)
    if (status := start_engine(case, folder)) != 0:
        return float("nan"), ["timed out" if status is None else f"exit status {status}"]

    result, log = json.loads((folder / "result.json").read_text()), (folder / "log.txt").read_text()
    requests = [request for batch in batches for request in batch]
    found = [judge.errors(model, *pair) for pair in zip(requests, result["answers"], strict=True)]
    error, shortfall = map(max, zip(*found, strict=True))
    faults = [f"{counter} stayed at 0" for counter in case.counters if not result["counters"].get(counter)]
    faults += [f"never logged {line!r}" for line in case.logged if line not in log]
    if case.checked:
        faults += unexpected_findings(case, folder / "report.json")
    if error > TOLERANCES[case.dtype]:
        faults.append("log-probabilities differ")
    if shortfall > 2 * TOLERANCES[case.dtype]:  # either of two scores may be off
        faults.append(f"chose a token {shortfall:.3f} below those allowed")
    return error, faults


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m conformance.serving", description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", type=str.lower, help=f"some of {', '.join(CASES)}")
    parser.add_argument("--out", type=Path, metavar="DIR", help="for models, caches and logs; by default a new folder")
    args = parser.parse_args()
    if unknown := set(args.cases) - set(CASES):
        parser.error(f"no case called {', '.join(unknown)}; there are {', '.join(CASES)}")
    wanted = set(args.cases or CASES)
    wanted |= {CASES[name].after for name in wanted}
    root = (args.out or Path(tempfile.mkdtemp(prefix="npu-emu-serving-"))).resolve()
    os.environ.update(ON_THIS_MACHINE, NPU_EMU_MEMORY="1GiB", VLLM_CACHE_ROOT=str(root / "vllm-cache"))
    os.environ["VLLM_LOGGING_STREAM"] = "ext://sys.stderr"  # out of the table
    transformers.logging.disable_progress_bar()

    print(f"Logs are under {root}\n\n| Case | dtype | Largest error | Seconds | Result |\n|---|---|---|---|---|")
    failed = False
    for name in (name for name in CASES if name in wanted):
        started = time.monotonic()
        error, faults = run(name, root)
        failed |= bool(faults)
        verdict = f"FAILED: {'; '.join(faults)}" if faults else "passed"
        print(
            f"| {name} | {CASES[name].dtype} | {error:.4f} | {time.monotonic() - started:.0f} | {verdict} |", flush=True
        )
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
