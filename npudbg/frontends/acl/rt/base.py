"""The table of `acl.rt`, and the adapters with which its calls are declared."""

from typing import Any

from npudbg.frontends.acl.table import Body, Table
from npudbg.frontends.native import headers
from npudbg.runtime.state.process import HostThread


def with_last(body: Body, *last: object) -> Body:
    """Return the operation with its last arguments fixed."""
    return lambda me, *first: body(me, *first, *last)


def located(body: Body, *positions: int) -> Body:
    """Return the operation for raw pointers at these positions."""

    def translated(me: HostThread, *arguments: Any) -> object:
        return body(me, *[me.process.locate(a) if i in positions else a for i, a in enumerate(arguments)])

    return translated


def answering(body: Body, when_done: int, otherwise: int) -> Body:
    """Return the poll with the numbers that this call has for its two answers."""
    return lambda me, handle: when_done if body(me, handle) else otherwise


RT = Table("acl.rt", headers.RT)
