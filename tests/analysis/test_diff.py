import json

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
    for chip in ("910B3", "910B4"):
        npudbg("run", "--chip", chip, "-o", f"{chip}.db", ROOT / "tests/programs/inference.py")
    result = diff("910B3.db", "910B4.db", status=1)
    product = next(row for row in result["operators"] if row["op_type"] == "MatMul")
    assert result["first_difference"] is None
    assert product["a_ns"] < product["b_ns"]
    assert diff("--tolerance", "100", "910B3.db", "910B4.db", status=0)["peak_memory_bytes"]["a"] > 0
