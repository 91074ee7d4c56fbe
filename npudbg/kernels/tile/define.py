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
from npudbg.kernels.tile.program import MOST_INSTRUCTIONS, ON_CHIP, Buffer, Program, View
from npudbg.kernels.tile.tracer import ACTIVE, Tensor, TooLong, Tracer, contiguous

F = TypeVar("F", bound=Callable[..., None])
_MOST_BLOCKS = 65535


class Tiling(NamedTuple):
    """How a problem runs. The body gets the inputs, the outputs and these keywords, once for each block."""

    body: Callable[..., None]
    on_cube: bool
    blocks: int
    keywords: dict[str, Any]


def capacities(chip: Chip) -> dict[str, int]:
    return {space: getattr(chip.buffers, f"{space}_bytes") for space in ON_CHIP}


def specialise(chip: Chip, problem: Problem, tiling: Tiling, is_built_in: bool) -> Program:
    specs = [*problem.inputs, *problem.outputs]
    names = [f"in{n}" for n in range(len(problem.inputs))] + [f"out{n}" for n in range(len(problem.outputs))]
    buffers = [
        Buffer(name, "gm", *(spec[:2] if spec else ("uint8", (0,)))) for name, spec in zip(names, specs, strict=True)
    ]
    tensors = [Tensor(b, View(n, 0, b.shape, contiguous(b.shape))) if specs[n] else None for n, b in enumerate(buffers)]
    program = Program(
        tiling.on_cube,
        is_built_in,
        capacities(chip),
        len(problem.inputs),
        len(problem.outputs),
        buffers,
        [],
        [],
        [],
        {},
    )
    tracer = Tracer(chip, program, tiling.blocks)
    token = ACTIVE.set(tracer)
    try:
        for _ in range(tiling.blocks):
            tracer.begin_block()
            tiling.body(*tensors, **tiling.keywords)
            tracer.end_block()
            if is_built_in and len(program.instructions) * tiling.blocks > MOST_INSTRUCTIONS * (tracer.block + 2):
                raise TooLong(Code.INVALID_PARAM, "its blocks are alike, and the first ones are too long")
    finally:
        ACTIVE.reset(token)
    if not program.instructions:
        raise NpuError(Code.INVALID_PARAM, "the kernel has no instruction. It must call tile.copy or the like")
    return program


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
        attrs = {one.name: one.default for one in parameters if one.kind == one.KEYWORD_ONLY}
        count = len(parameters) - len(attrs) - outputs
        if count < 1 or outputs < 1:
            raise NpuError(Code.INVALID_PARAM, f"{name} needs a parameter for an input, and one for each output")

        def results(problem: Problem) -> Sequence[Spec]:
            inputs = [problem.input(slot) for slot in range(count)]
            if infer:
                return [Spec(str(dtype), tuple(map(index, shape))) for dtype, shape in infer(*inputs)]
            return problem.outputs or [Spec(inputs[0].dtype, inputs[0].shape)] * outputs

        def tiling(chip: Chip, problem: Problem) -> Tiling:
            if len(problem.outputs) != outputs:
                raise bad_input(f"{name} has {outputs} outputs, not {len(problem.outputs)}")
            for spec in problem.outputs:
                registry.check_spec(name, registry.find(name), "an output", spec)
            for missing in (
                attr for attr in attrs if attrs[attr] is inspect.Parameter.empty and attr not in problem.attrs
            ):
                raise bad_attr(f"{name} needs the attribute {missing}")
            wanted = blocks(*problem.inputs, *problem.outputs) if callable(blocks) else blocks
            wanted = resource_for(chip, core == "cube")[1] if wanted is None else index(wanted)
            if not 1 <= wanted <= _MOST_BLOCKS:
                raise bad_attr(f"{name} asks for {wanted} blocks, but a kernel has from 1 to {_MOST_BLOCKS:,}")
            return Tiling(
                body, core == "cube", wanted, {attr: problem.attrs[attr] for attr in attrs if attr in problem.attrs}
            )

        operator = Operator(
            (name,), (count, count), EVERY_TYPE, results, None, other_attrs=tuple(attrs), any_format=True, tiling=tiling
        )
        registry.register(operator)
        return body

    return register
