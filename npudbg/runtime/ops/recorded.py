"""The two marks that make a function part of what a trace records and a replay repeats."""

from collections.abc import Callable, Hashable
from functools import wraps
from typing import Any, Concatenate, ParamSpec, TypeVar, cast

from npudbg.runtime.state.host_memory import Place
from npudbg.runtime.state.process import HostThread
from npudbg.runtime.state.remote import Remote, at_home_of

P = ParamSpec("P")
R = TypeVar("R")
Operation = Callable[Concatenate[HostThread, P], R]

COMPOUND = "compound"
"""The stored name of a call that is made of several operations. Its arguments are their ids."""
NO_OPERATION = -1
"""The `operation_id` of a call that has asked nothing of the runtime."""
REGISTERED: dict[str, Callable[..., Any]] = {}
"""The operations of the modules imported so far, by stored name. `catalog.OPERATIONS` has all."""


def note_operation(me: HostThread, name: str, arguments: tuple[Hashable, ...]) -> None:
    """Record that the thread's current call runs this operation."""
    operation_id = me.cluster.recording.operation(name, arguments)
    if me.steps is None:
        me.call.operation_id = operation_id
    else:
        me.steps.append(operation_id)


def operation(name: str) -> Callable[[Operation[P, R]], Operation[P, R]]:
    """Mark a function that a front end calls to change the state or to ask about it.

    A call's row names the first operation that it ran, with the arguments: plain values and places.
    Stored traces hold `name` and the order of the arguments, so neither may ever change.
    """

    def register(body: Operation[P, R]) -> Operation[P, R]:
        run: Callable[..., R] = body

        @wraps(body)
        def noted(me: HostThread, *arguments: Any) -> R:
            if type(me) is Remote:  # type: ignore[comparison-overlap]
                return cast(R, at_home_of(me, noted, me, *arguments))
            steps = me.steps
            if me.call.operation_id == NO_OPERATION or steps is not None:
                note_operation(
                    me, name, tuple([one.portable() if isinstance(one, Place) else one for one in arguments])
                )
            me.steps = None  # The operations that this one calls are part of it, and no steps of their own.
            try:
                return run(me, *arguments)
            finally:
                me.steps = steps

        REGISTERED[name] = noted
        return cast("Operation[P, R]", noted)

    return register


def compound(body: Operation[P, R]) -> Operation[P, R]:
    """Mark a function that is made of operations. Its call's row lists them, so a replay needs only those."""
    run: Callable[..., R] = body

    @wraps(body)
    def listed(me: HostThread, *arguments: Any) -> R:
        if me.steps is not None:
            return run(me, *arguments)
        steps = me.steps = []
        me.call.operation_id = 0
        try:
            return run(me, *arguments)
        finally:
            me.steps = None
            if steps and me.call.operation_id == NO_OPERATION:  # Its last step was a poll that found nothing.
                steps.pop()
            me.call.operation_id = me.cluster.recording.operation(COMPOUND, tuple(steps)) if steps else NO_OPERATION

    return cast("Operation[P, R]", listed)
