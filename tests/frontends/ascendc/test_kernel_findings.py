"""Each mistake in a kernel is found at its own line, and the same kernels without their mistakes are quiet."""

import json
import re

import pytest
from kernel_programs import bisheng
from native_programs import PROGRAMS, assert_clean
from support import npudbg

SOURCE = PROGRAMS.parent / "ascendc" / "bugs.asc"
FAULT, TIMEOUT = 507035, 507034
MISTAKES = {
    "no_deque": ("pipe-hazard", 0, "in.DeQue before the second"),
    "no_enque": ("pipe-hazard", TIMEOUT, "an EnQue is missing"),
    "no_flag": ("pipe-hazard", 0, "SetFlag<HardEvent::V_MTE3>"),
    "no_barrier": ("pipe-hazard", 0, "PipeBarrier<PIPE_MTE2>"),
    "freed": ("pipe-hazard", 0, "after FreeTensor"),
    "leak": ("pipe-hazard", TIMEOUT, "in.0 has leaked"),
    "no_set": ("pipe-hazard", TIMEOUT, "flag 1 of MTE2_V, which nothing sets"),
    "past_global": ("out-of-bounds", 0, "reads elements 960 to 1,215 of x, which has 1,024"),
    "past_tensor": ("out-of-bounds", 0, "writes elements 0 to 511 of in.0, which has 256"),
    "past_pointer": ("out-of-bounds", 0, "elements 1,040 to 1,040 of z"),
    "unmapped": ("out-of-bounds", FAULT, "is not mapped"),
    "misaligned": ("out-of-bounds", FAULT, "misaligned address 16"),
    "too_large": ("out-of-bounds", 0, "need 200,000 in all"),
    "same_bytes": ("pipe-hazard", 0, "blocks run in no order"),
    "unwritten": ("uninitialized-read", 0, "elements 0 to 255 of sum"),
    "tail": ("lost-tail", 0, "moves 96 of its 100 elements"),
    "no_sync_all": ("pipe-hazard", 0, "SyncAll()"),
    "lone_sync_all": ("pipe-hazard", TIMEOUT, "not all of them make the matching call"),
    "endless": ("pipe-hazard", TIMEOUT, "endless loop"),
    "divides": ("device-fault", FAULT, "divides an integer by zero"),
    "traps": ("device-fault", FAULT, "runs into a trap"),
    "asserts": ("device-fault", FAULT, "`!bug` is false"),
}


@pytest.fixture(scope="module")
def program(toolkit, tmp_path_factory):
    return bisheng(toolkit, SOURCE, output=tmp_path_factory.mktemp("bugs") / "bugs")


@pytest.fixture(scope="module")
def buggy(program):
    """The trace of the run with all mistakes, its output and its findings."""
    trace = program.with_suffix(".db")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NPUDBG_KERNEL_STEPS", "3000000")
        printed = npudbg("run", "-o", trace, program, "buggy").stdout
    return trace, printed, json.loads(npudbg("check", "--json", trace, status=1).stdout)["findings"]


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_is_one_error_at_its_line(buggy, name):
    _, printed, findings = buggy
    kind, code, words = MISTAKES[name]
    line = next(
        at for at, text in enumerate(SOURCE.read_text().split("\n"), 1) if re.search(rf";?  //.* {name}\b", text)
    )
    (finding,) = [one for one in findings if re.match(rf"(In|The kernel) {name}\b", one["message"])]
    assert (finding["kind"], finding["severity"]) == (kind, "error")
    assert words in finding["message"]
    assert (str(SOURCE), line) in [(site["stack"][0]["file"], site["stack"][0]["line"]) for site in finding["sites"]]
    assert f"{name} {code}" in printed.split("\n")


def test_there_is_no_other_finding(buggy):
    assert len(buggy[2]) == len(MISTAKES)


def test_the_twins_are_quiet(program):
    assert set(re.findall(r"^\w+ (\d+)$", assert_clean(program), re.M)) == {"0"}


def test_a_crash_has_a_dump_with_its_instruction_and_replays(buggy):
    trace, printed, _ = buggy
    dumps = {dump["kernel"]: dump for dump in json.loads(npudbg("dump", trace, "--json").stdout)["dumps"]}
    assert "7 / " in dumps["divides"]["instruction"]["code"]
    assert "Assertion `!bug' failed. block 0\n" in printed
    assert json.loads(npudbg("replay", trace, "--json", status=None).stdout)["identical"]
