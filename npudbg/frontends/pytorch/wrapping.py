"""Wraps PyTorch's own functions so that `__torch_function__`, pickle and TorchScript still know them."""

from collections.abc import Callable
from functools import partial, update_wrapper, wraps
from types import MethodType
from typing import Any

import torch

from npudbg.kernels.pytorch import private


class Wrapped(partial[Any]):
    """A call of `rule(original, ...)`. It equals the original, since `__torch_function__` is given that one."""

    __name__: str

    def __eq__(self, other: object) -> bool:
        return other is self or other == self.args[0]

    def __hash__(self) -> int:
        return hash(self.args[0])

    def __get__(self, instance: object = None, *_: object) -> Any:
        return MethodType(self, instance) if isinstance(instance, torch.Tensor) else self

    def __reduce__(self) -> Any:
        if hasattr(self.args[0], "__get__") and getattr(torch.Tensor, self.__name__, None) is self:
            return getattr, (torch.Tensor, self.__name__)
        return self.__name__


def replace_factory(name: str, rule: Callable[..., Any]) -> Any:
    """Make a function such as `torch.zeros` call `rule(original, ...)`. Return the original."""
    private.script_builtins()  # TorchScript lists the originals first.
    original = getattr(torch, name)
    wrapped = update_wrapper(Wrapped(rule, original), original)
    setattr(torch, name, wrapped)
    private.add_script_builtin(wrapped, f"aten::{name}")
    return original


def replace_method(name: str, rule: Callable[..., Any]) -> None:
    """Make a method of tensors call `rule(original, tensor, ...)`."""
    original = getattr(torch.Tensor, name)
    setattr(torch.Tensor, name, update_wrapper(Wrapped(rule, original), original))


def replace_in_distributed(name: str, rule: Callable[..., Any], holds: Callable[[], object]) -> None:
    """Make a function of torch.distributed call `rule(original, ...)` whenever the condition holds."""
    dist = torch.distributed
    original = getattr(dist.distributed_c10d, name, None) or getattr(dist, name)

    @wraps(original)
    def call(*arguments: Any, **keywords: Any) -> Any:
        return rule(original, *arguments, **keywords) if holds() else original(*arguments, **keywords)

    for module in (dist, dist.distributed_c10d, dist.device_mesh):
        if getattr(module, name, None) is original:
            setattr(module, name, call)


class _StandsIn(type):
    """Makes a class that stands in for its base count the instances of that as its own."""

    def __instancecheck__(cls, value: object) -> bool:
        return cls.__subclasscheck__(type(value))

    def __subclasscheck__(cls, other: type) -> bool:
        if "stands_in" in vars(cls):
            return issubclass(other, cls.__bases__)
        return super().__subclasscheck__(other)


def stand_in_class(original: Any, create: Callable[..., Any]) -> type:
    """Return a class to put in the place of one of PyTorch's. Calling it calls `create`, but a subclass is as usual."""

    def new(cls: type, *arguments: Any, **keywords: Any) -> Any:
        if "stands_in" in vars(cls):
            return create(*arguments, **keywords)
        return original.__new__(cls, *arguments, **keywords)

    kind = _StandsIn if isinstance(original, _StandsIn) else type("StandsIn", (_StandsIn, type(original)), {})
    made: type = kind(original.__name__, (original,), {"__new__": new, "__module__": "torch", "stands_in": True})
    return made
