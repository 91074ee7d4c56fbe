"""Reads PyTorch's and torch_npu's memory snapshots: pickles with the final state of each device and a history."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from npudbg._core.pickles import RefusedPickle, loads
from npudbg.formats.builder import Builder
from npudbg.formats.files import Source
from npudbg.formats.runs import Run
from npudbg.formats.snapshot_history import ACTIONS, DeviceHistory, Entry, SnapshotContext, number_in

_NPU_PADDING_BYTES = 32
"""torch_npu adds this to every request, and PyTorch on CUDA adds nothing."""
_LATEST_NS = 1 << 62


@contextmanager
def _blaming(source: Source) -> Iterator[None]:
    """Turn the errors that a value of the wrong type causes into a message, since a pickle can hold anything."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, AssertionError, OverflowError) as error:
        problem = error if type(error) is ValueError else f"{type(error).__name__}: {error}"
        raise source.refuse(f"is a damaged memory snapshot ({problem})") from None


def _padding_bytes(snapshot: Entry) -> int:
    if "PYTORCH_CUDA_ALLOC_CONF" in (snapshot.get("allocator_settings") or ()):
        return 0
    for segment in snapshot["segments"]:
        for block in segment["blocks"]:
            has_request = block["state"] != "inactive" and "requested_size" in block
            if has_request and block["size"] - block["requested_size"] < _NPU_PADDING_BYTES:
                return 0
    return _NPU_PADDING_BYTES


def _load(source: Source) -> Entry:
    data = source.whole()
    try:
        snapshot = loads(data)
    except RefusedPickle as error:
        raise source.refuse(f"is a pickle that {error}", "A memory snapshot holds only plain data") from None
    if isinstance(snapshot, list) and snapshot:  # Older releases wrote only the segments.
        snapshot = {"segments": snapshot}
    if not isinstance(snapshot, dict) or "segments" not in snapshot:
        raise source.refuse("is a pickle, but no memory snapshot", "Make one with torch.npu.memory._dump_snapshot")
    # A pickle can refer to one long list many times, which would cost far more than the file's size suggests.
    lists = [*(snapshot.get("device_traces") or []), *(segment["blocks"] for segment in snapshot["segments"])]
    if sum(len(entries) + 1 for entries in lists) > len(data):
        raise ValueError("it lists more events and blocks than it has bytes")
    return snapshot


def read_snapshot(builder: Builder, run: Run, source: Source) -> list[DeviceHistory]:
    """Return the history of each device in the snapshot, wound back to its start."""
    with _blaming(source):
        snapshot = _load(source)
        if snapshot.get("source") == "simulated":
            builder.facts["source"] = "simulated"
        segments = snapshot["segments"]
        traces = dict(enumerate(snapshot.get("device_traces") or []))
        actions = Counter(event["action"] for trace in traces.values() for event in trace)
        for action, count in actions.items():
            builder.note(source, "read" if action in ACTIONS else "left out", f"{action} events", count)
        is_expandable = "segment_map" in actions or any(segment.get("is_expandable") for segment in segments)
        context = SnapshotContext(builder, source, _padding_bytes(snapshot), is_expandable)
        devices = {number_in(segment, "device", 0) for segment in segments}
        devices |= {device for device, trace in traces.items() if trace}
        histories = []
        for device in sorted(devices):
            own_segments = [segment for segment in segments if segment.get("device", 0) == device]
            events = [event for event in traces.get(device, ()) if event["action"] in ACTIONS]
            histories.append(DeviceHistory(context, builder.device(run, device), own_segments, events))
        return histories


def write_histories(builder: Builder, histories: list[DeviceHistory]) -> None:
    """Play the events of all devices in the order of time. Where the snapshots have no times, events are numbered."""
    with _blaming(histories[0].context.source):
        events = [(history, index) for history in histories for index in range(len(history.events))]
        has_times = bool(events) and all("time_us" in history.events[index] for history, index in events)
        builder.memory_has_times = has_times
        times: list[int] = []
        for history, index in events:
            time_ns = number_in(history.events[index], "time_us") * 1000 if has_times else len(times) + 1
            if index > 0:  # A device's events keep their order even if its clock jumps back.
                time_ns = max(time_ns, times[-1])
            times.append(min(time_ns, _LATEST_NS))
        start_ns = max(min(times, default=1) - 1, 0)
        for history in histories:
            history.begin(start_ns)
        for position in sorted(range(len(events)), key=times.__getitem__):
            history, index = events[position]
            history.apply(index, times[position])
