"""Learns the shapes of an operator's results at its launch, when its inputs may not have been computed yet.

Meta kernels give shapes without touching data. But many of PyTorch's skip checks that the real kernel makes, and some
plan other types than the CPU's kernel gives. So a call of aten is also tried on the CPU with made-up values: always
where that is cheaper than the meta kernel, and otherwise once for each combination of types.
"""

from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from npudbg.frontends.pytorch import placeholders
from npudbg.frontends.pytorch.session import Session
from npudbg.frontends.pytorch.signatures import Operator
from npudbg.kernels.operator import KernelFault
from npudbg.kernels.pytorch import evaluation, private
from npudbg.kernels.pytorch.calls import Call, Number, Numbers, TensorArgument
from npudbg.kernels.pytorch.evaluation import factories

META = torch.device("meta")
_FEW_ELEMENTS = 1 << 20
_TOO_MANY_ELEMENTS = 1 << 28
_meta_agrees: dict[Hashable, bool] = {}
"""For each operator, types and ranks that have been tried: whether the meta kernel plans what the CPU's gives."""


class Trial(NamedTuple):
    """The arguments with which a kernel was tried, and what it returned."""

    values: list[Any]
    result: Any


class RefusedValues(Exception):
    """The CPU's kernel has raised this error for made-up values, and may not for the real ones."""


def tried(call: Call, numbers: Numbers, tensor_for: Callable[[TensorArgument], Tensor], device: Any) -> Trial:
    values = evaluation.values_of(call, tensor_for, numbers, device)
    return Trial(values, evaluation.result_of(call, values, numbers))


def _without_data(argument: TensorArgument) -> Tensor:
    return factories.empty_strided(argument.shape, argument.strides, dtype=getattr(torch, argument.dtype), device=META)


def _zeros(argument: TensorArgument) -> Tensor:
    """Return zeros in the argument's layout. NumPy's take no memory until they are written."""
    if argument.input is None and argument.output is not None and argument.elements < _FEW_ELEMENTS:
        return evaluation.without_bytes(argument).zero_()  # Unlike one over NumPy's bytes, it can be resized.
    if not argument.elements:
        return evaluation.without_bytes(argument)
    dtype = getattr(torch, argument.dtype)
    reach = sum((size - 1) * stride for size, stride in zip(argument.shape, argument.strides, strict=True)) + 1
    flat = torch.from_numpy(np.zeros(reach * dtype.itemsize, np.uint8)).view(dtype)
    return flat.as_strided(argument.shape, argument.strides)


def _ones(argument: TensorArgument) -> Tensor:
    tensor = _zeros(argument)
    storage = factories.empty(0, dtype=tensor.dtype, device=evaluation.CPU).set_(tensor.untyped_storage())
    storage.fill_(1)
    return tensor


def _on_meta(call: Call, numbers: Numbers) -> Trial:
    return tried(call, numbers, _without_data, META)


def _on_cpu(call: Call, numbers: Numbers) -> Trial:
    """Try the CPU's kernel on zeros, and then on ones, since it may refuse either as a divisor or as an index."""
    try:
        return tried(call, numbers, _zeros, evaluation.CPU)
    except (RuntimeError, IndexError, KernelFault) as error:
        is_too_large = "can't allocate memory" in str(error)
        with suppress(RuntimeError, IndexError, KernelFault):
            return _on_meta(call, numbers) if is_too_large else tried(call, numbers, _ones, evaluation.CPU)
        try:
            _on_meta(call, numbers)
        except NotImplementedError:
            pass
        except Exception:
            raise error from None  # The shapes alone show it.
        raise RefusedValues(error) from None


def _layouts(trial: Trial) -> list[Any]:
    leaves = evaluation.leaves_of(trial.result)
    return [(one.dtype, one.shape, one.stride()) if isinstance(one, Tensor) else one for one in leaves]


def _has_kernel(call: Call, *keys: str) -> bool:
    name = f"{call.name}.{call.overload}".rstrip(".")
    return any(private.has_kernel(name, key) for key in keys)


def has_meta_kernel(call: Call) -> bool:
    return _has_kernel(call, "Meta")


def has_cpu_kernel(call: Call) -> bool:
    composites = "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional", "CompositeImplicitAutograd"
    return _has_kernel(call, "CPU", *composites)


def _by_meta_kernel(call: Call, numbers: Numbers) -> Trial:
    try:
        return _on_meta(call, numbers)
    except (NotImplementedError, RuntimeError) as error:
        if not call.name.startswith("aten::") or not (
            type(error) is NotImplementedError or "meta" in str(error).lower()
        ):
            raise
    return _on_cpu(call, numbers)


def _of_large_call(call: Call, numbers: Numbers) -> Trial:
    types = tuple((one.dtype, len(one.shape)) for one in call.tensors())
    family = call.name, call.overload, types, tuple(item for item in call.items() if isinstance(item, Number | str))
    if _meta_agrees.get(family):
        return _on_meta(call, numbers)
    trial = _on_cpu(call, numbers)
    if family not in _meta_agrees:
        _meta_agrees[family] = False
        with suppress(Exception):
            _meta_agrees[family] = _layouts(_on_meta(call, numbers)) == _layouts(trial)
    return trial


def without_values(session: Session, operator: Operator, call: Call, numbers: Numbers) -> Trial:
    """Try a call with no regard to its inputs' values."""
    elements = sum(tensor.elements for tensor in call.tensors())
    if operator.waits(call):
        if session.timing_only:
            placeholders.warn(session)
        return _on_cpu(call, numbers)
    if session.timing_only or not call.name.startswith("aten::") or elements > _TOO_MANY_ELEMENTS:
        return _by_meta_kernel(call, numbers)
    return _on_cpu(call, numbers) if elements < _FEW_ELEMENTS else _of_large_call(call, numbers)
