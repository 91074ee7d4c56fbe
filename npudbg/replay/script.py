"""The calls that a replay makes."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

from npudbg.analysis.work import frozen
from npudbg.replay import older_rules
from npudbg.trace.queries import replay as queries
from npudbg.trace.reader import Trace
from npudbg.trace.rows import LAST_ID, Call

Operation = tuple[str, tuple[Any, ...]]
"""A stored name and its arguments. A call that asked nothing of the runtime has an empty name."""
_MOST_CACHED = 20_000


@dataclass(frozen=True)
class Script:
    calls: Callable[[], Iterator[Call]]
    """Gives the calls in the order of their ids. They are read from the trace as they are needed."""
    last_calls: dict[int, int]
    """The id of each thread's last call."""
    operation: Callable[[int | None], Operation]
    holds: list[Any]
    """When the person debugging held a stream or let it go."""
    skipped: frozenset[int] = frozenset()
    """Calls that are left out, but that took a handle which later calls count on."""
    has_recorded_times: bool = True

    @classmethod
    def of(cls, trace: Trace, until_ns: int = LAST_ID) -> "Script":
        """Return the script of the calls that started by this time."""
        has_older_rules = older_rules.has_older_rules(trace)

        @lru_cache(_MOST_CACHED)
        def operation(operation_id: int | None) -> Operation:
            name, text = queries.operation(trace, operation_id) or ("", "[]")
            arguments = frozen(trace.parse(text))
            return name, older_rules.with_older_meaning(name, arguments) if has_older_rules else arguments

        holds = trace.parse(trace.meta.get("holds", "[]"))
        return cls(partial(queries.calls, trace, until_ns), queries.last_calls(trace, until_ns), operation, holds)

    def with_only(self, calls: list[Call]) -> "Script":
        return replace(self, calls=partial(iter, calls), last_calls={call.thread_id: call.id for call in calls})


def is_place(argument: object) -> bool:
    """Return whether a stored argument is a place: the name of a memory space, and an address."""
    return isinstance(argument, tuple) and len(argument) == 2 and isinstance(argument[0], str)
