"""The calls that a replay makes."""

from dataclasses import dataclass
from typing import Any

from npudbg.analysis.work import frozen
from npudbg.replay import older_rules
from npudbg.trace.queries import replay as queries
from npudbg.trace.reader import Trace
from npudbg.trace.rows import Call

Operation = tuple[str, tuple[Any, ...]]
"""A stored name and its arguments. A call that asked nothing of the runtime has an empty name."""


@dataclass
class Script:
    calls: list[Call]
    operations: dict[int, Operation]
    holds: list[Any]
    """When the person debugging held a stream or let it go."""
    skipped: frozenset[int] = frozenset()
    """Calls that are left out, but that took a handle which later calls count on."""

    @classmethod
    def of(cls, trace: Trace) -> "Script":
        operations = {row_id: (name, frozen(trace.parse(text))) for row_id, name, text in queries.operations(trace)}
        if older_rules.has_older_rules(trace):
            for row_id, (name, arguments) in operations.items():
                operations[row_id] = name, older_rules.with_older_meaning(name, arguments)
        return cls(queries.calls(trace), operations, trace.parse(trace.meta.get("holds", "[]")))

    def operation(self, call: Call) -> Operation:
        return self.operations.get(call.operation_id or 0, ("", ()))


def is_place(argument: object) -> bool:
    """Return whether a stored argument is a place: the name of a memory space, and an address."""
    return isinstance(argument, tuple) and len(argument) == 2 and isinstance(argument[0], str)
