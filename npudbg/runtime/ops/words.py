"""Tasks that write a 64-bit word of device memory, and tasks that hold their stream until one has a value."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import cast

import numpy as np

from npudbg._core.clocks import Clock
from npudbg._core.engine import Action, Flag, Status, Task
from npudbg.diagnosis.codes import Code
from npudbg.errors import NpuError
from npudbg.kernels.tensors import Array
from npudbg.runtime.device.execution import executor_of
from npudbg.runtime.device.plans import Plans, control_work
from npudbg.runtime.ops import copies, streams
from npudbg.runtime.ops.recorded import operation
from npudbg.runtime.state.cluster import Cluster
from npudbg.runtime.state.host_memory import Place
from npudbg.runtime.state.process import HostThread
from npudbg.runtime.state.work import work_of

_WORD_BYTES = 8
_ALL_BITS = (1 << 64) - 1
_CONDITIONS: list[tuple[str, Callable[[int, int], object]]] = [
    (">=", lambda word, value: word >= value),
    ("==", lambda word, value: word == value),
    ("and", lambda word, value: word & value),
    ("nor", lambda word, value: ~(word | value) & _ALL_BITS),
]
"""The conditions of a wait, in the order of their flags."""


@dataclass
class _Word:
    """A word that a task has waited for or written."""

    memory: memoryview
    writer_id: int = -1
    seen: Clock | None = None
    """What is known to be over once its latest writer is."""
    waits: list[tuple[Task, Callable[[int], object]]] = field(default_factory=list)


class _Words(dict[int, _Word]):
    """A cluster's words, by address."""


def number_at(me: HostThread, place: Place, size_bytes: int) -> memoryview:
    """Return the bytes of a number in device memory, which a task reads when it runs."""
    device = me.cluster.device_at(place.address or 0) if place.space == "device" else None
    if device is None or device.memory.first_unmapped(place.address or 0, size_bytes) is not None:
        code = Code.INVALID_PARAM if place.is_null else Code.PARAM_INVALID
        raise NpuError(code, f"the pointer does not lead to {size_bytes} bytes of device memory")
    return device.memory.view(place.address or 0, size_bytes)


def _word_at(me: HostThread, place: Place) -> _Word:
    memory = number_at(me, place, _WORD_BYTES)
    executor_of(me.cluster).after_write = partial(_after_write, me.cluster)
    return me.cluster.part(_Words).setdefault(place.address or 0, _Word(memory))


def _release_waits(cluster: Cluster, word: _Word) -> None:
    value = int.from_bytes(word.memory, "little")
    waits = word.waits
    word.waits = []
    for task, is_met in waits:
        if task.status == Status.PENDING and (task.cancelled or is_met(value)):
            cluster.engine.set_flag(cast(Flag, task.flag), word.writer_id, word.seen)
        elif task.status == Status.PENDING:
            word.waits.append((task, is_met))


def _after_write(cluster: Cluster, task: Task) -> None:
    written = [(one.address or 0, one.size_bytes) for one in work_of(task).outputs if one.space == "device"]
    for address, word in cluster.part(_Words).items():
        if any(start < address + _WORD_BYTES and address < start + size for start, size in written):
            word.writer_id = task.id
            word.seen = task.stamp()
            _release_waits(cluster, word)


@operation("words.write")
def write(me: HostThread, place: Place, value: int, stream_handle: int) -> None:
    word = _word_at(me, place)
    stream = streams.find(me, stream_handle)
    executor = executor_of(me.cluster)
    data = value.to_bytes(_WORD_BYTES, "little")

    def put_value(_: Task, outputs: list[Array]) -> None:
        outputs[0][:] = np.frombuffer(data, np.uint8)

    def end(task: Task) -> None:
        if me.cluster.options.timing_only:  # Even a run with no values needs this one, for its waits.
            word.memory[:] = data
        executor.take_effect(task)
        task.launch.idle_at = -1

    work = copies.fill_work(me, stream, "control", f"write value {value}", place, _WORD_BYTES, 0)
    work.change_outputs = put_value
    work.on_end = end
    streams.submit(me, stream, work)


@operation("words.wait")
def wait(me: HostThread, place: Place, value: int, condition: int, stream_handle: int) -> None:
    if condition >= len(_CONDITIONS):
        raise NpuError(Code.PARAM_INVALID, f"{condition} is no flag of a wait for a value")
    word = _word_at(me, place)
    stream = streams.find(me, stream_handle)
    sign, holds = _CONDITIONS[condition]

    def arrive(task: Task) -> None:
        word.waits.append((task, lambda found: holds(found, value)))
        _release_waits(me.cluster, word)

    name = f"wait for value {sign} {value}"
    launches = me.cluster.part(Plans).launches
    if (name, place.address) not in launches:
        work = launches[name, place.address] = control_work(stream.context.share, "wait", name, Action.WAIT)
        work.on_start = arrive
    streams.submit(me, stream, launches[name, place.address], Flag(), me.process.wait_limit_ns)
