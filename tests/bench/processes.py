"""What the sharing of one engine costs: a lone process beside the last release without it, and a client's calls."""

import os
import subprocess
import sys
from pathlib import Path

from jobs import as_client
from measuring import PROGRAM, usage_of

HERE = Path(__file__).parent
RELEASE = "43804ff"
ROUNDS = 3
RUN = [sys.executable, "-m", "npudbg", "run", "--force", "-o", "run.db", "--timing-only"]
PEER_VARIABLE = "NPUDBG_BENCH_RELEASE"
"""May name a folder in which that release is built already."""


def _built_release(folder):
    if PEER_VARIABLE in os.environ:
        return os.environ[PEER_VARIABLE]
    tree = folder / "release"
    tree.mkdir()
    archive = subprocess.run(["git", "archive", RELEASE], cwd=HERE.parents[1], capture_output=True, check=True)
    subprocess.run(["tar", "x"], input=archive.stdout, cwd=tree, check=True)
    subprocess.run([sys.executable, "setup.py", "build_ext", "--inplace"], cwd=tree, capture_output=True, check=True)
    return tree


def _least_seconds(*commands):
    """The commands take turns, so that a drift of the machine's speed meets them all."""
    rounds = [[usage_of(command)[0] for command in commands] for _ in range(ROUNDS)]
    return [min(seconds) for seconds in zip(*rounds, strict=True)]


def _start_and_launch(folder, count, *starts):
    """For each way to start the program: the seconds of a run with few launches, and the µs of each further one."""
    cached = ["env", "-C", folder, "-u", "PYTHONDONTWRITEBYTECODE", f"PYTHONPYCACHEPREFIX={folder / 'bytecode'}"]
    seconds = _least_seconds(*([*cached, *start, str(launches)] for start in starts for launches in (400, count + 400)))
    return [(few, (many - few) / count * 1e6) for few, many in zip(seconds[::2], seconds[1::2], strict=True)]


def lone_process(folder):
    in_release = f"PYTHONPATH={_built_release(folder)}"
    own, peer = _start_and_launch(folder, 400_000, [*RUN, PROGRAM], [in_release, *RUN, PROGRAM])
    print(f"a lone process: {own[1]:.1f} µs a launch, and {own[0]:.2f} s to start")
    print(f"the release: {peer[1]:.1f} µs a launch, and {peer[0]:.2f} s to start")


def round_trip(folder):
    [(start_s, launch_us)] = _start_and_launch(folder, 20_000, [*RUN, as_client(folder), PROGRAM])
    print(f"a client: {launch_us:.0f} µs a launch, and {start_s:.2f} s to start with an engine in a process apart")
