"""Threads call the C API with null pointers, stale handles and wrong sizes. Arguments: a seed, rounds, library, model.

Every function of the table is called through the toolkit's own stub. A pointer that the runtime must follow is null
or valid, as the real runtime needs too. With a further argument, the calls that wait are made too.
"""

import ctypes
import faulthandler
import mmap
import random
import sys
import threading

from npudbg.frontends.native import catalog
from npudbg.frontends.native.declarations import FUNCTION, NOTHING, POINTER, STRUCT, TEXT, letter_of
from npudbg.frontends.native.structs import ctype_of

SEED, ROUNDS = map(int, sys.argv[1:3])
LIBRARY = ctypes.CDLL(sys.argv[3])
TEXTS = [text.encode() for text in ("", "Add", "Gather", "axis", "npudbg-00024224", "运行", sys.argv[4])] + [b"\xff"]
# These wait for ever when they are misused, as on a card, and a deadlock ends the run.
WAITING = ("Process", "Wait", "CommInitRoot", "SubComm")
# These take a function of the program, or files.
SKIPPED = ("Callback", "HostFunc", "CommInitCluster", "JsonPrint", *(() if sys.argv[5:] else WAITING))
FUNCTIONS = [
    function
    for header in catalog.all_headers()
    for function in header.functions
    if function.body and not header.is_private and not any(word in function.name for word in SKIPPED)
]
NUMBERS = [0, 0, 0, 0, 1, 1, 2, 3, 4, 8, 10, 64, 2 << 20, 2 << 20, -1, 1 << 40]
FOLLOWED = ("void*", "int64_t*", "int64_t**", "uint64_t*")
BUFFER_BYTES = 1 << 17
known = {}
"""The handles and pointers that calls have given, by their C type."""
succeeded = set()
codes = set()


def new_buffer():
    """Return the address of some bytes, after which nothing may be touched."""
    mapping = mmap.mmap(-1, BUFFER_BYTES + mmap.PAGESIZE)
    address = ctypes.addressof(ctypes.c_char.from_buffer(mapping))
    ctypes.CDLL(None).mprotect(ctypes.c_void_p(address + BUFFER_BYTES), mmap.PAGESIZE, 0)
    known.setdefault("mappings", []).append(mapping)
    return address


def kind_of(c_type):
    return c_type.replace("const", "").replace(" ", "")


class Caller:
    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.host = new_buffer()
        self.buffers = [new_buffer() for _ in range(32)]

    def value(self, c_type):
        rng = self.rng
        letter = letter_of(c_type)
        if letter == TEXT:
            return rng.choice(TEXTS)
        if letter in "fd":
            return rng.choice([0.0, 1.5, -1e300, float("nan")])
        if letter != POINTER:
            return rng.choice(NUMBERS)
        fitting = known.get(kind_of(c_type), [0])
        other = rng.choice(known[rng.choice([kind for kind in list(known) if kind != "mappings"])])
        return rng.choice([*[rng.choice(fitting[-3:])] * 8, rng.choice(fitting), fitting[-1] + 8, other, 0, self.host])

    def filled(self, address, c_type, count):
        """Fill an array with values of its type, and return its address."""
        ctypes.memset(address, 0, 1 << 13)
        if letter_of(c_type) == STRUCT:
            ctypes.memmove(address, bytes(self.rng.choice([0, 0, 0, 1]) if at % 4 == 0 else 0 for at in range(32)), 32)
        elif letter_of(c_type) != "c":
            array = (ctype_of(c_type) * count).from_address(address)
            for index in range(count):
                is_followed = kind_of(c_type) == "int64_t*"
                array[index] = self.host if is_followed else self.value(c_type)
        return address

    def argument(self, function, parameter, address):
        """Return one argument. `address` is a buffer that it may use."""
        letter = letter_of(parameter.c_type)
        if any(other.counted_by == parameter.name for other in function.parameters):
            return ctypes.c_uint64(self.rng.choice([0, 1, 1, 2, 2, 2, 3, 4, 16]))
        if parameter.role:
            return ctypes.c_void_p(self.filled(address, parameter.c_type, 16) if self.rng.random() < 0.95 else 0)
        if letter == STRUCT:
            return ctype_of(parameter.c_type).from_address(self.filled(address, parameter.c_type, 1))
        if (function.before or function.after) and kind_of(parameter.c_type) in FOLLOWED:
            return ctypes.c_void_p(self.filled(address, "int64_t", 16) if self.rng.random() < 0.9 else 0)
        assert letter != FUNCTION
        return ctype_of(parameter.c_type)(self.value(parameter.c_type))

    def call(self, function):
        parameters = function.parameters
        arguments = [self.argument(function, one, self.buffers[at % 32]) for at, one in enumerate(parameters)]
        stub = LIBRARY[function.name]
        stub.restype = None if letter_of(function.result) == NOTHING else ctype_of(function.result)
        result = stub(*arguments)
        if not function.has_status:
            succeeded.add(function.name)
            if letter_of(function.result) == POINTER and result:
                known.setdefault(kind_of(function.result), []).append(result)
            return
        codes.add(result)
        if result == 0:
            succeeded.add(function.name)
            for parameter, argument in zip(parameters, arguments, strict=True):
                if parameter.role == "out" and letter_of(parameter.c_type) == POINTER and argument.value:
                    given = ctypes.c_size_t.from_address(argument.value).value
                    known.setdefault(kind_of(parameter.c_type), []).append(given)

    def work(self):
        creators = [one for one in FUNCTIONS if "Create" in one.name or "Malloc" in one.name]
        for _ in range(ROUNDS):
            if self.rng.random() < 0.05:
                LIBRARY.aclrtSetDevice(0)
            self.call(self.rng.choice(creators if self.rng.random() < 0.1 else FUNCTIONS))


faulthandler.enable()
known["aclrtStream"] = [0]
threads = [threading.Thread(target=Caller(SEED * 3 + number).work) for number in range(3)]
for thread in threads:
    thread.start()
for thread in threads:
    thread.join()
print(len(succeeded) / len(FUNCTIONS))
print(*sorted(codes))
