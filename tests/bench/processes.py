"""What the sharing of one engine costs: a lone process beside the last release without it, and a client's calls."""

import os
import subprocess
import sys
from pathlib import Path

from jobs import as_client
from measuring import PROGRAM, recording, usage_of

HERE = Path(__file__).parent
RELEASE = "43804ff"
ROUNDS = 3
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


def lone_process(folder):
    in_release = ["env", "-C", folder, f"PYTHONPATH={_built_release(folder)}"]
    for count in (400, 200_000):
        command = recording(folder / "lone.db", count, "--timing-only")
        own, peer = _least_seconds(command, [*in_release, *command])
        print(f"a lone process, {count:,} launches: {own:.2f} s, {peer:.2f} s in the release, {own / peer:.2f}×")


def round_trip(folder):
    count = 20_000
    run = [sys.executable, "-m", "npudbg", "run", "--force", "-o", folder / "trip.db", "--timing-only"]
    starts = [[*run, PROGRAM], [*run, as_client(folder), PROGRAM]]
    seconds = _least_seconds(*([*start, str(launches)] for start in starts for launches in (400, count + 400)))
    lone_start, lone, client_start, client = seconds
    lone_us, client_us = (lone - lone_start) / count * 1e6, (client - client_start) / count * 1e6
    print(f"a launch: {lone_us:.0f} µs in the engine's process, {client_us:.0f} µs in a client")
    print(f"a run's start: {lone_start:.2f} s alone, {client_start:.2f} s with the engine in a process of its own")
