"""Which lanes the timeline has, in what order, and how many rows each gets.

Devices come first, each with its busiest stream on top. The host's threads follow as one group.
"""

from dataclasses import dataclass
from typing import NamedTuple

from npudbg.analysis import timeline
from npudbg.analysis.structure import Structure
from npudbg.chips.engines import ENGINES
from npudbg.trace.queries import lanes as queries
from npudbg.trace.reader import Trace
from npudbg.trace.rows import END, REQUESTS_THREAD, Thread

_MOST_SPAN_ROWS = 4
_MOST_REQUEST_ROWS = 16
_MOST_MODULE_ROWS = 3
_TALLEST = 3


class Lane(NamedTuple):
    kind: str
    """steps, phases, modules, executions or stream, whose key is a stream's id; device (all its streams in one lane),
    collectives, engine or memory, whose key is a device; host or spans, whose key is a thread's id; or hosts (all
    threads)."""
    key: int
    label: str
    depth: int = 0
    """The level of the modules or spans that it shows."""
    rows: int = 1
    has_gap: bool = False
    """Whether an empty row follows, in which arrows can run."""
    is_optional: bool = False
    most_rows: int = 1
    engine: str = ""
    """The kind of DVPP engine whose tasks it shows."""


@dataclass(frozen=True)
class Folds:
    open_device: int | None
    """The only device whose streams show one by one, or None if all do."""
    hosts_are_open: bool


def _busy_ns(trace: Trace, stream_id: int) -> int:
    last = trace.first_from(END, False, stream_id=stream_id)
    return (last.busy_ns or 0) if last else 0


def _is_host_copies(trace: Trace, stream_id: int) -> bool:
    """Say whether a stream holds a thread's synchronous copies, which are the host's own work."""
    return trace.stream(stream_id).number is None and not trace.is_imported


def streams_by_work(trace: Trace) -> list[int]:
    """Return the ids of the streams, device by device, the busiest device and its busiest stream first."""
    busy_ns = {}
    device_ns: dict[int, int] = {}
    for stream in trace.streams.values():
        busy_ns[stream.id] = -1 if _is_host_copies(trace, stream.id) else _busy_ns(trace, stream.id)
        device_ns[stream.device] = device_ns.get(stream.device, 0) + max(busy_ns[stream.id], 0)
    # Ranks that do the same work differ by chance, so devices keep their order unless they differ by a tenth.
    tenth_ns = max(max(device_ns.values(), default=0) // 10, 1)

    def rank(stream_id: int) -> tuple[int, int, int]:
        device = trace.stream(stream_id).device
        return -round(device_ns[device] / tenth_ns), device, -busy_ns[stream_id]

    return sorted(trace.streams, key=rank)


def _scope_lanes(trace: Trace, structure: Structure, stream_id: int, prefix: str) -> list[Lane]:
    """Return the lanes that say which step, phase and module a stream's tasks belong to."""
    lanes = []
    if structure.steps and not timeline.has_executions(trace, stream_id):
        lanes.append(Lane("steps", stream_id, f"{prefix}step"))
    if structure.has_phases:
        lanes.append(Lane("phases", stream_id, "phase"))
    for index, level in enumerate(structure.telling_levels[:_MOST_MODULE_ROWS]):
        lanes.append(Lane("modules", stream_id, "" if index else "module", level, is_optional=index > 0))
    return lanes


def _computes(trace: Trace, stream_id: int) -> bool:
    """Say whether a stream is more than a profile's lane of collectives."""
    last = trace.first_from(END, False, stream_id=stream_id)
    return not trace.is_imported or last is None or trace.plan_of(last).kind != "collective"


def _engine_lanes(trace: Trace, device: int, prefix: str) -> list[Lane]:
    """Return a lane for each kind of DVPP engine that the run used."""
    resources = queries.resources_in_use(trace)
    return [
        Lane("engine", device, f"{prefix}{engine.upper()}", is_optional=True, engine=engine)
        for engine in ENGINES
        if engine in resources
    ]


def _device_lanes(trace: Trace, structure: Structure, device: int, stream_ids: list[int]) -> list[Lane]:
    prefix = f"d{device} " if any(trace.devices) else ""
    if trace.is_a_job and (rank := queries.rank_of_device(trace, device)) is not None:
        prefix = f"r{rank} "
    lanes = []
    for stream_id in stream_ids:
        if timeline.has_executions(trace, stream_id):
            lanes.append(Lane("executions", stream_id, "model"))
        if stream_id == stream_ids[0]:
            main_id = next((one for one in stream_ids if _computes(trace, one)), stream_id)
            lanes += _scope_lanes(trace, structure, main_id, prefix)
        is_minor = not _busy_ns(trace, stream_id) or (_is_host_copies(trace, stream_id) and stream_id != stream_ids[0])
        lanes.append(
            Lane(
                "stream", stream_id, trace.stream_name(stream_id, is_short=True), most_rows=1 if is_minor else _TALLEST
            )
        )
    lanes += _engine_lanes(trace, device, prefix)
    if trace.is_imported and device in queries.devices_with_whole_collectives(trace):
        lanes.append(Lane("collectives", device, f"{prefix}collectives", most_rows=2))
    if "memory_clock" not in trace.meta and device in queries.devices_with_pools(trace):
        lanes.append(Lane("memory", device, f"{prefix}memory", most_rows=_TALLEST))
    return lanes


def _folded_lane(trace: Trace, device: int) -> Lane:
    rank = queries.rank_of_device(trace, device)
    name = f"device {device}" if rank is None else f"rank {rank}"
    return Lane("device", device, f"▸ {name}", most_rows=2)


def _host_label(trace: Trace, thread: Thread) -> str:
    if not trace.is_a_job:
        return "host" if thread.id == 0 else thread.name.removeprefix("Thread ")
    name = "host" if thread.name == "MainThread" else thread.name.removeprefix("Thread ")
    return f"{trace.process(thread.process_id).tag} {name}"


def _host_lanes(trace: Trace, are_open: bool) -> list[Lane]:
    requests: list[Lane] = []
    hosts = []
    for thread in sorted(trace.threads.values(), key=lambda thread: (thread.process_id, thread.id)):
        depths = timeline.span_depths(trace, thread.id)
        if thread.name == REQUESTS_THREAD:
            for depth in range(min(depths, _MOST_REQUEST_ROWS)):
                requests.append(Lane("spans", thread.id, "" if depth else "requests", depth))
            continue
        hosts.append(Lane("host", thread.id, _host_label(trace, thread)))
        hosts += [Lane("spans", thread.id, "", depth) for depth in range(min(depths, _MOST_SPAN_ROWS))]
    if len(hosts) < 2:
        return requests + hosts
    threads = sum(lane.kind == "host" for lane in hosts)
    name = "host" if threads == 1 else f"host ×{threads}"
    if are_open:
        return [*requests, hosts[0]._replace(label=f"▾ {hosts[0].label}"), *hosts[1:]]
    return [*requests, Lane("hosts", 0, f"▸ {name}")]


def lanes_of(trace: Trace, structure: Structure, stream_ids: list[int], folds: Folds) -> list[Lane]:
    """Return the lanes from top to bottom. `stream_ids` gives the order of the streams."""
    by_device: dict[int, list[int]] = {}
    for stream_id in stream_ids:
        by_device.setdefault(trace.stream(stream_id).device, []).append(stream_id)
    if not by_device and "memory_clock" not in trace.meta:
        by_device = {device: [] for device in queries.devices_with_pools(trace)}
    lanes = []
    for device, own in by_device.items():
        if folds.open_device in (None, device):
            lanes += _device_lanes(trace, structure, device, own)
        else:
            lanes.append(_folded_lane(trace, device))
    return lanes + _host_lanes(trace, folds.hosts_are_open)


def rows_of(lanes: list[Lane]) -> int:
    return sum(lane.rows + 1 if lane.has_gap else lane.rows for lane in lanes)


def stretched(lanes: list[Lane], rows: int) -> list[Lane]:
    """Fit lanes into some rows. Too few drop the optional lanes; spare ones make gaps, and then taller lanes."""
    lanes = list(lanes)
    while len(lanes) > rows and (optional := [lane for lane in lanes if lane.is_optional]):
        lanes.remove(optional[-1])
    gapped = [lane._replace(has_gap=lane.kind in ("stream", "device", "collectives")) for lane in lanes]
    if rows_of(gapped) <= rows:
        lanes = gapped
    for height in range(2, _TALLEST + 1):
        for index, lane in enumerate(lanes):
            if lane.most_rows >= height and rows_of(lanes) < rows:
                lanes[index] = lane._replace(rows=height)
    return lanes
