"""Runs a call with PyTorch's kernel for the CPU, on the bytes of its operands.

A live run, a replay and the debugger all compute a PyTorch task here.
"""

import atexit
import re
import weakref
from collections.abc import Callable, Sequence
from functools import lru_cache, partial, reduce
from itertools import count
from operator import or_
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from npudbg.kernels.operator import KernelFault
from npudbg.kernels.pytorch import blame, private
from npudbg.kernels.pytorch.calls import Argument, Call, Device, Generator, Number, Numbers, TensorArgument
from npudbg.kernels.tensors import Array

CPU = torch.device("cpu")
factories = private.factories
_LACKS_THE_TYPE = re.compile("not implemented for '(Half|BFloat16|Int|Long)'")
_SAME_SIZE = {1: ("uint8", torch.uint8), 2: ("int16", torch.int16)}
"""The types through which those pass that only one of NumPy and PyTorch calls its own."""
_ADDED_BY_ML_DTYPES = 2


@atexit.register
def _keep_libraries() -> None:
    """Keep PyTorch from deleting its libraries' operators as Python exits. The devices finish their tasks later."""
    for finalizer, about in list(weakref.finalize._registry.items()):  # type: ignore[attr-defined]
        if about.func is private.delete_library:
            finalizer.atexit = False


def _keys(*names: str) -> Any:
    return reduce(or_, [private.DispatchKeySet(getattr(private.DispatchKey, name)) for name in names])


_INCLUDED = _keys("BackendSelect", "ADInplaceOrView")
_EXCLUDED = _keys("AutocastCPU", "AutocastPrivateUse1")
_results_ahead: dict[int, Any] = {}
_tickets = count(1)


class isolated:
    """Leaves the program's modes, such as autocast or a dispatch mode. A task may end inside any of its calls."""

    def __init__(self, default_dtype: str) -> None:
        self._wanted_dtype = getattr(torch, default_dtype)
        self._own_dtype = torch.get_default_dtype()
        self._guards = (
            private.inference_mode(False),
            private.with_dispatch_keys(_INCLUDED, _EXCLUDED),
            private.no_torch_function(),
        )

    def __enter__(self) -> None:
        for guard in self._guards:
            guard.__enter__()
        if self._wanted_dtype is not self._own_dtype:
            torch.set_default_dtype(self._wanted_dtype)

    def __exit__(self, *_: object) -> None:
        if self._wanted_dtype is not self._own_dtype:
            torch.set_default_dtype(self._own_dtype)
        for guard in reversed(self._guards):
            guard.__exit__(None, None, None)


def _generator(numbers: Numbers) -> Any:
    """Return a generator of the CPU for a seed and an offset. At offset 0 it draws what the CPU does with that seed."""
    seed, offset = map(int, numbers[-2:])
    return torch.Generator().manual_seed(xxhash.xxh3_64_intdigest(offset.to_bytes(8), seed) if offset else seed)


def _dropout(values: Tensor, probability: float, is_training: bool | None, generator: Any) -> tuple[Tensor, Tensor]:
    """Do what `native_dropout` does, which takes no generator."""
    if is_training is False:
        return values.clone(), factories.ones_like(values, dtype=torch.bool)
    is_kept = factories.empty_like(values).bernoulli_(1 - probability, generator=generator)
    return values * (is_kept / (1 - probability) if probability < 1 else is_kept), is_kept.bool()


@lru_cache(4096)
def operator_named(name: str, overload: str) -> Any:
    namespace, _, base = name.partition("::")
    if namespace == "npu":
        from npudbg.kernels.pytorch import fused

        fused.define()
    return getattr(getattr(getattr(torch.ops, namespace), base), overload or "default")


def values_of(
    call: Call, tensor_for: Callable[[TensorArgument], Tensor], numbers: Numbers, device: Any = CPU
) -> list[Any]:
    """Return the call's arguments as a kernel takes them."""

    def value_of(argument: Argument) -> Any:
        if type(argument) is TensorArgument:
            return tensor_for(argument)
        if type(argument) is tuple:
            return [value_of(item) for item in argument]
        if type(argument) is Number:
            at = argument.index
            number = complex(*numbers[at : at + 2]) if argument.kind == "complex" else numbers[at]
            if argument.dtype is None:
                return number
            return factories.scalar_tensor(number, dtype=getattr(torch, argument.dtype), device=CPU)
        if type(argument) is Generator:
            return _generator(numbers) if device is CPU else None
        return device if type(argument) is Device else argument

    return [value_of(argument) for argument in call.arguments]


def _retyped(value: Any, old: torch.dtype, new: torch.dtype) -> Any:
    if isinstance(value, list | tuple):
        return [_retyped(item, old, new) for item in value]
    return value.to(new) if isinstance(value, Tensor) and value.dtype == old else value


def _apply(call: Call, values: list[Any], numbers: Numbers) -> Any:
    if call.name == "aten::native_dropout" and not values[0].is_meta:
        return _dropout(values[0], values[1], values[2], _generator(numbers))
    operator = operator_named(call.name, call.overload)
    if call.name.startswith("npu::"):
        from npudbg.kernels.pytorch import fused

        operator = partial(fused.for_the_device, operator)
    if not call.keyword_count:
        return operator(*values)
    split = len(values) - call.keyword_count
    return operator(*values[:split], **dict(zip(call.names[split:], values[split:], strict=True)))


def result_of(call: Call, values: list[Any], numbers: Numbers) -> Any:
    """Return what the kernel does. Where the CPU has no kernel for a type that a card has, it uses a wider type."""
    try:
        return _apply(call, values, numbers)
    except RuntimeError as error:
        first = next((value for value in values if isinstance(value, Tensor)), None)
        changes_arguments = call.name.endswith("_") or call.overload.startswith("out")
        if first is None or changes_arguments or not _LACKS_THE_TYPE.search(str(error)):
            raise
        if not (first.is_floating_point() or call.name == "aten::histc"):
            raise
    wide = torch.float32 if first.is_floating_point() else torch.float64
    return _retyped(_apply(call, _retyped(values, first.dtype, wide), numbers), wide, first.dtype)


def leaves_of(result: Any) -> list[Any]:
    if isinstance(result, (list, tuple)):
        if all(type(item) is Tensor for item in result):
            return list(result)
        return [leaf for item in result for leaf in leaves_of(item)]
    return [result]


def tensor_over(array: Array, argument: TensorArgument) -> Tensor:
    """Return a CPU tensor over an operand's bytes."""
    if array.dtype.isbuiltin == _ADDED_BY_ML_DTYPES:
        bits = array.view(_SAME_SIZE[array.itemsize][0])
        tensor = torch.from_numpy(bits).view(getattr(torch, array.dtype.name))
    else:
        tensor = torch.from_numpy(array)
    if argument.is_complex:
        tensor = torch.view_as_complex(tensor)
    if argument.is_conjugate:
        tensor = tensor.conj()
    return private.negative_view(tensor) if argument.is_negative else tensor


def _array_over(tensor: Tensor, planned: TensorArgument, dtype: np.dtype[Any]) -> Array:
    if planned.is_complex:
        tensor = torch.view_as_real(tensor.resolve_conj())
    if dtype.isbuiltin != _ADDED_BY_ML_DTYPES:
        array: Array = tensor.numpy(force=True)
        return array
    array = tensor.view(_SAME_SIZE[dtype.itemsize][1]).numpy(force=True)
    return array.view(dtype)


def without_bytes(argument: TensorArgument) -> Tensor:
    """Return a tensor for an argument that is no operand, because it is empty or is not read."""
    dtype = getattr(torch, argument.dtype)
    return factories.empty_strided(argument.shape, argument.strides, dtype=dtype, device=CPU)


def keep_ahead(result: Any) -> int:
    """Keep the result of a kernel that has run at its launch, and return the number by which its task asks for it."""
    ticket = next(_tickets)
    _results_ahead[ticket] = result
    return ticket


def _as_planned(leaf: Any, planned: TensorArgument, target: Array) -> Array:
    """Return a result as the array for its output. A meta kernel may have planned one that the CPU's leaves empty."""
    if leaf is None or leaf.shape != planned.shape:
        if leaf is None or not leaf.numel():
            return np.zeros_like(target)
        raise KernelFault(f"its result has the shape {list(leaf.shape)}, but {list(planned.shape)} was allocated")
    dtype = getattr(torch, planned.dtype)
    return _array_over(leaf if leaf.dtype is dtype else leaf.to(dtype), planned, target.dtype)


def run(call: Call, inputs: Sequence[Array | None], targets: Sequence[Array], numbers: Numbers) -> list[Array]:
    """Return a task's outputs. What the kernel changes in place is changed in `targets`, and returned from there."""

    def tensor_for(argument: TensorArgument) -> Tensor:
        if argument.output is not None:
            array: Array | None = targets[argument.output]
        else:
            array = None if argument.input is None else inputs[argument.input]
        return without_bytes(argument) if array is None else tensor_over(array, argument)

    outputs = list(targets)
    with isolated(call.default_dtype):
        if call.has_run_ahead:
            result = _results_ahead.pop(int(numbers[-1]))
        else:
            values = values_of(call, tensor_for, numbers)
            blame.check_pool_indices(call, values)
            try:
                result = result_of(call, values, numbers)
            except KernelFault as fault:
                raise blame.with_slot(call, fault) from None
            except Exception as error:  # A user's own kernel may raise anything.
                raise blame.fault_of(call, values, error) from None
        for leaf, planned in zip(leaves_of(result), call.results, strict=False):
            if planned is not None and planned.output is not None:
                outputs[planned.output] = _as_planned(leaf, planned, targets[planned.output])
    return outputs
