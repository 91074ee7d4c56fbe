"""Makes a program of what the library has listed: block after block, with global addresses as offsets of operands."""

import re
import signal
from collections import Counter

import numpy as np

from npudbg.frontends.native.ascendc import naming
from npudbg.frontends.native.ascendc.listing import EFFORT_VARIABLE, GLOBAL, Lister, most_effort
from npudbg.frontends.native.ascendc.naming import KernelFacts, Site
from npudbg.frontends.native.ascendc.protocol import CORES, REASONS
from npudbg.kernels.tensors import EVERY_TYPE
from npudbg.kernels.tile import wording
from npudbg.kernels.tile.program import (
    BLOCK,
    BUFFER,
    COLUMNS,
    COUNT,
    FIRST,
    LAYOUT,
    NOTE,
    OFFSET,
    OP,
    PARTNER,
    PIPE,
    REMARKS,
    SCALAR,
    SCALAR_CODE,
    SITE,
    SPACES,
    STOP,
    WAIT_FLAG,
    Buffer,
    Program,
    Remark,
    Stop,
    Table,
    dense,
)
from npudbg.runtime.ops.kernels import Listing
from npudbg.runtime.state.reach import Region

_KEPT_OF_ENDLESS = 20_000
_NEAR_BYTES = 1 << 20
"""An operand starts at the kernel's pointer if its first access is this near, so that indices count from there."""
_SIGNALS = {
    signal.SIGFPE: ("divides an integer by zero", "CCU_DIV0"),
    signal.SIGILL: ("runs into a trap", None),
    signal.SIGTRAP: ("runs into a trap", None),
    signal.SIGABRT: ("aborts", None),
}


class Finisher:
    def __init__(self, lister: Lister, request: str, kernel: KernelFacts, arguments: bytes) -> None:
        self._lister = lister
        self._bench = lister.bench
        self._state = state = lister.bench.state
        self._kernel = kernel
        self._arguments = arguments
        self._request = request
        self._reason = REASONS[state.answer] if request == "stopped" else "own_limit" if request == "no_memory" else ""
        self._lanes = {"mix_1_1": 2, "mix_1_2": 3}.get(CORES[state.kind], 1) if state.is_split else 1
        self._numbers: Table = np.empty(0, np.int64)
        """For each row of the workbench, its place in the program, or -1."""
        self._places: Table = np.empty(0, np.int64)
        """The same for each of its buffers."""
        self._failed = 0

    def _code(self) -> Table:
        """Return the rows that are kept, in the order in which they were listed."""
        state = self._state
        count = state.count if state.listed < 0 else state.listed
        if self._reason == "endless":
            count = min(count, _KEPT_OF_ENDLESS)
        failed = self._lister.failed
        rows = np.arange(count if failed is None else min(count, failed))
        rows = rows if failed is None else np.append(rows, failed)
        code: Table = self._bench.code[rows]
        if self._request == "no_memory" or not len(code):
            idle = np.zeros((1, len(COLUMNS)), np.int64)
            idle[0, [OP, SITE, NOTE, PARTNER]] = STOP if self._reason else SCALAR_CODE, -1, -1, -1
            code = np.concatenate([code, idle])
        return code

    def _sorted(self, code: Table) -> tuple[Table, Table]:
        """Return the code block after block, and its operands."""
        order = np.argsort(code[:, BLOCK], kind="stable")
        self._numbers = np.full(len(code) + 1, -1)
        self._numbers[order] = np.arange(len(code))
        self._failed = int(self._numbers[len(code) - 1])
        code = code[order]
        waits = code[:, OP] == WAIT_FLAG
        code[waits, PARTNER] = self._renumbered(code[waits, PARTNER])
        code[code[:, OP] < WAIT_FLAG, PARTNER] = -1
        firsts = np.cumsum(code[:, COUNT]) - code[:, COUNT]
        rows = np.repeat(code[:, FIRST] - firsts, code[:, COUNT]) + np.arange(code[:, COUNT].sum())
        code[:, FIRST] = firsts
        return code, self._bench.operands[rows]

    def _renumbered(self, rows: Table) -> Table:
        kept = len(self._numbers) - 1 - (self._lister.failed is not None)
        return self._numbers[np.where(rows < kept, rows, -1)]

    def _sites(self) -> tuple[list[Site], list[str]]:
        """Return the line and the call of each site, and last the kernel's own."""
        sites = []
        calls = []
        latest = self._kernel.site
        for words in self._bench.sites.entries():
            site, call = naming.site_of(words, self._kernel)
            latest = site or latest
            sites.append(latest)
            calls.append(call)
        return [*sites, self._kernel.site], [*calls, "The code"]

    def _on_chip(self, words: list[int], number: int, sites: list[Site]) -> Buffer:
        space, address, size_bytes, site, slot = words
        dtype = EVERY_TYPE[self._bench.extents[number, 0]] if self._bench.extents[number, 0] >= 0 else "uint8"
        item_bytes = dense(dtype, ()).item_bytes
        name = (naming.name_at(sites[site]) if site >= 0 else "") or SPACES[space]
        shape = (-(-size_bytes // item_bytes),)
        queue = name if slot >= 0 else ""
        return Buffer(f"{name}.{slot}" if queue else name, SPACES[space], dtype, shape, address, queue)  # type: ignore[arg-type]

    def _given(self, region: Region) -> tuple[int, str, int, int]:
        """Return the first argument that points into a region: its offset, its name, the pointer and its type."""
        for name, offset, size_bytes, dtype in self._kernel.parameters:
            for at in range(offset + -offset % 8, offset + size_bytes - 7, 8):
                pointer = int.from_bytes(self._arguments[at : at + 8], "little")
                if region.start <= pointer < max(region.stop, region.start + 1):
                    return at, name if size_bytes == 8 else f"{name}_{(at - offset) // 8}", pointer, dtype
        return len(self._arguments), "gm", region.start, -1

    def _type_of(self, number: int, operands: Table, typed_rows: Table, pointed_to: int) -> str:
        """Return the one type that tensors give a global buffer, or else its pointer's, or else that of plain words."""
        layouts = self._lister.layouts
        own = operands[:, BUFFER] == number
        typed = {layouts[at].dtype for at in np.flatnonzero(np.bincount(operands[own & typed_rows, LAYOUT])).tolist()}
        if not typed and pointed_to >= 0 and EVERY_TYPE[pointed_to] != "uint8":
            return EVERY_TYPE[pointed_to]
        typed = typed or {layouts[at].dtype for at in np.flatnonzero(np.bincount(operands[own, LAYOUT])).tolist()}
        return typed.pop() if len(typed) == 1 else "uint8"

    def _buffers(self, program: Program) -> list[int]:
        """Give the program its buffers, operands first, and return where those start."""
        operands = program.operands
        entries = self._bench.buffers.entries()
        is_plain = np.array([call in ("A load", "A store") for call in program.calls])
        typed_rows = ~is_plain[program.code[program.owners(), SITE]]
        sides: tuple[list[tuple[int, int, int, Buffer]], ...] = [], [], []  # Inputs, outputs and the rest.
        for number, words in enumerate(entries):
            if words[0] != GLOBAL:
                sides[2].append((0, number, 0, self._on_chip(words, number, program.sites)))
                continue
            region = self._lister.regions[words[-1]]
            order, name, pointer, pointed_to = self._given(region)
            read_start, read_stop, write_start, write_stop = self._bench.extents[number].tolist()
            stop = max(read_stop, write_stop)
            start = min(read_start, write_start) if stop else pointer
            if 0 < start - pointer <= _NEAR_BYTES:
                start = pointer
            dtype = self._type_of(number, operands, typed_rows, pointed_to)
            size_bytes = max(stop - start, 0)
            dtype = "uint8" if size_bytes % dense(dtype, ()).item_bytes else dtype
            bounds = (region.start - start, region.stop - start) if region.title else None
            buffer = Buffer(
                name, "gm", dtype, (size_bytes // dense(dtype, ()).item_bytes,), 0, "", bounds, region.origin
            )
            for side, is_there in zip(sides, (read_stop, write_stop, not stop), strict=True):
                if is_there:
                    side.append((order, number, start, buffer))
        listed = [one for side in sides for one in sorted(side, key=lambda one: one[:2])]
        names = Counter[str]()
        for buffer in {number: buffer for _, number, _, buffer in listed}.values():
            names[buffer.name] += 1
            if (repeat := names[buffer.name]) > 1:
                buffer.queue = buffer.queue and f"{buffer.queue}_{repeat}"
                stem, dot, slot = buffer.name.rpartition(".") if buffer.queue else (buffer.name, "", "")
                buffer.name = f"{stem}_{repeat}{dot}{slot}"
        self._places = np.zeros(len(entries), np.int64)
        starts = np.zeros(len(entries), np.int64)
        for place, (_, number, start, _) in enumerate(
            listed
        ):  # Views of a buffer that is on both sides take the output.
            self._places[number] = place
            starts[number] = start - (1 << 64 if start >> 63 else 0)
        views = operands[:, BUFFER] >= 0
        operands[views, OFFSET] -= starts[operands[views, BUFFER]]
        operands[views, BUFFER] = self._places[operands[views, BUFFER]]
        program.buffers = [buffer for *_, buffer in listed]
        program.inputs = len(sides[0])
        program.outputs = len(sides[1])
        return [start for _, _, start, _ in listed[: program.inputs + program.outputs]]

    def _message(self, program: Program) -> str:
        """Return the library's message, with names for the buffers, queues and instructions that it has numbered."""

        def named(found: re.Match[str]) -> str:
            number = int(found[2])
            if found[1] == "i":
                place = self._renumbered(np.array([number]))[0]
                return f" at {wording.line_of(program, place)}" if place >= 0 else ""
            buffer = program.buffers[self._places[number]]
            return str(buffer.queue if found[1] == "q" else buffer.name)

        text: str = self._state.message.decode(errors="replace")
        return re.sub("\1([bqi])(-?[0-9]+);", named, text) if self._reason == "hangs" else text

    def _bad_address(self, program: Program) -> Stop:
        state = self._state
        region = self._lister.regions[self._bench.buffers.entries(state.answer)[0][-1]]
        address = state.address % (1 << 64)
        name = program.buffers[self._places[state.answer]].name
        text = f"reaches {state.size:,} bytes at {address:#x}, which {self._lister.unreachable}"
        if region.title:
            text += f". They start {address - region.start:,} bytes into {name}, {region.title}"
        bit = "CCU_BUS_ERR" if program.code[self._failed, PIPE] == SCALAR else "MTE_BIU_RDWR_RESP"
        details: dict[str, int | bool | str] = {"overrun": name}
        if region.is_freed:
            details["freed"] = True
        return Stop(self._failed, text, bit, details)

    def _stop(self, program: Program) -> Stop | None:
        at = self._failed
        if self._lister.unreachable:
            return self._bad_address(program)
        if self._reason == "signal" and self._state.size in _SIGNALS:
            return Stop(at, *_SIGNALS[self._state.size])
        if self._reason == "signal":
            text = f"crashes on the address {self._state.address % (1 << 64):#x}"
            return Stop(at, f"{text}. If that is in global memory, build its file with bisheng", "CCU_BUS_ERR")
        if self._reason == "too_deep":
            return Stop(at, "overflows the stack", "CCU_CALL_DEPTH_OVRFLW")
        if self._reason == "endless":
            text = f"is in an endless loop: its block has not ended after {most_effort():,} steps"
            return Stop(at, f"{text} (set {EFFORT_VARIABLE} for more)", None, {"hangs": True, "endless": True})
        if self._request == "no_memory":
            return Stop(at, "needs address space that this process lacks. Lift `ulimit -v`", None, {"on_host": True})
        details: dict[str, dict[str, int | bool | str]] = {"hangs": {"hangs": True}, "own_limit": {"on_host": True}}
        if self._reason in ("traps", "misuse", "hangs", "own_limit"):
            return Stop(at, self._message(program), None, details.get(self._reason, {}))
        return None

    def _note_gap(self, program: Program) -> None:
        state = self._state
        program.polls = bool(state.polls)
        if self._reason == "no_values":
            program.code[self._failed, OP] = SCALAR_CODE
            program.gap = "reads values, which --timing-only does not have, so it is timed and checked only up to there"
        elif state.listed >= 0 or self._reason == "endless":
            program.gap = f"is too long to list whole, so only its first {len(program.code):,} instructions are checked"
            program.stretch = max(state.work / max(state.listed_work, 1), 1) if state.listed >= 0 else 1
        elif state.polls:
            program.gap = "has blocks that wait for each other through global memory, so their order is not checked"

    def listing(self, capacities: dict[str, int]) -> Listing:
        state = self._state
        code, operands = self._sorted(self._code())
        sites, calls = self._sites()
        code[code[:, SITE] < 0, SITE] = len(sites) - 1
        texts = self._bench.text[: state.text_bytes].tobytes().decode(errors="replace").split("\0")
        program = Program(
            language="ascendc",
            on_cube=CORES[state.kind] not in ("unnamed", "vector"),
            capacities=capacities,
            inputs=0,
            outputs=0,
            buffers=[],
            layouts=self._lister.layouts,
            code=code,
            operands=operands,
            notes=texts[: code[:, NOTE].max() + 1],
            block_starts=np.searchsorted(code[:, BLOCK], np.arange(state.blocks * self._lanes)).tolist(),
            sites=sites,
            calls=calls,
            lanes=self._lanes,
        )
        pointers = self._buffers(program)
        for kind, *rows, amount in self._bench.remarks[: state.remark_count].tolist():
            number, other = self._renumbered(np.array(rows)).tolist()
            if number >= 0:
                is_size = REMARKS[kind] in ("lost_tail", "set_twice")
                program.remarks.append(
                    Remark(REMARKS[kind], number, other, amount if is_size else int(self._places[amount]))
                )
        program.stop = self._stop(program)
        self._note_gap(program)
        results = []
        if program.gap and self._lister.failed is None:
            outputs = zip(pointers[program.inputs :], program.buffers[program.inputs :], strict=False)
            results = [self._lister.memory.changes(pointer, buffer.size_bytes) for pointer, buffer in outputs]
        elif program.gap and not program.stop and self._reason != "no_values":
            program.stop = Stop(self._failed, "reaches outside its memory, or is misaligned", None, {"overrun": ""})
        return Listing(program.encode(), pointers, "".join(texts), results)
