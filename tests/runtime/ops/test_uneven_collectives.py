"""The collectives with a root's list or with uneven parts, on buffers that lie in pieces."""

import numpy as np
import pytest
from support import sql

from npudbg import hccl
from npudbg.errors import DeadlockError
from npudbg.replay.replaying import replay
from npudbg.runtime import Stream, Tensor
from npudbg.runtime.host.entries import Entry
from npudbg.runtime.ops import collectives
from npudbg.trace.reader import Trace

SENT = [[1, 0, 2], [0, 0, 0], [3, 1, 1]]
"""How many elements each rank sends to each."""


def run(comm, op_type, given, lengths, elements=0, reduction=None, root=None, counts=()):
    """Return what this rank gets, in pieces of these lengths."""
    sources = [Tensor.from_numpy(np.array([value], np.int32)) for value in given]
    targets = [Tensor.empty([length], "int32") for length in lengths if length]
    pieces = [tuple((one.buffer._place.address, one.shape[0]) for one in side) for side in (sources, targets)]
    with Stream() as stream:
        call = op_type, elements, "int32", reduction, root, tuple(counts)
        Entry(op_type, collectives.submit_pieces, "launch")(comm._group, comm.rank, stream._handle, *pieces, *call)
        stream.synchronize()
    return [target.numpy().tolist() for target in targets]


def test_each_rank_gets_its_parts_and_the_run_replays(boot):
    card = boot(devices=3)

    def rank(comm):
        me = comm.rank
        own = [10 * me + at for at in range(6)]
        received = [row[me] for row in SENT]
        return [
            run(comm, "Gather", own[:2], [2, 2, 2] if me == 1 else [], elements=2, root=1),
            run(comm, "Scatter", own if me == 2 else [], [2], elements=2, root=2),
            run(comm, "AllGatherV", own[:me], [3], counts=[0, 1, 2]),
            run(comm, "ReduceScatterV", own[:3], [me], reduction="sum", counts=[0, 1, 2]),
            run(comm, "AlltoAllV", own[: sum(SENT[me])], received, counts=SENT[me] + received),
        ]

    gather, scatter, all_gather, reduce_scatter, exchange = zip(*hccl.launch(rank), strict=True)
    assert gather == ([], [[0, 1], [10, 11], [20, 21]], [])
    assert scatter == ([[20, 21]], [[22, 23]], [[24, 25]])
    assert all_gather == ([[10, 20, 21]],) * 3
    assert reduce_scatter == ([], [[30]], [[33, 36]])
    assert exchange == ([[0], [20, 21, 22]], [[23]], [[1, 2], [24]])
    with Trace(card.finish()) as trace:
        assert replay(trace)["first_difference"] is None


def test_two_ranks_that_differ_on_their_own_part_are_a_mismatch(boot):
    card = boot(devices=3)

    def rank(comm):
        received = [row[comm.rank] for row in SENT]
        received[2] += comm.rank == 1
        run(comm, "AlltoAllV", [0] * sum(SENT[comm.rank]), received, counts=SENT[comm.rank] + received)

    with pytest.raises(DeadlockError):
        hccl.launch(rank)
    [(message,)] = sql(card.finish(), "SELECT message FROM findings WHERE kind = 'collective-mismatch'")
    assert "differ in count" in message
    assert "gets [0, 0, 2]" in message
