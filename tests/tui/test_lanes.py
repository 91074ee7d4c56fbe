"""The names of the timeline's folded lanes."""

import json
from pathlib import Path

from corpus import imported
from formats import samples

from npudbg.analysis.structure import structure_of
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
