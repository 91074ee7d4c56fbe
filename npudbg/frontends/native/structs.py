"""Reads and writes the program's structs, as dicts of their fields."""

import ctypes
import re
from functools import cache
from typing import Any

from npudbg._core.memory import host_accessible
from npudbg.diagnosis.codes import Code
from npudbg.errors import NpuError
from npudbg.frontends.native.declarations import FUNCTION, POINTER, STRUCT, STRUCTS, TEXT, letter_of

_FIELD = re.compile(r"(.*?)(\w+)((?:\[\d+\])*)")
_SCALARS = (ctypes.c_bool, ctypes.c_char, ctypes.c_int8, ctypes.c_uint8, ctypes.c_int16, ctypes.c_uint16)
_WIDE_SCALARS = (ctypes.c_int32, ctypes.c_uint32, ctypes.c_int64, ctypes.c_uint64, ctypes.c_float, ctypes.c_double)
_BY_LETTER: dict[str, Any] = dict(zip("?cbBhHiIqQfd", _SCALARS + _WIDE_SCALARS, strict=True))
_BY_LETTER |= {POINTER: ctypes.c_size_t, FUNCTION: ctypes.c_size_t, TEXT: ctypes.c_char_p}


@cache
def ctype_of(c_type: str) -> Any:
    """Return the ctypes class that is laid out as a C type of the headers."""
    if letter_of(c_type) != STRUCT:
        return _BY_LETTER[letter_of(c_type)]
    keyword, text = STRUCTS[c_type.removeprefix("const ")]
    fields = []
    for declaration in text.split(";"):
        found = _FIELD.fullmatch(declaration.strip())
        assert found, declaration
        kind = ctype_of(found[1].strip())
        for length in reversed(re.findall(r"\d+", found[3])):
            kind *= int(length)
        fields.append((found[2], kind))
    return type(c_type, (ctypes.Union if keyword == "union" else ctypes.Structure,), {"_fields_": fields})


def read_array(c_type: str, address: int, count: int) -> list[Any]:
    """Return the values of an array in the program's memory. It is empty if the pointer is null."""
    if address == 0 or count <= 0:
        return []
    size_bytes = count * ctypes.sizeof(ctype_of(c_type))
    if not host_accessible(address, size_bytes, False):
        raise NpuError(Code.INVALID_PARAM, f"an array is shorter than the {count:,} elements that it is said to have")
    values: list[Any] = _plain((ctype_of(c_type) * count).from_address(address))
    return values


def _plain(value: Any) -> Any:
    if isinstance(value, ctypes.Structure | ctypes.Union):
        return {name: _plain(getattr(value, name)) for name, *_ in value._fields_}
    if isinstance(value, ctypes.Array):
        return [_plain(item) for item in value]
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _fill(target: Any, value: Any) -> None:
    """Copy a dict into a struct, or a list into an array. What does not fit is cut off."""
    if isinstance(target, ctypes.Array):
        for index, item in enumerate(value[: len(target)]):
            if isinstance(item, dict | list | tuple):
                _fill(target[index], item)
            else:
                target[index] = item
        return
    for name, item in value.items():
        if isinstance(item, str):
            setattr(target, name, item.encode()[: getattr(type(target), name).size - 1])
        elif isinstance(item, dict | list | tuple):
            _fill(getattr(target, name), item)
        else:
            setattr(target, name, item)


class Layout:
    """How the core reads and writes one kind of struct."""

    def __init__(self, c_type: str) -> None:
        self._kind = ctype_of(c_type)
        self.size_bytes = ctypes.sizeof(self._kind)

    def read(self, address: int) -> Any:
        return _plain(self._kind.from_address(address))

    def write(self, address: int, value: dict[str, Any]) -> None:
        """Write the fields that the dict names, and zeros into the others."""
        ctypes.memset(address, 0, self.size_bytes)
        _fill(self._kind.from_address(address), value)
