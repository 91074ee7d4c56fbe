"""The figures of single features."""

import os
import random
import subprocess
import sys
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import median

import numpy as np
from measuring import PROGRAM, cpu_of, p95_ms, record, timed, usage_of

from npudbg._core.allocator import Budget
from npudbg.analysis.memory import picture
from npudbg.analysis.memory.history import history_of
from npudbg.debugger.commands import execute
from npudbg.debugger.language import Debugger
from npudbg.runner.live import LiveRun
from npudbg.settings.options import Options, chip_with
from npudbg.settings.policies import POLICIES, parse_policy
from npudbg.trace.reader import Trace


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


def pytorch(folder):
    """What a longer run takes more leaves the start out, and counts the process that writes the trace."""
    if find_spec("torch") is None:
        return print("PyTorch is not installed.")
    program, count = Path(PROGRAM).with_name("torch_operators.py"), 60_000
    run = [sys.executable, "-m", "npudbg", "run", "--force", "-o", folder / "torch.db"]
    longer, start = (min(usage_of([*run, program, "npu", str(n)])[0] for _ in range(3)) for n in (count + 4, 4))
    peer = float(subprocess.check_output([sys.executable, program, "cpu", str(count)])) / count * 1e6
    own = (longer - start) / count * 1e6
    print(f"a small operator: {own:.0f} µs on the npu, {peer:.0f} µs on the CPU")
    seconds, megabytes = usage_of(
        [*run, "--timing-only", Path(PROGRAM).parents[1] / "frontends/pytorch/decoder.py", "32"]
    )
    return print(f"a training step of a 7B decoder, timing only: {seconds:.1f} s, {megabytes} MB")
