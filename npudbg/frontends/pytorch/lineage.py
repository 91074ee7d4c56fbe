"""Where an operator comes from: its `nn.Module`, and for a backward one the line of its forward one."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.utils._pytree import tree_leaves

from npudbg._core.calls import active_gate
from npudbg.frontends.pytorch.session import Forward, Session, current
from npudbg.frontends.pytorch.storage import view_of
from npudbg.kernels.effects import Operand

_MOST_FORWARDS = 200_000
_next_sequence = torch._C._autograd._get_sequence_nr
_autograd_node = torch._C._current_autograd_node
_names: WeakKeyDictionary[torch.nn.Module, dict[int, str]] = WeakKeyDictionary()


class _Calls(threading.local):
    """The module that this thread is running, and its path."""

    module: torch.nn.Module | None = None
    path: str | None = None


_calls = _Calls()


def _path(outer: torch.nn.Module | None, module: torch.nn.Module) -> str:
    """Return the path of a module that `outer` calls. A module that its caller does not own goes by its class."""
    if outer is None:
        return type(module).__name__
    try:
        names = _names.get(outer, {})
        if id(module) not in names:
            names = _names[outer] = {id(inner): name for name, inner in outer.named_modules()}
    except TypeError:  # The outer module cannot be hashed.
        names = {}
    return f"{_calls.path}.{names.setdefault(id(module), type(module).__name__)}".rstrip(".")


def _operands_in(result: Any) -> list[Operand]:
    """Return the device tensors among what a module returns. One that torch.func has wrapped has no storage."""
    tensors = [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor) and leaf.device.type == "npu"]
    views = [view_of(current(), tensor) for tensor in tensors if torch._C._has_storage(tensor)]
    return [view.operand for view in views if view.operand]


@contextmanager
def within(path: str) -> Iterator[None]:
    """Give the operators of a block a path, as if a module of that name ran them."""
    outer_path = _calls.path
    _calls.path = path
    try:
        yield
    finally:
        _calls.path = outer_path


def follow_modules() -> None:
    """Make every call of a module keep the thread's module path up to date."""
    call = torch.nn.Module.__call__

    def __call__(self: torch.nn.Module, *arguments: Any, **keywords: Any) -> Any:
        outer = _calls.module
        outer_path = _calls.path
        _calls.path = _path(outer, self)
        _calls.module = self
        try:
            result = call(self, *arguments, **keywords)
        finally:
            _calls.module = outer
            _calls.path = outer_path
        if outer is None and (gate := active_gate()):
            observer = gate.process.cluster.observer
            observer.model_returned(type(self).__name__, partial(_operands_in, result), gate.stacks.capture)
        return result

    torch.nn.Module.__call__ = __call__


def origin(session: Session, stack_id: int | None = None) -> tuple[str | None, int | None]:
    """Return the running operator's module path and, in a backward pass, the stack of its forward operator.

    If the operator has made an autograd node, its origin is noted for that node's backward operators.
    """
    thread = session.thread
    path = _calls.path
    forward_stack_id = None
    node = _autograd_node()
    if node is not None and path is None and (forward := thread.forwards.get(node._sequence_nr())):
        path = forward.path
        forward_stack_id = forward.stack_id
    newest_node = _next_sequence() - 1
    if newest_node != thread.last_noted_node:
        if len(thread.forwards) >= _MOST_FORWARDS:
            thread.forwards = dict(islice(thread.forwards.items(), _MOST_FORWARDS // 2, None))
        stack_id = forward_stack_id or stack_id or session.gate.stacks.capture()
        thread.forwards[newest_node] = Forward(path, stack_id, thread.streams)
        thread.last_noted_node = newest_node
    return path, forward_stack_id
