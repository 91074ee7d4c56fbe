"""Each kind of parallelism trains to the weights of one process on the CPU. Arguments: the ranks, and the kinds."""

import copy
import sys

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoints
from launch import on_every_rank
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.nn.functional import all_to_all_single
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.functional import mse_loss
from torch.nn.parallel import DistributedDataParallel

WIDTH = 12
ROWS = 24
STEPS = 3


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, 2 * WIDTH)
        self.down = nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


def new_model():
    torch.manual_seed(0)
    return nn.Sequential(*(Block() for _ in range(4)))


def batch(step):
    return torch.randn(2, ROWS, WIDTH, generator=torch.Generator().manual_seed(step))


def new_optimizer(model):
    return torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)


def train(model, optimizer=None, device="npu", share=(0, 1), steps=range(STEPS)):
    """Train on one of several equal shares of each batch."""
    optimizer = optimizer or new_optimizer(model)
    for step in steps:
        x, y = batch(step).chunk(share[1], 1)[share[0]].to(device)
        mse_loss(model(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def check(found, wanted=None):
    wanted = (wanted or train(new_model(), device="cpu")).state_dict()
    assert found
    for name, value in found.items():
        whole = value.full_tensor() if isinstance(value, DTensor) else value
        torch.testing.assert_close(whole.cpu(), wanted[name], atol=1e-5, rtol=1e-4)


def ddp(rank, size):
    model = DistributedDataParallel(new_model().npu(), device_ids=[rank], bucket_cap_mb=0.002)
    check(train(model, share=(rank, size)).module.state_dict())


def zero(rank, size):
    model = DistributedDataParallel(new_model().npu(), find_unused_parameters=True, gradient_as_bucket_view=True)
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1, momentum=0.9)
    check(train(model, optimizer, share=(rank, size)).module.state_dict())


def fsdp1(rank, size):
    model = FullyShardedDataParallel(new_model().npu(), auto_wrap_policy=ModuleWrapPolicy([Block]))
    check(train(model, share=(rank, size)).state_dict())


def sharded(mesh):
    model = new_model().npu()
    for part in (*model, model):
        fully_shard(part, mesh=mesh)
    return model


def fsdp2(rank, size):
    check(train(sharded(dist.init_device_mesh("npu", (size,))), share=(rank, size)).state_dict())


def hybrid(rank, size):
    mesh = dist.init_device_mesh("npu", (2, size // 2), mesh_dim_names=("replicate", "shard"))
    check(train(sharded(mesh), share=(rank, size)).state_dict())


def tensor(rank, size):
    model = new_model().npu()
    mesh = dist.init_device_mesh("npu", (size,))
    for block in model:
        parallelize_module(block, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
    check(train(model, torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, foreach=False)).state_dict())


def pipeline(rank, size):
    blocks = 4 // size
    part = new_model()[rank * blocks : (rank + 1) * blocks].npu()
    schedule = Schedule1F1B(PipelineStage(part, rank, size, torch.device("npu", rank)), 4, mse_loss)
    optimizer = new_optimizer(part)
    for step in range(STEPS):
        x, y = batch(step).npu()
        schedule.step(*([x] if rank == 0 else []), **({"target": y} if rank == size - 1 else {}))
        optimizer.step()
        optimizer.zero_grad()
    check(part.state_dict())


def experts(rank, size):
    """Each rank holds one expert, and rows go to the expert that their largest feature names."""
    reference = new_model()[:size]
    own = copy.deepcopy(reference[rank]).npu()
    optimizers = new_optimizer(reference), new_optimizer(own)
    for step in range(STEPS):
        x, y = batch(step)
        chosen = x.argmax(1) % size
        sum(
            mse_loss(expert(x[chosen == at]), y[chosen == at], reduction="sum") for at, expert in enumerate(reference)
        ).div(ROWS).backward()
        x, y, chosen = (whole.chunk(size)[rank].npu() for whole in (x, y, chosen))
        order = chosen.argsort(stable=True)
        sent = torch.bincount(chosen, minlength=size)
        dist.all_to_all_single(received := torch.empty_like(sent), sent)
        sent, received = sent.tolist(), received.tolist()
        rows = all_to_all_single(x.new_empty(sum(received), WIDTH), x[order], received, sent)
        results = all_to_all_single(torch.empty_like(x), own(rows), sent, received)
        mse_loss(results, y[order], reduction="sum").div(ROWS).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    check(own.state_dict(), reference[rank])


def checkpoint(rank, size):
    """Save from FSDP in the middle of the training, and go on under DDP."""
    model = sharded(dist.init_device_mesh("npu", (size,)))
    train(model, optimizer := new_optimizer(model), share=(rank, size), steps=range(2))
    checkpoints.save(dict(enumerate(get_state_dict(model, optimizer))), checkpoint_id="checkpoint")
    model = DistributedDataParallel(new_model().npu())
    state = get_state_dict(model, optimizer := new_optimizer(model))
    checkpoints.load(dict(enumerate(state)), checkpoint_id="checkpoint")
    set_state_dict(model, optimizer, model_state_dict=state[0], optim_state_dict=state[1])
    check(train(model, optimizer, share=(rank, size), steps=range(2, STEPS)).module.state_dict())


def chosen_kinds(rank, size):
    for kind in sys.argv[2:]:
        globals()[kind](rank, size)
        if rank == 0:
            print(kind, flush=True)


on_every_rank(chosen_kinds, int(sys.argv[1]))
