"""Puts kernels on streams, joins those with the fewest events, and lays their tensors out in a workspace.

A lane is one of the streams that a model runs on. Lane 0 is the caller's stream.
"""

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


def _lane_for(needs: Sequence[int], steps: Sequence[Step], last_steps: list[int]) -> int:
    """Pick the lane for a step that needs these steps: one whose last step it waits for anyway, or else a new one."""
    clock = [max(steps[need].clock[lane] for need in needs) for lane in range(MOST_LANES)]
    direct = [lane for lane, last in enumerate(last_steps) if last in needs]
    free = direct or [lane for lane, last in enumerate(last_steps) if last <= clock[lane]]
    if free:
        return free[0]
    return len(last_steps) if len(last_steps) < MOST_LANES else steps[max(needs)].lane


def _place(kernel: Kernel | None, lane: int, needs: Sequence[int], steps: list[Step], last_steps: list[int]) -> None:
    """Append a step to a lane, with the waits that it takes to come after `needs`."""
    is_new_lane = lane == len(last_steps)
    clock = [-1] * MOST_LANES if is_new_lane else steps[last_steps[lane]].clock.copy()
    waits = []
    # Later steps come first, since waiting for one may make waiting for an earlier one needless.
    for need in sorted(set(needs), reverse=True):
        if clock[steps[need].lane] < need:
            waits.append(need)
            clock = list(map(max, clock, steps[need].clock))
    clock[lane] = len(steps)
    if is_new_lane:
        last_steps.append(len(steps))
    else:
        last_steps[lane] = len(steps)
    steps.append(Step(kernel, lane, waits, clock))


class _Extent(NamedTuple):
    """Bytes of the workspace, and the last steps that use the tensor in them."""

    start: int
    stop: int
    last_uses: Clock


def _first_fit(extents: Sequence[_Extent], size_bytes: int, finished: Clock) -> int:
    """Return the lowest offset with enough bytes that no unfinished step uses."""
    start = 0
    for extent in extents:
        if extent.start >= start + size_bytes:
            break
        if any(use > done for use, done in zip(extent.last_uses, finished, strict=True)):
            start = extent.stop
    return start


def _overlaid(extents: Sequence[_Extent], new: _Extent) -> list[_Extent]:
    """Return the extents, in order, with `new` in place of what it covers."""
    below = [_Extent(start, min(stop, new.start), uses) for start, stop, uses in extents if start < new.start]
    above = [_Extent(max(start, new.stop), stop, uses) for start, stop, uses in extents if stop > new.stop]
    return [*below, new, *above] if new.stop > new.start else [*below, *above]


def _lay_out(steps: Sequence[Step], outside: Collection[str]) -> tuple[dict[str, int], int]:
    """Return each tensor's offset in the workspace, and the workspace's size.

    Bytes are free for a step when all their users are bound to be over, on whatever lane.
    """
    kernels = [(index, step, step.kernel) for index, step in enumerate(steps) if step.kernel]
    last_uses: dict[str, Clock] = {}
    for index, step, kernel in kernels:
        for name in (*kernel.reads, *(name for name, _ in kernel.outputs)):
            last_uses.setdefault(name, [-1] * MOST_LANES)[step.lane] = index
    offsets: dict[str, int] = {}
    extents: list[_Extent] = []
    for index, step, kernel in kernels:
        finished = step.clock.copy()
        finished[step.lane] = index - 1  # The step itself is not over.
        for name, spec in kernel.outputs:
            if name not in outside:
                size_bytes = (spec.size_bytes + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT
                offsets[name] = _first_fit(extents, size_bytes, finished)
                extents = _overlaid(extents, _Extent(offsets[name], offsets[name] + size_bytes, last_uses[name]))
    return offsets, extents[-1].stop if extents else 0


def schedule(kernels: Sequence[Kernel], outside: Collection[str]) -> Schedule:
    """Schedule the kernels. `outside` names the tensors that go into the caller's buffers."""
    steps = [Step(None, 0, [], [0] + [-1] * (MOST_LANES - 1))]
    last_steps = [0]  # For each lane so far.
    makers: dict[str, int] = {}
    for kernel in kernels:
        needs = [makers[name] for name in kernel.reads if name in makers] or [0]
        _place(kernel, _lane_for(needs, steps, last_steps), needs, steps, last_steps)
        makers.update({name: len(steps) - 1 for name, _ in kernel.outputs})
    _place(None, 0, last_steps[:], steps, last_steps)
    recorded = sorted({need for step in steps for need in step.waits})
    events = {step: number for number, step in enumerate(recorded)}
    offsets, workspace_bytes = _lay_out(steps, outside)
    return Schedule(steps, events, len(last_steps), offsets, workspace_bytes)
