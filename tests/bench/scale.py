"""The engine, the recorder and the interface, up to ten million tasks."""

import subprocess
import sys
from statistics import median

import simpy
from measuring import cpu_of, p95_ms, record, recording, usage_of
from terminal import TRIVIAL_APP, Terminal

from npudbg._core.engine import Action, Engine, Flag, Launch, Resource, Stream

STREAMS, CORES, EVENT_EVERY, LAUNCHES, MANY = 8, 4, 50, 400_000, 10_000_000


def with_simpy():
    world = simpy.Environment()
    cores, rounds = simpy.Resource(world, CORES), LAUNCHES // STREAMS
    events = [[world.event() for _ in range(rounds // EVENT_EVERY)] for _ in range(STREAMS)]

    def stream(number):
        for step in range(rounds):
            with cores.request() as turn:
                yield turn
                yield world.timeout(2000)
            if step % EVENT_EVERY == EVENT_EVERY - 1:
                events[number][step // EVENT_EVERY].succeed()
                yield events[number - 1][step // EVENT_EVERY]

    for number in range(STREAMS):
        world.process(stream(number))
    world.run()


def with_engine():
    engine, kernel = Engine(), Launch(Action.RUN, 2000, Resource(CORES))
    record, wait, submit = Launch(Action.SET, 1), Launch(Action.WAIT, 1), engine.submit
    streams = [Stream(number, 0, 2013, 1) for number in range(STREAMS)]
    for _ in range(LAUNCHES // STREAMS // EVENT_EVERY):
        flags = [Flag() for _ in streams]
        for number, stream in enumerate(streams):
            for _ in range(EVENT_EVERY):
                submit(stream, kernel)
            submit(stream, record, flags[number])
            submit(stream, wait, flags[number - 1])
        engine.run()


def launches(folder):
    path = folder / "launches.db"
    peer, alone, whole = (
        min(cpu_of(body) for _ in range(3))
        for body in (with_simpy, with_engine, lambda: record(path, LAUNCHES, "--timing-only"))
    )
    print(f"SimPy, {LAUNCHES:,} tasks: {peer:.2f} s of CPU")
    print(f"engine alone: {alone:.3f} s, {peer / alone:.0f}× SimPy's speed")
    print(f"run --timing-only: {whole:.2f} s, {whole / peer:.2f}× SimPy's CPU")
    print(f"its trace: {path.stat().st_size / LAUNCHES:.0f} bytes a task")


def afterwards(folder):
    """What replaying and exporting a run cost, against recording it with values."""
    path = folder / "values.db"
    command = [sys.executable, "-m", "npudbg"]
    recorded, _ = usage_of(recording(path, LAUNCHES // 4))
    print(f"recording {LAUNCHES // 4:,} launches with values: {recorded:.1f} s")
    export = ["export", path, "--format", "chrome", "--force", "-o", folder / "values.json"]
    for words in (["replay", path], export):
        seconds, megabytes = usage_of([*command, *words])
        print(f"{words[0]}: {seconds:.1f} s, {seconds / recorded:.2f}× that, {megabytes} MB")


def checks(folder):
    for count in (200_000, 2_000_000):
        (off, off_mb), (on, on_mb) = (
            min(
                usage_of(recording(folder / "checks.db", count, "--timing-only", *extra))
                for _ in range(3 if count < 10**6 else 1)
            )
            for extra in (["--no-checks"], [])
        )
        print(f"{count:,} launches: {off:.1f} s and {off_mb} MB without checks, {on:.1f} s and {on_mb} MB with")


def _large_trace(folder):
    path = folder / "large.db"
    if not path.exists():
        for count in (MANY // 10, MANY):
            seconds, megabytes = usage_of(recording(path, count, "--timing-only"))
            print(f"{count:,} launches: {seconds:.1f} s, {seconds / count * 1e6:.1f} µs each, {megabytes} MB")
    return path


def report(folder):
    runs = sorted(usage_of([sys.executable, "-m", "npudbg", "report", _large_trace(folder)]) for _ in range(5))
    print(
        f"report on {MANY:,} launches: {runs[2][0]:.1f} s (from {runs[0][0]:.1f} to {runs[4][0]:.1f}), {runs[2][1]} MB"
    )


def far_fault(folder):
    """What `continue` adds to opening a trace whose first fault is five million tasks away."""
    path = folder / "fault.db"
    subprocess.run(
        recording(path, MANY // 2 + 400, "--timing-only", "--inject", f"fault@op=Add,nth={MANY // 2}"),
        capture_output=True,
    )
    command = [sys.executable, "-m", "npudbg", "open", "--batch", path]
    opened = min(usage_of([*command, "-ex", "step"])[0] for _ in range(3))
    for lines in (["continue"], ["break error", "continue"]):
        words = [word for line in lines for word in ("-ex", line)]
        seconds = min(usage_of([*command, *words])[0] for _ in range(3))
        print(f"{'; '.join(lines)}: {seconds:.2f} s for the whole command, and one step takes {opened:.2f} s")


def interface(folder):
    def first_paint(command, text):
        with Terminal(command) as terminal:
            return terminal.until(text)

    command = [sys.executable, "-m", "npudbg", "open", _large_trace(folder)]
    pairs = [
        (first_paint([sys.executable, "-c", TRIVIAL_APP], "painted"), first_paint(command, "stream 8"))
        for _ in range(9)
    ]
    peer, own = map(median, zip(*pairs, strict=True))
    print(f"first paint: {own:.2f} s, {own / peer:.2f}× a trivial app's {peer:.2f} s")
    keys = {"step": "n" * 10, "zoom": "wwwwwsssss", "pan": "adddaadaad", "scroll": "jjjjjkkkkk", "switch": "2341314121"}
    with Terminal([*command, "-ex", f"goto {MANY // 2}"]) as terminal:
        terminal.until("stream 8")
        terminal.press("", 1)
        print(
            f"the first switch to each of tabs 2 to 4: {[round(terminal.press(key) * 1000) for key in '2341'][:3]} ms"
        )
        for name, sequence in keys.items():
            terminal.press("w" * 8 * (name == "pan"))
            samples = [terminal.press(key) for key in sequence * 6]
            print(f"{name}, key to frame: median {median(samples) * 1000:.0f} ms, 95th percentile {p95_ms(samples)}")
        print(f"its memory: {terminal.peak_mb} MB")
