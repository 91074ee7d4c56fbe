"""Runs a trace's calls through the runtime again, and compares the two runs.

The trace only ever supplies data: names of built-in operations, their arguments, and bytes from the host.
"""

import json
import tempfile
from pathlib import Path
from typing import Any

from msgspec import structs

from npudbg.analysis import findings, summary
from npudbg.analysis.compare import TaskComparison
from npudbg.chips.chip import Chip
from npudbg.diagnosis.codes import Code
from npudbg.errors import NpudbgError
from npudbg.kernels.pytorch.foreign import MISSING
from npudbg.replay.player import Player, Progress
from npudbg.replay.script import Script
from npudbg.runtime.host.simulation import in_this_process
from npudbg.runtime.state.cluster import Cluster
from npudbg.settings.options import Options
from npudbg.trace.queries import replay as queries
from npudbg.trace.reader import Trace
from npudbg.trace.rows import END, Site
from npudbg.trace.run_options import options_of

_TIMEOUTS = (Code.STREAM_SYNC_TIMEOUT, Code.EVENT_SYNC_TIMEOUT)
_CARRIED_KINDS = ("stream-race", "host-race", "use-after-free", "out-of-bounds", "uninitialized-read", "leak")
_CARRIED_META = ("program", "program_file", "arguments")


def codes(trace: Trace) -> list[int]:
    """Return the code of each device fault and failed allocation, then those of timed-out waits, once each."""
    return queries.error_codes(trace) + queries.results_among(trace, _TIMEOUTS)


def _carry_findings(trace: Trace, cluster: Cluster) -> None:
    """Copy the findings about the program's order and memory. They hold under any schedule, and no replay sees them."""

    def with_new_stack(site: Site) -> Site:
        return site._replace(stack_id=cluster.recording.stack(trace.stack(site.stack_id))) if site.stack_id else site

    # The main thread's wait for the others is no call, so there a replay ends where the run hung.
    hung_at_a_join = any(thread.call for thread in cluster.threads) and not cluster.findings.has("deadlock")
    kinds: tuple[str, ...] = _CARRIED_KINDS
    if not cluster.findings.has("overflow") and trace.meta.get("framework_allocator"):
        kinds += ("overflow",)  # A replay neither computes a framework's operators nor sees its models return.
    for old in trace.findings():
        sites = [with_new_stack(site) for site in trace.sites(old)]
        is_fault = any(site.role == "fault" for site in sites)
        is_of_a_frame = old.kind == "bad-picture" and any(site.role == "call" for site in sites)  # Of a video.
        is_carried = old.kind in kinds or is_of_a_frame or (old.kind == "deadlock" and hung_at_a_join)
        if is_carried and not is_fault and (new := cluster.findings.first(old.kind, "recorded", old.id)):
            new.count = old.repeats
            new.processes = {process.id for process in trace.processes_of(old)}
            new.time_ns = old.time_ns
            new.tell(old.summary, old.advice, sites, old.severity == "error")


def play(
    trace: Trace,
    script: Script,
    options: Options,
    output: Path,
    replace: bool,
    *,
    recost: bool = False,
    progress: Progress | None = None,
    origin: str | None = None,
    carries_findings: bool = False,
) -> Player:
    """Make the script's calls under these options, and record them into `output`."""
    meta: dict[str, object] = {key: trace.meta[key] for key in _CARRIED_META if key in trace.meta}
    meta["replay_of"] = origin or trace.path.name
    meta["rules"] = trace.meta.get("rules", "1")
    if script.holds:
        meta["holds"] = json.dumps(script.holds)
    with in_this_process(options, output, replace, meta, is_replay=True, plays_a_job=trace.is_a_job) as process:
        player = Player(trace, script, process, recost, progress)
        player.run()
        if carries_findings:
            _carry_findings(trace, process.cluster)
    return player


def _pytorch_note(trace: Trace, arithmetic: str | None) -> str | None:
    """Return what the person must know of the PyTorch that the replay has needed, if anything."""
    if arithmetic == "":
        return f"PyTorch's operators were not computed again: {MISSING}"
    if arithmetic and arithmetic != trace.meta.get("pytorch", arithmetic):
        return f"The run had {trace.meta['pytorch']} and this is {arithmetic}, so the last bits of floats may differ."
    return None


def check_output(trace: Trace, output: Path | None) -> None:
    if output and output.exists() and output.samefile(trace.path):
        raise NpudbgError(f"{output} is the trace that is replayed. Choose another name with -o.")


def replay(
    trace: Trace,
    seed: int | None = None,
    chip: Chip | None = None,
    output: Path | None = None,
    replace: bool = False,
    progress: Progress | None = None,
    until: int | None = None,
) -> dict[str, Any]:
    """Replay the trace and return the comparison. Under another seed or chip, times are not compared."""
    check_output(trace, output)
    recorded = options_of(trace)
    options = structs.replace(recorded, seed=recorded.seed if seed is None else seed, chip=chip or recorded.chip)
    compares_times = options.seed == recorded.seed and chip is None
    moment = END
    if until is not None:
        task = trace.task(until)
        if task is None or task.end_ns is None:
            raise NpudbgError(f"{trace.path} has no task {until} that has ended. Give --until the id of one.")
        moment = task.moment_before
    script = Script.of(trace, moment.time_ns)
    is_whole = until is None
    with tempfile.TemporaryDirectory(prefix="npudbg-") as folder:
        path = output or Path(folder, "replay.db")
        recost = chip is not None
        player = play(
            trace, script, options, path, replace, recost=recost, progress=progress, carries_findings=is_whole
        )
        with Trace(path) as again:
            comparison = TaskComparison(trace, again, ("the recording", "the replay"), times=compares_times)
            difference = comparison.first(data_only=False, until=moment)
            if is_whole and (difference is None or difference["kind"] == "rounding"):
                difference = player.first_call_difference or difference
            aspects = {"tasks": True, "times": compares_times, "codes": True, "outputs": not options.timing_only}
            start_ns, end_ns = summary.device_span(again)
            return {
                "identical": difference is None,
                "first_difference": difference,
                "codes": codes(again),
                "recorded_codes": codes(trace),
                "tasks": again.extent[0],
                "span_ns": end_ns - start_ns,
                "compared": [aspect for aspect, is_compared in aspects.items() if is_compared],
                "outputs_not_compared": comparison.unchecked,
                "pytorch_note": _pytorch_note(trace, player.pytorch),
                "seed": options.seed,
                "chip": options.chip.name,
                "source": "simulated",
                "deadlock": findings.deadlock(again) is not None,
            }
