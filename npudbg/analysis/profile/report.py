"""A whole profile, for the screen and for `report`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from npudbg.analysis.profile import advice, blocks, split, stragglers, summaries, trust
from npudbg.analysis.profile.advice import Advice
from npudbg.analysis.profile.blocks import Blocks
from npudbg.analysis.profile.fold import Fold, Gap, Totals
from npudbg.analysis.profile.operators import Group
from npudbg.analysis.profile.path import Path
from npudbg.analysis.profile.schedule import Schedule
from npudbg.analysis.profile.serving import Served, served
from npudbg.analysis.profile.split import Split
from npudbg.analysis.profile.steps import Steps, StepTime
from npudbg.analysis.profile.stragglers import Job, Straggler
from npudbg.analysis.summary import chip_of, likely_chip
from npudbg.chips.chip import Chip
from npudbg.text import duration
from npudbg.trace.reader import Trace

SPLIT_NAMES = ("compute", "communication", "copies", "idle")


class Profile(NamedTuple):
    chip: Chip | None
    is_inferred: bool
    """Whether the chip is only one that fits the counters."""
    span_ns: int
    time: Split
    """The sum over the devices."""
    devices: dict[int, Split]
    job: Job
    groups: dict[str, list[Group]]
    idle_by_cause: dict[str, int]
    gaps: list[Gap]
    """The longest gaps."""
    path: Path
    advice: list[Advice]
    served: Served | None
    steps: list[StepTime]
    """All steps of the run, even where the rest is about one."""
    step: int | None
    """The number of the one step that the rest is about, if it is not about the whole run."""
    blocks: list[Blocks]
    host: trust.HostCost | None = None
    errors: Sequence[trust.FamilyError] = ()
    """For a simulated run, how far to trust the times of its kernels."""


def chip_for_profile(trace: Trace) -> Chip | None:
    return chip_of(trace) or likely_chip(trace)


def profile_from(steps: Steps, step: int | None) -> Profile:
    """Return the profile of all of a schedule, or of one of its steps."""
    schedule = steps.whole if step is None else steps.schedule_of(step)
    fold = Fold(schedule, step, chip_for_profile(schedule.trace))
    fold.add(schedule, schedule)
    return profile_with(fold.result(), schedule, steps.times, step)


def profile_with(totals: Totals, schedule: Schedule, steps: list[StepTime], step: int | None) -> Profile:
    """Complete the totals of some tasks to a profile. Of the tasks themselves, the schedule needs only the outline."""
    trace = schedule.trace
    chip = chip_for_profile(trace)
    job = stragglers.job_of(schedule, totals.times, step)
    devices = job.times.by_device
    longest_ns = max(map(sum, devices.values()), default=0)
    details = summaries.merged(trace, step, job) if trace.is_folded else totals.details
    kernels = blocks.blocks_of(trace)
    on_ranks = advice.slow_ranks(schedule, job)
    # Slow ranks come first, since the rest is often only what they cause.
    ordered = on_ranks + sorted([*details.advice, *blocks.advise(kernels)], key=lambda one: -one.saves_ns)
    return Profile(
        chip=chip,
        is_inferred=chip_of(trace) is None,
        span_ns=int(schedule.end.max() - schedule.start.min()) if len(schedule.id) else longest_ns,
        time=split.summed(devices.values()),
        devices=devices,
        job=job,
        groups=details.groups,
        idle_by_cause=details.idle_by_cause,
        gaps=totals.gaps,
        path=totals.path,
        advice=ordered,
        served=served(trace) if step is None else None,
        steps=steps,
        step=step,
        blocks=kernels,
        host=totals.host,
        errors=trust.family_errors(details.groups["type"], chip) if chip and not trace.is_imported else (),
    )


def untold_note(job: Job) -> str | None:
    """Return what to say of the ranks of which the files have only the collectives."""
    if not job.times.untold:
        return None
    who = job.names([job.number(device) for device in job.times.untold])
    return f"For {who}, these files have no kernels and no step_trace_time.csv, so compute and idle time are unknown."


def nothing_to_profile(profile: Profile) -> str | None:
    """Return what to tell the user if the profile is empty, and otherwise None."""
    if profile.devices or profile.groups["type"]:
        return None
    return "No work on a device is on record here. Open a profile's folder, or record a run with `npudbg run`."


def caveats(profile: Profile) -> list[str]:
    """Return what the host costs and, for a simulated run, how far to trust its times."""
    sentences = [str(profile.host)] if profile.host else []
    return [*sentences, trust.describe_errors(profile.errors)] if profile.errors else sentences


def saving(one: Advice) -> str:
    return f"saves at most {duration(one.saves_ns)}"


def _advice_json(trace: Trace, one: Advice) -> dict[str, Any]:
    task = trace.task(one.task_id)
    frame = trace.telling_frame(task.stack_id) if task else None
    return {
        "kind": one.kind,
        "message": f"{one.evidence} {one.remedy} That {saving(one)}.",
        **one._asdict(),
        "file": frame.file if frame else None,
        "line": frame.line if frame else None,
    }


def _step_json(step: StepTime) -> dict[str, Any]:
    facts = {"step": step.number, "dur_ns": step.duration_ns, "is_outlier": step.is_outlier}
    return facts | step.time._asdict()


def _split_json(time: Split, is_untold: bool) -> dict[str, int | None]:
    return time._asdict() | dict.fromkeys(("compute_ns", "copy_ns", "idle_ns") if is_untold else ())


def _device_json(job: Job, device: int) -> dict[str, Any]:
    """A device that shares collectives with others is a rank, even if no process has told its number."""
    rank = job.ranks.get(device, device if not job.ranks and device in job.waits.collectives else None)
    waited_ns = job.waits.waited_ns[job.number(device)] if job.number(device) in job.waits.collectives else None
    time = _split_json(job.times.by_device[device], device in job.times.untold)
    return {"device": device, "rank": rank} | time | {"waited_ns": waited_ns}


def _straggler_json(job: Job, straggler: Straggler) -> dict[str, Any]:
    waiters = [(rank, wait_ns) for (rank, last), wait_ns in job.waits.between_ns.items() if last == straggler.rank]
    facts = {key: value for key, value in straggler._asdict().items() if key != "evidence"}
    waits = [{"rank": rank, "wait_ns": wait_ns} for rank, wait_ns in sorted(waiters)]
    return facts | {"message": stragglers.describe(job, straggler), "waits": waits}


def as_json(trace: Trace, profile: Profile, groups: list[Group], most: int, with_path: bool = True) -> dict[str, Any]:
    """Return what `report --json` prints, with the first `most` of the groups and of the gaps."""
    total_ns = max(sum(group.total_ns for group in groups), 1)
    job = profile.job
    return {
        "source": trace.meta.get("source"),
        "modelled": trace.meta.get("modelled"),
        "chip": profile.chip.name if profile.chip and not profile.is_inferred else None,
        "step": profile.step,
        "span_ns": profile.span_ns or None,
        "time": _split_json(profile.time, job.times.untold >= profile.devices.keys()) if profile.devices else None,
        "devices": [_device_json(job, device) for device in profile.devices],
        "slow_ranks": sorted(one.rank for one in job.stragglers),
        "stragglers": [_straggler_json(job, one) for one in job.stragglers],
        "note": untold_note(job),
        "kernels": [blocks.as_json(kernel) for kernel in profile.blocks],
        "top_ops": [group._asdict() | {"share": group.total_ns / total_ns} for group in groups[:most]],
        "idle_by_cause": profile.idle_by_cause,
        "gaps": [gap._replace(start_ns=gap.start_ns + trace.origin_ns)._asdict() for gap in profile.gaps[:most]],
        "critical_path": {"task_ids": profile.path.task_ids() if with_path else [], "time_ns": profile.path.time_ns},
        "steps": [_step_json(step) for step in profile.steps],
        "serving": profile.served._asdict() if profile.served else None,
        "host": profile.host._asdict() if profile.host else None,
        "model_errors": [one._asdict() for one in profile.errors],
        "advice": [_advice_json(trace, one) for one in profile.advice],
    }


ORDERS = {
    "total": lambda group: -group.total_ns,
    "runs": lambda group: -group.runs,
    "mean": lambda group: -group.total_ns / max(group.runs, 1),
    "name": lambda group: group.name,
}
"""The keys by which the table of operators can be sorted."""
