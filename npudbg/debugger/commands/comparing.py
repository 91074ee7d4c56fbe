"""The command that sets another trace beside the open one."""

from pathlib import Path

from npudbg.analysis import matching
from npudbg.debugger.language import Command, Debugger, Reply, Usage
from npudbg.text import duration
from npudbg.trace.reader import Trace

_MOST_PRINTED = 20


def _compare(debugger: Debugger, rest: str) -> Reply:
    from npudbg.formats.inputs import find_sources
    from npudbg.loading.opening import prepared_trace, title_of

    if not rest:
        raise Usage
    given = Path(rest).expanduser()
    path, doubts = prepared_trace(find_sources([given]), title_of(given), lambda _: None)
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
    )
}
