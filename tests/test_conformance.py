import fnmatch

import pytest

from conformance import known, repairs, runner

FILE = """
import os, unittest
import torch_npu

class Tests(unittest.TestCase):
    def test_a_crashes(self): os.kill(os.getpid(), 9)
    def test_b_fails(self): self.fail("no")
    def test_c_passes(self): pass
    def test_d_skips(self): self.skipTest("later")
"""


def test_a_crash_costs_one_test(tmp_path):
    (tmp_path / "test_sample.py").write_text(FILE)
    rows = runner.run_file(tmp_path, "test_sample.py", timeout=60)
    assert [row.outcome for row in rows] == ["failed", "failed", "passed", "skipped"]
    assert rows[0].detail == "crashed (-9)"


def test_each_known_failure_is_in_a_suite_and_has_a_reason():
    listed = {file for suite in (known.FOLDER.parent / "suites").iterdir() for file in suite.read_text().split()}
    for failure in known.load():
        assert fnmatch.filter(listed, failure.file) and failure.reason, failure
        assert failure.chips in ("*", "Ascend910B3", "Ascend950PR"), failure


SUM = """
def test_sum(self):
    total = 1 + two
    self.assertEqual(total, 3)

def test_other(self):
    return two
"""


def test_a_repair_changes_only_its_function():
    mended = repairs.Repair("sum.py", "*_sum", "two", "2", "").applied_to(SUM)
    assert mended == SUM.replace("1 + two", "1 + 2")


@pytest.mark.parametrize(("old", "message"), [("3", "would change an assertion"), ("three", "has no 'three'")])
def test_a_repair_must_match_and_leave_assertions_alone(old, message):
    with pytest.raises(ValueError, match=message):
        repairs.Repair("sum.py", "*_sum", old, "4", "").applied_to(SUM)


def test_a_repairable_failure_has_repairs_and_is_not_excused_after_them():
    repairable = set(known.load()) - set(known.load(repaired=True))
    assert {failure.file for failure in repairable} == {repair.file for repair in repairs.load()}
