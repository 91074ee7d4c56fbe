"""Faults that the user asked for with `--inject`. Each spec fires once."""

import json
import math
import signal
from collections import Counter
from functools import partial

from npudbg._core.engine import Action, Flag, Task
from npudbg.diagnosis.codes import Code, fault_code
from npudbg.kernels.operator import KernelFault
from npudbg.kernels.tensors import FLOATS, Array
from npudbg.runtime.state.cluster import Cluster
from npudbg.runtime.state.devices import DeviceShare
from npudbg.runtime.state.objects import Stream
from npudbg.runtime.state.work import Work
from npudbg.settings.fault_specs import FaultSpec, operator_names, parse_spec
from npudbg.trace.processes import ending_text

_VALUES = {"nan": math.nan, "inf": math.inf}
_FATAL = {
    "ecc": (Code.HBM_MULTI_BIT_ECC_ERROR, "HBM had an uncorrectable error, which stopped the device"),
    "heartbeat": (Code.LOST_HEARTBEAT, "the device lost its heartbeat and stopped"),
}
_LONGER_THAN_ANY_LIMIT_NS = 1 << 60
_USUAL_SLOWNESS = 4
_USUAL_DELAY_MS = 1000
_ON_HOST = ("kill", "delay")


def injector_of(cluster: Cluster) -> "Injector":
    return cluster.part(Injector, cluster)


class Injector:
    """The trace's `injected` key maps each spec that fired to its task, or to null if it hit no task."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._waiting = [parse_spec(text) for text in cluster.options.inject]
        self._matches: Counter[str] = Counter()
        self._fired: dict[str, int | None] = {}

    def start(self) -> None:
        """Slow down what the specs slow down, and watch submissions for the rest."""
        if self._waiting:
            self._cluster.gate.on_submit = self._on_submit
        for spec in self._of_kind("slow"):
            self._fires(spec, "nth", None)
            device = spec.numbers["device"]
            peer = spec.numbers.get("peer")
            factor = spec.numbers.get("factor", _USUAL_SLOWNESS)
            if peer is None:
                self._cluster.devices[device].slowness *= factor
            else:
                self._cluster.fabric.path(device, peer).gbps /= factor
                self._cluster.fabric.path(peer, device).gbps /= factor

    def _of_kind(self, kind: str) -> list[FaultSpec]:
        return [spec for spec in self._waiting if spec.kind == kind]

    def _fires(self, spec: FaultSpec, ordinal: str, task_id: int | None, **facts: int | None) -> bool:
        """Count a match if the facts fit the spec, and return whether it is the one that `ordinal` selects."""
        if any(spec.numbers.get(key, value) != value for key, value in facts.items()):
            return False
        self._matches[spec.text] += 1
        if self._matches[spec.text] != spec.numbers.get(ordinal, 1):
            return False
        self._waiting.remove(spec)
        self._fired[spec.text] = task_id
        self._cluster.recording.meta("injected", json.dumps(self._fired))
        return True

    def refuses_allocation(self, share: DeviceShare) -> bool:
        """Count an allocation for every `oom` spec, and return whether one of them makes it fail."""
        if not self._waiting:
            return False
        facts = {"device": share.device.number, "rank": _rank_of(share)}
        fired = [self._fires(spec, "alloc", None, **facts) for spec in self._of_kind("oom")]
        return any(fired)

    def link_fault(self, source: int, target: int, task: Task) -> KernelFault | None:
        """Count a transfer between two devices, and return its fault if a spec breaks the link."""
        if not self._waiting:
            return None
        for spec in self._of_kind("link"):
            ends = {spec.numbers[key] for key in ("device", "peer") if key in spec.numbers}
            if ends <= {source, target} and self._fires(spec, "nth", task.id, task=task.id):
                why = f"the link from device {source} to device {target} broke (injected by {spec.text})"
                return KernelFault(why, injected=spec.text)
        return None

    def _hit_host(self, spec: FaultSpec) -> None:
        gate = self._cluster.gate
        me = gate.current()
        if spec.kind == "delay":
            gate.spend(me, spec.numbers.get("ms", _USUAL_DELAY_MS) * 1_000_000)
            return
        me.process.fate = f"{ending_text(-signal.SIGKILL)} (injected by {spec.text})"
        me.process.kill()
        gate.is_unsettled = gate.is_shared  # No other process goes on until this one's end has been seen.
        while True:
            gate.wait(me, "its process to be killed")

    def _on_submit(self, stream: Stream, work: Work, flag: Flag | None) -> tuple[Work, Flag | None]:
        task_id = self._cluster.engine.task_count + 1
        facts = {"task": task_id, "stream": stream.number, "device": stream.context.device.number}
        facts["rank"] = _rank_of(stream.context.share)
        for spec in list(self._waiting):
            if spec not in self._waiting or not _can_hit(spec, work):
                continue
            if spec.kind in _ON_HOST:
                if self._fires(spec, "nth", None, **facts):
                    self._hit_host(spec)
                    facts["task"] = task_id = self._cluster.engine.task_count + 1
            elif self._fires(spec, "nth", task_id, **facts):
                work = _failing_twin(spec, work)
                if spec.kind == "hang":
                    flag = Flag()
                elif spec.kind not in _VALUES:
                    flag = None
        return work, flag


def _rank_of(share: DeviceShare) -> int:
    """Return the process's rank. Where ranks are threads, the device's number stands for it."""
    return share.device.number if share.process.rank is None else share.process.rank


def _float_slot(work: Work) -> int | None:
    """Return the slot of the first output that holds floats."""
    return next((slot for slot, out in enumerate(work.outputs) if out.spec.dtype in FLOATS and out.size_bytes), None)


def _can_hit(spec: FaultSpec, work: Work) -> bool:
    if spec.kind in ("oom", "link"):
        return False
    if spec.kind in _VALUES and _float_slot(work) is None:
        return False
    return spec.op is None or work.plan.title.lower() in operator_names(spec.op)


def _failing_twin(spec: FaultSpec, work: Work) -> Work:
    """Return a launch that stands in for this one, under the same id, and goes wrong as the spec says."""
    if spec.kind == "hang":
        twin = Work(Action.WAIT, 1)
    elif spec.kind in _VALUES:
        twin = Work(work.action, work.duration_ns, work.resource, work.units)
        for name in ("on_start", "on_end", "footprint", "pace", "demand", "is_kernel"):
            setattr(twin, name, getattr(work, name))
    elif spec.kind == "timeout":
        twin = Work(Action.RUN, _LONGER_THAN_ANY_LIMIT_NS, work.resource, work.units)
        twin.is_kernel = True
        twin.on_end = partial(_fail, spec, work)
    else:
        twin = Work(Action.RUN, work.duration_ns, work.resource, work.units)
        twin.demand = work.demand
        twin.is_kernel = work.is_kernel
        twin.on_end = partial(_fail, spec, work)
    vars(twin).update(vars(work))
    twin.id = work.id
    twin.injected = spec.text
    if spec.kind in _VALUES:
        twin.change_outputs = partial(_poison, _VALUES[spec.kind], _float_slot(work))
    return twin


def _fail(spec: FaultSpec, work: Work, task: Task) -> None:
    ordinary = fault_code(work.plan.cost.resource, timed_out=False), "it raised an exception"
    task.code, message = _FATAL.get(spec.kind, ordinary)
    task.payload = KernelFault(message)


def _poison(value: float, slot: int | None, _: Task, outputs: list[Array]) -> None:
    outputs[slot or 0].flat[0] = value
