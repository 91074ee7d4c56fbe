"""What decides which lanes a timeline has."""

from npudbg.trace.reader import Trace


def devices_with_whole_collectives(trace: Trace) -> list[int]:
    """Return the devices of an import whose tasks are only the pieces of its collectives."""
    sql = "SELECT DISTINCT device FROM _collective WHERE NOT EXISTS (SELECT 1 FROM _plan WHERE kind = 'collective')"
    return trace.all(int, sql)


def devices_with_pools(trace: Trace) -> list[int]:
    return trace.all(int, "SELECT DISTINCT device FROM _pool WHERE device NOT NULL")
