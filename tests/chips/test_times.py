import csv
import gzip
import json
import sys
from pathlib import Path
from statistics import median

import pytest
from corpus import CORPUS, file_of, needs_corpus
from support import npudbg, refused, sql

from npudbg import hccl
from npudbg.chips.workload import describe
from npudbg.kernels.tensors import Spec
from npudbg.runtime import Stream, Tensor, simulate

CLOCKED = """
import asyncio, time
from time import perf_counter
from npudbg.runtime import Context, Stream, Tensor

with Context(), Stream() as stream:
    x = Tensor.empty((8192, 8192), "float16")
    start = perf_counter(), time.time(), time.monotonic_ns()
    for _ in range(100):
        stream.launch("MatMul", x, x, out=x)
    stream.synchronize()
    print(perf_counter() - start[0], time.time() - start[1], (time.monotonic_ns() - start[2]) / 1e9)
    asyncio.run(asyncio.sleep(0.01))
    until = time.time() + 0.001
    while time.time() < until:
        pass
"""
SMALL_OPERATORS = """
from npudbg.runtime import Context, Stream, Tensor

with Context(), Stream() as stream:
    x = Tensor.empty((1 << 22,), "float16")
    for _ in range(100):
        stream.launch("Relu", x, out=x)
"""


def half(*shape):
    return Spec("float16", shape)


def report_of(path, *options):
    return json.loads(npudbg("report", path, "--json", *options).stdout)


def test_joined_sequences_count_one_by_one():
    tokens = [half(8 * 1024, 4, 128)] * 3
    given = describe(
        "FusedInferAttentionScore",
        tokens,
        tokens[:1],
        {"input_layout": "TND", "actual_seq_lengths": [1024 * n for n in range(1, 9)]},
    )
    shown = describe("FusedInferAttentionScore", [*tokens, Spec("int64", (8,))], tokens[:1])
    assert given.operations == shown.operations == 2 * 8 * 1024 * 1024 * 4 * 128


def test_a_paged_cache_is_charged_for_the_rows_in_use():
    query, cache, table = half(2, 8, 128), half(10_000, 128, 8, 128), Spec("int32", (2, 64))
    known = describe("PagedAttention", [query, cache, cache, table], [query], {"context_lens": [100, 300]})
    unknown = describe("PagedAttention", [query, cache, cache, table], [query])
    assert known.read_bytes == pytest.approx(400 * 2 * 8 * 128 * 2, rel=0.01)
    assert known.least is None
    assert unknown.least.read_bytes < known.read_bytes < unknown.read_bytes < cache.size_bytes / 10


def test_a_grouped_product_reads_only_the_weights_of_groups_with_rows():
    rows, weights = half(512, 1024), half(64, 1024, 1024)
    ends = describe("GroupedMatmul", [rows, weights], [rows], {"group_list": [0] * 62 + [3, 8]})
    counts = describe("GroupedMatmul", [rows, weights], [rows], {"group_list": [0] * 62 + [3, 5], "group_list_type": 1})
    assert ends.read_bytes == counts.read_bytes == (2 * 1024 * 1024 + 8 * 1024) * 2


def test_a_scatter_moves_only_its_rows():
    cache, rows = half(100_000, 1024), half(4, 1024)
    assert (
        describe("ScatterNdUpdate", [cache, Spec("int32", (4, 1)), rows], [cache]).written_bytes < 2 * rows.size_bytes
    )


def test_predict_gives_a_range_where_shapes_cannot_tell():
    Path("kernel_details.csv").write_text(
        "Name,Type,Accelerator Core,Start Time(us),Duration(us),Input Shapes,Input Data Types,Output Shapes,"
        "Output Data Types\n"
        'a,PagedAttention,MIX_AIC,1,80,"2,8,128;9000,128,8,128;9000,128,8,128;2,64",FLOAT16;FLOAT16;FLOAT16;INT32,'
        '"2,8,128",FLOAT16\n'
        'b,Relu,AI_VECTOR_CORE,100,3,"64,64",FLOAT16,"64,64",FLOAT16\n'
    )
    kernels = json.loads(npudbg("predict", "kernel_details.csv", "--chip", "910B2", "--json").stdout)["kernels"]
    [(least_ns, most_ns)] = [row["range_ns"] for row in kernels if row["predicted_ns"] is None]
    assert least_ns < most_ns < 500_000


@needs_corpus
def test_collectives_on_an_a3_take_their_measured_times():
    with gzip.open(CORPUS / "timings" / "hccl-a3" / "collectives.csv.gz", "rt") as file:
        rows = [row for row in csv.DictReader(file) if row["operation"] == "all_reduce" and row["ranks"] == "4"]

    def rank(comm):
        x = Tensor.empty((1 << 28,), "float16")
        with Stream() as stream:
            for row in rows:
                hccl.all_reduce(x, x, int(row["size_bytes"]) // 2, "float16", "sum", comm, stream)

    with simulate("910_9382", devices=4, timing_only=True, trace="t.db"):
        hccl.launch(rank)
    times = sql(
        "t.db", "SELECT transit_ns FROM collectives WHERE device = 0 AND op_type = 'AllReduce' ORDER BY start_ns"
    )
    errors = [abs(ns / 1000 / float(row["time_us"]) - 1) for (ns,), row in zip(times, rows, strict=True)]
    assert median(errors) < 0.2


@pytest.mark.parametrize("program", ["clocked.py", "as_client.sh"])
def test_the_virtual_clock_shows_simulated_time(program):
    Path("clocked.py").write_text(CLOCKED)
    Path("as_client.sh").write_text(f"{sys.executable} clocked.py; exit $?")
    printed = npudbg("run", "--virtual-clock", "--timing-only", "-o", "t.db", program).stdout
    [(kernels_ns,)] = sql("t.db", "SELECT sum(dur_ns) FROM tasks")
    assert list(map(float, printed.split()[:3])) == pytest.approx([kernels_ns / 1e9] * 3, rel=0.001)


def test_the_host_cost_decides_what_bounds_a_run():
    Path("small.py").write_text(SMALL_OPERATORS)
    npudbg("run", "--timing-only", "-o", "quick.db", "small.py")
    npudbg("run", "--timing-only", "--host-cost", "150us", "-o", "slow.db", "small.py")
    quick, slow = report_of("quick.db"), report_of("slow.db")
    assert not quick["host"]["is_host_bound"]
    assert slow["host"]["is_host_bound"]
    assert slow["span_ns"] == pytest.approx(100 * 150_000, rel=0.02)
    assert [one["family"] for one in slow["model_errors"] if one["error"]] == ["elementwise"]
    assert "from 1ns to 1s" in refused("run", "--host-cost", "2s", "small.py")


@needs_corpus
def test_report_estimates_the_host_cost_of_a_real_profile():
    report = report_of(file_of("kernel_details", "qwen3-rank0"))
    assert report["host"]["per_operator_ns"] == pytest.approx(160_000, rel=0.25)
    assert report["model_errors"] == []
