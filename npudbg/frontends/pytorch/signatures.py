"""Turns the signature of an operator's call into all that a launch needs: the call as data, and its results' layout."""

import math
import re
from collections.abc import Callable, Iterator
from functools import cache
from itertools import count
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace
from torch import Tensor

from npudbg.frontends.pytorch import Unsupported
from npudbg.frontends.pytorch.extension import extension
from npudbg.frontends.pytorch.session import plain_entry
from npudbg.kernels.pytorch import calls, evaluation, private
from npudbg.kernels.pytorch.calls import Argument, Call, Item, Number, TensorArgument
from npudbg.kernels.pytorch.fused_access import READS_WHAT_IT_CHANGES
from npudbg.kernels.tensors import Shape, contiguous
from npudbg.runtime.ops import framework

_ARGUMENT, _NEW_TENSOR, _LIST, _VALUE = range(4)
"""The kinds of results, as device/operators.cpp numbers them."""
_DTYPE_NUMBERS = extension.dtype_numbers()
_NAN_RANGE = 100
_INFINITE_RANGE = 11

# These do not read the tensor that they write.
_OVERWRITES = r"(_foreach_)?(copy|fill|zero|normal|uniform|bernoulli|random|exponential|geometric|cauchy|log_normal)_"
# These leave a part of it as it was, and do not read that either.
_WRITES_A_PART = (
    r"(fill_diagonal|_?index_put(_impl)?|index_copy|index_fill|masked_fill|masked_scatter|scatter|put|tri[ul])_"
)
_OUTS = ("out", "attention_out", "softmax_lse")
_UNMODELLED = re.compile(r"linalg_(?!vector_norm|cross)|_fft_|cholesky|dist_|triangular_solve|ctc_loss|geqrf|ormqr")
_ATTRIBUTE = re.compile(r"(Optional\[)?(List\[)?(int|bool|str)\]*")
_REFUSED = ("aten::cudnn", "aten::miopen", "aten::quantize", "c10d::")


class Operator:
    """What the front end knows about one operator, whatever its arguments."""

    def __init__(self, name: str, overload: str) -> None:
        if name.startswith(_REFUSED):
            raise Unsupported(f"{name} on the npu")
        schema = private.schema_of(name, overload)
        tags = evaluation.operator_named(name, overload).tags
        # Those of the namespace `npudbg` only make aten's own reach the fallback, which they otherwise never do.
        self.name = name.replace("npudbg::", "aten::")
        base = self.name.partition("::")[2]
        arguments = schema.arguments
        changed = [argument for argument in arguments if argument.alias_info and argument.alias_info.is_write]
        self.names = tuple(argument.name for argument in arguments)
        self.keyword_count = sum(argument.kwarg_only for argument in arguments)
        self.written = {argument.name for argument in changed}
        self.overwritten = {argument.name for argument in changed if argument.is_out or argument.name in _OUTS}
        # What it changes beside `self` is often scratch memory, which nothing has written yet.
        self.unread = self.written - {"self"}
        if self.name.startswith("aten::") and re.fullmatch(f"{_OVERWRITES}|{_WRITES_A_PART}", base):
            self.unread.add("self")
            if re.fullmatch(_OVERWRITES, base):
                self.overwritten.add("self")
        elif self.name.startswith("npu::") and calls.is_pure(self.name):
            self.unread = set() if self.name in READS_WHAT_IT_CHANGES else self.written
        elif not self.name.startswith("aten::"):
            self.unread = self.overwritten
        self.attributes = {argument.name for argument in arguments if _ATTRIBUTE.fullmatch(str(argument.real_type))}
        by_alias = {frozenset(argument.alias_info.before_set): self.names.index(argument.name) for argument in changed}
        self.returns = [
            by_alias.get(frozenset(one.alias_info.before_set)) if one.alias_info else None for one in schema.returns
        ]
        """The index of the argument that each result is, if it is one."""
        self.reads_values = torch.Tag.dynamic_output_shape in tags or torch.Tag.data_dependent_output in tags
        self.is_unmodelled = bool(_UNMODELLED.search(self.name))
        self.is_pure = calls.is_pure(self.name)
        self.is_users = not (self.is_pure or self.name.startswith("aten::"))
        self.shapes_follow_numbers = self.is_users or base in ("arange", "range")
        self.takes_numbers = private.takes_numbers_as_tensors(base)
        """Whether it accepts a number in place of a tensor. The dispatcher passes numbers on either way."""
        self.launch = plain_entry(self.name, framework.launch, "launch")

    def waits(self, call: Call) -> bool:
        """Return whether the shape of the result depends on values, so that the host must wait for them."""
        if self.reads_values and self.name.endswith("index"):  # Only a mask does that.
            return any(tensor.dtype in ("bool", "uint8") for tensor in call.tensors()[1:])
        return self.reads_values


operator_named = cache(Operator)


class Signature(NamedTuple):
    """What every launch with one signature shares."""

    operator: Operator
    call: Call
    text: bytes
    """The call in JSON."""
    results: tuple[Any, ...]
    """The description of each result, for the C++ side."""
    new_sizes: tuple[int, ...]
    """The bytes of each new tensor that has any."""
    resizes: list[tuple[int, Shape, Shape]]
    """The `out=` tensors that need another shape first, each by its index among the tensors."""


def _mapped(call: Call, change: Callable[[str, Item], Item]) -> tuple[Argument, ...]:
    """Return the call's arguments, with each item changed by a function of its argument's name and itself."""
    return tuple(
        tuple(change(name, item) for item in argument) if isinstance(argument, tuple) else change(name, argument)
        for name, argument in zip(call.names, call.arguments, strict=True)
    )


def _as_given(operator: Operator, call: Call, number: Number) -> Number:
    """Return a number that PyTorch has wrapped in a tensor in the form in which the kernel takes it."""
    first = next(iter(call.tensors()), None)
    if operator.takes_numbers or first is None:
        return replace(number, dtype=None)
    example = {"bool": True, "int": 1, "float": 1.0, "complex": 1j}[number.kind]
    model = evaluation.factories.empty([0] * len(first.shape), dtype=getattr(torch, first.dtype), device=evaluation.CPU)
    return replace(number, dtype=str(torch.result_type(model, example)).removeprefix("torch."))


def _attributes(operator: Operator, call: Call) -> Iterator[tuple[str, Any]]:
    """Yield the plain arguments that the task shows. Of its numbers, those are the ones that are not finite."""
    for name, argument in call.named.items():
        if name in operator.attributes and argument is not None:
            yield name, argument
        elif isinstance(argument, Number) and abs(argument.range) >= _INFINITE_RANGE:
            yield name, str(math.nan if argument.range == _NAN_RANGE else math.copysign(math.inf, argument.range))


def call_from(operator: Operator, bare: Call) -> Call:
    """Return a call as the C++ side has described it, with its names and with a slot for each operand."""
    call = replace(bare, name=operator.name, names=operator.names, keyword_count=operator.keyword_count)
    named = call.named
    # A batch normalisation's schema does not say that it changes its statistics.
    updates_statistics = named.get("training") is True and "backward" not in operator.name
    beta = named.get("beta")
    ignores_self = isinstance(beta, Number) and beta.range == 0 and re.search("add[bm]|addr", operator.name)
    inputs = count()
    outputs = count()
    updated = []

    def with_slots(name: str, item: Item) -> Item:
        if isinstance(item, Number) and item.is_wrapped:
            return _as_given(operator, call, item)
        if not isinstance(item, TensorArgument) or not item.elements:
            return item
        if not item.can_be_stored:
            raise Unsupported(f"torch.{item.dtype} on the npu")
        if name in operator.written or (updates_statistics and name.startswith("running_")):
            slot = next(outputs)
            item = replace(item, output=slot)
            if name not in operator.overwritten:
                updated.append(slot)
        if name not in operator.unread and not (ignores_self and name == "self"):
            item = replace(item, input=next(inputs))
        return item

    arguments = _mapped(call, with_slots)
    return replace(call, arguments=arguments, attributes=tuple(_attributes(operator, call)), updated=tuple(updated))


def _dense_strides(tensor: Tensor) -> Shape:
    """Return the strides for a result, which are the kernel's own unless those leave gaps."""
    shape = tuple(tensor.shape)
    reach = sum((size - 1) * stride for size, stride in zip(shape, tensor.stride(), strict=True)) + 1
    return tuple(tensor.stride()) if reach == tensor.numel() or not tensor.numel() else contiguous(shape)


class _Results:
    """Describes what a kernel has returned: for the C++ side, and as the call's `results`."""

    def __init__(self, first_slot: int) -> None:
        self._slots = count(first_slot)
        self.leaves: list[TensorArgument | None] = []

    def of_argument(self, index: int, value: Any) -> tuple[Any, ...]:
        self.leaves += [None] * len(evaluation.leaves_of(value))
        return _ARGUMENT, index

    def of_value(self, value: Any) -> tuple[Any, ...]:
        if isinstance(value, list | tuple):
            return _LIST, tuple(map(self.of_value, value))
        if not isinstance(value, Tensor):
            self.leaves.append(None)
            return _VALUE, value
        dtype = str(value.dtype).removeprefix("torch.")
        if value.layout is not torch.strided:
            raise Unsupported(f"{value.layout} tensors on the npu")
        new = TensorArgument(dtype, tuple(value.shape), _dense_strides(value))
        if not new.can_be_stored:
            raise Unsupported(f"{value.dtype} on the npu")
        self.leaves.append(replace(new, output=next(self._slots)) if new.elements else None)
        return _NEW_TENSOR, _DTYPE_NUMBERS[dtype], new.shape, new.strides, new.spec.size_bytes


def signature_from(operator: Operator, call: Call, values: list[Any], result: Any) -> Signature:
    """Return the signature of a call, from the arguments with which its kernel was tried and what that returned."""
    tried = [item for value in values for item in (value if isinstance(value, list) else [value])]
    pairs = [pair for pair in zip(call.items(), tried, strict=True) if isinstance(pair[0], TensorArgument)]
    resizes = [
        (index, tuple(tensor.shape), _dense_strides(tensor))
        for index, (argument, tensor) in enumerate(pairs)
        if isinstance(argument, TensorArgument) and tensor.shape != argument.shape
    ]
    results = _Results(sum(tensor.output is not None for tensor in call.tensors()))
    returned = [result] if len(operator.returns) == 1 else result or ()
    described = tuple(
        results.of_value(value) if index is None else results.of_argument(index, value)
        for index, value in zip(operator.returns, returned, strict=True)
    )
    call = replace(call, results=tuple(results.leaves))
    new_sizes = tuple(leaf.spec.size_bytes for leaf in results.leaves if leaf)
    return Signature(operator, call, calls.encode(call), described, new_sizes, resizes)
