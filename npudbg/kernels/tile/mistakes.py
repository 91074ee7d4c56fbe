"""The mistakes in a kernel that a card does not stop for, each with its cause and its remedy.

Where values are known, a doubtful case is settled by running the kernel again: two writes of the same bytes that
agree are only a warning, and unwritten bytes count only if other ones would change the results.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from npudbg.kernels.tile import hazards
from npudbg.kernels.tile.hazards import Access, Hazard, UnwrittenRead
from npudbg.kernels.tile.interpreter import Run, TiledKernel, memory_of
from npudbg.kernels.tile.program import (
    ALIGNMENT_BYTES,
    ALLOC,
    BUFFER,
    FIRST,
    LAYOUT,
    LOAD,
    MTE2,
    OFFSET,
    OP,
    PIPES,
    SCALAR,
    SITE,
    Program,
    Remark,
    View,
)
from npudbg.kernels.tile.wording import ASCENDC_PIPES, block_title, line_of, note_of, overrun

_MOST_TRIALS = 16
_OTHER_BYTE = 0xFF


class Part(NamedTuple):
    role: str
    instruction: int
    text: str


class Mistake(NamedTuple):
    kind: str
    variety: str
    """Tells it from other mistakes of its kind at the same lines."""
    is_error: bool
    summary: str
    advice: str
    parts: list[Part]
    """The instructions that it involves, the main one first."""
    allocated: tuple[tuple[str, int, str], ...] = ()


def _who(program: Program, number: int) -> str:
    instruction = program.instruction(number)
    call = program.call_of(number)
    call = call[:1].lower() + call[1:] if " " in call else call
    return f"{call} on the {PIPES[instruction.pipe]} pipe of {block_title(program, instruction.block)}"


def _view_of(program: Program, access: Access, hazard: Hazard) -> View:
    """Return the operand with which an access takes part in a hazard."""
    instruction = program.instruction(access.instruction)
    operands = instruction.operands if access.is_write else instruction.sources
    memory, start, _ = hazard.shared
    views = [one for one in operands if isinstance(one, View) and memory_of(program, one.buffer) == memory]
    covering = (one for one in views if 0 <= start - program.buffers[one.buffer].address - one.offset < one.layout.span)
    return next(covering, views[0])


def _agree(run: Run, hazard: Hazard) -> bool:
    """Return whether two writes leave the same bytes."""
    trial = run.again()
    memory, start, stop = hazard.shared
    left = []
    for number in sorted((hazard.first.instruction, hazard.second.instruction), key=run.kernel.place_in_order):
        trial.run_through(number)
        left.append(trial.memory(memory, run.kernel.block_of(number))[start:stop].tobytes())
    return left[0] == left[1]


def _remedy(program: Program, hazard: Hazard) -> tuple[str, str]:
    """Return why two accesses are in no order, and what to do about it."""
    one, other = (program.instruction(access.instruction).pipe for access in hazard[:2])
    if not program.is_native:
        if hazard.across_blocks:
            return "blocks run in no order", "Give each block its own part of the output, as tile.tiles does."
        pair = f'"{PIPES[one]}", "{PIPES[other]}"'
        return (
            "no flag orders them",
            f"Put tile.set_flag({pair}) after the first and tile.wait_flag({pair}) before the second.",
        )
    if hazard.across_blocks:
        advice = "Offset each block's part by GetBlockIdx(), combine with SetAtomicAdd, or put SyncAll() between them."
        return "blocks run in no order", advice
    if one == other:
        return (
            "two copies on one pipe may overtake each other",
            f"Put PipeBarrier<PIPE_{ASCENDC_PIPES[one]}>() between them.",
        )
    event = f"<HardEvent::{ASCENDC_PIPES[one]}_{ASCENDC_PIPES[other]}>"
    advice = f"Put SetFlag{event} after the first and WaitFlag{event} before the second."
    if queue := program.buffers[_view_of(program, hazard.second, hazard).buffer].queue:
        if hazard.first.is_write:
            how = f"Call {queue}.EnQue after the first and {queue}.DeQue before the second"
        else:
            how = f"Call {queue}.FreeTensor only after the first, and take the tensor anew with AllocTensor"
        advice = f"{how}. If the queue does not join these two pipes, p{advice[1:]}"
    return "no flag orders them", advice


def _hazard(program: Program, hazard: Hazard, run: Run | None) -> Mistake:
    first, second = (
        Part(
            "write" if access.is_write else "read",
            access.instruction,
            f"{_who(program, access.instruction)} {'writes' if access.is_write else 'reads'} "
            f"{program.buffers[_view_of(program, access, hazard).buffer].name}",
        )
        for access in (hazard.first, hazard.second)
    )
    cause, advice = _remedy(program, hazard)
    summary = (
        f"{first.text} ({line_of(program, first.instruction)}), and {second.text} "
        f"({line_of(program, second.instruction)}). They meet on the same elements, and {cause}."
    )
    pipes = {program.instruction(access.instruction).pipe for access in (hazard.first, hazard.second)}
    may_agree = program.is_native and first.role == second.role and (hazard.across_blocks or len(pipes) == 1)
    is_harmless = run is not None and may_agree and _agree(run, hazard)
    if is_harmless:
        summary += " Both wrote the same values where they first met."
    return Mistake("pipe-hazard", str(hazard.across_blocks), not is_harmless, summary, advice, [second, first])


def _matters(run: Run, read: UnwrittenRead) -> bool:
    """Return whether other bytes in place of the unwritten ones change the outputs."""
    kernel = run.kernel
    trial = run.again()
    trial.run_through(read.instruction, stops_before=True)
    memory, start, stop = read.unwritten
    trial.memory(memory, kernel.block_of(read.instruction))[start:stop] = _OTHER_BYTE
    pairs = zip(trial.finish(), run.outputs, strict=True)
    return any(one.tobytes() != other.tobytes() for one, other in pairs)


def _unwritten(program: Program, read: UnwrittenRead, run: Run | None) -> Iterator[Mistake]:
    instruction = program.instruction(read.instruction)
    view = instruction.operands[read.slot]
    assert isinstance(view, View)
    if instruction.op == "gather" and read.is_partial:  # Its table counts as read from end to end.
        return
    if instruction.pipe != SCALAR and not (run and _matters(run, read)):
        return
    buffer = program.buffers[view.buffer]
    first, last = (
        (at - buffer.address) // view.layout.item_bytes for at in (read.unwritten.start, read.unwritten.stop - 1)
    )
    text = f"{_who(program, read.instruction)} reads elements {first:,} to {last:,} of {buffer.name}"
    summary = f"{text} ({line_of(program, read.instruction)}), which nothing has written."
    if instruction.pipe != SCALAR:
        summary += " They reach the kernel's outputs."
    advice = "Fill them first, as with Duplicate, or use a smaller count. Fresh on-chip memory is not zero."
    # Kernels copy a whole tile out, and reuse it, to get at a part of it.
    is_error = not (read.is_partial and instruction.op == "copy")
    yield Mistake("uninitialized-read", "", is_error, summary, advice, [Part("read", read.instruction, text)])


def _overruns(kernel: TiledKernel) -> Iterator[Mistake]:
    """Yield the accesses that leave their tensor or allocation but not their memory, one for each line and buffer."""
    program = kernel.program
    operands = program.operands
    owners = program.owners()
    is_view = operands[:, BUFFER] >= 0
    rows = np.flatnonzero(is_view & (program.code[owners, OP] >= LOAD) & (kernel.timing.end[owners] >= 0))
    bounds = np.array([buffer.bounds or (0, buffer.size_bytes) for buffer in program.buffers]).reshape(-1, 2)
    low, high = bounds[operands[rows, BUFFER]].T
    spans = np.array([layout.span for layout in program.layouts], np.int64)[operands[rows, LAYOUT]]
    offsets = operands[rows, OFFSET]
    is_write = rows == program.code[owners[rows], FIRST]
    is_write &= program.code[owners[rows], OP] != LOAD
    # Every allocation is padded to whole blocks, and kernels count on that to read a tail.
    is_far = (offsets < low) | (
        offsets + spans > low + (high - low + ALIGNMENT_BYTES - 1) // ALIGNMENT_BYTES * ALIGNMENT_BYTES
    )
    fault = kernel.certain_fault
    failed_site = program.code[fault.details["instruction"], SITE] if fault else -1
    strays = np.flatnonzero((spans > 0) & (is_far | (is_write & (offsets + spans > high))))
    keys = np.stack([program.code[owners[rows[strays]], SITE], operands[rows[strays], BUFFER], is_far[strays]], 1)
    for at in strays[np.unique(keys, return_index=True, axis=0)[1]].tolist() if len(strays) else ():
        number = int(owners[rows[at]])
        view = program.instruction(number).operands[rows[at] - program.code[number, FIRST]]
        assert isinstance(view, View)
        buffer = program.buffers[view.buffer]
        if program.code[number, SITE] == failed_site or (buffer.space == "gm" and buffer.bounds is None):
            continue
        text = f"{_who(program, number)} {overrun(program, view, bool(is_write[at]))}"
        summary = f"{text} ({line_of(program, number)})."
        advice = "Check the offset and the count against the tensor's size in InitBuffer, which is in bytes."
        if buffer.space == "gm":
            advice = (
                "Check the offset and the count. The last tile of the last block "
                "may be shorter: DataCopyPad copies any length."
            )
        if not is_far[at]:
            summary += " That is within the padding to 32 bytes."
        part = Part("write" if is_write[at] else "read", number, text)
        yield Mistake("out-of-bounds", buffer.name, bool(is_far[at]), summary, advice, [part], buffer.origin)


def _excess(program: Program) -> Iterator[Mistake]:
    """Yield the first buffer of each on-chip memory that does not fit in it."""
    spaces = set()
    for number, buffer in enumerate(program.buffers):
        capacity = program.capacities.get(buffer.space, 0)
        if buffer.space == "gm" or buffer.space in spaces or buffer.address + buffer.size_bytes <= capacity:
            continue
        made = np.flatnonzero(program.code[:, OP] == ALLOC)
        for found in made[program.operands[program.code[made, FIRST], BUFFER] == number][:1].tolist():
            spaces.add(buffer.space)
            needed = max(one.address + one.size_bytes for one in program.buffers if one.space == buffer.space)
            text = (
                f"{program.call_of(found)} puts {buffer.name} at bytes "
                f"{buffer.address:,} to {buffer.address + buffer.size_bytes:,}"
            )
            summary = (
                f"{text} ({line_of(program, found)}), but {buffer.space} has "
                f"{capacity:,}. The buffers need {needed:,} in all."
            )
            advice = "Use smaller tiles, or fewer buffers in each queue."
            yield Mistake("out-of-bounds", "capacity", True, summary, advice, [Part("allocated", found, text)])


def _lost_tail(kernel: TiledKernel, remark: Remark) -> Iterator[Mistake]:
    program = kernel.program
    instruction = program.instruction(remark.instruction)
    is_load = instruction.pipe == MTE2
    view = instruction.operands[is_load] if instruction.operands else None
    if not isinstance(view, View):
        return
    start = view.offset + view.layout.span
    is_global = program.buffers[view.buffer].space == "gm"
    if is_global and view.buffer < len(kernel.touched):
        for low, high in kernel.touched[view.buffer][not is_load]:
            start = max(start, high) if low <= start else start
        if start >= view.offset + view.layout.span + remark.amount:
            return
    moved, lost = (count // view.layout.item_bytes for count in (view.layout.span, remark.amount))
    text = f"{_who(program, remark.instruction)} moves {moved:,} of its {moved + lost:,} elements"
    summary = (
        f"{text} ({line_of(program, remark.instruction)}), since it rounds its length down to 32 bytes. "
        f"The last {lost:,} of them are never "
        f"{'read from' if is_load else 'written to'} {program.buffers[view.buffer].name}."
    )
    advice = "Use DataCopyPad, which takes any number of bytes, or round the count up and pad the buffers."
    yield Mistake(
        "lost-tail", "", is_global, summary, advice, [Part("read" if is_load else "write", remark.instruction, text)]
    )


def _remarked(program: Program, remark: Remark) -> Iterator[Mistake]:
    number = remark.instruction
    who = _who(program, number)
    here = line_of(program, number)
    name = program.buffers[min(remark.amount, len(program.buffers) - 1)].name if program.buffers else ""
    if remark.kind == "used_after_free":
        parts = [Part("used", number, f"{who} uses {name}"), Part("freed", remark.other, f"FreeTensor frees {name}")]
        summary = (
            f"{who} uses {name} ({here}) after FreeTensor has given it back ({line_of(program, remark.other)}). "
            "From there on, nothing keeps the next tile from being written into it."
        )
        yield Mistake("pipe-hazard", remark.kind, True, summary, "Call FreeTensor after the tensor's last use.", parts)
    elif remark.kind == "set_twice":
        flag = note_of(program, program.instruction(number))
        parts = [Part("set", number, f"{flag} is set again"), Part("set", remark.other, f"{flag} is set")]
        summary = f"{flag} is set at {line_of(program, remark.other)} and again at {here}, with no wait between."
        advice = "That is undefined, and a card may hang. Wait for each set, or use another event's id."
        yield Mistake("pipe-hazard", remark.kind, False, summary, advice, parts)
    elif remark.kind == "queue_full":
        queue = name.rpartition(".")[0] or name
        summary = f"EnQue fails ({here}), since {queue} already holds as many tensors as its depth."
        advice = f"Call {queue}.DeQue for each EnQue, or raise the queue's depth."
        yield Mistake("pipe-hazard", remark.kind, False, summary, advice, [Part("used", number, "EnQue fails")])


def find(kernel: TiledKernel, run: Run | None) -> list[Mistake]:
    """Return a kernel's mistakes. `run` is its finished run, if it has values."""
    program = kernel.program
    found = hazards.find(kernel, run)
    if not program.is_native:
        return [_hazard(program, hazard, None) for hazard in found.hazards]
    mistakes = [*_excess(program), *_overruns(kernel)]
    tail_sites = set()
    for remark in program.remarks:
        if remark.kind != "lost_tail":
            mistakes += _remarked(program, remark)
        elif program.code[remark.instruction, SITE] not in tail_sites and not (program.gap or kernel.certain_fault):
            for mistake in _lost_tail(kernel, remark):
                tail_sites.add(program.code[remark.instruction, SITE])
                mistakes.append(mistake)
    # A hazard at a line that has a mistake already follows from that one.
    explained = {program.code[one.parts[0].instruction, SITE] for one in mistakes if one.is_error}
    for trial, hazard in enumerate(found.hazards):
        sites = {program.code[access.instruction, SITE] for access in (hazard.first, hazard.second)}
        if not (sites & explained or (hazard.across_blocks and program.polls)):
            mistakes.append(_hazard(program, hazard, run if trial < _MOST_TRIALS else None))
    if not any(mistake.is_error for mistake in mistakes):
        for read in found.unwritten_reads[:_MOST_TRIALS]:
            mistakes += _unwritten(program, read, run)
    return mistakes
