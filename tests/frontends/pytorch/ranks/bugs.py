"""Bugs of two ranks, each with its fixed twin. Arguments: `buggy` or `fixed`, and the cases."""

import sys
import time
from contextlib import nullcontext
from datetime import timedelta

import torch
import torch.distributed as dist
from launch import on_every_rank
from torch.nn.parallel import DistributedDataParallel

IS_BUGGY = sys.argv[1] == "buggy"


def ones(count=4, dtype=torch.float32):
    return torch.ones(count, dtype=dtype, device="npu")


def skipped(rank):
    for _ in range(3):
        dist.all_reduce(ones())  # each step
        if rank == 0 or not IS_BUGGY:
            dist.all_reduce(ones())  # only logged
    torch.npu.synchronize()


def skipped_first(rank):
    if rank == 0 or not IS_BUGGY:
        dist.all_reduce(ones())  # the first of all


def size(rank):
    dist.barrier()
    dist.all_reduce(ones(4 + rank * IS_BUGGY))  # of two sizes
    torch.npu.synchronize()


def dtype(rank):
    dist.broadcast(ones(dtype=torch.int32 if rank and IS_BUGGY else torch.float32), 0)  # of two types
    torch.npu.synchronize()


def barrier_meets_sum(rank):
    dist.barrier()
    if rank == 0 and IS_BUGGY:
        dist.barrier()  # taken for a sum
    else:
        dist.all_reduce(ones(1))  # taken for a barrier


def crossed(rank):
    groups = [dist.new_group(), dist.new_group()]
    for group in groups:
        dist.barrier(group)
    for group in groups[::-1] if rank and IS_BUGGY else groups:
        dist.all_reduce(ones(), group=group)  # in two orders
    torch.npu.synchronize()


def unreceived(rank):
    dist.barrier()
    if rank == 0:
        dist.send(ones(), 1)  # to nobody
    elif not IS_BUGGY:
        dist.recv(ones(), 0)
    dist.barrier()  # after the send


def early_read(rank):
    x = ones()
    work = dist.all_reduce(x, async_op=True)  # read too early
    if not IS_BUGGY:
        work.wait()
    y = x * 2  # the early read
    work.wait()
    assert IS_BUGGY or y.tolist() == [4] * 4


def early_free(rank):
    whole = torch.empty(8, device="npu")
    work = dist.all_gather_into_tensor(whole, ones(), async_op=True)  # freed too early
    if not IS_BUGGY:
        work.wait()
    whole.untyped_storage().resize_(0)
    reuse = ones(8)
    work.wait()
    assert IS_BUGGY or reuse.tolist() == [1] * 8


def _train(rank, before_step, scope=lambda model, step: nullcontext()):
    model = DistributedDataParallel(torch.nn.Linear(4, 2).npu(), process_group=dist.new_group())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(1, 4):
        with scope(model, step):
            model(ones() * (rank + 1)).sum().backward()
        before_step(model, optimizer, step)
        optimizer.step()  # the update
        optimizer.zero_grad()


def drift_by_rate(rank):
    def schedule(model, optimizer, step):
        if step == 2 and (rank == 0 or not IS_BUGGY):
            optimizer.param_groups[0]["lr"] /= 2

    _train(rank, schedule)


def drift_by_no_sync(rank):
    _train(rank, lambda *_: None, lambda model, step: model.no_sync() if step == 3 and IS_BUGGY else nullcontext())


def drift_by_clipping(rank):
    def clip(model, optimizer, step):
        if rank == 1 or not IS_BUGGY:
            model.module.weight.grad.clamp_(max=1)  # on one rank

    _train(rank, clip)


def drift_from_the_start(rank):
    torch.manual_seed(rank * IS_BUGGY)
    model = torch.nn.Linear(4, 2).npu()
    model(ones()).sum().backward()
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad)
    torch.optim.SGD(model.parameters(), 0.1).step()


def late(rank):
    group = dist.new_group(timeout=timedelta(seconds=5))
    dist.barrier(group)
    if rank == 1:
        torch.npu._sleep((10 if IS_BUGGY else 2) * 1_800_000_000)
    dist.all_reduce(ones(), group=group)
    torch.npu.synchronize()


def out_of_memory(rank):
    dist.barrier()
    kept = torch.empty((1 + 99 * rank * IS_BUGGY) << 30, dtype=torch.uint8, device="npu")  # too large
    dist.all_reduce(ones())  # after the allocation
    torch.npu.synchronize()
    del kept


def caught_timeout(rank):
    """Needs TORCH_HCCL_BLOCKING_WAIT."""
    dist.barrier()
    try:
        dist.all_reduce(ones(4 + rank * IS_BUGGY))
    except dist.DistBackendError as error:
        print(str(error).splitlines()[0])


def steps(rank):
    """A clean job, for faults to be injected into."""
    _train(rank, lambda *_: None)
    torch.npu.synchronize()


def objects(rank):
    dist.all_gather_object(everyone := [None, None], rank)
    assert everyone == [0, 1]
    dist.broadcast_object_list(given := [rank], 1)
    assert given == [1]
    (dist.send_object_list, dist.recv_object_list)[rank](given := [rank], 1 - rank)
    assert given == [0]


def slow_host(rank):
    """One rank waits in a collective, while the other waits for the wall clock and then in the store."""
    if rank == 1:
        time.sleep(0.5)
    dist.all_reduce(ones())
    dist.group.WORLD.get_group_store().set(f"ready {rank}", "yes")
    dist.group.WORLD.get_group_store().get(f"ready {1 - rank}")


def cases(rank, _):
    for name in sys.argv[2:]:
        globals()[name](rank)


on_every_rank(cases, 2)
