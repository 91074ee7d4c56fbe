"""Reads pickles of plain containers, strings and numbers, of protocol 2 and later.

The standard unpickler can be told to refuse globals, but a file can still make it allocate any amount, or hash
tuples that are nested deep enough to overflow the stack. Here tuples become lists, and keys are scalars.
"""

from cpython.exc cimport PyErr_CheckSignals
from cpython.unicode cimport PyUnicode_DecodeUTF8
from libc.stdint cimport uint64_t

from struct import unpack

# The instructions that are read, under the names that the standard module `pickletools` explains.
cdef enum:
    PROTO = 0x80
    FRAME = 0x95
    STOP = 0x2E
    MARK = 0x28
    BINGET = 0x68
    LONG_BINGET = 0x6A
    MEMOIZE = 0x94
    BINPUT = 0x71
    LONG_BINPUT = 0x72
    SHORT_BINUNICODE = 0x8C
    BINUNICODE = 0x58
    BINUNICODE8 = 0x8D
    SHORT_BINBYTES = 0x43
    BINBYTES = 0x42
    BININT1 = 0x4B
    BININT2 = 0x4D
    BININT = 0x4A
    LONG1 = 0x8A
    BINFLOAT = 0x47
    NONE = 0x4E
    NEWTRUE = 0x88
    NEWFALSE = 0x89
    EMPTY_DICT = 0x7D
    EMPTY_LIST = 0x5D
    EMPTY_TUPLE = 0x29
    EMPTY_SET = 0x8F
    TUPLE = 0x74
    TUPLE1 = 0x85
    TUPLE3 = 0x87
    APPEND = 0x61
    APPENDS = 0x65
    ADDITEMS = 0x90
    SETITEM = 0x73
    SETITEMS = 0x75

# GLOBAL, INST, PERSID, BINPERSID, EXT1, EXT2, EXT4 and STACK_GLOBAL.
cdef bytes NAMING_CODE = b"ciPQ\x82\x83\x84\x93"

cdef enum:
    INSTRUCTIONS_BETWEEN_SIGNAL_CHECKS = 65536


class RefusedPickle(ValueError):
    """The pickle is damaged, or holds more than plain data. The message continues "is a pickle that"."""


cdef class Reader:
    """A position in the pickle's bytes. `width` is the number of bytes in a number, or in the length of a value."""

    cdef bytes data
    cdef Py_ssize_t at

    cdef const char *take(self, uint64_t size) except NULL:
        if size > <uint64_t>(len(self.data) - self.at):
            raise RefusedPickle("is cut off")
        self.at += size
        return <const char *>self.data + self.at - size

    cdef uint64_t unsigned(self, int width) except? 0:
        cdef const unsigned char *p = <const unsigned char *>self.take(width)
        cdef uint64_t value = 0
        while width:
            width -= 1
            value = value << 8 | p[width]
        return value

    cdef bytes counted(self, int width):
        cdef uint64_t count = self.unsigned(width)
        return self.take(count)[:count]

    cdef str text(self, int width):
        cdef uint64_t count = self.unsigned(width)
        return PyUnicode_DecodeUTF8(<char *>self.take(count), count, "replace")


cdef list popped(list stack, Py_ssize_t start):
    """Remove the items from this index on, and return them."""
    if not 0 <= start <= len(stack):
        raise IndexError
    items = stack[start:]
    del stack[start:]
    return items


cdef object top(list stack):
    if not stack:
        raise IndexError
    return stack[len(stack) - 1]


cdef object read_value(Reader reader, unsigned char code):
    """Return the value that an instruction pushes, if it needs neither the stack nor the memo."""
    if code == SHORT_BINUNICODE:
        return reader.text(1)
    if code == BINUNICODE or code == BINUNICODE8:
        return reader.text(4 if code == BINUNICODE else 8)
    if code == BININT1 or code == BININT2:
        return reader.unsigned(1 if code == BININT1 else 2)
    if code == BININT:
        return <int>reader.unsigned(4)
    if code == LONG1:
        return int.from_bytes(reader.counted(1), "little", signed=True)
    if code == BINFLOAT:
        return unpack(">d", reader.take(8)[:8])[0]
    if code == SHORT_BINBYTES or code == BINBYTES:
        return reader.counted(1 if code == SHORT_BINBYTES else 4)
    if code == NONE:
        return None
    if code == NEWTRUE or code == NEWFALSE:
        return code == NEWTRUE
    if code == EMPTY_DICT:
        return {}
    if code == EMPTY_LIST or code == EMPTY_TUPLE or code == EMPTY_SET:
        return []
    if code in NAMING_CODE:
        raise RefusedPickle("names a Python class or function, which npudbg never loads")
    raise IndexError


cdef object load(Reader reader):
    cdef list stack = []
    cdef list marks = []
    cdef list items
    cdef dict memo = {}
    cdef unsigned char code
    cdef Py_ssize_t i
    cdef uint64_t count = 0
    while (code := reader.unsigned(1)) != STOP:
        count += 1
        if count % INSTRUCTIONS_BETWEEN_SIGNAL_CHECKS == 0:
            PyErr_CheckSignals()
        if code == BINGET or code == LONG_BINGET:
            stack.append(memo[reader.unsigned(1 if code == BINGET else 4)])
        elif code == MEMOIZE:
            memo[len(memo)] = top(stack)
        elif code == BINPUT or code == LONG_BINPUT:
            memo[reader.unsigned(1 if code == BINPUT else 4)] = top(stack)
        elif code == MARK:
            marks.append(len(stack))
        elif code == TUPLE:
            stack.append(popped(stack, marks.pop()))
        elif TUPLE1 <= code <= TUPLE3:
            stack.append(popped(stack, len(stack) - (code - TUPLE1 + 1)))
        elif code == APPEND or code == APPENDS or code == ADDITEMS:
            items = popped(stack, len(stack) - 1 if code == APPEND else marks.pop())
            (<list?>top(stack)).extend(items)
        elif code == SETITEM or code == SETITEMS:
            items = popped(stack, len(stack) - 2 if code == SETITEM else marks.pop())
            for i in range(0, len(items) - 1, 2):
                if not isinstance(items[i], list):
                    (<dict?>top(stack))[items[i]] = items[i + 1]
        elif code == PROTO or code == FRAME:
            reader.take(1 if code == PROTO else 8)
        else:
            stack.append(read_value(reader, code))
    return top(stack)


def loads(bytes data not None):
    """Return the value of a pickle of plain data, or raise RefusedPickle."""
    cdef Reader reader = Reader()
    reader.data = data
    try:
        return load(reader)
    except (IndexError, KeyError, TypeError):
        raise RefusedPickle(f"is damaged at byte {reader.at:,}") from None
