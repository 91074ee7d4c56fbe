"""`acl.mdl`: what a model's description tells about its inputs, outputs and gears."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from npudbg.diagnosis.codes import Code
from npudbg.errors import NpuError
from npudbg.frontends.acl.descriptors import UNDEFINED
from npudbg.frontends.acl.table import Body, Table, creator, destroyer, lookup
from npudbg.kernels import aipp
from npudbg.kernels.tensors import FORMAT_NUMBERS, TYPE_NUMBERS, Shape, Spec
from npudbg.models.graph import GEAR_INPUT, Gear, Graph, Port
from npudbg.models.preprocessing import Preprocessed, preprocessed
from npudbg.runtime.services.models import Loaded
from npudbg.runtime.state.process import HostThread


class Entry(NamedTuple):
    """Open sizes are -1 in `dims`. `size_bytes` is for the largest gear, or 0 if there is no bound."""

    name: str
    dtype: str
    dims: Shape
    size_bytes: int
    format: str = ""
    picture_dims: Shape | None = None
    """For an input with AIPP, its pictures as N, H, W and C. `dims` then says how their bytes lie."""


def _entry(port: Port, dims: Shape | None, largest: Shape | None) -> Entry:
    is_bounded = largest is not None and min(largest, default=0) >= 0
    size_bytes = Spec(port.dtype, largest or ()).size_bytes if is_bounded else 0
    return Entry(port.name, port.dtype, (-2,) if dims is None else dims, size_bytes, port.format)


def _picture_dims(found: Preprocessed) -> Shape:
    channels, height, width = aipp.sizes_of(found.shape, found.layout)
    if found.settings_index is not None:
        return found.shape[0], height, width, channels
    settings = found.settings.sized_for(height, width)
    return found.shape[0], settings.src_image_size_h, settings.src_image_size_w, aipp.CHANNELS[settings.input_format]


def _format(entry: Entry) -> int:
    return FORMAT_NUMBERS[entry.format or ("NCHW" if len(entry.dims) == 4 else "ND")]


@dataclass
class ModelDesc:
    noun = "model description"
    graph: Graph = field(default_factory=lambda: Graph({}, [], [], []))
    loaded: Loaded | None = None
    sides: dict[str, list[Entry]] = field(default_factory=lambda: {"input": [], "output": []})

    def describe(self, graph: Graph, loaded: Loaded | None) -> None:
        self.graph = graph
        self.loaded = loaded
        gears = graph.gears
        self.sides = {"input": [], "output": []}
        for side, entries in self.sides.items():
            for at, port in enumerate(getattr(graph, f"{side}s")):
                shapes = [getattr(gear, f"{side}s")[at] for gear in gears] or [port.shape]
                shows_gear = side == "output" and graph.gear_kind
                choices = [_entry(port, shape if shows_gear else port.shape, shape) for shape in shapes]
                entries.append(max(choices, key=lambda entry: entry.size_bytes))
        for at, found in preprocessed(graph).items():
            self.sides["input"][at] = self.sides["input"][at]._replace(picture_dims=_picture_dims(found))
        if graph.gear_kind:
            self.sides["input"].append(Entry(GEAR_INPUT, "int64", (len(gears[0].sizes),), 8 * len(gears[0].sizes)))

    def entry(self, side: str, index: int) -> Entry:
        if index >= len(self.sides[side]):
            raise NpuError(Code.INVALID_PARAM, f"a model of {len(self.sides[side])} {side}s has no index {index}")
        return self.sides[side][index]


def all_dims(gear: Gear) -> Shape:
    return tuple(size for shape in gear.inputs for size in shape)


def io_dims(name: str, dims: Shape) -> dict[str, Any]:
    return {"name": name, "dimCount": len(dims), "dims": list(dims)}


def _getter(read: Callable[..., object], *first: object) -> Body:
    return lambda me, handle, *rest: read(lookup(me, handle, ModelDesc), *first, *rest)


def _of_entry(side: str, read: Callable[[Entry], object]) -> Body:
    return _getter(lambda desc, index: read(desc.entry(side, index)))


def _index_by_name(desc: ModelDesc, side: str, name: str) -> int:
    names = [entry.name for entry in desc.sides[side]]
    if name not in names:
        raise NpuError(Code.INVALID_PARAM, f"the model has no {side} {name!r}. It has: {', '.join(names)}")
    return names.index(name)


def _current_dims(desc: ModelDesc, index: int) -> dict[str, Any]:
    entry = desc.entry("output", index)
    spec = desc.loaded.current[index] if desc.loaded and desc.loaded.current else None
    return io_dims(entry.name, spec.shape if spec else entry.dims)


def _gears(desc: ModelDesc, kind: str) -> list[Gear]:
    return desc.graph.gears if desc.graph.gear_kind == kind else []


def _batches(desc: ModelDesc) -> dict[str, Any]:
    return {"batchCount": len(_gears(desc, "batch")), "batch": [gear.sizes[0] for gear in _gears(desc, "batch")]}


def _images(desc: ModelDesc, _: int) -> dict[str, Any]:
    return {"hwCount": len(_gears(desc, "image")), "hw": [list(gear.sizes) for gear in _gears(desc, "image")]}


def _dynamic_dims(me: HostThread, handle: int, __: int, count: int) -> list[dict[str, Any]]:
    gears = _gears(lookup(me, handle, ModelDesc), "dims")
    if count < len(gears):
        raise NpuError(Code.INVALID_PARAM, f"the model has {len(gears)} gears, which is more than {count}")
    return [io_dims("", all_dims(gear)) for gear in gears]


def _dims_of(entry: Entry) -> dict[str, Any]:
    return io_dims(entry.name, entry.picture_dims or entry.dims)


def _declare_side(table: Table, side: str) -> None:
    get = f"aclmdlGet{side.title()}"
    one = "const aclmdlDesc *desc, size_t index"
    count = _getter(lambda desc: len(desc.sides[side]))
    table.value(f"get_num_{side}s", f"size_t aclmdlGetNum{side.title()}s(const aclmdlDesc *desc)", count)
    table.value(
        f"get_{side}_size_by_index",
        f"size_t {get}SizeByIndex({one})",
        _of_entry(side, lambda entry: entry.size_bytes),
    )
    table.value(
        f"get_{side}_name_by_index",
        f"const char *{get}NameByIndex({one})",
        _of_entry(side, lambda entry: entry.name),
        "",
    )
    table.value(
        f"get_{side}_data_type",
        f"aclDataType {get}DataType({one})",
        _of_entry(side, lambda entry: TYPE_NUMBERS[entry.dtype]),
        UNDEFINED,
    )
    table.value(
        f"get_{side}_format",
        f"aclFormat {get}Format({one})",
        _of_entry(side, _format),
        UNDEFINED,
    )
    table.values(
        f"get_{side}_index_by_name",
        f"{get}IndexByName(const aclmdlDesc *desc, const char *name, out size_t *index)",
        _getter(_index_by_name, side),
        "local",
    )
    table.values(
        f"get_{side}_dims", f"{get}Dims({one}, out aclmdlIODims *dims)", _of_entry(side, _dims_of), "local", {}
    )


def declare(table: Table) -> None:
    table.value("create_desc", "aclmdlDesc *aclmdlCreateDesc()", creator(ModelDesc))
    table.code("destroy_desc", "aclmdlDestroyDesc(aclmdlDesc *desc)", destroyer(ModelDesc), "local")
    _declare_side(table, "input")
    _declare_side(table, "output")
    table.values(
        "get_input_dims_v2",
        "aclmdlGetInputDimsV2(const aclmdlDesc *desc, size_t index, out aclmdlIODims *dims)",
        _of_entry("input", lambda entry: io_dims(entry.name, entry.dims)),
        "local",
        {},
    )
    table.values(
        "get_cur_output_dims",
        "aclmdlGetCurOutputDims(const aclmdlDesc *desc, size_t index, out aclmdlIODims *dims)",
        _getter(_current_dims),
        "local",
        {},
    )
    table.values(
        "get_dynamic_batch",
        "aclmdlGetDynamicBatch(const aclmdlDesc *desc, out aclmdlBatch *batch)",
        _getter(_batches),
        "local",
        {},
    )
    table.values(
        "get_dynamic_hw",
        "aclmdlGetDynamicHW(const aclmdlDesc *desc, size_t index, out aclmdlHW *hw)",
        _getter(_images),
        "local",
        {},
    )
    table.values(
        "get_input_dynamic_gear_count",
        "aclmdlGetInputDynamicGearCount(const aclmdlDesc *desc, size_t index, out size_t *gearCount)",
        _getter(lambda desc, _: len(_gears(desc, "dims"))),
        "local",
    )
    table.values(
        "get_input_dynamic_dims",
        "aclmdlGetInputDynamicDims(const aclmdlDesc *desc, size_t index, out(gearCount) aclmdlIODims *dims, "
        "size_t gearCount)",
        _dynamic_dims,
        "local",
        [],
    )
