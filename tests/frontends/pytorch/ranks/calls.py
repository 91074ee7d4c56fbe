"""Every call of the backend, against values that each rank works out. The argument is the number of ranks."""

import copy
import os
import pickle
import sys

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch_npu
from launch import on_every_rank
from torch.distributed import ReduceOp


def of(rank, count=4, dtype=torch.float32):
    """The values that a rank gives."""
    return (torch.arange(count) + 10 * rank + 1).to(dtype)


def same(found, wanted):
    torch.testing.assert_close(found, wanted, check_device=False)


def reductions(rank, size):
    everyone = torch.stack([of(other) for other in range(size)])
    wanted = {
        ReduceOp.SUM: everyone.sum(0),
        ReduceOp.AVG: everyone.mean(0),
        ReduceOp.PRODUCT: everyone.prod(0),
        ReduceOp.MIN: everyone[0],
        ReduceOp.MAX: everyone[-1],
    }
    for op, values in [*wanted.items(), (dist._make_nccl_premul_sum(0.5), everyone.sum(0) / 2)]:
        x = of(rank).npu()
        dist.all_reduce(x, op)
        same(x, values)
    flags = torch.tensor([rank == 0, False]).npu()
    dist.all_reduce(flags)
    assert flags.tolist() == [True, False]
    x = of(rank).npu()
    dist.reduce(x, 1)
    same(x, everyone.sum(0) if rank == 1 else of(rank))
    own = torch.empty(2, dtype=torch.bfloat16, device="npu")
    dist.reduce_scatter_tensor(own, of(rank, 2 * size, torch.bfloat16).npu(), ReduceOp.MAX)
    same(own, of(size - 1, 2 * size, torch.bfloat16)[2 * rank : 2 * rank + 2])
    uneven = torch.empty(rank + 1, device="npu")
    dist.reduce_scatter(uneven, [of(rank, other + 1).npu() for other in range(size)])
    same(uneven, everyone.sum(0)[: rank + 1])


def movements(rank, size):
    ranks = range(size)
    x = of(rank, dtype=torch.float64).npu()
    dist.broadcast(x, 1)
    same(x, of(1, dtype=torch.float64))
    whole = torch.empty(size, 4, device="npu")
    dist.all_gather_into_tensor(whole, of(rank).npu()[None])
    same(whole, torch.stack([of(other) for other in ranks]))
    columns = torch.empty(4, size, device="npu")
    dist.all_gather(list(columns.unbind(1)), of(rank).npu())
    same(columns, whole.t())
    parts = [torch.empty(other + 1, device="npu") for other in ranks]
    dist.all_gather(parts, of(rank, rank + 1).npu())
    same(parts, [of(other, other + 1) for other in ranks])
    gathered = list(torch.zeros(size, 4).npu()) if rank == 0 else None
    dist.gather(of(rank).npu(), gathered, 0)
    dist.scatter(x := torch.empty(4, device="npu"), gathered and gathered[::-1], 0)
    same(x, of(size - 1 - rank))
    dist.all_to_all_single(x := torch.empty(size, device="npu"), of(rank, size).npu())
    same(x, torch.stack([of(other, size)[rank] for other in ranks]))
    sent = torch.cat([of(rank, other) for other in ranks]).npu()
    dist.all_to_all_single(x := torch.empty(rank * size, device="npu"), sent, [rank] * size, list(ranks))
    same(x, torch.cat([of(other, rank) for other in ranks]))
    parts = [torch.empty(rank, device="npu") for _ in ranks]
    dist.all_to_all(parts, list(sent.split(list(ranks))))
    same(torch.cat(parts), x)


def transfers(rank, size):
    x = of(rank).npu()
    if rank < 2:
        (dist.send, dist.recv)[rank](x, 1 - rank)
        same(x, of(0))
    got = torch.empty(4, device="npu")
    batch = [dist.P2POp(dist.isend, of(rank).npu(), (rank + 1) % size), dist.P2POp(dist.irecv, got, (rank - 1) % size)]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    same(got, of((rank - 1) % size))


def objects_and_groups(rank, size):
    dist.all_gather_object(found := [None] * size, {"rank": rank})
    assert found == [{"rank": other} for other in range(size)]
    dist.broadcast_object_list(found := [rank], size - 1)
    assert found == [size - 1]
    options = torch_npu._C._distributed_c10d.ProcessGroupHCCL.Options()
    options.hccl_config = {"hccl_buffer_size": 50}
    ends = dist.new_group([0, size - 1], pg_options=options)
    on_cpu = dist.new_group(backend="gloo")
    if rank in (0, size - 1):
        x = of(rank).npu()
        free_bytes, _ = torch.npu.mem_get_info()
        dist.all_reduce(x, group=ends)
        assert free_bytes - torch.npu.mem_get_info()[0] == pytest.approx(100 << 20, abs=2 << 20)
        same(x, of(0) + of(size - 1))
    dist.all_reduce(count := torch.ones(1), group=on_cpu)
    assert count.item() == size
    dist.barrier()


def futures_and_functions(rank, size):
    total = sum(of(other) for other in range(size))
    doubled = dist.all_reduce(of(rank).npu(), async_op=True).get_future().then(lambda done: done.value()[0] * 2)
    same(doubled.wait(), 2 * total)
    mesh = dist.init_device_mesh("npu", (1, size), mesh_dim_names=("alone", "all"))["all"]
    same(functional.all_reduce(of(rank).npu(), "sum", mesh) + 1, total + 1)
    pair = [of(rank).npu(), of(rank, 2).npu()]
    with dist._coalescing_manager(device=pair[0].device):
        for tensor in pair:
            dist.all_reduce(tensor)
    same(pair, [total, total[:2]])


def waiting_leaves_the_host_free(rank, size):
    torch.npu._sleep(10**8)
    work = dist.all_reduce(of(rank).npu(), async_op=True)
    assert work.wait()
    assert not work.is_completed()
    torch.npu.current_stream().synchronize()
    assert work.is_completed()


def graphs(rank, size):
    x = torch.zeros(4, device="npu")
    with torch.npu.graph(graph := torch.npu.NPUGraph()):
        y = x * 2
        dist.all_reduce(y)
    for step in range(2):
        x.copy_(of(rank + step))
        graph.replay()
        same(y, 2 * sum(of(other + step) for other in range(size)))


def fused_products(rank, size):
    name = dist.group.WORLD._get_backend(torch.device("npu")).get_hccl_comm_name(rank)
    left = [torch.full((size, 256), other + 1.0).half() for other in range(size)]
    right = torch.eye(256, 3).half()
    products = [one @ right for one in left]
    x1, x2 = left[rank].npu(), right.npu()
    same(torch_npu.npu_mm_all_reduce_base(x1, x2, name), sum(products))
    if size % 2 == 0:
        same(torch_npu.npu_mm_reduce_scatter_base(x1, x2, name, size), sum(products)[rank : rank + 1])
        same(torch_npu.npu_all_gather_base_mm(x1, x2, name, size), (torch.cat(products), torch.cat(left)))


def shared_batch_norm(rank, size):
    """The ranks have batches of different sizes, and together do what one process does with them all."""
    torch.manual_seed(0)
    batches = [torch.randn(2 + other, 3, 4) + other for other in range(size)]
    plain = torch.nn.BatchNorm1d(3)
    torch.nn.init.normal_(plain.weight)
    torch.nn.init.normal_(plain.bias)
    shared = torch.nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(plain)).npu()
    whole = torch.cat(batches).requires_grad_()
    own = batches[rank].npu().requires_grad_()
    truth, found = plain(whole), shared(own)
    for result in (truth, found):
        result.sin().sum().backward()
    sizes = [len(batch) for batch in batches]
    same(found, truth.split(sizes)[rank])
    same(own.grad, whole.grad.split(sizes)[rank])
    same(shared.state_dict(), plain.state_dict())
    for one, other in zip(shared.parameters(), plain.parameters(), strict=True):
        dist.all_reduce(one.grad)
        same(one.grad, other.grad)


def refusals(rank, size):
    x = torch.ones(2, 2).npu()
    for call, complaint in (
        (lambda: dist.all_reduce(x.t()), "(?s)contiguous.*ERR02002"),
        (lambda: dist.all_reduce(torch.ones(2).double().npu()), "ERR02007"),
        (lambda: dist.all_reduce(x.int(), ReduceOp.BAND), "ERR02007"),
        (lambda: dist.all_gather_into_tensor(x, x), "world_size times"),
        (lambda: dist.recv(x), "any source"),
    ):
        with pytest.raises(RuntimeError, match=complaint):
            call()


def flight_recorder(rank, size):
    dist.barrier()
    torch.npu._sleep(10**8)
    dist.all_reduce(torch.ones(2, 3, dtype=torch.bfloat16, device="npu"))
    *_, earlier, latest = pickle.loads(torch_npu._C._distributed_c10d._dump_hccl_trace())["entries"]
    assert (earlier["state"], latest["state"]) == ("completed", "scheduled")
    assert latest["collective_seq_id"] == earlier["collective_seq_id"] + 1
    assert (latest["input_sizes"], latest["input_dtypes"]) == ([[2, 3]], ["BFloat16"])
    assert "flight_recorder" in [frame["name"] for frame in latest["frames"]]


def profiles(rank, size):
    x = torch.ones(1 << 16, device="npu")
    config = torch_npu.profiler._ExperimentalConfig(profiler_level="Level1")
    handler = torch_npu.profiler.tensorboard_trace_handler("profiles", f"rank{rank}")
    with torch_npu.profiler.profile(on_trace_ready=handler, experimental_config=config, profile_memory=True):
        dist.all_reduce(x + 1)


def everything(rank, size):
    for part in (
        *(reductions, movements, transfers, objects_and_groups, futures_and_functions),
        *(waiting_leaves_the_host_free, graphs, fused_products, shared_batch_norm, refusals, flight_recorder, profiles),
    ):
        part(rank, size)
    print(f"rank {rank} is done")


os.environ["TORCH_HCCL_TRACE_BUFFER_SIZE"] = "8"
on_every_rank(everything, int(sys.argv[1]))
