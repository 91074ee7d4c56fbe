"""What the benchmarks share."""

import os
import resource
import subprocess
import sys
import time
from pathlib import Path

PROGRAM = str(Path(__file__).with_name("launches.py"))


def cpu_of(body):
    """Seconds of processor time, children included."""

    def total():
        return sum(sum(resource.getrusage(who)[:2]) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))

    start = total()
    body()
    return total() - start


def p95_ms(samples):
    return f"{sorted(samples)[int(len(samples) * 0.95)] * 1000:.1f} ms"


def timed(body):
    start = time.perf_counter()
    body()
    return time.perf_counter() - start


def usage_of(command):
    """The CPU seconds of a command and its children, and the peak MB of the largest of them."""
    child = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    assert status == 0, command
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss // 1024


def recording(path, launches, *options):
    return [sys.executable, "-m", "npudbg", "run", "--force", "-o", path, *options, PROGRAM, str(launches)]


def record(path, launches, *options):
    usage_of(recording(path, launches, *options))
