"""A server that merges requests into batches."""

import queue
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np
from numpy.typing import ArrayLike

from npudbg.diagnosis.codes import Code
from npudbg.errors import NpuError
from npudbg.kernels.tensors import Array
from npudbg.runtime.api.base import Closing, call
from npudbg.runtime.api.models import Model, arrays_for, infer, specs_for
from npudbg.runtime.host.threads import calling_thread
from npudbg.runtime.ops import devices, streams
from npudbg.runtime.services import model_runs
from npudbg.runtime.services.models import Loaded
from npudbg.runtime.services.requests import RequestRecord, lanes_of, record_answer, record_arrival
from npudbg.runtime.state.process import HostThread

_Waiting = queue.Queue["Request | None"]


def _now_ns() -> int:
    me = calling_thread()
    return me.clock_ns if me else 0


class Request:
    """One sample on its way through a server."""

    def __init__(self, ticket: RequestRecord) -> None:
        self.id = ticket.id
        self._record = ticket
        self._over = threading.Event()
        self._inputs: Sequence[Array] = ()
        self._outcome: list[Array] | NpuError = []

    def done(self) -> bool:
        return self._over.is_set()

    def result(self, timeout: float | None = None) -> list[Array]:
        """Wait for its outputs, for at most `timeout` seconds. Raises what made this sample fail."""
        if not self._over.wait(timeout):
            raise TimeoutError(f"request {self.id} was not answered in time")
        if isinstance(self._outcome, NpuError):
            raise self._outcome
        return self._outcome

    def _answer(self, outcome: list[Array] | NpuError) -> None:
        self._outcome = outcome
        self._inputs = ()
        call("Server.answer", "local", record_answer, self._record, outcome if isinstance(outcome, NpuError) else None)
        self._over.set()


def _batch_sizes(loaded: Loaded, sample: Sequence[Array], most: int) -> list[int]:
    """Return the batch sizes at which the model takes samples of this shape, rising. Raise why if there is none."""
    graph = loaded.model.graph
    found = []
    refusal = None
    offered = [(shape or (1,))[0] for gear in graph.gears for shape in gear.inputs[:1]]
    for size in sorted({*range(1, most + 1), *offered, *((port.shape or (1,))[0] for port in graph.inputs)} - {-1, 0}):
        try:
            specs_for(loaded, [(size, *array.shape) for array in sample])
            found.append(size)
        except NpuError as error:
            refusal = refusal or error
    if not found and refusal:
        raise NpuError(refusal.code, f"a sample has no batch axis; with one, {refusal.message}")
    return found


def _tiles(requests: list[Request], sizes: Sequence[int]) -> Iterator[tuple[list[Request], int]]:
    """Split the requests into batches that the model takes. Yield each with the smallest size that holds it."""
    for start in range(0, len(requests), sizes[-1]):
        tile = requests[start : start + sizes[-1]]
        yield tile, next(size for size in sizes if size >= len(tile))


def _run_tile(me: HostThread, loaded: Loaded, tile: list[Request], size: int, stream: int) -> list[Array]:
    """Run the requests as one batch of this size. The last sample fills the spare rows."""
    me.call.stack_id = tile[0]._record.stack_id
    for request in tile:
        request._record.run_ns = me.clock_ns
        request._record.call_id = me.call.id
    rows = [request._inputs for request in tile + tile[-1:] * (size - len(tile))]
    outputs = infer(me, loaded, [np.stack(column) for column in zip(*rows, strict=True)], stream)
    if any(output.shape[:1] != (size,) for output in outputs):
        raise NpuError(Code.MODEL_OUTPUT_NOT_MATCH, f"an output of {loaded.name} has no batch axis to split")
    return outputs


class Server(Closing):
    """Merges requests for one model and priority that come within `window` seconds, up to `max_batch` of them.

    Each model and priority has a thread and a stream of that priority. Closing it answers what is queued.
    """

    def __init__(self, max_batch: int = 8, window: float = 0.002) -> None:
        if not (isinstance(max_batch, int) and 1 <= max_batch <= 65536 and 0 <= window <= 3600):
            raise NpuError(Code.INVALID_PARAM, "max_batch must be from 1 to 65536, and the window from 0 to 3600 s")
        self.max_batch = max_batch
        self.window = window
        call("Server", "create", lanes_of)
        self._lanes: dict[tuple[Loaded, int], tuple[_Waiting, threading.Thread]] = {}
        self._sizes: dict[object, list[int]] = {}
        self._lock = threading.Lock()
        self._accepts = True

    def submit(self, model: Model, *sample: ArrayLike, priority: int = 0) -> Request:
        """Queue one sample: an array for each input, without the batch axis. Priority 0 is the highest."""
        loaded = model._loaded
        priority = min(max(priority, 0), streams.LOWEST_PRIORITY)
        with self._lock:
            if not self._accepts:
                raise NpuError(Code.INVALID_HANDLE, "the server has been closed")
            request = Request(call("Server.submit", "query", record_arrival, loaded.name, priority))
            try:
                request._inputs = arrays_for(loaded, sample)
                self._sizes_for(loaded, request)
            except NpuError as error:
                request._answer(error)
                return request
            if (loaded, priority) not in self._lanes:
                waiting = _Waiting()
                name = f"serve {loaded.name} p{priority}" if priority else f"serve {loaded.name}"
                thread = threading.Thread(None, self._serve, name, (loaded, priority, waiting), daemon=True)
                self._lanes[loaded, priority] = waiting, thread
                thread.start()
            self._lanes[loaded, priority][0].put(request)
        return request

    def _sizes_for(self, loaded: Loaded, request: Request) -> list[int]:
        key = loaded, *(array.shape for array in request._inputs)
        if key not in self._sizes:
            self._sizes[key] = _batch_sizes(loaded, request._inputs, self.max_batch)
        return self._sizes[key]

    def _batches(self, waiting: _Waiting) -> Iterator[list[Request]]:
        while first := waiting.get():
            batch = [first]
            closes_ns = first._record.queued_ns + round(self.window * 1e9)
            with suppress(queue.Empty):
                while len(batch) < self.max_batch:
                    left_s = max(closes_ns - _now_ns(), 0) / 1e9
                    if (request := waiting.get(timeout=left_s) if left_s else waiting.get_nowait()) is None:
                        waiting.put(None)
                        break
                    batch.append(request)
            yield batch

    def _serve(self, loaded: Loaded, priority: int, waiting: _Waiting) -> None:
        stream = 0
        for batch in self._batches(waiting):
            alike: dict[object, list[Request]] = {}
            for request in batch:
                request._record.batched_ns = _now_ns()
                request._record.batch_size = len(batch)
                alike.setdefault(tuple(array.shape for array in request._inputs), []).append(request)
            try:
                if not stream:
                    call("Server.start", "query", devices.set_context, loaded.context.handle)
                    stream = call("Server.start", "create", streams.create, priority, 0)
                for requests in alike.values():
                    self._run(loaded, requests, stream)
            except NpuError as error:
                for request in (request for request in batch if not request._over.is_set()):
                    request._answer(error)
        if stream and loaded.context.alive:
            call("Server.close", "create", streams.destroy, stream, False)

    def _run(self, loaded: Loaded, requests: list[Request], stream: int) -> None:
        """Answer the requests. A batch that fails is split until the bad sample stands alone."""
        for tile, size in _tiles(requests, self._sizes_for(loaded, requests[0])):
            try:
                outputs = call("Server.run", "launch", _run_tile, loaded, tile, size, stream)
            except NpuError as error:
                if len(tile) == 1 or error.code not in (Code.MODEL_EXECUTE, Code.MEMORY_ALLOCATION):
                    for request in tile:
                        request._answer(error)
                    continue
                row = model_runs.failed_row(loaded, size) if error.code == Code.MODEL_EXECUTE else None
                suspects = [tile[row]] if row is not None and row < len(tile) else tile[len(tile) // 2 :]
                self._run(loaded, [request for request in tile if request not in suspects], stream)
                self._run(loaded, suspects, stream)
            else:
                for row, request in enumerate(tile):
                    request._answer([output[row].copy() for output in outputs])

    def _release(self) -> None:
        with self._lock:
            self._accepts = False
        for waiting, _ in self._lanes.values():
            waiting.put(None)
        for _, thread in self._lanes.values():
            thread.join()
