"""A framework's allocator on the current device: its private pools, its limit and its books."""

from typing import Any

from npudbg._core.caching import Caching
from npudbg.diagnosis.codes import Code
from npudbg.errors import NpuError
from npudbg.runtime.ops import streams
from npudbg.runtime.ops.recorded import operation
from npudbg.runtime.state.books import Books
from npudbg.runtime.state.private_pools import PoolId, Route
from npudbg.runtime.state.process import HostThread
from npudbg.settings.policies import LEAST_FRACTION, split_settings


def _allocator(me: HostThread) -> Caching:
    share = me.require_context().share
    if not isinstance(share.main.allocator, Caching):
        why = f"device {share.number} has the allocator {share.main.name}, which caches nothing"
        raise NpuError(Code.FEATURE_NOT_SUPPORT, f"{why}. Pass --allocator caching")
    return share.main.allocator


def _books(me: HostThread) -> Books:
    books = me.require_context().share.books
    if books is None:
        raise NpuError(Code.INVALID_PARAM, "no framework has taken over the current device")
    return books


@operation("caches.hold_pool")
def hold_pool(me: HostThread, pool: PoolId, lends: bool = False) -> None:
    """Add a user to a private pool, which is made if it is new. A pool that `lends` helps out when memory is short."""
    _allocator(me)
    pools = me.require_context().share.private_pools
    pools.users[pool] += 1
    if lends:
        pools.lenders.append(pool)


@operation("caches.begin_pool")
def begin_pool(me: HostThread, pool: PoolId, capturing_handle: int | None) -> None:
    """Add a user to a private pool, and allocate from it until `end_pool`.

    That holds for all streams of the capture that begins on the given stream, or without one for this thread.
    """
    stream = None if capturing_handle is None else streams.find(me, capturing_handle)
    hold_pool(me, pool)
    me.require_context().share.private_pools.routes.append(Route(pool, me, stream))


@operation("caches.end_pool")
def end_pool(me: HostThread, pool: PoolId) -> None:
    routes = me.require_context().share.private_pools.routes
    found = [route for route in routes if route.pool == pool]
    if not found:
        raise NpuError(Code.INVALID_PARAM, f"nothing allocates from the pool {pool}")
    routes.remove(next((route for route in reversed(found) if route.thread is me), found[-1]))


@operation("caches.release_pool")
def release_pool(me: HostThread, pool: PoolId) -> None:
    """Take a user from a private pool. After the last, emptying the cache gives its free segments back."""
    pools = me.require_context().share.private_pools
    if not pools.users[pool]:
        raise NpuError(Code.INVALID_PARAM, f"the pool {pool} has no user")
    pools.users[pool] -= 1
    if not pools.users[pool]:
        del pools.users[pool]
        pools.lenders = [lender for lender in pools.lenders if lender != pool]
        _allocator(me).released.update(pools.keys.pop(owner) for owner in list(pools.keys) if owner[0] == pool)


@operation("caches.pool_users")
def pool_users(me: HostThread, pool: PoolId) -> int:
    return me.require_context().share.private_pools.users[pool]


@operation("caches.limit")
def limit(me: HostThread, fraction: float) -> None:
    """Let the allocator reserve no more than this fraction of the device."""
    _allocator(me).limit_to(fraction)
    settings = split_settings(me.require_context().share.policy)
    kept = [setting for setting in settings if not setting.startswith("memory_fraction")]
    policy = ",".join([*kept, f"memory_fraction={max(fraction, LEAST_FRACTION):g}"])
    me.cluster.recording.meta("framework_allocator", policy)
    _books(me).fraction = fraction


@operation("caches.fraction")
def fraction(me: HostThread) -> float:
    return _books(me).fraction


@operation("caches.statistics")
def statistics(me: HostThread) -> dict[str, Any]:
    return _books(me).statistics()


@operation("caches.reset_statistics")
def reset_statistics(me: HostThread, peaks: bool) -> None:
    """Reset the peaks, or else the sums."""
    if peaks:
        _books(me).reset_peaks()
    else:
        _books(me).reset_sums()


@operation("caches.keep_history")
def keep_history(me: HostThread, length: int | None) -> None:
    _books(me).keep_history(length)


@operation("caches.snapshot")
def snapshot(me: HostThread) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """Return the device's `segments` of a memory snapshot, and its entry in the `device_traces`."""
    return _books(me).segments(), _books(me).trace()
