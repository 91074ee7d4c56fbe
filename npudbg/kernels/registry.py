"""Picks and validates a kernel for an operator, and runs it."""

from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from npudbg.chips.chip import Chip
from npudbg.chips.cost import Cost, kernel_cost
from npudbg.chips.workload import describe
from npudbg.diagnosis.codes import Code
from npudbg.errors import NpuError
from npudbg.kernels import aipp, cube, elementwise, images, movement, reduction, shaping, vision
from npudbg.kernels.media import operators as media
from npudbg.kernels.operator import (
    Attrs,
    KernelFault,
    Operator,
    Problem,
    UnknownValue,
    bad_attr,
    bad_input,
    bad_type,
    no_parameters,
)
from npudbg.kernels.tensors import EVERY_TYPE, NUMPY_TYPES, TILED_FORMATS, Array, Spec, converted
from npudbg.text import counted, suggestion

OPERATORS: dict[str, Operator] = {
    name: operator
    for module in (elementwise, cube, movement, shaping, reduction, images, vision, aipp)
    for operator in module.OPERATORS
    for name in operator.names
}
# Attributes that change no result.
_HINTS = ("N", "T", "dtype", "validate_indices", "is_preprocessed", "enable_hf32", "op_impl_mode", "data_format")
_MOST_DIMENSIONS = 16
_LARGEST_TENSOR = 1 << 48


class Kernel(NamedTuple):
    """The kernel that was picked for a problem."""

    name: str
    cost: Cost
    workspace_bytes: int


REGISTERED: list[Operator] = []
"""The operators that the program of this process has registered, in order."""
OF_CLIENT: ContextVar[dict[str, Operator]] = ContextVar("OF_CLIENT")
"""On a thread that stands for another process, that process's own operators."""
_NO_OPERATORS: dict[str, Operator] = {}


def register(operator: Operator) -> None:
    """Add a user's operator. It replaces an earlier one of its name, but never a built-in."""
    name = operator.names[0]
    if name in media.ENGINE_OF or (name in OPERATORS and OPERATORS[name].compute):
        raise NpuError(Code.INVALID_PARAM, f"{name} is a built-in operator. Give the kernel another name")
    OPERATORS[name] = operator
    REGISTERED.append(operator)


def _add_from_aclnn(op_type: str) -> None:
    """Add an operator of aclnn when it is first asked for, so that only its users load them."""
    from npudbg.kernels.aclnn import DEFINITIONS

    if op_type in DEFINITIONS:
        OPERATORS[op_type] = DEFINITIONS[op_type].operator


def find(op_type: str) -> Operator:
    if own := OF_CLIENT.get(_NO_OPERATORS).get(op_type):
        return own
    if op_type in media.OPERATORS:
        return media.OPERATORS[op_type]
    if op_type not in OPERATORS and op_type.startswith("aclnn"):
        _add_from_aclnn(op_type)
    if op_type not in OPERATORS:
        raise NpuError(
            Code.OP_NOT_FOUND,
            f"npudbg has no operator {op_type!r}.{suggestion(op_type, OPERATORS)} "
            f"It has: {', '.join(sorted(OPERATORS))}",
        )
    return OPERATORS[op_type]


def problem_for(op_type: str, inputs: Sequence[Spec | None], attrs: Attrs, outputs: Sequence[Spec] = ()) -> Problem:
    """Make the checks that all operators share, and return the problem with its default attributes filled in."""
    operator = find(op_type)
    fewest, most = operator.inputs
    if not fewest <= len(inputs) <= most:
        wanted = counted(fewest, "input") if fewest == most else f"{fewest} to {most} inputs"
        raise bad_input(f"{op_type} takes {wanted}, not {len(inputs)}")
    for slot, spec in enumerate(inputs):
        if spec:
            check_spec(op_type, operator, f"in{slot}", spec)
    leading = inputs[operator.typed_by] if inputs else None
    if leading and leading.dtype not in operator.dtypes:
        raise bad_type(f"{op_type} has no {leading.dtype} kernel. It takes {', '.join(operator.dtypes)}")
    for name, value in attrs.items():
        if value and not operator.foreign and name not in (*operator.defaults, *operator.other_attrs, *_HINTS):
            known = ", ".join((*operator.defaults, *operator.other_attrs)) or "none"
            raise bad_attr(f"{op_type}: npudbg does not support the attribute {name}. It supports: {known}")
    for name, default in operator.defaults.items():
        if name in attrs and not _same_kind(attrs[name], default):
            raise bad_attr(f"{op_type}: the attribute {name} is {attrs[name]!r}, but must be like {default!r}")
    return Problem(inputs, {**operator.defaults, **attrs}, outputs)


def _same_kind(value: object, default: object) -> bool:
    if isinstance(default, float):
        return isinstance(value, int | float)
    if isinstance(default, int):
        return isinstance(value, int)
    if isinstance(default, str):
        return isinstance(value, str)
    return isinstance(value, tuple | list)


def check_spec(op_type: str, operator: Operator, name: str, spec: Spec) -> None:
    if spec.dtype not in EVERY_TYPE:
        raise bad_type(f"{op_type}: {name} is {spec.dtype}, which npudbg's kernels do not support")
    if len(spec.shape) > _MOST_DIMENSIONS or min(spec.shape, default=0) < 0:
        raise bad_input(f"{op_type}: {name} is {spec}, but npudbg needs known sizes in at most 16 dimensions")
    if np.prod([size or 1 for size in spec.shape], dtype=float) > _LARGEST_TENSOR:
        raise bad_input(f"{op_type}: {name} is {spec}, which is larger than any memory")
    if spec.format in TILED_FORMATS and not operator.any_format:
        raise bad_input(f"{op_type}: {name} has the format {spec.format}, which npudbg supports only elementwise")
    if spec.constant is not None and len(spec.constant) != spec.size_bytes:
        raise bad_input(f"{op_type}: the constant {name} has {len(spec.constant)} bytes, but is {spec}")


def infer(op_type: str, problem: Problem) -> Sequence[Spec]:
    """Describe the problem's outputs. Raises UnknownValue if device memory decides them."""
    try:
        return find(op_type).infer(problem)
    except NpuError as error:
        raise NpuError(error.code, f"{op_type}: {error.message}") from None
    except (TypeError, ValueError) as error:
        raise bad_attr(f"{op_type}: an attribute has the wrong type ({error})") from None


def _check_outputs(op_type: str, problem: Problem) -> None:
    produced = infer(op_type, problem)
    if len(problem.outputs) > len(produced):
        wrong = f"it gives {counted(len(produced), 'output')}, not {len(problem.outputs)}"
        raise NpuError(Code.OP_OUTPUT_NOT_MATCH, f"{op_type}: {wrong}")
    for slot, (declared, actual) in enumerate(zip(problem.outputs, produced, strict=False)):
        squeezed = [[size for size in spec.shape if size != 1] for spec in (declared, actual)]
        if declared.dtype != actual.dtype or squeezed[0] != squeezed[1]:
            wrong = f"out{slot} is declared as {declared}, but the result is {actual}"
            raise NpuError(Code.OP_OUTPUT_NOT_MATCH, f"{op_type}: {wrong}")


def pick(chip: Chip, op_type: str, problem: Problem) -> Kernel:
    """Validate a problem whose outputs are declared, and return its kernel."""
    operator = find(op_type)
    if not problem.outputs:
        raise NpuError(Code.OP_OUTPUT_NOT_MATCH, f"{op_type} needs an output")
    try:
        _check_outputs(op_type, problem)
    except UnknownValue:  # The kernel checks them when it has read the value.
        for slot, spec in enumerate(problem.outputs):
            check_spec(op_type, operator, f"out{slot}", spec)
    if op_type in media.OPERATORS:
        return Kernel(op_type, media.cost_of(chip, op_type, problem), 0)
    operands = (*problem.inputs, *problem.outputs)
    if not chip.features.bf16 and any(spec and spec.dtype == "bfloat16" for spec in operands):
        raise bad_type(f"{op_type}: {chip.name} has no bfloat16. Use float16, or an A2 or A3 chip")
    leading = problem.inputs[operator.typed_by] if problem.inputs else None
    dtype = (leading or problem.outputs[0]).dtype
    work = describe(op_type, [spec for spec in problem.inputs if spec], problem.outputs, problem.attrs)
    on_aicpu = work.core == "aicpu"
    name = "_".join(filter(None, (op_type, dtype, "aicpu" if on_aicpu else operator.variant(problem))))
    return Kernel(name, kernel_cost(chip, work), 0 if on_aicpu else operator.workspace(problem))


def with_known_parameters(op_type: str, problem: Problem, arrays: Sequence[Array | None]) -> Problem:
    """Fill in the inputs that decide shapes and that lie in device memory, which are known only as the task runs."""
    given = [slot for slot in find(op_type).parameters(problem) if problem.optional(slot)]
    late = [slot for slot in given if problem.input(slot).constant is None]
    if not late:
        return problem
    inputs = list(problem.inputs)
    for slot in late:
        inputs[slot] = problem.input(slot)._replace(constant=np.asarray(arrays[slot]).tobytes())
    problem = replace(problem, inputs=inputs)
    try:
        _check_outputs(op_type, problem)
    except NpuError as error:
        raise KernelFault(error.message.removeprefix(f"{op_type}: "), operand=f"in{late[0]}") from None
    return problem


def compute(op_type: str, problem: Problem, arrays: Sequence[Array | None]) -> list[Array]:
    """Compute the values of the declared outputs."""
    operator = find(op_type)
    assert operator.compute
    if operator.parameters is not no_parameters:
        problem = with_known_parameters(op_type, problem, arrays)
    return [
        converted(np.asarray(value), NUMPY_TYPES[spec.dtype]).reshape(spec.shape)
        for spec, value in zip(problem.outputs, operator.compute(problem, arrays), strict=False)
    ]
