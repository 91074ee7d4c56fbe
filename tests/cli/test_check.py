import json
import subprocess
import sys

import pytest
from support import line_of, npudbg, record, refused, sql, write_program

from npudbg.demos import DEMOS

RACE = DEMOS["race"].path
ERRORS = {
    "ascend-c": "pipe-hazard",
    "cpp-race": "stream-race",
    "rank-hang": "collective-mismatch",
    "stale-read": "host-race",
    "bad-index": "out-of-bounds",
    "fragmentation": "out-of-memory",
    "leak": "out-of-memory",
    "race": "stream-race",
    "refill": "host-race",
    "early-free": "use-after-free",
    "hang": "deadlock",
    "missing-flag": "pipe-hazard",
    "wrong-stride": "bad-picture",
    "poisoned-request": "out-of-bounds",
    "mismatch": "collective-mismatch deadlock",
    "record-stream": "use-after-free",
    "paged-serving": "out-of-bounds",
    "tour": "out-of-bounds",
}


def checked(*arguments, status=1):
    return json.loads(npudbg("check", "--json", *arguments, status=status).stdout)


@pytest.mark.parametrize("name", DEMOS)
def test_each_demo_has_its_one_error_and_no_twin_has_any(demo, name):
    found = sql(demo(name), "SELECT kind FROM findings WHERE severity = 'error'")
    assert [kind for (kind,) in found] == ERRORS.get(name, "").split()


def test_json_sarif_and_text_tell_the_same_race(tmp_path):
    done = npudbg("check", "--json", "--sarif", "out.sarif", RACE, status=1)
    (found,) = json.loads(done.stdout)["findings"]
    lines = [line_of(RACE, f'launch("{name}"') for name in ("Add", "Gather")]
    assert "ids: [0, 2" in done.stderr
    assert [site["stack"][-1]["line"] for site in found["sites"]] == lines
    assert "stream 1 after line {}, and wait for it on stream 2 before line {}".format(*lines) in found["message"]
    (result,) = json.loads((tmp_path / "out.sarif").read_text())["runs"][0]["results"]
    places = [
        one["physicalLocation"]["region"]["startLine"] for one in result["locations"] + result["relatedLocations"]
    ]
    assert (result["ruleId"], result["level"], places) == ("stream-race", "error", lines)
    assert [path.name for path in tmp_path.iterdir()] == ["out.sarif"]


def test_a_trace_is_checked_with_options_on_either_side_and_suppressions(demo):
    trace = demo("race")
    line = line_of(RACE, 'launch("Add"')
    assert len(json.loads(npudbg("check", trace, "--json", status=1).stdout)["findings"]) == 1
    assert checked("--suppress", f"stream-race:race.py:{line}", trace, status=0)["suppressed"] == 1
    assert checked("--suppress", "stream-race:race.py:1", "--suppress", "leak", trace)["suppressed"] == 0
    assert "Did you mean stream-race?" in refused("check", "--suppress", "streamrace", trace)
    assert "--chip is for running" in refused("check", "--chip", "310B4", trace)
    assert "would overwrite" in refused("check", "--sarif", RACE, RACE)


def test_warnings_fail_only_when_strict_and_a_comment_suppresses(tmp_path):
    trace, _ = record(tmp_path, "acl.rt.malloc(64, 0)  # npudbg: ignore[leak]")
    result = checked(trace, status=0)
    assert result["suppressed"] == 1
    assert {found["kind"] for found in result["findings"]} == {"leak"}
    npudbg("check", "--strict", trace, status=1)
    assert checked(write_program(tmp_path, "sys.exit(3)"))["exit_code"] == 3


def test_exploring_finds_a_seed_that_faults_and_its_command_does(demo):
    result = checked("--hbm", "1GiB", "--explore", "2", RACE)
    first = result["exploration"]["changed"][0]
    assert "fault" in first["changes"]
    assert result["findings"][-1]["seed"] in result["exploration"]["seeds"]
    assert "--hbm 1GiB" in first["command"]
    assert "returned 507035" in npudbg(*first["command"].split()[1:]).stdout
    assert checked("--explore", "2", demo("race"))["exploration"]["changed"][0]["command"].startswith("npudbg replay")
    assert checked("--explore", "8", demo("race-fixed"), status=0)["exploration"]["changed"] == []


def test_threads_that_hold_each_others_locks_end_the_run(tmp_path):
    source = """
        a, b = threading.Lock(), threading.Lock()
        def take(first, second):
            with first:
                time.sleep(0.01)
                with second: pass
        threading.Thread(target=take, args=(b, a), name="other").start()
        take(a, b)
    """
    message = checked(write_program(tmp_path, source))["findings"][0]["message"]
    assert "a lock that the thread 'other' holds" in message
    assert "wait for each other" in message


def test_a_real_crash_still_kills_a_program_whose_memory_is_guarded(tmp_path):
    source = """
        import ctypes, faulthandler
        faulthandler.enable()
        acl.rt.memcpy_async(check(acl.rt.malloc_host(64)), 64, upload(np.ones(16, "f")).ptr, 64, 2, s1)
        ctypes.string_at(8, 1)
    """
    assert "Segmentation fault" in record(tmp_path, source, status=139)[1].stderr


def test_the_pytest_plugin_fails_a_racy_test_and_keeps_its_trace(tmp_path):
    source = """
        import acl, pytest
        acl.init()

        @pytest.fixture
        def streams():
            assert acl.init() == 0 and acl.rt.set_device(0) == 0
            yield acl.rt.create_stream()[0], acl.rt.create_stream()[0]
            acl.rt.synchronize_device()

        def fill(*streams):
            x = acl.rt.malloc(64, 0)[0]
            for stream in streams:
                acl.rt.memset_async(x, 64, 0, 64, stream)

        def test_racy(streams): fill(*streams)
        def test_fine(streams): fill(streams[0], streams[0])

        @pytest.mark.npudbg(suppress=["stream-race"])
        def test_known(streams): fill(*streams)

        def test_hangs(streams):
            acl.rt.wait_and_reset_notify(acl.rt.create_notify(0)[0], streams[0], 0)
            try:
                acl.rt.synchronize_stream(streams[0])
            finally:
                acl.rt.stream_abort(streams[0])
    """
    write_program(tmp_path, source, "test_it.py", prelude="")
    done = subprocess.run([sys.executable, "-m", "pytest", "--npudbg", "-q"], capture_output=True, text=True)
    assert "2 failed, 2 passed" in done.stdout, done.stdout + done.stderr
    assert "error: stream-race" in done.stdout
    kept = sorted(path.name for path in (tmp_path / "npudbg-traces").iterdir())
    assert kept == ["test_it-test_hangs.db", "test_it-test_racy.db"]
    assert (
        checked(tmp_path / "npudbg-traces" / kept[1])["findings"][0]["sites"][0]["stack"][-1]["function"] == "test_racy"
    )
