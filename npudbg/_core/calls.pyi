from collections.abc import Callable
from enum import IntEnum
from typing import Any, final

from typing_extensions import disjoint_base

from npudbg._core.engine import Engine, Flag, Launch, Stream, Task
from npudbg._core.host import Host, Thread
from npudbg._core.records import Recorder
from npudbg._core.stacks import Stacks

@final
class Call:
    id: int
    name_id: int
    start_ns: int
    stack_id: int
    operation_id: int
    repeats: int
    submitted: int
    after: Callable[[], object] | None
    idle: bool

@disjoint_base
class Gate(Host):
    process: Any
    describe: Callable[[str, str], tuple[int, int]]
    on_error: Callable[[Any, Any], object]
    on_submit: Callable[[Any, Any, Flag | None], tuple[Launch, Flag | None]] | None
    call_count: int
    kernel_count: int
    stacks: Stacks
    def __init__(
        self, engine: Engine, recorder: Recorder | None, stacks: Stacks, failure_type: type[Exception]
    ) -> None: ...
    def begin(self, me: Thread, name_id: int, cost_ns: int, stack_id: int) -> Call: ...
    def end(self, me: Thread, call: Call, result: int) -> int: ...
    def write_open_calls(self) -> None: ...
    def submit(
        self, me: Thread, stream: Stream, launch: Launch, flag: Flag | None = None, limit_ns: int = 0
    ) -> Task: ...

DECLARED: dict[tuple[str, str], list[Entry]]

def activate(gate: object) -> None: ...
def active_link() -> Any: ...
def active_gate() -> Gate | None: ...
def when_inactive(start: Callable[[str], Gate]) -> None: ...

class Style(IntEnum):
    RAISES = 0
    CODE = 1
    VALUE = 2
    VALUES_AND_CODE = 3

@disjoint_base
class Entry:
    name: str
    cost: str
    signature: str | None
    body: Callable[..., Any]
    fallback: object
    origin: tuple[str, str, int] | None
    style: Style
    made_by: Callable[[], Entry] | None
    in_program: bool
    def __init__(
        self,
        name: str,
        body: Callable[..., Any],
        cost: str,
        style: Style = ...,
        signature: str | None = None,
        fallback: object = None,
    ) -> None: ...
    def __call__(self, *arguments: object, **keywords: object) -> Any: ...
    def call_for_client(self, stack_id: int, arguments: tuple[object, ...]) -> Any: ...

@disjoint_base
class LaunchEntry(Entry):
    cache: dict[object, object]
