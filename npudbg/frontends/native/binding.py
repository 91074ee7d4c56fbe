"""Ties a C function to its body, at its first call. The toolkit's library imports this module."""

import ctypes
import threading
import traceback
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NoReturn

from npudbg._core import native
from npudbg._core.host import Closed
from npudbg.diagnosis.codes import Code
from npudbg.errors import NpudbgError, NpuError
from npudbg.frontends.acl.table import launch_entry
from npudbg.frontends.native import catalog, program
from npudbg.frontends.native.declarations import (
    FUNCTION,
    FUNCTIONS,
    STRUCT,
    Body,
    Function,
    Header,
    Parameter,
    letter_of,
)
from npudbg.frontends.native.structs import Layout, ctype_of
from npudbg.runtime.host.entries import Entry, Style
from npudbg.runtime.ops.recorded import NO_OPERATION
from npudbg.runtime.state.process import HostThread

_STATUS = "!"


def _argument(function: Function, parameter: Parameter) -> native.Argument:
    names = [one.name for one in function.parameters]
    letter = letter_of(parameter.c_type)
    return native.Argument(
        parameter.name,
        names.index(parameter.name),
        letter,
        ctypes.sizeof(ctype_of(parameter.c_type)),
        parameter.role is not None or letter == STRUCT,
        -1 if parameter.counted_by is None else names.index(parameter.counted_by),
        parameter.is_optional,
        Layout(parameter.c_type) if letter == STRUCT else program.ProgramFunction if letter == FUNCTION else None,
    )


def _not_simulated(name: str, me: HostThread, *_: object) -> NoReturn:
    why = f"{name} is not simulated by npudbg"
    me.cluster.tell(f"{why}, so it fails. docs/native-calls.md lists the calls that are.")
    me.cluster.recording.meta("unsupported_call", name)
    raise NpuError(Code.API_NOT_SUPPORT, why)


def _with_own_codes(header: Header, body: Body) -> Body:
    """Return the body, made to fail with the header's codes in place of the runtime's."""
    status_of = header.status_of
    if status_of is None:
        return body

    def translated(me: HostThread, *arguments: object) -> object:
        try:
            return body(me, *arguments)
        except NpuError as error:
            if status_of(error.code) != error.code and not me.call.submitted:
                me.call.operation_id = NO_OPERATION  # A replay would get the runtime's code, and see a difference.
            raise NpuError(status_of(error.code), error.message) from None

    return translated


@cache
def _refuser(function: Function) -> Entry:
    """Return what takes the place of the function when its arguments cannot be read."""

    def refuse(_: HostThread, is_null: bool, why: str) -> NoReturn:
        raise NpuError(function.header.null_code if is_null else Code.INVALID_PARAM, f"{function.name}: {why}")

    return Entry(function.name, _with_own_codes(function.header, refuse), "local")


def _entry(function: Function) -> Callable[..., Any]:
    body = _with_own_codes(function.header, function.body or partial(_not_simulated, function.name))
    if function.header.is_private:
        return body
    if function.is_launch:
        entry: Entry = launch_entry(function.name, body, Style.RAISES, None)
    else:
        entry = Entry(function.name, body, function.cost)
    return partial(_run_between, function, entry) if function.before or function.after else entry


def _run_between(function: Function, entry: Entry, *arguments: object) -> object:
    """Run the entry between what its function has the program's own process do before and after."""
    if function.before:
        try:
            arguments = tuple(function.before(*arguments))
        except NpuError as error:
            _refuser(function)(False, error.message)
    result = entry(*arguments)
    if function.after:
        function.after(result, *arguments)
    return result


def bind(name: str) -> native.Binding:
    function = catalog.find(name)
    if function is None:
        raise NpudbgError(f"{name} is from the toolkit of another npudbg. Run `npudbg sdk`, and use that one.")
    is_read = function.body is not None
    return native.Binding(
        _entry(function),
        _refuser(function),
        tuple(_argument(function, one) for one in function.inputs if is_read),
        tuple(_argument(function, one) for one in function.outputs if is_read),
        _STATUS if function.has_status else letter_of(function.result),
        function.fallback,
        NpuError,
        function.is_launch,
    )


def _failed(name: str, error: BaseException) -> int:
    """Deal with an exception that C cannot carry. Return what the call gives the program."""
    if isinstance(error, Closed):  # The run is over, and the process is about to end.
        threading.Event().wait()
    if isinstance(error, KeyboardInterrupt):
        program.interrupt_again()
    elif isinstance(error, NpudbgError):
        program.say(str(error))
    else:
        program.say(f"{name} has failed inside npudbg:\n{''.join(traceback.format_exception(error))}")
    function = FUNCTIONS.get(name)
    return Code.ACL_INTERNAL_ERROR if function is None or function.has_status else 0


native.serve(bind, _failed)
