"""Latency and throughput of a server's requests."""

from typing import NamedTuple

import numpy as np

from npudbg.text import counted, duration
from npudbg.trace.queries import profile as queries
from npudbg.trace.reader import Trace


class Served(NamedTuple):
    """A server's requests in figures. Those after `failed` are of the requests that succeeded, or None if none did."""

    requests: int
    failed: int
    mean_batch_size: float | None = None
    p50_ns: int | None = None
    p90_ns: int | None = None
    p95_ns: int | None = None
    p99_ns: int | None = None
    requests_per_s: float | None = None

    def __str__(self) -> str:
        text = f"Served {counted(self.requests, 'request')}, of which {self.failed:,} failed"
        if not (self.p50_ns and self.p95_ns and self.p99_ns):
            return f"{text}."
        return (
            f"{text}: {self.requests_per_s:,.0f} a second, in batches of {self.mean_batch_size:.1f}. "
            f"Latency: p50 {duration(self.p50_ns)}, p95 {duration(self.p95_ns)}, p99 {duration(self.p99_ns)}."
        )


def served(trace: Trace) -> Served | None:
    """Return the figures of the run's requests, or None if it had none."""
    count, failed = queries.request_counts(trace)
    queued_ns, done_ns, batch_sizes = queries.answered_requests(trace)
    if not len(done_ns):
        return Served(count, failed) if count else None
    p50, p90, p95, p99 = map(int, np.percentile(done_ns - queued_ns, (50, 90, 95, 99), method="inverted_cdf"))
    requests_per_s = len(done_ns) / max(int(done_ns.max() - queued_ns.min()), 1) * 1e9
    batches = (1 / np.maximum(batch_sizes, 1)).sum()  # Each request stands for its share of one batch.
    return Served(count, failed, float(len(batch_sizes) / batches), p50, p90, p95, p99, requests_per_s)
