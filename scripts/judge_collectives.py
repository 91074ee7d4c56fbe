"""Prints the error of simulated collectives on A3 servers against the corpus's measurements, by number of ranks.

Usage: python scripts/judge_collectives.py CORPUS

The first error is that of the protocols that npudbg ships. For the second, they are fitted again without that number
of ranks.
"""

import csv
import gzip
import sqlite3
import sys
import tempfile
from contextlib import closing
from math import exp, log
from pathlib import Path
from statistics import median
from typing import NamedTuple

import msgspec

from npudbg import hccl
from npudbg.chips.algorithms import bus_factor
from npudbg.chips.topology import Protocol, Server, load_server
from npudbg.runtime import Stream, Tensor
from npudbg.runtime.host.simulation import in_this_process
from npudbg.settings.options import Options, chip_with

OP_TYPES = {"all_reduce": "AllReduce", "all_gather": "AllGather", "reduce_scatter": "ReduceScatter"}
FIELDS = ("start_ns", "growth", "slow_gbps", "fast_gbps", "fast_start_ns")
FIRST_GUESS = (3000, 0.5, 100, 200, 100_000)


class Measured(NamedTuple):
    op_type: str
    ranks: int
    size_bytes: int
    """The whole buffer."""
    time_ns: float


def read(corpus: Path) -> list[Measured]:
    found = []
    with gzip.open(corpus / "timings" / "hccl-a3" / "collectives.csv.gz", "rt") as file:
        for row in csv.DictReader(file):
            op_type, ranks = OP_TYPES.get(row["operation"], "AlltoAll"), int(row["ranks"])
            parts = ranks if op_type in ("AllGather", "ReduceScatter") else 1
            found.append(Measured(op_type, ranks, int(row["size_bytes"]) * parts, float(row["time_us"]) * 1000))
    return found


def refitted(protocol: Protocol, rows: list[Measured]) -> Protocol:
    """Fit a protocol by a search on the logarithms of its parameters."""

    def with_values(values: dict[str, float]) -> Protocol:
        return msgspec.structs.replace(protocol, **values)

    def loss(values: dict[str, float]) -> float:
        tried = with_values(values)
        times = (tried.time_ns(row.ranks, row.size_bytes * bus_factor(row.op_type, row.ranks)) for row in rows)
        return sum(abs(log(time_ns / row.time_ns)) for time_ns, row in zip(times, rows, strict=True))

    values: dict[str, float] = dict(zip(FIELDS, FIRST_GUESS, strict=True))
    for step in (0.4, 0.2, 0.1, 0.05, 0.02):
        for _ in range(20):
            moves = [values | {name: values[name] * exp(sign * step)} for name in FIELDS for sign in (1, -1)]
            values = min([values, *moves], key=loss)
    return with_values(values)


def simulated_error(server: Server, rows: list[Measured]) -> float:
    def rank(comm: hccl.Comm) -> None:
        x = Tensor.empty((max(row.size_bytes for row in rows) // 2,), "float16")
        with Stream() as stream:
            for row in rows:
                count, part = row.size_bytes // 2, max(row.size_bytes // 2 // row.ranks, 1)
                if row.op_type == "AllReduce":
                    hccl.all_reduce(x, x, count, "float16", "sum", comm, stream)
                elif row.op_type == "AllGather":
                    hccl.all_gather(x, x, part, "float16", comm, stream)
                elif row.op_type == "ReduceScatter":
                    hccl.reduce_scatter(x, x, part, "float16", "sum", comm, stream)
                else:
                    hccl.all_to_all(x, x, part, "float16", comm, stream)

    options = Options(chip_with("Ascend910_9382"), rows[0].ranks, timing_only=True, checks=False, server=server)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "t.db")
        with in_this_process(options, path):
            hccl.launch(rank)
        with closing(sqlite3.connect(path)) as database:
            times = database.execute("SELECT transit_ns FROM collectives WHERE device = 0 ORDER BY start_ns").fetchall()
    return float(median(abs(ns / row.time_ns - 1) for (ns,), row in zip(times[-len(rows) :], rows, strict=True)))


def main(corpus: Path) -> None:
    measured = read(corpus)
    server = load_server("a3")
    print("| Ranks | As shipped | Left out |\n| --- | --- | --- |")
    for ranks in sorted({row.ranks for row in measured}):
        own = [row for row in measured if row.ranks == ranks]
        others = [row for row in measured if row.ranks != ranks]
        protocols = [refitted(one, [row for row in others if row.op_type == one.op_type]) for one in server.protocols]
        unseen = msgspec.structs.replace(server, protocols=tuple(protocols))
        print(f"| {ranks} | {simulated_error(server, own):.0%} | {simulated_error(unseen, own):.0%} |")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
