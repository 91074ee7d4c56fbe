"""Rules that turn a profile into advice. Each gives evidence, a task to look at and the most that it could save."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from npudbg.analysis.predict import shapes_text
from npudbg.analysis.profile import split
from npudbg.analysis.profile.operators import Use
from npudbg.analysis.profile.schedule import COLLECTIVE, COPY, KERNEL, Mask, Schedule
from npudbg.analysis.profile.split import Gaps, Split
from npudbg.analysis.profile.stragglers import REMEDIES, Job, describe
from npudbg.chips.chip import Chip
from npudbg.chips.cost import peak_cycles
from npudbg.chips.families import kind_of
from npudbg.chips.shapes import item_bytes
from npudbg.settings.options import topology_of
from npudbg.text import counted, duration, size
from npudbg.trace.queries.links import remote_kernels
from npudbg.trace.rows import Launch
from npudbg.trace.run_options import options_of

LEAST_SHARE_SAVED = 0.05
"""Advice that could save less than this share of the run is not given."""
_MANY = 8
_SEVERAL = 4
_LONG_KERNEL_NS = 20_000
_ALIGNMENT_BYTES = 32


class Advice(NamedTuple):
    kind: str
    evidence: str
    remedy: str
    task_id: int | None
    saves_ns: int


class Facts(NamedTuple):
    """What every rule is given."""

    schedule: Schedule
    time: Split
    gaps: Gaps
    uses: Sequence[Use]
    chip: Chip | None


def _gaps_before_kernels(facts: Facts, cause: int) -> tuple[Mask, int, int]:
    """Return the gaps of this cause that end with a kernel, their total, and the id of the task after the longest."""
    gaps = facts.gaps
    mask = (gaps.cause == cause) & (facts.schedule.kind[gaps.following] == KERNEL)
    if not mask.any():
        return mask, 0, 0
    lengths = np.where(mask, gaps.end - gaps.start, 0)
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
    trace = facts.schedule.trace
    kernels = int((facts.schedule.kind == KERNEL).sum())
    if mask.sum() >= _MANY and 2 * mask.sum() >= kernels:
        call = trace.call(int(facts.gaps.call[mask][0]))
        where = f", as at {trace.site(call.stack_id)}" if call and call.stack_id else ""
        evidence = f"{mask.sum():,} of {kernels:,} kernels were launched only after a synchronize{where}."
        remedy = "A stream keeps its own order: synchronise once, when the host needs the result."
        yield Advice("sync-per-operator", evidence, remedy, task_id, total_ns)


def _amid_kernels(schedule: Schedule, mask: Mask) -> Mask:
    """Return the tasks of the mask that end after the first kernel starts and start before the last one ends.

    Uploads before all computing and downloads after it have nothing to hide behind.
    """
    kernels = schedule.kind == KERNEL
    if not kernels.any():
        return np.zeros_like(mask)
    first_start, last_end = schedule.start[kernels].min(), schedule.end[kernels].max()
    return np.asarray(mask & (schedule.end > first_start) & (schedule.start < last_end))


def _exposed(schedule: Schedule, mask: Mask) -> int:
    """Return the time in which these tasks run and no kernel does, summed over the devices."""
    return sum(
        schedule.covered(mask & (schedule.device == device)).outside(schedule.of_kind(device, KERNEL))
        for device in schedule.devices
    )


def _is_pageable_copy(launch: Launch) -> bool:
    if launch.plan.kind != "copy":
        return False
    return "Pageable" in launch.plan.name or any(operand.space == "pageable" for operand in launch.operands)


def pageable_copies(facts: Facts) -> Iterator[Advice]:
    schedule = facts.schedule
    launch_ids = [use.launch.id for use in facts.uses if _is_pageable_copy(use.launch)]
    mask = _amid_kernels(schedule, np.isin(schedule.launch, launch_ids))
    if mask.sum() >= _SEVERAL:
        exposed_ns = _exposed(schedule, mask)
        evidence = (
            f"{mask.sum():,} copies use pageable host memory, and the cores wait {duration(exposed_ns)} for them."
        )
        remedy = "Such a copy blocks the host. Pin the memory (malloc_host), and copy asynchronously."
        yield Advice("pageable-copies", evidence, remedy, schedule.longest(mask), exposed_ns)


def no_overlap(facts: Facts) -> Iterator[Advice]:
    schedule = facts.schedule
    if schedule.background.collectives.size:  # Many of the copies are then pieces of communication.
        return
    on_device = [use.launch.id for use in facts.uses if use.launch.plan.resource == "on_device"]
    mask = _amid_kernels(schedule, (schedule.kind == COPY) & ~np.isin(schedule.launch, on_device))
    total_ns = int((schedule.end[mask] - schedule.start[mask]).sum())
    exposed_ns = _exposed(schedule, mask)
    hidden_ns = schedule.covered(mask).total - exposed_ns
    if mask.sum() >= 3 and hidden_ns < min(total_ns, facts.time.compute_ns) / 10:
        evidence = f"No kernel runs during {duration(exposed_ns)} of copying, in {mask.sum():,} copies."
        remedy = "Copy the next batch on a second stream while this one computes, and join the two with events."
        yield Advice("no-overlap", evidence, remedy, schedule.longest(mask), min(exposed_ns, facts.time.compute_ns))


def exposed_communication(facts: Facts) -> Iterator[Advice]:
    schedule = facts.schedule
    exposed_ns = facts.time.exposed_communication_ns
    if facts.time.compute_ns and exposed_ns > sum(facts.time) / 5:
        mask = schedule.kind == COLLECTIVE
        task_id = schedule.longest(mask if mask.any() else np.ones_like(mask))
        evidence = f"No kernel runs during {duration(exposed_ns)} of communication, waiting for other ranks included."
        remedy = "Look for a rank that arrives late, and start communication earlier, beside computing."
        yield Advice("exposed-communication", evidence, remedy, task_id, exposed_ns)


def slow_ranks(schedule: Schedule, job: Job) -> list[Advice]:
    """Return one piece of advice for each cause of slowness, on all the ranks that have it."""
    found = []
    for cause, remedy in REMEDIES.items():
        if slow := [one for one in job.stragglers if one.cause == cause]:
            evidence = describe(job, slow[0])
            if len(slow) > 1:
                cost = duration(sum(one.cost_ns for one in slow))
                names = job.names([one.rank for one in slow]).capitalize()
                evidence = f"{names} are slow, and together cost the others {cost}. {evidence}"
            devices = [device for device in schedule.devices if job.number(device) == slow[0].rank]
            kernels = np.isin(schedule.device, devices) & (schedule.kind == KERNEL)
            task_id = schedule.longest(kernels) if kernels.any() else None
            found.append(Advice("slow-rank", evidence, remedy, task_id, max(one.delay_ns for one in slow)))
    return found


def far_numa(facts: Facts) -> Iterator[Advice]:
    far = [use for use in facts.uses if "far_numa_node" in use.launch.plan.attrs and use.launch.plan.kind == "copy"]
    if not far:
        return
    trace = facts.schedule.trace
    worst = _costliest(far)
    task = trace.task(worst.task_id)
    device = trace.stream(task.stream_id).device if task else 0
    topology = topology_of(options_of(trace))
    penalty = topology.server.far_numa_penalty
    evidence = (
        f"Threads on a far NUMA node make {sum(use.runs for use in far):,} of the copies, such as node "
        f"{worst.launch.plan.attrs['far_numa_node']} for device {device}. That is assumed to cost {penalty:.0%} "
        "of their bandwidth."
    )
    remedy = f"Bind each thread to its device's node, here {topology.numa_of(device)}."
    yield Advice("far-numa", evidence, remedy, worst.task_id, round(sum(use.total_ns for use in far) * penalty))


def remote_die(facts: Facts) -> Iterator[Advice]:
    kernels = remote_kernels(facts.schedule.trace)
    ids, lost_ns, size_bytes = kernels[:, np.isin(kernels[0], facts.schedule.id)]
    if len(ids):
        evidence = f"{counted(len(ids), 'kernel')} reach {size(int(size_bytes.sum()))} in the memory of other dies."
        remedy = "Run each where its data is, or copy the data there ahead of time: an AffinityContext does both."
        yield Advice("remote-die", evidence, remedy, int(ids[lost_ns.argmax()]), int(np.maximum(lost_ns, 0).sum()))


def _costliest(uses: Sequence[Use]) -> Use:
    return max(uses, key=lambda use: use.total_ns)


def _named(uses: Sequence[Use]) -> str:
    """Return the names of the three operators that take the most time."""
    times = Counter[str]()
    for use in uses:
        times[use.launch.plan.title] += use.total_ns
    names = ", ".join(name for name, _ in times.most_common(3))
    return f"{names}, …" if len(times) > 3 else names


def _core_counts(facts: Facts) -> dict[str, int]:
    """Return the number of cube and of vector cores. With no chip, the most common width of a kernel stands for it."""
    counts = {}
    for resource in ("cube", "vector"):
        if facts.chip:
            counts[resource] = facts.chip.units()[resource]
        else:
            widths = Counter(use.launch.plan.units for use in facts.uses if use.launch.plan.resource == resource)
            _, counts[resource] = max(((uses, width) for width, uses in widths.items()), default=(0, 0))
    return counts


def idle_cores(facts: Facts) -> Iterator[Advice]:
    """Name long kernels that use at most half of the cores."""
    schedule = facts.schedule
    core_counts = _core_counts(facts)

    def cores_for(use: Use) -> int:
        return core_counts.get(use.launch.plan.resource or "", 0)

    narrow = [
        use
        for use in facts.uses
        if 0 < 2 * use.launch.plan.units <= cores_for(use) and use.total_ns >= use.runs * _LONG_KERNEL_NS
    ]
    if not narrow:
        return
    worst = _costliest(narrow)
    plan = worst.launch.plan
    evidence = (
        f"{plan.title} runs for {duration(worst.total_ns / worst.runs)} on {plan.units} of "
        f"{cores_for(worst)} {plan.resource} cores."
    )
    mask = np.isin(schedule.launch, [use.launch.id for use in narrow])
    running_ns = sum(schedule.covered(mask & (schedule.device == device)).total for device in schedule.devices)
    unused_ns = round(sum(use.total_ns * (1 - use.launch.plan.units / cores_for(use)) for use in narrow))
    yield Advice("idle-cores", evidence, "Split its work into more blocks.", worst.task_id, min(unused_ns, running_ns))


def _has_unaligned_rows(launch: Launch) -> bool:
    matrices = [operand for operand in launch.operands if len(operand.shape) >= 2 and operand.shape[-1] > 1]
    return any(matrix.shape[-1] * item_bytes(matrix.dtype) % _ALIGNMENT_BYTES for matrix in matrices)


def _time_at_peak_ns(use: Use, chip: Chip | None) -> float:
    """Return the least time that these runs of a matrix product could take, or 0 if that is unknown."""
    if chip is None or use.work is None:
        return 0
    return use.runs * peak_cycles(use.work) * 1000 / chip.cores.cube / chip.cores.clock_mhz


def unaligned_shapes(facts: Facts) -> Iterator[Advice]:
    products = [use for use in facts.uses if use.work and use.work.family == "matmul"]
    unaligned = [use for use in products if _has_unaligned_rows(use.launch)]
    if unaligned:
        worst = _costliest(unaligned)
        shapes = shapes_text(worst.launch.operands)
        evidence = (
            f"{worst.launch.plan.title} on {shapes} has rows that are not whole 32-byte blocks, so they are padded."
        )
        saves_ns = round(sum(max(use.total_ns - _time_at_peak_ns(use, facts.chip), 0) for use in unaligned))
        yield Advice("unaligned-shapes", evidence, "Pad the sizes to multiples of 16.", worst.task_id, saves_ns)


def aicpu_operators(facts: Facts) -> Iterator[Advice]:
    if slow := [use for use in facts.uses if use.launch.plan.resource == "aicpu" and use.launch.plan.kind == "kernel"]:
        runs = sum(use.runs for use in slow)
        total_ns = sum(use.total_ns for use in slow)
        evidence = f"{counted(runs, 'kernel')} ({_named(slow)}) ran on the AI CPU, for {duration(total_ns)}."
        remedy = "Use an element type that the AI cores have, such as float32 or int32, or another operator."
        yield Advice("aicpu-operators", evidence, remedy, _costliest(slow).task_id, total_ns)


def cast_layout_churn(facts: Facts) -> Iterator[Advice]:
    def converts(op_type: str | None) -> bool:
        return op_type in ("Cast", "aten::_to_copy") or kind_of(op_type or "").family in ("layout", "transpose")

    churn = [use for use in facts.uses if converts(use.launch.plan.op_type)]
    runs = sum(use.runs for use in churn)
    total_ns = sum(use.total_ns for use in churn)
    if runs >= _SEVERAL and total_ns >= facts.time.compute_ns / 10:
        evidence = f"{runs:,} kernels ({_named(churn)}) only change types or layouts, for {duration(total_ns)}."
        remedy = "Keep tensors in one type and layout from operator to operator."
        yield Advice("cast-layout-churn", evidence, remedy, _costliest(churn).task_id, total_ns)


_SCHEDULE_RULES = (
    host_bound,
    sync_per_operator,
    pageable_copies,
    no_overlap,
    exposed_communication,
    far_numa,
)
_KERNEL_RULES = (remote_die, idle_cores, unaligned_shapes, aicpu_operators, cast_layout_churn)


def advise(facts: Facts) -> list[Advice]:
    """Return the advice, largest saving first. Advice on kernels is weighed against the time of kernels alone."""
    if not len(facts.schedule.id):
        return []
    found = []
    for rules, whole_ns in ((_SCHEDULE_RULES, sum(facts.time)), (_KERNEL_RULES, facts.time.compute_ns)):
        for rule in rules:
            found += [advice for advice in rule(facts) if advice.saves_ns > LEAST_SHARE_SAVED * whole_ns]
    device_count = max(len(facts.schedule.devices), 1)  # Rules sum over the devices, which run side by side.
    found = [advice._replace(saves_ns=-(-advice.saves_ns // device_count)) for advice in found]
    if facts.schedule.trace.has_requests():  # A server makes its own copies, which the program cannot change.
        found = [advice for advice in found if advice.kind not in ("pageable-copies", "no-overlap")]
    return sorted(found, key=lambda advice: -advice.saves_ns)
