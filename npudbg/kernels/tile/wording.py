"""Words for instructions and their operands."""

from npudbg.kernels.tile.program import (
    FREE,
    IMPLIED,
    PIPES,
    PLAIN,
    SITE,
    TAKE,
    Instruction,
    Program,
    Register,
    Source,
    View,
)

ASCENDC_PIPES = ("S", "MTE2", "MTE1", "M", "V", "FIX", "MTE3")
_SILENT_OPERANDS = ("set_flag", "wait_flag", "stop")


def line_of(program: Program, number: int) -> str:
    file, line, _ = program.sites[program.code[number, SITE]]
    return f"{file.rpartition('/')[2]}:{line}"


def block_title(program: Program, block: int) -> str:
    """Return a block's name. In a mixed kernel, cube and vector cores count their blocks apart."""
    if program.lanes == 1:
        return f"block {block}"
    group, lane = divmod(block, program.lanes)
    return f"vector block {group * (program.lanes - 1) + lane - 1}" if lane else f"cube block {group}"


def note_of(program: Program, instruction: Instruction) -> str:
    """Return what a flag or a barrier waits for, or what an instruction prints."""
    if instruction.note or instruction.op not in ("set_flag", "wait_flag"):
        return instruction.note
    source = instruction.pipe
    target = (instruction.mode >> 4 & 15) % len(PIPES)
    if instruction.op == "wait_flag":
        source, target = target, source
    if instruction.event == IMPLIED:
        return f"{PIPES[source]} to finish, with no flag in the source"
    view = instruction.sources[0] if instruction.sources else None
    if instruction.event == PLAIN or not isinstance(view, View):
        return f"flag {instruction.mode >> 8} of {ASCENDC_PIPES[source]}_{ASCENDC_PIPES[target]}"
    verb = "free" if instruction.event in (TAKE, FREE) else "fill"
    return f"{PIPES[source]} to {verb} {program.buffers[view.buffer].name}"


def source_text(program: Program, source: Source) -> str:
    """Return an instruction's operand as text, such as `r7`, `0.5` or `x+128[4,32]`. The offset counts elements."""
    if isinstance(source, Register):
        return f"r{source.instruction}"
    if not isinstance(source, View):
        return f"{source:g}" if isinstance(source, float) else str(source)
    text = program.buffers[source.buffer].name
    elements, rest = divmod(source.offset, source.layout.item_bytes)
    if source.offset:
        text += f"{source.offset:+}B" if rest else f"{elements:+}"
    if source.register is not None:
        text += f"+r{source.register}"
    return f"{text}{list(source.layout.shape)}".replace(" ", "")


def text(program: Program, number: int) -> str:
    """Return an instruction as text, such as `add z[64] ← x[64], y[64]`."""
    instruction = program.instruction(number)
    words = [program.call_of(number)]
    if instruction.target:
        words += [source_text(program, instruction.target), "←"]
    elif instruction.op == "get" or not instruction.op[:1].isalpha():  # Scalar instructions fill a register.
        words += [f"r{number}", "←"]
    if instruction.op == "store":
        words.append("a scalar")
    elif instruction.sources and instruction.op not in _SILENT_OPERANDS:
        words.append(", ".join(source_text(program, source) for source in instruction.sources))
    if note := note_of(program, instruction).strip():
        words.append(f"({note})")
    return " ".join(words)


def overrun(program: Program, view: View, is_write: bool) -> str:
    """Say which elements a view takes of a buffer that has fewer."""
    buffer = program.buffers[view.buffer]
    item_bytes = view.layout.item_bytes
    start, stop = buffer.bounds or (0, buffer.size_bytes)
    first = (view.offset - start) // item_bytes
    last = (view.offset - start + view.layout.span - 1) // item_bytes
    what = f"{'writes' if is_write else 'reads'} elements {first:,} to {last:,} of {buffer.name}"
    return f"{what}, which has {(stop - start) // item_bytes:,} in {buffer.space}"
