"""Runs a program, or replays a trace, under other seeds, and tells which of them change the outcome."""

import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from itertools import count, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from msgspec import structs

from npudbg._core.engine import host_slowness, stream_lag
from npudbg.analysis import findings
from npudbg.analysis.findings import Found, Suppression
from npudbg.replay.replaying import play
from npudbg.replay.script import Script
from npudbg.runner.run import Run
from npudbg.settings.options import Options
from npudbg.trace.queries import replay as queries
from npudbg.trace.reader import Trace
from npudbg.trace.run_options import options_of

_SEEDS_CONSIDERED = 40
_ORDER_KINDS = ("stream-race", "host-race", "use-after-free")
Attempt = Callable[[int, Path], bytes | None]
"""Records a run under a seed into a file, and returns what it printed."""


class Outcome(NamedTuple):
    printed: bytes | None
    downloads: frozenset[int]
    """The hashes of what came back to the host, in no order."""
    codes: frozenset[int]
    deadlock: bool
    exit_code: str | None


def outcome_of(trace: Trace, printed: bytes | None) -> Outcome:
    digests = [] if trace.has_requests() else queries.download_digests(trace)  # Batches depend on timing by design.
    codes = frozenset(queries.error_codes(trace))
    exit_code = None if printed is None else trace.meta.get("exit_code")
    return Outcome(printed, frozenset(digests), codes, findings.deadlock(trace) is not None, exit_code)


def run_program(program: str, arguments: Sequence[str], options: Options) -> Attempt:
    def attempt(seed: int, path: Path) -> bytes:
        with tempfile.TemporaryFile() as printed:
            quiet = {"stdin": subprocess.DEVNULL, "stdout": printed, "stderr": subprocess.DEVNULL}
            run = Run(program, arguments, structs.replace(options, seed=seed), path, True, None, None, **quiet)
            run.wait()
            if run.was_stopped:
                raise KeyboardInterrupt
            printed.seek(0)
            return printed.read()

    return attempt


def replay_trace(trace: Trace) -> Attempt:
    script = Script.of(trace)

    def attempt(seed: int, path: Path) -> None:
        play(trace, script, structs.replace(options_of(trace), seed=seed), path, True, carries_findings=True)

    return attempt


def _unordered_pairs(trace: Trace) -> Iterator[tuple[int | None, int | None, int]]:
    """Yield for each race the stream that went first, the one that followed, and the gap in ns. None is the host."""
    for finding in trace.findings():
        sides = []
        for site in trace.sites(finding) if finding.kind in _ORDER_KINDS else ():
            if (task := trace.task(site.task_id)) and task.end_ns is not None:
                sides.append((task.end_ns, None if trace.stream(task.stream_id).number is None else task.stream_id))
            elif site.role in ("read", "write", "freed") and site.time_ns is not None:
                sides.append((site.time_ns, None))
        if len(sides) >= 2:
            (early_ns, first), (late_ns, second) = sorted(sides[:2], key=lambda side: side[0])
            yield first, second, late_ns - early_ns


def choose_seeds(trace: Trace, wanted: int) -> list[int]:
    """Return the seeds to try. Up to half are picked because they delay the side of a race that went first."""
    options = options_of(trace)
    latency_ns = options.chip.costs.submit_latency_ns
    call_ns = options.chip.costs.launch_ns
    candidates = [seed for seed in range(1, wanted * _SEEDS_CONSIDERED) if seed != options.seed]

    def lead(seed: int, first: int | None, second: int | None) -> float:
        """Return how much more the seed is sure to delay the first side than the second."""
        lags = [
            (host_slowness(seed) - 1) * call_ns if side is None else stream_lag(seed, side, latency_ns)
            for side in (first, second)
        ]
        return lags[0] / 2 - lags[1]

    ranked = [
        sorted(candidates, key=lambda seed: -min(lead(seed, first, second) - gap_ns, 1))[:wanted]
        for first, second, gap_ns in dict.fromkeys(_unordered_pairs(trace))
    ]
    aimed = list(dict.fromkeys(seed for row in zip_longest(*ranked) for seed in row if seed))[: (wanted + 1) // 2]
    rest = (seed for seed in count() if seed != options.seed and seed not in aimed)
    return aimed + [next(rest) for _ in range(wanted - len(aimed))]


def _changes(base: Outcome, other: Outcome, comparable: Sequence[str]) -> dict[str, str]:
    if other.deadlock != base.deadlock:
        return {"deadlock": "deadlocks" if other.deadlock else "does not deadlock"}
    found = {}
    if other.codes != base.codes:
        new = ", ".join(map(str, sorted(other.codes - base.codes)))
        gone = ", ".join(map(str, sorted(base.codes - other.codes)))
        found["fault"] = f"fails with {new}" if new else f"does not fail with {gone}"
    words = {
        "exit_code": f"exits with {other.exit_code}",
        "downloads": "downloads other values",
        "printed": "prints something else",
    }
    return found | {name: words[name] for name in comparable if getattr(base, name) != getattr(other, name)}


def _identity(found: Found) -> tuple[object, ...]:
    """Return what makes findings of two runs the same one. All deadlocks count as one."""
    sites = [] if found["kind"] == "deadlock" else found["sites"][:2]
    return found["kind"], found["severity"], frozenset(str(site["stack"]) for site in sites)


def explore(
    trace: Trace,
    printed: bytes | None,
    attempt: Attempt,
    wanted: int,
    rules: Sequence[Suppression],
    progress: Callable[[int, int], object],
) -> tuple[dict[str, Any], list[Found]]:
    """Try other seeds. Return what changed, and the error findings that only those seeds gave."""
    base = outcome_of(trace, printed)
    seeds = choose_seeds(trace, wanted)
    new = []
    changed: list[dict[str, Any]] = []
    known = {_identity(findings.describe(trace, finding)) for finding in trace.findings()}
    with tempfile.TemporaryDirectory(prefix="npudbg-") as folder:
        path = Path(folder, "explored.db")
        output = attempt(options_of(trace).seed, path)  # What differs with no other seed is not the schedule's doing.
        with Trace(path) as again:
            control = outcome_of(again, output)
        names = ("exit_code", "downloads", "printed")
        comparable = [name for name in names if getattr(base, name) == getattr(control, name)]
        for done, seed in enumerate(seeds):
            progress(done, len(changed))
            output = attempt(seed, path)
            with Trace(path) as other:
                if changes := _changes(base, outcome_of(other, output), comparable):
                    changed.append({"seed": seed, "changes": list(changes), "message": ", ".join(changes.values())})
                for found in (findings.describe(other, finding) for finding in findings.shown(other, rules)):
                    if _identity(found) not in known and found["severity"] == "error":
                        known.add(_identity(found))
                        new.append(found | {"seed": seed})
    changed.sort(key=lambda row: (row["changes"] == ["printed"], row["seed"]))
    return {"seeds": seeds, "changed": changed, "not_comparable": [n for n in names if n not in comparable]}, new
