"""Puts AIPP in front of a graph's inputs, and tells which of a compiled graph's inputs have it."""

from typing import Any, NamedTuple

from msgspec import structs

from npudbg.kernels import aipp
from npudbg.kernels.aipp import Aipp
from npudbg.kernels.tensors import Shape
from npudbg.models.aipp_file import Block
from npudbg.models.graph import Graph, Node, Port
from npudbg.models.lowering import cast_node
from npudbg.text import counted

SETTINGS_INPUT = "ascend_dynamic_aipp_data"


class Preprocessed(NamedTuple):
    """An input that goes through AIPP."""

    picture_index: int
    settings_index: int | None
    """The input that holds the settings, if they are dynamic."""
    settings: Aipp
    shape: Shape
    """The shape of the model's own input."""
    layout: str
    dtype: str


def preprocessed(graph: Graph) -> dict[int, Preprocessed]:
    """Return the inputs that go through AIPP, by index."""
    indexes = {port.tensor: at for at, port in enumerate(graph.inputs)}
    found = {}
    for node in graph.nodes:
        if node.op == aipp.OP_TYPE:
            index = indexes[node.inputs[0]]
            extra = indexes[node.inputs[1]] if len(node.inputs) > 1 else None
            attrs = node.attrs
            settings = aipp.from_attrs(attrs)
            found[index] = Preprocessed(index, extra, settings, tuple(attrs["shape"]), attrs["layout"], attrs["dtype"])
    return found


def _input_index(graph: Graph, block: Block, count: int) -> int:
    names = [port.name for port in graph.inputs[:count]]
    if name := block["related_input_name"]:
        if name not in names:
            raise block.error(f"the model has no input {name!r}. It has: {', '.join(names)}", "related_input_name")
        return names.index(name)
    rank: int = block["related_input_rank"]
    if rank >= count:
        why = f"related_input_rank is {rank}, but the model has {counted(count, 'input')}, counted from 0"
        raise block.error(why, "related_input_rank")
    return rank


def _check_input(block: Block, port: Port, layout: str, has_gears: bool) -> None:
    where = "related_input_name", "related_input_rank"
    shape = port.shape or ()
    if len(shape) != 4:
        raise block.error(f"AIPP feeds images of four dimensions, but {port.name!r} is {list(shape)}", *where)
    channels, height, width = aipp.sizes_of(shape, layout)
    if not 1 <= channels <= 4:
        other = "NHWC" if layout == "NCHW" else "NCHW"
        why = f"{port.name!r} is {list(shape)}, which as {layout} does not have 1 to 4 channels"
        raise block.error(f"{why}. If it is {other}, pass --input_format={other}", *where)
    if min(height, width) < 0 and not has_gears:
        why = f"{port.name!r} is {list(shape)}, but AIPP needs its height and width"
        raise block.error(f"{why}. Give them with --input_shape or --dynamic_image_size", *where)


def _static_shape(block: Block, shape: Shape, layout: str) -> Shape:
    """Return the shape of the pictures that give a model's input of this shape."""
    channels, height, width = aipp.sizes_of(shape, layout)
    settings = block.settings.sized_for(height, width)
    if found := aipp.objection_to(settings, channels, height, width):
        raise block.error(found.why, *found.keys)
    return shape[0], *settings.stored_shape


def _static_port(block: Block, port: Port, shape: Shape, layout: str) -> Port:
    settings = block.settings
    sizes = "src_image_size_w", "src_image_size_h"
    if not settings.input_format:
        raise block.error(f"static AIPP needs an input_format. Give one of {', '.join(aipp.FORMATS)}")
    if min(aipp.sizes_of(shape, layout)) < 0:
        for key in (*sizes, "crop", "padding"):
            if block[key]:
                raise block.error(f"with --dynamic_image_size the gears give the size. Take {key} out", key)
        return structs.replace(port, shape=(shape[0], -1, -1, settings.stored_shape[2]))
    for key in ("crop", "padding"):
        if block[key] and not all(block[size] for size in sizes):
            raise block.error(f"{key} needs the size of the source. Give {' and '.join(sizes)}", key)
    stored = _static_shape(block, shape, layout)
    return structs.replace(port, shape=stored, bounds=port.bounds and (port.bounds[0], *((n, n) for n in stored[1:])))


def _dynamic_ports(graph: Graph, block: Block, port: Port, shape: Shape) -> tuple[Port, Port]:
    if not block["max_src_image_size"]:
        raise block.error("dynamic AIPP needs max_src_image_size, the most bytes of pictures in a run", "aipp_mode")
    if min(shape[1:]) < 0 or (shape[0] < 0 and not graph.gears):
        why = f"npudbg's dynamic AIPP needs fixed sizes, or --dynamic_batch_size, but {port.name!r} is {list(shape)}"
        raise block.error(why, "aipp_mode")
    earlier = sum(other.name.startswith(SETTINGS_INPUT) for other in graph.inputs)
    name = f"{SETTINGS_INPUT}_{earlier}" if earlier else SETTINGS_INPUT
    pictures = structs.replace(port, shape=(1, block["max_src_image_size"]))
    return pictures, Port(name, name, "uint8", (shape[0], aipp.RECORD_BYTES))


def _insert(graph: Graph, block: Block, at: int) -> None:
    own = graph.inputs[at]
    layout = "NHWC" if own.format == "NHWC" else "NCHW"
    _check_input(block, own, layout, bool(graph.gears))
    shape = own.shape or ()
    port = structs.replace(own, tensor=f"{own.name} as pixels", dtype="uint8", format="NHWC")
    attrs: dict[str, Any] = {"shape": shape, "layout": layout, "dtype": own.dtype}
    extra: list[Port] = []
    if block["aipp_mode"] == "static":
        port = _static_port(block, port, shape, layout)
        attrs |= structs.asdict(block.settings)
    else:
        port, settings_port = _dynamic_ports(graph, block, port, shape)
        extra.append(settings_port)
    graph.inputs[at] = port
    graph.inputs += extra
    for number, gear in enumerate(graph.gears):
        shapes = list(gear.inputs)
        shapes += [(shapes[at][0], aipp.RECORD_BYTES) for _ in extra]
        shapes[at] = (port.shape or ()) if extra else _static_shape(block, shapes[at], layout)
        graph.gears[number] = structs.replace(gear, inputs=tuple(shapes))
    result = own.tensor
    if own.dtype != "float16":
        result = f"{own.name} from AIPP"
        graph.nodes.insert(0, cast_node(result, own.tensor, own.dtype))
    inputs = tuple(one.tensor for one in (port, *extra))
    graph.nodes.insert(0, Node(aipp.OP_TYPE, f"aipp {own.name}", inputs, (result,), attrs))


def insert_aipp(graph: Graph, blocks: list[Block]) -> None:
    count = len(graph.inputs)
    taken: dict[int, Block] = {}
    for block in blocks:
        at = _input_index(graph, block, count)
        port = graph.inputs[at]
        if at in taken:
            why = f"the aipp_op of line {taken[at].line} is for {port.name!r} too. Give each its own related_input_rank"
            raise block.error(why, "related_input_name", "related_input_rank")
        if port.tensor != port.name:
            raise block.error(f"{port.name!r} takes pixels with AIPP. Take it out of --input_fp16_nodes")
        taken[at] = block
        _insert(graph, block, at)
