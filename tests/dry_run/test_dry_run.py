import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from conformance.loopback import free_port
from tests.loopback import LOOPBACK
from tests.process import run_python
from torch_npu._card.settings import SettingError, wants_dry_run
from torch_npu._cli.main import main

HERE = Path(__file__).parent
ROOT = HERE.parents[1]


def run(*command, **environment):
    options = {"capture_output": True, "text": True, "timeout": 500, "cwd": ROOT}
    result = subprocess.run([sys.executable, *command], env=os.environ | environment, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


def check(tmp_path, monkeypatch, *arguments):
    monkeypatch.chdir(tmp_path)
    for name, value in LOOPBACK.items():
        monkeypatch.setenv(name, value)
    assert main(["check", "--dry-run", "--json", "report.json", "--html", "report.html", *map(str, arguments)]) == 0
    assert "checkpoints that were not written" in Path("report.html").read_text() and not Path("never.pt").exists()
    return json.loads(Path("report.json").read_text())


def test_inside_a_dry_run():
    result = run(
        "-m", "pytest", "-qs", "--noconftest", "-p", "no:cacheprovider", HERE / "inside.py", NPU_EMU_DRY_RUN="1"
    )
    assert result.stderr.count("this is a dry run") == 1


def test_memory_and_refusals_equal_a_real_runs():
    assert run(ROOT / "examples/dry_run/same_as_real.py").stdout.count(" dry ") == 6


@pytest.mark.parametrize("rank", [0, 3])
def test_one_process_as_one_rank(tmp_path, monkeypatch, capfd, rank):
    report = check(tmp_path, monkeypatch, "--world", 16, "--rank", rank, HERE / "ranks.py")
    assert f"Dry run of rank {rank} of 16, with stand-ins for values." in capfd.readouterr().out
    assert any(entry["code"] == "assert count.item() == size" for entry in report["dry_run"]["stand_in_reads"])
    assert report["memory"][0]["peak"] > 2 << 30
    sent = {row["op"]: row["bytes_sent"] for row in report["work"]["by_op"]}
    assert sent["hccl all_reduce"] >= 2 * 15 / 16 * (4 << 20)  # the result of the row-wise layer


def test_real_ranks(tmp_path, monkeypatch):
    address = f"--master-addr 127.0.0.1 --local-addr 127.0.0.1 --master-port {free_port()}"
    launch = f"-m torch.distributed.run --nproc-per-node 2 {address}"
    report = check(tmp_path, monkeypatch, *launch.split(), HERE / "ranks.py")
    assert (report["processes"], report["dry_run"]["world"], report["dry_run"]["stand_in_reads"]) == (2, None, [])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--world 2", "needs --dry-run"),
        ("--dry-run --rank 0", "needs --world"),
        ("--dry-run --world 0", "from 1 to"),
        ("--dry-run --world 4 --rank 4", "from 0 to 3"),
        ("--dry-run --world 4 -m torch.distributed.run", "launcher's place"),
    ],
)
def test_wrong_usage(capsys, arguments, message):
    with pytest.raises(SystemExit):
        main(["check", *arguments.split(), __file__])
    assert message in capsys.readouterr().err


def test_the_variable_as_people_type_it():
    texts = {" True": True, "1": True, "off": False, "": False}
    assert {text: wants_dry_run({"NPU_EMU_DRY_RUN": text}) for text in texts} == texts
    with pytest.raises(SettingError, match="NPU_EMU_DRY_RUN is 'maybe'"):
        wants_dry_run({"NPU_EMU_DRY_RUN": "maybe"})


def test_a_program_may_start_the_dry_run_itself_and_read_a_checkpoint(tmp_path):
    code = f"""
        import os, torch
        torch.save(torch.arange(1e6), {str(tmp_path / "data.pt")!r})
        os.environ["NPU_EMU_DRY_RUN"] = "1"
        assert torch.ones(10 << 30, device="npu").sum().item() == 1
        assert torch.load({str(tmp_path / "data.pt")!r})[7].item() == 7
    """
    assert "this is a dry run" in run_python(code).stderr
