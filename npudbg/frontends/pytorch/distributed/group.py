"""One rank's side of a group: its communicator, its streams, and the order in which a card queues a collective."""

from __future__ import annotations

import itertools
import os
import warnings
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

from npudbg._core.calls import active_gate
from npudbg.diagnosis.trailers import with_trailer
from npudbg.frontends.pytorch import streams
from npudbg.frontends.pytorch.distributed.settings import Options, buffer_bytes
from npudbg.frontends.pytorch.distributed.watchdog import Counters, Record, watchdog
from npudbg.frontends.pytorch.events import Event
from npudbg.frontends.pytorch.session import current, plain_entry
from npudbg.runtime.ops import collectives, processes
from npudbg.runtime.ops.collectives import Pieces
from npudbg.runtime.services import groups
from npudbg.runtime.state.communicators import INIT, OP_TYPES, CollectiveCall

_KEEPS_MARKS, _ERASES_MARKS, _HOLDS_TENSORS, _ERASES_FREED_TOO = range(4)
"""The values of MULTI_STREAM_MEMORY_REUSE."""
_stream_ids = itertools.count(-1, -1)
"""The ids of groups' streams are negative, so that none is a stream of PyTorch's pool."""

_set_rank = plain_entry("torch.distributed.init_process_group", processes.set_rank, "local")
_join = plain_entry("hccl.init", groups.join)
_leave = plain_entry("hccl.destroy", groups.leave)
_abort = plain_entry("hccl.abort", collectives.abort_one)
_limit_waits = plain_entry("hccl.set_timeout", collectives.limit_waits, "local")
_take_stream = plain_entry("hccl.take_stream", collectives.take_stream, "local")
_mark = plain_entry("hccl.record_stream", groups.mark, "local")
_unmark = plain_entry("hccl.erase_stream", groups.unmark, "local")
_QUEUE = {op_type: plain_entry(f"hccl.{op_type}", groups.queue, "launch") for op_type in OP_TYPES}


def refusal(why: str, code: str) -> RuntimeError:
    return RuntimeError(with_trailer(why, code))


@contextmanager
def _as_hccl_error(operation: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        _, _, cause = str(error).partition("NPU function error: hccl.")
        if not cause:
            raise
        details = cause.partition(", ")[2].rpartition("\n[ERROR]")[0]
        raise refusal(f"HCCL function error: {operation}, {details}", "ERR02200") from None


@dataclass(eq=False)
class Work:
    """What a call returns. Without a stream it is a part of a batch, which has a work of its own."""

    group: Group
    stream: Any = None
    record: Record | None = None
    outputs: Sequence[Tensor] = ()
    held: Sequence[Tensor] = ()
    marks: list[tuple[int, int]] = field(default_factory=list)
    end: Event = field(default_factory=Event)
    source: int = -1
    is_barrier: bool = False

    def is_completed(self) -> bool:
        return bool(self.end.query())

    def order_current_stream(self) -> None:
        if self.stream is not None:
            streams.current_stream(self.stream.device).wait_event(self.end)

    def wait(self) -> None:
        """Make the current stream wait for the end. Only a barrier and a blocking wait hold up the host."""
        if self.stream is None:
            return
        dog = self.group.watchdog
        self.order_current_stream()
        try:
            if self.is_barrier:
                streams.synchronize(self.stream.device)
            elif dog.settings.blocks_in_wait and not current().capturing:
                self.end.synchronize()
        except RuntimeError:
            if dog.failure is None:
                raise
            raise torch.distributed.DistBackendError(with_trailer(dog.failure, "ERR02011")) from None
        if self.marks and dog.settings.memory_reuse != _KEEPS_MARKS:
            _unmark(current(), self.marks, self.stream.npu_stream, dog.settings.memory_reuse == _ERASES_FREED_TOO)
        self.marks = []
        self.held = ()

    def result(self) -> list[Tensor]:
        return list(self.outputs)

    def source_rank(self) -> int:
        return self.source

    def sequence_number(self) -> int:
        return self.record.sequence if self.record else 0

    def stream_at_end(self) -> Any:
        """Return a stream that has nothing queued after this work's end."""
        if self.stream is not None and self.sequence_number() == self.group.counters.operations:
            return self.stream
        stream = streams.Stream(self.group.device)
        stream.wait_event(self.end)
        return stream


class Group:
    def __init__(self, store: Any, rank: int, size: int, options: Options | None) -> None:
        self.store = store
        self.rank = rank
        self.size = size
        self.options = options or Options()
        self.description = ""
        self.device: int | None = None
        self.id = 0
        """The runtime's id of the communicator, once the first call has joined it."""
        self.models = 0
        """How many DDP models have used it."""
        self.watchdog = watchdog()
        name = self.options.group_id
        job_ranks = tuple(self.options.global_ranks_in_group or range(size))
        self.counters = Counters(len(self.watchdog.groups), name, rank, job_ranks, timedelta())
        if not self.watchdog.groups and "RANK" not in os.environ:  # As under mp.spawn.
            _set_rank(current(), job_ranks[rank])
        self.watchdog.groups.append(self.counters)
        self.set_timeout(self.options._timeout)
        self._buffers = 0
        self._has_met = size == 1
        self._is_closed = False
        self._streams: dict[Hashable, Any] = {}
        self._start = Event()

    def set_timeout(self, timeout: timedelta) -> None:
        settings = self.watchdog.settings
        self._timeout = timeout
        self.counters.limit = settings.watchdog_limit(timeout)
        if self.counters.limit <= settings.device_limit:
            warnings.warn(
                f"The watchdog timeout of {timeout.total_seconds():g} s is not above HCCL_EXEC_TIMEOUT, "
                "so a card's watchdog ends the process before the device has logged the cause.",
                stacklevel=1,
            )
        if self.id:
            limit_ns = settings.first_limit(timeout) // timedelta(microseconds=1) * 1000
            _limit_waits(current(), self.id, self.rank, limit_ns, settings.wants_timeouts)

    def sequence_number(self) -> int:
        return self.counters.operations

    def _title(self) -> str:
        if self.description == "default_pg":
            return "the default group"
        described = f" ({self.description})" if self.description not in ("", "undefined") else ""
        return f"group {self.counters.name}{described}"

    def join(self, device: int) -> None:
        """Make this rank's side of the communicator, at the first call."""
        if self._is_closed:
            raise refusal(f"HCCL communicator was aborted or destroyed on rank {self.rank}.", "ERR02009")
        if self.device is not None:
            if device != self.device:
                raise refusal(
                    f"This rank has used the group on npu:{self.device}, and cannot on npu:{device}.", "ERR02001"
                )
            return
        session = current()
        session.use(device)
        counters = self.counters
        counters.description = self.description
        namesakes = [one for one in self.watchdog.groups if (one.name, one.rank) == (counters.name, self.rank)]
        job = f"{os.environ.get('MASTER_PORT')} {namesakes.index(counters)}"
        member = groups.Membership(job, counters.name, self._title(), tuple(counters.job_ranks), self.rank)
        size_bytes = buffer_bytes(self.options, torch.npu.get_device_properties(device).total_memory)
        with _as_hccl_error("HcclCommInitRootInfo"):
            self.id, self._buffers = _join(session, member, device, size_bytes)
        self.device = device
        self.set_timeout(self._timeout)

    def stream(self, purpose: Hashable = None) -> Any:
        """Return the group's own stream or, for a purpose such as a peer, a further one."""
        if purpose not in self._streams:
            stream = self._streams[purpose] = streams.Stream(self.device, stream_id=next(_stream_ids))
            _take_stream(current(), stream.npu_stream)
        return self._streams[purpose]

    def _address(self, pointer: int) -> int:
        address = current().accounts[self.device or 0].memory.address_of(pointer)
        if address is None:
            raise refusal("The tensor's memory has been freed, or is not of this device.", "ERR02004")
        return address

    def pieces(self, tensors: Sequence[Tensor], item_bytes: int) -> Pieces:
        return tuple((self._address(one.data_ptr()), one.nbytes // item_bytes) for one in tensors if one.numel())

    def submit(self, record: Record, call: CollectiveCall, sources: Pieces, targets: Pieces, stream: Any) -> None:
        with _as_hccl_error(f"Hccl{call.op_type}"):
            _QUEUE[call.op_type](current(), (self.id, self.rank, stream.npu_stream), sources, targets, call, record.id)

    def meet(self, record: Record, purpose: str) -> None:
        """Hold the host until every rank has come, as making the communicator does at the first collective."""
        if not self._has_met:
            self._has_met = True
            self.submit(record, CollectiveCall(INIT, 0, "uint8", None, None, (), purpose), (), (), self.stream())
            with _as_hccl_error("HcclCommInitRootInfo"):
                self.stream().synchronize()

    def order(self, later: Any, earlier: Any) -> None:
        """Make a stream wait for all that another has queued."""
        self._start.record(earlier)
        later.wait_event(self._start)

    def begin(
        self,
        op_type: str,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        peer: int | None = None,
        is_batch: bool = False,
    ) -> Work:
        """Count an operation, and protect its inputs. Only a collective has neither a peer nor a batch."""
        self.join((*inputs, *outputs)[0].device.index)
        if streams.is_external(streams.current_stream(self.device)):
            raise refusal("A collective cannot follow an ExternalStream. Make another stream current.", "ERR02007")
        record = self.watchdog.note(self.counters, op_type, inputs, outputs, is_batch)
        work = Work(self, self.stream(peer), record, outputs)
        if self.watchdog.settings.memory_reuse == _HOLDS_TENSORS and peer is None and not is_batch:
            work.held = inputs
        elif blocks := {one.untyped_storage().data_ptr() for one in inputs if one.numel()}:
            work.marks = _mark(current(), sorted(map(self._address, blocks)), work.stream.npu_stream)
        return work

    def synchronize(self) -> None:
        for stream in self._streams.values():
            stream.synchronize()

    def _close(self, waits: bool) -> None:
        if self._is_closed or self.watchdog.session.gate is not active_gate():
            return
        if self.id and not waits:
            _abort(current(), self.id, f"rank {self.counters.job_ranks[self.rank]} has aborted the group")
        if self.id:
            with suppress(RuntimeError):  # The program has heard of the fault, or is on its way out.
                self.synchronize()
            current().use(self.device or 0)
            _leave(current(), self.id, self.rank, self._buffers)
        self._is_closed = True

    def shut_down(self) -> None:
        self._close(waits=True)

    def abort(self) -> None:
        self._close(waits=False)
