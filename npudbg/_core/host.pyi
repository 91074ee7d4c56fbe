from collections.abc import Callable
from enum import IntEnum
from typing import Any

from typing_extensions import disjoint_base

from npudbg._core.clocks import Clock
from npudbg._core.engine import Engine, Task, Waiter

class State(IntEnum):
    READY = 0
    BLOCKED = 1
    AWAY = 2
    DONE = 3

class Closed(SystemExit): ...

@disjoint_base
class Process:
    kernel_limit_ns: int
    deferred: list[Callable[[], object]]

@disjoint_base
class Thread(Waiter):
    id: int
    process: Any
    clock_ns: int
    ident: int
    state: State
    waits_for: object
    depth: int
    context: Any
    call: Any
    signals: list[Callable[[], object]]
    for_program: list[Callable[[], object]] | None
    adopted: bool
    task_count: int
    idling: bool
    waits_for_ever: bool
    skipped_ns: int
    seen: Clock | None
    def learn(self, more: Clock | None) -> int: ...
    def __init__(self, host: Host, process: Process, id: int, clock_ns: int) -> None: ...
    def wake_now(self) -> None: ...

@disjoint_base
class Host:
    engine: Engine
    threads: list[Thread]
    holder: Thread | None
    on_adopt: Callable[[], Thread]
    on_away: Callable[[Any], object]
    on_stuck: Callable[[], bool]
    before_runtime: Callable[[], object] | None
    before_program: Callable[[Any], object] | None
    lock_orders_threads: Callable[[], bool]
    on_return: Callable[[Any], object]
    may_leap: Callable[[], bool]
    closed: bool
    is_shared: bool
    is_unsettled: bool
    stepping: bool
    turns: int
    def __init__(self, engine: Engine) -> None: ...
    def bind(self, me: Thread) -> None: ...
    def unbind(self, me: Thread) -> None: ...
    def current(self, adopt: bool = True) -> Any: ...
    def enter(self, me: Thread, cost_ns: int) -> int: ...
    def leave(self, me: Thread) -> int: ...
    def spend(self, me: Thread, cost_ns: int) -> None: ...
    def wait(
        self, me: Thread, what: object, deadline_ns: int = -1, paced: bool = False, idle: bool = False
    ) -> bool: ...
    def wait_task(self, me: Thread, task: Task, deadline_ns: int = -1) -> bool: ...
    def wait_any(self, me: Thread, tasks: list[Task]) -> None: ...
    def has_away_thread(self) -> bool: ...
    def miss(self, me: Thread) -> int: ...
    def give_way(self, me: Thread) -> None: ...
    def finish(self, me: Thread) -> None: ...
    def send_away(self, thread: Thread) -> bool: ...
    def recall(self, thread: Thread) -> None: ...
    def settle(self) -> None: ...
