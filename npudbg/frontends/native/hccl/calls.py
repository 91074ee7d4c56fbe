"""HCCL's collectives and transfers."""

from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

from npudbg.errors import NpuError
from npudbg.frontends.native.hccl.communicators import Comm, comm_of
from npudbg.frontends.native.hccl.headers import DTYPES, HCCL, REDUCTIONS, Result
from npudbg.frontends.native.structs import read_array
from npudbg.kernels.tensors import NUMPY_TYPES
from npudbg.runtime.host.entries import needed_gate
from npudbg.runtime.ops import collectives, copies, events, streams
from npudbg.runtime.ops.collectives import Pieces
from npudbg.runtime.ops.recorded import compound
from npudbg.runtime.state.communicators import CollectiveCall
from npudbg.runtime.state.process import HostThread
from npudbg.runtime.state.remote import in_engine

Counts = tuple[int, ...]
_DIRECTIONS = ("Send", "Recv")


class _Transfer(NamedTuple):
    direction: str
    pointer: int
    elements: int
    dtype: int
    peer: int
    comm: int
    stream: int


class _Groups(dict[HostThread, list[_Transfer]]):
    """The transfers of each thread since its HcclGroupStart."""


def _dtype(number: int) -> str:
    if not 0 <= number < len(DTYPES):
        raise NpuError(Result["NOT_SUPPORT"], f"{number} is no HcclDataType that npudbg simulates")
    return DTYPES[number]


def _reduction(number: int | None) -> str | None:
    if number is not None and not 0 <= number < len(REDUCTIONS):
        raise NpuError(Result["PARA"], f"{number} is no HcclReduceOp")
    return None if number is None else REDUCTIONS[number]


def _pieces(me: HostThread, pointer: int, dtype: str, counts: Counts, offsets: Counts = (0,)) -> Pieces:
    """Return the parts of a buffer. Their lengths and offsets count elements."""
    if not any(counts):
        return ()
    place = me.process.locate(pointer)
    if place.space != "device":
        raise NpuError(Result["PTR" if pointer == 0 else "PARA"], "a buffer is null, or is not device memory")
    item_bytes = NUMPY_TYPES[dtype].itemsize
    return tuple(
        ((place.address or 0) + offset * item_bytes, count) for count, offset in zip(counts, offsets, strict=True)
    )


def _submit(me: HostThread, comm: Comm, stream: int, sources: Pieces, targets: Pieces, call: CollectiveCall) -> None:
    collectives.submit_pieces(me, comm.group_id, comm.rank, stream, sources, targets, *call)


def _even(op_type: str, *names: str) -> Callable[..., None]:
    """Return the body of a collective whose buffers are in one piece. `names` are its arguments before the last two."""

    def run(me: HostThread, *arguments: int) -> None:
        given = dict(zip((*names, "comm", "stream"), arguments, strict=True))
        comm = comm_of(me, given["comm"])
        dtype = _dtype(given.get("dtype", 0))
        if "count_back" in given and (given["count_back"], given["dtype_back"]) != (given["count"], given["dtype"]):
            raise NpuError(Result["PARA"], "the counts and types to send and to receive must be the same")
        call = CollectiveCall(op_type, given.get("count", 0), dtype, _reduction(given.get("op")), given.get("root"))
        if call.elements or op_type == "Barrier":
            gives, gets = call.sizes(comm.rank, comm.size)
            sources = _pieces(me, given.get("send", 0), dtype, (gives,))
            targets = _pieces(me, given.get("recv", given.get("send", 0)), dtype, (gets,))
            _submit(me, comm, given["stream"], sources, targets, call)

    return run


@in_engine
def _size_of(me: HostThread, handle: int) -> int:
    try:
        return comm_of(me, handle).size
    except NpuError:
        return 0  # The call itself will say what is wrong.


def _with_counts(*positions: int, is_square: bool = False) -> Callable[..., list[object]]:
    """Return what reads the arrays at these positions, which have a number for each rank or each pair of ranks."""

    def read(*arguments: int) -> list[object]:
        gate = needed_gate()
        size = _size_of(gate.current(), arguments[-2]) if gate else 0
        length = size * size if is_square else size
        return [
            tuple(read_array("uint64_t", one, length)) if at in positions else one for at, one in enumerate(arguments)
        ]

    return read


def _comm_for(me: HostThread, handle: int, *arrays: Counts) -> Comm:
    comm = comm_of(me, handle)
    if not all(arrays):
        raise NpuError(Result["PTR"], "the counts or the displacements are a null pointer")
    return comm


def _all_to_all(me: HostThread, *arguments: Any) -> None:
    send, gives, send_offsets, send_type, recv, gets, recv_offsets, recv_type, handle, stream = arguments
    comm = _comm_for(me, handle, gives, send_offsets, gets, recv_offsets)
    if send_type != recv_type:
        raise NpuError(Result["PARA"], "the types to send and to receive must be the same")
    dtype = _dtype(send_type)
    sources = _pieces(me, send, dtype, gives, send_offsets)
    targets = _pieces(me, recv, dtype, gets, recv_offsets)
    _submit(me, comm, stream, sources, targets, CollectiveCall("AlltoAllV", 0, dtype, None, None, gives + gets))


def _all_to_all_by_matrix(me: HostThread, *arguments: Any) -> None:
    send, matrix, send_type, recv, recv_type, handle, stream = arguments
    comm = _comm_for(me, handle, matrix)
    gives = matrix[comm.rank * comm.size : (comm.rank + 1) * comm.size]
    gets = matrix[comm.rank :: comm.size]
    send_offsets, recv_offsets = (tuple(accumulate(counts[:-1], initial=0)) for counts in (gives, gets))
    _all_to_all(me, send, gives, send_offsets, send_type, recv, gets, recv_offsets, recv_type, handle, stream)


def _all_gather(me: HostThread, *arguments: Any) -> None:
    send, count, recv, counts, offsets, type_number, handle, stream = arguments
    comm = _comm_for(me, handle, counts, offsets)
    dtype = _dtype(type_number)
    call = CollectiveCall("AllGatherV", 0, dtype, None, None, counts)
    _submit(me, comm, stream, _pieces(me, send, dtype, (count,)), _pieces(me, recv, dtype, counts, offsets), call)


def _reduce_scatter(me: HostThread, *arguments: Any) -> None:
    send, counts, offsets, recv, count, type_number, op, handle, stream = arguments
    comm = _comm_for(me, handle, counts, offsets)
    dtype = _dtype(type_number)
    call = CollectiveCall("ReduceScatterV", 0, dtype, _reduction(op), None, counts)
    _submit(me, comm, stream, _pieces(me, send, dtype, counts, offsets), _pieces(me, recv, dtype, (count,)), call)


def _run_transfer(me: HostThread, transfer: _Transfer, stream: int) -> None:
    dtype = _dtype(transfer.dtype)
    buffer = _pieces(me, transfer.pointer, dtype, (transfer.elements,))
    sources, targets = (buffer, ()) if transfer.direction == "Send" else ((), buffer)
    call = CollectiveCall(transfer.direction, transfer.elements, dtype, None, transfer.peer)
    _submit(me, comm_of(me, transfer.comm), stream, sources, targets, call)


def _transfer(direction: str, me: HostThread, *arguments: int) -> None:
    transfer = _Transfer(direction, *arguments)
    if me in me.process.part(_Groups):
        me.process.part(_Groups)[me].append(transfer)
    else:
        _run_transfer(me, transfer, transfer.stream)


def _order(me: HostThread, first: int, then: int) -> None:
    """Make a stream wait for what another has queued."""
    event = events.create_internal(me, events.SYNC)
    events.record(me, event, first)
    events.wait(me, then, event)
    events.destroy(me, event)


def _copy_to_self(me: HostThread, transfers: list[_Transfer]) -> None:
    sends, receives = ([one for one in transfers if one.direction == direction] for direction in _DIRECTIONS)
    if [one.elements for one in sends] != [one.elements for one in receives]:
        raise NpuError(Result["PARA"], "what a rank sends to itself must match what it receives from itself")
    for send, receive in zip(sends, receives, strict=True):
        size_bytes = send.elements * NUMPY_TYPES[_dtype(send.dtype)].itemsize
        target, source = me.process.locate(receive.pointer), me.process.locate(send.pointer)
        copies.copy(me, target, size_bytes, source, size_bytes, copies.DEVICE_TO_DEVICE, send.stream)


@compound
def _run_together(me: HostThread, transfers: list[_Transfer]) -> None:
    """Queue transfers so that none waits for another, except for those to or from the same peer."""
    for one in transfers:
        if one.peer >= comm_of(me, one.comm).size:
            raise NpuError(Result["PARA"], f"the communicator has no rank {one.peer}")
        streams.find(me, one.stream)
        _pieces(me, one.pointer, _dtype(one.dtype), (one.elements,))
    _copy_to_self(me, [one for one in transfers if one.peer == comm_of(me, one.comm).rank])
    forks: dict[tuple[int, int], None] = {}
    for one in transfers:
        comm = comm_of(me, one.comm)
        if one.peer == comm.rank:
            continue
        if (one.peer, one.direction) not in comm.side_streams:
            comm.side_streams[one.peer, one.direction] = streams.create_internal(me, 0)
        side = comm.side_streams[one.peer, one.direction]
        if (one.stream, side) not in forks:
            forks[one.stream, side] = None
            _order(me, one.stream, side)
        _run_transfer(me, one, side)
    for stream, side in forks:
        _order(me, side, stream)


def _batch(me: HostThread, items: tuple[dict[str, int], ...], comm: int, stream: int) -> None:
    transfers = []
    for item in items:
        if item["sendRecvType"] not in (0, 1):
            raise NpuError(Result["PARA"], f"{item['sendRecvType']} is no HcclSendRecvType")
        direction = _DIRECTIONS[item["sendRecvType"]]
        transfers.append(
            _Transfer(direction, item["buf"], item["count"], item["dataType"], item["remoteRank"], comm, stream)
        )
    _run_together(me, transfers)


def _declare(name: str, parameters: str, body: Callable[..., None], **more: Any) -> None:
    HCCL.call(f"Hccl{name}({parameters}HcclComm comm, aclrtStream stream)", body, "launch", **more)


_TYPE = "HcclDataType dataType, "
_BUFFERS = f"void *sendBuf, void *recvBuf, uint64_t count, {_TYPE}"
_NAMES = ("send", "recv", "count", "dtype")
_declare("AllReduce", f"{_BUFFERS}HcclReduceOp op, ", _even("AllReduce", *_NAMES, "op"))
_declare("Reduce", f"{_BUFFERS}HcclReduceOp op, uint32_t root, ", _even("Reduce", *_NAMES, "op", "root"))
_declare("ReduceScatter", f"{_BUFFERS}HcclReduceOp op, ", _even("ReduceScatter", *_NAMES, "op"))
_declare("AllGather", _BUFFERS, _even("AllGather", *_NAMES))
_declare("Scatter", f"{_BUFFERS}uint32_t root, ", _even("Scatter", *_NAMES, "root"))
_declare(
    "Broadcast",
    f"void *buf, uint64_t count, {_TYPE}uint32_t root, ",
    _even("Broadcast", "send", "count", "dtype", "root"),
)
_declare("Barrier", "", _even("Barrier"))
_declare(
    "AlltoAll",
    "const void *sendBuf, uint64_t sendCount, HcclDataType sendType, "
    "const void *recvBuf, uint64_t recvCount, HcclDataType recvType, ",
    _even("AlltoAll", "send", "count", "dtype", "recv", "count_back", "dtype_back"),
)
_declare(
    "AlltoAllV",
    "const void *sendBuf, const void *sendCounts, const void *sdispls, HcclDataType sendType, "
    "const void *recvBuf, const void *recvCounts, const void *rdispls, HcclDataType recvType, ",
    _all_to_all,
    before=_with_counts(1, 2, 5, 6),
)
_declare(
    "AlltoAllVC",
    "const void *sendBuf, const void *sendCountMatrix, HcclDataType sendType, const void *recvBuf, "
    "HcclDataType recvType, ",
    _all_to_all_by_matrix,
    before=_with_counts(1, is_square=True),
)
_declare(
    "AllGatherV",
    f"void *sendBuf, uint64_t sendCount, void *recvBuf, const void *recvCounts, const void *recvDispls, {_TYPE}",
    _all_gather,
    before=_with_counts(3, 4),
)
_declare(
    "ReduceScatterV",
    "void *sendBuf, const void *sendCounts, const void *sendDispls, void *recvBuf, uint64_t recvCount, "
    f"{_TYPE}HcclReduceOp op, ",
    _reduce_scatter,
    before=_with_counts(1, 2),
)
for _direction in _DIRECTIONS:
    _declare(_direction, f"void *buf, uint64_t count, {_TYPE}uint32_t peer, ", partial(_transfer, _direction))
_declare("BatchSendRecv", "in(itemNum) HcclSendRecvItem *sendRecvInfo, uint32_t itemNum, ", _batch)
HCCL.call("HcclGroupStart()", lambda me: me.process.part(_Groups).setdefault(me, []), "local")
HCCL.call("HcclGroupEnd()", lambda me: _run_together(me, me.process.part(_Groups).pop(me, [])), "launch")
