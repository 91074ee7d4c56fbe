"""Shadow state by byte range: whose memory it is, whether it was written, and its latest accesses.

Cells partition the address space. Each keeps the accesses that no later one stands for: a write replaces all
that it is ordered after, and a read replaces such reads. So an access is found racing exactly when some earlier
conflicting one is not ordered before it.
"""

cimport cython
from cpython.ref cimport Py_DECREF, Py_INCREF, PyObject
from libc.stdint cimport int64_t, uint64_t
from libc.stdlib cimport calloc, free, malloc, realloc

from npudbg._core.blocks cimport Block, first_from, insert, remove
from npudbg._core.clocks cimport Clock
from npudbg._core.engine cimport DROPPED, Observer, Task

cdef uint64_t TOP = 1ULL << 63

ctypedef struct Access:
    PyObject *who
    int64_t tick
    int slot
    bint write

ctypedef struct Cell:
    Block node  # In a treap by its address, which is where the cell stops, and in a list.
    uint64_t start, owner_start, owner_stop
    int64_t born
    bint written
    int count, room
    Access *accesses

ctypedef struct Use:
    uint64_t start, width, pitch, rows
    bint write
    int operand


@cython.final
cdef class Footprint:
    """The bytes of a launch, inputs first. Each use is (operand, is a write, start, width, pitch, rows)."""

    cdef Use *uses
    cdef int count

    def __cinit__(self, list uses not None):
        self.uses = <Use *>malloc((len(uses) + 1) * sizeof(Use))
        if self.uses == NULL:
            raise MemoryError
        for operand, write, start, width, pitch, rows in uses:
            if width > 0 and rows > 0 and start + (rows - 1) * pitch + width < TOP:
                self.uses[self.count] = Use(start, width, pitch, rows, write, operand)
                self.count += 1

    def __dealloc__(self):
        free(self.uses)


cdef inline Cell *above(Cell *cell) noexcept:
    return <Cell *>cell.node.higher


cdef int append(Cell *cell, Access access) except -1:
    cdef Access *grown
    if cell.count == cell.room:
        grown = <Access *>realloc(cell.accesses, (2 * cell.room + 2) * sizeof(Access))
        if grown == NULL:
            raise MemoryError
        cell.accesses, cell.room = grown, 2 * cell.room + 2
    Py_INCREF(<object>access.who)
    cell.accesses[cell.count] = access
    cell.count += 1
    return 0


cdef void forget(Cell *cell) noexcept:
    while cell.count:
        cell.count -= 1
        Py_DECREF(<object>cell.accesses[cell.count].who)


cdef void destroy(Cell *cell) noexcept:
    forget(cell)
    free(cell.accesses)
    free(cell)


cdef bint alike(Cell *a, Cell *b) noexcept:
    cdef int i
    if a.count != b.count or a.written != b.written or a.born != b.born:
        return False
    if a.owner_start != b.owner_start or a.owner_stop != b.owner_stop:
        return False
    for i in range(a.count):
        if a.accesses[i].who != b.accesses[i].who or a.accesses[i].write != b.accesses[i].write:
            return False
    return True


@cython.final
cdef class Shadow(Observer):
    """Hooks, which hear only of what may be wrong:

    - `on_race(earlier, it wrote, later, it writes, start, stop)`;
    - `on_stray(task, operand, start, stop)`, for a range that is not inside one allocation older than the task.
      It returns how far the range counts as an access;
    - `on_unwritten(task, operand, first such address, such bytes)`, for a read of bytes that nothing wrote.
    """

    cdef public object on_race, on_stray, on_unwritten
    cdef Block *root
    cdef Cell *lowest
    cdef list races
    cdef uint64_t unwritten_bytes, unwritten_at

    def __cinit__(self):
        self.races = []
        self.lowest = <Cell *>calloc(1, sizeof(Cell))
        if self.lowest == NULL:
            raise MemoryError
        self.lowest.node.address = TOP
        insert(&self.root, &self.lowest.node)

    def __dealloc__(self):
        cdef Cell *cell
        while self.lowest != NULL:
            cell, self.lowest = self.lowest, above(self.lowest)
            destroy(cell)

    cdef inline Cell *_at(self, uint64_t address) noexcept:
        return <Cell *>first_from(self.root, 0, 0, min(address, TOP - 1) + 1)

    cdef Cell *_cut(self, Cell *cell, uint64_t address) except NULL:
        """Split the cell there, and return the part below. The cell itself keeps the part above."""
        cdef Cell *low = <Cell *>malloc(sizeof(Cell))
        cdef int i
        if low == NULL:
            raise MemoryError
        low[0] = cell[0]
        low.count, low.room, low.accesses = 0, 0, NULL
        low.node.address = cell.start = address
        low.node.higher, cell.node.lower = &cell.node, &low.node
        if low.node.lower == NULL:
            self.lowest = low
        else:
            low.node.lower.higher = &low.node
        insert(&self.root, &low.node)
        for i in range(cell.count):
            append(low, cell.accesses[i])
        return low

    cdef inline Cell *_from(self, Cell *cell, uint64_t start, uint64_t stop) except? NULL:
        """The part of the cell that lies in the range; NULL once it is past it."""
        if cell == NULL or cell.start >= stop or start >= stop:
            return NULL
        if cell.start < start:
            self._cut(cell, start)
        return self._cut(cell, stop) if cell.node.address > stop else cell

    cdef void _merge_down(self, Cell *cell) noexcept:
        cdef Cell *low = NULL if cell == NULL else <Cell *>cell.node.lower
        if low != NULL and alike(low, cell):
            remove(&self.root, &low.node)
            cell.start, cell.node.lower = low.start, low.node.lower
            if low.node.lower == NULL:
                self.lowest = cell
            else:
                low.node.lower.higher = &cell.node
            destroy(low)

    cdef int _access(
        self, Cell *cell, uint64_t start, uint64_t stop, Access new, Clock seen, int64_t submitted,
    ) except -1:
        """Whether bytes are written is judged only for allocations that are older than the access."""
        cdef int i, kept
        cdef Access old
        cdef bint ordered
        cell = self._from(cell, start, stop)
        while cell != NULL:
            kept = 0
            for i in range(cell.count):
                old = cell.accesses[i]
                ordered = old.slot == new.slot or seen.covers(old.slot, old.tick)
                if ordered and (new.write or not old.write):
                    Py_DECREF(<object>old.who)
                    continue
                if not ordered and (new.write or old.write):
                    self.races.append((<object>old.who, old.write, new.write, cell.start, cell.node.address))
                cell.accesses[kept] = old
                kept += 1
            cell.count = kept
            append(cell, new)
            if not cell.written and cell.owner_stop and submitted > cell.born:
                if new.write:
                    cell.written = True
                else:
                    self.unwritten_at = self.unwritten_at if self.unwritten_bytes else cell.start
                    self.unwritten_bytes += cell.node.address - cell.start
            if cell.start > start:
                self._merge_down(cell)
            cell = self._from(above(cell), start, stop)
        return 0

    cdef int _report(self, object later) except -1:
        """Each earlier access once, with the first run of bytes that the two share."""
        cdef dict spans = {}
        for earlier, wrote, writes, start, stop in self.races:
            span = spans.setdefault(earlier, [wrote, writes, start, stop])
            if span[3] == start and span[:2] == [wrote, writes]:
                span[3] = stop
        self.races = []
        for earlier, (wrote, writes, start, stop) in spans.items():
            self.on_race(earlier, wrote, later, writes, start, stop)
        return 0

    cdef int ended(self, Task task) except -1:
        cdef Footprint footprint = task.launch.footprint
        cdef Access access = Access(<PyObject *>task, task.id, task.stream.slot, False)
        cdef uint64_t row, start, stop
        cdef Cell *cell
        cdef Use use
        cdef int i
        cdef list unwritten = None
        for i in range(footprint.count if task.seen is not None else 0):
            use = footprint.uses[i]
            stop = use.start + (use.rows - 1) * use.pitch + use.width
            if task.status == DROPPED:  # What reads its outputs is not to blame.
                if use.write:
                    self.mark_written(use.start, stop)
                continue
            cell = self._at(use.start)
            if stop > cell.owner_stop or task.id <= cell.born:
                stop = min(stop, <uint64_t>self.on_stray(task, use.operand, use.start, stop))
                cell = self._at(use.start)
            access.write, self.unwritten_bytes = use.write, 0
            for row in range(use.rows):
                start = use.start + row * use.pitch
                if start >= stop:
                    break
                self._access(self._at(start) if row else cell, start, min(start + use.width, stop), access, task.seen,
                             task.id)
            if self.unwritten_bytes:
                unwritten = [*(unwritten or ()), (use.operand, self.unwritten_at, self.unwritten_bytes)]
        if unwritten is not None:
            for found in unwritten:
                self.on_unwritten(task, *found)
        return self._report(task) if self.races else 0

    def touch(self, who, int slot, int64_t tick, Clock seen not None, uint64_t start, uint64_t stop, bint write):
        """An access by the host."""
        self._access(self._at(start), start, min(stop, TOP), Access(<PyObject *>who, tick, slot, write), seen, 1 << 62)
        self._report(who)

    def own(self, uint64_t start, uint64_t stop, int64_t born, bint written):
        """An allocation, made when `born` tasks had been submitted. With `born` -1 the range belongs to none."""
        cdef Cell *cell = self._from(self._at(start), start, stop)
        while cell != NULL:
            cell.owner_start, cell.owner_stop = start * (born >= 0), stop * (born >= 0)
            cell.born, cell.written = max(born, 0), written
            self._merge_down(cell)
            cell = self._from(above(cell), start, stop)
        self._merge_down(self._at(stop))

    cpdef mark_written(self, uint64_t start, uint64_t stop):
        cdef Cell *cell = self._from(self._at(start), start, stop)
        while cell != NULL:
            cell.written |= cell.owner_stop != 0
            cell = self._from(above(cell), start, stop)

    def forget(self, uint64_t start, uint64_t stop):
        """Drop the range's accesses."""
        cdef Cell *cell = self._from(self._at(start), start, stop)
        while cell != NULL:
            forget(cell)
            self._merge_down(cell)
            cell = self._from(above(cell), start, stop)
        self._merge_down(self._at(stop))

    def unordered(self, uint64_t start, uint64_t stop, Clock seen not None):
        """The range's accesses that the clock does not cover, each with whether it wrote."""
        cdef Cell *cell = self._at(start)
        cdef dict found = {}
        cdef int i
        while cell != NULL and cell.start < stop:
            for i in range(cell.count):
                if not seen.covers(cell.accesses[i].slot, cell.accesses[i].tick):
                    who = <object>cell.accesses[i].who
                    found[who] = cell.accesses[i].write or found.get(who, False)
            cell = above(cell)
        return found

    def first_owner(self, uint64_t start, uint64_t stop):
        """Where the lowest allocation that has a byte in the range starts, or None."""
        cdef Cell *cell = self._at(start)
        while cell != NULL and cell.start < stop:
            if cell.owner_stop:
                return cell.owner_start
            cell = above(cell)
        return None
