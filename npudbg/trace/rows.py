"""The values that the reader hands out. They are frozen, so any thread may keep them."""

import re
from collections.abc import Callable, Sequence
from enum import IntEnum
from itertools import takewhile
from typing import Any, NamedTuple

REQUESTS_THREAD = "(requests)"
"""The thread whose spans are a server's requests."""
FIRST_PROCESS = 1
"""The id of the process that every trace has. In a recorded run, it is the program itself."""
WORK_KINDS = ("kernel", "copy", "memset", "collective")
"""The kinds of tasks that keep a stream busy. The others only order them."""
_STATUS = {0: "ok", 1: "failed", 2: "dropped"}


class Moment(NamedTuple):
    """A place in the order of effects: after every task that ends earlier, or then with no higher id."""

    time_ns: int
    task_id: int


FIRST_NONFINITE = 0x7FF << 52
"""The bits of infinity: the magnitude that marks a task in which NaN or Inf first appears."""
LAST_ID = (1 << 62) - 1
START = Moment(-1, 0)
END = Moment(LAST_ID, LAST_ID)


class Task(NamedTuple):
    id: int
    stream_id: int
    launch_id: int
    call_id: int | None
    stack_id: int | None
    position: int
    submit_ns: int
    ready_ns: int | None
    start_ns: int | None
    end_ns: int | None
    busy_ns: int | None
    status_number: int | None
    cause_id: int | None
    digest: int | None
    magnitude: int | None
    hardware_id: int | None
    span_id: int | None

    @property
    def status(self) -> str:
        return "pending" if self.status_number is None else _STATUS.get(self.status_number, "pending")

    @property
    def moment(self) -> Moment:
        """Just after it; the end of time while it is pending."""
        return END if self.end_ns is None else Moment(self.end_ns, self.id)

    @property
    def moment_before(self) -> Moment:
        return END if self.end_ns is None else Moment(self.end_ns, self.id - 1)

    @property
    def duration_ns(self) -> int | None:
        return None if self.end_ns is None or self.start_ns is None else self.end_ns - self.start_ns


class Plan(NamedTuple):
    id: int
    kind: str
    name: str
    op_type: str | None
    attrs: dict[str, Any]
    resource: str | None
    units: int
    base_ns: int
    workspace_bytes: int
    saturates: bool

    @property
    def title(self) -> str:
        return self.op_type or self.name


class Operand(NamedTuple):
    is_output: bool
    slot: int
    dtype: str
    shape: tuple[int, ...]
    format: str
    space: str
    address: int | None
    size_bytes: int
    pitch: int | None
    blob_id: int | None
    strides: tuple[int, ...] | None = None

    @property
    def name(self) -> str:
        return f"{'out' if self.is_output else 'in'}{self.slot}"


class Launch(NamedTuple):
    id: int
    plan: Plan
    signal_id: int | None
    operands: tuple[Operand, ...]
    node: str | None = None
    forward_stack_id: int | None = None


class Execution(NamedTuple):
    call_id: int
    model: str
    number: int
    stream_id: int
    start_ns: int | None
    end_ns: int | None
    failed_task_id: int | None

    @property
    def title(self) -> str:
        return f"{self.model} #{self.number}"


class Stream(NamedTuple):
    id: int
    device: int
    number: int | None
    context_id: int
    thread_id: int | None
    is_default: bool
    priority: int
    stack_id: int | None
    created_ns: int
    destroyed_ns: int | None
    process_id: int = FIRST_PROCESS


class Signal(NamedTuple):
    id: int
    name: str
    flavour: str
    device: int
    context_id: int
    stack_id: int | None
    created_ns: int
    destroyed_ns: int | None


class Thread(NamedTuple):
    id: int
    name: str
    start_ns: int
    process_id: int = FIRST_PROCESS


class Call(NamedTuple):
    id: int
    thread_id: int
    name_id: int
    start_ns: int
    end_ns: int | None
    result: int | None
    stack_id: int | None
    operation_id: int | None
    repeats: int


class Span(NamedTuple):
    id: int
    kind: str
    name: str
    thread_id: int
    depth: int
    start_ns: int
    end_ns: int | None
    stack_id: int | None


class Frame(NamedTuple):
    file: str
    line: int
    function: str

    @property
    def site(self) -> str:
        return f"{self.file.rpartition('/')[2]}:{self.line}"


class MemoryAction(IntEnum):
    ALLOC, FREE, RESERVE, RELEASE, OOM, DEFER = range(6)


class Allocation(NamedTuple):
    id: int
    device: int | None
    pool: str
    address: int
    size_bytes: int
    actual_bytes: int
    context_id: int | None
    purpose: str
    alloc_ns: int
    alloc_stack_id: int | None
    free_ns: int | None
    free_stack_id: int | None
    alloc_call_id: int
    free_call_id: int | None
    stream: int | None
    name: str | None


class Error(NamedTuple):
    id: int
    time_ns: int | None
    """None for a fault that a log or a dump tells of."""
    code: int | None
    task_id: int | None
    """None for a failed allocation, and for a logged fault with no dump."""
    message: str
    details: str
    report_call_id: int | None
    device: int | None


class Site(NamedTuple):
    """A place that a finding involves: a task, or something that the host did at a time."""

    role: str
    stack_id: int | None
    text: str
    task_id: int | None = None
    thread_id: int | None = None
    time_ns: int | None = None


class Finding(NamedTuple):
    id: int
    kind: str
    severity: str
    summary: str
    advice: str
    time_ns: int
    stack_id: int | None
    repeats: int


def is_installed(frame: Frame) -> bool:
    return bool(re.search(r"-packages/(?!npudbg/)|/lib/python3[.\d]*/(?!site-)|^(torch\w*/|<)", frame.file))


def telling_depth(frames: Sequence[Frame], is_helper: Callable[[Frame], bool]) -> int:
    """The innermost frame that is in no installed package and is no helper: a line that several others reach.

    What a helper calls in its own file is a helper too, unless that file is the program.
    """
    own = [depth for depth, frame in enumerate(frames) if not is_installed(frame)]
    if not own or own[0]:
        return own[0] if own else 0
    in_kit = len(list(takewhile(lambda frame: frame.file == frames[0].file != frames[own[-1]].file, frames)))
    start = max((depth for depth in range(in_kit) if is_helper(frames[depth])), default=0)
    return next((depth for depth in own[start:] if not is_helper(frames[depth])), 0)


def site_text(frames: Sequence[Frame], depth: int, with_caller: bool) -> str:
    """`kit.py:12 from main.py:40` at depth 0, if the caller is in another file or is asked for."""
    if not frames:
        return "an unknown line"
    outer = [frame for frame in frames[1:] if not is_installed(frame) and frame[:2] != frames[0][:2]]
    caller = next(
        (frame for frame in outer if frame.file != frames[0].file), outer[0] if outer and with_caller else None
    )
    return frames[depth].site + (f" from {caller.site}" if caller and depth == 0 else "")
