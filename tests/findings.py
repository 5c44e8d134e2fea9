"""What the card's rules find in a block of code, one by one or as a porting report."""

import contextlib
import tempfile
import time
from pathlib import Path
from unittest import mock

from torch_npu._card import findings, runtime
from torch_npu._report.gather import gather
from torch_npu._watch import journaling


@contextlib.contextmanager
def observing():
    """Gives a list that collects each finding. As under a report, refusals are not raised."""
    seen = []
    with mock.patch.object(findings, "observer", seen.append):
        yield seen


def refusals(seen):
    return [finding for finding in seen if finding.kind is findings.Kind.REFUSED]


def differences(seen):
    return [finding for finding in seen if finding.kind is findings.Kind.DIFFERENCE]


@contextlib.contextmanager
def reporting():
    """Gives a dict that holds the block's porting report once the block has ended."""
    report = {}
    with tempfile.TemporaryDirectory() as folder:
        started = time.monotonic_ns()
        with journaling.reporting_to(Path(folder)):
            yield report
        report.update(gather(Path(folder), ["python", "train.py"], runtime.chip().name, started, 0))


def found(report, kind):
    return [entry for entry in report["findings"] if entry["kind"] == kind]
