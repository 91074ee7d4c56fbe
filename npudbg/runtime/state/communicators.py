"""Communicators, and the collective instances at which the calls of their ranks must agree."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from npudbg._core.engine import Task
from npudbg.chips.algorithms import Algorithm, Step
from npudbg.diagnosis.codes import Code
from npudbg.errors import NpuError
from npudbg.kernels.operator import KernelFault
from npudbg.kernels.tensors import Array


class CollectiveCall(NamedTuple):
    """The arguments that all ranks of a collective must pass alike. For Send and Recv, `root` is the other rank."""

    op_type: str
    elements: int
    dtype: str
    reduction: str | None
    root: int | None

    def __str__(self) -> str:
        if self.op_type == "Barrier":
            return self.op_type
        details = [f"{self.elements:,} × {self.dtype}"]
        if self.reduction:
            details.append(self.reduction)
        if self.root is not None:
            word = {"Send": "to", "Recv": "from"}.get(self.op_type, "root")
            details.append(f"{word} {self.root}")
        return f"{self.op_type}({', '.join(details)})"

    @property
    def is_pairwise(self) -> bool:
        return self.op_type in ("Send", "Recv")

    def differences(self, other: "CollectiveCall") -> list[str]:
        """Return a word for each argument in which the two calls disagree."""
        if self.is_pairwise:
            other = other._replace(op_type=self.op_type, root=self.root)
        words = ("operation", "count", "dtype", "reduction", "root")
        found = [word for word, one, two in zip(words, self, other, strict=True) if one != two]
        return ["operation"] if "operation" in found else found

    def sizes(self, rank: int, ranks: int) -> tuple[int | None, int | None]:
        """Return how many elements this rank gives and gets. None stands for no buffer."""
        one = self.elements
        whole = self.elements * ranks
        is_root = rank == self.root
        return {
            "AllReduce": (one, one),
            "AllGather": (one, whole),
            "ReduceScatter": (whole, one),
            "AlltoAll": (whole, whole),
            "Broadcast": (one, None) if is_root else (None, one),
            "Reduce": (one, one if is_root else None),
            "Send": (one, None),
            "Recv": (None, one),
            "Barrier": (None, None),
        }[self.op_type]


@dataclass(eq=False)
class CollectiveInstance:
    """The nth collective of a communicator, or the nth transfer between two of its ranks."""

    communicator: "Communicator"
    number: int
    ranks: tuple[int, ...]
    """All ranks, or the sender and the receiver."""
    is_pairwise: bool
    calls: dict[int, CollectiveCall] = field(default_factory=dict)
    tasks: dict[int, Task] = field(default_factory=dict)
    arrived: list[int] = field(default_factory=list)
    """The ranks whose task has reached the head of its stream."""
    disagrees: bool = False
    started_ns: int | None = None
    is_over: bool = False
    failure: tuple[int, KernelFault] | None = None
    results: dict[int, list[Array]] | None = None

    @property
    def key(self) -> tuple[int, ...]:
        """The instance's key in `Communicator.instances`."""
        return (self.number, *self.ranks) if self.is_pairwise else (self.number,)

    @property
    def title(self) -> str:
        if self.is_pairwise:
            return f"transfer {self.number} from rank {self.ranks[0]} to {self.ranks[1]} of {self.communicator.name}"
        return f"collective {self.number} of {self.communicator.name}"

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

    @property
    def name(self) -> str:
        return f"communicator {self.id}"

    def add_call(self, rank: int, call: CollectiveCall, task: Task) -> CollectiveInstance:
        """Match a rank's call with those of the other ranks, by its place in their order of calls."""
        pair: tuple[int, ...] = ()
        if call.is_pairwise:
            other = call.root or 0
            pair = (rank, other) if call.op_type == "Send" else (other, rank)
        self.calls_made[rank, *pair] += 1
        number = self.calls_made[rank, *pair]
        instance = self.instances.get((number, *pair))
        if instance is None:
            instance = CollectiveInstance(self, number, pair or tuple(range(self.size)), call.is_pairwise)
            self.instances[instance.key] = instance
        instance.calls[rank] = call
        instance.tasks[rank] = task
        if call.differences(next(iter(instance.calls.values()))):
            instance.disagrees = True
        return instance


class Communicators:
    """The communicators of a cluster."""

    def __init__(self) -> None:
        self.by_id: dict[int, Communicator] = {}
        self.instance_of: dict[Task, CollectiveInstance] = {}
        """The instance of each collective task that has not ended."""

    def joined(self, communicator_id: int, rank: int) -> Communicator:
        """Return the communicator, if the rank has joined it and has not left."""
        found = self.by_id.get(communicator_id)
        if found is None or rank not in found.devices or rank in found.left:
            raise NpuError(Code.INVALID_HANDLE, f"rank {rank}'s communicator {communicator_id} has been destroyed")
        return found
