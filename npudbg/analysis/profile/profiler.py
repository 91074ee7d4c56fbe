"""Gives a trace's profiles and trees of time: from all its tasks at once, or for a long run from its summary.

`run` stores that summary in the trace. Where it is missing, it is worked out here, a stretch at a time.
"""

from collections import defaultdict
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, TypeVar

import msgspec

from npudbg.analysis.profile import flame, split, stretches
from npudbg.analysis.profile.flame import Entry, Flames, Node
from npudbg.analysis.profile.fold import Fold, Totals, own_part
from npudbg.analysis.profile.report import Profile, chip_for_profile, profile_from, profile_with
from npudbg.analysis.profile.schedule import Background, Schedule
from npudbg.analysis.profile.split import Split
from npudbg.analysis.profile.steps import Steps, StepTime, step_times
from npudbg.analysis.profile.stretches import Outline
from npudbg.analysis.structure import structure_of
from npudbg.trace import progress, stored_results
from npudbg.trace.reader import Trace
from npudbg.trace.rows import LAST_ID

Stored = TypeVar("Stored")
Entries = dict[str, list[Entry]]
"""The entries of a run's trees, by module and by line."""
# A change in what these hold needs another name, so that the summaries of older traces are worked out anew.
_SUMMARY = "profile_1"
_ENTRIES = "profile_entries_1"


class Summary(NamedTuple):
    outline: Outline
    totals: Totals
    steps: list[StepTime]


def summarise(background: Background) -> tuple[Summary, Entries]:
    try:
        return _summarise(background, stretches.outline_of(background))
    finally:
        progress.report("")


def _summarise(background: Background, outline: Outline) -> tuple[Summary, Entries]:
    whole = Schedule(background, outline.rows)
    fold = Fold(whole, None, chip_for_profile(background.trace))
    with_tasks = split.devices_with_own_tasks(whole)
    by_step: dict[int, dict[int, Split]] = defaultdict(dict)
    entries: Entries = {"module": [], "line": []}
    for schedule in stretches.backwards(background, outline):
        own = own_part(schedule)
        fold.add(schedule, own)
        for number, splits in Steps(schedule).by_device.items():
            for device, time in splits.items():
                later = by_step[number].get(device, Split()) if device in with_tasks else Split()
                by_step[number][device] = split.summed([time, later])
        flames = Flames(Steps(own, are_told_apart=False))
        entries = {by: flame.merged_entries(flames.entries(by) + later) for by, later in entries.items()}
    return Summary(outline, fold.result(), step_times(dict(sorted(by_step.items())))), entries


def store_summary(path: Path) -> None:
    """Put the summary of a long run into its finished trace, so that its profile opens at once."""
    with Trace(path) as trace:
        summary, entries = summarise(Background(trace))
    encode = msgspec.msgpack.encode
    stored_results.store(path, {_SUMMARY: encode(summary), _ENTRIES: encode(entries)})


class Profiler:
    """Holds what has been read of a trace, for as long as that does not grow."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._is_long = stored_results.is_long(trace)
        self._steps_read: tuple[int | None, Steps] | None = None
        self._flames_read: tuple[Steps, Flames] | None = None

    @cached_property
    def _background(self) -> Background:
        return Background(self._trace)

    @cached_property
    def _worked_out(self) -> tuple[Summary, Entries]:
        return summarise(self._background)

    def _stored(self, name: str, kind: type[Stored]) -> Stored | None:
        data = stored_results.load(self._trace, name)
        try:
            return None if data is None else msgspec.msgpack.decode(data, type=kind)
        except msgspec.DecodeError as error:
            raise self._trace.damaged(f"its summary cannot be read: {error}") from None

    @cached_property
    def _summary(self) -> Summary:
        return self._stored(_SUMMARY, Summary) or self._worked_out[0]

    @cached_property
    def _entries(self) -> Entries:
        return self._stored(_ENTRIES, Entries) or self._worked_out[1]

    def _schedule_around(self, number: int) -> Schedule:
        """Return the schedule of a step of a long run, and of the next one, whose start ends it."""
        structure = structure_of(self._trace)
        later = [step.number for step in self._summary.steps if step.number > number]
        end_ns = structure.step_numbered(later[0]).end_ns if later else LAST_ID
        start_ns = structure.step_numbered(number).start_ns
        return stretches.schedule_between(self._background, self._summary.outline, start_ns, end_ns)

    def _steps(self, step: int | None) -> Steps:
        """Return steps that have this one: all of a short run."""
        wanted = step if self._is_long else None
        if self._steps_read is None or self._steps_read[0] != wanted:
            schedule = Schedule.of(self._trace) if wanted is None else self._schedule_around(wanted)
            self._steps_read = wanted, Steps(schedule)
        return self._steps_read[1]

    def _flames(self, step: int | None) -> Flames:
        steps = self._steps(step)
        if self._flames_read is None or self._flames_read[0] is not steps:
            self._flames_read = steps, Flames(steps)
        return self._flames_read[1]

    def profile(self, step: int | None = None) -> Profile:
        """Return the profile of the whole run, or of one step."""
        if not self._is_long:
            return profile_from(self._steps(step), step)
        summary = self._summary
        if step is not None:
            return profile_from(self._steps(step), step)._replace(steps=summary.steps)
        return profile_with(summary.totals, Schedule(self._background, summary.outline.rows), summary.steps, None)

    @cached_property
    def groupings(self) -> list[str]:
        """What the trees can go by. Those of a long run show its steps only one at a time."""
        if not self._is_long:
            return self._flames(None).groupings
        has_lines = any(entry.path[0].frame for entry in self._entries["line"])
        return flame.groupings_of(structure_of(self._trace), has_lines, has_steps=False)

    def tree(self, grouping: str, is_bottom_up: bool, step: int | None = None) -> Node:
        if self._is_long and step is None:
            return flame.tree_of(self._entries[grouping], is_bottom_up, None)
        return self._flames(step).tree(grouping, is_bottom_up, step)


def profile_of(trace: Trace, step: int | None = None) -> Profile:
    """Return the profile of a whole run, or of one step."""
    return Profiler(trace).profile(step)
