"""The words and figures that the report's views share."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from torch_npu._card.findings import Kind
from torch_npu._report.gather import Entry, Report

TITLES = {
    Kind.REFUSED: "The card refuses",
    Kind.HAZARD: "Hazards: wrong numbers with no error",
    Kind.DIFFERENCE: "Silent differences",
    Kind.UNCONFIRMED: "Unconfirmed: the card may refuse",
    Kind.FALLBACK: "Falls back to the CPU on the card",
}
DRY_TITLES = {
    Kind.STAND_IN: "Dry run: lines that read a stand-in",
    Kind.ASSUMED: "Dry run: assumed sizes and answers",
    Kind.UNCHECKED: "Dry run: checks that needed values",
    Kind.SKIPPED_WRITE: "Dry run: checkpoints that were not written",
}
SYNCS_TITLE = "Host syncs, those that recur first"
CAVEAT = "Only the code that ran was checked. The rules come from upstream and public reports, not from a card of ours."

_COUNTED = {
    Kind.REFUSED: ("refusal", "refusals"),
    Kind.HAZARD: ("hazard", "hazards"),
    Kind.DIFFERENCE: ("silent difference", "silent differences"),
    Kind.UNCONFIRMED: ("unconfirmed", "unconfirmed"),
    Kind.FALLBACK: ("CPU fallback", "CPU fallbacks"),
}
_ERRORS_SHOWN = 3
_STAMPS = re.compile(r"\n\[ERROR\] \S+ \(PID:[^)]*\)|(?<=\n)\[PID: \d+\] \S+ ")


class SyncLine(NamedTuple):
    syncs: int
    rounds: int
    place: str
    code: str
    reasons: str


def headline(report: Report) -> str:
    return " ".join(filter(None, (dry_run(report), *verdict(report))))


def dry_run(report: Report) -> str:
    if not (dry := report.get("dry_run")):
        return ""
    who = f" of rank {dry['rank']} of {dry['world']}" if dry["world"] else ""
    return f"Dry run{who}, with stand-ins for values."


def verdict(report: Report) -> list[str]:
    """One sentence, then those that explain it."""
    chip, status = report["chip"], report["program_exit_code"]
    causes = [_own_error(error) for error in report.get("errors", ())[:_ERRORS_SHOWN] if status]
    if report["verdict"] == "interrupted":
        return ["Interrupted.", "This report covers the run so far."]
    if report["verdict"] == "failed":
        how = f"signal {-status}" if status < 0 else f"exit code {status}"
        return [f"The program failed for its own reasons ({how}).", *causes, "This report covers the run so far."]
    if report["verdict"] == "refused":
        more = ["One refusal cut the run short, so there may be more."] * _was_stopped(report)
        return [f"{chip} would refuse this program.", *more]
    if report["verdict"] == "hazard":
        return [f"{chip} would raise no error, but may give wrong numbers.", *causes]
    if not report["processes"]:
        return ["The program never used an npu device, so there was nothing to check."]
    if report.get("accepted"):
        return [f"But for the accepted findings, no known rule stops this program on {chip}."]
    return [f"No known rule stops this program on {chip}."]


def _was_stopped(report: Report) -> bool:
    return any(entry["stopped"] for entry in report["findings"])


def _own_error(error: Entry) -> str:
    who = "It" if error["rank"] is None else f"Rank {error['rank']}"
    summary = ": ".join(filter(None, (error["type"], error["message"].strip().partition("\n")[0])))
    return f"{who} raised {summary} at {place(error)}."


def tally(report: Report) -> list[tuple[Kind, int, str]]:
    counts = {kind: len(of_kind(report, kind)) for kind in _COUNTED}
    return [(kind, count, _COUNTED[kind][count != 1]) for kind, count in counts.items()]


def accepted(report: Report) -> str:
    ways = Counter(entry["accepted_by"] for entry in report.get("accepted", ()))
    return ", ".join(f"{count} accepted by {way}" for way, count in sorted(ways.items()))


def comparison(reports: Sequence[Report]) -> list[list[str]]:
    """A column for each chip, under a row of titles: its verdict, its peak, and what it finds at each line."""
    kinds: dict[str, list[dict[str, None]]] = defaultdict(lambda: [{} for _ in reports])
    for kind in TITLES:
        for column, report in enumerate(reports):
            for entry in of_kind(report, kind):
                kinds[place(entry)][column][kind.value] = None
    return [
        ["", *(report["chip"] for report in reports)],
        ["verdict", *(report["verdict"] + ", cut short" * _was_stopped(report) for report in reports)],
        ["peak memory", *(size(max((device["peak"] for device in r["memory"]), default=0)) for r in reports)],
        *([where, *(", ".join(found) or "-" for found in columns)] for where, columns in kinds.items()),
    ]


def of_kind(report: Report, kind: Kind) -> list[Entry]:
    return [entry for entry in report["findings"] if entry["kind"] == kind.value]


def dry_sections(report: Report) -> list[tuple[str, list[Entry]]]:
    dry = report.get("dry_run")
    return [(title, dry[kind.value]) for kind, title in DRY_TITLES.items() if dry and dry[kind.value]]


def dry_note(entry: Entry) -> str:
    return f"{entry['op'].removeprefix('aten::')} {entry['message']}"


def sync_lines(report: Report, most: int) -> list[SyncLine]:
    by_line = defaultdict(list)
    for entry in of_kind(report, Kind.SYNC):
        by_line[full_place(entry), entry["code"]].append(entry)
    lines = [
        SyncLine(
            sum(entry["count"] for entry in entries),
            max(entry.get("rounds") or entry["count"] for entry in entries),
            where,
            code,
            ", ".join(dict.fromkeys(entry["message"] for entry in entries)),
        )
        for (where, code), entries in by_line.items()
    ]
    return sorted(lines, key=lambda line: (-line.rounds, -line.syncs))[:most]


def place(entry: Entry) -> str:
    return f"{entry['file'].removeprefix(os.getcwd() + os.sep)}:{entry['line']}"


def full_place(entry: Entry) -> str:
    """With the installed package's line, less the folder of packages."""
    via = entry["via"] and re.sub(r".*/(site|dist)-packages/", "", place(entry["via"]))
    return f"{place(entry)} via {via}" if via else place(entry)


def call(entry: Entry) -> str:
    tensors = ", ".join(
        f"{tensor['dtype']}[{', '.join(map(str, tensor['shape']))}]" + " on the CPU" * (tensor["device"] == "cpu")
        for tensor in entry["tensors"]
    )
    text = entry["op"].removeprefix("aten::") + (f"({tensors})" if tensors else "")
    return f"{text} in {entry['backward_of']}" if entry["backward_of"] else text


def message(entry: Entry) -> str:
    """The card's text without its times and process ids."""
    return _STAMPS.sub("", entry["message"])


def details(entry: Entry) -> list[tuple[str, str]]:
    earlier = [("earlier", f"{place(first)}  {first['code']}") for first in entry.get("places", [])[:1]]
    rows = [*earlier, ("fix", entry["fix"]), ("via", entry["via"] and place(entry["via"])), ("source", entry["source"])]
    return [(label, text) for label, text in rows if text]


def times(count: int) -> str:
    return "once" if count == 1 else f"{count:,} times"


def size(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.4g} {unit}"
        count /= 1024
    return f"{count:.4g} TiB"


def printable(text: str) -> str:
    """Control characters in a path or a source line must not reach a terminal, nor lone surrogates an encoder."""
    return "".join(c if c.isprintable() or c == "\n" else c.encode("unicode_escape").decode() for c in text)
