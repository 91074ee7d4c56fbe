"""How the C API is declared. Headers, exported symbols and dispatch are all generated from these declarations.

A function is declared by its C prototype, in which the result may be left out if it is the header's status. Words
before a parameter say how it crosses into Python:

| Parameter | The body |
| --- | --- |
| A number, an enum, a handle or a plain pointer | gets a number |
| `const char *name` | gets the text |
| A pointer to a function | gets a callable, which takes up to three integers |
| A struct, or `in T *name` | gets the value; a struct is a dict of its fields |
| `in(count) T *name` | gets a tuple of that many values, and does not get `count` |
| `out T *name` | returns the value. With several such parameters it returns a tuple. |
| `out(room) T *name` | gets `room`, and returns a sequence or a text that fits |
| `inout T *name` | gets the value, and returns the new one |
| `optional` before one of these pointers | gets None for a null pointer, which otherwise fails the call |
"""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from npudbg.diagnosis.codes import Code

Body = Callable[..., Any]

TEXT = "s"
STRUCT = "S"
NOTHING = "v"
POINTER = "P"
FUNCTION = "F"
LETTERS = {
    "bool": "?",
    "char": "c",
    "int8_t": "b",
    "uint8_t": "B",
    "int16_t": "h",
    "uint16_t": "H",
    "int": "i",
    "int32_t": "i",
    "uint32_t": "I",
    "int64_t": "q",
    "uint64_t": "Q",
    "size_t": "Q",
    "float": "f",
    "double": "d",
    "void": NOTHING,
}
"""How each C type is stored, as a letter of the `struct` module or one of those above. Headers add their own types."""
STRUCTS: dict[str, tuple[str, str]] = {}
"""The keyword and the fields of each struct and union."""
HEADERS: dict[str, "Header"] = {}
FUNCTIONS: dict[str, "Function"] = {}

_PROTOTYPE = re.compile(r"(.*?)(\w+)\((.*)\)", re.S)
_PARAMETER = re.compile(r"(optional )?(?:(inout|in|out)(?:\((\w+)\))? )?((.*?)(\w+)((?:\[\w*\])*))")


class Parameter(NamedTuple):
    name: str
    declaration: str
    """The parameter as a header shows it."""
    c_type: str
    """The type of the value. If there is a `role`, that is the type pointed to."""
    role: str | None
    counted_by: str | None
    is_optional: bool


def letter_of(c_type: str) -> str:
    if c_type == "const char *":
        return TEXT
    return POINTER if "*" in c_type else LETTERS[c_type.removeprefix("const ")]


def _parameter(text: str) -> Parameter:
    found = _PARAMETER.fullmatch(text.strip())
    assert found, text
    optional, role, count, declaration, c_type, name, brackets = found.groups()
    c_type = c_type.strip()
    if brackets and not role:
        c_type += " *"
    elif role and not brackets:
        c_type = c_type.removesuffix("*")
    c_type = c_type.strip().removesuffix("const").strip()
    return Parameter(name, declaration.replace("* ", "*"), c_type, role, count, bool(optional))


@dataclass(eq=False)
class Function:
    """One function of the C API. One with no `body` is declared and exported, and fails by name when it is called."""

    header: "Header"
    name: str
    result: str
    parameter_text: str
    body: Body | None
    cost: str = "query"
    fallback: object = 0
    """What a function that has no status returns when it fails."""
    is_launch: bool = False
    """Whether the body returns what a repeat needs, as for `acl.op.execute`."""
    before: Callable[..., Iterable[object]] | None = None
    """Makes the body's arguments of the call's, where the words of a prototype cannot say how to read them."""
    after: Callable[..., object] | None = None
    """Gets the body's result and its arguments once the call has succeeded. It runs as the program's own code."""

    @cached_property
    def parameters(self) -> list[Parameter]:
        return [_parameter(text) for text in self.parameter_text.split(",") if text.strip()]

    @property
    def has_status(self) -> bool:
        return self.result == self.header.status

    @property
    def inputs(self) -> list[Parameter]:
        """The parameters that the body gets."""
        counts = {one.counted_by for one in self.parameters if one.role == "in"}
        return [one for one in self.parameters if one.role != "out" and one.name not in counts]

    @property
    def outputs(self) -> list[Parameter]:
        return [one for one in self.parameters if one.role in ("out", "inout")]


@dataclass(eq=False)
class Header:
    """One file under the toolkit's `include`. Its types come in the order of their declaration, then its functions."""

    path: str
    libraries: str = ""
    """The names by which programs link with its functions, such as `ascendcl`, between spaces."""
    includes: str = ""
    """Other headers, between spaces. A system header stands in angle brackets."""
    status: str = "aclError"
    null_code: int = Code.INVALID_PARAM
    """What a call returns for a null pointer."""
    status_of: Callable[[int], int] | None = None
    """Turns the runtime's error codes into the header's own."""
    is_private: bool = False
    """Whether only the library itself calls its functions. Their bodies get no thread, and leave no row."""
    parts: list[str] = field(default_factory=list)
    functions: list[Function] = field(default_factory=list)

    def __post_init__(self) -> None:
        HEADERS[self.path] = self

    def text(self, text: str) -> None:
        """Add C as it is."""
        self.parts.append(text.strip("\n"))

    def alias(self, names: str, c_type: str) -> None:
        for name in names.split():
            LETTERS[name] = letter_of(c_type)
            self.parts.append(f"typedef {c_type} {name};".replace("* ", "*"))

    def opaque(self, names: str) -> None:
        """Declare structs that programs know only by pointer."""
        self.parts.append("\n".join(f"typedef struct {name} {name};" for name in names.split()))

    def callback(self, name: str, parameters: str, result: str = "void") -> None:
        LETTERS[name] = FUNCTION
        self.parts.append(f"typedef {result} (*{name})({parameters});")

    def enum(self, name: str, prefix: str, members: str) -> None:
        """Declare an enum. Its members stand between spaces, each with `=value` unless it follows the one before."""
        LETTERS[name] = "i"
        lines = "".join(f"    {prefix}{member.replace('=', ' = ')},\n" for member in members.split())
        self.parts.append(f"typedef enum {name} {{\n{lines}}} {name};")

    def macros(self, prefix: str, members: str) -> None:
        """Define macros, given as `NAME=value` between spaces."""
        self.parts.append("\n".join(f"#define {prefix}{member.replace('=', ' ', 1)}" for member in members.split()))

    def struct(self, name: str, fields: str, keyword: str = "struct") -> None:
        """Declare a struct. Its fields stand between semicolons, and an array's length is a number."""
        LETTERS[name] = STRUCT
        STRUCTS[name] = keyword, fields
        lines = "".join(f"    {text.strip()};\n" for text in fields.split(";"))
        self.parts.append(f"typedef {keyword} {name} {{\n{lines}}} {name};")

    def union(self, name: str, fields: str) -> None:
        self.struct(name, fields, "union")

    def call(self, prototype: str, body: Body | None, cost: str = "query", **more: Any) -> Function:
        """Declare a function. Its body takes the calling thread first. `more` sets further fields of `Function`."""
        found = _PROTOTYPE.fullmatch(prototype.strip())
        assert found, prototype
        result, name, parameters = found.groups()
        if (earlier := FUNCTIONS.get(name)) is not None:
            assert earlier.body is None, f"{name} is declared twice"
            earlier.header.functions.remove(earlier)
        function = FUNCTIONS[name] = Function(self, name, result.strip() or self.status, parameters, body, cost, **more)
        self.functions.append(function)
        return function

    def unsimulated(self, prototypes: str) -> None:
        """Declare functions, between semicolons, that programs can link with but not call. `call` overrides this."""
        for prototype in filter(str.strip, prototypes.split(";")):
            found = _PROTOTYPE.fullmatch(prototype.strip())
            assert found, prototype
            if found[2] not in FUNCTIONS:
                self.call(prototype, None)
