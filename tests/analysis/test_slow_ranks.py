"""Which rank `report` blames, and for what."""

import json
import shutil
from pathlib import Path

import pytest
from corpus import content, file_of, imported, needs_corpus, profile_folder, rows
from formats.job_profiles import slower, timeline_with_waits, write_job

from npudbg.analysis.profile import report
from npudbg.analysis.profile.profiler import profile_of
from npudbg.formats.peers import group_hash

MS = 1_000_000


def report_of(*paths, step=None):
    with imported(*paths) as trace:
        profile = profile_of(trace, step)
        return report.as_json(trace, profile, profile.groups["type"], 20)


def blamed(result):
    return {one["rank"]: one["cause"] for one in result["stragglers"]}


PLANTED = {
    "nothing": ({}, {}),
    "compute": ({"compute_us": slower({5}, 20_000, 30_000)}, {5: "compute"}),
    "host": ({"idle_us": slower({2}, 100, 9000)}, {2: "host"}),
    "link": ({"transit_us": slower({6}, 1000, 9000)}, {6: "link"}),
    "a stage": ({"compute_us": slower({4, 5, 6, 7}, 20_000, 30_000)}, dict.fromkeys((4, 5, 6, 7), "compute")),
    "behind a group of its own": ({"width": 4, "compute_us": slower({5}, 20_000, 30_000)}, {5: "compute"}),
    "each in its turn": ({"steps": 8, "compute_us": lambda rank, step: 30_000 if rank == step - 1 else 20_000}, {}),
    "too little to matter": ({"compute_us": slower({5}, 20_000, 20_500)}, {}),
}


@pytest.mark.parametrize(("planted", "expected"), PLANTED.values(), ids=PLANTED)
def test_the_planted_cause_is_found_and_no_other(planted, expected):
    result = report_of(write_job("job", 8, **planted))
    assert blamed(result) == expected
    assert result["slow_ranks"] == sorted(expected)
    assert [row["rank"] for row in result["devices"]] == list(range(8))


def test_the_cost_is_what_the_others_waited():
    result = report_of(write_job("job", 4, compute_us=slower({1}, 20_000, 30_000)))
    (straggler,) = result["stragglers"]
    assert (straggler["cost_ns"], straggler["delay_ns"]) == (3 * 3 * 10 * MS, 3 * 10 * MS)
    assert straggler["waits"] == [{"rank": rank, "wait_ns": 30 * MS} for rank in (0, 2, 3)]
    assert result["advice"][0]["kind"] == "slow-rank"


def test_a_step_has_its_own_slow_rank():
    job = write_job("job", 4, compute_us=lambda rank, step: 40_000 if (rank, step) == (3, 2) else 20_000)
    assert [report_of(job, step=step)["slow_ranks"] for step in (1, 2)] == [[], [3]]


def test_the_last_of_a_few_ranks_is_not_blamed_for_one_outside_the_folder():
    job = write_job("job", 4, compute_us=lambda rank, step: [20_000, 30_000, 20_000, 90_000][rank])
    for rank in (2, 3):
        shutil.rmtree(job / f"node0_{rank}_ascend_pt")
    assert report_of(job)["slow_ranks"] == []


def write_rank(rank, timeline, metadata=None):
    output = Path(f"job/r{rank}_ascend_pt/ASCEND_PROFILER_OUTPUT")
    output.mkdir(parents=True)
    (output / "trace_view.json").write_text(timeline)
    (output.parent / f"profiler_info_{rank}.json").write_text(json.dumps({"rank_id": rank}))
    if metadata:
        (output.parent / "profiler_metadata.json").write_text(json.dumps({"parallel_group_info": metadata}))


def test_waits_by_peer_name_a_rank_that_was_not_profiled():
    write_rank(0, timeline_with_waits(0, {1: 2000, 2: 15, 3: 69_500}))
    write_rank(1, timeline_with_waits(1, {0: 10, 2: 15, 3: 67_500}))
    (straggler,) = report_of("job")["stragglers"]
    assert (straggler["rank"], straggler["is_profiled"], straggler["cause"]) == (3, False, None)
    assert straggler["waits"] == [{"rank": 0, "wait_ns": 69_500_000}, {"rank": 1, "wait_ns": 67_500_000}]


def test_a_peer_is_a_member_of_its_group_whose_ranks_the_metadata_lists():
    name = next(name for number in range(9999) if group_hash(name := f"group_name_{number}").endswith("400"))
    groups = {"other": {"global_ranks": [0, 1, 2, 3]}, name: {"global_ranks": [0, 8, 16, 24]}}
    write_rank(0, timeline_with_waits(0, {1: 20, 2: 15, 3: 69_500}), groups)
    assert report_of("job")["slow_ranks"] == [24]


def test_the_neighbour_in_a_ring_is_not_blamed_for_being_the_only_peer():
    write_rank(0, timeline_with_waits(0, {7: 69_500}))
    assert report_of("job")["slow_ranks"] == []


def test_one_slow_link_names_its_two_ends():
    write_rank(0, timeline_with_waits(0, {}, {1: 1000, 2: 1010, 3: 9000}))
    result = report_of("job")
    assert blamed(result) == {0: "link", 3: "link"}
    assert "2.2 GB/s, against 19.8" in result["advice"][0]["message"]


def test_a_matrix_names_the_rank_that_all_slow_links_share():
    job = write_job("job", 4)
    for rank in range(4):
        times = {peer: 30 if 2 in (rank, peer) else 3 for peer in range(4) if peer != rank}
        times |= dict.fromkeys(range(4, 8), 3)
        links = {
            f"{rank}-{peer}": {"Transport Type": "HCCS", "Transit Size(MB)": 60, "Transit Time(ms)": ms}
            for peer, ms in times.items()
        }
        path = job / f"node0_{rank}_ascend_pt/ASCEND_PROFILER_OUTPUT/communication_matrix.json"
        path.write_text(json.dumps({"step1": {"collective": {"allreduce-total@7001": links}}}))
    assert blamed(report_of(job)) == {2: "link"}


def test_a_rank_with_only_collectives_gets_a_note_and_no_idle_figure():
    job = write_job("job", 2)
    output = job / "node0_1_ascend_pt/ASCEND_PROFILER_OUTPUT"
    (output / "kernel_details.csv").unlink()
    result = report_of(job)
    assert [result["devices"][1][key] for key in ("compute_ns", "idle_ns")] == [None, None]
    assert "rank 1" in result["note"]
    assert {row["name"] for row in result["top_ops"]} == {"MatMulV2", "hcom_allReduce_"}
    (output / "step_trace_time.csv").write_text("Step,Computing,Communication(Not Overlapped),Free\n1,60000,3000,7\n")
    result = report_of(job)
    assert [result["devices"][1][key] for key in ("compute_ns", "idle_ns")] == [60 * MS, 7000]
    assert result["note"] is None


def test_a_clusters_analysis_has_a_row_for_each_rank_and_none_for_a_stage():
    folder = Path("cluster_analysis_output")
    folder.mkdir()
    compute_ms = [40, 41, 80, 40]
    table = [f"7,rank,{rank},{ms * 1000},{(90 - ms) * 1000},10000\n" for rank, ms in enumerate(compute_ms)]
    header = "Step,Type,Index,Computing,Communication(Not Overlapped),Free\n"
    (folder / "cluster_step_trace_time.csv").write_text(
        header + "".join(table) + '7,stage,"(0, 1)",80000,50000,10000\n'
    )
    alone = report_of(folder)
    assert [row["compute_ns"] for row in alone["devices"]] == [ms * MS for ms in compute_ms]
    assert blamed(alone) == {2: "compute"}
    parts = {
        rank: {"Communication Time Info": {"Start Timestamp(us)": ms * 1000, "Elapse Time(ms)": 90 - ms}}
        for rank, ms in enumerate(compute_ms)
    }
    by_group = {"(0, 1, 2, 3)": {"step7": {"hcom_allReduce__100_0_1@9100": parts, "Total Op Info": {}}}}
    (folder / "cluster_communication.json").write_text(json.dumps(by_group))
    whole = report_of(folder, step=7)
    assert whole["stragglers"][0]["cost_ns"] == alone["stragglers"][0]["cost_ns"] == 119 * MS
    assert rows(imported(folder), "SELECT count(*), count(DISTINCT name) FROM collectives") == [(4, 1)]


@needs_corpus
@pytest.mark.parametrize(
    ("kind", "run", "rank"), [("trace_view", "cnn-level1", 5), ("profiler_db", "cnn-db-level1", 6)]
)
def test_real_waits_by_peer(kind, run, rank):
    assert report_of(file_of(kind, run))["slow_ranks"] == [rank]


@needs_corpus
def test_two_real_ranks_agree_on_the_one_outside():
    profile_folder("job/a_ascend_pt", "cnn-level1")
    profile_folder("job/b_ascend_pt", "cnn-level1-rank1")
    assert report_of("job")["slow_ranks"] == [5]


@needs_corpus
@pytest.mark.parametrize(
    ("kind", "run"), [("msprof_json", "mindspore-2023"), ("trace_view", "cnn-level1"), ("trace_view", "cnn-level0")]
)
def test_the_split_of_time_equals_the_vendors_overlap_analysis(kind, run):
    path = file_of(kind, run)
    events = json.loads(content(path))
    pid = next(one["pid"] for one in events if one["ph"] == "M" and one["args"].get("name") == "Overlap Analysis")

    def vendors_ns(name):
        return pytest.approx(
            1000 * sum(one["dur"] for one in events if (one["pid"], one["name"]) == (pid, name)), rel=2e-3
        )

    result = report_of(path)
    assert result["time"]["compute_ns"] == vendors_ns("Computing")
    assert result["time"]["exposed_communication_ns"] == vendors_ns("Communication(Not Overlapped)")
    assert result["time"]["copy_ns"] + result["time"]["idle_ns"] == vendors_ns("Free")
    assert "REDUCE_ASYNC_V2" not in [row["name"] for row in result["top_ops"]]
    assert "no-overlap" not in [one["kind"] for one in result["advice"]]


def test_mindspores_collectives_of_one_name_and_length_are_several_and_their_pieces_are_no_copies():
    names = {3: "Ascend Hardware", 7: "HCCL"}
    events = [{"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}} for pid, name in names.items()]
    for step in range(3):
        start = 10_000 * step + 1000
        events += [
            {"name": f"Iteration {step + 1}", "pid": 3, "tid": 99, "ts": start, "dur": 9999},
            {
                "name": "net/MatMul-op3",
                "pid": 3,
                "tid": 5,
                "ts": start,
                "dur": 4000,
                "args": {"Task Type": "AI_CORE", "Task Id": 1},
            },
            {"name": "Default/AllReduce-op8_0", "pid": 7, "tid": 70000, "ts": start + 4000, "dur": 6000},
            {
                "name": "MEMCPY_ASYNC",
                "pid": 3,
                "tid": 9,
                "ts": start + 4000,
                "dur": 3000,
                "args": {"Task Type": "MEMCPY_ASYNC", "Task Id": 2},
            },
            {"name": "Memcpy", "pid": 7, "tid": 0, "ts": start + 4000, "dur": 3000},
        ]
    Path("msprof.json").write_text(json.dumps([{"ph": "X"} | event for event in events]))
    result = report_of("msprof.json")
    assert result["time"] == {"compute_ns": 12 * MS, "exposed_communication_ns": 18 * MS, "copy_ns": 0, "idle_ns": 0}
    assert [(row["name"], row["runs"]) for row in result["top_ops"]] == [("AllReduce", 3), ("net/MatMul-op3", 3)]
    assert [step["step"] for step in result["steps"]] == [1, 2, 3]
