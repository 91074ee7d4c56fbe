"""Queues the tasks of DVPP, and checks the buffers that they are given."""

from collections.abc import Sequence
from typing import NamedTuple

from npudbg._core.engine import Task
from npudbg.diagnosis.codes import Code
from npudbg.errors import NpuError
from npudbg.frontends.acl.media.base import ADDRESS_MULTIPLE
from npudbg.kernels.media.layouts import Layout
from npudbg.kernels.media.rules import Refusal, WrongMemory
from npudbg.kernels.operator import Foreign
from npudbg.kernels.tensors import Spec
from npudbg.runtime.ops import launches, memory, streams
from npudbg.runtime.state.findings import at
from npudbg.runtime.state.host_memory import NOWHERE, Place
from npudbg.runtime.state.objects import Allocation
from npudbg.runtime.state.process import HostThread
from npudbg.runtime.state.work import Work

_RAW = "bytes"
"""The format of an operand that is neither a picture nor a file."""

Given = tuple[Spec, Place]
"""An operand of a task."""


class Buffer(NamedTuple):
    """Memory that a call names, with the size that the program says it has."""

    what: str
    place: Place
    size_bytes: int
    allocation: Allocation | None

    @classmethod
    def at(cls, me: HostThread, what: str, pointer: int, size_bytes: int) -> "Buffer":
        if pointer == 0 or size_bytes == 0:
            raise NpuError(Code.INVALID_PARAM, f"the {what} is a null pointer, or its size is 0")
        place = me.process.locate(pointer)
        share = me.process.share_at(place)
        return cls(what, place, size_bytes, share.device.allocation_at(place.address or 0) if share else None)

    def check(self, layout: Layout | None = None) -> None:
        """Refuse memory that an engine cannot use, or that is too small for a picture.

        Memory that has been freed is left to the checks of lifetimes, as for any task.
        """
        allocation = self.allocation
        advice = "Allocate it with dvpp_malloc, or acldvppMalloc in C. DVPP reaches no other memory."
        if self.place.space != "device":
            raise WrongMemory(f"its {self.what} is in {self.place.space} host memory", advice)
        if allocation and allocation.pool != "dvpp":
            raise WrongMemory(f"its {self.what} is from rt.malloc, at {at(allocation.alloc_stack_id)}", advice)
        if (self.place.address or 0) % ADDRESS_MULTIPLE:
            why = f"its {self.what} starts at {self.place.address:#x}, which is no multiple of {ADDRESS_MULTIPLE}"
            raise WrongMemory(why, f"Round each offset into a buffer up to a multiple of {ADDRESS_MULTIPLE}.")
        if layout is None or layout.size_bytes <= min(self.size_bytes, self._room):
            return
        if allocation and self._room < layout.size_bytes <= self.size_bytes:
            has = f"the buffer from {at(allocation.alloc_stack_id)} has {self._room:,}"
        else:
            has = f"the size of its descriptor is {self.size_bytes:,}"
        raise Refusal(
            f"its {self.what} is {layout}, which takes {layout.size_bytes:,} bytes, but {has}",
            f"Compute the size from the strides, not from the width and height: allocate and declare "
            f"{layout.size_bytes:,} bytes.",
        )

    @property
    def _room(self) -> int:
        """The bytes from here to the end of its allocation, or its own size if it has none."""
        return self.allocation.end - (self.place.address or 0) if self.allocation else self.size_bytes

    def holding(self, layout: Layout) -> Given:
        return layout.spec, self.place

    def filled_with(self, me: HostThread, layout: Layout, is_pasted: bool = False) -> Given:
        """Return it as an output. Programs go on to read all of it, so what is not written counts as padding."""
        start = self.place.address or 0
        stop = start + min(self.size_bytes, self._room)
        me.cluster.observer.range_left_as_padding(start if is_pasted else start + layout.size_bytes, stop)
        return self.holding(layout)

    def coded(self, kind: str) -> Given:
        return Spec("uint8", (self.size_bytes,), kind), self.place

    @property
    def raw(self) -> Given:
        """As much of it as is there, for a task that fails for another reason than its addresses."""
        if self.allocation is None:
            return Spec("uint8", (0,), _RAW), NOWHERE
        return Spec("uint8", (min(self.size_bytes, self._room),), _RAW), self.place


def queue(
    me: HostThread,
    stream_handle: int,
    op_type: str,
    inputs: Sequence[Given],
    output: Given,
    foreign: Foreign | None = None,
    **attrs: object,
) -> Task | None:
    """Queue a task, and return it unless a graph has captured it."""
    specs = tuple(spec for spec, _ in inputs)
    request = launches.Request(op_type, specs, (output[0],), tuple(sorted(attrs.items())), foreign)
    launches.launch(me, stream_handle, request, [place for _, place in (*inputs, output)])
    stream = streams.find(me, stream_handle)
    return None if stream.capture else stream.tail()


def queue_failure(
    me: HostThread, stream_handle: int, op_type: str, source: Buffer, target: Buffer, refusal: Refusal
) -> Task | None:
    """Queue a task that its engine refuses. As on a card, the call succeeds, and the next sync has the code."""
    why = me.cluster.findings.rendered(str(refusal))
    inputs = [source.raw, target.raw] if op_type == "VpcPaste" else [source.raw]
    if me.cluster.options.timing_only and not isinstance(refusal, WrongMemory):  # A decoded size may be unknown.
        return queue(me, stream_handle, op_type, inputs, target.raw)
    return queue(me, stream_handle, op_type, inputs, target.raw, refusal=why, advice=refusal.advice)


def bytes_now(me: HostThread, place: Place, size_bytes: int) -> bytes:
    """Return what a buffer holds, or nothing if it cannot be read."""
    try:
        return bytes(memory.peek(me, place, size_bytes) if place.space == "device" else place.source_bytes(size_bytes))
    except NpuError:
        return b""


def _queued_copy_into(me: HostThread, address: int, before_id: int) -> Task | None:
    """Return the last unfinished copy that will write the address, among those that were queued before that id."""
    copies = []
    for stream in me.cluster.streams.values():
        for task in stream.unfinished():
            work = task.launch
            if isinstance(work, Work) and work.plan.recipe.kind == "copy" and task.id < before_id:
                target = work.outputs[0]
                if target.space == "device" and 0 <= address - (target.address or 0) < target.size_bytes:
                    copies.append(task)
    return max(copies, key=lambda task: task.id, default=None)


def bytes_to_come(me: HostThread, place: Place, size_bytes: int, before_id: int = 1 << 62) -> bytes:
    """Return what a buffer will hold once the copies that are queued have run.

    A task's operands are fixed at its launch, but the size of a decoded picture is in its file.
    """
    task = _queued_copy_into(me, place.address or 0, before_id) if place.space == "device" else None
    if task is None or not isinstance(task.launch, Work) or (source := task.launch.inputs[0]) is None:
        return bytes_now(me, place, size_bytes)
    offset = (place.address or 0) - (task.launch.outputs[0].address or 0)
    origin = Place("device", source.address) if source.space == "device" else task.payload[0]
    copied = bytes_to_come(me, origin, source.size_bytes, task.id)[offset : offset + size_bytes]
    return copied + bytes_now(me, place, size_bytes)[len(copied) :]
