"""Runs another project's tests under pytest, and judges them by a list of known failures."""

from pathlib import Path

import pytest

from conformance import known
from conformance.runner import Row

_OPTIONS = ["--continue-on-collection-errors", "-p", "no:cacheprovider", "-o", "addopts=", "-q", "--tb=no"]


class _Results:
    def __init__(self) -> None:
        self.rows: dict[str, Row] = {}

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._record(report)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        earlier = self.rows.get(report.nodeid)
        if earlier and earlier.outcome == "failed":
            return  # a test reports a pass of its own after its subtests have failed
        if report.when == "call" or not report.passed:
            self._record(report)

    def _record(self, report: pytest.CollectReport | pytest.TestReport) -> None:
        file, _, test = report.nodeid.partition("[")[0].partition("::")
        crash = getattr(report.longrepr, "reprcrash", None)
        detail = " ".join((crash.message if crash else report.longreprtext.rpartition("\nE ")[2]).split())[:300]
        self.rows[report.nodeid] = Row(Path(file).name, test, report.outcome, getattr(report, "duration", 0), detail)


def run_pytest(tests: list[str], options: list[str], plugin: object, listed: list[known.KnownFailure]) -> int:
    """Gives the exit status."""
    import torch_npu  # only now that the caller has set its variables

    chip, results = torch_npu.npu.get_device_name(0), _Results()
    status = pytest.main([*tests, *_OPTIONS, *options], plugins=[plugin, results])
    if status not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
        return status
    return known.report(list(results.rows.values()), chip, listed)
