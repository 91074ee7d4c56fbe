import json
import time
from pathlib import Path

import numpy as np
import pytest
from corpus import file_of, imported, needs_corpus, of_kind, profile_folder
from support import npudbg, sql

from npudbg import tile
from npudbg.analysis.profile.profiler import profile_of
from npudbg.kernels import registry
from npudbg.runtime import Buffer, Context, Event, Stream, Tensor, simulate
from npudbg.trace.reader import Trace


@of_kind("step_trace_time")
def test_the_split_matches_the_profilers_own(path, expected):
    run = path.parent.name
    for source in (file_of("kernel_details", run), profile_folder("folder", run)):
        split = profile_of(imported(source)).time
        assert split.compute_ns == pytest.approx(expected["computing_ns"], abs=100)
        assert split.exposed_communication_ns == pytest.approx(expected["comm_not_overlapped_ns"], abs=100)
        assert split.copy_ns + split.idle_ns == pytest.approx(expected["free_ns"], rel=1e-4)


@needs_corpus
def test_report_takes_a_real_file():
    result = json.loads(npudbg("report", file_of("kernel_details", "qwen3-rank0"), "--json").stdout)
    assert result["source"] == "measured"
    assert result["span_ns"] == 810022360
    assert {op["name"]: op["total_ns"] for op in result["top_ops"]}["FlashAttentionScoreGrad"] == 63128660
    assert [advice["kind"] for advice in result["advice"]] == ["exposed-communication"]
    assert profile_of(imported(file_of("kernel_details", "qwen3-rank0"))).chip.name == "Ascend910B4"
    assert "host-bound" in npudbg("report", file_of("trace_view", "mlp")).stdout


def empty(*shape, dtype="float16"):
    return Tensor.empty(shape, dtype)


def products(stream, count=12, side=1024, each=lambda: None):
    a = empty(side, side)
    out = empty(side, side)
    for _ in range(count):
        stream.launch("MatMul", a, a, out=out)
        each()


def host_bound(stream, buggy):
    products(stream, each=lambda: time.sleep(0.0002 * buggy))


def sync_per_operator(stream, buggy):
    products(stream, each=stream.synchronize if buggy else lambda: None)


def pageable_copies(stream, buggy):
    pinned = Buffer(1 << 21, pinned=True)
    target = empty(1 << 20)
    products(stream, each=lambda: Tensor.from_numpy(np.zeros(1 << 20, "f2")) if buggy else stream.copy(target, pinned))


def no_overlap(stream, buggy):
    pinned = Buffer(1 << 19, pinned=True)
    target = empty(1 << 18)
    copier = stream if buggy else Stream()
    products(stream, each=lambda: copier.copy(target, pinned))
    copier.synchronize()


def idle_cores(stream, buggy):
    @tile.kernel("Load", blocks=2 if buggy else None)
    def load(x, out):
        here = tile.alloc("ub", 1 << 16, x.dtype)
        for part in tile.tiles(x.size, 1 << 16):
            tile.copy(here, x[part])

    stream.launch("Load", empty(80 << 16))
    del registry.OPERATORS["Load"]


def unaligned_shapes(stream, buggy):
    products(stream, side=1023 if buggy else 1024)


def aicpu_operators(stream, buggy):
    x = empty(4096, dtype="float64" if buggy else "float32")
    stream.launch("Add", x, x)


def cast_layout_churn(stream, buggy):
    x = empty(1 << 20)
    wide = empty(1 << 20, dtype="float32")
    products(stream, each=lambda: buggy and stream.launch("Cast", x, out=wide))


def profiled(program, *arguments):
    with simulate(trace="t.db", timing_only=True), Context(), Stream() as stream:
        program(stream, *arguments)
        stream.synchronize()
    return profile_of(Trace(Path("t.db")))


@pytest.mark.parametrize("buggy", [True, False])
@pytest.mark.parametrize(
    "rule",
    [
        host_bound,
        sync_per_operator,
        pageable_copies,
        no_overlap,
        idle_cores,
        unaligned_shapes,
        aicpu_operators,
        cast_layout_churn,
    ],
)
def test_each_rule_fires_and_stays_quiet(rule, buggy):
    profile = profiled(rule, buggy)
    found = [advice for advice in profile.advice if advice.kind == rule.__name__.replace("_", "-")]
    assert len(found) == buggy
    assert all(advice.task_id and 0 < advice.saves_ns <= profile.span_ns for advice in found)
    assert sum(profile.idle_by_cause.values()) == profile.time.idle_ns


def test_the_critical_path_crosses_streams_and_leaves_out_slack():
    def program(stream):
        other = Stream()
        event = Event()
        x = empty(64)
        products(other, 1, 4096)
        stream.launch("Relu", x, out=x)
        other.record(event)
        stream.wait(event)
        stream.launch("Exp", x, out=x)

    path = profiled(program).path.task_ids()
    names = dict(sql("t.db", "SELECT id, coalesce(op_type, kind) FROM tasks"))
    assert [names[task_id] for task_id in path] == ["MatMul", "record", "wait", "Exp"]
