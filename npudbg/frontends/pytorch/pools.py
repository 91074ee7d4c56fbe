"""Private pools of the caching allocator, for graphs and for `MemPool`."""

import itertools
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from npudbg._core.calls import active_gate
from npudbg.frontends.pytorch import Unsupported, environment
from npudbg.frontends.pytorch.session import Session, current, plain_entry
from npudbg.runtime.ops import caches
from npudbg.runtime.state.private_pools import PoolId

begin = plain_entry("torch.npu.begin_allocate_to_pool", caches.begin_pool, "local")
end = plain_entry("torch.npu.end_allocate_to_pool", caches.end_pool, "local")
release = plain_entry("torch.npu.release_pool", caches.release_pool, "local")
_hold = plain_entry("torch.npu.MemPool", caches.hold_pool, "local")
_users = plain_entry("torch.npu.MemPool.use_count", caches.pool_users, "local")
_numbers = itertools.count(1)
_abandoned: list[tuple[Session, int, PoolId]] = []
"""Uses of pools whose owner has died. That can happen inside any call, so they are released later."""


def new_id(is_graphs_own: bool = False) -> PoolId:
    return (next(_numbers), 0) if is_graphs_own else (0, next(_numbers))


def release_with(owner: object, session: Session, number: int, pool: PoolId) -> "weakref.finalize[Any, Any]":
    """Give up one use of a pool on a device when `owner` dies, or when the result is called."""
    finalizer = weakref.finalize(owner, _abandoned.append, (session, number, pool))
    finalizer.atexit = False
    return finalizer


def release_abandoned() -> None:
    while _abandoned:
        session, number, pool = _abandoned.pop(0)
        if session.gate is active_gate():
            session.use(number)
            release(session, pool)


class MemPool:
    """A pool whose blocks serve only the allocations that are made under `use_mem_pool`."""

    def __init__(
        self, allocator: Any = None, is_user_created: bool = True, use_on_oom: bool = False, no_split: bool = False
    ) -> None:
        if allocator is not None:
            raise Unsupported("a MemPool with an allocator of its own", environment.OTHER_ALLOCATORS)
        session = current()
        if no_split:
            session.cluster.tell("MemPool(no_split=True) has no effect here: its blocks are split like any others.")
        self.id = new_id(not is_user_created)
        self.allocator = None
        self._device = session.index(None)
        session.use(self._device)
        _hold(session, self.id, use_on_oom)
        release_with(self, session, self._device, self.id)

    def use_count(self) -> int:
        release_abandoned()
        session = current()
        session.use(self._device)
        return int(_users(session, self.id))

    def snapshot(self) -> list[dict[str, Any]]:
        return list(torch.npu.memory_snapshot(self.id))


@contextmanager
def use_mem_pool(pool: MemPool, device: Any = None) -> Iterator[None]:
    """Make this thread allocate from the pool, within the block."""
    session = current()
    number = session.index(device)
    session.use(number)
    begin(session, pool.id, None)
    try:
        yield
    finally:
        session.use(number)
        end(session, pool.id)
        release(session, pool.id)
