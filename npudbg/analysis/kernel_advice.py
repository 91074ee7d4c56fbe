"""What bounds a kernel's block, what double buffering would gain, and which instruction last wrote some bytes."""

from collections import Counter
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from npudbg.analysis.kernel import OpenKernel
from npudbg.kernels.tile.interpreter import Run, memory_of
from npudbg.kernels.tile.program import (
    BLOCK,
    BUFFER,
    FIRST,
    LAYOUT,
    MODE,
    OFFSET,
    OP,
    PARTNER,
    PIPES,
    TAKE,
    TARGETS,
    WAIT_FLAG,
    Layout,
    Table,
)
from npudbg.kernels.tile.timing import run_pipes
from npudbg.text import size

_WORTH_SAYING = 0.02


class Bound(NamedTuple):
    pipe: str
    share: float
    """How much of the block's time that pipe is busy."""
    doubled_cycles: int | None
    """The block's cycles if each queue of one buffer had two, or None if it has no such queue."""
    advice: str


def _with_second_buffers(opened: OpenKernel, block: int, single: list[int]) -> int:
    """Time a block again, with each wait for a free buffer of these queues released by the free before last."""
    program = opened.program
    code = program.code.copy()
    waits = np.flatnonzero((code[:, BLOCK] == block) & (code[:, OP] == WAIT_FLAG) & (code[:, MODE] & 15 == TAKE))
    for buffer in single:
        own = waits[program.operands[code[waits, FIRST], BUFFER] == buffer]
        code[own, PARTNER] = np.append(program.block(block).start, code[own, PARTNER])[: len(own)]
    return run_pipes(program, code).block_cycles[block]


@lru_cache(64)
def bound_of(opened: OpenKernel, block: int) -> Bound:
    program = opened.program
    total = opened.timing.block_cycles[block]
    busy, pipe = max(((busy, pipe) for pipe, (busy, _) in opened.pipe_use(block).items()), default=(0, 0))
    numbers = program.block(block)
    rows = program.owners()
    used = np.unique(program.operands[(rows >= numbers.start) & (rows < numbers.stop), BUFFER])
    queued = [at for at in used.tolist() if at >= 0 and program.buffers[at].queue]
    depths = Counter(program.buffers[at].queue for at in queued)
    single = [at for at in queued if depths[program.buffers[at].queue] == 1]
    doubled = None
    if not single:
        overlap = f"With all pipes side by side it could save at most {1 - busy / total:.0%}"
        advice = f"Its queues are double buffered already. {overlap}." if queued else f"It has no queues. {overlap}."
    elif 1 - (doubled := _with_second_buffers(opened, block, single)) / total < _WORTH_SAYING:
        advice = "Double buffering would gain nothing."
    else:
        buffers = [program.buffers[at] for at in single]
        space = buffers[0].space
        more = sum(one.size_bytes for one in buffers if one.space == space)
        taken = max(
            program.buffers[at].address + program.buffers[at].size_bytes
            for at in used
            if at >= 0 and program.buffers[at].space == space
        )
        advice = (
            f"Double buffering {', '.join(one.queue for one in buffers)} would save "
            f"{1 - doubled / total:.0%}, for {size(more)} more of {space}"
        )
        advice += "." if taken + more <= program.capacities[space] else ", which fit only with smaller tiles."
    return Bound(PIPES[pipe], busy / total, doubled, advice)


def element_offsets(layout: Layout) -> Table:
    """Return the offset in bytes of each element of a view."""
    offsets = np.zeros((), np.int64)
    for axis, (count, stride) in enumerate(zip(layout.shape, layout.strides, strict=True)):
        is_picked = layout.picks and axis == len(layout.shape) - 1
        offsets = offsets[..., None] + (np.array(layout.picks) if is_picked else np.arange(count) * stride)
    return offsets


def last_writer(run: Run, buffer: int, offset: int, block: int | None, place: int) -> tuple[int, int] | None:
    """Return the last instruction to write a byte of a buffer before a place in the order, and which of its elements.

    For an on-chip buffer, `block` says whose. The run must have come that far, for addresses that depend on values.
    """
    program = run.program
    order = run.kernel.order[:place]
    order = order[program.code[order, TARGETS] > 0]
    targets = run.resolved_operands()[program.code[order, FIRST]]
    memories = np.array([memory_of(program, at) for at in range(len(program.buffers))])
    addresses = np.array([one.address for one in program.buffers])
    spans = np.array([layout.span for layout in program.layouts], np.int64)
    within = addresses[buffer] + offset - addresses[targets[:, BUFFER]] - targets[:, OFFSET]
    fits = (memories[targets[:, BUFFER]] == memories[buffer]) & (within >= 0) & (within < spans[targets[:, LAYOUT]])
    if program.buffers[buffer].space != "gm":
        fits &= program.code[order, BLOCK] == block
    for at in np.flatnonzero(fits)[::-1].tolist():
        layout = program.layouts[targets[at, LAYOUT]]
        apart = within[at] - element_offsets(layout).ravel()
        for element in np.flatnonzero((apart >= 0) & (apart < layout.item_bytes))[-1:].tolist():
            return int(order[at]), element
    return None
