import csv
import json

import pytest
import torch

import torch_npu
from torch_npu import profiler

mstx = torch.npu.mstx


def table(folder, name):
    (path,) = folder.glob(f"**/ASCEND_PROFILER_OUTPUT/{name}.csv")
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def traces(folder):
    return [json.loads(path.read_text()) for path in sorted(folder.glob("*_ascend_pt/*/trace_view.json"))]


def into(folder, **options):
    return profiler.profile(on_trace_ready=profiler.tensorboard_trace_handler(str(folder)), **options)


def test_a_schedule_writes_a_folder_for_each_cycle(tmp_path):
    schedule = profiler.schedule(1, 2, warmup=1, repeat=2, skip_first=1)
    with into(tmp_path, schedule=schedule, activities=[profiler.ProfilerActivity.NPU]) as profile:
        for _ in range(12):
            torch.ones(2, device="npu").neg()
            profile.step()
    for events, steps in zip(traces(tmp_path), [(3, 4), (7, 8)], strict=True):
        names = [event["name"] for event in events]
        assert {name for name in names if "Step#" in name} == {f"ProfilerStep#{step}" for step in steps}
        assert names.count("aten::neg") == 2 and "Host times" in events[0]["args"]["labels"]


def test_the_operator_table_has_host_times_only(tmp_path):
    x = torch.ones(2, 3, device="npu", requires_grad=True)
    with into(tmp_path, record_shapes=True, with_stack=True) as profile:
        torch_npu.npu_rms_norm(x @ x.T, x[0, :2])[0].sum().backward()
    rows = {row["Name"]: row for row in reversed(table(tmp_path, "operator_details"))}
    outer, inner = rows["aten::matmul"], rows["aten::mm"]
    assert inner["Input Shapes"] == "2,3;3,2" and "test_the_operator_table" in inner["Call Stack"]
    total = float(outer["Host Self Duration(us)"]) + float(inner["Host Total Duration(us)"])
    assert total == pytest.approx(float(outer["Host Total Duration(us)"]), abs=0.01)
    assert {"npu::npu_rms_norm", "MmBackward0"} <= set(rows)
    assert {value for row in rows.values() for column, value in row.items() if "Device" in column} == {""}
    profile.export_stacks(tmp_path / "stacks")
    stacks = (tmp_path / "stacks").read_text()
    assert "test_the_operator_table" in stacks
    assert all(line.rpartition(" ")[2].isdigit() for line in stacks.splitlines())


def test_users_names_stay_text(tmp_path):
    names = ["=1+1", "+a", "-a", "@a", " =a", 'a,"b"', "层\\1"]
    with into(tmp_path):
        for name in names:
            with torch.profiler.record_function(name):
                pass
    found = [row["Name"] for row in table(tmp_path, "operator_details")]
    assert found == [f"'{name}" for name in names[:5]] + names[5:]


def test_memory_is_left_out_and_the_errors_name_what_serves(tmp_path):
    with pytest.warns(UserWarning, match="with_flops, profile_memory"):
        profile = into(tmp_path, with_flops=True, profile_memory=True)
    with profile:
        torch.ones(2, device="npu").neg()
    assert [path.name for path in tmp_path.rglob("*.csv")] == ["operator_details.csv"]
    with pytest.raises(NotImplementedError, match="_record_memory_history"):
        profile.export_memory_timeline(tmp_path / "timeline.html")


@pytest.mark.parametrize(
    ("options", "heard"),
    [
        ({}, set()),
        ({"mstx": True}, {"range", "mark", "pushed", "decorated"}),
        ({"mstx": True, "mstx_domain_include": ["mine"]}, {"mark"}),
        ({"profiler_level": "Level_none", "mstx_domain_exclude": ["mine"]}, {"range", "pushed", "decorated"}),
    ],
)
def test_mstx(tmp_path, options, heard):
    early = mstx.range_start("early")
    with profiler.profile(experimental_config=profiler._ExperimentalConfig(**options)) as profile:
        mstx.range_end(early)
        range_id = mstx.range_start("range", torch.npu.current_stream())
        mstx.mark("mark", domain="mine")
        assert [mstx.range_push("pushed"), mstx.range_push("pushed")] == [0, 1]
        assert [mstx.range_pop() for _ in range(3)] == [1, 0, -1]
        assert mstx.mstx_range("decorated")(torch.neg)(torch.ones(1, device="npu")).item() == -1
        mstx.range_end(range_id)
    profile.export_chrome_trace(tmp_path / "new" / "trace.json")
    events = {event["name"]: event for event in json.loads((tmp_path / "new" / "trace.json").read_text())}
    assert {name for name, event in events.items() if event.get("cat") == "mstx"} == heard
    if "range" in heard:
        assert abs(events["range"]["ts"] - events["aten::neg"]["ts"]) < 60e6, "the two clocks share an origin"


def test_analysis_can_wait(tmp_path):
    handler = profiler.tensorboard_trace_handler(tmp_path, worker_name="w", analyse_flag=False)
    with profiler.profile(on_trace_ready=handler) as profile:
        profile.add_metadata_json("sizes", "[1, 2]")
        torch.ones(1, device="npu").neg()
    (folder,) = tmp_path.glob("w_*_ascend_pt")
    assert not traces(tmp_path) and json.loads((folder / "profiler_metadata.json").read_text()) == {"sizes": [1, 2]}
    profiler.profiler.analyse(str(tmp_path))
    assert "aten::neg" in [row["Name"] for row in table(tmp_path, "operator_details")]
    with pytest.raises(FileNotFoundError, match="no recording"):
        profiler.profiler.analyse(tmp_path / "absent")


def test_what_is_left_out_or_wrong_is_named(tmp_path):
    config = profiler._ExperimentalConfig(profiler.ProfilerLevel.Level1, l2_cache=True, export_type="db")
    with pytest.warns(UserWarning, match="l2_cache, aic_metrics, export_type db"):
        profile = profiler.profile(experimental_config=config)
    with pytest.warns(UserWarning, match="No step has been recorded"):
        profile.export_chrome_trace(tmp_path / "trace.json")
    with pytest.warns(UserWarning, match="Invalid parameter profiler_level: 'level9'"):
        assert profiler._ExperimentalConfig("level9").profiler_level == "Level0"
    with pytest.warns(UserWarning, match="Invalid parameter active"):
        assert profiler.schedule(wait=0, active=0, warmup=1)(1) == profiler.ProfilerAction.RECORD_AND_SAVE
    with pytest.warns(UserWarning, match="Invalid message for mstx.range_start"):
        assert mstx.range_start("") == 0
    with profiler.profile(), pytest.warns(UserWarning, match="already running"), profile:
        pass
    with pytest.raises(NotImplementedError, match="is not emulated"):
        profiler.dynamic_profile.init(str(tmp_path))
