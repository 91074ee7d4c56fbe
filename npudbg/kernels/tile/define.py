"""Turns a Python function into an operator, and specialises it for a problem."""

import inspect
from collections.abc import Callable, Sequence
from operator import index
from typing import Any, Literal, NamedTuple, TypeVar

from npudbg.chips.chip import Chip
from npudbg.chips.cost import resource_for
from npudbg.diagnosis.codes import Code
from npudbg.errors import NpuError
from npudbg.kernels import registry
from npudbg.kernels.operator import Operator, Problem, bad_attr, bad_input
from npudbg.kernels.tensors import EVERY_TYPE, Spec
from npudbg.kernels.tile.program import MOST_BLOCKS, MOST_INSTRUCTIONS, Buffer, Program, View, dense
from npudbg.kernels.tile.tracer import ACTIVE, Tensor, TooLong, Tracer

F = TypeVar("F", bound=Callable[..., None])


class Tiling(NamedTuple):
    """How a kernel splits a problem. `body` is called for each block with the inputs, the outputs and `keywords`."""

    body: Callable[..., None]
    on_cube: bool
    blocks: int
    keywords: dict[str, Any]


def begin(chip: Chip, problem: Problem, tiling: Tiling, is_built_in: bool) -> tuple[Tracer, list[Tensor | None]]:
    """Return a tracer for a problem, and the tensors that stand for its inputs and outputs."""
    specs = [*problem.inputs, *problem.outputs]
    names = [f"in{n}" for n in range(len(problem.inputs))] + [f"out{n}" for n in range(len(problem.outputs))]
    buffers: list[Buffer] = []
    tensors: list[Tensor | None] = []
    for number, (name, spec) in enumerate(zip(names, specs, strict=True)):
        if spec:
            buffers.append(Buffer(name, "gm", spec.dtype, spec.shape))
            tensors.append(Tensor(buffers[-1], View(number, 0, dense(spec.dtype, spec.shape))))
        else:  # An omitted input keeps its number, as an empty buffer.
            buffers.append(Buffer(name, "gm", "uint8", (0,)))
            tensors.append(None)
    return Tracer(chip, buffers, len(problem.inputs), tiling.on_cube, tiling.blocks, is_built_in), tensors


def list_block(tracer: Tracer, tiling: Tiling, tensors: list[Tensor | None], block: int) -> None:
    token = ACTIVE.set(tracer)
    tracer.begin_block(block)
    try:
        tiling.body(*tensors, **tiling.keywords)
    finally:
        tracer.end_block()
        ACTIVE.reset(token)


def specialise(chip: Chip, problem: Problem, tiling: Tiling, is_built_in: bool) -> Program:
    """Run a kernel's Python for one problem, and return the instructions that it asked for."""
    tracer, tensors = begin(chip, problem, tiling, is_built_in)
    for block in range(tiling.blocks):
        list_block(tracer, tiling, tensors, block)
        # A built-in's blocks are alike, so the first ones show early that the whole would be too long.
        if is_built_in and tracer.builder.count * tiling.blocks > MOST_INSTRUCTIONS * (block + 2):
            raise TooLong(Code.INVALID_PARAM, "its blocks are alike, and the first ones are too long")
    if not tracer.builder.count:
        raise NpuError(Code.INVALID_PARAM, "the kernel has no instruction. It must call tile.copy or the like")
    return tracer.program()


def kernel(
    name: str,
    *,
    core: Literal["vector", "cube"] = "vector",
    blocks: int | Callable[..., int] | None = None,
    outputs: int = 1,
    infer: Callable[..., Sequence[tuple[str, Sequence[int]]]] | None = None,
) -> Callable[[F], F]:
    """Register the function as the operator `name`. It takes its inputs, then its outputs, then attributes as keywords.

    `blocks` is a number, or a function of the inputs and outputs; by default there is one for each core.
    `infer` gives the (dtype, shape) of each output from the inputs; by default they are as declared, or like in0.
    """
    if not isinstance(name, str) or not name or core not in ("vector", "cube"):
        raise NpuError(Code.INVALID_PARAM, 'write it as @tile.kernel("Name"), with core="vector" or core="cube"')

    def register(body: F) -> F:
        parameters = inspect.signature(body).parameters.values()
        attrs = {given.name: given.default for given in parameters if given.kind == given.KEYWORD_ONLY}
        input_count = len(parameters) - len(attrs) - outputs
        if input_count < 1 or outputs < 1:
            raise NpuError(Code.INVALID_PARAM, f"{name} needs a parameter for an input, and one for each output")

        def results(problem: Problem) -> Sequence[Spec]:
            inputs = [problem.input(slot) for slot in range(input_count)]
            if infer:
                return [Spec(str(dtype), tuple(map(index, shape))) for dtype, shape in infer(*inputs)]
            return problem.outputs or [Spec(inputs[0].dtype, inputs[0].shape)] * outputs

        def tiling(chip: Chip, problem: Problem) -> Tiling:
            if len(problem.outputs) != outputs:
                raise bad_input(f"{name} has {outputs} outputs, not {len(problem.outputs)}")
            for spec in problem.outputs:
                registry.check_spec(name, registry.find(name), "an output", spec)
            for attr, default in attrs.items():
                if default is inspect.Parameter.empty and attr not in problem.attrs:
                    raise bad_attr(f"{name} needs the attribute {attr}")
            wanted = blocks(*problem.inputs, *problem.outputs) if callable(blocks) else blocks
            wanted = resource_for(chip, core == "cube")[1] if wanted is None else index(wanted)
            if not 1 <= wanted <= MOST_BLOCKS:
                raise bad_attr(f"{name} asks for {wanted} blocks, but a kernel has from 1 to {MOST_BLOCKS:,}")
            keywords = {attr: problem.attrs[attr] for attr in attrs if attr in problem.attrs}
            return Tiling(body, core == "cube", wanted, keywords)

        operator = Operator(
            (name,),
            (input_count, input_count),
            EVERY_TYPE,
            results,
            None,
            other_attrs=tuple(attrs),
            any_format=True,
            tiling=tiling,
        )
        registry.register(operator)
        return body

    return register
