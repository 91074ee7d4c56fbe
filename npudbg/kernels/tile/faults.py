"""The faults of instructions, with a card's error bits."""

from npudbg.diagnosis.error_bits import bit_named
from npudbg.kernels.operator import KernelFault
from npudbg.kernels.tile.program import ALIGNMENT_BYTES, CUBE, PIPES, SCALAR, VECTOR, Program, View
from npudbg.text import size

_OVERFLOWS = {
    "ub": "VEC_UB_WRAP_AROUND",
    "l1": "MTE_GDMA_WRITE_OVERFLOW",
    "l0a": "CUBE_L0A_WRAP_AROUND",
    "l0b": "CUBE_L0B_WRAP_AROUND",
    "l0c": "CUBE_L0C_WRAP_AROUND",
}


def fault_at(program: Program, number: int, bit: str | None, text: str, **details: object) -> KernelFault:
    """Return a fault of the instruction with that number. `bit` names the error bit that a card would set."""
    instruction = program.instructions[number]
    file, line, _ = program.sites[instruction.site]
    message = f"{instruction.op} at {file.rpartition('/')[2]}:{line} {text}"
    return KernelFault(message, instruction=number, error_bits=bit_named(bit) if bit else 0, **details)


def view_fault(program: Program, number: int, view: View, offset: int) -> KernelFault | None:
    """Return the fault of an access that leaves its buffer or is misaligned, or None if it is sound."""
    instruction = program.instructions[number]
    buffer = program.buffers[view.buffer]
    is_write = view is instruction.target
    reach = view.reach
    count = buffer.size_bytes // buffer.item_bytes
    if reach and (offset < 0 or offset + reach > count):
        if buffer.space == "gm":
            bit = "CCU_BUS_ERR" if instruction.pipe == SCALAR else "MTE_BIU_RDWR_RESP"
        elif instruction.pipe in (SCALAR, VECTOR, CUBE):
            bit = _OVERFLOWS[buffer.space]
        else:
            bit = "MTE_GDMA_WRITE_OVERFLOW" if is_write else "MTE_GDMA_READ_OVERFLOW"
        what = f"{'writes' if is_write else 'reads'} elements {offset:,} to {offset + reach - 1:,} of {buffer.name}"
        return fault_at(program, number, bit, f"{what}, which has {count:,} in {buffer.space}", overrun=buffer.name)
    offset_bytes = offset * buffer.item_bytes
    if buffer.space != "gm" and instruction.pipe != SCALAR and offset_bytes % ALIGNMENT_BYTES and reach:
        bit = "VEC_INSTR_ADDR_MISALIGN" if instruction.pipe == VECTOR else "MTE_ERR_ADDR_MISALIGN"
        pipe = PIPES[instruction.pipe]
        text = f"starts {offset_bytes:,} bytes into {buffer.name}, and the {pipe} pipe needs a multiple of 32"
        return fault_at(program, number, bit, text)
    return None


def static_fault(program: Program, number: int) -> KernelFault | None:
    """Return the fault that an instruction has whatever the values are, or None."""
    instruction = program.instructions[number]
    for view in instruction.views:
        buffer = program.buffers[view.buffer]
        if buffer.space != "gm" and buffer.address + buffer.size_bytes > program.capacities[buffer.space]:
            text = (
                f"needs {size(buffer.size_bytes)} for {buffer.name}, but {buffer.space} has "
                f"{size(program.capacities[buffer.space])}, of which {size(buffer.address)} are taken"
            )
            return fault_at(program, number, _OVERFLOWS[buffer.space], text)
        if view.register is None and (fault := view_fault(program, number, view, view.offset)):
            return fault
    return None


def hang_fault(program: Program, number: int) -> KernelFault:
    """Return the fault of a wait that never ends."""
    instruction = program.instructions[number]
    cause = "which nothing sets" if instruction.partner < 0 else "whose set is stuck behind another wait"
    text = f"holds the {PIPES[instruction.pipe]} pipe for ever: it waits for {instruction.note}, {cause}"
    return fault_at(program, number, None, text, hangs=True)
