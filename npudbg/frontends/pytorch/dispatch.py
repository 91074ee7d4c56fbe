"""Tells PyTorch's dispatcher what runs each operator on the npu."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from npudbg.frontends.pytorch import autocast, composites, hooks, patches, transfers
from npudbg.frontends.pytorch.extension import extension
from npudbg.kernels.pytorch import private
from npudbg.kernels.pytorch.evaluation import operator_named

_KEY = "PrivateUse1"
_has = private.has_kernel
_libraries: list[Any] = []
"""The libraries stay here, because a registration lasts only as long as its library."""

# PyTorch would make these of several others, but a card has one kernel for each.
_ONE_KERNEL = re.compile(
    r"_foreach_.*|embedding|convolution(_backward)?|_safe_softmax|masked_fill|index_put_?|stack|sort|abs_?|repeat|mv|"
    r"constant_pad_nd|logical_.*|isinf|(slice|select)_backward|sum|mean|logsumexp|nan_to_num_?|cumm(ax|in)|"
    r"arange|linspace|eye|scalar_tensor|binary_cross_entropy_with_logits|"
    r"_native_batch_norm_legit_no_training|(add|sub|mul|div|rsub)_?"
)
_OWN: dict[str, Callable[..., Any]] = {
    "set_": transfers.clear,
    "_copy_from": transfers.copy,
    "_to_copy": transfers.to_copy,
    "_local_scalar_dense": transfers.item,
}
_ONLY_DESCRIBE = re.compile(r"set_\..+|is_set_to")


def _overload(name: str) -> Any:
    base, _, variant = name.partition(".")
    return operator_named(f"aten::{base}", variant)


def _can_trade_data(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Whether `one.data = other` works. `Module.to` keeps its parameters, and so their ties, only if it does."""
    return all(
        x.layout == torch.strided and x.device.type in ("cpu", "npu") and not x.is_quantized for x in (one, other)
    )


def _kind_of(name: str) -> str | None:
    """Return "task" or "view" for an operator of aten that the fallback would not be reached for, or be wrong for."""
    full_name = f"aten::{name}"
    is_composite = any(_has(full_name, f"CompositeExplicitAutograd{kind}") for kind in ("", "NonFunctional"))
    is_one_kernel = is_composite and _ONE_KERNEL.fullmatch(name.partition(".")[0]) and "out" not in name
    if not (_has(full_name, "CPU") or is_one_kernel):
        return None
    base, _, variant = full_name.partition(".")
    results = private.schema_of(base, variant).returns
    is_view = any(result.alias_info and not result.alias_info.is_write for result in results)
    if is_view or _ONLY_DESCRIBE.fullmatch(name):
        return None if is_composite else "view"
    return "task" if is_composite or _has(full_name, "CompositeImplicitAutograd") else None


def register() -> None:
    extension.register_device(hooks)
    aten = torch.library.Library("aten", "IMPL")
    every = torch.library.Library("_", "IMPL")
    _libraries.extend((aten, every))
    every.fallback(torch.library.fallthrough_kernel, f"Autocast{_KEY}")
    for layout in ("Sparse", "SparseCsr"):
        every.fallback(patches.refusal("sparse tensors on the npu"), f"{layout}{_KEY}")
    for lazy in ("Conjugate", "Negative"):  # PyTorch resolves these views by a copy, which would never end.
        aten.impl("_copy_from", torch.library.fallthrough_kernel, lazy)
    for name, function in _OWN.items():
        aten.impl(name, function, _KEY)
    aten.impl("_has_compatible_shallow_copy_type", _can_trade_data, _KEY)
    aten.impl("_has_compatible_shallow_copy_type", _can_trade_data, f"Autograd{_KEY}")
    for name, function in composites.COMPOSITES.items():
        aten.impl(name, function, _KEY)
        aten.impl(name, function, f"Autograd{_KEY}")
    claimed: dict[str | None, list[str]] = {"task": [], "view": [], None: []}
    for full_name in private.operator_names():
        name = full_name.removeprefix("aten::")
        if name == full_name or _has(full_name, _KEY):
            continue
        if _has(full_name, "AutocastCUDA") and (policy := autocast.policy(name.partition(".")[0])):
            aten.impl(name, partial(policy, _overload(name)), f"Autocast{_KEY}")
        claimed[_kind_of(name)].append(name)
    extension.claim(claimed["task"], claimed["view"])
    for name in composites.COMPOSITES:
        if policy := autocast.policy(name):
            aten.impl(name, partial(policy, _overload(name)), f"Autocast{_KEY}")
