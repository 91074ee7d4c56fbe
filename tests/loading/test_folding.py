"""A job of many ranks: its summaries merge to what all its tasks give, on any number of workers and on Dask."""

import json
import shutil
from pathlib import Path

import pytest
from formats.job_profiles import slower, write_job
from support import npudbg, refused, sql

from npudbg.analysis.profile import report
from npudbg.analysis.profile.profiler import profile_of
from npudbg.formats.inputs import find_sources
from npudbg.loading.importing import import_job
from npudbg.spreading import Workers
from npudbg.trace.reader import Trace

RANKS = 24


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return write_job(tmp_path_factory.mktemp("job"), RANKS, width=4, compute_us=slower({13}, 20_000, 30_000))


def printed(*arguments):
    return json.loads(npudbg(*arguments, "--json").stdout)


def report_of(folder, step=None, workers=1, all_tasks=False):
    path = Path(f"{workers}-{all_tasks}.db")
    if not path.exists():
        import_job(find_sources([folder]), path, "job", lambda _: None, Workers(workers), all_tasks)
    with Trace(path) as trace:
        profile = profile_of(trace, step)
        return report.as_json(trace, profile, profile.groups["type"], 20)


def test_summaries_merge_to_what_all_tasks_give(job):
    folded = report_of(job)
    whole = report_of(job, all_tasks=True)
    for result in (folded, whole):
        result["top_ops"] = [row | {"task_id": None} for row in result["top_ops"]]
    for key in ("time", "devices", "top_ops", "idle_by_cause", "stragglers"):
        assert folded[key] == whole[key]
    assert folded["slow_ranks"] == [13]
    assert sql("1-False.db", "SELECT count(*) FROM tasks") == [(0,)]
    assert sql("1-False.db", "SELECT * FROM collectives ORDER BY 1, 4") == sql(
        "1-True.db", "SELECT * FROM collectives ORDER BY 1, 4"
    )
    assert sql("1-False.db", "SELECT count(*), count(DISTINCT rank) FROM rank_summaries") == [(4 * RANKS, RANKS)]


def test_a_step_of_a_folded_job_has_its_own_operators_and_waits(job):
    result = report_of(job, step=2)
    assert {row["name"]: row["runs"] for row in result["top_ops"]} == {"MatMulV2": RANKS, "hcom_allReduce_": 2 * RANKS}
    assert result["devices"][13]["compute_ns"] == 30_000_000
    assert [(one["rank"], one["delay_ns"]) for one in result["stragglers"]] == [(13, 10_000_000)]


@pytest.mark.slow
def test_a_ranks_tasks_are_loaded_when_it_is_opened_also_from_an_archive(job):
    npudbg("import", shutil.make_archive("job", "zip", job), "-o", "job.db", "--workers", 2)
    assert printed("report", "job.db") == report_of(job)
    statement = "SELECT rank, count(*) AS tasks, max(dur_ns) AS longest_ns FROM tasks"
    assert printed("query", "job.db", "--rank", 13, statement) == [{"rank": 13, "tasks": 9, "longest_ns": 30_000_000}]
    assert "It has ranks 0–23" in refused("report", "job.db", "--rank", 24)
    Path("job.zip").unlink()
    assert "job.zip is gone" in refused("report", "job.db", "--rank", 2)


@pytest.mark.parametrize("count", [4, 20])
def test_a_damaged_rank_is_named_and_skipped(count):
    job = write_job("job", count, compute_us=slower({1}, 20_000, 30_000))
    damaged = job / "node0_2_ascend_pt/ASCEND_PROFILER_OUTPUT/communication.json"
    damaged.write_text(damaged.read_text()[:400])
    done = npudbg("report", "--json", job)
    assert "node0_2_ascend_pt: skipped: rank 2, since its communication.json is a damaged" in done.stderr
    result = json.loads(done.stdout)
    assert [row["rank"] for row in result["devices"]] == [rank for rank in range(count) if rank != 2]
    assert result["slow_ranks"] == [1]


def test_explored_copies_of_a_program_that_spoil_each_other_are_no_finding():
    Path("prog.py").write_text(
        "import fcntl, os, acl\n"
        "acl.init(); acl.rt.set_device(0)\n"
        "lock = open('lock', 'w')\n"
        "fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)\n"
        "os.system('sleep 0.3')\n"
        "acl.rt.reset_device(0); acl.finalize()\n"
    )
    result = json.loads(npudbg("check", "--json", "--explore", 2, "--workers", 2, "prog.py").stdout)
    assert result["exploration"]["changed"] == []


def test_commands_that_read_tasks_ask_for_a_rank_and_take_one(job):
    export = ("export", job, "--format", "op-summary", "-o", "-")
    assert "Choose one with --rank N" in npudbg(*export, status=2).stderr
    assert npudbg(*export, "--rank", 13).stdout.count("MatMulV2,") >= 3
    assert printed("diff", job, job, "--rank", 13)["identical"]
