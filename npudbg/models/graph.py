"""A compiled model, and the file that holds it: plain data, with no code in it."""

import struct
from math import prod
from typing import Annotated, Any, Literal

import msgspec
import xxhash
from msgspec import Meta, Struct

from npudbg.errors import NpudbgError
from npudbg.kernels.tensors import STORED_TYPES, Array, Shape, Spec

MODEL_VERSION = 1
MAGIC = b"NPUDBGOM"
ALIGNMENT = 512
GEAR_INPUT = "ascend_mbatch_shape_data"
_HEADER = struct.Struct("<8sIQQ")  # The magic, the version, the graph's length, and a hash of all that follows.
_VENDOR_MAGIC = b"IMOD"

Size = Annotated[int, Meta(ge=0, le=1 << 48)]


class Port(Struct, frozen=True):
    """An input or output. A size of -1 is open, and may have bounds. With no shape even the rank is."""

    name: str
    tensor: str
    """Its name among the nodes."""
    dtype: str
    shape: Shape | None
    bounds: tuple[tuple[int, int], ...] = ()

    @property
    def spec(self) -> Spec | None:
        return None if self.shape is None or min(self.shape, default=0) < 0 else Spec(self.dtype, self.shape)


class Node(Struct, frozen=True):
    """An ONNX node. An omitted input or output has no name. Its last inputs are those that its subgraphs use."""

    op: str
    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attrs: dict[str, Any]
    proto: bytes = b""


class Weight(Struct, frozen=True):
    dtype: str
    shape: tuple[Size, ...]
    offset: Size


class Gear(Struct, frozen=True):
    """One choice of the open sizes: a batch, a height and width, or one size for each.

    A model whose sizes have bounds has no kind of gear, and one gear for the largest of them.
    """

    sizes: Shape
    inputs: tuple[Shape, ...]
    outputs: tuple[Shape | None, ...]


class Graph(Struct):
    opsets: dict[str, int]
    inputs: list[Port]
    outputs: list[Port]
    nodes: list[Node]
    weights: dict[str, Weight] = {}
    gear_kind: Literal["", "batch", "image", "dims"] = ""
    gears: list[Gear] = []
    workspace_bytes: Size = 0
    chip: str = ""

    @property
    def largest(self) -> Gear | None:
        return max(self.gears, key=lambda gear: sum(map(prod, gear.inputs)), default=None)


def pack(graph: Graph, values: dict[str, Array]) -> bytes:
    """The block of bytes that these weights lie in. The graph learns where."""
    pieces, offset, graph.weights = [], 0, {}
    for name, value in values.items():
        graph.weights[name] = Weight(value.dtype.name, value.shape, offset)
        pieces += [value.tobytes(), bytes(-value.nbytes % 64)]
        offset += value.nbytes + len(pieces[-1])
    return b"".join(pieces)


def encode(graph: Graph, block: bytes | memoryview) -> list[bytes | memoryview]:
    described, hasher = msgspec.msgpack.encode(graph), xxhash.xxh3_64()
    body = [described, bytes(-(_HEADER.size + len(described)) % ALIGNMENT), block]
    for part in body:
        hasher.update(part)
    return [_HEADER.pack(MAGIC, MODEL_VERSION, len(described), hasher.intdigest()), *body]


def is_vendors(head: bytes) -> bool:
    return head.startswith(_VENDOR_MAGIC)


def vendor_advice(name: str) -> str:
    return (
        f"{name} is a model in the vendor's own format, which is closed. Compile its ONNX source with "
        f"`npudbg compile`, or run with --model {name}=SOURCE.onnx to put that in its place"
    )


def decode(data: bytes, name: str) -> tuple[Graph, memoryview]:
    def damaged(why: object) -> NpudbgError:
        return NpudbgError(f"{name} is a damaged model ({why}). Copy it again, or compile it anew.")

    if len(data) < _HEADER.size:
        raise damaged("it is cut short")
    _, version, length, digest = _HEADER.unpack_from(data)
    if version > MODEL_VERSION:
        raise NpudbgError(
            f"{name} uses model format {version}; this npudbg reads up to {MODEL_VERSION}. Upgrade npudbg to load it."
        )
    body = memoryview(data)[_HEADER.size :]
    if version < 1 or xxhash.xxh3_64_intdigest(body) != digest or length > len(body):
        raise damaged("its checksum is wrong")
    try:
        graph = msgspec.msgpack.decode(body[:length], type=Graph)
        typed: list[Port | Weight] = [*graph.inputs, *graph.outputs, *graph.weights.values()]
        if any(one.dtype not in STORED_TYPES for one in typed):
            raise damaged("an element type is unknown")
        block = body[length + -(_HEADER.size + length) % ALIGNMENT :]
        if any(w.offset + Spec(w.dtype, w.shape).size_bytes > len(block) for w in graph.weights.values()):
            raise damaged("a weight lies outside it")
        return graph, block
    except (ValueError, RecursionError) as error:
        raise damaged(error) from None
