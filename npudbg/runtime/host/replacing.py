"""Replaces names in Python's library for a while, also in modules that are imported only later, or never."""

import importlib.util
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from functools import partial, update_wrapper
from importlib.machinery import ModuleSpec
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

Replacement = tuple[Any, str, object]
"""A module or a class, one of its names, and what that name will stand for."""


class _LikeBuiltIn(partial[Any]):
    """A function that, like the built-in that it replaces, is pickled by name and never becomes a method."""

    def __get__(self, *_: object) -> "_LikeBuiltIn":
        return self

    def __reduce__(self) -> str:
        return str(vars(self)["__name__"])


def replace(undo: ExitStack, replacements: Iterable[Replacement]) -> None:
    for owner, name, value in replacements:
        if name in vars(owner):
            undo.callback(setattr, owner, name, vars(owner)[name])
        else:
            undo.callback(delattr, owner, name)
        if isinstance(getattr(owner, name), BuiltinFunctionType) and isinstance(value, FunctionType):
            value = update_wrapper(_LikeBuiltIn(value), getattr(owner, name))
            value.__module__ = owner.__name__
        setattr(owner, name, value)


class _Waiting:
    """An import hook that makes a module's replacements right after the module has run."""

    def __init__(self, undo: ExitStack, by_module: dict[str, Callable[[ModuleType], list[Replacement]]]) -> None:
        self._undo = undo
        self._by_module = by_module

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        replacements_in = self._by_module.pop(name, None)
        spec = importlib.util.find_spec(name) if replacements_in else None
        if replacements_in and spec and spec.loader:
            run = spec.loader.exec_module

            def run_and_replace(module: ModuleType) -> None:
                run(module)
                replace(self._undo, replacements_in(module))

            vars(spec.loader)["exec_module"] = run_and_replace
        return spec


def replace_once_imported(undo: ExitStack, by_module: Mapping[str, Callable[[ModuleType], list[Replacement]]]) -> None:
    """Make each module's replacements: now if it has been imported, and otherwise when it is."""
    for name, replacements_in in by_module.items():
        if name in sys.modules:
            replace(undo, replacements_in(sys.modules[name]))
    hook = _Waiting(undo, {name: function for name, function in by_module.items() if name not in sys.modules})
    sys.meta_path.insert(0, hook)
    undo.callback(sys.meta_path.remove, hook)
