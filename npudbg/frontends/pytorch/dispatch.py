"""Tells PyTorch's dispatcher what runs each operator on the npu."""

import re
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch

from npudbg.frontends.pytorch import Unsupported, autocast, composites, lineage, storage, transfers
from npudbg.frontends.pytorch.operators import Operator
from npudbg.frontends.pytorch.session import current

_KEY = "PrivateUse1"
_has = torch._C._dispatch_has_kernel_for_dispatch_key
_libraries: list[Any] = []
"""The libraries stay here, because a registration lasts only as long as its library."""

# PyTorch would make these of several others, but a card has one kernel for each.
_ONE_KERNEL = re.compile(
    r"_foreach_.*|embedding|convolution(_backward)?|_safe_softmax|masked_fill|index_put_?|stack|sort|abs_?|repeat|mv|"
    r"constant_pad_nd|logical_.*|isinf|(slice|select)_backward|sum|mean|logsumexp|nan_to_num_?|cumm(ax|in)|"
    r"arange|linspace|eye|randperm|scalar_tensor|binary_cross_entropy_with_logits|"
    r"_native_batch_norm_legit_no_training|(add|sub|mul|div|rsub)_?"
)
_OWN: dict[str, Callable[..., Any]] = {
    "empty.memory_format": transfers.empty,
    "empty_strided": transfers.empty_strided,
    "resize_": transfers.resize,
    "set_": transfers.clear,
    "_copy_from": transfers.copy,
    "_to_copy": transfers.to_copy,
    "_local_scalar_dense": transfers.item,
}
_ONLY_DESCRIBE = re.compile(r"set_\..+|is_set_to")


def overload(name: str) -> Any:
    base, _, variant = name.partition(".")
    return getattr(getattr(torch.ops.aten, base), variant or "default")


@cache
def _operator(op: Any) -> Operator:
    op = overload(op) if isinstance(op, str) else op
    if op.namespace == "c10d":
        raise Unsupported("torch.distributed")
    if op.namespace == "aten" and op._schema.name.startswith(("aten::cudnn", "aten::miopen", "aten::quantize")):
        raise Unsupported(f"{op._schema.name} on the npu")
    return Operator(op._schema.name, op._op, op._schema, op.tags)


def _run(op: Any, /, *arguments: Any, **keywords: Any) -> Any:
    return _operator(op).run(arguments, keywords)


def _describe(kernel: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """Run an operator that only makes a view. That needs no task, and the CPU's kernel for it touches no data."""
    if torch.is_grad_enabled():
        lineage.origin(current())
    return kernel.call_boxed(*arguments, **keywords)


def _can_trade_data(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Whether `one.data = other` works. `Module.to` keeps its parameters, and so their ties, only if it does."""
    return all(
        x.layout == torch.strided and x.device.type in ("cpu", "npu") and not x.is_quantized for x in (one, other)
    )


def _register_kernel(aten: Any, name: str) -> None:
    """Give an operator a kernel of its own where the fallback would not be reached, or would be wrong."""
    full_name = f"aten::{name}"
    is_composite = any(_has(full_name, f"CompositeExplicitAutograd{kind}") for kind in ("", "NonFunctional"))
    is_one_kernel = is_composite and _ONE_KERNEL.fullmatch(name.partition(".")[0]) and "out" not in name
    if not (_has(full_name, "CPU") or is_one_kernel):
        return
    base, _, variant = full_name.partition(".")
    results = torch._C._get_schema(base, variant).returns
    is_view = any(result.alias_info and not result.alias_info.is_write for result in results)
    if is_view or _ONLY_DESCRIBE.fullmatch(name):
        if not is_composite:
            aten.impl(name, partial(_describe, torch.library.get_kernel(full_name, "CPU")), _KEY, with_keyset=True)
    elif is_composite or _has(full_name, "CompositeImplicitAutograd"):
        aten.impl(name, partial(_run, name), _KEY)


def register() -> None:
    aten = torch.library.Library("aten", "IMPL")
    every = torch.library.Library("_", "IMPL")
    _libraries.extend((aten, every))
    every.fallback(_run, _KEY)
    every.fallback(torch.library.fallthrough_kernel, f"Autocast{_KEY}")
    aten.impl("is_pinned", storage.is_pinned, "CPU")
    aten.impl("_pin_memory", transfers.pin, "CPU")
    for lazy in ("Conjugate", "Negative"):  # PyTorch resolves these views by a copy, which would never end.
        aten.impl("_copy_from", torch.library.fallthrough_kernel, lazy)
    for name, function in _OWN.items():
        aten.impl(name, function, _KEY)
    aten.impl("_has_compatible_shallow_copy_type", _can_trade_data, _KEY)
    aten.impl("_has_compatible_shallow_copy_type", _can_trade_data, f"Autograd{_KEY}")
    for name, function in composites.COMPOSITES.items():
        aten.impl(name, function, _KEY)
        aten.impl(name, function, f"Autograd{_KEY}")
    for full_name in torch._C._dispatch_get_all_op_names():
        name = full_name.removeprefix("aten::")
        if name == full_name or _has(full_name, _KEY) or name in ("is_pinned", "_pin_memory"):
            continue
        if _has(full_name, "AutocastCUDA") and (policy := autocast.policy(name.partition(".")[0])):
            aten.impl(name, partial(policy, overload(name)), f"Autocast{_KEY}")
        _register_kernel(aten, name)
    for name in composites.COMPOSITES:
        if policy := autocast.policy(name):
            aten.impl(name, partial(policy, overload(name)), f"Autocast{_KEY}")
