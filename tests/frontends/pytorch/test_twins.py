"""Buggy programs and their clean twins. After its last colon, a case's name has the findings that it must give."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent


def run_cases(file):
    environment = os.environ | {"OMP_NUM_THREADS": "1"}  # On a busy machine, idle workers spin for most of the time.
    command = [sys.executable, HERE / "twins.py", HERE / file]
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def with_other_findings_than_named(found):
    kinds = {name: ", ".join(f"{one['severity']} {one['kind']}" for one in found[name]) for name in found}
    return {name: [one["message"] for one in found[name]] for name in found if not name.endswith(f": {kinds[name]}")}


def test_operators_that_index_touch_only_their_rows():
    found = run_cases("cases_of_rows.py")
    assert len(found) > 40
    assert with_other_findings_than_named(found) == {}


def test_fused_operators_touch_only_their_rows_and_name_a_bad_index():
    found = run_cases("cases_of_fused.py")
    assert len(found) > 15
    assert with_other_findings_than_named(found) == {}
    for name, findings in found.items():
        if name.endswith("out-of-bounds"):
            assert name.rpartition(": ")[0] in findings[0]["message"]


def test_mistakes_with_graphs_are_found():
    assert with_other_findings_than_named(run_cases("cases_of_graphs.py")) == {}


@pytest.mark.slow
def test_inf_and_nan_are_reported_where_they_begin():
    found = run_cases("cases_of_overflow.py")
    assert len(found) > 40
    assert with_other_findings_than_named(found) == {}
    for name, findings in found.items():
        for finding in findings:
            lines = {site["role"]: site["code"][0] for site in finding["sites"]}
            if "forward" in lines:
                assert lines["forward"].endswith("# forward"), name
            else:
                assert lines["overflow"].endswith("# begins"), name
