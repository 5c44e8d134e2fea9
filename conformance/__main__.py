"""Runs upstream's own test files, unchanged, against the installed `torch_npu`.

DIR holds the source trees `pytorch/` (Ascend/pytorch) and `op-plugin/` (Ascend/op-plugin). A SUITE is a name under
suites/, or the path of a list of test files relative to DIR. The rate is passed / (passed + failed); a file that does
not import fails all its tests. The exit status is 1 if a test fails that known_failures/ does not list.
"""

import argparse
import concurrent.futures
import importlib
import multiprocessing
import os
import subprocess
import sys
import tempfile
import unittest.mock
from collections.abc import Iterator
from pathlib import Path

from tqdm import tqdm

from conformance import known, repairs
from conformance.runner import Row, run_file

SUITES = Path(__file__).parent / "suites"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m conformance", description=__doc__)
    parser.add_argument("suites", nargs="+", metavar="SUITE")
    parser.add_argument("--upstream", type=Path, required=True, metavar="DIR")
    parser.add_argument("-k", default="", metavar="TEXT", help="only files whose path contains TEXT")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--timeout", type=int, default=60, help="seconds for one test")
    parser.add_argument("--unskip", action="store_true", help="also run tests marked @unittest.skip")
    parser.add_argument("--repair", action="store_true", help="first mend the tests' faults that repairs.tsv lists")
    parser.add_argument("--out", type=Path, help="write one row per test here, as each file finishes")
    args = parser.parse_args()

    lists = [Path(suite) if Path(suite).is_file() else SUITES / f"{suite.strip().lower()}.txt" for suite in args.suites]
    if unknown := [path.stem for path in lists if not path.is_file()]:
        parser.error(f"no suite {unknown[0]!r}; there are {', '.join(sorted(path.stem for path in SUITES.iterdir()))}")
    args.files = [file for path in lists for file in path.read_text().splitlines() if args.k in file]
    if not args.files:
        parser.error(f"no file matches {args.k!r}")
    if missing := [file for file in args.files if not (args.upstream / file).is_file()]:
        parser.error(f"{len(missing)} files are not under {args.upstream}, for example {missing[0]}")
    return args


def run(args: argparse.Namespace, mended: Path) -> Iterator[Row]:
    with unittest.mock.patch.dict(os.environ, TORCH_DEVICE_BACKEND_AUTOLOAD="0"):
        importlib.import_module("torch")
    if args.unskip:
        unittest.skip = lambda reason: (lambda test: test) if isinstance(reason, str) else reason
    # A file that sets variables imports torch_npu itself. The others are forked once it is loaded.
    setting = [file for file in args.files if "environ" in (args.upstream / file).read_text(errors="replace")]
    yield from run_files(args, mended, setting)
    importlib.import_module("torch_npu._ops").load()
    yield from run_files(args, mended, [file for file in args.files if file not in setting])


def run_files(args: argparse.Namespace, mended: Path, files: list[str]) -> Iterator[Row]:
    with concurrent.futures.ProcessPoolExecutor(args.jobs, multiprocessing.get_context("fork")) as pool:
        roots = {file: mended if (mended / file).exists() else args.upstream.resolve() for file in files}
        jobs = [pool.submit(run_file, root, file, args.timeout) for file, root in roots.items()]
        finished = tqdm(concurrent.futures.as_completed(jobs), total=len(jobs), unit="file", disable=None)
        for job in finished:
            yield from job.result()


def main() -> int:
    args = parse_arguments()
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    # This also builds the core, before the files race to.
    ask = [sys.executable, "-c", "import torch_npu; print(torch_npu.npu.get_device_name(0))"]
    chip = subprocess.run(ask, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()
    rows = []
    with open(args.out or os.devnull, "w") as out, tempfile.TemporaryDirectory() as mended:
        if args.repair:
            repairs.write_copies(args.upstream, args.files, Path(mended))
        for row in run(args, Path(mended)):
            print(*row, sep="\t", file=out, flush=True)
            rows.append(row)
    return known.report(sorted(rows), chip, known.load(repaired=args.repair))


if __name__ == "__main__":
    sys.exit(main())
