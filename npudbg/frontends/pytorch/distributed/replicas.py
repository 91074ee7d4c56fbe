"""Tells the checks which weights are replicas, and at which moments all ranks should hold the same values.

A parameter is a replica if DDP manages it, if its gradient has been all-reduced, or if it has been broadcast.
"""

import threading
import weakref
from collections.abc import Iterable
from functools import cache, wraps
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from npudbg._core.calls import active_gate
from npudbg.frontends.pytorch.distributed.group import Group
from npudbg.frontends.pytorch.session import current
from npudbg.frontends.pytorch.streams import current_stream
from npudbg.kernels.pytorch import private
from npudbg.runtime.services.groups import compare_replicas
from npudbg.runtime.state.communicators import Replica


class _Known(NamedTuple):
    """How a group knows a replica. The key is the same on every rank."""

    key: tuple[int, int]
    name: str
    is_certain: bool


class _Shared(NamedTuple):
    group: Group
    pointer: int
    size_bytes: int
    known: _Known


class _Steps(threading.local):
    depth = 0
    """How many optimizers are in their step. One may step another, and share out the result afterwards."""


_replicas = WeakIdKeyDictionary()
"""For each parameter, how each of its groups knows it."""
_last_shared = WeakIdKeyDictionary()
"""For each storage, the latest all-reduce or broadcast into it."""
_managed: "weakref.WeakKeyDictionary[DistributedDataParallel, list[Tensor]]" = weakref.WeakKeyDictionary()
_counts: "weakref.WeakKeyDictionary[Any, int]" = weakref.WeakKeyDictionary()
"""The steps of each optimizer, and the forward passes of each DDP."""
_steps = _Steps()


def _is_followed() -> bool:
    return active_gate() is not None and not current().timing_only and not current().capturing


def note_shared(group: Group, tensor: Tensor, is_reduced: bool) -> None:
    if group.size > 1 and tensor.is_floating_point():
        known = _Known(
            (group.counters.collectives, tensor.numel()), f"a parameter of shape {list(tensor.shape)}", is_reduced
        )
        _last_shared[tensor.untyped_storage()] = _Shared(group, tensor.data_ptr(), tensor.nbytes, known)


def _is_plain(tensor: Any) -> bool:
    if type(tensor) not in (Tensor, torch.nn.Parameter) or not tensor.is_npu:
        return False
    return bool(tensor.is_contiguous() or private.is_dense(tensor))


def _learn(parameter: Tensor) -> bool:
    """Take a parameter for a replica if the program has shared just it, or just its gradient. Return whether so."""
    is_news = False
    for tensor, needs_reduction in ((parameter.grad, True), (parameter, False)):
        shared = _last_shared.get(tensor.untyped_storage()) if _is_plain(tensor) else None
        if shared is None or shared.known.is_certain != needs_reduction:
            continue
        earlier = _replicas.get(parameter, {}).get(shared.group)
        is_whole = (shared.pointer, shared.size_bytes) == (tensor.data_ptr(), tensor.nbytes)
        if is_whole and (earlier is None or (needs_reduction and not earlier.is_certain)):
            _replicas.setdefault(parameter, {})[shared.group] = shared.known
            is_news = True
    return is_news


def _compare(parameters: Iterable[Tensor], kind: str, moment: str) -> None:
    session = current()
    by_group: dict[Group, dict[tuple[int, int], Replica]] = {}
    for parameter in parameters:
        for group, known in _replicas.get(parameter, {}).items():
            if group.device == parameter.device.index and group.watchdog.session is session:
                address = session.accounts[group.device].memory.address_of(parameter.data_ptr())
                if address and _is_plain(parameter):
                    replica = Replica(known.name, address, parameter.nbytes, known.is_certain)
                    by_group.setdefault(group, {})[known.key] = replica
    for group, replicas in by_group.items():
        place = group.id, group.rank, current_stream(group.device).npu_stream
        compare_replicas(session.gate.current(), place, kind, moment, session.gate.stacks.capture(), replicas)


def _parameters_of(optimizer: Any) -> list[Tensor]:
    return [one for group in optimizer.param_groups for one in group["params"] if _is_plain(one)]


def _before_step(optimizer: Any, *_: Any) -> None:
    _steps.depth += 1
    if _steps.depth == 1 and _is_followed():
        _counts[optimizer] = _counts.get(optimizer, 0) + 1
        new = [parameter for parameter in _parameters_of(optimizer) if _learn(parameter)]
        _compare(new, "first", f"before optimizer step {_counts[optimizer]}")


def _after_step(optimizer: Any, *_: Any) -> None:
    _steps.depth = max(_steps.depth - 1, 0)
    if not _steps.depth and optimizer in _counts and _is_followed():
        _compare(_parameters_of(optimizer), "step", f"after optimizer step {_counts[optimizer]}")


def _manage(ddp: DistributedDataParallel) -> list[Tensor]:
    """Declare DDP's parameters. A hook of the program's may let them drift on purpose, as local SGD does."""
    hooks = [getattr(hook, "__name__", "") for hook in private.communication_hooks(ddp)]
    if "hccl" not in torch.distributed.get_backend_config(ddp.process_group) or "post_localSGD_hook" in hooks:
        return []
    group = private.backend_of(ddp.process_group, torch.device("npu")).group
    named = [(name, one) for name, one in ddp.module.named_parameters() if name not in ddp.parameters_to_ignore]
    group.models += 1
    for index, (name, parameter) in enumerate(named if group.size > 1 else ()):
        _replicas.setdefault(parameter, {})[group] = _Known((-group.models, index), name, not hooks)
    return [parameter for _, parameter in named]


@cache
def follow() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)
    forward = DistributedDataParallel.forward

    @wraps(forward)
    def compared_forward(self: DistributedDataParallel, *arguments: Any, **keywords: Any) -> Any:
        if torch.is_grad_enabled() and _is_followed():
            if self not in _managed:
                _managed[self] = _manage(self)
            _counts[self] = _counts.get(self, 0) + 1
            _compare(_managed[self], "forward", f"before forward pass {_counts[self]}")
        return forward(self, *arguments, **keywords)

    DistributedDataParallel.forward = compared_forward
