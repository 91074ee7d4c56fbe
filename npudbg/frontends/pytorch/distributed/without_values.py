"""What torch.distributed needs under --timing-only, where no value comes back from the device, and under --ranks."""

import os
import pickle
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import torch
import torch.distributed as dist

from npudbg.frontends.pytorch import Unsupported
from npudbg.frontends.pytorch.session import current
from npudbg.frontends.pytorch.wrapping import replace_in_distributed
from npudbg.kernels.pytorch import private
from npudbg.runtime.host.run_folder import MODELLED_RANKS

_USUAL_BUCKETS = [1 << 20, 25 << 20]
_exchanges: Counter[str] = Counter()


def _from_all(group: Any, own: Any) -> list[Any]:
    """Return every rank's object. They go through the store, and a barrier stands for their time on the links."""
    group = group or dist.group.WORLD
    dist.barrier(group)
    if MODELLED_RANKS in os.environ:
        return [own] * group.size()
    _exchanges[group.group_name] += 1
    prefix = f"objects/{_exchanges[group.group_name]}/"
    store = group.get_group_store()
    store.set(f"{prefix}{group.rank()}", pickle.dumps(own))
    return [pickle.loads(store.get(f"{prefix}{rank}")) for rank in range(group.size())]


def _in_group(group: Any, job_rank: int | None, group_rank: int | None) -> int:
    return group_rank if group_rank is not None else int(dist.get_group_rank(group or dist.group.WORLD, job_rank or 0))


def _all_gather(_: Any, object_list: list[Any], obj: Any, group: Any = None) -> None:
    object_list[:] = _from_all(group, obj)


def _gather(
    _: Any, obj: Any, object_gather_list: Any = None, dst: Any = None, group: Any = None, group_dst: Any = None
) -> None:
    found = _from_all(group, obj)
    if dist.get_rank(group) == _in_group(group, dst, group_dst):
        object_gather_list[:] = found


def _broadcast(
    _: Any, object_list: list[Any], src: Any = None, group: Any = None, device: Any = None, group_src: Any = None
) -> None:
    object_list[:] = _from_all(group, list(object_list))[_in_group(group, src, group_src)]


def _scatter(
    _: Any,
    scatter_object_output_list: list[Any],
    scatter_object_input_list: Any = None,
    src: Any = None,
    group: Any = None,
    group_src: Any = None,
) -> None:
    offered = _from_all(group, scatter_object_input_list)[_in_group(group, src, group_src)]
    scatter_object_output_list[0] = offered[dist.get_rank(group)]


def _send(
    _: Any, object_list: list[Any], dst: Any = None, group: Any = None, *more: Any, group_dst: Any = None, **rest: Any
) -> None:
    group = group or dist.group.WORLD
    group.get_group_store().set(
        _pair_key(group, group.rank(), _in_group(group, dst, group_dst)), pickle.dumps(object_list)
    )


def _receive(
    _: Any, object_list: list[Any], src: Any = None, group: Any = None, *more: Any, group_src: Any = None, **rest: Any
) -> int:
    group = group or dist.group.WORLD
    sender = _in_group(group, src, group_src)
    object_list[:] = pickle.loads(group.get_group_store().get(_pair_key(group, sender, group.rank())))
    return int(dist.get_global_rank(group, sender))


def _pair_key(group: Any, sender: int, receiver: int) -> str:
    if MODELLED_RANKS in os.environ:
        raise Unsupported("ranks that differ, as in a pipeline, under --ranks", "Run all ranks under torchrun.")
    pair = f"objects/{group.group_name}/{sender}/{receiver}"
    _exchanges[pair] += 1
    return f"{pair}/{_exchanges[pair]}"


def _buckets(original: Callable[..., Any], tensors: Any, limits: list[int], *more: Any) -> Any:
    """Start with buckets like those that DDP rebuilds after a step, since their order cannot be sent round."""
    return original(tensors, _USUAL_BUCKETS if limits == [sys.maxsize] else limits, *more)


def _has_no_values() -> bool:
    return current().timing_only


@cache
def _replace_what_reads_values() -> None:
    rules: dict[str, Callable[..., Any]] = {
        "all_gather_object": _all_gather,
        "gather_object": _gather,
        "broadcast_object_list": _broadcast,
        "scatter_object_list": _scatter,
        "send_object_list": _send,
        "recv_object_list": _receive,
        private.verify_replicas.__name__: lambda *_: None,
        private.assign_buckets.__name__: _buckets,
    }
    for name, rule in rules.items():
        replace_in_distributed(name, rule, _has_no_values)
    rebuild = private.rebuild_buckets
    setattr(dist.Reducer, rebuild.__name__, lambda reducer: not _has_no_values() and rebuild(reducer))


def prepare() -> None:
    if _has_no_values():
        _replace_what_reads_values()


def _alone(_: Any, url: str, rank: int = -1, world_size: int = -1, **options: Any) -> Iterator[tuple[Any, int, int]]:
    ranks = int(os.environ[MODELLED_RANKS])
    asked = world_size if world_size >= 0 else int(os.environ.get("WORLD_SIZE", ranks))
    if asked != ranks or rank > 0 or os.environ.get("RANK", "0") != "0":
        instead = "Give npudbg the script itself, with no launcher, and take the size from WORLD_SIZE."
        raise Unsupported(f"a job of {asked} real ranks under --ranks {ranks}", instead)
    yield dist.HashStore(), 0, ranks


def _without_gloo(
    original: Callable[..., Any], size: int, rank: int, ranks: Any, backend: str, *more: Any, **named: Any
) -> Any:
    """Give a group on the CPU PyTorch's fake backend, whose peers are copies of this rank."""
    assert private.fake_backend  # Importing it registers it.
    others = ",".join(part for part in backend.split(",") if "gloo" not in part)
    group, store = original(size, rank, ranks, dist.Backend(others or "fake"), *more, **named)
    if others and others != backend and isinstance(group, dist.ProcessGroup):
        # As a second backend of PyTorch's kind `CUSTOM`, it would take the place of hccl.
        private.add_backend(group, torch.device("cpu"), group.BackendType.GLOO, private.new_fake_backend(rank, size))
    return group, store


def meet_no_peers() -> None:
    """Under --ranks, let a group be made although its other ranks never come."""
    if MODELLED_RANKS in os.environ:
        replace_in_distributed("rendezvous", _alone, lambda: True)
        replace_in_distributed(private.make_group.__name__, _without_gloo, lambda: True)
