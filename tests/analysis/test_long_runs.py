"""A profile that is folded over stretches of time is the one that all tasks at once give."""

import shutil
from pathlib import Path

import pytest
from corpus import file_of, imported, needs_corpus

from npudbg.analysis.profile import profiler, stretches
from npudbg.analysis.profile.profiler import Profiler
from npudbg.analysis.profile.schedule import Background
from npudbg.trace.reader import Trace


def leaves(node, path=()):
    if not node.children:
        return {path: (node.total_ns, node.runs)}
    return {key: value for child in node.children for key, value in leaves(child, (*path, child.part.name)).items()}


def figures(trace):
    own = Profiler(trace)
    profile = own.profile()
    found = {
        "span": profile.span_ns,
        "devices": profile.devices,
        "groups": {by: [(one.name, one.runs, one.total_ns) for one in profile.groups[by]] for by in profile.groups},
        "idle": profile.idle_by_cause,
        "gaps": [gap.dur_ns for gap in profile.gaps],
        "path": profile.path.task_ids(),
        "time of the path": profile.path.time_ns,
        "steps": profile.steps,
        "slow": profile.job.stragglers,
        "trees": [leaves(own.tree(by, False)) for by in ("module", "line")],
    }
    for step in profile.steps[:3]:
        narrowed = own.profile(step.number)
        found[step.number] = narrowed.devices, narrowed.groups, leaves(own.tree("module", False, step.number))
    return found


def assert_the_same_in_stretches(trace, in_stretches, blocks):
    at_once = figures(trace)
    in_stretches(trace.extent[0] // blocks)
    assert len(stretches.reaches_of(stretches.outline_of(Background(trace)))) > 2
    for key, value in figures(trace).items():
        is_rough = key == "time of the path" and trace.is_imported  # Its tasks may overlap across a cut.
        assert value == (pytest.approx(at_once[key], rel=1e-4) if is_rough else at_once[key]), key


@pytest.mark.parametrize("name", ["serve", "data-parallel", "data-parallel-fixed", "poisoned-request", "affinity-off"])
def test_a_recorded_run(demo, in_stretches, name):
    with Trace(demo(name)) as trace:
        assert_the_same_in_stretches(trace, in_stretches, 7)


@needs_corpus
def test_a_real_timeline(in_stretches):
    with imported(file_of("trace_view", "cnn-level1")) as trace:
        assert_the_same_in_stretches(trace, in_stretches, 12)


def test_advice_tells_of_its_stretch_and_adds_up_the_savings(demo, in_stretches):
    with Trace(demo("data-parallel")) as trace:
        at_once = Profiler(trace).profile().advice[0]
        in_stretches(trace.extent[0] // 6)
        folded = next(one for one in Profiler(trace).profile().advice if one.kind == at_once.kind)
    assert "stretches. In the worst alone, from" in folded.evidence
    assert at_once.saves_ns / 3 < folded.saves_ns <= at_once.saves_ns


def test_a_stored_summary_is_read_in_place_of_the_tasks(demo, in_stretches, monkeypatch):
    path = Path(shutil.copy(demo("serve"), "long.db"))
    in_stretches(16)
    with Trace(path) as trace:
        worked_out = figures(trace)
    profiler.store_summary(path)
    monkeypatch.delattr(profiler, "summarise")
    with Trace(path) as trace:
        assert figures(trace) == worked_out
