"""Communicators, and the collective instances at which the calls of their ranks must agree."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from npudbg._core.clocks import Clock
from npudbg._core.engine import Task
from npudbg.chips.algorithms import Algorithm, Step
from npudbg.diagnosis.codes import Code
from npudbg.errors import NpuError
from npudbg.kernels.operator import KernelFault
from npudbg.kernels.tensors import Array

if TYPE_CHECKING:
    from npudbg.runtime.state.process import HostThread, Process


INIT = "Init"
"""The collective with which a framework makes a communicator. It is not counted among the others."""
UNEVEN = ("AlltoAllV", "AllGatherV", "ReduceScatterV")
OP_TYPES = (
    *("AllReduce", "AllGather", "ReduceScatter", "AlltoAll", "Broadcast", "Reduce", "Gather", "Scatter"),
    *("Send", "Recv", "Barrier", INIT, *UNEVEN),
)


class OtherRanks(str):
    """What a thread waits for, in words, until all ranks have joined its communicator."""


class CollectiveCall(NamedTuple):
    """The arguments on which all ranks of a collective must agree. For Send and Recv, `root` is the other rank."""

    op_type: str
    elements: int
    dtype: str
    reduction: str | None
    root: int | None
    counts: tuple[int, ...] = ()
    """The elements of each rank's part, where those differ. AlltoAllV lists what it sends, and then what it gets."""
    purpose: str = ""
    """What the program asked for, if that is not the operation itself."""

    def __str__(self) -> str:
        if self.op_type == INIT:
            return f"{self.purpose}, its first call in the group"
        if self.op_type == "Barrier" or self.purpose:
            return self.purpose or self.op_type
        if self.op_type == "AlltoAllV":
            half = len(self.counts) // 2
            details = [f"sends {list(self.counts[:half])}, gets {list(self.counts[half:])} × {self.dtype}"]
        else:
            details = [f"{list(self.counts)} × {self.dtype}" if self.counts else f"{self.elements:,} × {self.dtype}"]
        if self.reduction:
            details.append(self.reduction)
        if self.root is not None:
            word = {"Send": "to", "Recv": "from"}.get(self.op_type, "root")
            details.append(f"{word} {self.root}")
        return f"{self.op_type}({', '.join(details)})"

    @property
    def is_pairwise(self) -> bool:
        return self.op_type in ("Send", "Recv")

    def exchanges(self, rank: int, ranks: int) -> tuple[int, int]:
        """Return how many elements an AlltoAll or AlltoAllV sends to this rank, and gets from it."""
        return (self.counts[rank], self.counts[ranks + rank]) if self.counts else (self.elements, self.elements)

    def differences(self, rank: int, other: "CollectiveCall", other_rank: int) -> list[str]:
        """Return a word for each argument in which two ranks' calls disagree."""
        if self.is_pairwise:
            other = other._replace(op_type=self.op_type, root=self.root)
        if self.op_type != other.op_type:
            return ["operation"]
        if self.op_type == "AlltoAllV":
            ranks = len(self.counts) // 2
            same_count = self.exchanges(other_rank, ranks) == other.exchanges(rank, ranks)[::-1]
        else:
            same_count = (self.elements, self.counts) == (other.elements, other.counts)
        agreed = {
            "count": same_count,
            "dtype": self.dtype == other.dtype,
            "reduction": self.reduction == other.reduction,
            "root": self.root == other.root,
        }
        return [word for word, agrees in agreed.items() if not agrees]

    def sizes(self, rank: int, ranks: int) -> tuple[int, int]:
        """Return how many elements this rank gives and gets."""
        if self.op_type == "AlltoAllV":
            return sum(self.counts[:ranks]), sum(self.counts[ranks:])
        one = self.counts[rank] if self.counts else self.elements
        whole = sum(self.counts) if self.counts else self.elements * ranks
        is_root = rank == self.root
        return {
            "AllReduce": (one, one),
            "AllGather": (one, whole),
            "ReduceScatter": (whole, one),
            "AlltoAll": (whole, whole),
            "Broadcast": (one, 0) if is_root else (0, one),
            "Reduce": (one, one if is_root else 0),
            "Gather": (one, whole if is_root else 0),
            "Scatter": (whole if is_root else 0, one),
            "Send": (one, 0),
            "Recv": (0, one),
        }.get(self.op_type.removesuffix("V"), (0, 0))


class Replica(NamedTuple):
    """One rank's copy of weights that all ranks of a communicator should hold alike."""

    name: str
    address: int
    size_bytes: int
    is_certain: bool
    """Whether that is sure to be meant, and not only likely."""


class Comparison(NamedTuple):
    """One rank's call for its replicas to be compared with the others', at one kind of place in the program."""

    communicator: "Communicator"
    rank: int
    kind: str
    moment: str
    stack_id: int
    replicas: dict[tuple[int, int], Replica]


@dataclass(eq=False)
class CollectiveInstance:
    """The nth collective of a communicator, or the nth transfer between two of its ranks."""

    communicator: "Communicator"
    number: int
    ranks: tuple[int, ...]
    """All ranks that really run, or the sender and the receiver."""
    is_pairwise: bool
    calls: dict[int, CollectiveCall] = field(default_factory=dict)
    tasks: dict[int, Task] = field(default_factory=dict)
    arrived: list[int] = field(default_factory=list)
    """The ranks whose task has reached the head of its stream."""
    differences: dict[str, None] = field(default_factory=dict)
    """The words for what the calls disagree in, in order."""
    started_ns: int | None = None
    is_over: bool = False
    failure: tuple[int, KernelFault] | None = None
    results: dict[int, list[Array]] | None = None

    @property
    def disagrees(self) -> bool:
        return bool(self.differences)

    @property
    def key(self) -> tuple[int, ...]:
        """The instance's key in `Communicator.instances`."""
        return (self.number, *self.ranks) if self.is_pairwise else (self.number,)

    @property
    def title(self) -> str:
        name = self.communicator.name
        if self.is_pairwise:
            sender, receiver = self.communicator.known_as(self.ranks)
            return f"transfer {self.number} from rank {sender} to {receiver} of {name}"
        return f"collective {self.number} of {name}" if self.number else f"the first use of {name}"

    def call_of(self, task: Task) -> CollectiveCall:
        return next(self.calls[rank] for rank, one in self.tasks.items() if one is task)


@dataclass(eq=False)
class Communicator:
    id: int
    size: int
    algorithm: Algorithm | None
    devices: dict[int, int] = field(default_factory=dict)
    """The device of each rank that has joined."""
    left: dict[int, int] = field(default_factory=dict)
    """The stack at which a rank destroyed its side of the communicator."""
    calls_made: Counter[tuple[int, ...]] = field(default_factory=Counter)
    """How many calls each rank has made: by (rank,) with all ranks, and by (rank, sender, receiver) with one."""
    instances: dict[tuple[int, ...], CollectiveInstance] = field(default_factory=dict)
    """The instances that are not over."""
    steps: dict[CollectiveCall, list[Step]] = field(default_factory=dict)
    aborted_by: str | None = None
    arrivals: "list[tuple[HostThread, Clock | None]]" = field(default_factory=list)
    """The threads that have come to wait for all ranks to join, with what they had seen."""
    title: str | None = None
    """What a framework calls it."""
    job_ranks: tuple[int, ...] = ()
    """The number by which the whole job knows each of its ranks, if a framework has told."""
    processes: dict[int, "Process"] = field(default_factory=dict)
    limits_ns: dict[int, int] = field(default_factory=dict)
    """How long each rank's tasks wait for the others, if not for ever."""
    wants_timeouts: bool = False
    """Whether the program acts on a timeout, so that a hang brings one and does not end the run."""
    has_twins: bool = False
    """Whether one rank runs, and the others are modelled as doing the same at the same time."""

    @property
    def name(self) -> str:
        return self.title or f"communicator {self.id}"

    def known_as(self, ranks: Iterable[int]) -> list[int]:
        return [self.job_ranks[rank] if self.job_ranks else rank for rank in ranks]

    def add_call(self, rank: int, call: CollectiveCall, task: Task) -> CollectiveInstance:
        """Match a rank's call with those of the other ranks, by its place in their order of calls."""
        pair: tuple[int, ...] = ()
        if call.is_pairwise:
            other = call.root or 0
            pair = (rank, other) if call.op_type == "Send" else (other, rank)
        number = 0
        if call.op_type != INIT:
            self.calls_made[rank, *pair] += 1
            number = self.calls_made[rank, *pair]
        instance = self.instances.get((number, *pair))
        if instance is None:
            everyone = (rank,) if self.has_twins else tuple(range(self.size))
            instance = CollectiveInstance(self, number, pair or everyone, call.is_pairwise)
            self.instances[instance.key] = instance
        instance.calls[rank] = call
        instance.tasks[rank] = task
        for other, its_call in instance.calls.items():
            instance.differences.update(dict.fromkeys(call.differences(rank, its_call, other)))
            if call.op_type != "AlltoAllV":  # Otherwise each pair of ranks has counts of its own.
                break
        return instance


def _ended_as_rank(processes: Sequence["Process"], communicator: Communicator, rank: int) -> "Process | None":
    """Return the process that has ended as a framework's rank before it could join the communicator."""
    if not communicator.title or communicator.has_twins or not communicator.processes:
        return None
    job_start_ns = min(member.row.start_ns or 0 for member in communicator.processes.values())
    latest = next((one for one in reversed(processes) if one.rank == communicator.job_ranks[rank]), None)
    return latest if latest and (latest.row.end_ns or 0) > job_start_ns else None  # Otherwise it is of an earlier job.


def ended_members(processes: Sequence["Process"], instance: CollectiveInstance) -> dict[int, "Process"]:
    """Return the ranks of a collective whose process has ended."""
    communicator = instance.communicator
    if not any(process.ending for process in processes):
        return {}
    joined = communicator.processes
    members = {rank: joined.get(rank) or _ended_as_rank(processes, communicator, rank) for rank in instance.ranks}
    return {rank: process for rank, process in members.items() if process and process.ending}


class Communicators:
    """The communicators of a cluster."""

    def __init__(self) -> None:
        self.by_id: dict[int, Communicator] = {}
        self.instance_of: dict[Task, CollectiveInstance] = {}
        """The instance of each collective task that has not ended."""
        self.latest_stacks: dict[Process, int] = {}
        """Where each process last called a collective."""

    def joined(self, communicator_id: int, rank: int) -> Communicator:
        """Return the communicator, if the rank has joined it and has not left."""
        found = self.by_id.get(communicator_id)
        if found is None or rank not in found.devices or rank in found.left:
            raise NpuError(Code.INVALID_HANDLE, f"rank {rank}'s communicator {communicator_id} has been destroyed")
        return found
