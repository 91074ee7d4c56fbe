"""The panes of the Topology tab."""

from collections import Counter
from collections.abc import Iterator

from textual.strip import Strip

from npudbg.analysis import state
from npudbg.analysis.links import Aligned, Traffic
from npudbg.chips.topology import Link, Topology
from npudbg.text import duration, size
from npudbg.trace.columns import Numbers
from npudbg.tui.messages import Go
from npudbg.tui.session import Scene
from npudbg.tui.widgets.pane import STATE_MARKS, Line, ListPane, PickList, Span, line, meter, plan_ink

_SHADES = "·░▒▓█"


def _wiring(topology: Topology, device: int) -> str:
    firsts = {topology.route(device, other).links[0] for other in range(topology.devices) if other != device}
    kinds = Counter((link.kind, link.gbps) for link in sorted(firsts, key=lambda link: -link.gbps))
    return ", ".join(f"{f'{count}×' * (count > 1)}{kind} {gbps:g}" for (kind, gbps), count in kinds.items())


class Devices(ListPane):
    """Each device, and under it those of its outgoing links that have just carried something."""

    def __init__(self) -> None:
        super().__init__("Devices and links", "devices")
        self._rows: list[int | tuple[Link, float]] = []

    def show(self, scene: Scene, traffic: Traffic) -> None:
        self.scene, self.topology, self._rows = scene, traffic.topology, []
        if self.topology is None:
            return
        window_ns = max(scene.trace.extent[1] // 100, 1000)
        loads = traffic.loads(scene.moment.time_ns - window_ns, scene.moment.time_ns)
        for device in range(self.topology.devices):
            self._rows += [device, *(item for item in sorted(loads.items()) if item[0].source == f"d{device}")]
        servers = f" × {self.topology.servers}" * (self.topology.servers > 1)
        self.set_titles(f"{self.topology.server.name}{servers}", f"load over the last {duration(window_ns)}")
        self.set_count(len(self._rows))

    def _device(self, topology: Topology, device: int) -> Line:
        trace, doing = self.scene.trace, []
        for stream in (stream for stream in trace.streams.values() if stream.device == device):
            for head in trace.following(stream.id, self.scene.moment, 1):
                now, plan = state.task_state(trace, head, self.scene.moment), trace.plan_of(head)
                doing += [(now != "running", now, plan, head)] * (now in ("running", "blocked"))
        spans: list[Span] = [(f"d{device:<3}", "strong"), (f"numa {topology.numa_of(device):<2} ", "muted")]
        right = [(f" {_wiring(topology, device)} GB/s", "muted")] * (self.width > 64 and topology.devices > 1)
        if not doing:
            return Line([*spans, STATE_MARKS["idle"], (" idle", "muted")], right)
        _, now, plan, head = min(doing, key=lambda one: (one[0], one[2].kind == "wait"))
        return Line([*spans, STATE_MARKS[now], (f" {plan.title}", plan_ink(plan))], right, Go(head.id))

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


def matrix_lines(matrix: Numbers, width: int) -> Iterator[Line]:
    """Senders are rows. Sizes give way to shades as the room shrinks."""
    count, largest = len(matrix), max(int(matrix.max()), 1)
    cell = next((cell for cell in (10, 3, 2) if 4 + cell * count <= width), 1)
    every = 1 if cell > 2 else 4 if cell == 2 else 8
    header = "".join(f"{f'd{n}':>{cell}}" if cell > 2 else f"{n:<{cell * every}}" for n in range(0, count, every))
    yield line(f"to  {header}", "muted")
    for source, row in enumerate(matrix.tolist()):
        shades = [_SHADES[-(-4 * sent // largest)] for sent in row]
        texts = [size(n) if n and cell > 3 else s * min(cell, 2) if n else s for n, s in zip(row, shades, strict=True)]
        cells = [(f"{text:>{cell}}", "copy" if sent else "muted") for text, sent in zip(texts, row, strict=True)]
        yield Line([(f"d{source:<3}", "muted"), *cells])


class Collectives(PickList):
    """Its rows are made as they show."""

    header_rows = 1
    found: tuple[Aligned, ...] = ()

    def _lay_out(self) -> None:
        self.set_count(len(self.found))

    def show(self, found: list[Aligned]) -> None:
        self.found = tuple(found)
        self._lay_out()

    why_none = ""

    def render_line(self, y: int) -> Strip:
        if y == 1 and not self.found:
            return self.draw(line(self.why_none, "muted"))
        columns = f"{'time':>10}{'wait':>10}{'bus GB/s':>9}{'last':>5}"
        return super().render_line(y) if y else self.draw(Line([("collective", "muted")], [(columns, "muted")]))

    def row(self, index: int) -> Line:
        one = self.found[index]
        longest, last = max(part.dur_ns for part in one.parts), "" if one.straggler is None else f"d{one.straggler}"
        right = [
            (f"{duration(longest):>10}", ""),
            (f"{duration(one.wait_ns) if one.parts[1:] else '':>10}", "warn" if 10 * one.wait_ns > longest else ""),
            (f"{'' if one.bus_gbps is None else format(one.bus_gbps, '.1f'):>9}{last:>5}", ""),
        ]
        return Line([(one.name, "")], right, Go(None, time_ns=one.end_ns))


def rank_lines(one: Aligned, width: int) -> Iterator[Line]:
    """Aligned at their common end."""
    cells, longest = max(width - 17 - 18 * (width > 70), 4), max(*(part.dur_ns for part in one.parts), 1)
    for part in one.parts:
        total, wait = (round(ns / longest * cells) for ns in (part.dur_ns, part.wait_ns))
        known = part.dur_ns - part.wait_ns if part.transfer_ns is None else part.transfer_ns
        moving = min(max(round(known / longest * cells), 1), max(total - wait, 1))
        rest = max(total - wait - moving, 0)
        bar = [(" " * max(cells - wait - rest - moving, 0), ""), ("░" * wait, "warn"), ("·" * rest, "muted")]
        bar.append(("▒" * moving, "muted") if part.transfer_ns is None else ("█" * moving, "copy"))
        is_last = part.device == one.straggler
        right = [(f"{'last' if is_last else duration(part.wait_ns):>10}", "accent strong" if is_last else "warn")]
        right += [(f"  all {duration(part.dur_ns):>10}", "muted")] * (width > 70)
        yield Line([(f"d{part.device:<4}", "strong" * is_last), *bar], right, Go(None, time_ns=part.start_ns))
