"""What the benchmarks share."""

import resource
import subprocess
import sys
import time
from pathlib import Path

PROGRAM = str(Path(__file__).with_name("launches.py"))
# A child starts with its parent's peak of memory, so a small process starts it.
_STARTER = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss)
"""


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
    done = subprocess.run([sys.executable, "-S", "-c", _STARTER, *command], capture_output=True, check=True)
    seconds, kilobytes = done.stdout.split()
    return float(seconds), int(kilobytes) // 1024


def recording(path, launches, *options):
    return [sys.executable, "-m", "npudbg", "run", "--force", "-o", path, *options, PROGRAM, str(launches)]


def record(path, launches, *options):
    usage_of(recording(path, launches, *options))
