"""Benchmarks, each beside its peer in the same run. `python tests/bench/run.py [NAME...]`"""

import asyncio
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import simpy

from npudbg import runtime
from npudbg._core import pipes
from npudbg._core.allocator import Budget
from npudbg._core.engine import Action, Engine, Flag, Launch, Resource, Stream
from npudbg.analysis.memory import picture
from npudbg.analysis.memory.history import history_of
from npudbg.debugger.commands import execute
from npudbg.debugger.language import Debugger
from npudbg.debugger.live import LiveRun
from npudbg.runtime import Context, Tensor, simulate
from npudbg.runtime.options import Options, chip_with
from npudbg.runtime.policies import POLICIES, parse_policy
from npudbg.trace.reader import Trace

sys.path.insert(0, str(Path(__file__).parent.parent))
STREAMS, CORES, EVENT_EVERY, LAUNCHES = 8, 4, 50, 400_000
PROGRAM = str(Path(__file__).with_name("launches.py"))


def cpu_of(body):
    """Seconds of processor time, children included."""

    def total():
        return sum(sum(resource.getrusage(who)[:2]) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))

    start = total()
    body()
    return total() - start


def p95_ms(samples):
    return f"{sorted(samples)[int(len(samples) * 0.95)] * 1000:.1f} ms"


def timed(body):
    start = time.perf_counter()
    body()
    return time.perf_counter() - start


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


def usage_of(command):
    """The CPU seconds of a command and its children, and the peak MB of the largest of them."""
    child = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    assert status == 0, command
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss // 1024


def recording(path, launches, *options):
    return [sys.executable, "-m", "npudbg", "run", "--force", "-o", path, *options, PROGRAM, str(launches)]


def record(path, launches, *options):
    usage_of(recording(path, launches, *options))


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


def reverse_step(folder):
    path, rng = folder / "values.db", random.Random(0)
    print(f"recording 100,000 launches with values: {cpu_of(lambda: record(path, 100_000)):.1f} s of CPU")
    samples = []
    for _ in range(200):  # A new reader each time, so that nothing is cached.
        with Trace(path) as trace:
            debugger = Debugger(trace)
            execute(debugger, "filter kernel")
            execute(debugger, f"goto {rng.randint(100, 100_000)}")
            samples.append(timed(lambda d=debugger: [execute(d, line) for line in ("reverse-step", "print out0")]))
    print(f"reverse-step and print, 95th percentile: {p95_ms(samples)}")


def live_step(folder):
    with open("/dev/null", "w") as nowhere:
        live = LiveRun(PROGRAM, ["100000"], Options(chip_with()), folder / "live.db", True, nowhere.fileno())
    debugger = Debugger(Trace(live.path), live)
    samples = [timed(lambda: execute(debugger, "step")) for _ in range(1000)]
    debugger.close()
    print(f"live step, 95th percentile: {p95_ms(samples)}")


def allocators(_):
    rng, live, rounds = np.random.default_rng(0), 100_000, 1_000_000
    sizes = np.exp(rng.uniform(np.log(64), np.log(1 << 20), live + rounds)).astype(np.int64)
    fill = np.stack([np.arange(live), sizes[:live], np.zeros(live, np.int64)], 1)
    churn = np.zeros((2 * rounds, 3), np.int64)
    churn[:, 0], churn[1::2, 1] = np.repeat(rng.integers(0, live, rounds), 2), sizes[live:]
    for name in POLICIES:
        allocator, slots = parse_policy(name).build(Budget(64 << 30, 1 << 40, 1 << 39)), np.zeros(live, np.int64)
        allocator.changes = None
        allocator.replay(fill, slots, None)
        seconds = min(cpu_of(partial(allocator.replay, churn, slots, None)) for _ in range(3))
        print(f"{name}: {len(churn) / seconds / 1e6:.1f} million operations a second with {live:,} live blocks")


def memory(folder):
    path, rng = folder / "memory.db", np.random.default_rng(0)
    command = [sys.executable, "-m", "npudbg"]
    subprocess.run([*command, "run", "-o", path, Path(PROGRAM).with_name("allocations.py")], check=True)
    with Trace(path) as trace:
        print(f"loading {len(history_of(trace).events):,} memory events once: ", end="")
        with Trace(path) as again:
            print(f"{cpu_of(lambda: history_of(again)):.1f} s")
        history = history_of(trace)
        axis = picture.Axis(history, [pool.id for pool in history.pools])
        edges = axis.addresses(np.arange(3001) * axis.length // 3000)

        def draw(count):
            layouts = history.layouts(0, count)
            return picture.cells(history, layouts, edges), list(map(history.describe, layouts))

        samples = [timed(partial(draw, count)) for count in rng.integers(0, len(history.events), 60).tolist()]
    print(f"the map at a moment, 95th percentile: {p95_ms(samples)}")
    for policy in ("caching", "all"):
        run = partial(subprocess.run, [*command, "memory", "--what-if", policy, path], check=True, capture_output=True)
        print(f"npudbg memory --what-if {policy}: {cpu_of(run):.1f} s of CPU")


def imports(folder):
    source, command = folder / "trace_view.json", [sys.executable, "-m", "npudbg", "import", "--force"]
    for count, mix in ((10**6, "mixed"), (10**6, "tasks"), (10**7, "mixed")):
        usage_of([sys.executable, Path(PROGRAM).with_name("timelines.py"), source, str(count), mix])
        seconds, megabytes = usage_of([*command, source, "-o", folder / "imported.db"])
        print(f"import of {count:,} events ({mix}, {source.stat().st_size >> 20} MB): {seconds:.1f} s, {megabytes} MB")
        if count <= 10**6:
            seconds, megabytes = usage_of(
                [sys.executable, "-c", "import json, sys; json.load(open(sys.argv[1]))", source]
            )
            print(f"json.load on it: {seconds:.1f} s, {megabytes} MB")


def kernels(folder):
    """One block of loads, adds and stores with their flags; then `into` on a fast 512³ MatMul, as a whole command."""
    round_ = [(1, 0, 100, 450, -1), (1, 1, 0, 0, -1), (4, 2, 0, 0, 1), (4, 0, 60, 20, -1), (4, 1, 0, 0, -1)]
    code = np.tile(np.array([*round_, (6, 2, 0, 0, 4), (6, 0, 100, 450, -1)], np.int64), (300_000, 1))
    code[:, 4] += (code[:, 4] >= 0) * (np.arange(len(code)) // 7 * 7)
    times, seen = np.empty((len(code), 3), np.int64), np.empty((len(code), 7), np.int32)
    seconds = cpu_of(lambda: pipes.run(code, 0, len(code), times, seen))
    print(f"pipe timing: {len(code) / seconds / 1e6:.1f}M instructions/s")
    path = folder / "matmul.db"
    with simulate(trace=path), Context(), runtime.Stream() as stream:
        a = Tensor.from_numpy(np.ones((512, 512), np.float16))
        stream.launch("MatMul", a, a)
    for commands in (["goto 2"], ["goto 2", "into", "step 40", "print a2.0[0]"]):
        words = [sys.executable, "-m", "npudbg", "open", path, "--batch", *(w for c in commands for w in ("-ex", c))]
        print(f"{'; '.join(commands)}: {cpu_of(partial(subprocess.run, words, check=True, capture_output=True)):.2f} s")


def models(folder):
    """It downloads MiniLM, so it runs only when it is named, after `make test-models`."""
    import onnxruntime
    from downloads.pretrained import minilm, shapes_option
    from onnx_models import recorded

    (source, feeds), settings = minilm(folder), onnxruntime.SessionOptions()
    settings.intra_op_num_threads, os.environ["OPENBLAS_NUM_THREADS"] = 1, "1"
    session = onnxruntime.InferenceSession(source, settings)
    peer = median(cpu_of(partial(session.run, None, feeds)) for _ in range(20))
    usage_of([sys.executable, "-m", "npudbg", "compile", source, "-o", folder / "minilm.om", shapes_option(feeds)])
    for repeats in (1, 20):
        _, trace, seconds = recorded(folder, folder / "minilm.om", feeds, repeats=repeats)
        print(
            f"MiniLM, {repeats} inferences: {median(seconds) * 1000:.0f} ms each, {median(seconds) / peer:.1f}× "
            f"onnxruntime's {peer * 1000:.0f} ms; the trace has {trace.stat().st_size >> 20} MiB"
        )


def ranks(folder):
    for steps in (100, 200, 400):
        options = ["--timing-only", "--devices=64", Path(PROGRAM).with_name("ranks.py"), str(steps)]
        seconds, megabytes = usage_of(
            [sys.executable, "-m", "npudbg", "run", "--force", "-o", folder / "r.db", *options]
        )
        print(f"64 devices, {steps} steps of MatMul and AllReduce: {seconds:.1f} s, {megabytes} MB")


def keys(folder):
    from npudbg.tui.app import NpudbgApp

    path = folder / "keys.db"
    record(path, LAUNCHES, "--timing-only")

    async def press():
        app = NpudbgApp(Debugger(Trace(path), interactive=True), ["goto 200000"])
        async with app.run_test(size=(160, 45)) as pilot:
            await pilot.pause(0.5)
            for name, sequence in {"step": "n" * 60, "zoom and pan": "wwadss" * 10}.items():
                samples = []
                for key in sequence:
                    start = time.process_time()
                    app.simulate_key(key)
                    await asyncio.sleep(0.15)
                    samples.append(time.process_time() - start)
                print(f"{name} on {LAUNCHES:,} tasks, CPU from key to frame, 95th percentile: {p95_ms(samples)}")

    asyncio.run(press())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        usual = (launches, checks, reverse_step, live_step, allocators, memory, imports, kernels, ranks, keys)
        for benchmark in [globals()[name] for name in sys.argv[1:]] or usual:
            benchmark(Path(scratch))
