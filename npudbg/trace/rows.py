"""The values that the reader hands out. They are frozen, so any thread may keep them.

Most are the rows of a table in schema.sql, which explains their fields.
"""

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
_IN_PACKAGE = r"-packages/(?!npudbg/)"
_IN_STANDARD_LIBRARY = r"/lib/python3[.\d]*/(?!site-)"
_NOT_A_FILE_OF_THE_USER = r"^(torch\w*/|<)"  # Profiles shorten PyTorch's paths, and Python writes `<frozen os>`.
_INSTALLED = re.compile(f"{_IN_PACKAGE}|{_IN_STANDARD_LIBRARY}|{_NOT_A_FILE_OF_THE_USER}")


class Moment(NamedTuple):
    """A place in the order of effects. It is after each task that ends earlier, or at that time with no higher id."""

    time_ns: int
    task_id: int


FIRST_NONFINITE = 0x7FF << 52
"""The bits of infinity: the magnitude that marks a task in which NaN or Inf first appears."""
LAST_ID = (1 << 62) - 1
"""A number beyond every id and every time."""
START = Moment(-1, 0)
END = Moment(LAST_ID, LAST_ID)


class Task(NamedTuple):
    """One piece of work on a stream."""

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
        """The moment just after the task, or END while it is pending."""
        return END if self.end_ns is None else Moment(self.end_ns, self.id)

    @property
    def moment_before(self) -> Moment:
        """The moment just before the task takes effect, or END while it is pending."""
        return END if self.end_ns is None else Moment(self.end_ns, self.id - 1)

    @property
    def duration_ns(self) -> int | None:
        return None if self.end_ns is None or self.start_ns is None else self.end_ns - self.start_ns


def collective_type(name: str) -> str:
    """Return the type of a card's collective, which is its name without the scope, the group and the numbers."""
    of_mindspore = re.search(r"(\w+)-op\d+(_\d+)*$", name)
    return of_mindspore[1] if of_mindspore else re.sub(r"(?<=_)_\d+_\d+(_\d+)?$", "", name)


class Plan(NamedTuple):
    """What a task does and what that costs, apart from where its operands are."""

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
        if self.op_type is None and self.kind == "collective":
            return collective_type(self.name)
        return self.op_type or self.name


class Operand(NamedTuple):
    """An input or an output of a launch."""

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
    """A plan on particular operands, or on an event or a notify. Many tasks may share one launch."""

    id: int
    plan: Plan
    signal_id: int | None
    operands: tuple[Operand, ...]
    node: str | None = None
    forward_stack_id: int | None = None


class Execution(NamedTuple):
    """One run of a model or of a captured graph."""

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
    """One lifetime of a stream. The hidden stream of a thread's synchronous copies has no `number`."""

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
    """An event or a notify."""

    id: int
    name: str
    flavour: str
    device: int
    context_id: int
    stack_id: int | None
    created_ns: int
    destroyed_ns: int | None


class Process(NamedTuple):
    id: int
    rank: int | None = None
    command: str | None = None
    exit_code: int | None = None
    start_ns: int | None = None
    end_ns: int | None = None
    ending: str | None = None
    """How it ended, in words that follow its title."""

    @property
    def title(self) -> str:
        return f"process {self.id}" if self.rank is None else f"rank {self.rank}"

    @property
    def tag(self) -> str:
        """The title for a narrow place."""
        return f"p{self.id}" if self.rank is None else f"r{self.rank}"


class Thread(NamedTuple):
    id: int
    name: str
    start_ns: int
    process_id: int = FIRST_PROCESS


class Call(NamedTuple):
    """A call that the program made to the runtime."""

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
    """A named stretch of time on a host thread."""

    id: int
    kind: str
    name: str
    thread_id: int
    depth: int
    start_ns: int
    end_ns: int | None
    stack_id: int | None


HOW_TO_GET_LINES = "For files and lines in place of offsets, build with -g, or with CC=npudbg-cc and CXX=npudbg-c++."
_NATIVE_SOURCE = re.compile(r"\.(c|cc|cpp|cxx|c\+\+|h|hh|hpp|hxx|inc|inl|asc|cce)$", re.IGNORECASE)


def is_native_source(file: str) -> bool:
    return bool(_NATIVE_SOURCE.search(file))


class Frame(NamedTuple):
    file: str
    line: int
    function: str

    @property
    def has_only_offset(self) -> bool:
        """Whether it is of native code that was built without lines. Its function then reads like `main+0x4f`."""
        return not self.line and "+0x" in self.function

    @property
    def site(self) -> str:
        return self.function if self.has_only_offset else f"{self.file.rpartition('/')[2]}:{self.line}"

    @property
    def title(self) -> str:
        """The site with its function, or with its binary if that is all there is."""
        return f"{self.site} in {self.file.rpartition('/')[2] if self.has_only_offset else self.function}"

    def as_json(self) -> dict[str, object]:
        return self._asdict() | {"line": None if self.has_only_offset else self.line}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Frame":
        return cls(fields["file"], fields["line"] or 0, fields["function"])


class MemoryAction(IntEnum):
    """What a memory event is. The numbers are stored."""

    ALLOC = 0
    FREE = 1
    RESERVE = 2
    """The pool takes a range from the device."""
    RELEASE = 3
    """The pool gives a range back."""
    OOM = 4
    DEFER = 5
    """The program frees a block that another stream still uses. Its FREE comes later."""


class Allocation(NamedTuple):
    """One lifetime of a buffer."""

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
    """A device fault, a failed allocation, or a fault that a log or a dump tells of."""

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
    """A bug that a check found. `repeats` counts how often it happened at the same sites."""

    id: int
    kind: str
    severity: str
    summary: str
    advice: str
    time_ns: int
    stack_id: int | None
    repeats: int


def is_installed(frame: Frame) -> bool:
    """Return whether a frame is in Python's own library or in an installed package, and so not in the user's code."""
    return bool(_INSTALLED.search(frame.file))


def telling_depth(frames: Sequence[Frame], is_helper: Callable[[Frame], bool]) -> int:
    """Return the depth of the frame that best tells the user where something happened.

    That is the innermost frame of the user's own code that is no helper. A helper is a line that several others call.
    Whatever a helper calls in its own file is a helper too, unless that file is the program itself.
    """
    own_depths = [depth for depth, frame in enumerate(frames) if not is_installed(frame)]
    if not own_depths:
        return 0
    if own_depths[0] > 0:  # A library made the call, so the user's line that called the library tells enough.
        return own_depths[0]
    outermost_helper = 0
    if frames[0].file != frames[own_depths[-1]].file:
        for depth, frame in enumerate(takewhile(lambda frame: frame.file == frames[0].file, frames)):
            if is_helper(frame):
                outermost_helper = depth
    return next((depth for depth in own_depths[outermost_helper:] if not is_helper(frames[depth])), 0)


def site_text(frames: Sequence[Frame], depth: int, with_caller: bool) -> str:
    """Return the file and line of the frame at this depth.

    The innermost frame also gets its nearest caller in another file, as in `kit.py:12 from main.py:40`. If it has none
    and `with_caller` is true, a caller in the same file will do.
    """
    if not frames:
        return "an unknown line"
    frame = frames[depth]
    if depth > 0:
        return frame.site
    callers = [
        other for other in frames if not is_installed(other) and (other.file, other.site) != (frame.file, frame.site)
    ]
    shown = [caller for caller in callers if caller.file != frame.file] or (callers if with_caller else [])
    return f"{frame.site} from {shown[0].site}" if shown else frame.site
