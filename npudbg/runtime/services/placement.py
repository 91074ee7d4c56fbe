"""Places work that is not pinned to a die, and brings its data there."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, cast, get_args

import numpy as np

from npudbg._core.engine import Task
from npudbg.diagnosis.codes import Code
from npudbg.errors import NpuError
from npudbg.kernels.tensors import NUMPY_TYPES, Array, Spec
from npudbg.runtime.ops import affinity, copies, devices, events, launches, memory, streams
from npudbg.runtime.services.prefetching import FURTHEST, Prefetch, Prefetching, Transfer
from npudbg.runtime.state.host_memory import NOWHERE, Place, pageable
from npudbg.runtime.state.objects import Context, Event, Stream
from npudbg.runtime.state.process import HostThread
from npudbg.text import size

Mode = Literal["adaptive", "light", "off"]
Costs = dict[str, float]


@dataclass(frozen=True)
class Affinity:
    """How a context places its unpinned work on `devices`, which are by default all of its server.

    - adaptive: by cost, with prefetching and feedback.
    - light: where most input bytes are, with fixed prefetching.
    - off: in turn, and kernels read remote memory.

    Data is fetched `prefetch_distance` kernels ahead of its use.
    """

    mode: Mode = "adaptive"
    devices: Sequence[int] | None = None
    prefetch_distance: int = 1
    chunk_bytes: int = 4 << 20

    def __post_init__(self) -> None:
        if self.mode not in get_args(Mode) or self.prefetch_distance < 0 or self.chunk_bytes < 4096:
            why = "the mode is adaptive, light or off, the distance 0 or more, and a chunk at least 4096 bytes"
            raise NpuError(Code.INVALID_PARAM, why)


@dataclass(eq=False)
class Die:
    """A device that work is placed on, with one stream for kernels and one for prefetches."""

    number: int
    context: Context
    compute: Stream
    copy: Stream
    free_ns: int = 0
    """When its queue is expected to run empty."""
    kernel_events: list[int] = field(default_factory=list)
    """The events behind its latest kernels."""


class Copy(NamedTuple):
    place: Place
    ready: int
    """The event after which it holds the values, or 0 if it does already."""


@dataclass(eq=False)
class PlacedTensor:
    """A tensor that never changes. It is on the host until its first use, and then on one die or more."""

    spec: Spec
    on_host: Array | None = None
    copies: dict[Die, Copy] = field(default_factory=dict)
    users: dict[Stream, int] = field(default_factory=dict)
    """For each stream that uses it, how many of its tasks must be over before it can be freed."""
    ready_ns: int = 0


def _enter(me: HostThread, context: Context) -> None:
    if me.context is not context:
        devices.set_context(me, context.handle)


def _allocate(me: HostThread, spec: Spec) -> Place:
    address = memory.allocate(me, max(spec.size_bytes, 1), 0, True)
    me.cluster.observer.taken_over(me.require_context().allocations[address])  # It goes with the context.
    return Place("device", address)


def _record_event(me: HostThread, stream: Stream) -> int:
    event = events.create_internal(me, events.SYNC)
    events.record(me, event, stream.handle)
    return event


def _wait(me: HostThread, stream: Stream, event: int) -> None:
    """Make the stream wait for the event, unless there is none or it was recorded on that very stream."""
    last = me.process.handles.get(event, Event).last_record if event else None
    if last and last.stream is not stream:
        events.wait(me, stream.handle, event)


def _ready_ns(me: HostThread, tensors: Sequence[PlacedTensor]) -> int:
    return max([me.clock_ns, *(tensor.ready_ns for tensor in tensors)])


class Placer:
    """Places the work of one context. Its methods are made of operations, so they must run inside a compound call."""

    def __init__(self, me: HostThread, settings: Affinity) -> None:
        self._cluster = cluster = me.cluster
        self._home = me.require_context()
        self._mode = settings.mode
        self._launches = 0
        self._prefetching = Prefetching(cluster, settings.prefetch_distance, settings.chunk_bytes)
        server_of = cluster.topology.server_of
        home_server = server_of(self._home.device.number)
        near = [share.number for share in me.process.visible if server_of(share.device.number) == home_server]
        numbers = [me.process.share(number).number for number in dict.fromkeys(settings.devices or near)]
        self._dies = [self._open(me, number, numbers) for number in numbers]
        devices.set_context(me, self._home.handle)

    def _open(self, me: HostThread, number: int, peers: Sequence[int]) -> Die:
        is_home = number == self._home.share.number
        devices.set_context(me, self._home.handle if is_home else devices.create_context(me, number))
        for peer in set(peers) - {number}:
            devices.set_peer_access(me, peer, True)
        if self._mode != "off":
            affinity.prefer_dependents(me)
        compute = me.process.handles.get(streams.create(me, 0, 0), Stream)
        copy = me.process.handles.get(streams.create(me, 0, 0), Stream)
        context = me.require_context()
        return Die(context.device.number, context, compute, copy)

    def die(self, number: int) -> Die:
        for die in self._dies:
            if die.context.share.number == number:
                return die
        numbers = [die.context.share.number for die in self._dies]
        raise NpuError(Code.INVALID_DEVICEID, f"this context places work on {numbers}, not on {number}")

    def _nearest_holder(self, tensor: PlacedTensor, die: Die) -> Die:
        return min(tensor.copies, key=lambda source: self._prefetching.expected_ns(source.number, die.number, 1))

    def _costs(self, me: HostThread, die: Die, tensors: Sequence[PlacedTensor]) -> Costs:
        """Return what running on the die costs: moving the bytes, the die's queue, and the links' queue and latency."""
        cluster = self._cluster
        data_ns = 0.0
        communication_ns = 0.0
        for tensor in tensors:
            if not tensor.copies:
                data_ns += tensor.spec.size_bytes / cluster.chip.copies.host_link_gbps
            elif die not in tensor.copies:
                ends = self._nearest_holder(tensor, die).number, die.number
                data_ns += self._prefetching.expected_ns(*ends, tensor.spec.size_bytes)
                communication_ns += max(cluster.fabric.free_ns(*ends) - me.clock_ns, 0)
                communication_ns += cluster.topology.route(*ends).latency_ns + cluster.chip.costs.copy_latency_ns
        load_ns = max(die.free_ns - _ready_ns(me, tensors), 0) if die.compute.head() else 0
        return {"data_ns": round(data_ns), "load_ns": load_ns, "communication_ns": round(communication_ns)}

    def _choose(self, tensors: Sequence[PlacedTensor], costs: dict[Die, Costs]) -> tuple[Die, str]:
        """Return the die for a kernel on these inputs, and the reason."""
        if self._mode == "adaptive":
            return min(costs, key=lambda die: sum(costs[die].values())), "the lowest cost"
        held = {die: sum(one.spec.size_bytes for one in tensors if die in one.copies) for die in self._dies}
        if self._mode == "light" and any(held.values()):
            best = max(held, key=lambda die: held[die])
            return best, f"it holds most of the inputs, {size(held[best])}"
        return self._dies[self._launches % len(self._dies)], "its turn"

    def upload(self, me: HostThread, tensor: PlacedTensor, die: Die) -> None:
        _enter(me, die.context)
        place = _allocate(me, tensor.spec)
        count = tensor.spec.size_bytes
        copies.copy(me, place, count, pageable(cast(Array, tensor.on_host)), count, copies.ANY_KIND, None)
        tensor.copies[die] = Copy(place, 0)
        tensor.on_host = None

    def _prefetch(self, me: HostThread, tensor: PlacedTensor, die: Die) -> Transfer:
        source = self._nearest_holder(tensor, die)
        original = tensor.copies[source]
        place = _allocate(me, tensor.spec)
        _wait(me, die.copy, original.ready)
        if len(die.kernel_events) > self._prefetching.distance:
            _wait(me, die.copy, die.kernel_events[-1 - self._prefetching.distance])
        whole_bytes = tensor.spec.size_bytes
        chunks = []
        for start in range(0, whole_bytes, self._prefetching.chunk_bytes):
            dst = Place("device", (place.address or 0) + start)
            src = Place("device", (original.place.address or 0) + start)
            count = min(self._prefetching.chunk_bytes, whole_bytes - start)
            copies.copy(me, dst, count, src, count, copies.ANY_KIND, die.copy.handle)
            chunks.append(cast(Task, die.copy.tail()))
        tensor.copies[die] = Copy(place, _record_event(me, die.copy))
        tensor.users[die.copy] = die.copy.submitted
        return Transfer(source.number, die.number, whole_bytes, chunks)

    def _bring(self, me: HostThread, tensors: Sequence[PlacedTensor], die: Die) -> list[Transfer]:
        """Upload the tensors that are on the host, and prefetch those that are only on other dies."""
        for tensor in tensors:
            if not tensor.copies:
                self.upload(me, tensor, die)
        if self._mode == "off":
            return []
        return [self._prefetch(me, tensor, die) for tensor in tensors if die not in tensor.copies]

    def launch(
        self, me: HostThread, request: launches.Request, inputs: Sequence[PlacedTensor | None], pinned: int | None
    ) -> list[PlacedTensor]:
        """Queue the kernel on the die that suits it, or on the `pinned` one, and return its outputs."""
        tensors = list(dict.fromkeys(filter(None, inputs)))
        self._prefetching.learn()
        costs = {die: self._costs(me, die, tensors) for die in self._dies}
        die, reason = self._choose(tensors, costs) if pinned is None else (self.die(pinned), "it was pinned there")
        self._launches += 1
        _enter(me, die.context)
        duration_ns = launches.plan(self._cluster, request, die.compute.saturates).cost.duration_ns
        before = next((task for task in reversed(die.compute.unfinished()) if task.launch.is_kernel), None)

        transfers = self._bring(me, tensors, die)
        used = {one: one.copies.get(die) or one.copies[self._nearest_holder(one, die)] for one in tensors}
        for event in dict.fromkeys(copy.ready for copy in used.values()):
            _wait(me, die.compute, event)
        targets = [_allocate(me, spec) for spec in request.outputs]
        places = [used[tensor].place if tensor else NOWHERE for tensor in inputs]
        launches.launch(me, die.compute.handle, request, places + targets)
        task = cast(Task, die.compute.tail())
        candidates = {f"device {other.number}": terms for other, terms in costs.items()}
        affinity.record_decision(self._cluster, task.id, "placement", f"device {die.number}", reason, candidates)

        done = _record_event(me, die.compute)
        die.kernel_events = [*die.kernel_events[-max(self._prefetching.distance, FURTHEST) :], done]
        delay_ns = max(costs[die]["load_ns"], costs[die]["data_ns"] + costs[die]["communication_ns"])
        die.free_ns = round(_ready_ns(me, tensors) + delay_ns) + duration_ns
        if self._mode == "adaptive":
            self._prefetching.pending += [Prefetch(transfer, task, before) for transfer in transfers if transfer.chunks]
        pairs = zip(request.outputs, targets, strict=True)
        results = [PlacedTensor(spec, copies={die: Copy(place, done)}, ready_ns=die.free_ns) for spec, place in pairs]
        for tensor in tensors + results:
            tensor.users[die.compute] = die.compute.submitted
        return results

    def download(self, me: HostThread, tensor: PlacedTensor) -> Array:
        if tensor.on_host is not None:
            return tensor.on_host.copy()
        die, copy = next(iter(tensor.copies.items()))
        array = np.zeros(tensor.spec.shape, NUMPY_TYPES[tensor.spec.dtype])
        _enter(me, die.context)
        if copy.ready:
            events.synchronize(me, copy.ready, -1)
        copies.copy(me, pageable(array), array.nbytes, copy.place, array.nbytes, copies.ANY_KIND, None)
        return array

    def free(self, me: HostThread, tensor: PlacedTensor) -> None:
        for stream, count in tensor.users.items():
            streams.reach(me, stream.id, count)
        for die, copy in tensor.copies.items():
            if die.context.alive:
                memory.free(me, copy.place)
        tensor.copies.clear()

    def synchronize(self, me: HostThread, timeout_ms: int) -> None:
        for die in self._dies:
            streams.synchronize(me, die.compute.handle, timeout_ms)

    def close(self, me: HostThread) -> None:
        for die in self._dies:
            for stream in (die.compute, die.copy):
                streams.reach(me, stream.id, stream.submitted)
        for die in self._dies:
            if die.context is not self._home:
                devices.destroy_context(me, die.context.handle, True)
