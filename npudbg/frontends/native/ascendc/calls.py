"""The calls that launch Ascend C kernels: the one behind `<<<>>>`, and those for a kernel in a file of its own."""

import ctypes
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np

from npudbg._core.memory import host_accessible
from npudbg.diagnosis.codes import Code
from npudbg.errors import NpuError
from npudbg.frontends.native.api import unsimulated  # noqa: F401 - it declares the types of these calls
from npudbg.frontends.native.ascendc.protocol import LAUNCHING
from npudbg.frontends.native.headers import RT
from npudbg.frontends.native.structs import read_array
from npudbg.kernels.tile.tracer import capacities
from npudbg.runtime.ops import kernels, memory
from npudbg.runtime.ops.copies import ANY_KIND, copy
from npudbg.runtime.ops.recorded import compound
from npudbg.runtime.state.host_memory import Place, pageable
from npudbg.runtime.state.process import HostThread
from npudbg.runtime.state.remote import stays_here

T = TypeVar("T")
_FIRST_HANDLE = 0x6B00_0000
_MOST_PLACEHOLDER_BYTES = 1 << 30


@dataclass
class _Binary:
    path: str
    library: Any


@dataclass
class _Function:
    kernel: int
    body: int


@dataclass
class _Parameter:
    data: bytes
    host_buffer: Any = None
    """For a placeholder: the bytes that the program fills, of which the kernel gets a copy on the device."""


@dataclass
class _Arguments:
    function: _Function
    parameters: list[_Parameter] = field(default_factory=list)


class _Refusal(NamedTuple):
    code: int
    why: str


_objects: list[object] = []
"""What the handles stand for. These are the program's own, so they stay in its process."""


def _handle_of(thing: object) -> int:
    _objects.append(thing)
    return _FIRST_HANDLE + 8 * (len(_objects) - 1)


def _behind(handle: int, kind: type[T]) -> T:
    index = (handle - _FIRST_HANDLE) // 8
    thing = _objects[index] if 0 <= index < len(_objects) else None
    if not isinstance(thing, kind):
        raise NpuError(Code.PARAM_INVALID, f"{handle:#x} is no handle of a kernel's {kind.__name__[1:].lower()}")
    return thing


def _declare(
    header: Any, prototype: str, work: Callable[..., object], body: Callable[..., object] | None = None
) -> None:
    """Declare a call whose work is done in the program's process. `body` then gets what that work returns."""

    def before(*arguments: object) -> tuple[object]:
        try:
            return (work(*arguments),)
        except NpuError as error:
            return (_Refusal(error.code, error.message),)

    def run(me: HostThread, result: Any) -> object:
        if isinstance(result, _Refusal):
            raise NpuError(*result)
        return body(me, *result) if body else result

    header.call(prototype, run, "launch" if body else "local", before=before)


def _launched(function: _Function, arguments: bytes, blocks: int, stream: int, *more: int) -> tuple[object, ...]:
    """Return the arguments of `kernels.launch`."""
    from npudbg.frontends.native.ascendc import launches

    arguments = launches.with_device_addresses(
        arguments.ljust(launches.described(function.kernel).argument_bytes, b"\0")
    )
    kernel = launches.LaunchedKernel(function.kernel, function.body, arguments, blocks, *more)
    return stream, launches.facts_of(function.kernel).name, blocks, kernel, launches.words_of(arguments)


def _launch(kernel: int, body: int, arguments: int, blocks: int, stream: int, *more: int) -> tuple[object, ...]:
    facts = read_array("npudbg_kernel", kernel, 1)[0] if kernel else None
    if facts is None or None in (facts["name"], facts["parameter_names"], facts["file"]):
        raise NpuError(Code.INVALID_PARAM, "what stands before <<<>>> is no __global__ function that bisheng has built")
    return _launched(
        _Function(kernel, body), ctypes.string_at(arguments, facts["argument_bytes"]), blocks, stream, *more
    )


def _chip_fact(me: HostThread, name: str) -> int:
    chip = me.cluster.chip
    facts = capacities(chip) | {"l2": chip.memory.l2_bytes, "hbm": chip.memory.size_bytes}
    return (facts | {"cube": chip.cores.cube, "vector": chip.cores.vector}).get(name, 0)


def _torch_stream(device: int) -> tuple[int]:
    """Return the handle of PyTorch's current stream. That also makes its device's context the thread's own."""
    streams = sys.modules.get("npudbg.frontends.pytorch.streams")
    return (streams.current_stream(None if device < 0 else device).npu_stream if streams else 0,)


def _load(path: str, _: int = 0) -> int:
    try:
        return _handle_of(_Binary(path, ctypes.PyDLL(os.path.abspath(path))))
    except (OSError, UnicodeError) as error:
        raise NpuError(
            Code.PARAM_INVALID,
            f"{path} is no kernel file of npudbg's toolkit ({error}). Build it with ascendc_fatbin_library",
        ) from None


def _load_data(data: int, size_bytes: int, _: int) -> int:
    content = _bytes_at(data, size_bytes)
    file = os.memfd_create("kernel")  # It stays open, since the loader tells libraries apart by their paths.
    os.write(file, content)
    return _load(f"/proc/{os.getpid()}/fd/{file}")


def _function(handle: int, name: str) -> int:
    binary = _behind(handle, _Binary)
    try:
        describe = binary.library[f"npudbg_describe_{name}"]
    except AttributeError:
        raise NpuError(Code.PARAM_INVALID, f"{binary.path} has no kernel {name}") from None
    body = ctypes.c_size_t()
    describe.restype = ctypes.c_size_t
    return _handle_of(_Function(describe(ctypes.byref(body)), body.value))


def _unload(handle: int) -> None:
    _behind(handle, _Binary)  # Its code stays loaded, since tasks that are queued still need it.
    _objects[(handle - _FIRST_HANDLE) // 8] = None


def _name(handle: int, *_: int) -> str:
    return str(read_array("npudbg_kernel", _behind(handle, _Function).kernel, 1)[0]["name"])


def _bytes_at(pointer: int, size_bytes: int) -> bytes:
    if size_bytes and not (pointer and host_accessible(pointer, size_bytes, False)):
        raise NpuError(Code.INVALID_PARAM, f"there are no {size_bytes:,} bytes to read at {pointer:#x}")
    return ctypes.string_at(pointer, size_bytes) if size_bytes else b""


def _append(handle: int, data: bytes) -> int:
    parameters = _behind(handle, _Arguments).parameters
    parameters.append(_Parameter(data))
    return _handle_of(parameters[-1])


def _placeholder_buffer(_: int, handle: int, size_bytes: int) -> int:
    if size_bytes > _MOST_PLACEHOLDER_BYTES:
        raise NpuError(Code.INVALID_PARAM, f"a placeholder can hold {_MOST_PLACEHOLDER_BYTES:,} bytes at most")
    buffer = _behind(handle, _Parameter).host_buffer = ctypes.create_string_buffer(size_bytes)
    return ctypes.addressof(buffer)


def _update(_: int, handle: int, pointer: int, size_bytes: int) -> None:
    _behind(handle, _Parameter).data = _bytes_at(pointer, size_bytes)


def _finalize(handle: int) -> None:
    _behind(handle, _Arguments)


def _launch_packed(handle: int, blocks: int, pointer: int, size_bytes: int, stream: int) -> tuple[object, ...]:
    return _launched(_behind(handle, _Function), _bytes_at(pointer, size_bytes), blocks, stream)


def _launch_appended(handle: int, blocks: int, stream: int, _: int, arguments: int, __: int) -> tuple[object, ...]:
    """Return the bytes of the placeholders, and what makes the launch once they have their device addresses."""
    from npudbg.frontends.native.ascendc import launches

    function = _behind(handle, _Function)
    parameters = _behind(arguments, _Arguments).parameters
    offsets = [offset for _, offset, _, _ in launches.facts_of(function.kernel).parameters]

    def with_addresses(addresses: list[int]) -> tuple[object, ...]:
        packed = b""
        for parameter in parameters:  # Each goes to the next of the kernel's own parameters.
            packed = packed.ljust(min((offset for offset in offsets if offset >= len(packed)), default=0), b"\0")
            packed += parameter.data if parameter.host_buffer is None else addresses.pop(0).to_bytes(8, "little")
        return _launched(function, packed, blocks, stream)

    return [one.host_buffer.raw for one in parameters if one.host_buffer is not None], stays_here(with_addresses)


@compound
def _launch_with_copies(me: HostThread, buffers: list[bytes], with_addresses: Callable[[list[int]], Any]) -> None:
    addresses = []
    for data in buffers:
        address = memory.allocate(me, max(len(data), 1), 0, False)
        me.cluster.observer.taken_over(me.require_context().allocations[address])  # It goes with the context.
        source = pageable(np.frombuffer(data, np.uint8))
        copy(me, Place("device", address), len(data), source, len(data), ANY_KIND, None)
        addresses.append(address)
    kernels.launch(me, *with_addresses(addresses))


_declare(
    LAUNCHING,
    "aclrtLaunchAscendC(const npudbg_kernel *kernel, void *body, const void *arguments, uint32_t blocks, "
    "aclrtStream stream, int32_t cores, uint64_t tilingKey)",
    _launch,
    kernels.launch,
)
LAUNCHING.call("uint64_t aclrtAscendCChipFact(const char *name)", _chip_fact, "local")
LAUNCHING.call("void *aclrtTorchStream(int32_t device)", lambda _, handle: handle, "local", before=_torch_stream)
_OPTIONS = "aclrtBinaryLoadOptions *options, out aclrtBinHandle *binHandle"
_ARGUMENTS = "aclrtArgsHandle argsHandle"
_NEW_PARAMETER = "out aclrtParamHandle *paramHandle"
_LOCAL_CALLS: dict[str, Callable[..., object]] = {
    f"aclrtBinaryLoadFromFile(const char *binPath, {_OPTIONS})": _load,
    f"aclrtBinaryLoadFromData(const void *data, size_t length, const {_OPTIONS})": _load_data,
    "aclrtBinaryGetFunction(const aclrtBinHandle binHandle, const char *kernelName, out aclrtFuncHandle *funcHandle)": (
        _function
    ),
    "aclrtBinaryUnLoad(aclrtBinHandle binHandle)": _unload,
    "aclrtGetFunctionName(aclrtFuncHandle funcHandle, uint32_t maxLen, out(maxLen) char *name)": _name,
    f"aclrtKernelArgsInit(aclrtFuncHandle funcHandle, out {_ARGUMENTS.replace(' ', ' *')})": (
        lambda function: _handle_of(_Arguments(_behind(function, _Function)))
    ),
    f"aclrtKernelArgsAppend({_ARGUMENTS}, void *param, size_t paramSize, {_NEW_PARAMETER})": (
        lambda handle, pointer, size_bytes: _append(handle, _bytes_at(pointer, size_bytes))
    ),
    f"aclrtKernelArgsAppendPlaceHolder({_ARGUMENTS}, {_NEW_PARAMETER})": lambda handle: _append(handle, bytes(8)),
    f"aclrtKernelArgsGetPlaceHolderBuffer({_ARGUMENTS}, aclrtParamHandle paramHandle, size_t dataSize, "
    "out void **bufferAddr)": _placeholder_buffer,
    f"aclrtKernelArgsParaUpdate({_ARGUMENTS}, aclrtParamHandle paramHandle, void *param, size_t paramSize)": _update,
    f"aclrtKernelArgsFinalize({_ARGUMENTS})": _finalize,
}
for _prototype, _work in _LOCAL_CALLS.items():
    _declare(RT, _prototype, _work)
_declare(
    RT,
    "aclrtLaunchKernel(aclrtFuncHandle funcHandle, uint32_t blockDim, const void *argsData, size_t argsSize, "
    "aclrtStream stream)",
    _launch_packed,
    kernels.launch,
)
_declare(
    RT,
    "aclrtLaunchKernelWithConfig(aclrtFuncHandle funcHandle, uint32_t blockDim, aclrtStream stream, "
    f"aclrtLaunchKernelCfg *cfg, {_ARGUMENTS}, void *reserve)",
    _launch_appended,
    _launch_with_copies,
)
