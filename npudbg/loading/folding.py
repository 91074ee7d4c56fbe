"""Imports a job of many ranks. Each rank is imported and summarised by itself, on any worker, and the results merge.

The merged trace has every rank's summary and collectives, and none of its tasks. Those are imported when it is opened.
"""

import tempfile
from bisect import bisect_right
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from npudbg.analysis.profile import summaries
from npudbg.analysis.profile.report import Profile, profile_from
from npudbg.analysis.profile.schedule import Schedule
from npudbg.analysis.profile.split import Split
from npudbg.analysis.profile.steps import Steps
from npudbg.analysis.profile.summaries import Details
from npudbg.formats.builder import Builder
from npudbg.formats.convert import convert_runs, importing, skipped_text
from npudbg.formats.files import Progress, Refusal, Source
from npudbg.formats.run_info import read_info
from npudbg.formats.runs import FAULT_KINDS, Run
from npudbg.spreading import Workers
from npudbg.trace.importing.folded import FoldedRows, folded_rows
from npudbg.trace.queries import imports
from npudbg.trace.queries.links import ranks_by_device
from npudbg.trace.queries.totals import peak_memory
from npudbg.trace.reader import Trace

_MOST_STEPS_WITH_DETAILS = 32
_SHARED_FACTS = ("source", "cann_version", "torch_npu_version", "platform_version", "profiler_level", "profiler_schema")


class FoldedRank(NamedTuple):
    rank: int | None
    chip: str | None
    devices: list[int]
    rows: FoldedRows
    facts: dict[str, str]
    notes: list[imports.Note]


class DamagedRank(NamedTuple):
    rank: int | None
    refusal: Refusal


def _packed(profile: Profile, peak_bytes: int) -> bytes:
    advice = [one for one in profile.advice if one.kind != "slow-rank"]  # That is for all ranks together to tell.
    return summaries.packed(Details(profile.groups, profile.idle_by_cause, advice, peak_bytes))


def _summary_rows(profile: Profile, peak_bytes: int) -> list[tuple[Any, ...]]:
    """Return a row for each device. The first has the details, which are about all of them."""
    rows: list[tuple[Any, ...]] = []
    for device, time in profile.devices.items():
        is_untold = device in profile.job.times.untold
        split = (None, time.exposed_communication_ns, 0, None) if is_untold else time
        rows.append((device, profile.step, *split, None if rows else _packed(profile, peak_bytes)))
    return rows


def _summarised(trace: Trace) -> FoldedRows:
    steps = Steps(Schedule.of(trace))
    peak_bytes = peak_memory(trace)
    rows = _summary_rows(profile_from(steps, None), peak_bytes)
    is_one_step = len(steps.by_device) == 1
    for place, (number, splits) in enumerate(steps.by_device.items()):
        has_tasks = number in steps.indices
        details = None
        if is_one_step and rows and (not has_tasks or _is_all_work(splits, rows)):
            details = rows[0][-1]
        elif has_tasks and place < _MOST_STEPS_WITH_DETAILS:
            details = _packed(profile_from(steps, number), peak_bytes)
        for device, time in splits.items():
            rows.append((device, number, *time, details))
            details = None
    numbers = list(steps.indices)
    starts = [int(steps.whole.start[indices].min()) for indices in steps.indices.values()]

    def step_at(start_ns: int) -> str | None:
        begun = bisect_right(starts, start_ns)
        return f"step{numbers[begun - 1]}" if begun else None

    return folded_rows(trace, list(rows), step_at)


def _is_all_work(splits: dict[int, Split], whole_rows: list[tuple[Any, ...]]) -> bool:
    """Return whether a step has all the kernels of the profile, so that their details are the same."""
    return all(device in splits and splits[device].compute_ns == compute_ns for device, _, compute_ns, *_ in whole_rows)


def fold_rank(run: Run) -> FoldedRank | DamagedRank:
    """Import one rank's files and summarise them. This depends on nothing but the files, and leaves nothing behind."""
    try:
        with tempfile.TemporaryDirectory(prefix="npudbg-") as folder:
            path = convert_runs(run.sources, [run], Path(folder), run.name, lambda _: None)
            with Trace(path) as trace:
                rows = _summarised(trace)
                devices = sorted(
                    {row[0] for own in rows.by_device.values() for row in own} | {row[1] for row in rows.collectives}
                )
                rank = next(iter(ranks_by_device(trace).values()), run.rank)
                facts = {key: trace.meta[key] for key in _SHARED_FACTS if key in trace.meta}
                chip = None if trace.meta["chip"] == "unknown" else trace.meta["chip"]
                return FoldedRank(rank, chip, devices, rows, facts, imports.notes(trace))
    except Refusal as refusal:
        for source in run.of_kind("run_info"):
            read_info(run, source)
        return DamagedRank(run.rank, refusal)


def _merge(builder: Builder, run: Run, folded: FoldedRank) -> None:
    run.chip = folded.chip
    builder.add_folded(folded.rows, {device: builder.device(run, device) for device in folded.devices})
    builder.facts |= folded.facts
    for file, level, text, amount in folded.notes:
        builder.add_note(f"{run.name}/{file}", level, text, amount)
    if not folded.devices:
        builder.note_on_folder(run, "warning", "its files have no work on a device")


def fold(
    sources: list[Source], runs: list[Run], folder: Path, title: str, progress: Progress, workers: Workers
) -> Path:
    """Import a job into the working folder, with the summaries of its ranks in place of their tasks."""
    ranks = [
        Run([one for one in run.sources if one.kind not in FAULT_KINDS], run.rank) for run in runs if run.has_times
    ]
    rest = [run for run in runs if not run.has_times]
    if of_faults := [one for run in runs if run.has_times for one in run.sources if one.kind in FAULT_KINDS]:
        rest.append(Run(of_faults))
    items = [Run([replace(one, path=one.path.absolute()) for one in run.sources], run.rank) for run in ranks]
    needs = [items[0].sources[0].path, items[-1].sources[0].path]
    with importing(sources, ranks + rest, folder, progress) as job:
        for done, (run, result) in enumerate(zip(ranks, workers.map(fold_rank, items, needs), strict=True), 1):
            progress(f"{done:,} of {len(ranks):,} ranks")
            run.rank = result.rank
            if isinstance(result, DamagedRank):
                job.runs.remove(run)
                job.builder.note_on_folder(run, "skipped", skipped_text(run, result.refusal))
                if len(job.runs) == len(rest):
                    raise result.refusal
            else:
                _merge(job.builder, run, result)
        job.builder.facts["folded_ranks"] = len(job.runs) - len(rest)
        job.read(rest)
        job.write(title)
    return job.path
