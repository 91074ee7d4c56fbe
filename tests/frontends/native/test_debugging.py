"""Findings, stacks, crashes and the debugger, on C++ programs."""

import json
import shutil
import signal
import subprocess

import pytest
from native_programs import PROGRAMS, assert_clean, findings
from support import batch, line_of, npudbg, sql

from npudbg.frontends.native.symbols import short_name

BUGS = PROGRAMS / "bugs.cpp"


@pytest.fixture(scope="module")
def bugs(toolkit):
    return toolkit.compile(BUGS, "-O2", "-g")


@pytest.fixture(scope="module")
def race(toolkit, bugs):
    trace = toolkit.folder / "race.db"
    npudbg("run", "-o", trace, bugs, "race")
    return trace


def places(finding):
    """Return the functions and lines of each site's stack."""
    return [[(frame["function"], frame["line"]) for frame in site["stack"]] for site in finding["sites"]]


def at(comment):
    return line_of(BUGS, f"// {comment}")


def test_a_race_has_both_lines_with_the_inlined_function(race):
    (found,) = findings(race)
    assert found["kind"] == "stream-race"
    assert places(found) == [
        [("clear", at("inlined")), ("main", at(f"{which} clear"))] for which in ("first", "second")
    ]


def test_a_recording_stops_at_a_line_and_shows_its_source(race):
    _, stop, stack = batch(race, f"break bugs.cpp:{at('second clear')}", "continue", "bt")
    assert stop["task_id"] == 2
    assert stack["stack"][1] == {"file": str(BUGS), "line": at("second clear"), "function": "main"}
    assert "clear(two);" in npudbg("open", "--batch", "-ex", "goto 2", "-ex", "bt", race).stdout


def test_a_live_run_stops_at_lines_with_and_without_a_task(bugs):
    plain = line_of(BUGS, "buffer = on_device(SIZE)")
    commands = [f"break bugs.cpp:{plain}", f"break bugs.cpp:{at('second clear')}", "continue", "bt", "continue"]
    done = npudbg("debug", "--batch", "--json", *(part for text in commands for part in ("-ex", text)), bugs, "race")
    *_, stack, stop = map(json.loads, done.stdout.splitlines())
    assert stack["stack"][0]["line"] == plain
    assert stop["task_id"] == 2


def test_a_free_in_a_destructor_skips_the_standard_librarys_frames(bugs):
    found = findings(bugs, "early-free")[0]
    assert found["kind"] == "use-after-free"
    assert [("main", at("destructor"))] in places(found)


@pytest.mark.parametrize("access", ["early read", "early write"])
def test_a_load_or_a_system_call_on_a_copy_in_flight_is_a_race_and_still_works(bugs, access):
    result = json.loads(npudbg("check", "--json", bugs, access.replace(" ", "-"), status=1).stdout)
    (found,) = result["findings"]
    assert found["kind"] == "host-race"
    assert [("main", at(access))] in places(found)
    assert result["exit_code"] == 0


def test_following_a_device_pointer_is_reported_at_its_line(bugs):
    (found,) = findings(bugs, "dereference", status=1)
    assert found["kind"] == "host-dereference"
    assert places(found)[0] == [("main", at("dereference"))]


def test_advice_names_the_calls_as_c_does(bugs):
    (found,) = findings(bugs, "no-context", status=1)
    assert "Call aclrtSetCurrentContext with it, or aclrtSetDevice(0)" in found["message"]


def test_a_crash_keeps_every_call_and_names_its_line(bugs):
    npudbg("run", "-o", "abort.db", bugs, "abort", status=128 + signal.SIGABRT)
    assert [name for (name,) in sql("abort.db", "SELECT name FROM api_calls")][-2:] == ["aclrtMemsetAsync", "(crash)"]
    assert f"(SIGABRT) at bugs.cpp:{at('abort')}" in npudbg("check", "abort.db", status=1).stdout


def test_two_mutexes_taken_in_both_orders_are_a_deadlock(bugs):
    (found,) = findings(bugs, "deadlock", status=1)
    assert found["kind"] == "deadlock"
    assert [stack[0][1] for stack in places(found)] == [at("main waits"), at("other waits")]
    assert "a mutex that the thread 'thread 1' holds" in found["message"]
    assert "These wait for each other" in found["message"]


def test_without_lines_a_frame_has_its_function_and_offset(toolkit, bugs):
    bare = toolkit.folder / "bare"
    subprocess.run(["objcopy", "--strip-debug", bugs, bare], check=True)
    text = npudbg("check", "-o", "bare.db", bare, "race", status=1).stdout
    assert "build with -g" in text
    first, second = (site["stack"][0] for site in findings("bare.db")[0]["sites"])
    assert first["line"] is None
    assert first["function"].startswith("main+0x")
    assert first != second


def test_a_program_runs_by_itself_and_under_gdb(bugs):
    assert subprocess.run([bugs, "early-read"], capture_output=True, check=True).stderr == b""
    commands = ["-ex", f"break bugs.cpp:{at('early read')}", "-ex", "run", "-ex", "continue"]
    done = subprocess.run(
        ["gdb", "-batch", "-nx", *commands, "--args", bugs, "early-read"], capture_output=True, text=True
    )
    assert "main (" in done.stdout
    assert "exited normally" in done.stdout


def test_threads_that_hand_over_properly_are_clean_and_run_the_same_every_time(toolkit):
    source = PROGRAMS / "handovers.cpp"
    program = toolkit.compile(source, "-g", "-std=c++20")
    (found,) = findings("-o", "one.db", program, status=0)
    # An atomic flag cannot be seen, which is worth a warning at most.
    assert found["severity"] == "warning"
    assert found["sites"][1]["stack"][-1]["line"] == line_of(source, "while (!is_ready) usleep")
    assert sql("one.db", "SELECT value FROM meta WHERE key = 'thread_order'") == []
    npudbg("run", "-o", "two.db", program)
    calls = "SELECT thread, name, start_ns FROM api_calls"
    assert sql("one.db", calls) == sql("two.db", calls)


FILLER = """
#include <thread>
extern "C" void fill_twice() {
    void *buffer;
    aclrtContext context;
    OK(aclrtSetDevice(0) || aclrtGetCurrentContext(&context) || aclrtMalloc(&buffer, 64, ACL_MEM_MALLOC_HUGE_FIRST));
    for (int round = 0; round < 2; round++)
        std::thread([&] { OK(aclrtSetCurrentContext(context) || aclrtMemset(buffer, 64, 0, 64)); }).join();
    OK(aclrtFree(buffer));
}
"""


def test_threads_are_seen_when_only_a_library_of_the_program_links_with_the_toolkit(toolkit, tmp_path):
    library = toolkit.build("filler.cpp", FILLER, "-g", "-shared", "-fPIC", "-Wl,-z,now")
    (tmp_path / "host.c").write_text("void fill_twice(void); int main(void) { fill_twice(); }")
    subprocess.run(["cc", "host.c", library, "-o", "host"], check=True)
    assert_clean("-o", "host.db", "./host")
    assert sql("host.db", "SELECT value FROM meta WHERE key = 'thread_order'") == []


def test_the_habits_of_real_programs_are_clean(toolkit):
    assert "done" in assert_clean(toolkit.compile(PROGRAMS / "habits.cpp", "-g", "-fopenmp"))


def test_other_schedules_are_explored(bugs):
    result = json.loads(npudbg("check", "--json", "--explore", 1, bugs, "none").stdout)
    assert result["exploration"]["seeds"] == [1]
    assert result["exploration"]["changed"] == []


def test_gnus_tools_alone_give_the_same_stacks(race, bugs, tmp_path, monkeypatch):
    for tool in ("addr2line", "objcopy", "nm"):
        (tmp_path / tool).symlink_to(shutil.which(tool))
    monkeypatch.setenv("PATH", str(tmp_path))
    assert places(findings(bugs, "race")[0]) == places(findings(race)[0])


@pytest.mark.parametrize(
    ("signature", "name"),
    [
        ("void ns::Pool<int, std::pair<a, b> >::take<3>(int (*)(char)) const", "ns::Pool::take"),
        ("(anonymous namespace)::load(std::string const&) [clone .cold]", "load"),
        ("main::{lambda(int)#2}::operator()(int) const", "main::lambda"),
        ("Tensor::operator<(Tensor const&)", "Tensor::operator<"),
        ("Buffer::~Buffer()", "Buffer::~Buffer"),
    ],
)
def test_a_function_is_shown_by_its_short_name(signature, name):
    assert short_name(signature) == name
