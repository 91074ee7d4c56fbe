"""What is needed to say which operator or module a block of memory belongs to."""

import json

from npudbg.trace.columns import Numbers, columns_of, table
from npudbg.trace.reader import Trace


def allocation_names(trace: Trace, allocation_ids: list[int]) -> dict[int, str]:
    """Return the names that a program gave to allocations. In a profile they name the operator that allocated."""
    sql = "SELECT id, name FROM _allocation WHERE id IN (SELECT value FROM json_each(?)) AND name NOT NULL"
    return dict(trace.rows(sql, (json.dumps(allocation_ids),)))


def operand_addresses(trace: Trace) -> Numbers:
    """Return three columns for the operands in device memory, by address: that, the launch, and 1 for a kernel."""
    sql = """SELECT o.address, o.launch_id, p.kind = 'kernel' FROM _operand o
             JOIN _launch l ON l.id = o.launch_id JOIN _plan p ON p.id = l.plan_id
             WHERE o.space = 'device' AND o.address NOT NULL ORDER BY 1"""
    return table(trace, sql, 3)


def submissions(trace: Trace) -> Numbers:
    """Return three columns for all tasks: the id, the launch and the time of submission."""
    return columns_of(trace, "_task", ("id", "launch_id", "submit_ns"))
