import os

from torch_npu._cli.main import main


def test_info(capsys):
    assert main(["info"]) == 0
    rows = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())
    assert rows["chip"].startswith("Ascend910B3, emulated")
    assert rows["devices"] == "2 visible of 2: 0, 1"
    assert os.path.isfile(rows["core"].removeprefix("built, at "))
