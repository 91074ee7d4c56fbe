"""torch_npu's fused operators, as operators of PyTorch's dispatcher with a Meta and a CPU kernel each.

The Meta kernel checks the arguments and gives the shapes. The CPU kernel is a pure function of its arguments, so a
trace may ask for it to be run again. `fused_operators.txt` beside this package lists the names, for code that has no
PyTorch, and `fused_access.py` says which bytes they touch.
"""

from collections.abc import Sequence
from contextvars import ContextVar
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from npudbg.diagnosis.trailers import with_trailer
from npudbg.kernels.pytorch import private
from npudbg.kernels.pytorch.fused import (
    activations,
    attention,
    caches,
    experts,
    gating,
    norms,
    products,
    quantising,
    rotary,
    serving,
)
from npudbg.kernels.pytorch.fused.definition import Backward, Call, Fused, Refusal, Result

OPERATORS: dict[str, Fused] = {
    f"npu::{operator.name}": operator
    for module in (attention, serving, caches, norms, activations, rotary, gating, experts, products, quantising)
    for operator in module.OPERATORS
}
"""The overloads that are tasks, by names such as `npu::npu_swiglu` and `npu::npu_fusion_attention.seeded`."""

FRONTS = (*attention.FRONTS, *serving.FRONTS, *caches.FRONTS)
"""The schemas of the overloads that do something on the host first. The front end gives them their kernels."""

_is_for_the_device = ContextVar("is_for_the_device", default=False)


def overload(name: str) -> Any:
    """Return the dispatcher's object for a name such as `npu_fusion_attention.seeded`."""
    base, _, variant = name.removeprefix("npu::").partition(".")
    return getattr(getattr(torch.ops.npu, base), variant or "default")


@cache
def defaults_of(schema: str) -> dict[str, Any]:
    """Return the arguments of a schema in order, each with its default, or with None if it has none."""
    return {argument.name: argument.default_value for argument in private.parse_schema(schema).arguments}


def bind(schema: str, arguments: Sequence[Any], keywords: dict[str, Any]) -> Call:
    """Name a kernel's arguments. The dispatcher leaves out those that equal their defaults."""
    defaults = defaults_of(schema)
    return Call(**(defaults | dict(zip(defaults, arguments, strict=False)) | keywords))


def refusal(schema: str, error: Refusal) -> RuntimeError:
    """Return the exception that the program gets for a call that a card refuses."""
    name = schema.partition("(")[0].partition(".")[0]
    return RuntimeError(with_trailer(f"{name}: {error}.", error.code))


def _describe(operator: Fused, call: Call) -> Any:
    try:
        for name in operator.unsimulated:
            value = getattr(call, name)
            if isinstance(value, Tensor) or value not in (None, [], defaults_of(operator.schema)[name]):
                raise Refusal(f"npudbg does not simulate the argument {name}", "ERR01007")
        return operator.describe(call)
    except Refusal as error:
        raise refusal(operator.schema, error) from None


def _empty(described: Any) -> Any:
    if isinstance(described, Result):
        return torch.empty(described.shape, dtype=described.dtype, device="meta")
    if isinstance(described, tuple | list):
        return type(described)(map(_empty, described))
    return described


def _filled(described: Any, value: Any) -> Any:
    """Return the values as new dense tensors of the described types, so that both kernels give the same layouts."""
    if isinstance(described, Result):
        result = torch.empty(described.shape, dtype=described.dtype, device="cpu")
        return result.zero_() if value is None else result.copy_(value.reshape(described.shape))
    if isinstance(described, tuple | list):
        return type(described)(_filled(*pair) for pair in zip(described, value, strict=True))
    return described


def _on_meta(operator: Fused, /, *arguments: Any, **keywords: Any) -> Any:
    return _empty(_describe(operator, bind(operator.schema, arguments, keywords)))


def _on_cpu(operator: Fused, /, *arguments: Any, **keywords: Any) -> Any:
    if not _is_for_the_device.get():
        raise NotImplementedError(f"npu::{operator.name.partition('.')[0]} needs tensors on the npu, not on the cpu")
    call = bind(operator.schema, arguments, keywords)
    return _filled(_describe(operator, call), operator.compute(call))


def for_the_device(operator: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """Run an operator on CPU tensors over a device's bytes. A program's own CPU tensors are refused, as on a card."""
    token = _is_for_the_device.set(True)
    try:
        return operator(*arguments, **keywords)
    finally:
        _is_for_the_device.reset(token)


def _register_backward(library: Any, operator: Fused, backward: Backward) -> None:
    names = list(defaults_of(operator.schema))
    result_names = [result.name for result in private.parse_schema(operator.schema).returns]

    def remember(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        arguments = dict(zip(names, inputs, strict=True))
        results = dict(zip(result_names, output if isinstance(output, tuple) else (output,), strict=True))
        ctx.plain = {name: value for name, value in arguments.items() if not isinstance(value, Tensor)}
        ctx.shapes = {name: value.shape for name, value in arguments.items() if isinstance(value, Tensor)}
        ctx.save_for_backward(*((arguments | results)[name] for name in backward.keeps))
        ctx.mark_non_differentiable(*(results[name] for name in backward.constant))
        ctx.set_materialize_grads(False)

    def differentiate(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        call = Call(**(ctx.plain | dict(zip(backward.keeps, ctx.saved_tensors, strict=True))), shapes=ctx.shapes)
        is_reached = any(gradient is not None for gradient in gradients)
        found = backward.gradients(call, *gradients) if is_reached else {}
        wanted = zip(names, ctx.needs_input_grad, strict=False)
        return tuple(found.get(name) if is_wanted else None for name, is_wanted in wanted)

    torch.library.register_autograd(f"npu::{operator.name}", differentiate, setup_context=remember, lib=library)


@cache
def define() -> Any:
    """Register the operators, once. Return their library, which must stay alive."""
    library = torch.library.Library("npu", "FRAGMENT")
    schemas = [*FRONTS, *(operator.schema for operator in OPERATORS.values())]
    # A call without an overload's name tries them in the order of their definition, so the default comes first.
    for schema in sorted(schemas, key=lambda schema: "." in schema.partition("(")[0]):
        library.define(schema)
    for operator in OPERATORS.values():
        library.impl(operator.name, partial(_on_meta, operator), "Meta")
        library.impl(operator.name, partial(_on_cpu, operator), "CPU")
        if operator.backward:
            _register_backward(library, operator, operator.backward)
    return library
