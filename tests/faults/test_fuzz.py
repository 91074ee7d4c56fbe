from pathlib import Path

import pytest
from support import DEPTH, ROOT, npudbg, sql


@pytest.mark.parametrize("seed", range(2 * DEPTH))
def test_random_calls_from_several_threads_give_codes_or_refuse_their_arguments(seed):
    program, model = Path(__file__).with_name("fuzz_acl.py"), ROOT / "traces/format-1.om"
    done = npudbg("run", "-o", "t.db", "--hbm", "16MiB", "--devices", 2, program, seed, 2500, model)
    assert "Traceback" not in done.stderr, done.stderr
    share_of_calls_reached, *codes = done.stdout.split()
    assert float(share_of_calls_reached) > 0.8
    assert {0, 100000, 107000, 107017} <= set(map(int, codes))
    assert sql("t.db", "PRAGMA integrity_check") == [("ok",)]


@pytest.mark.parametrize("seed", range(DEPTH))
def test_random_calls_of_the_c_api_give_codes(seed, toolkit):
    program, model = Path(__file__).with_name("fuzz_c.py"), ROOT / "traces/format-1.om"
    library = toolkit.root / "lib64/libascendcl.so"
    done = npudbg("run", "-o", "t.db", "--hbm", "64MiB", "--devices", 2, program, seed, 4000, library, model)
    assert "Traceback" not in done.stderr, done.stderr
    share_of_calls_that_succeeded, *codes = done.stdout.split()
    assert float(share_of_calls_that_succeeded) > 0.4
    assert {0, 100000, 107000, 107017} <= set(map(int, codes))
    assert sql("t.db", "PRAGMA integrity_check") == [("ok",)]


@pytest.mark.parametrize("seed", range(DEPTH))
@pytest.mark.parametrize("language", ["acl", "c"])
def test_random_calls_that_wait_end_or_are_found_in_a_deadlock(seed, language, toolkit):
    program, model = Path(__file__).with_name(f"fuzz_{language}.py"), ROOT / "traces/format-1.om"
    library = [toolkit.root / "lib64/libascendcl.so"] if language == "c" else []
    options = "-o", "t.db", "--hbm", "64MiB", "--devices", 2
    done = npudbg("run", *options, program, seed, 1000, *library, model, "waits", status=None)
    assert "Traceback" not in done.stderr, done.stderr
    assert done.returncode == (1 if "Deadlock: nothing can make progress" in done.stderr else 0), done.stderr
    [(waits,)] = sql("t.db", "SELECT count(*) FROM api_calls WHERE name LIKE '%wait%'")
    assert waits > 0
