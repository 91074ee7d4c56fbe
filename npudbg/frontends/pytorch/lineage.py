"""Where an operator comes from: its `nn.Module`, and for a backward one the line of its forward one."""

import threading
from itertools import islice
from typing import Any
from weakref import WeakKeyDictionary

import torch

from npudbg.frontends.pytorch.session import Session

_MOST_FORWARDS = 200_000
_next_sequence = torch._C._autograd._get_sequence_nr
_autograd_node = torch._C._current_autograd_node
_names: WeakKeyDictionary[torch.nn.Module, dict[int, str]] = WeakKeyDictionary()


class _Calls(threading.local):
    module: torch.nn.Module | None = None
    path: str | None = None


_calls = _Calls()


def _path(outer: torch.nn.Module | None, module: torch.nn.Module) -> str:
    """A module that its caller does not own goes by its class."""
    if outer is None:
        return type(module).__name__
    try:
        names = _names.get(outer, {})
        if id(module) not in names:
            names = _names[outer] = {id(inner): name for name, inner in outer.named_modules()}
    except TypeError:  # It cannot be hashed.
        names = {}
    return f"{_calls.path}.{names.setdefault(id(module), type(module).__name__)}".rstrip(".")


def follow_modules() -> None:
    call = torch.nn.Module.__call__

    def __call__(self: torch.nn.Module, *arguments: Any, **keywords: Any) -> Any:
        outer, path = _calls.module, _calls.path
        _calls.module, _calls.path = self, _path(outer, self)
        try:
            return call(self, *arguments, **keywords)
        finally:
            _calls.module, _calls.path = outer, path

    torch.nn.Module.__call__ = __call__


def origin(session: Session, stack_id: int | None = None) -> tuple[str | None, int | None]:
    """The module path and the forward stack of the operator that is running. It notes them for its backward one."""
    thread, node = session.thread, _autograd_node()
    path, forward_stack_id = _calls.path, None
    if node is not None and path is None:
        path, forward_stack_id, _ = thread.forwards.get(node._sequence_nr(), (None, None, None))
    sequence = _next_sequence() - 1
    if sequence != thread.sequence:
        if len(thread.forwards) >= _MOST_FORWARDS:
            thread.forwards = dict(islice(thread.forwards.items(), _MOST_FORWARDS // 2, None))
        stack_id = forward_stack_id or stack_id or session.gate.stacks.capture()
        thread.sequence, thread.forwards[sequence] = sequence, (path, stack_id, thread.streams)
    return path, forward_stack_id
