"""What the readers of other formats hand to a `TraceBuilder`. Times are on the imported file's own clock."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from npudbg.trace.rows import MemoryAction


class Tensor(NamedTuple):
    """An operand of a task. Only a dump tells its address and its bytes."""

    is_output: bool
    dtype: str
    shape: Sequence[int]
    format: str
    size_bytes: int
    address: int | None = None
    data: memoryview | None = None


class Work(NamedTuple):
    """What a task does. `units` is the number of blocks that a kernel was split into."""

    kind: str
    name: str
    op_type: str | None
    attrs: Mapping[str, object]
    resource: str | None
    units: int
    tensors: Sequence[Tensor]


class Allocation(NamedTuple):
    """A block of memory, on the host if it has no device. `size_bytes` was requested, and `actual_bytes` was given."""

    device: int | None
    pool: str
    address: int | None
    size_bytes: int
    actual_bytes: int
    alloc_ns: int
    alloc_stack_id: int | None = None
    name: str | None = None


class MemoryEvent(NamedTuple):
    """A change to a pool. `allocated_bytes` is the device's total after it."""

    time_ns: int
    device: int | None
    pool: str
    action: MemoryAction
    size_bytes: int
    actual_bytes: int
    allocated_bytes: int
    address: int | None = None
    allocation_id: int | None = None
    stack_id: int | None = None
    stream_key: int = 0


class CollectiveDetails(NamedTuple):
    """What only a communication.json tells of a communication operator."""

    step: str | None = None
    kind: str | None = None
    group: str | None = None
    transit_ns: int | None = None
    wait_ns: int | None = None
    idle_ns: int | None = None
    size_bytes: int | None = None


class PeerWait(NamedTuple):
    """How long one member of a collective's group waited for another."""

    peer: int
    member: int
    peer_rank: int | None
    wait_ns: int


class LinkUse(NamedTuple):
    """All that one member of a group sent to another, or fetched from it, over one kind of link."""

    group: str | None
    member: int
    peer: int
    peer_rank: int | None
    link: str
    size_bytes: int
    transit_ns: int


class StepTimes(NamedTuple):
    step: str | None
    compute_ns: int
    exposed_communication_ns: int | None
    overlapped_ns: int | None
    free_ns: int | None
    stage_ns: int | None


class OperatorStatistic(NamedTuple):
    op_type: str | None
    core: str | None
    runs: int
    total_ns: int
    min_ns: int | None
    max_ns: int | None


class LoggedFault(NamedTuple):
    """A fault that a log or a dump tells of. `task_id` is the task that holds its dump, if there is one."""

    code: int | None
    message: str
    details: Mapping[str, object]
    device: int | None
    stream: int | None
    kernel: str | None
    task_id: int | None
