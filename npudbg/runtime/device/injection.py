"""Faults that the user asked for. Each spec fires once."""

import json
import math
from collections import Counter
from functools import partial

from npudbg._core.engine import Action, Flag, Task
from npudbg.diagnosis.codes import Code, fault_code
from npudbg.kernels.operator import KernelFault
from npudbg.kernels.tensors import FLOATS, Array
from npudbg.runtime.state.machine import Machine
from npudbg.runtime.state.objects import Stream
from npudbg.runtime.state.work import Work
from npudbg.settings.fault_specs import FaultSpec, operator_names, parse_spec

_VALUES = {"nan": math.nan, "inf": math.inf}
_FATAL = {
    "ecc": (Code.HBM_MULTI_BIT_ECC_ERROR, "HBM had an uncorrectable error, which stopped the device"),
    "heartbeat": (Code.LOST_HEARTBEAT, "the device lost its heartbeat and stopped"),
}
_LONGER_THAN_ANY_LIMIT_NS = 1 << 60


def _float_slot(work: Work) -> int | None:
    return next((i for i, out in enumerate(work.outputs) if out.spec.dtype in FLOATS and out.size_bytes), None)


class Injector:
    """The trace's `injected` key maps each spec that fired to its task, or to null for an allocation."""

    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._waiting = [parse_spec(text) for text in machine.options.inject]
        self._matches: Counter[str] = Counter()
        self._fired: dict[str, int | None] = {}
        machine.gate.on_submit = self._on_submit
        machine.refuses_allocation = self._on_allocation
        machine.breaks_link = self._on_transfer
        for spec in [spec for spec in self._waiting if spec.kind == "slow"]:
            self._fires(spec, "nth", None)
            device, peer, factor = spec.numbers["device"], spec.numbers.get("peer"), spec.numbers.get("factor", 4)
            if peer is None:
                machine.devices[device].slowness *= factor
            else:
                for ends in ((device, peer), (peer, device)):
                    machine.fabric.path(*ends).gbps /= factor

    def _fires(self, spec: FaultSpec, ordinal: str, task_id: int | None, **facts: int | None) -> bool:
        if any(spec.numbers.get(key, value) != value for key, value in facts.items()):
            return False
        self._matches[spec.text] += 1
        if self._matches[spec.text] != spec.numbers.get(ordinal, 1):
            return False
        self._waiting.remove(spec)
        self._fired[spec.text] = task_id
        self._machine.recording.meta("injected", json.dumps(self._fired))
        return True

    def _on_allocation(self, device: int) -> bool:
        specs = [spec for spec in self._waiting if spec.kind == "oom"]
        return any([self._fires(spec, "alloc", None, device=device) for spec in specs])  # noqa: C419 - all count

    def _on_transfer(self, source: int, target: int, task: Task) -> str | None:
        for spec in [spec for spec in self._waiting if spec.kind == "link"]:
            ends = {spec.numbers[key] for key in ("device", "peer") if key in spec.numbers}
            if ends <= {source, target} and self._fires(spec, "nth", task.id, task=task.id):
                return spec.text
        return None

    def _on_submit(self, stream: Stream, work: Work, flag: Flag | None) -> tuple[Work, Flag | None]:
        task_id, plan = self._machine.engine.task_count + 1, work.plan
        for spec in list(self._waiting):
            fits = spec.kind not in ("oom", "link") and (spec.kind not in _VALUES or _float_slot(work) is not None)
            fits = fits and (spec.op is None or (plan.recipe.op_type or plan.name).lower() in operator_names(spec.op))
            device = stream.context.device.number
            if fits and self._fires(spec, "nth", task_id, task=task_id, stream=stream.number, device=device):
                work = self._spoiled(spec, work)
                flag = Flag() if spec.kind == "hang" else flag if spec.kind in _VALUES else None
        return work, flag

    def _spoiled(self, spec: FaultSpec, work: Work) -> Work:
        """A launch that stands in for this one, under the same id."""
        if spec.kind == "hang":
            twin = Work(Action.WAIT, 1)
        else:
            duration_ns = _LONGER_THAN_ANY_LIMIT_NS if spec.kind == "timeout" else work.duration_ns
            twin = Work(work.action if spec.kind in _VALUES else Action.RUN, duration_ns, work.resource, work.units)
            if spec.kind in _VALUES:
                twin.on_start, twin.footprint, twin.pace = work.on_start, work.footprint, work.pace
            twin.demand = None if spec.kind == "timeout" else work.demand
            twin.is_kernel = work.is_kernel or spec.kind == "timeout"
            twin.on_end = work.on_end if spec.kind in _VALUES else partial(self._fail, spec, work)
        vars(twin).update(vars(work))
        twin.id, twin.injected = work.id, spec.text
        if spec.kind in _VALUES:
            twin.change_outputs = partial(_poison, _VALUES[spec.kind], _float_slot(work))
        return twin

    def _fail(self, spec: FaultSpec, work: Work, task: Task) -> None:
        ordinary = fault_code(work.plan.cost.resource, timed_out=False), "it raised an exception"
        task.code, message = _FATAL.get(spec.kind, ordinary)
        task.payload = KernelFault(message)


def _poison(value: float, slot: int | None, _: Task, outputs: list[Array]) -> None:
    outputs[slot or 0].flat[0] = value
