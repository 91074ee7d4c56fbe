"""Cuts a long run into stretches of time, so that its profile needs the same memory however many tasks it has.

The tasks are read in blocks of consecutive ids. A stretch has the blocks that reach into its time, and of all other
blocks their outline: the few tasks that tell what a stream did last before it, and does next after it.
"""

from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from npudbg.analysis.profile.schedule import KERNEL, KINDS, TASK_FACTS, UNKNOWN, Background, Schedule, read_tasks
from npudbg.trace import progress
from npudbg.trace.columns import Numbers
from npudbg.trace.queries import profile as queries
from npudbg.trace.rows import LAST_ID

TASKS_IN_A_BLOCK = 1 << 15
BLOCKS_IN_A_STRETCH = 8


class Block(NamedTuple):
    """Tasks with consecutive ids, and the time from the first one's launch to the last one's end."""

    first_id: int
    stop_id: int
    first_launch_ns: int
    first_start_ns: int
    last_end_ns: int


class Outline(NamedTuple):
    blocks: list[Block]
    tasks: bytes
    """What `read_tasks` gives of the tasks that stand for their blocks."""

    @property
    def rows(self) -> Numbers:
        return np.frombuffer(self.tasks, "<i8").reshape(TASK_FACTS, -1)


def _standing_for(block: Schedule) -> Numbers:
    """Return the indices of the first, last and longest task of each kind and stream, and of the promptest kernel."""
    keys = block.stream * (len(KINDS) + 1) + block.kind
    order = np.argsort(keys.astype(np.min_scalar_type(keys.max())), kind="stable")
    firsts = np.flatnonzero(np.diff(keys[order], prepend=-1))
    stops = np.r_[firsts[1:], len(order)]
    times = (block.end - block.start)[order]
    longest = np.flatnonzero(times == np.repeat(np.maximum.reduceat(times, firsts), stops - firsts))
    lags = np.where((block.submit != UNKNOWN) & (block.kind == KERNEL), block.start - block.submit, LAST_ID)
    places = np.r_[firsts, stops - 1, longest[np.searchsorted(longest, firsts)]]
    return np.unique(np.r_[order[places], lags.argmin()])


def outline_of(background: Background) -> Outline:
    trace = background.trace
    blocks = []
    kept = [np.zeros((TASK_FACTS, 0), np.int64)]
    for ids in queries.task_blocks(trace, TASKS_IN_A_BLOCK):
        progress.report(f"reading task {ids.start:,} of {trace.extent[0]:,}")
        tasks = read_tasks(trace, ids)
        if tasks.size:
            block = Schedule(background, tasks)
            times = block.launched.min(), block.start.min(), block.end.max()
            blocks.append(Block(ids.start, ids.stop, *map(int, times)))
            kept.append(tasks[:, _standing_for(block)])
    return Outline(blocks, np.concatenate(kept, axis=1).astype("<i8").tobytes())


def schedule_between(background: Background, outline: Outline, start_ns: int, end_ns: int) -> Schedule:
    """Return a schedule with all tasks that were queued or ran in this time, among the outline of the rest."""
    rows = outline.rows
    parts = []
    taken = 0
    for ids in _joined(one for one in outline.blocks if one.first_launch_ns < end_ns and one.last_end_ns >= start_ns):
        first, stop = np.searchsorted(rows[0], (ids.start, ids.stop))
        parts += [rows[:, taken:first], read_tasks(background.trace, ids)]
        taken = stop
    return Schedule(background, np.concatenate([*parts, rows[:, taken:]], axis=1))


def _joined(blocks: Iterable[Block]) -> list[range]:
    """Return the blocks' ids in as few ranges as they make."""
    ranges: list[range] = []
    for block in blocks:
        start = ranges.pop().start if ranges and ranges[-1].stop == block.first_id else block.first_id
        ranges.append(range(start, block.stop_id))
    return ranges


def reaches_of(outline: Outline) -> list[tuple[int, int]]:
    """Return the times at which each stretch begins and ends."""
    starts = sorted(block.first_start_ns for block in outline.blocks)
    cuts = sorted(set(starts[BLOCKS_IN_A_STRETCH::BLOCKS_IN_A_STRETCH]))
    return list(pairwise([-LAST_ID, *cuts, LAST_ID]))


def backwards(background: Background, outline: Outline) -> Iterator[Schedule]:
    """Yield the schedule of each stretch, from the last to the first."""
    reaches = reaches_of(outline)
    for done, reach in enumerate(reversed(reaches)):
        progress.report(f"working out the profile: {done / len(reaches):.0%}")
        schedule = schedule_between(background, outline, *reach)
        schedule.reach = reach
        yield schedule
