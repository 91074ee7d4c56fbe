"""One process sends another a tensor and an event. With `buggy`, the receiver does not wait for the event."""

import sys

import torch
import torch.multiprocessing as mp
import torch_npu  # noqa: F401


def receive(pipe, waits):
    rows, event = pipe.recv()
    pipe.send(rows.sum().item())
    pipe.recv()
    if waits:
        event.wait()
    pipe.send(rows.sum().item())  # read in the receiver
    rows.fill_(7)
    del rows
    torch.npu.synchronize()
    pipe.send("done")
    pipe.recv()


if __name__ == "__main__":
    pipe, their_pipe = mp.Pipe()
    receiver = mp.get_context("fork").Process(target=receive, args=(their_pipe, sys.argv[1] != "buggy"), daemon=True)
    receiver.start()
    whole = torch.ones(4, 128, device="npu")
    event = torch.npu.Event(interprocess=True)
    pipe.send((whole[1:], event))
    print("first sum", pipe.recv())
    slow = torch.ones(1024, 1024, device="npu")
    slow @ slow
    whole.mul_(2)  # written in the sender
    event.record()
    pipe.send("go")
    print("second sum", pipe.recv())
    pipe.recv()
    print("column", whole[:, 0].tolist())
    del whole, slow
    print("lent", torch.npu.memory_allocated())
    torch.npu.ipc_collect()
    print("collected", torch.npu.memory_allocated())
    pipe.send("bye")
    receiver.join()
