"""The text of the Profile tab: the split of time, operators, advice, pipes and idle gaps."""

from collections.abc import Iterator

from npudbg.analysis.profile import report
from npudbg.analysis.profile.operators import Group
from npudbg.analysis.profile.report import Profile
from npudbg.analysis.profile.split import CAUSES
from npudbg.text import duration
from npudbg.tui.messages import Go
from npudbg.tui.widgets.lines import Line, Span, line, meter, resource_ink, width_of
from npudbg.tui.widgets.steps import SPLIT_MARKS

OPERATOR_HEADER = Line([("operator", "muted")], [(f"{'runs':>7}{'mean':>10}{'total':>10}{'':>13}bound by", "muted")])


def split_lines(profile: Profile, width: int, as_table: bool) -> list[Line]:
    """Return a bar of the device's time, with its legend as one line or as a table."""
    whole_ns = max(sum(profile.time), 1)
    bar: list[Span] = []
    legend: list[Span] = []
    table = []
    done_ns = 0
    for name, time_ns, (glyph, ink) in zip(report.SPLIT_NAMES, profile.time, SPLIT_MARKS, strict=True):
        done_ns += time_ns
        bar.append((glyph * (round(done_ns / whole_ns * width) - width_of(bar)), ink))
        if time_ns:
            share = f"{time_ns / whole_ns:.0%}"
            text = f" {name} {duration(time_ns)} " if width > 100 else f" {name} "
            legend += [(glyph, ink), (text, ""), (f"{share}   ", "strong")]
            table.append(Line([(glyph, ink), (f" {name}", "")], [(duration(time_ns), ""), (f"{share:>6} ", "strong")]))
    return [Line(bar), *table] if as_table else [Line(bar), Line(legend)]


def operator_line(group: Group, share: float) -> Line:
    times = f"{group.runs:>7,}{duration(group.total_ns / max(group.runs, 1)):>10}{duration(group.total_ns):>10} "
    right = [(times, ""), *meter(share, resource_ink(group.resource), 6)]
    right += [(f"{share:>5.0%} ", ""), (f"{group.bound or '':<8}", "muted")]
    return Line([(group.name, "")], right, Go(group.task_id) if group.task_id else None)


def advice_lines(profile: Profile) -> Iterator[Line]:
    if profile.served:
        yield line(str(profile.served), "accent")
    for advice in profile.advice:
        target = Go(advice.task_id, note=advice.evidence) if advice.task_id else None
        yield Line([("▲ ", "warn"), (advice.kind, "strong")], [(report.saving(advice), "warn")], target)
        yield line(advice.evidence, target=target)
        yield line(advice.remedy, "ok", target)
    if not profile.advice:
        yield line("No rule found 5% of the time to save.", "muted")
    for text in report.caveats(profile):
        yield line(text, "muted")


def gap_lines(profile: Profile) -> Iterator[Line]:
    for cause, time_ns in profile.idle_by_cause.items():
        yield Line([(f"{duration(time_ns):>9} ", "strong"), (CAUSES[cause], "")])
    for gap in profile.gaps:
        spans = [(f"{duration(gap.dur_ns):>9} ", ""), (f"{gap.cause:<9}", "warn"), (f"before {gap.before}", "")]
        note = f"The device was idle for {duration(gap.dur_ns)} before this task: {CAUSES[gap.cause]}."
        yield Line(spans, [(f" at {duration(gap.start_ns)}", "muted")], Go(gap.task_id, note=note))
    if not profile.gaps:
        yield line("No idle gap is on record.", "muted")


def pipe_lines(group: Group) -> Iterator[Line]:
    for pipe, share in group.pipes.items():
        yield Line([(f"{pipe:<8}", "muted"), *meter(share, resource_ink(group.resource), 24), (f" {share:>4.0%}", "")])
    if not group.pipes:
        yield line("No pipe counters. A card records them for cube and vector kernels, with PipeUtilization.", "muted")
    if group.flops and group.total_ns:
        gflops = group.flops / group.total_ns
        arithmetic = f"{gflops / 1000:,.2f} TFLOP/s" if gflops >= 100 else f"{gflops:.2f} GFLOP/s"
        rates = f"{arithmetic} and {group.moved_bytes / group.total_ns:,.0f} GB/s"
        yield line(f"{rates}, going by its shapes", "muted")
