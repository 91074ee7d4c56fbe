"""The totals of a stretch of the timeline."""

from npudbg.analysis.range_totals import RangeTotals
from npudbg.text import counted, duration
from npudbg.trace.reader import Trace
from npudbg.tui.messages import Go
from npudbg.tui.widgets.lines import Line, dotted, line, meter, resource_ink
from npudbg.tui.widgets.pane import TextPane

_MOST_STREAMS = 4
_MOST_OPERATORS = 200


class Totals(TextPane):
    def __init__(self) -> None:
        super().__init__("Totals", wrap=False)

    def show(self, trace: Trace, totals: RangeTotals, title: str, span_ns: int, search: str) -> None:
        runs = sum(operator.runs for operator in totals.operators)
        work_ns = sum(operator.total_ns for operator in totals.operators)
        noun = f"{counted(runs, 'task')} matching {search}" if search else counted(runs, "task")
        self.set_titles(dotted(title, duration(span_ns)), f"{noun}, {duration(work_ns)} of work")
        lines = []
        for stream_id, busy_ns in list(totals.busy_ns.items())[:_MOST_STREAMS]:
            share = busy_ns / max(span_ns, 1)
            right = [(f"{duration(busy_ns):>10} ", ""), *meter(share, "host", 8), (f"{share:>5.0%}", "strong")]
            lines.append(Line([(trace.stream_name(stream_id), "strong"), (" busy", "muted")], right))
        for operator in totals.operators[:_MOST_OPERATORS]:
            share = operator.total_ns / max(work_ns, 1)
            ink = resource_ink(operator.resource)
            right = [(f" {operator.runs:,}×", "muted"), (f"{duration(operator.total_ns):>10} ", "")]
            right += [*meter(share, ink, 8), (f"{share:>5.0%}", "")]
            lines.append(Line([(operator.name, ink)], right, Go(operator.task_id)))
        self.set_lines(lines or [line("The device did no work in this time.", "muted")], to_top=True)
