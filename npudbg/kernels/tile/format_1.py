"""Reads a tile kernel as trace format 1 stored it: a list of instructions, whose views count elements."""

from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from npudbg.kernels.tile.building import Builder
from npudbg.kernels.tile.program import Buffer, Index, Layout, Program, Register, Size, Source, View


class _Register(Struct, array_like=True, tag=0):
    instruction: Index


class _View(Struct, array_like=True, tag=1):
    buffer: Index
    offset: int
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    register: Index | None = None


class _Instruction(Struct, array_like=True):
    op: str
    pipe: Index
    site: Index
    target: _View | None = None
    sources: tuple[_View | _Register | int | float, ...] = ()
    note: str = ""
    partner: int = -1
    cycles: int = 0
    latency: int = 0


class _Program(Struct, array_like=True):
    on_cube: bool
    is_built_in: bool
    capacities: dict[str, Annotated[int, Meta(ge=0, le=1 << 38)]]
    inputs: Index
    outputs: Index
    buffers: list[Buffer]
    instructions: list[_Instruction]
    block_starts: list[Index]
    sites: list[tuple[str, int, str]]
    sources: dict[str, str]
    cores: Annotated[int, Meta(ge=1)] = 1


def is_format_1(data: bytes) -> bool:
    return data[:1] in (b"\x9a", b"\x9b")  # MessagePack's marks for arrays of ten and eleven items.


def decode(data: bytes) -> Program:
    old = msgspec.msgpack.decode(data, type=_Program)

    def view_of(view: _View) -> View:
        buffer = old.buffers[view.buffer]
        strides = tuple(stride * buffer.item_bytes for stride in view.strides)
        layout = Layout(buffer.dtype, view.shape, strides)
        return View(view.buffer, view.offset * buffer.item_bytes, layout, view.register)

    def source_of(source: _View | _Register | int | float) -> Source:
        if isinstance(source, _View):
            return view_of(source)
        return Register(source.instruction) if isinstance(source, _Register) else source

    builder = Builder()
    for start, stop in zip(old.block_starts, [*old.block_starts[1:], None], strict=True):
        builder.begin_block()
        for one in old.instructions[start:stop]:
            target = view_of(one.target) if one.target else None
            sources = [source_of(source) for source in one.sources]
            number = builder.add(one.op, one.pipe, one.site, target, sources, one.note, 0, (one.cycles, one.latency))
            builder.pair(number, one.partner)
    facts = msgspec.structs.asdict(old)
    del facts["instructions"], facts["block_starts"]
    return builder.program(**facts)
