"""No command says that all is well unless the whole job was seen."""

import json
import os
from pathlib import Path

import pytest
from support import npudbg, record, refused, write_program

WORKERS = """
import multiprocessing, sys
import acl
import numpy as np
from npudbg.demos.pyacl_kit import Tensor, check, launch, upload

def work(index):
    check(acl.init()); check(acl.rt.set_device(0))
    launch("Gather", [upload(np.eye(4, dtype="f")), upload(np.array([index], "i"))], Tensor((1, 4), "f"), 0)
    acl.rt.synchronize_stream(0)

for index in sys.argv[1:]:
    process = multiprocessing.get_context("fork").Process(target=work, args=(int(index),))
    process.start(); process.join()
"""


def as_json(command, *arguments, status):
    return json.loads(npudbg(command, "--json", *arguments, status=status).stdout)


@pytest.mark.parametrize(
    ("ending", "run_status", "kind", "said"),
    [
        ("raise ValueError('no such batch')", 1, "program-failed", "died of ValueError: no such batch"),
        ("sys.exit(3)", 3, "program-failed", "failed with status 3"),
        ("import os; os.kill(os.getpid(), 9)", 137, "interrupted", "killed by signal 9 (SIGKILL)"),
    ],
)
def test_the_check_of_a_trace_fails_if_its_program_died(ending, run_status, kind, said):
    trace, _ = record(".", f"upload(np.ones(4, 'f'))\n{ending}", status=run_status)
    text = npudbg("check", "--suppress", "leak", "--sarif", "out.sarif", trace, status=1).stdout
    assert said in text
    assert "Found nothing" not in text
    [invocation] = json.loads(Path("out.sarif").read_text())["runs"][0]["invocations"]
    assert invocation["executionSuccessful"] is False
    assert said in invocation["toolExecutionNotifications"][0]["message"]["text"]
    result = as_json("check", trace, status=1)
    assert [caveat["kind"] for caveat in result["caveats"]] == [kind]
    assert result["exit_code"] == run_status


def test_a_program_that_leaves_abruptly_gets_a_warning():
    program = write_program(".", "upload(np.ones(4, 'f'))\nimport os; os._exit(0)")
    assert [caveat["kind"] for caveat in as_json("check", program, status=0)["caveats"]] == ["abrupt-exit"]


def test_a_program_that_never_touches_the_device_gets_a_warning(demo):
    program = write_program(".", "print(2 + 2)", prelude="")
    text = npudbg("check", "-o", "cpu.db", program).stdout
    assert "never touched the device" in text
    assert "Found nothing" not in text
    assert as_json("check", "--strict", "cpu.db", status=1)["caveats"][0]["kind"] == "device-unused"
    assert npudbg("check", demo("serve")).stdout == "Found nothing.\n"


@pytest.mark.parametrize(("command", "name"), [("run", "n.ipynb"), ("check", "n.ipynb"), ("run", "saved-as.txt")])
def test_a_notebook_is_refused_with_the_way_forward(command, name):
    Path(name).write_text(json.dumps({"cells": [], "metadata": {}, "nbformat": 4}, indent=1))
    assert f"jupyter nbconvert --to script {name}" in refused(command, name)
    assert os.listdir() == [name]


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    """A folder with runs whose workers gather the rows that their names give. Row 9 does not exist."""
    folder = tmp_path_factory.mktemp("jobs")
    program = write_program(folder, WORKERS, prelude="")
    for name in ("12", "19"):
        done = npudbg("run", "-o", folder / f"{name}.db", program, *name)
        assert ("in process 3: Gather failed" in done.stderr) == (name == "19")
    return folder


def test_a_workers_fault_shows_in_the_dump_the_check_and_the_replay(jobs):
    (dump,) = as_json("dump", jobs / "19.db", status=0)["dumps"]
    assert dump["code"] == 507035
    assert dump["process"] == 3
    assert "Fault 1 of process 3" in npudbg("dump", jobs / "19.db").stdout
    checked = as_json("check", jobs / "19.db", status=1)
    assert [found["process"] for found in checked["findings"] if found["severity"] == "error"] == [3]
    assert checked["caveats"] == []
    assert as_json("replay", jobs / "19.db", status=0)["codes"] == [507035]
    assert as_json("replay", "--minimize", "-o", "small.db", jobs / "19.db", status=0)["still_fails"]


def test_diff_sees_a_workers_fault(jobs):
    result = as_json("diff", jobs / "12.db", jobs / "19.db", status=1)
    assert [found["process"] for found in result["findings_new"] if found["severity"] == "error"] == [3]


ENDING_WORKERS = """
import multiprocessing, subprocess, sys
import acl

def work(ending):
    acl.init(); acl.rt.set_device(0)
    acl.rt.free(acl.rt.malloc(64, 0)[0])
    exec(ending)

if __name__ == "__main__" and sys.argv[1:]:
    work(sys.argv[1])
elif __name__ == "__main__":
    for method, ending in (("fork", "1 / 0"), ("spawn", "1 / 0"), ("spawn", "pass")):
        process = multiprocessing.get_context(method).Process(target=work, args=(ending,))
        process.start(); process.join()
    for ending in ("1 / 0", "raise SystemExit(7)"):
        subprocess.run([sys.executable, "job.py", ending])
"""


def test_a_worker_that_fails_is_noticed_although_its_parent_succeeds():
    Path("job.py").write_text(ENDING_WORKERS)
    result = as_json("check", "-o", "job.db", "job.py", status=1)
    assert result["exit_code"] == 0
    assert [caveat["message"] for caveat in result["caveats"]] == [
        "Process 2 failed with status 1: it died of ZeroDivisionError: division by zero.",
        "Process 3 failed with status 1: it died of ZeroDivisionError: division by zero.",
        "Process 5 failed with status 1: it died of ZeroDivisionError: division by zero.",
        "Process 6 failed with status 7.",
    ]
    assert as_json("query", "job.db", "SELECT command, exit_code FROM processes WHERE id IN (4, 6)", status=0) == [
        {"command": "job.py", "exit_code": 0},
        {"command": "job.py 'raise SystemExit(7)'", "exit_code": 7},
    ]


def test_a_thread_that_dies_of_an_exception_gets_a_warning():
    source = """
        import threading
        upload(np.ones(4, 'f'))
        for target in (lambda: 1 / 0, sys.exit):
            thread = threading.Thread(target=target)
            thread.start(); thread.join()
    """
    [caveat] = as_json("check", write_program(".", source), status=0)["caveats"]
    assert caveat["kind"] == "thread-failed"
    assert "ZeroDivisionError" in caveat["message"]


def test_a_run_that_was_cut_off_is_not_said_to_have_left_the_device_alone():
    program = write_program(".", "import os; os.kill(os.getpid(), 9)", prelude="")
    assert [caveat["kind"] for caveat in as_json("check", program, status=1)["caveats"]] == ["interrupted"]
