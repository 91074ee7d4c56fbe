"""A task's arguments by name, whichever front end made it, with its operands as tensors of the tile language."""

import re
from collections.abc import Callable, Iterator, Sequence
from copy import copy
from typing import Any, NamedTuple

from npudbg.chips.chip import Chip
from npudbg.chips.workload import WORKSPACE
from npudbg.kernels.operator import Problem
from npudbg.kernels.pytorch.calls import Argument, Call, Number, Numbers, TensorArgument
from npudbg.kernels.tile.tracer import Tensor


class Unmodelled(Exception):
    """There is no model for a task. The text says why."""


class Stage(NamedTuple):
    """Work that falls into independent pieces. `body(pieces=...)` lists a block that does some of them."""

    pieces: int
    instructions: int
    """About how many one piece takes."""
    body: Callable[..., None]


Model = Callable[["Given"], list[Stage]]


def plain_name(name: str) -> str:
    return re.sub(r"^(aten::|npu::npu_|aclnn(Inplace)?)?(_foreach_)?|_", "", name).lower()


def named(models: dict[str, Model]) -> dict[str, Model]:
    """Return a table of models by each of the names, which stand between spaces in its keys."""
    return {plain_name(name): model for names, model in models.items() for name in names.split()}


def require(condition: object) -> None:
    if not condition:
        raise Unmodelled("npudbg's model of its kernel does not cover these arguments")


def permuted(tensor: Tensor, axes: Sequence[int]) -> Tensor:
    return tensor.viewed_as(tuple(tensor.shape[axis] for axis in axes), tuple(tensor.strides[axis] for axis in axes))


class Given:
    """A model must ask for every input, if only to pass it over, so that none is left out of it unnoticed."""

    def __init__(
        self,
        chip: Chip,
        op_type: str,
        problem: Problem,
        tensors: list[Tensor | None],
        call: Call | None,
        numbers: Numbers,
    ) -> None:
        self.chip = chip
        self.op_type = op_type
        self.problem = problem
        self.is_graph_operator = call is None and not op_type.startswith("aclnn")
        self._inputs = tensors[: len(problem.inputs)]
        self._all_outputs = tensors[len(problem.inputs) :]
        self._numbers = numbers
        self._used: set[int] = set()
        self.outputs: list[Any] = list(self._all_outputs)
        """The results in the operator's own order, with None for one that it is not asked for."""
        self._arguments: dict[str, Any] = {}
        if call:
            self._arguments = {name: self._value(argument) for name, argument in call.named.items()}
            if any(call.results):
                self.outputs = [
                    None if one is None or one.output is None else self._all_outputs[one.output] for one in call.results
                ]
        elif self.is_graph_operator:
            self._arguments = {f"in{slot}": tensor for slot, tensor in enumerate(self._inputs)} | dict(problem.attrs)
        else:
            self._read_aclnn()
        self._arguments = {plain_name(name): value for name, value in self._arguments.items()}

    def _read_aclnn(self) -> None:
        from npudbg.kernels.aclnn import DEFINITIONS
        from npudbg.kernels.aclnn.definition import OMITTED

        definition = DEFINITIONS.get(self.op_type)
        require(definition)
        assert definition
        self._arguments = dict(vars(definition.call_of(self.problem, self._inputs)))
        pairs = zip(self.problem.outputs, self._all_outputs, strict=True)
        given = (tensor for spec, tensor in pairs if spec.format != WORKSPACE)
        written = [one for one in definition.parameters if one.is_written]
        results = [
            (one, None if one.name in self.problem.attrs.get(OMITTED, ()) else next(given, None)) for one in written
        ]
        self.outputs = [tensor for one, tensor in results if not one.is_read] or [tensor for _, tensor in results]

    def _value(self, argument: Argument) -> Any:
        if isinstance(argument, tuple):
            return tuple(map(self._value, argument))
        if isinstance(argument, Number):
            require(argument.kind != "complex")
            if argument.index >= len(self._numbers):  # A run with no values records no numbers.
                return 1 if argument.range else 0
            return self._numbers[argument.index]
        if isinstance(argument, TensorArgument):
            require(not (argument.is_complex or argument.is_negative))
            return None if argument.input is None else self._inputs[argument.input]
        return argument

    def get(self, names: str, default: Any = None) -> Any:
        """Return the first of some arguments, named between spaces, that the task has."""
        found = next(
            (value for name in names.split() if (value := self._arguments.get(plain_name(name))) is not None), default
        )
        for one in found if isinstance(found, tuple | list) else (found,):
            if isinstance(one, Tensor):
                self._used.add(one.view.buffer)
        return found

    @property
    def unused(self) -> list[str]:
        return [
            f"in{slot}" for slot, tensor in enumerate(self._inputs) if tensor is not None and slot not in self._used
        ]

    def items(self) -> Iterator["Given"]:
        """Yield the task itself, or for an operator over lists the arguments for each place in them."""
        if "_foreach_" not in self.op_type:
            yield self
            return
        for at, output in enumerate(self.outputs):
            item = copy(self)
            item.outputs = [output]
            item._arguments = {
                name: value[at] if isinstance(value, tuple) else value for name, value in self._arguments.items()
            }
            yield item
