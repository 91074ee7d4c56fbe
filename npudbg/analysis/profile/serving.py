"""Latency and throughput of a server's requests."""

from typing import NamedTuple

import numpy as np

from npudbg.text import counted, duration
from npudbg.trace.columns import table
from npudbg.trace.reader import Trace


class Served(NamedTuple):
    """Latencies and throughput are of the requests that succeeded; None if none did."""

    requests: int
    failed: int
    mean_batch_size: float | None
    p50_ns: int | None
    p90_ns: int | None
    p95_ns: int | None
    p99_ns: int | None
    requests_per_s: float | None

    def __str__(self) -> str:
        text = f"Served {counted(self.requests, 'request')}, of which {self.failed:,} failed"
        if not (self.p50_ns and self.p95_ns and self.p99_ns):
            return f"{text}."
        return (
            f"{text}: {self.requests_per_s:,.0f} a second, in batches of {self.mean_batch_size:.1f}. "
            f"Latency: p50 {duration(self.p50_ns)}, p95 {duration(self.p95_ns)}, p99 {duration(self.p99_ns)}."
        )


def served(trace: Trace) -> Served | None:
    count, failed = next(trace.rows("SELECT count(*), count(error) FROM _request"))
    sql = "SELECT queued_ns, done_ns, batch_size FROM _request WHERE done_ns NOT NULL AND error IS NULL"
    queued, done, batch = table(trace, sql, 3)
    if not len(done):
        return Served(count, failed, None, None, None, None, None, None) if count else None
    p50, p90, p95, p99 = map(int, np.percentile(done - queued, (50, 90, 95, 99), method="inverted_cdf"))
    rate = len(done) / max(int(done.max() - queued.min()), 1) * 1e9
    return Served(count, failed, float(len(batch) / (1 / np.maximum(batch, 1)).sum()), p50, p90, p95, p99, rate)
