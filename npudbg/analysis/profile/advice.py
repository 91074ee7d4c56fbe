"""Rules that turn a profile into advice. Each gives evidence, a task to look at and the most that it could save."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from npudbg.analysis.links import collectives_of
from npudbg.analysis.predict import shapes_text
from npudbg.analysis.profile import split
from npudbg.analysis.profile.operators import Use
from npudbg.analysis.profile.schedule import COLLECTIVE, COPY, KERNEL, Mask, Schedule
from npudbg.analysis.profile.split import Gaps, Split
from npudbg.chips.chip import Chip
from npudbg.chips.cost import peak_cycles
from npudbg.chips.families import kind_of
from npudbg.chips.workload import item_bytes
from npudbg.settings.options import topology_of
from npudbg.text import counted, duration, size
from npudbg.trace.columns import table
from npudbg.trace.run_options import options_of

_WORTH = 0.05  # Advice that could save less than this share of the run is not given.
_MANY = 8
_LONG_KERNEL_NS = 20_000
_ALIGNMENT_BYTES = 32


class Advice(NamedTuple):
    kind: str
    evidence: str
    remedy: str
    task_id: int | None
    saves_ns: int


class Facts(NamedTuple):
    schedule: Schedule
    time: Split
    gaps: Gaps
    uses: Sequence[Use]
    chip: Chip | None


def _gaps_before_kernels(facts: Facts, cause: int) -> tuple[Mask, int, int]:
    """The gaps, their total, and the task after the longest."""
    gaps = facts.gaps
    mask = (gaps.cause == cause) & (facts.schedule.kind[gaps.following] == KERNEL)
    if not mask.any():
        return mask, 0, 0
    lengths = (gaps.end - gaps.start) * mask
    return mask, int(lengths.sum()), int(facts.schedule.id[gaps.following[np.argmax(lengths)]])


def host_bound(facts: Facts) -> Iterator[Advice]:
    remedy = "Launch fewer, larger operators: fuse them, batch the work, or capture a graph."
    mask, total_ns, task_id = _gaps_before_kernels(facts, split.HOST)
    if mask.sum() >= _MANY:
        evidence = f"The device ran dry {mask.sum():,} times, for {duration(total_ns)} in all, before the next launch."
        yield Advice("host-bound", evidence, remedy, task_id, total_ns)
    mask, total_ns, task_id = _gaps_before_kernels(facts, split.NO_CAUSE)
    if mask.sum() >= _MANY and total_ns > facts.time.compute_ns:
        evidence = (
            f"The device is idle before {mask.sum():,} kernels, for longer than it computes. That points to the host, "
            "but only the profile's timeline has the launch times to prove it."
        )
        yield Advice("host-bound", evidence, remedy, task_id, total_ns)


def sync_per_operator(facts: Facts) -> Iterator[Advice]:
    mask, total_ns, task_id = _gaps_before_kernels(facts, split.SYNC)
    kernels, trace = int((facts.schedule.kind == KERNEL).sum()), facts.schedule.trace
    if mask.sum() >= _MANY and 2 * mask.sum() >= kernels:
        call = trace.call(int(facts.gaps.call[mask][0]))
        where = f", as at {trace.site(call.stack_id)}" if call and call.stack_id else ""
        evidence = f"{mask.sum():,} of {kernels:,} kernels were launched only after a synchronize{where}."
        remedy = "A stream keeps its own order: synchronise once, when the host needs the result."
        yield Advice("sync-per-operator", evidence, remedy, task_id, total_ns)


def _amid_kernels(schedule: Schedule, mask: Mask) -> Mask:
    """Uploads before all computing and downloads after it have nothing to hide behind."""
    kernels = schedule.kind == KERNEL
    if not kernels.any():
        return np.asarray(kernels)
    return np.asarray(
        mask & (schedule.end > schedule.start[kernels].min()) & (schedule.start < schedule.end[kernels].max())
    )


def _exposed(schedule: Schedule, mask: Mask) -> int:
    return sum(
        schedule.covered(mask & (schedule.device == d)).outside(schedule.of_kind(d, KERNEL)) for d in schedule.devices
    )


def pageable_copies(facts: Facts) -> Iterator[Advice]:
    schedule, copies = facts.schedule, [use.launch for use in facts.uses if use.launch.plan.kind == "copy"]
    ids = [c.id for c in copies if "Pageable" in c.plan.name or any(o.space == "pageable" for o in c.operands)]
    mask = _amid_kernels(schedule, np.isin(schedule.launch, ids))
    if mask.sum() >= _MANY // 2:
        exposed_ns = _exposed(schedule, mask)
        evidence = (
            f"{mask.sum():,} copies use pageable host memory, and the cores wait {duration(exposed_ns)} for them."
        )
        remedy = "Such a copy blocks the host. Pin the memory (malloc_host), and copy asynchronously."
        yield Advice("pageable-copies", evidence, remedy, schedule.longest(mask), exposed_ns)


def no_overlap(facts: Facts) -> Iterator[Advice]:
    schedule = facts.schedule
    within = [use.launch.id for use in facts.uses if use.launch.plan.resource == "on_device"]
    mask = _amid_kernels(schedule, (schedule.kind == COPY) & ~np.isin(schedule.launch, within))
    exposed_ns, total_ns = _exposed(schedule, mask), int((schedule.end[mask] - schedule.start[mask]).sum())
    hidden_ns = schedule.covered(mask).total - exposed_ns
    is_plain = not schedule.collectives.size  # Else many of the copies are pieces of communication.
    if is_plain and mask.sum() >= 3 and hidden_ns < min(total_ns, facts.time.compute_ns) / 10:
        evidence = f"No kernel runs during {duration(exposed_ns)} of copying, in {mask.sum():,} copies."
        remedy = "Copy the next batch on a second stream while this one computes, and join the two with events."
        yield Advice("no-overlap", evidence, remedy, schedule.longest(mask), min(exposed_ns, facts.time.compute_ns))


def exposed_communication(facts: Facts) -> Iterator[Advice]:
    schedule, exposed_ns = facts.schedule, facts.time.exposed_communication_ns
    if facts.time.compute_ns and exposed_ns > sum(facts.time) / 5:
        mask = schedule.kind == COLLECTIVE
        mask = mask if mask.any() else np.ones_like(mask)
        evidence = f"No kernel runs during {duration(exposed_ns)} of communication, waiting for other ranks included."
        remedy = "Look for a rank that arrives late, and start communication earlier, beside computing."
        yield Advice(
            "exposed-communication", evidence, remedy, schedule.longest(mask) if mask.any() else None, exposed_ns
        )


def slow_rank(facts: Facts) -> Iterator[Advice]:
    schedule, found = facts.schedule, [one for one in collectives_of(facts.schedule.trace) if one.parts[1:]]
    waits = Counter[int]()
    for one in found:
        if one.straggler is not None:
            waits[one.straggler] += sum(part.wait_ns for part in one.parts)
    for device, wait_ns in waits.most_common(1):
        if 3 * wait_ns >= 2 * waits.total():
            own = [one for one in found if one.straggler == device]
            compute = {d: schedule.of_kind(d, KERNEL).total for d in schedule.devices}
            ratio = compute.pop(device, 0) / max(float(np.median(list(compute.values()) or [0])), 1)
            why = f"Its kernels take {ratio:.1f} times as long as theirs." if 1.1 < ratio < 1e6 else "Its host is late."
            evidence = f"Device {device} comes last to {len(own):,} of {counted(len(found), 'collective')}. {why}"
            mask = (schedule.device == device) & (schedule.kind == KERNEL)
            remedy = "Even out the ranks' work, or check that card and its host thread."
            yield Advice("slow-rank", evidence, remedy, schedule.longest(mask) if mask.any() else None, wait_ns)


def far_numa(facts: Facts) -> Iterator[Advice]:
    if far := [
        use for use in facts.uses if "far_numa_node" in use.launch.plan.attrs and use.launch.plan.kind == "copy"
    ]:
        trace, worst = facts.schedule.trace, _costliest(far)
        topology, task = topology_of(options_of(trace)), trace.task(worst.task_id)
        device, penalty = trace.stream(task.stream_id).device if task else 0, topology.server.far_numa_penalty
        evidence = (
            f"Threads on a far NUMA node make {sum(use.runs for use in far):,} of the copies, such as node "
            f"{worst.launch.plan.attrs['far_numa_node']} for device {device}. That is assumed to cost {penalty:.0%} "
            "of their bandwidth."
        )
        remedy = f"Bind each thread to its device's node, here {topology.numa_of(device)}."
        yield Advice("far-numa", evidence, remedy, worst.task_id, round(sum(use.total_ns for use in far) * penalty))


def remote_die(facts: Facts) -> Iterator[Advice]:
    sql = """SELECT t.id, t.end_ns - t.start_ns - p.base_ns, sum(size_bytes) FROM _transfer x
             JOIN _task t ON t.id = x.task_id JOIN _launch l ON l.id = t.launch_id JOIN _plan p ON p.id = l.plan_id
             WHERE p.kind = 'kernel' AND t.status = 0 GROUP BY t.id"""
    ids, lost_ns, size_bytes = table(facts.schedule.trace, sql, 3)
    if len(ids):
        evidence = f"{counted(len(ids), 'kernel')} reach {size(int(size_bytes.sum()))} in the memory of other dies."
        remedy = "Run each where its data is, or copy the data there ahead of time: an AffinityContext does both."
        yield Advice("remote-die", evidence, remedy, int(ids[lost_ns.argmax()]), int(np.maximum(lost_ns, 0).sum()))


def _costliest(uses: Sequence[Use]) -> Use:
    return max(uses, key=lambda use: use.total_ns)


def _named(uses: Sequence[Use]) -> str:
    times = Counter[str]()
    for use in uses:
        times[use.launch.plan.title] += use.total_ns
    return ", ".join(name for name, _ in times.most_common(3)) + ", …" * (len(times) > 3)


def idle_cores(facts: Facts) -> Iterator[Advice]:
    """Without a chip, the widest kernel shows how many cores there are at least."""
    plans = [use.launch.plan for use in facts.uses if use.launch.plan.resource in ("cube", "vector")]
    widths = {kind: Counter(plan.units for plan in plans if plan.resource == kind) for kind in ("cube", "vector")}
    cores = (
        facts.chip.units()
        if facts.chip
        else {kind: max(seen, key=lambda n: (seen[n], n), default=0) for kind, seen in widths.items()}
    )

    def unused(use: Use) -> float:
        plan = use.launch.plan
        is_narrow = plan.resource in widths and 0 < 2 * plan.units <= cores[plan.resource]
        return 1 - plan.units / cores[plan.resource or ""] if is_narrow else 0

    narrow = [use for use in facts.uses if unused(use) and use.total_ns >= use.runs * _LONG_KERNEL_NS]
    if narrow:
        worst = _costliest(narrow)
        plan, schedule = worst.launch.plan, facts.schedule
        mask = np.isin(schedule.launch, [use.launch.id for use in narrow])
        alone_ns = sum(schedule.covered(mask & (schedule.device == d)).total for d in schedule.devices)
        evidence = (
            f"{plan.title} runs for {duration(worst.total_ns / worst.runs)} on {plan.units} of "
            f"{cores[plan.resource or '']} {plan.resource} cores."
        )
        saves_ns = min(round(sum(use.total_ns * unused(use) for use in narrow)), alone_ns)
        yield Advice("idle-cores", evidence, "Split its work into more blocks.", worst.task_id, saves_ns)


def unaligned_shapes(facts: Facts) -> Iterator[Advice]:
    def is_ragged(use: Use) -> bool:
        matrices = [operand for operand in use.launch.operands if len(operand.shape) >= 2 and operand.shape[-1] > 1]
        return any(o.shape[-1] * item_bytes(o.dtype) % _ALIGNMENT_BYTES for o in matrices)

    def floor_ns(use: Use) -> float:
        chip = facts.chip
        return (
            use.runs * peak_cycles(use.work) * 1000 / chip.cores.cube / chip.cores.clock_mhz if chip and use.work else 0
        )

    ragged = [use for use in facts.uses if use.work and use.work.family == "matmul" and is_ragged(use)]
    if ragged:
        worst = _costliest(ragged)
        shapes = shapes_text(worst.launch.operands)
        evidence = (
            f"{worst.launch.plan.title} on {shapes} has rows that are not whole 32-byte blocks, so they are padded."
        )
        saves_ns = round(sum(max(use.total_ns - floor_ns(use), 0) for use in ragged))
        yield Advice("unaligned-shapes", evidence, "Pad the sizes to multiples of 16.", worst.task_id, saves_ns)


def aicpu_operators(facts: Facts) -> Iterator[Advice]:
    if slow := [use for use in facts.uses if use.launch.plan.resource == "aicpu" and use.launch.plan.kind == "kernel"]:
        runs, total_ns = sum(use.runs for use in slow), sum(use.total_ns for use in slow)
        evidence = f"{counted(runs, 'kernel')} ({_named(slow)}) ran on the AI CPU, for {duration(total_ns)}."
        remedy = "Use an element type that the AI cores have, such as float32 or int32, or another operator."
        yield Advice("aicpu-operators", evidence, remedy, _costliest(slow).task_id, total_ns)


def cast_layout_churn(facts: Facts) -> Iterator[Advice]:
    def converts(op_type: str | None) -> bool:
        return op_type in ("Cast", "aten::_to_copy") or kind_of(op_type or "").family in ("layout", "transpose")

    churn = [use for use in facts.uses if converts(use.launch.plan.op_type)]
    runs, total_ns = sum(use.runs for use in churn), sum(use.total_ns for use in churn)
    if runs >= _MANY // 2 and total_ns >= facts.time.compute_ns / 10:
        evidence = f"{runs:,} kernels ({_named(churn)}) only change types or layouts, for {duration(total_ns)}."
        remedy = "Keep tensors in one type and layout from operator to operator."
        yield Advice("cast-layout-churn", evidence, remedy, _costliest(churn).task_id, total_ns)


_SCHEDULE_RULES = (
    host_bound,
    sync_per_operator,
    pageable_copies,
    no_overlap,
    exposed_communication,
    slow_rank,
    far_numa,
)
_KERNEL_RULES: tuple[Callable[[Facts], Iterator[Advice]], ...] = (
    remote_die,
    idle_cores,
    unaligned_shapes,
    aicpu_operators,
    cast_layout_churn,
)


def advise(facts: Facts) -> list[Advice]:
    """The largest saving first. Advice on kernels is weighed against the time of kernels."""
    found = []
    for rules, whole_ns in ((_SCHEDULE_RULES, sum(facts.time)), (_KERNEL_RULES, facts.time.compute_ns)):
        for rule in rules if len(facts.schedule.id) else ():
            found += [advice for advice in rule(facts) if advice.saves_ns > _WORTH * whole_ns]
    count = max(len(facts.schedule.devices), 1)  # Rules sum over the devices, which run side by side.
    found = [advice._replace(saves_ns=-(-advice.saves_ns // count)) for advice in found]
    if facts.schedule.trace.has_requests():  # Those copies are the server's own.
        found = [advice for advice in found if advice.kind not in ("pageable-copies", "no-overlap")]
    return sorted(found, key=lambda advice: -advice.saves_ns)
