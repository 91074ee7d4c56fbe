"""Puts kernels on streams, joins those with the fewest events, and lays their tensors out in a workspace."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from npudbg.models.graph import ALIGNMENT
from npudbg.models.specialise import Kernel

MOST_LANES = 8
Clock = list[int]
"""For each lane, the latest step that is bound to be over; -1 for none."""


class Step(NamedTuple):
    kernel: Kernel | None
    """None for the first step and the last, where the side lanes fork and join."""
    lane: int
    waits: list[int]
    """The steps after which it needs an event."""
    clock: Clock


class Schedule(NamedTuple):
    steps: list[Step]
    events: dict[int, int]
    """The number of the event that is recorded after a step."""
    lanes: int
    offsets: dict[str, int]
    workspace_bytes: int


def _lane_for(needs: Sequence[int], steps: Sequence[Step], tails: list[int]) -> int:
    """One whose last step it waits for anyway, or else a new one."""
    clock = [max(steps[need].clock[lane] for need in needs) for lane in range(MOST_LANES)]
    direct = [lane for lane, tail in enumerate(tails) if tail in needs]
    free = direct or [lane for lane, tail in enumerate(tails) if tail <= clock[lane]]
    return free[0] if free else len(tails) if len(tails) < MOST_LANES else steps[max(needs)].lane


def _place(kernel: Kernel | None, lane: int, needs: Sequence[int], steps: list[Step], tails: list[int]) -> None:
    """Later steps come first, since waiting for one may make waiting for an earlier one needless."""
    clock, waits = steps[tails[lane]].clock[:] if lane < len(tails) else [-1] * MOST_LANES, []
    for need in sorted(set(needs), reverse=True):
        if clock[steps[need].lane] < need:
            waits.append(need)
            clock = list(map(max, clock, steps[need].clock))
    clock[lane] = len(steps)
    tails[lane : lane + 1] = [len(steps)]
    steps.append(Step(kernel, lane, waits, clock))


def _lay_out(steps: Sequence[Step], outside: Collection[str]) -> tuple[dict[str, int], int]:
    """First fit. Bytes are free for a step when all their users are bound to be over, on whatever lane."""
    users: dict[str, Clock] = {}
    for index, step in enumerate(steps):
        for name in (*step.kernel.reads, *(name for name, _ in step.kernel.outputs)) if step.kernel else ():
            users.setdefault(name, [-1] * MOST_LANES)[step.lane] = index
    offsets: dict[str, int] = {}
    held: list[tuple[int, int, Clock]] = []
    for index, step in enumerate(steps):
        over = [latest - (latest == index) for latest in step.clock]
        for name, spec in step.kernel.outputs if step.kernel else ():
            if name in outside:
                continue
            size_bytes, start = -(-spec.size_bytes // ALIGNMENT) * ALIGNMENT, 0
            for low, high, last in held:
                if low >= start + size_bytes:
                    break
                start = high if any(use > done for use, done in zip(last, over, strict=True)) else start
            offsets[name], stop = start, start + size_bytes
            below = [(low, min(high, start), last) for low, high, last in held if low < start]
            above = [(max(low, stop), high, last) for low, high, last in held if high > stop]
            held = [*below, *[(start, stop, users[name])] * bool(size_bytes), *above]
    return offsets, held[-1][1] if held else 0


def schedule(kernels: Sequence[Kernel], outside: Collection[str]) -> Schedule:
    """`outside` names the tensors that go into the caller's buffers."""
    steps, tails = [Step(None, 0, [], [0] + [-1] * (MOST_LANES - 1))], [0]
    makers: dict[str, int] = {}
    for kernel in kernels:
        needs = [makers[name] for name in kernel.reads if name in makers] or [0]
        _place(kernel, _lane_for(needs, steps, tails), needs, steps, tails)
        makers.update({name: len(steps) - 1 for name, _ in kernel.outputs})
    _place(None, 0, tails[:], steps, tails)
    recorded = sorted({need for step in steps for need in step.waits})
    return Schedule(steps, {at: n for n, at in enumerate(recorded)}, len(tails), *_lay_out(steps, outside))
