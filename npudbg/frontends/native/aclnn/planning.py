"""The first phase: turns an operator's arguments into a checked request, and works out its workspace."""

import math
from functools import lru_cache
from typing import Any, NamedTuple

from npudbg.chips.chip import Chip
from npudbg.diagnosis.codes import AclnnCode
from npudbg.errors import NpuError
from npudbg.frontends.native.aclnn.objects import IntArray, Objects, Scalar, Tensor, TensorList, View
from npudbg.kernels import registry
from npudbg.kernels.aclnn.definition import OMITTED, PACKED_AXIS, SCALAR_TYPES, Definition, require
from npudbg.kernels.aclnn.signatures import Parameter
from npudbg.kernels.operator import Problem, bad_type
from npudbg.kernels.tensors import (
    EVERY_TYPE,
    FORMAT_NAMES,
    TILED_FORMATS,
    TYPE_NAMES,
    TYPE_NUMBERS,
    Shape,
    Spec,
    contiguous,
)
from npudbg.runtime.ops.launches import Request
from npudbg.runtime.state.process import HostThread

_MOST_DIMENSIONS = 8
_WORKSPACE_STEP = 512
_FARTHEST_BYTE = 1 << 56


class Layout(NamedTuple):
    """A view as an operand."""

    spec: Spec
    item_bits: int
    strides: Shape | None
    """In bytes, or None if the elements lie in order."""


class Planned(NamedTuple):
    """What a call does, whatever its tensors' addresses are."""

    request: Request
    layouts: tuple[Layout | None, ...]
    """The inputs and then the outputs."""
    sources: tuple[tuple[int, int] | None, ...]
    """For each of those, the index of its parameter, and its place if that is a list."""
    workspace_bytes: int


def _packed(view: View) -> tuple[View, int]:
    """Return a view of int4 as one of bytes, and the axis along which each byte has two elements."""
    axis = next((at for at, stride in enumerate(view.strides) if stride == 1 and view.shape[at] > 1), 0)
    others = [stride for at, stride in enumerate(view.strides) if at != axis and view.shape[at] > 1]
    is_whole = view.strides[axis : axis + 1] == (1,) and not any(n % 2 for n in (view.shape[axis], *others))
    require(is_whole, "an int4 tensor must consist of whole bytes, each with two neighbours along one axis")
    shape = tuple(size // 2 if at == axis else size for at, size in enumerate(view.shape))
    strides = tuple(1 if at == axis else stride // 2 for at, stride in enumerate(view.strides))
    return view._replace(shape=shape, strides=strides), axis


def _layout(name: str, view: View, dtype: str) -> Layout:
    shape = view.shape
    require(len(shape) <= _MOST_DIMENSIONS, f"{name} has {len(shape)} dimensions, but may have {_MOST_DIMENSIONS}")
    require(min(shape, default=0) >= 0, f"{name} has the shape {list(shape)}")
    if dtype not in EVERY_TYPE:
        raise bad_type(f"{name} is {dtype}, which npudbg's kernels do not support")
    # A tiled format is read by its view's strides, so to the kernels it is no format of its own.
    layout = FORMAT_NAMES.get(view.format, "ND")
    spec = Spec(dtype, shape, "ND" if layout in TILED_FORMATS else layout)
    # The stride of an axis with one element is never used, and programs leave anything there.
    dense = contiguous(shape)
    strides = tuple(view.strides[at] if size > 1 else dense[at] for at, size in enumerate(shape))
    require(min(strides, default=0) >= 0, f"{name} has a negative stride")
    reach = sum(stride * size for stride, size in zip(strides, shape, strict=True))
    require(reach < _FARTHEST_BYTE, f"the shape and strides of {name} reach beyond any memory")
    is_dense = strides == dense or not spec.elements
    in_bytes = None if is_dense else tuple(stride * spec.item_bytes for stride in strides)
    return Layout(spec, 4 if view.dtype == TYPE_NUMBERS["int4"] else 8 * spec.item_bytes, in_bytes)


def _stored(number: Any) -> Any:
    """Return a number as an attribute. Those that JSON or a comparison would change are text."""
    is_special = isinstance(number, float) and (not math.isfinite(number) or str(number) == "-0.0")
    return str(number) if is_special else number


def _attribute(parameter: Parameter, value: Any) -> Any:
    if parameter.kind == "scalar":
        number, dtype = value
        if number is None:
            raise bad_type(f"{parameter.name} is {dtype}, which npudbg's kernels do not support")
        return number
    if parameter.kind == "bool":
        return bool(value)
    return _stored(value) if parameter.kind in ("float", "double") else value


def _workspace_bytes(definition: Definition, problem: Problem, layouts: list[Layout | None]) -> int:
    """Return the room for a dense copy of each view, and for what the kernel itself needs."""
    sizes = [one.spec.size_bytes for one in layouts if one and one.strides]
    if definition.scratch:
        sizes.append(definition.scratch(definition.call_of(problem, problem.inputs)))
    return sum(-(-size // _WORKSPACE_STEP) * _WORKSPACE_STEP for size in sizes)


class _Operands:
    """The inputs or the outputs of a call."""

    def __init__(self) -> None:
        self.layouts: list[Layout | None] = []
        self.sources: list[tuple[int, int] | None] = []

    def add(self, layout: Layout | None, source: tuple[int, int] | None) -> None:
        self.layouts.append(layout)
        self.sources.append(source)

    def specs(self) -> tuple[Any, ...]:
        return tuple(layout.spec if layout else None for layout in self.layouts)


@lru_cache(8192)
def _plan(definition: Definition, values: tuple[Any, ...], chip: "_ByIdentity") -> Planned:
    """Check a call whose handles have been replaced by what they stand for."""
    parameters = definition.parameters
    attrs: dict[str, Any] = {}
    for parameter, value in zip(parameters, values, strict=True):
        if not parameter.is_operand and value is not None:
            attrs[parameter.name] = _attribute(parameter, value)
            if parameter.kind == "scalar":
                attrs[SCALAR_TYPES] = (*attrs.get(SCALAR_TYPES, ()), value[1])
    writes_inout = attrs.get(definition.writes_inout_if, True)
    read_count = len([one for one in parameters if one.is_read])
    inputs, outputs = _Operands(), _Operands()
    for index, (parameter, value) in enumerate(zip(parameters, values, strict=True)):
        is_written = parameter.is_written and value is not None and (writes_inout or not parameter.is_read)
        if parameter.is_written and not is_written:
            attrs[OMITTED] = (*attrs.get(OMITTED, ()), parameter.name)
        if parameter.is_read and value is None:
            inputs.add(None, None)
        if not parameter.is_operand or value is None:
            continue
        if parameter.kind == "tensors" and read_count > 1:
            require(len(value) == 1, f"npudbg simulates one tensor in the list {parameter.name}, not {len(value)}")
        for place, view in enumerate(value if parameter.is_list else (value,)):
            dtype = TYPE_NAMES.get(view.dtype, f"of the dtype {view.dtype}")
            if dtype == "int4" and (definition.name, parameter.name) == ("WeightQuantBatchMatmulV2", "weight"):
                view, attrs[PACKED_AXIS] = _packed(view)
                dtype = "uint8"
            layout = _layout(parameter.name, view, dtype)
            if parameter.is_read:
                inputs.add(layout, (index, place))
            if is_written:
                outputs.add(layout, (index, place))
    while inputs.layouts and inputs.layouts[-1] is None:
        del inputs.layouts[-1], inputs.sources[-1]

    op_type = f"aclnn{definition.name}"
    problem = registry.problem_for(op_type, inputs.specs(), attrs, outputs.specs())
    for slot, spec in enumerate(problem.outputs):
        registry.check_spec(op_type, definition.operator, f"out{slot}", spec)
    registry.pick(chip.chip, op_type, problem)
    layouts = inputs.layouts + outputs.layouts
    has_results = any(spec.elements for spec in problem.outputs)
    request = Request(op_type, inputs.specs(), outputs.specs(), tuple(sorted(attrs.items())))
    workspace_bytes = _workspace_bytes(definition, problem, layouts) if has_results else 0
    return Planned(request, tuple(layouts), (*inputs.sources, *outputs.sources), workspace_bytes)


class _ByIdentity:
    """A chip as the key of a cache. A chip itself holds dicts, and has no hash."""

    def __init__(self, chip: Chip) -> None:
        self.chip = chip


class Prepared:
    """A planned call on particular tensors. Executors that were made of the same handles share one."""

    def __init__(self, definition: Definition, planned: Planned, members: dict[int, list[Tensor]]) -> None:
        self.definition = definition
        self.planned = planned
        self.members = members
        """The tensors of each operand that the call has, by the index of its parameter."""
        self.starts: list[tuple[Tensor, int] | None] = []
        """For each input and output, its tensor and how many bytes after that one's address it starts."""
        for source, layout in zip(planned.sources, planned.layouts, strict=True):
            if source is None or layout is None:
                self.starts.append(None)
                continue
            tensor = members[source[0]][source[1]]
            offset_bytes, spare_bits = divmod(tensor.offset * layout.item_bits, 8)
            if spare_bits or not 0 <= offset_bytes < _FARTHEST_BYTE:
                name = definition.parameters[source[0]].name
                raise NpuError(
                    AclnnCode.PARAM_INVALID, f"aclnn{definition.name}: {name} has the offset {tensor.offset}"
                )
            self.starts.append((tensor, offset_bytes))
        self.repeats: dict[tuple[object, ...], Any] = {}
        """What a launch needs again, by its context, stream and workspace."""


def prepare(me: HostThread, objects: Objects, definition: Definition, arguments: tuple[Any, ...]) -> Prepared:
    values: list[Any] = []
    members: dict[int, list[Tensor]] = {}
    for index, (parameter, argument) in enumerate(zip(definition.parameters, arguments, strict=True)):
        if not (parameter.is_operand or parameter.kind in ("scalar", "ints")):
            values.append(argument)
        elif not argument:
            if not parameter.is_optional:
                raise NpuError(AclnnCode.PARAM_NULLPTR, f"aclnn{definition.name}: {parameter.name} is a null pointer")
            values.append(None)
        elif parameter.kind == "scalar":
            scalar = objects.get(me, argument, Scalar)
            values.append((_stored(scalar.value), scalar.dtype))
        elif parameter.kind == "ints":
            values.append(tuple(objects.get(me, argument, IntArray)))
        elif parameter.is_list:
            members[index] = [objects.get(me, one, Tensor) for one in objects.get(me, argument, TensorList)]
            values.append(tuple(tensor.view for tensor in members[index]))
        else:
            members[index] = [objects.get(me, argument, Tensor)]
            values.append(members[index][0].view)
    try:
        planned = _plan(definition, tuple(values), me.cluster.part(_ByIdentity, me.cluster.chip))
    except NpuError as error:
        why = error.message.removeprefix(f"aclnn{definition.name}: ")
        raise NpuError(AclnnCode.PARAM_INVALID, f"aclnn{definition.name}: {why}") from None
    return Prepared(definition, planned, members)
