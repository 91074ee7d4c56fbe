"""An aclnn operator, and the entry that it is in the registry.

A task's inputs are the tensors that the operator reads, in the order of its parameters, and its outputs are those that
it writes. The workspace is one more output. All other arguments are attributes, under their parameters' names.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from types import SimpleNamespace
from typing import Any

import numpy as np

from npudbg.chips.workload import WORKSPACE
from npudbg.kernels import registry
from npudbg.kernels.aclnn import signatures
from npudbg.kernels.aclnn.promotion import converted, type_of
from npudbg.kernels.aclnn.signatures import Parameter
from npudbg.kernels.indexing import Indexing
from npudbg.kernels.operator import Operator, Problem, axis_of, bad_attr, bad_input, bad_type
from npudbg.kernels.tensors import EVERY_TYPE, FLOATS, NUMPY_TYPES, TYPE_NAMES, Array, Spec

Call = SimpleNamespace
"""An operator's arguments by name. A tensor that it reads is a `Spec` for `infer`, and an array for `compute`."""

Kernel = Callable[[Sequence[Array]], Any]
"""Takes the arrays of a task's inputs, and returns the result or results."""

MOST_TENSORS = 4000
OMITTED = "omitted"
"""The attribute that names the optional outputs that a call has left out."""
SCALAR_TYPES = "scalar_types"
"""The attribute with the type of each scalar. It keeps calls with 1 and with 1.0 apart."""
PACKED_AXIS = "packed_axis"
"""The attribute of a call whose `weight` is int4. That operand is uint8 then, and half as long along this axis."""
_SCRATCH_BYTE = 0xCD
_FROM_A_CAPITAL = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")


@dataclass(frozen=True, eq=False)
class Definition:
    """One operator. `name` lacks the prefix `aclnn`."""

    name: str
    signature: str
    infer: Callable[[Call], Any]
    """Checks the arguments, and returns the `Spec` of the result, or a sequence with one for each output."""
    compute: Callable[[Call], Any] | None
    """Returns the values of the result or results. They are converted to the outputs' types."""
    header: str = ""
    """The header's name after `aclnn_`, if that is not the operator's own in snake case."""
    scratch: Callable[[Call], int] | None = None
    """The bytes of workspace that its kernel needs, beside those for copies of views."""
    is_elementwise: bool = False
    """Whether `out` must have the result's very shape. Otherwise they may differ in sizes of 1."""
    indexing: Indexing | None = None
    kept_inputs: tuple[int, ...] = ()
    writes_inout_if: str = ""
    """The flag without which it only reads its `inout` tensors."""
    unsimulated: tuple[str, ...] = ()
    """The parameters that must be null or 0."""
    specialise: Callable[[Call], Kernel] | None = None
    """Takes the place of `compute`. It works out all that the arguments decide, once, and returns the rest."""

    @cached_property
    def parameters(self) -> tuple[Parameter, ...]:
        return signatures.parse(self.signature)

    @cached_property
    def _read(self) -> list[Parameter]:
        return [one for one in self.parameters if one.is_read]

    @cached_property
    def _numbers(self) -> list[str]:
        return [one.name for one in self.parameters if one.kind in ("scalar", "float", "double")]

    @cached_property
    def _absent(self) -> dict[str, None]:
        return dict.fromkeys(one.name for one in self.parameters)

    @property
    def header_name(self) -> str:
        return self.header or _FROM_A_CAPITAL.sub("_", self.name.removeprefix("Inplace")).lower()

    def in_place(self, kind: str = "const_inout") -> "Definition":
        """Return the form that has no `out`, and writes its first operand instead."""
        first, *others = (part.strip() for part in self.signature.split(","))
        others = [part for part in others if not part.startswith(("out ", "const_out "))]
        return replace(self, name=f"Inplace{self.name}", signature=", ".join([f"{kind} {first}", *others]))

    def call_of(self, problem: Problem, inputs: Sequence[Any]) -> Call:
        """Return the arguments by name. `inputs` are the problem's specs or their arrays."""
        named: dict[str, Any] = self._absent | dict(problem.attrs)
        for name in self._numbers:
            if isinstance(named[name], str):  # JSON has no Inf, no NaN and no negative zero that stays one.
                named[name] = float(named[name])
        if len(self._read) == 1 and self._read[0].is_list:
            named[self._read[0].name] = list(inputs)
        else:
            for parameter, value in zip(self._read, inputs, strict=False):
                named[parameter.name] = value
        return Call(**named, outputs=problem.outputs)

    def _declared(self, problem: Problem, results: Sequence[Any]) -> list[tuple[Parameter, Any]]:
        """Return each result that the call has an output for, with that output's parameter."""
        written = [one for one in self.parameters if one.is_written]
        if written[0].is_list:
            return [(written[0], result) for result in results]
        omitted = problem.attrs.get(OMITTED, ())
        return [(one, result) for one, result in zip(written, results, strict=True) if one.name not in omitted]

    def _check(self, problem: Problem) -> Sequence[Spec]:
        call = self.call_of(problem, problem.inputs)
        for name in self.unsimulated:
            require(not getattr(call, name), f"npudbg does not simulate {name}")
        results = self.infer(call)
        declared = self._declared(problem, [results] if isinstance(results, Spec) else results)
        outputs = [spec for spec in problem.outputs if spec.format != WORKSPACE]
        require(len(declared) == len(outputs), f"it gives {len(declared)} tensors, but the list has {len(outputs)}")
        for (parameter, result), output in zip(declared, outputs, strict=True):
            shapes = [list(spec.shape) for spec in (output, result)]
            wrong = f"{parameter.name} has the shape {shapes[0]}, but the result has {shapes[1]}"
            if not self.is_elementwise:
                shapes = [[size for size in shape if size != 1] for shape in shapes]
            require(shapes[0] == shapes[1], wrong)
            loses_fractions = parameter.is_read and result.dtype in FLOATS and output.dtype not in FLOATS
            if loses_fractions or (output.dtype == "bool" and result.dtype != "bool"):
                raise bad_type(
                    f"the result is {result.dtype}, which cannot be cast to {parameter.name}'s {output.dtype}"
                )
        return problem.outputs

    def _kernel_for(self, problem: Problem) -> Kernel:
        if self.specialise:
            return self.specialise(self.call_of(problem, problem.inputs))
        compute = self.compute
        assert compute
        return lambda arrays: compute(self.call_of(problem, arrays))

    def _values(self, problem: Problem, arrays: Sequence[Array]) -> list[Array]:
        kernel = problem.memo.get("kernel") or problem.memo.setdefault("kernel", self._kernel_for(problem))
        results = kernel(arrays)
        outputs = problem.outputs
        if type(results) is np.ndarray and len(outputs) == 1 and results.dtype == NUMPY_TYPES[outputs[0].dtype]:
            return [results]
        if type(results) in (list, tuple):
            pairs = zip(self._declared(problem, results), outputs, strict=False)
            values = [converted(result, spec.dtype) for (_, result), spec in pairs]
        else:
            values = [converted(results, outputs[0].dtype)]
        if len(values) < len(outputs):  # What a kernel leaves in its workspace is of no use to the program.
            values.append(np.full(outputs[-1].shape, _SCRATCH_BYTE, np.uint8))
        return values

    @cached_property
    def operator(self) -> Operator:
        plain = tuple(one.name for one in self.parameters if not one.is_operand)
        return Operator(
            (f"aclnn{self.name}",),
            (0, MOST_TENSORS),
            EVERY_TYPE,
            self._check,
            self._values,
            other_attrs=(*plain, OMITTED, SCALAR_TYPES, PACKED_AXIS),
            any_format=True,
            indexing=self.indexing,
            kept_inputs=self.kept_inputs,
        )


def require(condition: object, message: str) -> None:
    if not condition:
        raise bad_input(message)


def require_type(call: Call, names: str, dtypes: Sequence[str]) -> None:
    """Require each of the named tensors that the call has to be of one of these types."""
    for name in names.split():
        spec = getattr(call, name)
        if spec is not None and spec.dtype not in dtypes:
            raise bad_type(f"{name} is {spec.dtype}, but must be one of {', '.join(dtypes)}")


def require_rank(call: Call, names: str, *ranks: int) -> None:
    for name in names.split():
        shape = getattr(call, name).shape
        wanted = " or ".join(map(str, ranks))
        require(len(shape) in ranks, f"{name} has the shape {list(shape)}, but must have {wanted} dimensions")


def require_shape(call: Call, names: str, *shapes: Sequence[int]) -> None:
    for name in names.split():
        if (spec := getattr(call, name)) is not None:
            wanted = " or ".join(dict.fromkeys(str(list(shape)) for shape in shapes))
            require(
                spec.shape in map(tuple, shapes), f"{name} has the shape {list(spec.shape)}, but must have {wanted}"
            )


def require_choice(call: Call, name: str, *choices: object) -> None:
    if getattr(call, name) not in choices:
        raise bad_attr(f"{name} is {getattr(call, name)!r}, but must be one of {', '.join(map(repr, choices))}")


def named_type(number: int) -> str:
    """Return the type that an argument of the type `aclDataType` names."""
    if TYPE_NAMES.get(number) not in EVERY_TYPE:
        raise bad_type(f"npudbg's kernels do not support the dtype {TYPE_NAMES.get(number, number)}")
    return TYPE_NAMES[number]


def axis_in(tensor: Any, axis: int) -> int:
    return axis_of(axis, len(tensor.shape))


def axes_in(tensor: Any, axes: Sequence[int]) -> tuple[int, ...]:
    """Return the axes counted from the front. None may come twice, and a tensor of no dimensions has none."""
    found = tuple(axis_in(tensor, axis) for axis in axes)
    require(len(set(found)) == len(found), f"the axes {list(axes)} name one twice")
    return found if tensor.shape else ()


def with_size(tensor: Any, axis: int, size: int) -> Spec:
    return Spec(type_of(tensor), (*tensor.shape[:axis], size, *tensor.shape[axis + 1 :]))


def spec_of(tensor: Any) -> Spec:
    return Spec(type_of(tensor), tuple(tensor.shape))


@lru_cache(1024)
def _problem(op_type: str, inputs: tuple[Spec, ...], attrs: tuple[tuple[str, Any], ...]) -> Problem:
    problem = registry.problem_for(op_type, inputs, dict(attrs))
    return replace(problem, outputs=registry.find(op_type).infer(problem))


def inferred_by(op_type: str, *inputs: Any, **attrs: Any) -> Spec:
    """Describe the first result of one of the registry's graph operators, which also checks the arguments."""
    return _problem(op_type, tuple(map(spec_of, inputs)), tuple(attrs.items())).outputs[0]


def computed_by(op_type: str, *arrays: Array, **attrs: Any) -> list[Array]:
    """Return the results of one of the registry's graph operators."""
    return registry.compute(op_type, _problem(op_type, tuple(map(spec_of, arrays)), tuple(attrs.items())), arrays)
