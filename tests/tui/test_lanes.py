"""Which lanes the timeline has, and their names."""

import json
from pathlib import Path

from corpus import imported
from formats import samples
from screens import WIDE, app_for, drive
from support import sql

from npudbg.analysis.structure import structure_of
from npudbg.tui.widgets.lane_painter import LanePainter
from npudbg.tui.widgets.lanes import Folds, lanes_of, streams_by_work


def test_a_folded_device_is_named_by_its_rank():
    for rank in (16, 17, 18):
        output = Path(f"job/worker{rank}_ascend_pt/ASCEND_PROFILER_OUTPUT")
        output.mkdir(parents=True)
        (output / "trace_view.json").write_bytes(samples.timeline(rank))
        info = {"config": {"experimental_config": {}}, "rank_id": rank}
        (output.parent / "profiler_info.json").write_text(json.dumps(info))
    trace = imported("job")
    folds = Folds(open_device=17, hosts_are_open=False)
    lanes = lanes_of(trace, structure_of(trace), streams_by_work(trace), folds)
    assert sorted(lane.label for lane in lanes if lane.kind == "device") == ["▸ rank 16", "▸ rank 18"]


def test_each_dvpp_engine_in_use_has_a_lane_with_its_own_tasks(demo):
    async def script(ui):
        ui.shows("JPEGD", "VPC")
        ui.lacks("VDEC")
        timeline = ui.view.timeline
        painter = LanePainter(timeline.scene, timeline.window)
        for lane in timeline.lanes:
            if lane.kind == "engine":
                painted[lane.engine] = {task.id for task in painter.rows(lane)[0].tasks if task}

    painted = {}
    trace = demo("wrong-stride")
    drive(app_for(trace), script, WIDE)
    assert painted == {
        engine: {task_id for (task_id,) in sql(trace, f"SELECT id FROM tasks WHERE resource = '{engine}'")}
        for engine in ("jpegd", "vpc")
    }


def test_a_run_without_dvpp_has_no_lane_of_an_engine(demo):
    async def script(ui):
        assert "engine" not in [lane.kind for lane in ui.view.timeline.lanes]

    drive(app_for(demo("serve")), script, WIDE)
