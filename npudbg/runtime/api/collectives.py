"""The collective calls of `npudbg.hccl`."""

from operator import index

import numpy as np
from numpy.typing import DTypeLike

from npudbg.diagnosis.codes import Code
from npudbg.errors import NpuError
from npudbg.kernels.tensors import NUMPY_TYPES
from npudbg.runtime.api.base import call
from npudbg.runtime.api.memory import Buffer, Tensor
from npudbg.runtime.api.ranks import Comm
from npudbg.runtime.api.streams import Stream
from npudbg.runtime.ops import collectives
from npudbg.runtime.state.process import HostThread

Memory = int | Buffer | Tensor | None
Queue = int | Stream


def _located(me: HostThread, comm: Comm, stream: Queue, buffers: list[Memory], *rest: object) -> None:
    plain = [one.buffer if isinstance(one, Tensor) else one for one in buffers]
    places = [one._place if isinstance(one, Buffer) else me.process.locate(index(one or 0)) for one in plain]
    handle = stream._handle if isinstance(stream, Stream) else index(stream)
    collectives.submit(me, comm._group, comm.rank, handle, *places, *rest)


def _submit(
    op_type: str,
    buffers: list[Memory],
    count: int,
    dtype: DTypeLike,
    op: str | None,
    root: int | None,
    comm: Comm,
    stream: Queue,
) -> None:
    try:
        name = np.dtype(NUMPY_TYPES["bfloat16"] if isinstance(dtype, str) and dtype == "bfloat16" else dtype).name
    except TypeError:
        raise NpuError(Code.INVALID_PARAM, f"{dtype!r} is no element type. Pass NumPy's, such as 'float32'") from None
    reduction = str(op).lower() if op else None
    rest = op_type, index(count), name, reduction, None if root is None else index(root)
    call(f"hccl.{op_type}", "launch", _located, comm, stream, buffers, *rest)


def all_reduce(
    send_buf: Memory, recv_buf: Memory, count: int, dtype: DTypeLike, op: str, comm: Comm, stream: Queue
) -> None:
    """Every rank gets the ranks' buffers reduced with `op`: sum, prod, max or min."""
    _submit("AllReduce", [send_buf, recv_buf], count, dtype, op or "none", None, comm, stream)


def all_gather(
    send_buf: Memory, recv_buf: Memory, send_count: int, dtype: DTypeLike, comm: Comm, stream: Queue
) -> None:
    """Every rank gets all ranks' buffers, in the order of ranks."""
    _submit("AllGather", [send_buf, recv_buf], send_count, dtype, None, None, comm, stream)


def reduce_scatter(
    send_buf: Memory, recv_buf: Memory, recv_count: int, dtype: DTypeLike, op: str, comm: Comm, stream: Queue
) -> None:
    """Rank k gets part k of the reduced buffers."""
    _submit("ReduceScatter", [send_buf, recv_buf], recv_count, dtype, op or "none", None, comm, stream)


def broadcast(buf: Memory, count: int, dtype: DTypeLike, root: int, comm: Comm, stream: Queue) -> None:
    """Every rank gets the root's buffer."""
    _submit("Broadcast", [buf, buf], count, dtype, None, index(root), comm, stream)


def reduce(
    send_buf: Memory, recv_buf: Memory, count: int, dtype: DTypeLike, op: str, root: int, comm: Comm, stream: Queue
) -> None:
    """The root gets the reduced buffers."""
    _submit("Reduce", [send_buf, recv_buf], count, dtype, op or "none", index(root), comm, stream)


def all_to_all(send_buf: Memory, recv_buf: Memory, count: int, dtype: DTypeLike, comm: Comm, stream: Queue) -> None:
    """Rank k gets part k of each rank's buffer. `count` is of one part."""
    _submit("AlltoAll", [send_buf, recv_buf], count, dtype, None, None, comm, stream)


def send(send_buf: Memory, count: int, dtype: DTypeLike, dest_rank: int, comm: Comm, stream: Queue) -> None:
    """Send a buffer to one rank. The stream stands still until that rank's `recv` has run."""
    _submit("Send", [send_buf, None], count, dtype, None, index(dest_rank), comm, stream)


def recv(recv_buf: Memory, count: int, dtype: DTypeLike, src_rank: int, comm: Comm, stream: Queue) -> None:
    """Receive a buffer from one rank. The stream stands still until that rank's `send` has run."""
    _submit("Recv", [None, recv_buf], count, dtype, None, index(src_rank), comm, stream)


def barrier(comm: Comm, stream: Queue) -> None:
    """Hold each rank's stream until all have reached the barrier."""
    _submit("Barrier", [None, None], 0, np.uint8, None, None, comm, stream)
