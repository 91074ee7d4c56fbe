"""One stream changes row 2 of a cache, and another reads a row with no wait. A case's name ends in what it gives."""

from functools import partial

import torch
import torch.nn.functional as F
import torch_npu  # noqa: F401

WRITES = {
    "index_copy_": lambda cache, rows, new: cache.index_copy_(0, rows, new),
    "index_add_": lambda cache, rows, new: cache.index_add_(0, rows, new),
    "index_fill_": lambda cache, rows, new: cache.index_fill_(0, rows - 16, 3.0),
    "index_put_": lambda cache, rows, new: cache.__setitem__(rows, new),
    "index_put_ from the cpu": lambda cache, rows, new: cache.__setitem__(torch.tensor([2]), new),
    "index_put_ by a list": lambda cache, rows, new: cache.__setitem__([2], 1.0),
    "index_put_ on a later axis": lambda cache, rows, new: cache.t().__setitem__((slice(None), rows), new.t()),
    "index_put_ by a mask": lambda cache, rows, new: cache.__setitem__(torch.arange(16).npu() == rows, new),
    "scatter_": lambda cache, rows, new: cache.scatter_(0, rows.expand(1, 8), new),
    "scatter_add_": lambda cache, rows, new: cache.scatter_add_(0, rows.expand(1, 8), new),
    "scatter_reduce_": lambda cache, rows, new: cache.scatter_reduce_(0, rows.expand(1, 8), new, "amax"),
    "put_": lambda cache, rows, new: cache.put_(rows * 8 + 5, new[0, :1]),
}
READS = {
    "index_select": lambda cache, rows: cache.index_select(0, rows),
    "embedding": lambda cache, rows: F.embedding(rows, cache),
    "embedding_bag": lambda cache, rows: F.embedding_bag(rows[None], cache),
    "index": lambda cache, rows: cache[rows],
    "index on two axes": lambda cache, rows: cache.view(4, 4, 8)[rows // 4, rows % 4],
    "gather": lambda cache, rows: cache.gather(0, rows.expand(1, 8)),
    "take": lambda cache, rows: cache.take(rows * 8 + 5),
    "take_along_dim": lambda cache, rows: cache.take_along_dim(rows[None], 0),
    "complex": lambda cache, rows: cache.view(torch.complex64)[rows],
}


def on_two_streams(write, read, row):
    cache = torch.zeros(16, 8, device="npu")
    new = torch.ones(1, 8, device="npu")
    written, wanted = torch.tensor([2]).npu(), torch.tensor([row]).npu()
    torch.npu.synchronize()
    with torch.npu.Stream():
        write(cache, written, new)
    read(cache, wanted)
    torch.npu.synchronize()


def from_an_empty_cache(row):
    cache = torch.empty(16, 2, 8, device="npu")
    cache[torch.tensor([2]).npu(), 0] = 1.0  # Half of the row, as in a page that is still filling.
    cache[torch.tensor([row]).npu()]
    torch.npu.synchronize()


def pair(write, read, row):
    return partial(on_two_streams, WRITES[write], READS[read], row)


PAIRS = [(write, "index_select") for write in WRITES] + [("index_copy_", read) for read in READS]
CASES = {f"{write}, {read}, same row: error stream-race": pair(write, read, 2) for write, read in PAIRS}
CASES |= {f"{write}, {read}, next row: ": pair(write, read, 3) for write, read in PAIRS}
CASES |= {
    "the whole cache is read: error stream-race": partial(on_two_streams, WRITES["index_copy_"], lambda x, _: x + 1, 3),
    "a copy with one row changed reads all: error stream-race": partial(
        on_two_streams, WRITES["index_copy_"], lambda cache, rows: cache.index_fill(0, rows, 1.0), 3
    ),
    "no indices: ": partial(on_two_streams, WRITES["index_copy_"], lambda cache, rows: cache[rows[:0]], 2),
    "no values: warning stream-race": (pair("index_copy_", "index", 3), {"timing_only": True}),
    "a written row of an empty cache: ": partial(from_an_empty_cache, 2),
    "an unwritten row of an empty cache: warning uninitialized-read": partial(from_an_empty_cache, 3),
}
