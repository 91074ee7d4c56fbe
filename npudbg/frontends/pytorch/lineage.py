"""Where an operator comes from: its `nn.Module`, and for a backward one the line of its forward one."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any
from weakref import WeakKeyDictionary

import torch

from npudbg._core.calls import active_gate
from npudbg.frontends.pytorch.extension import extension
from npudbg.frontends.pytorch.session import Session, current
from npudbg.kernels.effects import Operand
from npudbg.kernels.pytorch import private
from npudbg.kernels.pytorch.calls import TensorArgument
from npudbg.runtime.ops.framework import Origin, note_model_output

_MOST_FORWARDS = 50_000
_next_sequence = private.next_sequence_number
_autograd_node = private.current_autograd_node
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


def _note_outputs(model: str, result: Any) -> None:
    """Show the checks the float tensors that a model returns. One that torch.func has wrapped has no storage."""
    for leaf in private.tree_leaves(result):
        if isinstance(leaf, torch.Tensor) and leaf.is_npu and private.has_storage(leaf) and leaf.is_floating_point():
            session = current()
            device = leaf.get_device()
            address = session.accounts[device].memory.address_of(leaf.data_ptr()) if device in session.accounts else 0
            tensor = TensorArgument(str(leaf.dtype).removeprefix("torch."), tuple(leaf.shape), leaf.stride())
            if address and tensor.elements and tensor.can_be_stored:
                operand = Operand(tensor.spec, "device", address, None, tensor.byte_strides)
                handle = session.handle_of(device, extension.current_stream(device))
                note_model_output(session.gate.current(), model, operand, handle, session.gate.stacks.capture())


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
        if outer is None and active_gate() is not None and not torch.jit.is_tracing():
            _note_outputs(type(self).__name__, result)
        return result

    torch.nn.Module.__call__ = __call__


def origin(session: Session) -> Origin:
    """Return the running operator's origin. If it has made an autograd node, note the origin of that node's."""
    thread = session.thread
    node = None if _calls.path else _autograd_node()
    found = (node and thread.forwards.get(private.sequence_number_of(node))) or Origin(_calls.path, None)
    newest_node = _next_sequence() - 1
    if newest_node != thread.last_noted_node:
        if len(thread.forwards) >= _MOST_FORWARDS:
            thread.forwards = dict(islice(thread.forwards.items(), _MOST_FORWARDS // 2, None))
        thread.forwards[newest_node] = Origin(found.path, found.forward_stack_id or session.gate.stacks.capture())
        thread.last_noted_node = newest_node
    return found


def note_view() -> None:
    """Note the origin of a view, which has no task but may have some in the backward pass."""
    origin(current())
