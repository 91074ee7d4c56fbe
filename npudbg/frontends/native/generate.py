"""Writes the C side of the declarations: the headers, and a stub for each function that leads it into Python."""

import re
from collections.abc import Iterable

from npudbg.frontends.native.declarations import NOTHING, STRUCT, Function, Header, Parameter, letter_of

_REALS = ("f", "d")
_KEEP_CALLER = """/* A call that ends a function may become a jump, and lose its line. Only clang can forbid that. */
#if defined(__clang__) && !defined(NPUDBG_CALL)
#define NPUDBG_CALL __attribute__((not_tail_called))
#elif !defined(NPUDBG_CALL)
#define NPUDBG_CALL
#endif"""


def _prototype(function: Function) -> str:
    parameters = ", ".join(one.declaration for one in function.parameters) or "void"
    return f"{function.result} {function.name}({parameters})".replace("* ", "*")


def _include(path: str, header: Header) -> str:
    """Return the line that includes a file. It is named from the header's own folder, which any `-I` then finds."""
    if path.startswith("<"):
        return f"#include {path}"
    return f'#include "{"../" * header.path.count("/")}{path}"'


def header_text(header: Header) -> str:
    guard = "NPUDBG_" + re.sub(r"\W", "_", header.path).upper()
    declared = [
        f"NPUDBG_CALL {_prototype(one)};{'' if one.body else ' /* Not simulated. */'}" for one in header.functions
    ]
    sections = [
        "/* npudbg's simulated stand-in for the vendor's header of this name. It is generated, so do not edit it. */",
        f"#ifndef {guard}\n#define {guard}",
        "\n".join(_include(path, header) for path in header.includes.split()),
        _KEEP_CALLER if declared else "",
        '#ifdef __cplusplus\nextern "C" {\n#endif',
        *header.parts,
        "\n".join(declared),
        "#ifdef __cplusplus\n}\n#endif",
        "#endif\n",
    ]
    return "\n\n".join(filter(None, sections))


def _word(parameter: Parameter) -> str:
    """Return the expression for the 64 bits in which an argument crosses."""
    letter = None if parameter.role else letter_of(parameter.c_type)
    if letter in _REALS:
        return f"word_of_real({parameter.name})"
    return f"(uint64_t)&{parameter.name}" if letter == STRUCT else f"(uint64_t){parameter.name}"


def _stub(function: Function) -> str:
    words = ", ".join(map(_word, function.parameters)) or "0"
    crossing = f'cross(&npudbg_slot, "{function.name}", (const uint64_t[]){{{words}}})'
    letter = letter_of(function.result)
    if letter in _REALS:
        crossing = f"real_of_word({crossing})"
    statement = crossing if letter == NOTHING else f"return ({function.result}){crossing}"
    exported = "" if function.header.is_private else "EXPORTED "
    return f"{exported}{_prototype(function)} {{\n    static void *npudbg_slot;\n    {statement};\n}}\n"


def stubs_text(headers: Iterable[Header]) -> str:
    """Return a C file that defines the functions of these headers."""
    headers = [header for header in headers if header.functions]
    includes = ['#include "library.h"\n', *(f'#include "{header.path}"\n' for header in headers)]
    return "".join(includes + [_stub(function) for header in headers for function in header.functions])
