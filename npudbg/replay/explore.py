"""Runs a program, or replays a trace, under other seeds, and tells which of them change the outcome."""

import os
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import chdir
from functools import lru_cache, partial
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
from npudbg.spreading import Workers
from npudbg.trace.queries import replay as queries
from npudbg.trace.reader import Trace
from npudbg.trace.run_options import options_of

_SEEDS_CONSIDERED = 40
_CHANGES_CONFIRMED = 3
_ORDER_KINDS = ("stream-race", "host-race", "use-after-free")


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


class RunProgram(NamedTuple):
    """An attempt that runs the program again."""

    program: str
    arguments: Sequence[str]
    options: Options
    folder: Path

    @property
    def needs(self) -> list[Path]:
        program = self.folder / self.program
        return [program if program.exists() else self.folder]

    def record(self, seed: int, path: Path) -> bytes | None:
        """Record a run under a seed into a file, and return what it printed."""
        with chdir(self.folder), tempfile.TemporaryFile() as printed:
            quiet = {"stdin": subprocess.DEVNULL, "stdout": printed, "stderr": subprocess.DEVNULL}
            options = structs.replace(self.options, seed=seed)
            run = Run(self.program, self.arguments, options, path, True, None, None, **quiet)
            run.wait()
            if run.was_stopped:
                raise KeyboardInterrupt
            printed.seek(0)
            return printed.read()


@lru_cache(1)
def _script_of(path: Path, _process_id: int) -> tuple[Trace, Script]:
    """Each process opens the trace for itself, and once."""
    trace = Trace(path)
    return trace, Script.of(trace)


class ReplayTrace(NamedTuple):
    """An attempt that replays a trace."""

    path: Path

    @property
    def needs(self) -> list[Path]:
        return [self.path]

    def record(self, seed: int, path: Path) -> bytes | None:
        trace, script = _script_of(self.path, os.getpid())
        play(trace, script, structs.replace(options_of(trace), seed=seed), path, True, carries_findings=True)
        return None


Attempt = RunProgram | ReplayTrace


def _try_seed(attempt: Attempt, rules: Sequence[Suppression], seed: int) -> tuple[Outcome, list[Found]]:
    """Return the outcome under a seed, and its error findings."""
    with tempfile.TemporaryDirectory(prefix="npudbg-") as folder:
        path = Path(folder, "explored.db")
        printed = attempt.record(seed, path)
        with Trace(path) as trace:
            found = [findings.describe(trace, finding) for finding in findings.shown(trace, rules)]
            return outcome_of(trace, printed), [one for one in found if one["severity"] == "error"]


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
    workers: Workers,
) -> tuple[dict[str, Any], list[Found]]:
    """Try other seeds. Return what changed, and the error findings that only those seeds gave."""
    base = outcome_of(trace, printed)
    seeds = choose_seeds(trace, wanted)
    new = []
    changed: list[dict[str, Any]] = []
    known = {_identity(findings.describe(trace, finding)) for finding in trace.findings()}
    try_seed = partial(_try_seed, attempt, rules)

    def alone(seed: int) -> tuple[Outcome, list[Found]]:
        [result] = workers.map(try_seed, [seed], attempt.needs, alone=True)
        return result

    control, _ = alone(options_of(trace).seed)  # What differs with no other seed is not the schedule's doing.
    names = ("exit_code", "downloads", "printed")
    comparable = [name for name in names if getattr(base, name) == getattr(control, name)]
    results = []
    changed_count = 0
    progress(0, 0)
    for result in workers.map(try_seed, seeds, attempt.needs, alone=True):
        results.append(result)
        changed_count += bool(_changes(base, result[0], comparable))
        if len(results) < len(seeds):
            progress(len(results), changed_count)
    # Copies of a program that run side by side can spoil each other's files and ports. So a change is tried again
    # alone, until a few in a row have held.
    may_collide = isinstance(attempt, RunProgram) and min(workers.count, len(seeds)) > 1
    to_confirm = _CHANGES_CONFIRMED if may_collide else 0
    for seed, (outcome, errors) in zip(seeds, results, strict=True):
        if to_confirm and _changes(base, outcome, comparable):
            side_by_side = outcome
            outcome, errors = alone(seed)
            has_held = _changes(base, outcome, comparable) == _changes(base, side_by_side, comparable)
            to_confirm = to_confirm - 1 if has_held else len(seeds)
        if changes := _changes(base, outcome, comparable):
            changed.append({"seed": seed, "changes": list(changes), "message": ", ".join(changes.values())})
        for found in errors:
            if _identity(found) not in known:
                known.add(_identity(found))
                new.append(found | {"seed": seed})
    changed.sort(key=lambda row: (row["changes"] == ["printed"], row["seed"]))
    return {"seeds": seeds, "changed": changed, "not_comparable": [n for n in names if n not in comparable]}, new
