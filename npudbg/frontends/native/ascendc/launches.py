"""A kernel with its arguments, as the program's process keeps it until its tasks are ready."""

import ctypes
import sys
from functools import lru_cache
from typing import Any

from npudbg.frontends.native.ascendc.finishing import Finisher
from npudbg.frontends.native.ascendc.listing import Lister, library, most_effort, workbench
from npudbg.frontends.native.ascendc.naming import KernelFacts
from npudbg.frontends.native.ascendc.protocol import CORES
from npudbg.frontends.native.structs import ctype_of, read_array
from npudbg.runtime.ops.kernels import Listing
from npudbg.runtime.state.reach import Reach

_learnt_cores: dict[tuple[int, int], int] = {}
"""The kind of core that each kernel's body turned out to need, by the tiling key."""


def described(kernel: int) -> Any:
    return ctype_of("npudbg_kernel").from_address(kernel)


@lru_cache(4096)
def facts_of(kernel: int) -> KernelFacts:
    """Return what the `npudbg_kernel` at an address says."""
    given = described(kernel)
    name, names, file = (text.decode(errors="replace") for text in (given.name, given.parameter_names, given.file))
    rows = read_array("npudbg_parameter", given.parameters, given.parameter_count)
    titles = names.split() + [f"argument{number}" for number in range(len(names.split()), len(rows))]
    parameters = [(title, row["offset"], row["size"], row["dtype"]) for title, row in zip(titles, rows, strict=False)]
    return KernelFacts(name, (file, given.line, name), parameters)


def words_of(arguments: bytes) -> list[int]:
    return memoryview(arguments)[: len(arguments) // 8 * 8].cast("Q").tolist()


def with_device_addresses(arguments: bytes) -> bytes:
    """Return arguments with the device's own address in place of each pointer that a PyTorch tensor has given."""
    pointers = sys.modules.get("npudbg.frontends.pytorch.extensions")
    if pointers is None:
        return arguments
    words = b"".join(pointers.address_of(word).to_bytes(8, "little") for word in words_of(arguments))
    return words + arguments[len(words) :]


class LaunchedKernel:
    def __init__(self, kernel: int, body: int, arguments: bytes, blocks: int, cores: int = 0, key: int = 0) -> None:
        self._kernel = kernel
        self._body = body
        self._arguments = arguments
        self._blocks = blocks
        self._cores = described(kernel).cores or cores
        self._tiling_key = key

    def list(self, reach: Reach) -> Listing:
        bench = workbench()
        state = bench.state
        chip, state.has_values = reach.settings()
        capacities = bench.set_chip(chip)
        state.kernel = self._kernel
        state.body = self._body
        state.arguments = self._arguments
        state.blocks = self._blocks
        state.tiling_key = self._tiling_key
        state.most_effort = most_effort()
        state.kind = _learnt_cores.get((self._body, self._tiling_key), self._cores)
        attempts = len(CORES)
        while True:
            lister = Lister(reach)
            try:
                request = lister.run()
                attempts -= 1
                if request != "restart" or not attempts:
                    _learnt_cores[self._body, self._tiling_key] = state.kind
                    return Finisher(lister, request, facts_of(self._kernel), self._arguments).listing(capacities)
            finally:
                lister.memory.close()

    def say(self, text: str) -> None:
        is_python = hasattr(
            sys.modules.get("__main__"), "__file__"
        )  # Then the program's own text is in another buffer.
        if is_python:
            sys.stdout.flush()
        library().npudbg_say(text.encode(), ctypes.c_bool(is_python))
