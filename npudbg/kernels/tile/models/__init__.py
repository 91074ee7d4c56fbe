"""npudbg's models of the kernels of heavy operators, from any front end. They are not the vendor's code.

A model lists instructions for a task's real shapes, and computes its real values. That happens only when a task is
opened, and only for as many blocks as can be listed in a moment.
"""

from contextlib import suppress
from typing import NamedTuple

from npudbg.chips.chip import Chip
from npudbg.chips.cost import resource_for
from npudbg.errors import NpuError
from npudbg.kernels.operator import Problem, UnknownValue
from npudbg.kernels.pytorch.calls import Call, Numbers
from npudbg.kernels.tensors import EVERY_TYPE
from npudbg.kernels.tile import define
from npudbg.kernels.tile.models import attention, formulas, gathers, layers, products
from npudbg.kernels.tile.models.given import Given, Stage, Unmodelled, plain_name
from npudbg.kernels.tile.program import Program
from npudbg.kernels.tile.tracer import TooLong

MODELS = formulas.MODELS | layers.MODELS | products.MODELS | attention.MODELS | gathers.MODELS
_ENOUGH_INSTRUCTIONS = 8000
_MOST_INSTRUCTIONS = 30_000
_WANTED_IN_A_BLOCK = 4000


class Window(NamedTuple):
    """Some consecutive blocks of a kernel."""

    program: Program
    first_block: int
    blocks: int
    """How many the whole kernel has."""


def _stages(op_type: str, given: Given) -> list[Stage]:
    model = MODELS.get(plain_name(op_type))
    if model is None:
        raise Unmodelled("npudbg has no model of this operator's kernel")
    try:
        stages = [stage for item in given.items() for stage in model(item)]
    except (NpuError, UnknownValue, AttributeError, TypeError, ValueError, LookupError, ZeroDivisionError):
        raise Unmodelled("npudbg's model of its kernel does not cover these arguments") from None
    if given.unused:
        raise Unmodelled(f"npudbg's model of its kernel does not cover {', '.join(given.unused)}")
    return stages


def window_of(chip: Chip, op_type: str, problem: Problem, call: Call | None, numbers: Numbers, first: int) -> Window:
    """List an operator's blocks from `first` on. Raises Unmodelled."""
    if not all(spec.dtype in EVERY_TYPE for spec in (*problem.inputs, *problem.outputs) if spec):
        raise Unmodelled("npudbg's models of kernels do not cover its element types")
    on_cube = plain_name(op_type) in products.MODELS | attention.MODELS
    tracer, tensors = define.begin(chip, problem, define.Tiling(print, on_cube, 1, {}), is_built_in=True)
    tracer.most_instructions = _MOST_INSTRUCTIONS
    cores = resource_for(chip, on_cube)[1]
    blocks: list[tuple[Stage, range]] = []
    for stage in _stages(op_type, Given(chip, op_type, problem, tensors, call, numbers)):
        share = max(min(-(-stage.pieces // cores), _WANTED_IN_A_BLOCK // stage.instructions), 1)
        blocks += [(stage, range(stage.pieces)[start : start + share]) for start in range(0, stage.pieces, share)]
    if not blocks:
        raise Unmodelled("it has no elements to work on")
    first = min(first, len(blocks) - 1)
    is_cut = True
    with suppress(TooLong):
        for number, (stage, pieces) in enumerate(blocks[first:], first):
            define.list_block(tracer, define.Tiling(stage.body, on_cube, len(blocks), {"pieces": pieces}), [], number)
            if tracer.builder.count > _ENOUGH_INSTRUCTIONS:
                break
        is_cut = False
    program = tracer.program()
    program.stretch = len(blocks) / len(program.block_starts)
    if is_cut:
        program.gap = f"has a block that is listed only up to instruction {_MOST_INSTRUCTIONS:,}"
    return Window(program, first, len(blocks))
