"""Places work that is not pinned to a die, and brings its data there."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, cast, get_args

import numpy as np

from npudbg._core.engine import Status, Task
from npudbg.diagnosis.codes import Code
from npudbg.errors import NpuError
from npudbg.kernels.tensors import NUMPY_TYPES, Array, Spec
from npudbg.runtime.ops import affinity, copies, devices, events, launches, memory, streams
from npudbg.runtime.state.host_memory import NOWHERE, Place, pageable
from npudbg.runtime.state.objects import Context, Event, Stream
from npudbg.runtime.state.process import HostThread
from npudbg.text import size

Mode = Literal["adaptive", "light", "off"]
_LEARNING_RATE = 0.5
_FURTHEST, _LARGEST_CHUNK = 8, 256 << 20


@dataclass(frozen=True)
class Affinity:
    """How a context places its unpinned work on `devices`, which are by default all of its server.

    adaptive: by cost, with prefetching and feedback. light: where most input bytes are, with fixed prefetching.
    off: in turn, and kernels read remote memory. Data is fetched `prefetch_distance` kernels ahead of its use.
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
    number: int
    context: Context
    compute: Stream
    copy: Stream
    free_ns: int = 0
    """When its queue is expected to run empty."""
    after: list[int] = field(default_factory=list)
    """The events behind its latest kernels."""


class Copy(NamedTuple):
    place: Place
    ready: int
    """The event after which it holds the values; 0 if it does already."""


@dataclass(eq=False)
class Datum:
    spec: Spec
    on_host: Array | None = None
    copies: dict[Die, Copy] = field(default_factory=dict)
    users: dict[Stream, int] = field(default_factory=dict)
    ready_ns: int = 0


class _Fetch(NamedTuple):
    source: int
    target: int
    size_bytes: int
    chunks: list[Task]
    user: Task
    before: Task | None
    """The kernel before the user on that die."""


class Placer:
    """Its methods are made of operations, so they must run inside a compound call."""

    def __init__(self, me: HostThread, settings: Affinity) -> None:
        home, topology = me.require_context(), me.cluster.topology
        near = [n for n in range(topology.devices) if topology.server_of(n) == topology.server_of(home.device.number)]
        numbers = [me.cluster.device(n).number for n in dict.fromkeys(settings.devices or near)]
        self._cluster, self._home, self.mode, self._turn = me.cluster, home, settings.mode, 0
        self.distance, self.chunk_bytes = settings.prefetch_distance, settings.chunk_bytes
        self.weights: dict[tuple[int, int], float] = {}
        """Observed over expected time of a transfer, by source and target."""
        self._fetches: list[_Fetch] = []
        self.dies = [self._open(me, number, numbers) for number in numbers]
        devices.set_context(me, home.handle)

    def _open(self, me: HostThread, number: int, peers: Sequence[int]) -> Die:
        is_home = number == self._home.device.number
        devices.set_context(me, self._home.handle if is_home else devices.create_context(me, number))
        for peer in set(peers) - {number}:
            devices.set_peer_access(me, peer, True)
        if self.mode != "off":
            affinity.prefer_dependents(me)
        compute, copy = (me.process.handles.get(streams.create(me, 0, 0), Stream) for _ in range(2))
        return Die(number, me.require_context(), compute, copy)

    def _enter(self, me: HostThread, context: Context) -> None:
        if me.context is not context:
            devices.set_context(me, context.handle)

    def _transfer_ns(self, source: Die, target: Die, size_bytes: int) -> float:
        route = self._cluster.topology.route(source.number, target.number)
        return size_bytes / route.gbps * self.weights.get((source.number, target.number), 1)

    def _source(self, datum: Datum, die: Die) -> Die:
        return min(datum.copies, key=lambda source: self._transfer_ns(source, die, 1))

    def _costs(self, me: HostThread, die: Die, data: Sequence[Datum]) -> dict[str, float]:
        """Data: bytes times distance. Load: the die's queue. Communication: the links' queue and latency."""
        moving, talking = 0.0, 0.0
        for datum in (datum for datum in data if die not in datum.copies):
            if not datum.copies:
                moving += datum.spec.size_bytes / me.cluster.chip.copies.host_link_gbps
                continue
            source = self._source(datum, die)
            moving += self._transfer_ns(source, die, datum.spec.size_bytes)
            talking += max(me.cluster.fabric.free_ns(source.number, die.number) - me.clock_ns, 0)
            talking += (
                me.cluster.topology.route(source.number, die.number).latency_ns + me.cluster.chip.costs.copy_latency_ns
            )
        starts_ns = max(me.clock_ns, *(datum.ready_ns for datum in data), 0)
        load_ns = max(die.free_ns - starts_ns, 0) if die.compute.head() else 0
        return {"data_ns": round(moving), "load_ns": load_ns, "communication_ns": round(talking)}

    def _choose(self, me: HostThread, data: Sequence[Datum]) -> tuple[Die, str, dict[Die, dict[str, float]]]:
        costs, self._turn = {die: self._costs(me, die, data) for die in self.dies}, self._turn + 1
        if self.mode == "adaptive":
            return min(costs, key=lambda die: sum(costs[die].values())), "the lowest cost", costs
        held = {die: sum(datum.spec.size_bytes for datum in data if die in datum.copies) for die in self.dies}
        if self.mode == "light" and any(held.values()):
            best = max(held, key=lambda die: held[die])
            return best, f"it holds most of the inputs, {size(held[best])}", costs
        return self.dies[(self._turn - 1) % len(self.dies)], "its turn", costs

    def _learn(self, me: HostThread) -> None:
        """From the prefetches whose kernels have run."""
        finished = [fetch for fetch in self._fetches if fetch.user.status != Status.PENDING]
        self._fetches = [fetch for fetch in self._fetches if fetch.user.status == Status.PENDING]
        for source, target, size_bytes, chunks, user, before in finished:
            if user.status != Status.OK:
                continue
            route, taken_ns = me.cluster.topology.route(source, target), sum(t.end_ns - t.start_ns for t in chunks)
            fixed_ns = len(chunks) * (route.latency_ns + me.cluster.chip.costs.copy_latency_ns)
            old = self.weights.get((source, target), 1), self.distance, self.chunk_bytes
            seen = max(taken_ns - fixed_ns, 1) / max(size_bytes / route.gbps, 1)
            self.weights[source, target] = self.weights[target, source] = old[0] + _LEARNING_RATE * (seen - old[0])
            was_held_back = before is not None and chunks[0].submit_ns + before.stream.latency_ns < chunks[0].ready_ns
            if before and was_held_back and chunks[-1].end_ns > before.end_ns:
                self.distance = max(min(self.distance + 1, _FURTHEST), self.distance)
            if chunks[1:] and fixed_ns > taken_ns / 10 and size_bytes > self.chunk_bytes:
                self.chunk_bytes = max(min(2 * self.chunk_bytes, _LARGEST_CHUNK), self.chunk_bytes)
            new = self.weights[source, target], self.distance, self.chunk_bytes
            if abs(new[0] - old[0]) > old[0] / 10 or new[1:] != old[1:]:
                terms = [dict(zip(("weight", "prefetch_distance", "chunk_bytes"), v, strict=True)) for v in (old, new)]
                reason = f"the prefetch from device {source} to {target} took {seen:.1f} times its link's time"
                affinity.record_decision(
                    me.cluster, chunks[-1].id, "feedback", "after", reason, {"before": terms[0], "after": terms[1]}
                )

    def _allocate(self, me: HostThread, spec: Spec) -> Place:
        address = memory.allocate(me, max(spec.size_bytes, 1), 0, True)
        me.cluster.observer.taken_over(me.require_context().allocations[address])  # It goes with the context.
        return Place("device", address)

    def _mark(self, me: HostThread, stream: Stream) -> int:
        event = events.create(me, "ex", events.SYNC)
        me.cluster.observer.taken_over(me.process.handles.get(event, Event))
        events.record(me, event, stream.handle)
        return event

    def _wait(self, me: HostThread, stream: Stream, event: int) -> None:
        last = me.process.handles.get(event, Event).last_record if event else None
        if last and last.stream is not stream:
            events.wait(me, stream.handle, event)

    def upload(self, me: HostThread, datum: Datum, die: Die) -> None:
        self._enter(me, die.context)
        place, count = self._allocate(me, datum.spec), datum.spec.size_bytes
        copies.copy(me, place, count, pageable(cast(Array, datum.on_host)), count, copies.ANY_KIND, None)
        datum.copies[die], datum.on_host = Copy(place, 0), None

    def _prefetch(self, me: HostThread, datum: Datum, die: Die) -> tuple[int, int, int, list[Task]]:
        source, place, whole = self._source(datum, die), self._allocate(me, datum.spec), datum.spec.size_bytes
        self._wait(me, die.copy, datum.copies[source].ready)
        self._wait(me, die.copy, die.after[-1 - self.distance] if len(die.after) > self.distance else 0)
        chunks = []
        for start in range(0, whole, self.chunk_bytes):
            to, from_ = (Place("device", (one.address or 0) + start) for one in (place, datum.copies[source].place))
            count = min(self.chunk_bytes, whole - start)
            copies.copy(me, to, count, from_, count, copies.ANY_KIND, die.copy.handle)
            chunks.append(cast(Task, die.copy.tail()))
        datum.copies[die], datum.users[die.copy] = Copy(place, self._mark(me, die.copy)), die.copy.submitted
        return source.number, die.number, whole, chunks

    def die(self, number: int) -> Die:
        for die in self.dies:
            if die.number == number:
                return die
        raise NpuError(
            Code.INVALID_DEVICEID, f"this context places work on {[d.number for d in self.dies]}, not on {number}"
        )

    def launch(
        self, me: HostThread, request: launches.Request, inputs: Sequence[Datum | None], pinned: int | None
    ) -> list[Datum]:
        data = list(dict.fromkeys(filter(None, inputs)))
        self._learn(me)
        die, reason, costs = self._choose(me, data)
        die, reason = (die, reason) if pinned is None else (self.die(pinned), "it was pinned there")
        self._enter(me, die.context)
        duration_ns = launches.plan(me.cluster, request, die.compute.saturates).cost.duration_ns
        before = next((task for task in reversed(die.compute.unfinished()) if task.launch.is_kernel), None)
        for datum in (datum for datum in data if not datum.copies):
            self.upload(me, datum, die)
        fetched = [self._prefetch(me, datum, die) for datum in data if die not in datum.copies and self.mode != "off"]
        used = {datum: datum.copies.get(die) or datum.copies[self._source(datum, die)] for datum in data}
        for event in dict.fromkeys(copy.ready for copy in used.values()):
            self._wait(me, die.compute, event)
        targets = [self._allocate(me, spec) for spec in request.outputs]
        places = [used[datum].place if datum else NOWHERE for datum in inputs]
        launches.launch(me, die.compute.handle, request, places + targets)
        task, cost = cast(Task, die.compute.tail()), costs[die]
        affinity.record_decision(
            me.cluster,
            task.id,
            "placement",
            f"device {die.number}",
            reason,
            {f"device {d.number}": terms for d, terms in costs.items()},
        )
        die.after = [*die.after[-max(self.distance, _FURTHEST) :], self._mark(me, die.compute)]
        starts_ns = max(me.clock_ns, *(datum.ready_ns for datum in data), 0)
        die.free_ns = round(starts_ns + max(cost["load_ns"], cost["data_ns"] + cost["communication_ns"])) + duration_ns
        self._fetches += [_Fetch(*fetch, task, before) for fetch in fetched if fetch[3] and self.mode == "adaptive"]
        pairs = zip(request.outputs, targets, strict=True)
        results = [Datum(spec, None, {die: Copy(place, die.after[-1])}, {}, die.free_ns) for spec, place in pairs]
        for datum in data + results:
            datum.users[die.compute] = die.compute.submitted
        return results

    def download(self, me: HostThread, datum: Datum) -> Array:
        if datum.on_host is not None:
            return datum.on_host.copy()
        (die, copy), array = next(iter(datum.copies.items())), np.zeros(datum.spec.shape, NUMPY_TYPES[datum.spec.dtype])
        self._enter(me, die.context)
        if copy.ready:
            events.synchronize(me, copy.ready, -1)
        copies.copy(me, pageable(array), array.nbytes, copy.place, array.nbytes, copies.ANY_KIND, None)
        return array

    def free(self, me: HostThread, datum: Datum) -> None:
        for stream, count in datum.users.items():
            streams.reach(me, stream.id, count)
        for die, copy in datum.copies.items():
            if die.context.alive:
                memory.free(me, copy.place)
        datum.copies.clear()

    def synchronize(self, me: HostThread, timeout_ms: int) -> None:
        for die in self.dies:
            streams.synchronize(me, die.compute.handle, timeout_ms)

    def close(self, me: HostThread) -> None:
        for stream in (stream for die in self.dies for stream in (die.compute, die.copy)):
            streams.reach(me, stream.id, stream.submitted)
        for die in self.dies:
            if die.context is not self._home:
                devices.destroy_context(me, die.context.handle, True)
