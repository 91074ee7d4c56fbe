"""What real clusters write, at scale: the profiles of a thousand ranks, and a log of a gigabyte."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from decimal import Decimal

from corpus import FILES, content, file_of
from formats.job_logs import notify_timeout
from measuring import cpu_of, usage_of

RANKS = int(os.environ.get("NPUDBG_RANKS", "1024"))
LOG_BYTES = 1 << 30
LATE_US = 70_000
_KINDS = (
    "trace_view",
    "kernel_details",
    "communication",
    "step_trace_time",
    "op_statistic",
    "memory_record",
    "operator_memory",
)
# The command runs in this process, so that the coordinator's own use can be told from its workers'.
_COORDINATOR = """
import atexit, os, resource, sys
from npudbg.cli import main
own = os.getpid()
def tell():
    if os.getpid() == own:
        usages = [resource.getrusage(who) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)]
        print(*(sum(usage[:2]) for usage in usages), usages[0].ru_maxrss // 1024, file=sys.stderr)
atexit.register(tell)
main()
"""


def _arriving_late(files):
    """Return a rank's files as if its host had launched the first all-reduce later, so that it hardly waits there."""
    events = json.loads(files["trace_view.json"])
    first = min((one for one in events if one["name"].startswith("hcom_")), key=lambda one: Decimal(one["ts"]))
    first |= {"ts": str(Decimal(first["ts"]) + LATE_US), "dur": first["dur"] - LATE_US}
    timeline = json.dumps([one for one in events if one["name"] != "Notify_Wait"]).encode()
    kernels = b"".join(row for row in files["kernel_details.csv"].splitlines(True) if b"hcom_" not in row)
    unchanged = {
        name: data for name, data in files.items() if name not in ("communication.json", "step_trace_time.csv")
    }
    return unchanged | {"trace_view.json": timeline, "kernel_details.csv": kernels}


def _write_job(folder, count):
    """Write ranks that are hard links to one real rank of the corpus, and one that is late. Return that one."""
    files = {path.name.removesuffix(".gz"): content(path) for path in (file_of(kind, "cnn-level1") for kind in _KINDS)}
    late = count * 2 // 3
    for rank in range(count):
        output = folder / f"host_{rank}_ascend_pt" / "ASCEND_PROFILER_OUTPUT"
        output.mkdir(parents=True)
        (output.parent / f"profiler_info_{rank}.json").write_text(json.dumps({"rank_id": rank}))
        for name, data in (_arriving_late(files) if rank == late else files).items():
            if rank in (0, late):
                (output / name).write_bytes(data)
            else:
                os.link(folder / "host_0_ascend_pt" / "ASCEND_PROFILER_OUTPUT" / name, output / name)
    return late


def _report(folder, count, workers):
    late = _write_job(folder / "job", count)
    command = [sys.executable, "-c", _COORDINATOR, "report", "--json", "--workers", str(workers), folder / "job"]
    start = time.perf_counter()
    done = subprocess.run(
        command, env=os.environ | {"XDG_CACHE_HOME": str(folder / "cache")}, capture_output=True, check=True
    )
    wall_s = time.perf_counter() - start
    own_s, workers_s, megabytes = map(float, done.stderr.splitlines()[-1].split())
    each_s = (own_s + workers_s) / count
    found = json.loads(done.stdout)["slow_ranks"]
    for name in ("job", "cache"):
        shutil.rmtree(folder / name)
    print(
        f"{count:,} ranks on {workers} workers: {wall_s:.1f} s of wall time, {each_s:.3f} s of CPU a "
        f"rank; the coordinator has {own_s:.1f} s and {megabytes:.0f} MB; slow ranks {found}, planted {late}"
    )
    return wall_s


def many_ranks(folder):
    if not FILES:
        print("many_ranks needs the corpus, for a real rank.")
        return
    one, two = (_report(folder, max(RANKS // 16, 32), workers) for workers in (1, 2))
    print(f"two workers are {one / two:.2f}× one")
    _report(folder, RANKS, 2)


def large_log(folder):
    """A real plog of 8,000 lines, which is repeated with its errors, and then the timeouts of three ranks."""
    if not FILES:
        print("large_log needs the corpus, for a real plog.")
        return
    path = folder / "large.log"
    plog = content(file_of("logs", "graph-910a-2023"))
    os.environ["XDG_CACHE_HOME"] = str(folder / "cache")
    for size_bytes in (LOG_BYTES // 10, LOG_BYTES):
        with path.open("wb") as file:
            for _ in range(size_bytes // len(plog)):
                file.write(plog)
            file.write("".join(notify_timeout(rank, 2) for rank in (0, 1, 3)).encode())

        def search_each_line():
            pattern = re.compile(r"error code is (\d+)")
            with path.open(errors="replace") as file:
                return sum(1 for line in file if pattern.search(line))

        peer_s = cpu_of(search_each_line)
        seconds, megabytes = usage_of([sys.executable, "-m", "npudbg", "dump", path])
        print(f"a log of {size_bytes >> 20} MiB: {seconds:.1f} s, {seconds / peer_s:.1f}× one search, {megabytes} MB")
    path.unlink()
