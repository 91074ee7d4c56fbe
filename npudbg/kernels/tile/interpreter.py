"""Runs a program on real values. Instructions take effect in the order in which they end, so a missing flag shows."""

import operator
from bisect import bisect_right
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import msgspec
import numpy as np

from npudbg.kernels.operator import KernelFault
from npudbg.kernels.tensors import NUMPY_TYPES, Array, widened
from npudbg.kernels.tile import faults
from npudbg.kernels.tile.program import Program, Register, Source, View
from npudbg.kernels.tile.timing import Timing, run_pipes


def _product(a: Array, b: Array, *added: Array) -> Any:
    wide = np.float32 if a.dtype.kind == "f" else np.int64
    return sum(added, a.astype(wide, copy=False) @ b.astype(wide, copy=False))


def _wrapped(value: int) -> int:
    """Wrap an integer into 64 signed bits, as a register does."""
    return (value + (1 << 63)) % (1 << 64) - (1 << 63)


_SCALAR: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "//": operator.floordiv,
    "%": operator.mod,
}
_COMPUTE: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "exp": np.exp,
    "log": np.log,
    "sqrt": np.sqrt,
    "tanh": np.tanh,
    "absolute": np.abs,
    "fill": np.asarray,
    "cast": np.asarray,
    "set": np.asarray,
    "fixpipe": np.asarray,
    "matmul": _product,
    "fixpipe_relu": lambda x: np.maximum(x, 0),
    "reduce_sum": lambda x: x.sum(-1),
    "reduce_max": lambda x: x.max(-1),
}
_NO_EFFECT = ("alloc", "set_flag", "wait_flag", "barrier")


class TiledKernel:
    """A program whose instructions have their costs, with the facts about it that do not depend on values."""

    def __init__(self, program: Program) -> None:
        self.program = program

    @classmethod
    def decode(cls, data: bytes) -> "TiledKernel":
        """Read a stored kernel. Raises ValueError for bytes that no run could have written."""
        try:
            kernel = cls(msgspec.msgpack.decode(data, type=Program))
            kernel.program.check()
            kernel.timing  # noqa: B018 - timing it makes the core check the rest
        except (msgspec.DecodeError, OverflowError) as error:
            raise ValueError(str(error)) from None
        return kernel

    def encode(self) -> bytes:
        return msgspec.msgpack.encode(self.program)

    @cached_property
    def timing(self) -> Timing:
        return run_pipes(self.program)

    @cached_property
    def orders(self) -> list[list[int]]:
        """For each block, its instructions in the order in which they end, without those that never do."""
        found = []
        for block in map(self.program.block, range(len(self.program.block_starts))):
            ends = self.timing.end[block.start : block.stop]
            endless = np.count_nonzero(ends < 0)  # Their end is -1, so they sort first.
            found.append((np.argsort(ends, kind="stable")[endless:] + block.start).tolist())
        return found

    @cached_property
    def is_dynamic(self) -> bool:
        """Whether values decide an address."""
        return any(view.register is not None for instruction in self.program.instructions for view in instruction.views)

    @cached_property
    def certain_fault(self) -> KernelFault | None:
        """The first fault that happens whatever the values are."""
        for block, order in enumerate(self.orders):
            for number in order:
                if fault := faults.static_fault(self.program, number):
                    return fault
            stuck = [number for number in self.program.block(block) if self.timing.end[number] < 0]
            if stuck:
                return faults.hang_fault(self.program, stuck[0])
        return None

    def block_of(self, number: int) -> int:
        return bisect_right(self.program.block_starts, number) - 1


class Run:
    """One execution of a kernel, on its own copy of the outputs."""

    def __init__(self, kernel: TiledKernel, inputs: Sequence[Array | None], outputs: Sequence[Array]) -> None:
        self.kernel = kernel
        self.program = kernel.program
        self.outputs = [np.array(output, order="C") for output in outputs]
        given = [inputs[slot] if slot < len(inputs) else None for slot in range(self.program.inputs)]
        operands = [np.empty(0) if array is None else array for array in given] + self.outputs
        self._global = {n: np.ascontiguousarray(array).reshape(-1).view(np.uint8) for n, array in enumerate(operands)}
        self._memory = dict(self._global)
        self.registers: dict[int, Any] = {}

    def offset_of(self, view: View) -> int | None:
        """Return where a view starts, in elements, or None if that depends on a register that has no value yet."""
        moved = 0 if view.register is None else self.registers.get(view.register)
        if moved is None:
            return None
        return view.offset + int(np.clip(np.nan_to_num(float(moved)), -(2.0**62), 2.0**62))

    def array(self, view: View, offset: int) -> Array:
        buffer = self.program.buffers[view.buffer]
        if view.buffer not in self._memory:
            self._memory[view.buffer] = np.zeros(buffer.size_bytes, np.uint8)
        dtype = NUMPY_TYPES[buffer.dtype]
        if not all(view.shape):
            return np.empty(view.shape, dtype)
        item_bytes = dtype.itemsize
        strides = [stride * item_bytes for stride in view.strides]
        return np.ndarray(view.shape, dtype, self._memory[view.buffer].data, offset * item_bytes, strides)

    def _value(self, number: int, source: Source) -> Any:
        if type(source) is Register:
            return self.registers[source.instruction]
        if type(source) is not View:
            return source
        if source.register is None:
            return self.array(source, source.offset)
        offset = self.offset_of(source) or 0
        if fault := faults.view_fault(self.program, number, source, offset):
            raise fault
        return self.array(source, offset)

    def _execute(self, number: int) -> None:
        instruction = self.program.instructions[number]
        values = [self._value(number, source) for source in instruction.sources]
        if instruction.op == "get":
            self.registers[number] = widened(values[0]).item()
        elif instruction.target is None:
            if instruction.op in ("/", "//", "%") and values[1] == 0:
                raise faults.fault_at(self.program, number, "CCU_DIV0", "divides by zero")
            result = _SCALAR[instruction.op](*values)
            self.registers[number] = _wrapped(result) if type(result) is int else result
        else:
            target = self._value(number, instruction.target)
            if instruction.op == "copy":
                result = values[0]
            else:
                result = _COMPUTE[instruction.op](
                    *(widened(value) if type(value) is np.ndarray else value for value in values)
                )
            target[...] = np.reshape(result, target.shape) if np.ndim(result) else result

    def run_block(self, block: int, last: int | None = None) -> None:
        """Run a block up to and including the instruction `last`, or to its end. Raises the first fault on the way."""
        certain = self.kernel.certain_fault
        stop = certain.details["instruction"] if certain else None
        self._memory = dict(self._global)  # Each block starts with empty on-chip buffers.
        with np.errstate(all="ignore"):
            for number in self.kernel.orders[block]:
                if certain and number == stop:
                    raise KernelFault(str(certain), **certain.details)
                if self.program.instructions[number].op not in _NO_EFFECT:
                    try:
                        self._execute(number)
                    except (ValueError, TypeError, LookupError, OverflowError) as error:
                        raise faults.fault_at(
                            self.program, number, "CCU_ILLEGAL_INSTR", f"cannot run: {error}"
                        ) from None
                if number == last:
                    return
        if certain and stop in self.program.block(block):
            raise KernelFault(str(certain), **certain.details)

    def finish(self) -> list[Array]:
        """Run every block, and return the outputs."""
        for block in range(len(self.program.block_starts)):
            self.run_block(block)
        return self.outputs
