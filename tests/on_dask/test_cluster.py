"""A real scheduler and two workers, on the loopback address. `make test-cluster` runs these."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import ExitStack

import pytest
from distributed import Client
from formats.job_profiles import slower, write_job
from support import NPUDBG, ROOT, npudbg, refused


@pytest.fixture
def cluster(tmp_path):
    """A scheduler and two workers, each a process of its own, on the loopback address."""
    with ExitStack() as stack:

        def start(*arguments):
            common = (
                "--host",
                "127.0.0.1",
                "--no-dashboard",
                "--dashboard-address",
                "127.0.0.1:0",
                "--scheduler-file",
                "at.json",
            )
            command = [sys.executable, "-m", "dask", *arguments, *common]
            process = stack.enter_context(subprocess.Popen(command, stderr=subprocess.DEVNULL))
            stack.callback(process.kill)
            return process

        start("scheduler", "--port", "0")
        workers = {name: start("worker", "--nthreads", "1", "--no-nanny", "--name", name) for name in "ab"}
        client = stack.enter_context(Client(scheduler_file="at.json", timeout=60, set_as_default=False))
        client.wait_for_workers(2, timeout=60)
        yield client, workers


def test_a_cluster_gives_the_same_result_though_a_worker_is_killed_midway(cluster):
    job = write_job("job", 48, width=4, compute_us=slower({13}, 20_000, 30_000))
    on_one_core = json.loads(npudbg("report", "--json", "--workers", 1, job).stdout)
    shutil.rmtree(os.environ["XDG_CACHE_HOME"])
    client, workers = cluster
    address = client.scheduler.address
    with subprocess.Popen([NPUDBG, "report", "--json", "--cluster", address, job], stdout=subprocess.PIPE) as command:
        victim = next(address for address, facts in client.scheduler_info()["workers"].items() if facts["name"] == "a")
        while command.poll() is None:
            is_folding = client.run(lambda: "npudbg.loading.folding" in __import__("sys").modules, workers=[victim])[
                victim
            ]
            if is_folding and client.processing()[victim]:
                break
            time.sleep(0.01)
        assert command.poll() is None
        workers["a"].kill()
        assert json.loads(command.communicate(timeout=120)[0]) == on_one_core
    assert len(client.nthreads()) == 1


def test_a_cluster_explores_the_same_schedules(cluster):
    address = cluster[0].scheduler.address
    program = ROOT / "npudbg/demos/race.py"
    local, spread = (
        json.loads(npudbg("check", "--json", "--explore", 2, *options, program, status=1).stdout)["exploration"]
        for options in (("--workers", 1), ("--cluster", address))
    )
    assert spread == local


def test_an_address_with_no_scheduler_is_refused():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        for address in (f"127.0.0.1:{unused.getsockname()[1]}", "nonsense://127.0.0.1:1"):
            assert "No Dask scheduler answers" in refused("report", "--cluster", address, "job")
