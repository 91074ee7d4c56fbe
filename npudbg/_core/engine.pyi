from collections.abc import Callable
from enum import IntEnum
from typing import Any, final

from typing_extensions import disjoint_base

from npudbg._core.clocks import Clock
from npudbg._core.records import Recorder
from npudbg._core.traffic import Demand

class Action(IntEnum):
    RUN = 0
    SET = 1
    CLEAR = 2
    WAIT = 3
    TAKE = 4

class Status(IntEnum):
    PENDING = -1
    OK = 0
    FAILED = 1
    DROPPED = 2

@final
class Resource:
    capacity: int
    free: int
    choose: Callable[[list[Task], Task | None], int] | None
    def __new__(cls, capacity: int) -> Resource: ...

@final
class Flag:
    is_set: bool
    set_by: int
    cleared_by: Task | None

@disjoint_base
class Launch:
    id: int
    duration_ns: int
    idle_at: int
    action: Action
    resource: Resource | None
    units: int
    on_start: Any
    on_end: Any
    footprint: Any
    demand: Demand | None
    pace: Callable[[Task, int], int] | None
    resolve: Callable[[Task], Launch] | None
    is_kernel: bool
    is_work: bool
    def __init__(self, action: Action, duration_ns: int, resource: Resource | None = None, units: int = 1) -> None: ...

@disjoint_base
class Waiter: ...

@disjoint_base
class Observer: ...

def stream_lag(seed: int, stream_id: int, latency_ns: int) -> int: ...
def host_slowness(seed: int) -> int: ...

@final
class Task:
    id: int
    position: int
    call_id: int
    stack_id: int
    submit_ns: int
    ready_ns: int
    start_ns: int
    end_ns: int
    cause_id: int
    digest: int
    magnitude: int
    code: int
    status: Status
    timed_out: bool
    stream: Stream
    launch: Launch
    flag: Flag | None
    payload: Any
    numbers: Any
    thread: Any
    execution: Any
    ordinal: int
    cancelled: bool
    def when_over(self, function: Callable[[], object]) -> None: ...
    seen: Clock | None
    def stamp(self) -> Clock | None: ...
    @property
    def hardware_id(self) -> int: ...

@disjoint_base
class Stream:
    id: int
    submitted: int
    finished: int
    reaped: int
    depth: int
    latency_ns: int
    busy_ns: int
    priority: int
    held: bool
    fault: Task | None
    context: Any
    capture: Any
    refusal: tuple[int, str] | None
    seen: Clock | None
    slot: int
    last_id: int
    def stamp(self) -> Clock | None: ...
    def __init__(self, id: int, priority: int, depth: int, latency_ns: int) -> None: ...
    def head(self) -> Task | None: ...
    def tail(self) -> Task | None: ...
    def unfinished(self) -> list[Task]: ...
    def reap(self) -> int: ...

@final
class Engine:
    now_ns: int
    task_count: int
    progress: int
    epoch: int
    ending: Task | None
    observer: Observer | None
    on_fault: Callable[[Task], object] | None
    on_task: Callable[[Task], object] | None
    def __new__(cls, recorder: Recorder | None = None, seed: int = 0) -> Engine: ...
    def next_ns(self) -> int: ...
    def submit(
        self,
        stream: Stream,
        launch: Launch,
        flag: Flag | None = None,
        limit_ns: int = 0,
        call_id: int = ...,
        stack_id: int = ...,
    ) -> Task | None: ...
    def call_at(self, time_ns: int, function: Callable[[], object]) -> None: ...
    def step(self) -> int: ...
    def run_until(self, time_ns: int) -> int: ...
    def run(self) -> None: ...
    def set_flag(self, flag: Flag, task_id: int = ..., seen: Clock | None = None) -> int: ...
    def drop(self, stream: Stream) -> None: ...
    def hold(self, stream: Stream, held: bool) -> None: ...
    def record_head(self, stream: Stream) -> None: ...
