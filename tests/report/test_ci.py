import json
import runpy
import tempfile
import time
from pathlib import Path

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tests.findings import found, reporting
from tests.tensors import npu
from torch_npu._cli.main import main
from torch_npu._report import accepting, sarif, wording
from torch_npu._report.gather import gather
from torch_npu._watch import journaling

START = "import torch\nx = torch.ones(2, dtype=torch.uint8, device='npu')\n"


@pytest.fixture
def report_on(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(code, baseline=()):
        script = Path(tempfile.mkdtemp(dir=tmp_path), "my train.py")
        script.write_text(START + code)
        started = time.monotonic_ns()
        with journaling.reporting_to(script.parent):
            runpy.run_path(str(script))
        return gather(script.parent, ["python"], "Ascend910B3", started, 0, baseline=baseline)

    return run


@pytest.mark.parametrize(
    ("line", "verdict"),
    [
        ("x.neg()  # npu-emu: ignore", "runs"),
        ("x.neg()  # noqa  #NPU_EMU : Ignore, since it is a probe", "runs"),
        ("x.neg(), '# npu-emu: ignore'", "refused"),
        ("# npu-emu: ignore\nx.neg()", "refused"),
    ],
)
def test_a_comment_accepts_its_line(report_on, line, verdict):
    report = report_on(line)
    assert (report["verdict"], len(report["accepted"])) == (verdict, verdict == "runs")


def test_a_baseline_accepts_moved_lines_but_no_new_ones(report_on, tmp_path):
    (tmp_path / "old.json").write_text(json.dumps(report_on("x.neg()")), encoding="utf-16")
    baseline = accepting.read_baseline(tmp_path / "old.json")["Ascend910B3"]
    moved = report_on("\nif True:\n    x.neg()  # why", baseline)
    assert (moved["exit_code"], wording.accepted(moved)) == (0, "1 accepted by baseline")
    copied = report_on("x.neg()\nx.neg()\n-x", baseline)
    assert ([entry["line"] for entry in copied["findings"]], copied["exit_code"]) == ([4, 5], 1)
    stopped = moved["accepted"][0] | {"stopped": True}
    del stopped["accepted_by"]
    assert accepting.split([stopped], baseline) == ([stopped], [])


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (None, "No such file"),
        ("", "is not JSON"),
        ("[" * 100_000, "is not JSON"),
        ("[]", "no list of findings"),
        ('{"version": "2.1.0", "runs": []}', "no list of findings"),
        ('{"version": 2, "findings": []}', "has version 2"),
        ('{"version": 1, "findings": [{"kind": "refused"}]}', "finding 1 has no text for `op`"),
    ],
    ids=range(7),
)
def test_a_bad_baseline_names_the_cause(tmp_path, capsys, contents, cause):
    if contents is not None:
        (tmp_path / "old.json").write_text(contents)
    with pytest.raises(SystemExit, match="2"):
        main(["check", "--baseline", str(tmp_path / "old.json"), __file__])
    assert cause in capsys.readouterr().err


def test_sarif(report_on):
    [run] = json.loads(sarif.render([report_on("x.neg()\n-x  # npu-emu: ignore\nx.cpu()")]))["runs"]
    refused, accepted = run["results"]
    where = refused["locations"][0]["physicalLocation"]
    assert (refused["ruleId"], refused["level"], where["region"]) == ("refused", "error", {"startLine": 3})
    assert where["artifactLocation"]["uri"].endswith("/my%20train.py") and where["artifactLocation"]["uri"][0] != "/"
    assert refused["message"]["text"].startswith(r"neg(uint8\[2\]) on Ascend910B3")
    assert (refused["suppressions"], accepted["suppressions"]) == ([], [{"kind": "inSource"}])


def test_several_chips(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("train.py").write_text("import torch, torch_npu\ntorch.ones(2, device='npu').bfloat16()")
    files = "--json r.json --html r.html --sarif r.sarif"
    assert main(["check", "--soc", "310p, A2,910B3", *files.split(), "train.py"]) == 1
    verdicts = [(report["chip"], report["verdict"]) for report in json.loads(Path("r.json").read_text())]
    assert verdicts == [("Ascend310P3", "refused"), ("Ascend910B3", "runs")]
    last_row = capsys.readouterr().out.splitlines()[-2]
    assert [word for word in last_row.split() if word not in "|│"] == ["train.py:2", "refused", "-"]
    assert Path("r.html").read_text().count("<h1>") == len(json.loads(Path("r.sarif").read_text())["runs"]) == 2
    assert list(accepting.read_baseline(Path("r.json"))) == ["Ascend310P3", "Ascend910B3"]


def test_syncs_that_recur_rank_above_one_off_copies():
    model, library = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(5))), {}
    exec(compile("def log(x):\n    x.item()\n    x.item()", "/env/site-packages/trainer.py", "exec"), library)
    with reporting() as report:
        model.npu()
        for _ in range(3):
            library["log"](model(torch.ones(2, device="npu")).sum())
    lines = wording.sync_lines(report, 5)
    assert [(line.syncs, line.rounds) for line in lines] == [(3, 3), (3, 3), (10, 1)]
    assert {line.place.partition(" via ")[2] for line in lines} == {"trainer.py:2", "trainer.py:3", ""}


@pytest.mark.parametrize("is_reentrant", [False, True])
@pytest.mark.parametrize("file", ["/env/site-packages/models.py", "/project/models.py"])
def test_a_finding_is_listed_once_under_checkpointing(file, is_reentrant):
    x, library = npu(2).requires_grad_(), {}
    exec(compile("def layer(x):\n    x.detach().double()\n    return x.exp()", file, "exec"), library)
    with reporting() as report:
        result = checkpoint(library["layer"], x, use_reentrant=is_reentrant)
        result.sum().backward()
    assert [(entry["count"], entry["backward_of"]) for entry in found(report, "difference")] == [(2, None)]
