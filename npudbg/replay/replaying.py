"""Runs a trace's calls through the runtime again. The trace only ever supplies data: names of built-in
operations, their arguments, and bytes from the host."""

import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from msgspec import structs

from npudbg.analysis import findings, summary
from npudbg.analysis.compare import TaskComparison
from npudbg.chips.chip import Chip
from npudbg.diagnosis.codes import Code
from npudbg.errors import NpudbgError
from npudbg.replay.player import Player, Script
from npudbg.runtime.host.simulation import in_this_process
from npudbg.runtime.state.cluster import Cluster
from npudbg.settings.options import Options
from npudbg.trace.reader import Trace
from npudbg.trace.rows import END
from npudbg.trace.run_options import options_of

_FAILURES = (Code.STREAM_SYNC_TIMEOUT, Code.EVENT_SYNC_TIMEOUT)
_CARRIED = ("stream-race", "host-race", "use-after-free", "out-of-bounds", "uninitialized-read", "leak")
Progress = Callable[[int, int], object]


def codes(trace: Trace) -> list[int]:
    """The code of each device fault and failed allocation, then those of timed-out waits, once each."""
    sql = f"SELECT DISTINCT result FROM _call WHERE result IN ({','.join(str(int(code)) for code in _FAILURES)})"
    return trace.all(int, "SELECT code FROM _error ORDER BY id") + trace.all(int, sql)


def _carry_findings(trace: Trace, cluster: Cluster) -> None:
    """Those about the program's order and its memory, which hold under any schedule and which no replay can find."""
    # The main thread's wait for the others is no call, so there a replay ends where the run hung.
    hangs_at_a_join = any(t.call for t in cluster.threads) and not any(
        one.kind == "deadlock" for one in cluster.findings.known.values()
    )
    for old in trace.findings():
        sites = [
            s._replace(stack_id=s.stack_id and cluster.recording.stack(trace.stack(s.stack_id)))
            for s in trace.sites(old)
        ]
        is_fault = any(site.role == "fault" for site in sites)
        is_carried = old.kind in _CARRIED or (old.kind == "deadlock" and hangs_at_a_join)
        if is_carried and not is_fault and (new := cluster.findings.first(old.kind, "recorded", old.id)):
            new.count, new.time_ns = old.repeats, old.time_ns
            new.tell(old.summary, old.advice, sites, old.severity == "error")


def play(
    trace: Trace, script: Script, options: Options, output: Path, replace: bool, recost: bool = False,
    progress: Progress | None = None, origin: str | None = None, carries_findings: bool = False,
) -> Player:  # fmt: skip
    meta: dict[str, object] = {
        key: trace.meta[key] for key in ("program", "program_file", "arguments") if key in trace.meta
    }
    with in_this_process(options, output, replace, meta | {"replay_of": origin or trace.path.name}, True) as process:
        cluster = process.cluster
        if script.holds:
            cluster.recording.meta("holds", json.dumps(script.holds))
        player = Player(trace, script, cluster, recost, progress)
        player.run()
        if carries_findings:
            _carry_findings(trace, cluster)
    return player


def check_output(trace: Trace, output: Path | None) -> None:
    if output and output.exists() and output.samefile(trace.path):
        raise NpudbgError(f"{output} is the trace that is replayed. Choose another name with -o.")


def replay(
    trace: Trace, seed: int | None = None, chip: Chip | None = None, output: Path | None = None,
    replace: bool = False, progress: Progress | None = None, until: int | None = None,
) -> dict[str, Any]:  # fmt: skip
    """Under another seed or chip times are bound to differ, so there they are not compared."""
    check_output(trace, output)
    recorded = options_of(trace)
    options = structs.replace(recorded, seed=recorded.seed if seed is None else seed, chip=chip or recorded.chip)
    same = options.seed == recorded.seed and chip is None
    script, moment = Script.of(trace), END
    if until is not None:
        task = trace.task(until)
        if task is None or task.end_ns is None:
            raise NpudbgError(f"{trace.path} has no task {until} that has ended. Give --until the id of one.")
        moment = task.moment_before
        script.calls = [call for call in script.calls if call.start_ns <= moment.time_ns]
    with tempfile.TemporaryDirectory(prefix="npudbg-") as folder:
        path = output or Path(folder, "replay.db")
        player = play(trace, script, options, path, replace, chip is not None, progress, carries_findings=until is None)
        with Trace(path) as again:
            comparison = TaskComparison(trace, again, ("the recording", "the replay"), times=same)
            difference = comparison.first(data_only=False, until=moment)
            if until is None and (difference is None or difference["kind"] == "rounding"):
                difference = player.first_call_difference or difference
            start, end = summary.device_span(again)
            return {
                "identical": difference is None, "first_difference": difference, "codes": codes(again),
                "recorded_codes": codes(trace), "tasks": again.extent[0], "span_ns": end - start,
                "compared": ["tasks", *["times"] * same, "codes", *["outputs"] * (not options.timing_only)],
                "outputs_not_compared": comparison.unchecked, "seed": options.seed, "chip": options.chip.name,
                "source": "simulated", "deadlock": findings.deadlock(again) is not None,
            }  # fmt: skip
