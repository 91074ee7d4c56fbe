"""Allocations, by id and by address."""

from npudbg.trace.reader.file import TraceFile
from npudbg.trace.rows import LAST_ID, Allocation


class MemoryLookups(TraceFile):
    def allocation(self, allocation_id: int) -> Allocation:
        return self._required(Allocation, "_allocation", allocation_id)

    def allocation_at(self, address: int, time_ns: int) -> Allocation | None:
        """Return the allocation that holds the address at that time."""
        if address > LAST_ID:
            return None
        sql = """SELECT * FROM (SELECT * FROM _allocation INDEXED BY _allocation_by_address
                                WHERE address <= ?1 AND alloc_ns <= ?2 ORDER BY address DESC, alloc_ns DESC LIMIT 64)
                 WHERE ?1 < address + actual_bytes AND coalesce(free_ns >= ?2, 1) LIMIT 1"""
        return self.one(Allocation, sql, address, time_ns)

    def first_allocation_at(self, address: int) -> Allocation | None:
        """Return the earliest allocation that ever held the address."""
        sql = "SELECT * FROM _allocation WHERE address <= ?1 AND ?1 < address + actual_bytes ORDER BY id LIMIT 1"
        return self.one(Allocation, sql, address)
