"""Building and running an Ascend C kernel, and how much of a training step `into` opens."""

import subprocess
import sys
from functools import partial
from pathlib import Path

from measuring import cpu_of

from npudbg.analysis.kernel import Inside, OpenKernel
from npudbg.analysis.work import work_of
from npudbg.errors import NpudbgError
from npudbg.frontends.native import toolkit
from npudbg.trace.reader import Trace

PROGRAMS = Path(__file__).parents[1] / "programs"
run = partial(subprocess.run, check=True, capture_output=True)


def record(trace, *command):
    run([sys.executable, "-m", "npudbg", "run", "--force", "-o", trace, *command])


def kernels(folder):
    """The vendor's tutorial has tiles of 128 halves in double-buffered queues. Two lengths take the start-up out."""
    program = folder / "tutorial"
    build = [toolkit.root() / "bin" / "bisheng", PROGRAMS / "ascendc" / "tutorial.asc", "-o", program]
    print(f"building a tutorial kernel: {cpu_of(partial(run, build)):.1f} s")
    measured = []
    for tiles in (16, 2000):
        seconds = cpu_of(partial(record, folder / "kernel.db", program, str(tiles)))
        trace = Trace(folder / "kernel.db")
        ((task_id,),) = trace.rows("SELECT id FROM tasks WHERE kind = 'kernel'")
        measured.append((seconds, len(work_of(trace, trace.task(task_id).launch_id).recipe.tiled.program.code)))
        trace.close()
    (short_s, few), (long_s, many) = measured
    print(f"listing, timing, running, checking and storing: {(long_s - short_s) / (many - few) * 1e6:.1f} µs each")


def into(folder):
    """One task of each plan is opened. The networks have their full sizes, and run without values."""
    for network in ("transformer", "resnet"):
        record(folder / f"{network}.db", "--timing-only", PROGRAMS / "training_steps.py", network)
        trace = Trace(folder / f"{network}.db")
        seconds = {}
        spent_ns = {True: 0, False: 0}
        for (task_id,) in trace.rows("SELECT id FROM tasks WHERE kind = 'kernel'"):
            task = trace.task(task_id)
            plan = trace.plan_of(task)
            if plan.id not in seconds:
                try:
                    seconds[plan.id] = cpu_of(lambda: Inside(OpenKernel(trace, task), 0).describe()), plan.title  # noqa: B023
                except NpudbgError:
                    seconds[plan.id] = None
            spent_ns[seconds[plan.id] is not None] += task.duration_ns
        slowest_s, title = max(filter(None, seconds.values()))
        share = spent_ns[True] / sum(spent_ns.values())
        print(f"{network}: {share:.1%} of the kernel time opens; the slowest, {title}, in {slowest_s:.2f} s")
