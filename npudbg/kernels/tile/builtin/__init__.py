"""The built-in operators that have a tiled form. Each module's `tiling` gives None for a problem that it cannot do."""

from npudbg.chips.chip import Chip
from npudbg.kernels import registry
from npudbg.kernels.operator import Problem, UnknownValue
from npudbg.kernels.tile.builtin import add, convolution, gather, layer_norm, matmul, softmax
from npudbg.kernels.tile.define import specialise
from npudbg.kernels.tile.program import Program
from npudbg.kernels.tile.tracer import TooLong

_MODULES = {
    "Add": add,
    "MatMul": matmul,
    "Conv2D": convolution,
    "Softmax": softmax,
    "LayerNorm": layer_norm,
    "Gather": gather,
}
LIMITS = {name: module.LIMITS for name, module in _MODULES.items()}


def tiled_name(op_type: str) -> str | None:
    operator = registry.OPERATORS.get(op_type)
    return operator.names[0] if operator and operator.names[0] in _MODULES else None


def program_for(chip: Chip, op_type: str, problem: Problem) -> Program | None:
    """Return the instructions of a built-in operator, or None if it has no tiled form for this problem."""
    name = tiled_name(op_type)
    if name is None or not all(spec.elements for spec in (*problem.inputs, *problem.outputs) if spec):
        return None
    try:
        tiling = _MODULES[name].tiling(chip, problem)
        return None if tiling is None else specialise(chip, problem, tiling, is_built_in=True)
    except (TooLong, UnknownValue):
        return None
