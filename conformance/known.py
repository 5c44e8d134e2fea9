"""The tests that are known to fail, each with its reason."""

import collections
import csv
import fnmatch
from pathlib import Path
from typing import NamedTuple

from conformance.runner import Row

FOLDER = Path(__file__).parent / "known_failures"
_MENDED_BY_REPAIRS = "repairable.tsv"


class KnownFailure(NamedTuple):
    file: str  # a pattern
    test: str  # a pattern, with or without the class
    chips: str
    reason: str
    error: str = ""  # if given, only failures with these words are covered

    def covers(self, row: Row, chip: str) -> bool:
        names = (row.test, row.test.rpartition(".")[2])
        is_named = any(fnmatch.fnmatchcase(name, self.test) for name in names)
        is_in_file = fnmatch.fnmatchcase(row.file, self.file)
        return is_named and is_in_file and self.chips in ("*", chip) and self.error in row.detail


def load(folder: Path = FOLDER, *, repaired: bool = False) -> list[KnownFailure]:
    paths = (path for path in sorted(folder.glob("*.tsv")) if not (repaired and path.name == _MENDED_BY_REPAIRS))
    lines = (path.read_text().splitlines() for path in paths)
    tables = (csv.DictReader(table, delimiter="\t", quoting=csv.QUOTE_NONE) for table in lines)
    return [KnownFailure(**row) for table in tables for row in table]


def report(rows: list[Row], chip: str, listed: list[KnownFailure]) -> int:
    """Prints how a run differs from the list, and its rate. Gives the exit status."""
    failed = [row for row in rows if row.outcome == "failed"]
    unexpected = [row for row in failed if not any(entry.covers(row, chip) for entry in listed)]
    for row in unexpected:
        print(f"FAILED {row.file} {row.test}: {row.detail}")
    for entry in listed:
        if {row.outcome for row in rows if entry.covers(row, chip)} == {"passed"}:
            print(f"Listed as a known failure, but passes: {entry.file} {entry.test}")
    total = collections.Counter(row.outcome for row in rows)
    rate = 100 * total["passed"] / max(1, total["passed"] + total["failed"])
    print(
        f"{chip}: {total['passed']} passed, {total['failed']} failed ({len(unexpected)} unexpectedly), "
        f"{total['skipped']} skipped: {rate:.1f}%"
    )
    return int(bool(unexpected))
