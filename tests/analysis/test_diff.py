import json
import os
from pathlib import Path

from corpus import needs_corpus, profile_folder
from formats.job_profiles import write_job
from support import ROOT, npudbg


def diff(*arguments, status):
    return json.loads(npudbg("diff", "--json", *arguments, status=status).stdout)


def test_a_fix_shows_as_a_finding_gone_and_a_first_differing_task(demo):
    result = diff(demo("bad-index"), demo("bad-index-fixed"), status=1)
    assert [f["kind"] for f in result["findings_gone"]] == ["device-fault"]
    assert result["findings_new"] == []
    assert result["first_difference"]["task_id"] == 8
    assert result["first_difference"]["kind"] == "output"
    assert diff(demo("bad-index-fixed"), demo("bad-index"), status=1)["findings_new"] == result["findings_gone"]
    assert "Gone: device-fault" in npudbg("diff", demo("bad-index"), demo("bad-index-fixed"), status=1).stdout
    assert diff(demo("bad-index"), demo("bad-index"), status=0)["identical"]


def test_time_counts_only_beyond_the_tolerance():
    for chip in ("910B3", "310P3"):
        npudbg("run", "--chip", chip, "-o", f"{chip}.db", ROOT / "tests/programs/inference.py")
    result = diff("910B3.db", "310P3.db", status=1)
    product = next(row for row in result["operators"] if row["op_type"] == "MatMul")
    assert result["first_difference"] is None
    assert product["a_ns"] != product["b_ns"]
    assert diff("--tolerance", "100", "910B3.db", "310P3.db", status=0)["peak_memory_bytes"]["a"] > 0


def write_profile(name, kernels, gap_us=10):
    events = [
        {"ph": "X", "cat": "kernel", "name": kernel, "pid": 0, "tid": 7, "ts": gap_us * place, "dur": 5}
        for place, kernel in enumerate(kernels)
    ]
    Path(name).write_text(json.dumps({"traceEvents": events}))
    return name


def test_profiles_without_shapes_are_not_called_alike():
    a = write_profile("a.json", ["gemm", "relu", "fold" * 300])
    b = write_profile("b.json", ["gemm", "gemm", "gelu"])
    text = npudbg("diff", a, b, status=1).stdout
    sentences = " ".join(text.split())
    assert "No kernel or copy differs" not in text
    assert "Of 4 operators, 2 ran only in A, 1 only in B, and 1 more often in one than in the other." in sentences
    assert max(map(len, text.splitlines())) < 200
    assert "Not compared in full" in npudbg("diff", a, a).stdout


def test_profiles_that_differ_only_in_their_gaps_are_not_identical():
    a = write_profile("a.json", ["gemm", "relu"])
    b = write_profile("b.json", ["gemm", "relu"], gap_us=500)
    assert not diff(a, b, status=1)["identical"]


def test_runs_without_values_are_not_said_to_have_equal_values():
    program = ROOT / "tests/programs/inference.py"
    npudbg("run", "-o", "values.db", program)
    assert "differs in its shapes, outcome or values" in npudbg("diff", "values.db", "values.db").stdout
    npudbg("run", "--timing-only", "-o", "times.db", program, status=None)
    text = npudbg("diff", "times.db", "times.db").stdout
    assert "differs in its shapes or outcome." in text
    assert "were not compared" in text


def test_two_profiles_lead_with_the_part_of_the_step_that_changed():
    write_job("a", 2, steps=2, transit_us=lambda rank: 10_000, compute_us=lambda rank, step: 20_000)
    write_job("b", 4, steps=4, transit_us=lambda rank: 50_000, compute_us=lambda rank, step: 20_000)
    result = diff("a", "b", status=1)
    changes = {row["part"]: row["change_ns"] for row in result["split"]}
    assert changes == {"compute": 0, "exposed communication": 40_000_000, "idle": 25_000}
    assert (result["operators"][0]["op_type"], result["operators"][0]["change_ns"]) == ("hcom_allReduce_", 40_000_000)
    assert not result["kernels_differ"]
    text = npudbg("diff", "--tolerance", 150, "a", "b", env=os.environ | {"COLUMNS": "60"}).stdout
    assert text.index("exposed communication") < text.index("hcom_allReduce_")
    assert max(map(len, text.splitlines())) <= 60


@needs_corpus
def test_the_noise_between_two_real_ranks_is_no_difference_unless_the_tolerance_says_so():
    a, b = profile_folder("a_ascend_pt", "cnn-level1"), profile_folder("b_ascend_pt", "cnn-level1-rank1")
    assert diff(a, b, status=0)["first_difference"] is None
    assert diff("--tolerance", 1, a, b, status=1)["time_differs"]
