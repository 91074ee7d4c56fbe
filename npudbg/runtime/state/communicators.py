"""Groups of ranks, and the meetings at which their collective calls must agree."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple, get_args

from npudbg._core.engine import Task
from npudbg.chips.algorithms import Algorithm, Step
from npudbg.diagnosis.codes import Code
from npudbg.errors import NpuError
from npudbg.kernels.operator import KernelFault
from npudbg.kernels.tensors import Array
from npudbg.runtime.state.machine import Machine, operation
from npudbg.runtime.state.objects import HostThread


class Call(NamedTuple):
    """What all ranks of a meeting must pass alike. `root` is the other rank for Send and Recv."""

    op_type: str
    elements: int
    dtype: str
    reduction: str | None
    root: int | None

    def __str__(self) -> str:
        word = {"Send": "to", "Recv": "from"}.get(self.op_type, "root")
        details = [
            f"{self.elements:,} × {self.dtype}",
            self.reduction,
            None if self.root is None else f"{word} {self.root}",
        ]
        return self.op_type if self.op_type == "Barrier" else f"{self.op_type}({', '.join(filter(None, details))})"

    @property
    def is_pairwise(self) -> bool:
        return self.op_type in ("Send", "Recv")

    def differences(self, other: "Call") -> list[str]:
        if self.is_pairwise:
            other = other._replace(op_type=self.op_type, root=self.root)
        words = ("operation", "count", "dtype", "reduction", "root")
        found = [word for word, one, two in zip(words, self, other, strict=True) if one != two]
        return found[:1] if "operation" in found else found


@dataclass(eq=False)
class Meeting:
    group: "Group"
    number: int
    ranks: tuple[int, ...]
    """The sender and the receiver, or all."""
    calls: dict[int, Call] = field(default_factory=dict)
    tasks: dict[int, Task] = field(default_factory=dict)
    arrived: list[int] = field(default_factory=list)
    disagrees: bool = False
    started_ns: int | None = None
    is_over: bool = False
    failure: tuple[int, KernelFault] | None = None
    results: dict[int, list[Array]] | None = None

    @property
    def title(self) -> str:
        what = f"transfer {self.number} from rank {self.ranks[0]} to {self.ranks[1]}" if self.is_pairwise else None
        return f"{what or f'collective {self.number}'} of {self.group.name}"

    @property
    def is_pairwise(self) -> bool:
        return any(call.is_pairwise for call in self.calls.values())


@dataclass(eq=False)
class Group:
    id: int
    size: int
    algorithm: Algorithm | None
    devices: dict[int, int] = field(default_factory=dict)
    """By rank, for those that have joined."""
    left: dict[int, int] = field(default_factory=dict)
    """The stack at which a rank destroyed its communicator."""
    made: Counter[tuple[int, ...]] = field(default_factory=Counter)
    """How many calls each rank has made, with all ranks or with one other."""
    meetings: dict[tuple[int, ...], Meeting] = field(default_factory=dict)
    """Those that are not over."""
    steps: dict[Call, list[Step]] = field(default_factory=dict)
    first_mismatch: Meeting | None = None
    aborted_by: str | None = None

    @property
    def name(self) -> str:
        return f"communicator {self.id}"

    def enrol(self, rank: int, call: Call, task: Task) -> Meeting:
        pair = (rank, call.root or 0)[:: 1 if call.op_type == "Send" else -1] if call.is_pairwise else ()
        self.made[rank, *pair] += 1
        key = self.made[rank, *pair], *pair
        if key not in self.meetings:
            self.meetings[key] = Meeting(self, key[0], pair or tuple(range(self.size)))
        meeting = self.meetings[key]
        meeting.calls[rank], meeting.tasks[rank] = call, task
        return meeting


def member(machine: Machine, group_id: int, rank: int) -> Group:
    group = machine.groups.get(group_id)
    if group is None or rank not in group.devices or rank in group.left:
        raise NpuError(Code.INVALID_HANDLE, f"rank {rank}'s communicator {group_id} has been destroyed")
    return group


@operation("communicators.create")
def create(machine: Machine, me: HostThread, algorithm: Algorithm | None) -> int:
    if algorithm not in (None, *get_args(Algorithm)):
        raise NpuError(Code.INVALID_PARAM, f"{algorithm!r} is no algorithm. Choose {', '.join(get_args(Algorithm))}")
    group_id = machine.recording.new_id("communicator")
    machine.groups[group_id] = Group(group_id, 0, algorithm)
    return group_id


@operation("communicators.join")
def join(machine: Machine, me: HostThread, group_id: int, size: int, rank: int, device: int) -> None:
    group = machine.groups[group_id]
    machine.device(device)
    if not 0 <= rank < size or group.size not in (0, size):
        raise NpuError(Code.INVALID_PARAM, f"rank {rank} of {size} does not fit into a group of {group.size or size}")
    if rank in group.devices or device in group.devices.values():
        raise NpuError(Code.INVALID_PARAM, f"{group.name} has rank {rank}, or a rank on device {device}, already")
    group.size, group.devices[rank] = size, device
