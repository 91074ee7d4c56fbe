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
    """The bytes of a launch, inputs first. Each use is (operand, is a write, start, width, pitch, rows).

    If it `is_indexed`, each task touches only a part of some operands, and the shadow asks which.
    """

    cdef Use *uses
    cdef int count
    cdef bint is_indexed

    def __cinit__(self, list uses not None, bint is_indexed=False):
        self.is_indexed = is_indexed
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
        cell.accesses = grown
        cell.room = 2 * cell.room + 2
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
    """The cells of all memory. It calls these hooks, which hear only of what may be wrong:

    - `on_race(earlier, it wrote, later, it writes, start, stop)`;
    - `on_stray(task, operand, start, stop)`, for a range that is not inside one allocation older than the task.
      It returns how far the range counts as an access;
    - `on_unwritten(task, operand, first such address, such bytes, whether they are whole rows that indices name)`,
      for a read of bytes that nothing wrote.

    For a task that indexes, `touched_by(task)` gives an array of (start, stop) for each operand that it narrows.
    """

    cdef public object on_race, on_stray, on_unwritten, touched_by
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
            cell = self.lowest
            self.lowest = above(cell)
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
        low.count = low.room = 0
        low.accesses = NULL
        low.node.address = cell.start = address
        low.node.higher = &cell.node
        cell.node.lower = &low.node
        if low.node.lower == NULL:
            self.lowest = low
        else:
            low.node.lower.higher = &low.node
        insert(&self.root, &low.node)
        for i in range(cell.count):
            append(low, cell.accesses[i])
        return low

    cdef inline Cell *_from(self, Cell *cell, uint64_t start, uint64_t stop) except? NULL:
        """Return the part of the cell that lies in the range, or NULL if the cell is past it."""
        if cell == NULL or cell.start >= stop or start >= stop:
            return NULL
        if cell.start < start:
            self._cut(cell, start)
        return self._cut(cell, stop) if cell.node.address > stop else cell

    cdef void _merge_down(self, Cell *cell) noexcept:
        cdef Cell *low = NULL if cell == NULL else <Cell *>cell.node.lower
        if low != NULL and alike(low, cell):
            remove(&self.root, &low.node)
            cell.start = low.start
            cell.node.lower = low.node.lower
            if low.node.lower == NULL:
                self.lowest = cell
            else:
                low.node.lower.higher = &cell.node
            destroy(low)

    cdef int _access(
        self, Cell *cell, uint64_t start, uint64_t stop, Access new, Clock seen, int64_t submitted,
    ) except -1:
        """Add an access to a range. Unwritten bytes count only in allocations that are older than the access."""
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
                    if not self.unwritten_bytes:
                        self.unwritten_at = cell.start
                    self.unwritten_bytes += cell.node.address - cell.start
            if cell.start > start:
                self._merge_down(cell)
            cell = self._from(above(cell), start, stop)
        return 0

    cdef int _report(self, object later) except -1:
        """Report each racing earlier access once, with the first run of bytes that the two share."""
        cdef dict spans = {}
        for earlier, wrote, writes, start, stop in self.races:
            span = spans.setdefault(earlier, [wrote, writes, start, stop])
            if span[3] == start and span[:2] == [wrote, writes]:
                span[3] = stop
        self.races = []
        for earlier, (wrote, writes, start, stop) in spans.items():
            self.on_race(earlier, wrote, later, writes, start, stop)
        return 0

    cdef int _access_rows(self, const int64_t[:, ::1] rows, uint64_t limit, Access access, Task task) except -1:
        """Access the rows that indices name. One that is partly written does not count as an unwritten read."""
        cdef uint64_t start, stop, before
        cdef Py_ssize_t row
        for row in range(rows.shape[0]):
            start = rows[row, 0]
            stop = min(<uint64_t>rows[row, 1], limit)
            if start < stop:
                before = self.unwritten_bytes
                self._access(self._at(start), start, stop, access, task.seen, task.id)
                if self.unwritten_bytes - before < stop - start:
                    self.unwritten_bytes = before
        return 0

    cdef int ended(self, Task task) except -1:
        cdef Footprint footprint = task.launch.footprint
        cdef Access access = Access(<PyObject *>task, task.id, task.stream.slot, False)
        cdef uint64_t row, start, stop, whole_stop
        cdef Cell *cell
        cdef Use use
        cdef int i
        cdef bint is_narrowed
        cdef list unwritten = None
        if task.seen is None:
            return 0
        cdef dict touched = self.touched_by(task) if footprint.is_indexed else None
        for i in range(footprint.count):
            use = footprint.uses[i]
            stop = whole_stop = use.start + (use.rows - 1) * use.pitch + use.width
            if task.status == DROPPED:  # What reads its outputs is not to blame.
                if use.write:
                    self.mark_written(use.start, stop)
                continue
            cell = self._at(use.start)
            if stop > cell.owner_stop or task.id <= cell.born:
                stop = min(stop, <uint64_t>self.on_stray(task, use.operand, use.start, stop))
                cell = self._at(use.start)
            access.write = use.write
            self.unwritten_bytes = 0
            is_narrowed = touched is not None and use.operand in touched
            if not is_narrowed:
                for row in range(use.rows):
                    start = use.start + row * use.pitch
                    if start >= stop:
                        break
                    if row:
                        cell = self._at(start)
                    self._access(cell, start, min(start + use.width, stop), access, task.seen, task.id)
            elif i == 0 or footprint.uses[i - 1].operand != use.operand:  # The rows stand for all the operand's uses.
                self._access_rows(touched[use.operand], stop if stop < whole_stop else TOP, access, task)
            if self.unwritten_bytes:
                if unwritten is None:
                    unwritten = []
                unwritten.append((use.operand, self.unwritten_at, self.unwritten_bytes, is_narrowed))
        if unwritten is not None:
            for found in unwritten:
                self.on_unwritten(task, *found)
        return self._report(task) if self.races else 0

    def touch(self, who, int slot, int64_t tick, Clock seen not None, uint64_t start, uint64_t stop, bint write):
        """Note an access by the host."""
        self._access(self._at(start), start, min(stop, TOP), Access(<PyObject *>who, tick, slot, write), seen, 1 << 62)
        self._report(who)

    def own(self, uint64_t start, uint64_t stop, int64_t born, bint written):
        """Note an allocation, made when `born` tasks had been submitted. With `born` -1 the range belongs to none."""
        cdef Cell *cell = self._from(self._at(start), start, stop)
        while cell != NULL:
            cell.owner_start = start if born >= 0 else 0
            cell.owner_stop = stop if born >= 0 else 0
            cell.born = max(born, 0)
            cell.written = written
            self._merge_down(cell)
            cell = self._from(above(cell), start, stop)
        self._merge_down(self._at(stop))

    cpdef mark_written(self, uint64_t start, uint64_t stop):
        cdef Cell *cell = self._from(self._at(start), start, stop)
        while cell != NULL:
            if cell.owner_stop:
                cell.written = True
            cell = self._from(above(cell), start, stop)

    def is_written(self, uint64_t address):
        """Whether a task that has ended, or the host, has written the byte since it was allocated."""
        return self._at(address).written

    def forget(self, uint64_t start, uint64_t stop):
        """Drop the range's accesses."""
        cdef Cell *cell = self._from(self._at(start), start, stop)
        while cell != NULL:
            forget(cell)
            self._merge_down(cell)
            cell = self._from(above(cell), start, stop)
        self._merge_down(self._at(stop))

    def unordered(self, uint64_t start, uint64_t stop, Clock seen not None):
        """Return the range's accesses that the clock does not cover, each with whether it wrote."""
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
        """Return where the lowest allocation that has a byte in the range starts, or None."""
        cdef Cell *cell = self._at(start)
        while cell != NULL and cell.start < stop:
            if cell.owner_stop:
                return cell.owner_start
            cell = above(cell)
        return None
