"""Reads pickles of plain containers, strings and numbers, of protocol 2 and later.

The standard unpickler can be told to refuse globals, but a file can still make it allocate any amount, or hash
tuples that are nested deep enough to overflow the stack. Here tuples become lists, and keys are scalars.
"""

from cpython.unicode cimport PyUnicode_DecodeUTF8
from libc.stdint cimport uint64_t

from struct import unpack


class RefusedPickle(ValueError):
    pass


cdef class Reader:
    cdef bytes data
    cdef Py_ssize_t at

    cdef const char *take(self, uint64_t size) except NULL:
        if size > <uint64_t>(len(self.data) - self.at):
            raise RefusedPickle("is cut off")
        self.at += size
        return <const char *>self.data + self.at - size

    cdef uint64_t unsigned(self, int size) except? 0:
        cdef const unsigned char *p = <const unsigned char *>self.take(size)
        cdef uint64_t value = 0
        while size:
            size -= 1
            value = value << 8 | p[size]
        return value

    cdef bytes counted(self, int size):
        cdef uint64_t count = self.unsigned(size)
        return self.take(count)[:count]

    cdef str text(self, int size):
        cdef uint64_t count = self.unsigned(size)
        return PyUnicode_DecodeUTF8(<char *>self.take(count), count, "replace")


cdef list popped(list stack, Py_ssize_t start):
    if not 0 <= start <= len(stack):
        raise IndexError
    items = stack[start:]
    del stack[start:]
    return items


cdef object top(list stack):
    if not stack:
        raise IndexError
    return stack[len(stack) - 1]


cdef object load(Reader reader):
    cdef list stack = [], marks = [], items
    cdef dict memo = {}
    cdef unsigned char code
    cdef Py_ssize_t i
    while (code := reader.unsigned(1)) != c'.':
        if code == c'h' or code == c'j':
            stack.append(memo[reader.unsigned(1 if code == c'h' else 4)])
        elif code == 0x94 or code == c'q' or code == c'r':
            memo[len(memo) if code == 0x94 else reader.unsigned(1 if code == c'q' else 4)] = top(stack)
        elif code == 0x8C or code == c'X' or code == 0x8D:
            stack.append(reader.text(1 if code == 0x8C else 4 if code == c'X' else 8))
        elif code == c'K' or code == c'M':
            stack.append(reader.unsigned(1 if code == c'K' else 2))
        elif code == c'J':
            stack.append(<int>reader.unsigned(4))
        elif code == 0x8A:
            stack.append(int.from_bytes(reader.counted(1), "little", signed=True))
        elif code == c'G':
            stack.append(unpack(">d", reader.take(8)[:8])[0])
        elif code == c'C' or code == c'B':
            stack.append(reader.counted(1 if code == c'C' else 4))
        elif code == c'N' or code == 0x88 or code == 0x89:
            stack.append(None if code == c'N' else code == 0x88)
        elif code == c'}' or code == c']' or code == c')' or code == 0x8F:
            stack.append({} if code == c'}' else [])
        elif code == c'(':
            marks.append(len(stack))
        elif code == c't' or 0x85 <= code <= 0x87:
            stack.append(popped(stack, marks.pop() if code == c't' else len(stack) - (code - 0x84)))
        elif code == c'a' or code == c'e' or code == 0x90:
            items = popped(stack, len(stack) - 1 if code == c'a' else marks.pop())
            (<list?>top(stack)).extend(items)
        elif code == c's' or code == c'u':
            items = popped(stack, len(stack) - 2 if code == c's' else marks.pop())
            for i in range(0, len(items) - 1, 2):
                if not isinstance(items[i], list):
                    (<dict?>top(stack))[items[i]] = items[i + 1]
        elif code == 0x80 or code == 0x95:
            reader.take(1 if code == 0x80 else 8)
        elif code in b"ciPQ" or 0x82 <= code <= 0x84 or code == 0x93:
            raise RefusedPickle("names a Python class or function, which npudbg never loads")
        else:
            raise IndexError
    return top(stack)


def loads(bytes data not None):
    cdef Reader reader = Reader()
    reader.data = data
    try:
        return load(reader)
    except (IndexError, KeyError, TypeError):
        raise RefusedPickle(f"is damaged at byte {reader.at:,}") from None
