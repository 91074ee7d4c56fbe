"""Makes a program's tables of instructions that are given one at a time."""

import struct
from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np

from npudbg.kernels.tile.program import (
    COLUMNS,
    IN_REGISTER,
    INTEGER,
    OP_NUMBERS,
    OPERAND_COLUMNS,
    PARTNER,
    REAL,
    Layout,
    Program,
    Register,
    Source,
    View,
)


class Builder:
    def __init__(self) -> None:
        self.count = 0
        self.block_starts: list[int] = []
        self._code = array("q")
        self._operands = array("q")
        self._layouts: dict[Layout, int] = {}
        self._notes: dict[str, int] = {}

    def begin_block(self) -> None:
        self.block_starts.append(self.count)

    def _row_of(self, source: Source) -> tuple[int, int, int, int]:
        if type(source) is View:
            buffer, offset, layout, register = source
            number = self._layouts.setdefault(layout, len(self._layouts))
            return buffer, number, offset, -1 if register is None else register
        if isinstance(source, Register):
            return IN_REGISTER, 0, source.instruction, -1
        if isinstance(source, int):
            return INTEGER, 0, source, -1
        return REAL, 0, struct.unpack("q", struct.pack("d", source))[0], -1

    def add(
        self,
        op: str,
        pipe: int,
        site: int,
        target: View | None,
        sources: Sequence[Source],
        note: str = "",
        mode: int = 0,
        cost: tuple[int, int] = (0, 0),
    ) -> int:
        """Append an instruction to the latest block, and return its number."""
        first = len(self._operands) // len(OPERAND_COLUMNS)
        targets = 0 if target is None else 1
        for source in sources if target is None else (target, *sources):
            self._operands.extend(self._row_of(source))
        noted = self._notes.setdefault(note, len(self._notes)) if note else -1
        block = len(self.block_starts) - 1
        count = targets + len(sources)
        self._code.extend((OP_NUMBERS[op], pipe, block, site, noted, mode, -1, first, targets, count, *cost))
        self.count += 1
        return self.count - 1

    def pair(self, wait: int, partner: int) -> None:
        self._code[wait * len(COLUMNS) + PARTNER] = partner

    def program(self, **facts: Any) -> Program:
        """Return the program of the instructions so far. `facts` are its other fields."""
        return Program(
            layouts=list(self._layouts),
            code=np.array(self._code, np.int64).reshape(-1, len(COLUMNS)),
            operands=np.array(self._operands, np.int64).reshape(-1, len(OPERAND_COLUMNS)),
            notes=list(self._notes),
            block_starts=self.block_starts,
            **facts,
        )
