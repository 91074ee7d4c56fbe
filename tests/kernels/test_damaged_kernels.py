"""A stored kernel with any word changed is refused, faults or runs. It never crashes the interpreter."""

from contextlib import suppress

import numpy as np

from npudbg.kernels import registry
from npudbg.kernels.operator import KernelFault
from npudbg.kernels.tensors import Spec
from npudbg.kernels.tile import builtin, hazards, timing
from npudbg.kernels.tile.interpreter import Run, TiledKernel
from npudbg.kernels.tile.program import Program
from npudbg.settings.options import chip_with

WORDS = (-(1 << 63), -5, -1, 0, 1, 2, 5, 11, 12, 33, 1 << 20, 1 << 40, (1 << 63) - 1)


def test_damaged_tables_are_refused_or_contained():
    rng = np.random.default_rng(0)
    chip = chip_with()
    arrays = [np.ones((9, 16), np.float32), np.arange(5)]
    specs = [Spec(array.dtype.name, array.shape) for array in arrays]
    program = builtin.program_for(chip, "Gather", registry.problem_for("Gather", specs, {}, [Spec("float32", (5, 16))]))
    timing.price(chip, "Gather", program)
    outcomes = set()
    for _ in range(600):
        damaged = Program.decode(program.encode())
        damaged.operands = damaged.operands.copy()
        table = damaged.code if rng.random() < 0.5 else damaged.operands
        table.flat[rng.integers(table.size)] = WORDS[rng.integers(len(WORDS))]
        outcome = "refused"
        with suppress(ValueError, KernelFault):
            kernel = TiledKernel.decode(damaged.encode())
            outcome = "faulted"
            run = Run(kernel, arrays, [np.zeros((5, 16), np.float32)])
            run.finish()
            hazards.find(kernel, run)
            outcome = "ran"
        outcomes.add(outcome)
    assert outcomes == {"refused", "faulted", "ran"}
