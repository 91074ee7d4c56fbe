"""What a task does: its plan, its operands, and the fault that it may end with."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from npudbg._core.engine import Launch, Task
from npudbg.chips.cost import Cost
from npudbg.chips.workload import WORKSPACE
from npudbg.kernels.effects import Operand, Recipe
from npudbg.kernels.tensors import Array

if TYPE_CHECKING:
    from npudbg.runtime.state.devices import Device, DeviceShare
    from npudbg.runtime.state.objects import Signal

MASK_SUMS = (
    "aten::add",
    "aten::add_",
    "aten::sub",
    "aten::sub_",
    "aten::_to_copy",
    "aten::copy_",
    "npu::npu_top_k_top_p",
    *("aclnnAdd", "aclnnInplaceAdd", "aclnnSub", "aclnnInplaceSub", "aclnnCast", "aclnnInplaceCopy"),
    "Add",
    "Sub",
    "Cast",
)
"""Masks of the lowest finite value are summed and cast with these operators, and are meant to come out as -Inf."""
SCALER = "GradScaler"
"""The `node` of the tasks with which a GradScaler scales a loss."""


@dataclass(frozen=True, eq=False)
class Plan:
    """What tasks compute and what that costs, apart from where their operands lie."""

    id: int
    name: str
    recipe: Recipe
    cost: Cost
    workspace_bytes: int

    @property
    def title(self) -> str:
        return self.recipe.op_type or self.name


class Work(Launch):
    """A launch: a plan on particular operands of one device. An omitted optional input is None."""

    plan: Plan
    share: DeviceShare
    device: Device
    inputs: Sequence[Operand | None] = ()
    outputs: Sequence[Operand] = ()
    checked_at = -1
    """The engine's epoch when its addresses were last found mapped."""
    injected: str | None = None
    """The `--inject` spec that makes it fail."""
    change_outputs: Callable[[Task, list[Array]], None] | None = None
    """Alters what the recipe gave. Such outputs are recorded as data."""
    views: list[Array | None] | None = None
    """Arrays over its inputs and then its outputs, where those are on the device or constant."""
    signal: Signal | None = None
    node: str | None = None
    forward_stack_id: int | None = None
    on_submit: Callable[[Task], None] | None = None

    @property
    def operands(self) -> tuple[Operand | None, ...]:
        """The inputs and then the outputs. An operand's position is its index here."""
        return *self.inputs, *self.outputs

    @property
    def workspace(self) -> Operand | None:
        """The workspace that the program has given it, which is its last output."""
        return self.outputs[-1] if self.outputs and self.outputs[-1].spec.format == WORKSPACE else None

    def is_output(self, position: int) -> bool:
        return position >= len(self.inputs)

    def operand_name(self, position: int) -> str:
        return f"out{position - len(self.inputs)}" if self.is_output(position) else f"in{position}"

    def has_overwritten(self, operand: Operand | None) -> bool:
        """Whether an input's old values are gone when the task is judged, as a framework's operator worked in place."""
        is_computed_in_place = self.share.has_framework and self.plan.recipe.foreign is not None
        return is_computed_in_place and any(operand and operand.address == one.address for one in self.outputs)

    def surviving_inputs(self, inputs: Sequence[Array | None]) -> list[Array | None]:
        """Return those arrays of its inputs that a framework's operator has not overwritten by working in place."""
        written = {operand.address for operand in self.outputs}
        pairs = zip(self.inputs, inputs, strict=True)
        return [array for operand, array in pairs if operand and operand.address not in written]


def work_of(task: Task) -> Work:
    return task.launch  # type: ignore[return-value]


@dataclass
class Fault:
    """A task's failure, as its row in the trace has it."""

    id: int
    task: Task
    message: str
    details: dict[str, object]
    called_back: bool
    """Whether the program's exception callback hears of it."""


class FaultLog:
    """The faults of one process."""

    def __init__(self) -> None:
        self.unreported: dict[int, list[Fault]] = {}
        """The faults whose code no call has returned yet, by the id of their stream."""
        self.failed_tasks: dict[tuple[int, int | None, int], Task] = {}
        """The latest failed task for each device, stream number and hardware id."""
