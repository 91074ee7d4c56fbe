"""The commands that set another trace beside the open one."""

import re
from pathlib import Path

from npudbg.analysis import matching
from npudbg.debugger.language import Command, Debugger, Reply, Usage
from npudbg.text import duration
from npudbg.trace.reader import Trace

_MOST_PRINTED = 20


def _prepared(text: str) -> tuple[Path, list[str]]:
    """Return the trace for a path that the user typed, and what its import had doubts about."""
    from npudbg.formats.inputs import find_sources
    from npudbg.loading.opening import prepared_trace, title_of

    if not text:
        raise Usage
    given = Path(text).expanduser()
    return prepared_trace(find_sources([given]), title_of(given), lambda _: None)


def _diff(debugger: Debugger, rest: str) -> Reply:
    from npudbg.analysis.precision import comparison, report

    limit = re.search(r"\s+cosine\s+(-?[0-9]*\.?[0-9]+(e-?[0-9]+)?)$", rest)
    path, doubts = _prepared(rest[: limit.start()] if limit else rest)
    with Trace(path) as other:
        diff = comparison.compare_values(debugger.trace, other, float(limit[1]) if limit else comparison.LOWEST_COSINE)
    if debugger.interactive:
        return Reply({}, "\n".join(doubts[:3]), value_diff=diff)
    return Reply(report.as_json(diff), "\n".join([*doubts, *report.conclusions(diff)]))


def _compare(debugger: Debugger, rest: str) -> Reply:
    path, doubts = _prepared(rest)
    with Trace(path) as other:
        comparison = matching.compare(debugger.trace, other)
    if debugger.interactive:
        return Reply({}, "\n".join(doubts[:3]), comparison=comparison)
    matches = comparison.matches["type"]
    lines = [
        f"A: {comparison.a.name} ({comparison.a.source})",
        f"B: {comparison.b.name} ({comparison.b.source})",
        *doubts,
    ]
    for name, a, b in matches[:_MOST_PRINTED]:
        change = matching.change_text(a.total_ns, b.total_ns)
        lines.append(f"{duration(a.total_ns):>10} → {duration(b.total_ns):>10} {change:>7}  {name}")
    return Reply({"operators": [matching.match_json(match) for match in matches]}, "\n".join(lines))


COMMANDS = {
    "compare": Command(
        _compare, "compare PATH", "Set another trace or profile beside this one, with the largest changes first."
    ),
    "diff": Command(
        _diff,
        "diff PATH [cosine LOWEST]",
        "Compare the values of each node with those of another run, or of a card's tensor dump.",
    ),
}
