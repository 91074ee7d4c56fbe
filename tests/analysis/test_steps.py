"""Steps, flame trees, memory holders and comparisons, against the profiler's own tables and against SQL."""

import csv
import json
from collections import Counter
from pathlib import Path

import pytest
from corpus import CORPUS, content, file_of, imported, imported_run, needs_corpus
from support import batch, npudbg, record, refused, sql

from npudbg.analysis import matching
from npudbg.analysis.memory.holders import GROUPINGS, holders_at_peak
from npudbg.analysis.profile.flame import Flames
from npudbg.analysis.profile.profiler import profile_of
from npudbg.analysis.profile.schedule import Schedule
from npudbg.analysis.profile.steps import Steps
from npudbg.analysis.range_totals import range_totals
from npudbg.analysis.structure import path_parts
from npudbg.trace.reader import Trace

WORK = "kind IN ('kernel', 'copy', 'memset', 'collective')"


def leaves(node, path=()):
    """Yield the path and the time of each place at which tasks' paths end."""
    own_ns = node.total_ns - sum(child.total_ns for child in node.children)
    assert own_ns >= 0
    if own_ns:
        yield path, own_ns
    for child in node.children:
        yield from leaves(child, (*path, child.part.name))


@needs_corpus
@pytest.mark.parametrize("files", ["all", "kernel_details", "step_trace_time"])
def test_each_step_has_the_times_that_the_profiler_states(files):
    stated = list(csv.DictReader(content(file_of("step_trace_time", "mlp")).decode().splitlines()))
    with Trace(imported_run("mlp")) if files == "all" else imported(file_of(files, "mlp")) as trace:
        assert [step.number for step in profile_of(trace).steps] == [int(row["Step"]) for row in stated]
        for row, step in zip(stated, profile_of(trace).steps, strict=True):
            time = profile_of(trace, step.number).time
            assert time == step.time
            assert time.compute_ns == pytest.approx(1000 * float(row["Computing"]), abs=10)
            assert time.idle_ns == pytest.approx(1000 * float(row["Free"]), abs=500)


@needs_corpus
def test_the_only_step_of_a_real_profile_is_all_of_it():
    with Trace(imported_run("cnn-level1")) as trace:
        assert profile_of(trace, 50).time == profile_of(trace).time
        assert profile_of(trace).steps[0].time == profile_of(trace).time


def test_report_narrows_to_a_training_step_and_names_the_outlier(training):
    whole = json.loads(npudbg("report", "--json", "--top", 99, training).stdout)
    fourth = json.loads(npudbg("report", "--json", "--top", 99, "--step", 4, training).stdout)
    runs = [{row["name"]: row["runs"] for row in report["top_ops"]} for report in (whole, fourth)]
    assert 6 * runs[1]["aten::addmm"] == runs[0]["aten::addmm"]
    assert runs[1]["D2H"] == 1
    assert fourth["time"].items() <= whole["steps"][3].items()
    assert max(whole["steps"], key=lambda step: step["dur_ns"]) == whole["steps"][3]
    assert [step["is_outlier"] for step in whole["steps"][1:]] == [False, False, True, False, False]
    assert "Its steps run from 1 to 6" in refused("report", "--step", 9, training)


def test_a_run_without_steps_says_where_they_come_from(demo):
    assert "has no steps. Steps come from" in refused("report", "--step", 1, demo("bad-index"))


def test_every_flame_holds_each_task_once(training):
    by_operator = dict(sql(training, f"SELECT coalesce(op_type, name), sum(dur_ns) FROM tasks WHERE {WORK} GROUP BY 1"))
    [(mlp_ns,)] = sql(
        training, "SELECT sum(dur_ns) FROM tasks WHERE node LIKE '%.1.mlp.%' AND forward_stack_id IS NULL"
    )
    with Trace(training) as trace:
        flames = Flames(Steps(Schedule.of(trace)))
    for grouping in ("module", "step", "line"):
        for is_bottom_up in (False, True):
            found = Counter()
            for path, time_ns in leaves(flames.tree(grouping, is_bottom_up)):
                found[path[0] if is_bottom_up else path[-1]] += time_ns
            assert found == by_operator
    by_path = dict(leaves(flames.tree("module", False)))
    in_mlp = [ns for path, ns in by_path.items() if path[:3] == ("forward", "GPT", "blocks.1") and "mlp" in path[3]]
    assert sum(in_mlp) == mlp_ns
    assert {path[0] for path in by_path if "_foreach_" in path[-1]} == {"optimiser"}


@needs_corpus
def test_the_flame_of_a_real_profile_has_its_phases_and_modules():
    with Trace(imported_run("cnn-level1")) as trace:
        paths = [path for path, _ in leaves(Flames(Steps(Schedule.of(trace))).tree("module", False))]
    assert {path[0] for path in paths if path[-1] == "Conv2D"} == {"forward"}
    assert {path[-3] for path in paths if path[-1] == "Conv2D"} == {f"Conv2d_{number}" for number in range(5)}
    assert {path[0] for path in paths if path[-1] == "Conv2DBackpropFilter"} == {"backward"}
    assert {path[0] for path in paths if path[-1] == "ForeachAddList"} == {"optimiser"}


def test_names_split_into_levels():
    assert path_parts("GPT.blocks.12.mlp.0") == ("GPT", "blocks.12", "mlp.0")
    assert path_parts("/encoder/layer.0/MatMul") == ("encoder", "layer.0", "MatMul")


def test_holders_at_the_peak_by_line_and_by_the_operator_that_first_uses_them(tmp_path):
    source = """
        weights = upload(np.ones((512, 512), np.float32))
        scratch = Tensor((1 << 20,), np.float32)
        launch("Relu", [weights], weights, s1)
        check(acl.rt.synchronize_stream(s1))
        scratch.free()
        later = upload(np.ones(1024, np.float32))
    """
    with Trace(record(tmp_path, source)[0]) as trace:
        sizes = trace.all(int, "SELECT actual_bytes FROM allocations WHERE id <= 2 ORDER BY id DESC")
        by_line = holders_at_peak(trace)
        by_operator = holders_at_peak(trace, "operator")
    assert [holder.name.partition(" ")[0] for holder in by_line] == ["prog.py:8", "prog.py:7"]
    assert [holder.size_bytes for holder in by_line] == sizes
    assert [holder.name for holder in by_operator] == ["(used by no task)", "Relu"]


@needs_corpus
@pytest.mark.parametrize("name", ["npu-plain", "npu-expandable", "cuda-forward"])
def test_the_holders_of_a_real_snapshot_add_up_to_its_peak(name):
    with imported(*(CORPUS / "memory_snapshot" / name).iterdir()) as trace:
        peak = trace.value("SELECT max(allocated_bytes) FROM memory_events")
        for grouping in GROUPINGS:
            assert sum(holder.size_bytes for holder in holders_at_peak(trace, grouping)) == peak


def test_a_range_counts_only_the_part_of_each_task_that_lies_in_it(demo):
    with Trace(demo("serve")) as trace:
        start_ns, end_ns = trace.extent[1] * 6 // 10, trace.extent[1] * 7 // 10
        inside = f"max(min(end_ns, {end_ns}) - max(start_ns, {start_ns}), 0)"
        expected = f"SELECT coalesce(op_type, name), sum({inside}) AS ns FROM tasks WHERE {WORK} GROUP BY 1 HAVING ns"
        totals = range_totals(trace, start_ns, end_ns)
        assert {one.name: one.total_ns for one in totals.operators} == dict(trace.rows(expected))
    assert sum(totals.busy_ns.values()) == pytest.approx(sum(one.total_ns for one in totals.operators), abs=3)


def test_two_traces_are_matched_with_the_largest_change_first(demo):
    totals = f"SELECT coalesce(op_type, name), sum(dur_ns) FROM tasks WHERE {WORK} GROUP BY 1"
    before, after = (Counter(dict(sql(demo(name), totals))) for name in ("bad-index-fixed", "serve"))
    [reply] = batch(demo("bad-index-fixed"), f"compare {demo('serve')}")
    changes = {row["name"]: row["change_ns"] for row in reply["operators"]}
    assert changes == {name: after[name] - before[name] for name in before | after}
    assert list(changes.values()) == sorted(changes.values(), key=abs, reverse=True)
    assert "B: serve.db" in npudbg("open", "--batch", demo("bad-index-fixed"), demo("serve")).stdout
    assert not list(Path().iterdir())


def test_an_operator_matches_its_other_versions_and_spellings():
    assert len({matching.operator_key(name) for name in ("MatMul", "MatMulV2", "MatMulV3", "aten::matmul")}) == 1
    assert matching.operator_key("Conv2D") != matching.operator_key("Conv3D")
