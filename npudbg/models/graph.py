"""A compiled model, and the file that holds it: plain data, with no code in it."""

import struct
from math import prod
from typing import Annotated, Any, Literal

import msgspec
import xxhash
from msgspec import Meta, Struct

from npudbg.errors import NpudbgError
from npudbg.kernels.tensors import STORED_TYPES, Array, Shape, Spec

MODEL_VERSION = 2
MAGIC = b"NPUDBGOM"
ALIGNMENT = 512
GEAR_INPUT = "ascend_mbatch_shape_data"
_HEADER = struct.Struct("<8sIQQ")  # The magic, the version, the graph's length, and a hash of all that follows.
_VENDOR_MAGIC = b"IMOD"

Size = Annotated[int, Meta(ge=0, le=1 << 48)]
GearKind = Literal["", "batch", "image", "dims"]


class Port(Struct, frozen=True):
    """An input or output. A size of -1 is chosen at run time, within any bounds. With no shape, so is the rank."""

    name: str
    tensor: str
    """The name by which the nodes refer to it."""
    dtype: str
    shape: Shape | None
    bounds: tuple[tuple[int, int], ...] = ()
    format: str = ""
    """The layout that the compiler was told it has, such as NHWC."""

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
    gear_kind: GearKind = ""
    gears: list[Gear] = []
    workspace_bytes: Size = 0
    chip: str = ""

    @property
    def largest(self) -> Gear | None:
        return max(self.gears, key=lambda gear: sum(map(prod, gear.inputs)), default=None)


def pack(graph: Graph, values: dict[str, Array]) -> bytes:
    """Pack the weights into one block of bytes, and note their offsets in the graph."""
    graph.weights = {}
    pieces = []
    offset = 0
    for name, value in values.items():
        graph.weights[name] = Weight(value.dtype.name, value.shape, offset)
        padding = bytes(-value.nbytes % 64)
        pieces += [value.tobytes(), padding]
        offset += value.nbytes + len(padding)
    return b"".join(pieces)


def _padding_after(graph_bytes: int) -> int:
    """Return the bytes between the graph and the weights, which start at an aligned offset."""
    return -(_HEADER.size + graph_bytes) % ALIGNMENT


def encode(graph: Graph, block: bytes | memoryview) -> list[bytes | memoryview]:
    """Return the pieces of a model's file: the header, the graph, padding and the weights."""
    described = msgspec.msgpack.encode(graph)
    body = [described, bytes(_padding_after(len(described))), block]
    hasher = xxhash.xxh3_64()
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
        if any(tensor.dtype not in STORED_TYPES for tensor in typed):
            raise damaged("an element type is unknown")
        block = body[length + _padding_after(length) :]
        if any(
            weight.offset + Spec(weight.dtype, weight.shape).size_bytes > len(block)
            for weight in graph.weights.values()
        ):
            raise damaged("a weight lies outside it")
        return graph, block
    except (ValueError, RecursionError) as error:
        raise damaged(error) from None
