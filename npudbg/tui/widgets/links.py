"""The panes of the Topology tab."""

from collections import Counter
from collections.abc import Iterator

from textual.strip import Strip

from npudbg.analysis import state
from npudbg.analysis.links import Aligned, Traffic
from npudbg.chips.topology import Link, Topology
from npudbg.text import duration, size
from npudbg.trace.columns import Numbers
from npudbg.trace.rows import Task
from npudbg.tui.messages import Go
from npudbg.tui.session import Scene
from npudbg.tui.widgets.lines import STATE_MARKS, Line, Span, line, meter, plan_ink
from npudbg.tui.widgets.pane import ListPane, PickList

_SHADES = "·░▒▓█"
_WIDTH_FOR_WIRING = 65
_WIDTH_FOR_TOTALS = 71
_WIDTH_FOR_SIZES = 10


def _wiring(topology: Topology, device: int) -> str:
    """Describe the links that leave a device, fastest first."""
    links = {topology.route(device, other).links[0] for other in range(topology.devices) if other != device}
    kinds = Counter((link.kind, link.gbps) for link in sorted(links, key=lambda link: -link.gbps))
    return ", ".join(
        f"{count}×{kind} {gbps:g}" if count > 1 else f"{kind} {gbps:g}" for (kind, gbps), count in kinds.items()
    )


class Devices(ListPane):
    """Each device, and under it those of its outgoing links that have just carried something."""

    def __init__(self) -> None:
        super().__init__("Devices and links", "devices")
        self._rows: list[int | tuple[Link, float]] = []

    def show(self, scene: Scene, traffic: Traffic) -> None:
        self.scene = scene
        self.topology = traffic.topology
        self._rows = []
        if self.topology is None:
            return
        window_ns = max(scene.trace.extent[1] // 100, 1000)
        loads = traffic.loads(scene.moment.time_ns - window_ns, scene.moment.time_ns)
        for device in range(self.topology.devices):
            self._rows += [device, *(item for item in sorted(loads.items()) if item[0].source == f"d{device}")]
        servers = f" × {self.topology.servers}" if self.topology.servers > 1 else ""
        self.set_titles(f"{self.topology.server.name}{servers}", f"load over the last {duration(window_ns)}")
        self.set_count(len(self._rows))

    def _doing(self, device: int) -> tuple[str, Task] | None:
        """Return the state and the task that say most about a device: running before blocked, work before a wait."""
        trace = self.scene.trace
        moment = self.scene.moment
        streams = [stream for stream in trace.streams.values() if stream.device == device]
        heads = [head for stream in streams for head in trace.following(stream.id, moment, 1)]
        active = [
            (now, head) for head in heads if (now := state.task_state(trace, head, moment)) in ("running", "blocked")
        ]
        return min(active, key=lambda one: (one[0] != "running", trace.plan_of(one[1]).kind == "wait"), default=None)

    def _device(self, topology: Topology, device: int) -> Line:
        spans: list[Span] = [(f"d{device:<3}", "strong"), (f"numa {topology.numa_of(device):<2} ", "muted")]
        right = []
        if self.width >= _WIDTH_FOR_WIRING and topology.devices > 1:
            right.append((f" {_wiring(topology, device)} GB/s", "muted"))
        doing = self._doing(device)
        if doing is None:
            return Line([*spans, STATE_MARKS["idle"], (" idle", "muted")], right)
        now, task = doing
        plan = self.scene.trace.plan_of(task)
        return Line([*spans, STATE_MARKS[now], (f" {plan.title}", plan_ink(plan))], right, Go(task.id))

    def row(self, index: int) -> Line:
        item = self._rows[index]
        if isinstance(item, int):
            return self._device(self.topology, item) if self.topology else Line()
        (_, target, kind, _), load = item
        return Line(
            [
                (f"  → {target.partition(' ')[0]:<8}", ""),
                (f"{kind:<5}", "muted"),
                *meter(load, "copy", 12),
                (f"{load:>5.0%}", ""),
            ]
        )


def _matrix_cell(sent: int, largest: int, width: int) -> Span:
    if not sent:
        return _SHADES[0].rjust(width), "muted"
    text = size(sent) if width == _WIDTH_FOR_SIZES else _SHADES[-(-4 * sent // largest)] * min(width, 2)
    return text.rjust(width), "copy"


def matrix_lines(matrix: Numbers, width: int) -> Iterator[Line]:
    """Draw the bytes that each device, by row, has sent to each other. Sizes give way to shades as room shrinks."""
    count = len(matrix)
    largest = max(int(matrix.max()), 1)
    cell = next((cell for cell in (_WIDTH_FOR_SIZES, 3, 2) if 4 + cell * count <= width), 1)
    if cell > 2:
        header = "".join(f"d{device}".rjust(cell) for device in range(count))
    else:
        header = "".join(str(device).ljust(8) for device in range(0, count, 8 // cell))
    yield line(f"to  {header}", "muted")
    for source, row in enumerate(matrix.tolist()):
        yield Line([(f"d{source:<3}", "muted"), *(_matrix_cell(sent, largest, cell) for sent in row)])


class Collectives(PickList):
    """The list of collectives. There may be very many, so a row is made only when it shows."""

    header_rows = 1
    header = Line([("collective", "muted")], [(f"{'time':>10}{'wait':>10}{'bus GB/s':>9}{'last':>5}", "muted")])
    found: tuple[Aligned, ...] = ()
    why_none = ""

    def _lay_out(self) -> None:
        self.set_count(len(self.found))

    def show(self, found: list[Aligned]) -> None:
        self.found = tuple(found)
        self._lay_out()

    def render_line(self, y: int) -> Strip:
        return self.draw(line(self.why_none, "muted")) if y == 1 and not self.found else super().render_line(y)

    def row(self, index: int) -> Line:
        one = self.found[index]
        longest_ns = max(part.dur_ns for part in one.parts)
        wait = duration(one.wait_ns) if len(one.parts) > 1 or one.absent else ""
        bandwidth = "" if one.bus_gbps is None else f"{one.bus_gbps:.1f}"
        last = "" if one.straggler is None else f"d{one.straggler}"
        if one.absent:
            last = "?" if one.absent[0].rank is None else f"r{one.absent[0].rank}"
        right = [
            (f"{duration(longest_ns):>10}", ""),
            (f"{wait:>10}", "warn" if 10 * one.wait_ns > longest_ns else ""),
            (f"{bandwidth:>9}{last:>5}", ""),
        ]
        return Line([(one.name, "")], right, Go(None, time_ns=one.end_ns))


def rank_lines(one: Aligned, width: int) -> Iterator[Line]:
    """Draw each rank's part of a collective as a bar. The bars are aligned at their common end."""
    has_totals = width >= _WIDTH_FOR_TOTALS
    cells = max(width - (35 if has_totals else 17), 4)
    cell_ns = max(*(part.dur_ns for part in one.parts), 1) / cells
    for part in one.parts:
        total = round(part.dur_ns / cell_ns)
        wait = round(part.wait_ns / cell_ns)
        moving_ns = part.dur_ns - part.wait_ns if part.transfer_ns is None else part.transfer_ns
        moving = min(max(round(moving_ns / cell_ns), 1), max(total - wait, 1))
        rest = max(total - wait - moving, 0)
        bar = [(" " * max(cells - wait - rest - moving, 0), ""), ("░" * wait, "warn"), ("·" * rest, "muted")]
        bar.append(("▒" * moving, "muted") if part.transfer_ns is None else ("█" * moving, "copy"))
        is_last = part.device == one.straggler
        right = [(f"{'last' if is_last else duration(part.wait_ns):>10}", "accent strong" if is_last else "warn")]
        if has_totals:
            right.append((f"  all {duration(part.dur_ns):>10}", "muted"))
        yield Line([(f"d{part.device:<4}", "strong" if is_last else ""), *bar], right, Go(None, time_ns=part.start_ns))
    for absent in one.absent:
        yield Line(
            [(f"{absent} (not profiled)", "strong")],
            [(f"{'last':>10}" + (" " * 16 if has_totals else ""), "accent strong")],
        )
