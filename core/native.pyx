"""The crossing from a C program into the runtime: reads a call's arguments, runs its entry, and writes the results."""

cimport cython
from cpython.long cimport PyLong_AsUnsignedLongLongMask
from cpython.number cimport PyNumber_Index
from cpython.pycapsule cimport PyCapsule_New
from cpython.ref cimport Py_INCREF, PyObject
from cpython.unicode cimport PyUnicode_DecodeUTF8
from libc.stdint cimport int8_t, int16_t, int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from libc.string cimport memcpy, strlen, strncmp

from npudbg._core.stacks cimport enter_native_call, frames_here, leave_native_call

cdef extern from *:
    """
    /* The toolkit's library opens this module as a plain shared object and calls this, before there is a Python.
       It is here so that building the toolkit needs no headers of Python. Returns null, or what went wrong. */
    __attribute__((visibility("default"))) const char *npudbg_start_python(const char *executable) {
        PyPreConfig early;
        PyConfig config;
        PyPreConfig_InitPythonConfig(&early);
        early.configure_locale = 0;
        early.utf8_mode = 1;
        PyStatus status = Py_PreInitialize(&early);
        if (PyStatus_Exception(status)) return status.err_msg;
        PyConfig_InitPythonConfig(&config);
        config.install_signal_handlers = 0;
        config.configure_c_stdio = 0;
        config.parse_argv = 0;
        config.safe_path = 1;
        status = PyConfig_SetBytesString(&config, &config.program_name, executable);
        if (!PyStatus_Exception(status)) status = Py_InitializeFromConfig(&config);
        PyConfig_Clear(&config);
        if (PyStatus_Exception(status)) return status.err_msg;
        PyEval_SaveThread();
        return NULL;
    }
    """

cdef enum:
    LONGEST_ARRAY = 1 << 20
    TEXTS_KEPT = 4096
    LONGEST_KEY = 1024
    ARGUMENTS_KEPT = 20_000

cdef object find_function = None
cdef object on_exception = None
cdef object after_call = None
cdef dict texts = {}
cdef dict older_texts = {}


cdef class _Refused(Exception):
    """An argument cannot be read. Its arguments are whether that is for a null pointer, and the message."""


cdef object text_at(const char *text):
    return PyUnicode_DecodeUTF8(text, strlen(text), "surrogateescape")


cdef uint64_t kept_text(str text) except? 0:
    """Return a pointer to the text that stays valid for thousands of calls, and for good if it is asked for again."""
    global texts, older_texts
    cdef bytes data = texts.get(text) or older_texts.get(text) or text.encode(errors="surrogateescape")
    if len(texts) >= TEXTS_KEPT:
        older_texts = texts
        texts = {}
    texts[text] = data
    return <uint64_t><char *>data


cdef uint64_t word_of(Py_UCS4 letter, object value) except? 0:
    """Return a result in the 64 bits in which it crosses back."""
    cdef uint64_t word = 0
    cdef double real
    if value is None or letter == "v":
        return 0
    if letter == "f" or letter == "d":
        real = value
        memcpy(&word, &real, sizeof(word))
        return word
    if letter == "s":
        return kept_text(value) if isinstance(value, str) else 0
    return PyLong_AsUnsignedLongLongMask(PyNumber_Index(value))


@cython.final
cdef class Argument:
    """How one parameter crosses. `letter` is its value's, as in `declarations.LETTERS`.

    The value lies behind a pointer if `is_indirect`. There are as many as the argument at `count_index` says, or
    one if that is -1. A struct has a `layout`, which reads and writes it, and a function has one that wraps it.
    """

    cdef str name
    cdef int index, count_index
    cdef Py_UCS4 letter
    cdef bint is_indirect, is_optional
    cdef object layout
    cdef Py_ssize_t size_bytes

    def __init__(
        self, str name, int index, str letter, Py_ssize_t size_bytes, bint is_indirect, int count_index,
        bint is_optional, layout
    ):
        self.name = name
        self.index = index
        self.letter = letter
        self.size_bytes = size_bytes
        self.is_indirect = is_indirect
        self.count_index = count_index
        self.is_optional = is_optional
        self.layout = layout

    cdef object _null(self):
        if not self.is_optional:
            raise _Refused(True, f"{self.name} is a null pointer")
        return None

    cdef object _from_word(self, uint64_t word):
        cdef double real
        if self.letter == "P" or self.letter == "Q":
            return word
        if self.letter == "f" or self.letter == "d":
            memcpy(&real, &word, sizeof(real))
            return real
        if self.letter == "s":
            return text_at(<const char *>word) if word else self._null()
        if self.letter == "F":
            return self.layout(word) if word else self._null()
        return <int64_t>word

    cdef object _load(self, char *place):
        cdef Py_UCS4 letter = self.letter
        if letter == "S":
            return self.layout.read(<uint64_t>place)
        if letter == "f":
            return (<float *>place)[0]
        if self.size_bytes == 8:
            return self._from_word((<uint64_t *>place)[0])
        if self.size_bytes == 4:
            return <int64_t>(<int32_t *>place)[0] if letter == "i" else <int64_t>(<uint32_t *>place)[0]
        if self.size_bytes == 2:
            return <int64_t>(<int16_t *>place)[0] if letter == "h" else <int64_t>(<uint16_t *>place)[0]
        return <int64_t>(<int8_t *>place)[0] if letter == "b" else <int64_t>(<uint8_t *>place)[0]

    cdef int _store(self, char *place, object value) except -1:
        if self.letter == "S":
            self.layout.write(<uint64_t>place, value)
        elif self.letter == "f":
            (<float *>place)[0] = value
        elif self.size_bytes == 8:
            (<uint64_t *>place)[0] = word_of(self.letter, value)
        elif self.size_bytes == 4:
            (<uint32_t *>place)[0] = word_of(self.letter, value)
        elif self.size_bytes == 2:
            (<uint16_t *>place)[0] = word_of(self.letter, value)
        else:
            (<uint8_t *>place)[0] = word_of(self.letter, value)
        return 0

    cdef object read(self, const uint64_t *words):
        cdef char *place = <char *>words[self.index]
        cdef uint64_t i, count
        if not self.is_indirect:
            return self._from_word(words[self.index])
        if self.count_index < 0:
            return self._load(place) if place != NULL else self._null()
        count = words[self.count_index]
        if place == NULL and (count or self.is_optional):
            return self._null()
        if count > LONGEST_ARRAY:
            raise _Refused(False, f"{self.name} cannot have {<int64_t>count:,} elements")
        return tuple([self._load(place + i * self.size_bytes) for i in range(count)])

    cdef Py_ssize_t add_to_key(self, const uint64_t *words, char *key, Py_ssize_t length) noexcept:
        """Append the bytes that decide the argument's value. Return the key's new length, or -1 if that cannot be."""
        cdef const char *place = <const char *>words[self.index]
        cdef uint64_t size = 0, count = words[self.count_index] if self.count_index >= 0 else 1
        if self.is_indirect and place != NULL:
            if self.letter in "sS" or count > LONGEST_KEY:
                return -1
            size = count * self.size_bytes
        elif self.letter == "s" and place != NULL:
            size = count = strlen(place)
        elif self.is_indirect or self.letter == "s":
            count = ~count
        else:
            count = words[self.index]
        if length + sizeof(count) + size > LONGEST_KEY:
            return -1
        memcpy(key + length, &count, sizeof(count))
        if size:
            memcpy(key + length + sizeof(count), place, size)
        return length + sizeof(count) + size

    cdef int write(self, const uint64_t *words, object value) except -1:
        cdef char *place = <char *>words[self.index]
        cdef uint64_t i, room
        cdef bytes text
        if place == NULL:
            return 0
        if self.count_index < 0 and self.letter != "c":
            return self._store(place, value)
        room = words[self.count_index] if self.count_index >= 0 else <uint64_t>LONGEST_ARRAY
        if self.letter != "c":
            for i in range(min(room, <uint64_t>len(value))):
                self._store(place + i * self.size_bytes, value[i])
        elif room:
            text = value.encode(errors="surrogateescape")[:room - 1]
            memcpy(place, <char *>text, len(text) + 1)
        return 0


@cython.final
cdef class Binding:
    """A function of the C API, tied to the entry that serves it.

    A `result` of "!" is a status: 0, or the code of the `failure_type` that the entry raises. `refuse(is_null, why)`
    stands in for the entry when an argument cannot be read, and raises one. A function with no status returns the
    entry's value, or else `fallback`. If it `repeats`, equal arguments reach the entry as the same objects again.
    """

    cdef object entry, refuse, fallback
    cdef tuple inputs, outputs
    cdef Py_UCS4 result
    cdef object failure_type
    cdef dict known_arguments

    def __init__(self, entry, refuse, tuple inputs, tuple outputs, str result, fallback, failure_type, bint repeats):
        self.entry = entry
        self.refuse = refuse
        self.inputs = inputs
        self.outputs = outputs
        self.result = result
        self.fallback = fallback
        self.failure_type = failure_type
        self.known_arguments = {} if repeats else None

    cdef tuple _read(self, const uint64_t *words):
        cdef Argument argument
        cdef char[LONGEST_KEY] raw
        cdef Py_ssize_t length = -1 if self.known_arguments is None else 0
        for argument in self.inputs:
            if length >= 0:
                length = argument.add_to_key(words, raw, length)
        key = raw[:length] if length >= 0 else None
        cdef tuple arguments = None if key is None else self.known_arguments.get(key)
        if arguments is None:
            arguments = tuple([argument.read(words) for argument in self.inputs])
            if key is not None:
                if len(self.known_arguments) >= ARGUMENTS_KEPT:
                    self.known_arguments.clear()
                self.known_arguments[key] = arguments
        return arguments

    cdef object _run(self, const uint64_t *words):
        cdef Argument argument
        cdef Py_ssize_t i
        try:
            arguments = self._read(words)
            for argument in self.outputs:
                if words[argument.index] == 0:
                    argument._null()
        except _Refused as refused:
            return self.refuse(*refused.args)
        value = self.entry(*arguments)
        if len(self.outputs) == 1:
            (<Argument>self.outputs[0]).write(words, value)
        else:
            for i in range(len(self.outputs)):
                (<Argument>self.outputs[i]).write(words, value[i])
        return value

    cdef uint64_t call(self, const uint64_t *words) except? 0:
        try:
            value = self._run(words)
        except self.failure_type as error:
            return error.code if self.result == "!" else word_of(self.result, self.fallback)
        return 0 if self.result == "!" else word_of(self.result, value)


cdef uint64_t dispatch(void **slot, const char *name, const uint64_t *words) noexcept with gil:
    """Serve one call. `slot` is where the function's stub keeps its binding."""
    cdef uint64_t result
    cdef PyObject *outer = enter_native_call()
    try:
        if slot[0] == NULL:
            binding = find_function(text_at(name))
            Py_INCREF(binding)
            slot[0] = <void *>binding
        result = (<Binding>slot[0]).call(words)
        if after_call is not None and strncmp(name, "hook_", 5) != 0:
            after_call(frames_here())
        return result
    except BaseException as error:
        return on_exception(text_at(name), error)
    finally:
        leave_native_call(outer)


def serve(find, failed):
    """Say how calls are served: `find(name)` makes a Binding, and `failed(name, exception)` gives a result."""
    global find_function, on_exception
    find_function = find
    on_exception = failed


def watch_calls(listener):
    """Call the listener with the caller's frames after each call that the program makes. None ends that."""
    global after_call
    after_call = listener


DISPATCH = PyCapsule_New(<void *>dispatch, "npudbg._core.native.DISPATCH", NULL)
