"""Runs a pure function on many items: on this machine's cores, or on the workers of a Dask cluster.

Results come in the order of the items, and only a few are under way at once, so memory does not grow with the job.
"""

import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from npudbg import __version__
from npudbg._core.lifeline import die_at_end_of
from npudbg.errors import NpudbgError

Item = TypeVar("Item")
Result = TypeVar("Result")
_AHEAD_FOR_EACH_WORKER = 4
_BATCH = 100
_CONNECTING_S = 10
_WAITING_FOR_WORKERS_S = 60
_LOOKING_EVERY_S = 2


def _in_order(
    submit: Callable[[Item], Any], wait: Callable[[Any], Result], items: Iterable[Item], workers: int
) -> Iterator[Result]:
    under_way: deque[Any] = deque()
    for item in items:
        under_way.append(submit(item))
        if len(under_way) > _AHEAD_FOR_EACH_WORKER * workers:
            yield wait(under_way.popleft())
    while under_way:
        yield wait(under_way.popleft())


def _become_a_worker(watched: int, lifeline: int) -> None:
    """Leave Ctrl-C to the parent, and end when it does."""
    signal.signal(signal.SIGINT, lambda *_: None)  # Unlike SIG_IGN, this is not passed on to the programs that it runs.
    os.close(lifeline)
    die_at_end_of(watched)


def in_batches(items: Sequence[Item]) -> list[Sequence[Item]]:
    """Divide items that are each too little work to be sent alone."""
    return [items[at : at + _BATCH] for at in range(0, len(items), _BATCH)]


class Workers:
    """This machine's cores. `count` limits how many are used."""

    def __init__(self, count: int | None = None) -> None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        self.count = count or cores or 1

    def map(
        self, function: Callable[[Item], Result], items: Sequence[Item], needs: Sequence[Path] = (), alone: bool = False
    ) -> Iterator[Result]:
        """Yield the function's result for each item.

        Workers must see the paths that it `needs`. With `alone`, each call has a process's main thread to itself.
        """
        count = min(self.count, len(items))
        if count < 2 or threading.active_count() > 1:  # A fork would copy locks that other threads hold.
            yield from map(function, items)
            return
        import multiprocessing  # Most commands have one item, and need not wait for these.
        from concurrent.futures import BrokenExecutor, ProcessPoolExecutor

        watched, lifeline = os.pipe()
        pool = ProcessPoolExecutor(count, multiprocessing.get_context("fork"), _become_a_worker, (watched, lifeline))
        try:
            yield from _in_order(lambda item: pool.submit(function, item), lambda one: one.result(), items, count)
            pool.shutdown()
        except BrokenExecutor:
            raise NpudbgError("A worker process was killed, perhaps for lack of memory. Try --workers 1.") from None
        finally:
            os.close(lifeline)
            os.close(watched)
            pool.shutdown(cancel_futures=True)


def _in_a_process(function: Callable[[Item], Result], item: Item) -> Result:
    command = [sys.executable, "-P", "-c", "from npudbg.spreading import serve_one_call; serve_one_call()"]
    done = subprocess.run(command, input=pickle.dumps((function, item)), capture_output=True)
    if done.returncode:
        last_line = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise NpudbgError(f"A worker's process failed with status {done.returncode}: {last_line}")
    result: Result = pickle.loads(done.stdout)
    if isinstance(result, NpudbgError):
        raise result
    return result


def serve_one_call() -> None:
    """Be the process of `_in_a_process`."""
    function, item = pickle.load(sys.stdin.buffer)
    try:
        result = function(item)
    except NpudbgError as error:
        result = NpudbgError(str(error))
    pickle.dump(result, sys.stdout.buffer)


def _on_a_cluster(
    version: str, needs: Sequence[Path], alone: bool, function: Callable[[Item], Result], item: Item
) -> Result:
    host = os.uname().nodename
    if version != __version__:
        raise NpudbgError(f"The worker on {host} has npudbg {__version__}, and this is {version}. Install the same.")
    for path in needs:
        if not os.access(path, os.R_OK):
            raise NpudbgError(f"The worker on {host} cannot read {path}. Put it where all workers see it, at one path.")
    return _in_a_process(function, item) if alone else function(item)


class Cluster(Workers):
    """The workers of a Dask scheduler, which gives a lost worker's items to the others."""

    def __init__(self, client: Any, address: str) -> None:
        self._client = client
        self._address = address
        self._wait_for_a_worker()
        self.count = max(sum(client.nthreads().values()), 1)

    def _wait_for_a_worker(self) -> None:
        deadline = time.monotonic() + _WAITING_FOR_WORKERS_S
        while not self._client.nthreads():
            if time.monotonic() > deadline:
                raise NpudbgError(f"The cluster has no worker. Start one with `dask worker {self._address}`.")
            time.sleep(0.2)

    def _result(self, future: Any) -> Any:
        while True:
            try:
                return future.result(timeout=_LOOKING_EVERY_S)
            except TimeoutError:
                self._wait_for_a_worker()

    def map(
        self, function: Callable[[Item], Result], items: Sequence[Item], needs: Sequence[Path] = (), alone: bool = False
    ) -> Iterator[Result]:
        if len(items) < 2 and not alone:
            yield from map(function, items)
            return
        task = partial(_on_a_cluster, __version__, [path.absolute() for path in needs], alone, function)
        try:
            # Dask looks inside the arguments that it is given, so each item travels within its function.
            yield from _in_order(
                lambda item: self._client.submit(partial(task, item), pure=False), self._result, items, self.count
            )
        except NpudbgError:
            raise
        except Exception as error:
            raise NpudbgError(
                f"The cluster at {self._address} failed: {type(error).__name__}: {str(error).strip()[:300]}. "
                "See that it is up, and that its scheduler and workers have this npudbg installed."
            ) from None


@contextmanager
def workers_at(address: str | None, count: int | None) -> Iterator[Workers]:
    """Give the workers of the cluster at an address, or else this machine's."""
    if address is None:
        yield Workers(count)
        return
    try:
        from distributed import Client
        from distributed.comm import get_address_host_port
    except ImportError:
        raise NpudbgError("--cluster needs Dask. Install it with `pip install 'npudbg[cluster]'`.") from None
    try:
        get_address_host_port(address)  # A client that is given nonsense takes long to close.
        client = Client(address, timeout=_CONNECTING_S, set_as_default=False)
    except (OSError, ValueError, TypeError) as error:
        raise NpudbgError(
            f"No Dask scheduler answers at {address} ({error}). Start one with `dask scheduler`, and give its address."
        ) from None
    with client:
        yield Cluster(client, address)
