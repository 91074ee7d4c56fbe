"""Random arguments for each aclnn operator. The first phase refuses them with a code, or else the kernel runs."""

import math
import random

import numpy as np
import pytest
from support import DEPTH

from npudbg.errors import NpuError
from npudbg.kernels import registry
from npudbg.kernels.aclnn import DEFINITIONS
from npudbg.kernels.operator import KernelFault, Problem
from npudbg.kernels.tensors import EVERY_TYPE, NUMPY_TYPES, Spec

ROUNDS = 60 * DEPTH
INTEGERS = [0, 0, 1, 1, 1, 2, 2, 3, -1, -2]
EXTREMES = [2**63 - 1, -(2**63), 2**31]


def integer(dice):
    return dice.choice(EXTREMES if dice.random() < 0.04 else INTEGERS)


def arguments(dice, definition):
    """Return inputs and attributes. Tensors mostly share a type and a shape, so that many calls are accepted."""

    def fresh_shape():
        return tuple(dice.choice([0, 1, 2, 2, 2, 3, 4]) for _ in range(dice.choice([0, 1, 2, 2, 3, 3, 4, 4])))

    shape, dtype = fresh_shape(), dice.choice([*EVERY_TYPE, *["float32", "float16"] * 6])

    def tensor(name=""):
        usual = {"index": "int64", "indices": "int64", "mask": "bool", "condition": "bool"}.get(name, dtype)
        own = usual if dice.random() < 0.85 else dice.choice(EVERY_TYPE)
        return Spec(own, dice.choice([shape, shape, shape, shape[-1:], shape[1:2], fresh_shape()]))

    makers = {
        "scalar": lambda: dice.choice([True, 0.5, -2.0, math.inf, math.nan, 1e300, *[integer(dice)] * 6]),
        "ints": lambda: tuple(integer(dice) for _ in range(dice.choice([0, 1, 1, 2, 2, len(shape)]))),
        "bool": lambda: dice.random() < 0.5,
        "float": lambda: dice.choice([0.0, 0.1, -1.0, math.nan]),
        "double": lambda: dice.choice([0.0, 0.1, 0.1, -1.0, math.nan]),
        "dtype": lambda: dice.choice([0, 1, 3, 9, 12, 27, 16, -1]),
        "text": lambda: dice.choice(["BSH", "BNSD", "BSND", ""]),
        "uint64_t": lambda: abs(integer(dice)),
    }
    inputs, attrs = [], {}
    for one in definition.parameters:
        is_absent = one.name in definition.unsimulated or (one.is_optional and dice.random() < 0.6)
        if one.kind == "tensors":
            inputs += [tensor() for _ in range(dice.randrange(4) if one.name == "tensors" else 1)]
        elif one.is_read:
            inputs.append(None if is_absent else tensor(one.name))
        elif not (one.is_operand or is_absent):
            attrs[one.name] = makers.get(one.kind, lambda: integer(dice))()
    return inputs, attrs, [tensor() for _ in range(4)]


def accepted(name, inputs, attrs, outputs):
    """Return the problem with the outputs that the operator wants, or None if it refuses the call."""
    definition = DEFINITIONS[name]
    try:
        results = definition.infer(definition.call_of(Problem(inputs, attrs, outputs), inputs))
        results = [results] if isinstance(results, Spec) else results
        if name == "aclnnBatchNorm":
            attrs["omitted"] = ("runningMean", "runningVar")
            results = results[2:]
        if name.startswith("aclnnInplace") and definition.parameters[0].is_read:
            results = inputs[:1]
        problem = registry.problem_for(name, inputs, attrs, results)
        registry.infer(name, problem)
    except NpuError:
        return None
    return problem if 0 < max(spec.elements for spec in results) < 100_000 else None


@pytest.mark.parametrize("part", range(4))
def test_what_the_first_phase_accepts_the_kernel_can_compute(part):
    computed = set()
    names = sorted(DEFINITIONS)[part::4]
    for name in names:
        dice = random.Random(name)
        for _ in range(ROUNDS):
            inputs, attrs, outputs = arguments(dice, DEFINITIONS[name])
            try:
                if problem := accepted(name, inputs, attrs, outputs):
                    arrays = [spec and np.ones(spec.shape, NUMPY_TYPES[spec.dtype]) for spec in inputs]
                    with np.errstate(all="ignore"):
                        registry.compute(name, problem, arrays)
                    computed.add(name)
            except KernelFault:
                pass
            except Exception as error:
                raise AssertionError(f"{name} on {inputs} and {attrs}") from error
    assert len(computed) > 0.8 * len(names)
