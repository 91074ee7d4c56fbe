"""The faults of instructions, with a card's error bits."""

from npudbg.diagnosis.error_bits import bit_named
from npudbg.kernels.operator import KernelFault
from npudbg.kernels.tile import wording
from npudbg.kernels.tile.program import CUBE, PIPES, SCALAR, SITE, VECTOR, Program, View
from npudbg.text import size

_OVERFLOWS = {
    "ub": "VEC_UB_WRAP_AROUND",
    "l1": "MTE_GDMA_WRITE_OVERFLOW",
    "l0a": "CUBE_L0A_WRAP_AROUND",
    "l0b": "CUBE_L0B_WRAP_AROUND",
    "l0c": "CUBE_L0C_WRAP_AROUND",
    "bias": "MTE_GDMA_WRITE_OVERFLOW",
}


def reachable(program: Program, number: int) -> tuple[int, int]:
    """Return the offsets of a buffer between which an access does not fault. If it does not fit, they are reversed.

    Ascend C's tensors are only addresses, so a kernel can run past one for as far as its memory goes.
    """
    buffer = program.buffers[number]
    if buffer.space == "gm":
        return 0, buffer.size_bytes if number < program.inputs + program.outputs else 0
    room = program.capacities.get(buffer.space, 0) - buffer.address
    if program.is_native:
        return -buffer.address, room
    return 0, buffer.size_bytes if buffer.size_bytes <= room else -1


def fault_at(program: Program, number: int, bit: str | None, text: str, **details: object) -> KernelFault:
    """Return a fault of the instruction with that number. `bit` names the error bit that a card would set."""
    site = program.sites[program.code[number, SITE]]
    message = f"{program.call_of(number)} at {wording.line_of(program, number)} {text}"
    if program.is_native:
        details["site"] = site
    return KernelFault(message, instruction=number, error_bits=bit_named(bit) if bit else 0, **details)


def _overflow_bit(space: str, pipe: int, is_write: bool) -> str:
    if space == "gm":
        return "CCU_BUS_ERR" if pipe == SCALAR else "MTE_BIU_RDWR_RESP"
    if pipe in (SCALAR, VECTOR, CUBE):
        return _OVERFLOWS[space]
    return "MTE_GDMA_WRITE_OVERFLOW" if is_write else "MTE_GDMA_READ_OVERFLOW"


def view_fault(program: Program, number: int, slot: int, offset: int | None = None) -> KernelFault:
    """Return the fault of an instruction that stopped its kernel, or whose operand is out of reach or misaligned."""
    if (stop := program.stop) and stop.instruction == number:
        return fault_at(program, number, stop.bit, stop.text, **stop.details)
    instruction = program.instruction(number)
    view = instruction.operands[slot] if instruction.operands else None
    if not isinstance(view, View):
        return fault_at(program, number, "CCU_ILLEGAL_INSTR", "stops the core")
    offset = view.offset if offset is None else offset
    buffer = program.buffers[view.buffer]
    capacity = program.capacities.get(buffer.space, 0)
    is_write = slot == 0 and instruction.target is not None
    low, high = reachable(program, view.buffer)
    if high < low:
        text = (
            f"needs {size(buffer.size_bytes)} for {buffer.name}, but {buffer.space} has "
            f"{size(capacity)}, of which {size(buffer.address)} are taken"
        )
        return fault_at(program, number, _OVERFLOWS[buffer.space], text)
    if not low <= offset <= high - view.layout.span:
        text = wording.overrun(program, view._replace(offset=offset), is_write)
        if program.is_native and buffer.space != "gm":
            text += f". It lies at {buffer.address:,}, so that is outside the {capacity:,} bytes of {buffer.space}"
        return fault_at(
            program, number, _overflow_bit(buffer.space, instruction.pipe, is_write), text, overrun=buffer.name
        )
    bit = "VEC_INSTR_ADDR_MISALIGN" if instruction.pipe == VECTOR else "MTE_ERR_ADDR_MISALIGN"
    where = f"{offset:,} bytes into {buffer.name}"
    if not program.is_native:
        return fault_at(
            program, number, bit, f"starts {where}, and the {PIPES[instruction.pipe]} pipe needs a multiple of 32"
        )
    text = f"starts {where}, at the misaligned address {buffer.address + offset:,} of {buffer.space}"
    text += f". The {PIPES[instruction.pipe]} pipe needs a multiple of 32"
    return fault_at(program, number, bit, text, overrun=buffer.name)


def hang_fault(program: Program, number: int) -> KernelFault:
    """Return the fault of a wait that never ends."""
    instruction = program.instruction(number)
    cause = "which nothing sets" if instruction.partner < 0 else "whose set is stuck behind another wait"
    awaited = wording.note_of(program, instruction)
    text = f"holds the {PIPES[instruction.pipe]} pipe for ever: it waits for {awaited}, {cause}"
    return fault_at(program, number, None, text, hangs=True)
