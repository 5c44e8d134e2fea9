import pytest

from torch_npu._cli.main import main


@pytest.mark.parametrize("pattern", ["npu_rms_norm", " RMS*norm ", "torch_npu.npu_rms_norm"])
def test_listing_ops(pattern, capsys):
    assert main(["ops", pattern]) == 0
    assert ["npu_rms_norm", "emulated"] in [line.split() for line in capsys.readouterr().out.splitlines()]


def test_listing_no_ops(capsys):
    assert main(["ops", "[nothing"]) == 1
    assert "no op has '[nothing'" in capsys.readouterr().err
