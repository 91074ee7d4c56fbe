"""Reads the file of --insert_op_conf: protobuf text, with one `aipp_op { ... }` block for each input.

Every value keeps its line, because most mistakes show only beside the model.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from npudbg.errors import NpudbgError
from npudbg.kernels.aipp import DEFAULTS, FORMATS, LIMITS, Aipp
from npudbg.text import suggestion

_TOKEN = re.compile(r"""#.*|"[^"]*"|'[^']*'|[{}:]|[^\s{}:#,;]+""")
_NUMBERED = {
    **{f"matrix_r{at // 3}c{at % 3}": ("matrix", at) for at in range(9)},
    **{f"{name}_{at}": (name, at) for name in ("input_bias", "output_bias") for at in range(3)},
    **{f"{name}_{at}": (name, at) for name in ("mean_chn", "min_chn", "var_reci_chn") for at in range(4)},
}
"""The keys that are one item of a setting."""
_RESERVED = {
    **dict.fromkeys(("resize", "support_rotation", "single_line_mode"), False),
    **dict.fromkeys(("resize_output_w", "resize_output_h", "raw_rgbir_to_f16_n", "input_edge_idx"), 0),
    "cpadding_value": 0.0,
}
_KEYS: dict[str, Any] = {
    "aipp_mode": "",
    "related_input_rank": 0,
    "related_input_name": "",
    "max_src_image_size": 0,
    **{key: default for key, default in DEFAULTS.items() if not isinstance(default, tuple)},
    **{key: DEFAULTS[name][at] for key, (name, at) in _NUMBERED.items()},
    **_RESERVED,
}
"""Every key with its default, whose type is that of its values."""
_WORDS = {"aipp_mode": ("static", "dynamic"), "input_format": tuple(FORMATS)}
_BOOLEANS = {"true": True, "t": True, "1": True, "false": False, "f": False, "0": False}
_WHOLE_NUMBER = re.compile(r"[+-]?[0-9]{1,10}")
_NUMBER = re.compile(r"[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)(e[+-]?[0-9]+)?f?", re.IGNORECASE)
_LONGEST_TOKEN = 200


class _Token(NamedTuple):
    text: str
    line: int


@dataclass
class Block:
    """One `aipp_op`, with the value and the line of each key that it gives."""

    path: str
    line: int
    values: dict[str, Any] = field(default_factory=dict)
    lines: dict[str, int] = field(default_factory=dict)

    def __getitem__(self, key: str) -> Any:
        return self.values.get(key, _KEYS[key])

    def error(self, why: str, *keys: str) -> NpudbgError:
        """Return an error at the line of the first of these keys that the block gives, or else at its own."""
        return _error(self.path, next((self.lines[key] for key in keys if key in self.lines), self.line), why)

    @property
    def settings(self) -> Aipp:
        fields = {key: self[key] for key in DEFAULTS if key in _KEYS}
        for key, (name, _) in _NUMBERED.items():
            fields[name] = (*fields.get(name, ()), self[key])
        return Aipp(**fields)


def _error(path: str, line: int, why: str) -> NpudbgError:
    return NpudbgError(f"{path}, line {line}: {why}")


def _tokens(text: str) -> Iterator[_Token]:
    for number, line in enumerate(re.split(r"\r\n?|\n", text), 1):
        yield from (_Token(word[:_LONGEST_TOKEN], number) for word in _TOKEN.findall(line) if word[0] != "#")


def _number(key: str, text: str) -> float:
    is_whole = isinstance(_KEYS[key], int)
    if not (_WHOLE_NUMBER if is_whole else _NUMBER).fullmatch(text):
        advice = f". A mean with a fraction goes into {key.replace('mean', 'min')}" if key.startswith("mean") else ""
        raise ValueError(f"{key} is {text!r}, but must be a {'whole ' if is_whole else ''}number{advice}")
    value = int(text) if is_whole else float(text.rstrip("fF"))
    lowest, highest = LIMITS.get(_NUMBERED[key][0] if key in _NUMBERED else key, (0, 2**31 - 1))
    if not lowest <= value <= highest:
        raise ValueError(f"{key} is {text}, but must be from {lowest:.0f} to {highest:.0f}")
    return value


def _value(key: str, text: str) -> Any:
    """Return a key's value, or raise ValueError with what is wrong."""
    text = text.strip("\"'")
    if key in _WORDS:
        for word in _WORDS[key]:
            if word.lower() == text.lower():
                return word
        raise ValueError(f"{key} is {text!r}.{suggestion(text, _WORDS[key])} Give one of {', '.join(_WORDS[key])}")
    if isinstance(_KEYS[key], bool):
        if text.lower() not in _BOOLEANS:
            raise ValueError(f"{key} is {text!r}, but must be true or false")
        return _BOOLEANS[text.lower()]
    return text if isinstance(_KEYS[key], str) else _number(key, text)


def _read_pair(block: Block, name: _Token, tokens: Iterator[_Token]) -> None:
    key = name.text.lower()
    try:
        if key == "aipp_op":
            raise ValueError(f"the aipp_op of line {block.line} is still open. Close it with }}")
        if key not in _KEYS:
            raise ValueError(f"{name.text!r} is no key of aipp_op.{suggestion(key, _KEYS)} Write lines as key: value")
        colon = next(tokens, name)
        given = next(tokens, colon)
        if colon.text != ":" or given.text in "{}:" or given.text in _KEYS:
            raise ValueError(f"{key} needs a colon and then a value")
        value = _value(key, given.text)
        if block.values.setdefault(key, value) != value:
            raise ValueError(f"{key} has another value in line {block.lines[key]}. Keep one of them")
    except ValueError as error:
        raise _error(block.path, name.line, str(error)) from None
    block.lines[key] = name.line


def _read_block(path: str, first: _Token, tokens: Iterator[_Token]) -> Block:
    opening = next(tokens, first)
    if opening.text == ":":
        opening = next(tokens, first)
    if (first.text.lower(), opening.text) != ("aipp_op", "{"):
        raise _error(path, first.line, f"found {first.text!r} where `aipp_op {{` belongs. Start a comment with #")
    block = Block(path, first.line)
    for token in tokens:
        if token.text == "}":
            return block
        _read_pair(block, token, tokens)
    raise block.error("this aipp_op is never closed. End it with }")


def parse(text: str, path: str) -> list[Block]:
    tokens = _tokens(text)
    blocks = [_read_block(path, first, tokens) for first in tokens]
    if not blocks:
        raise _error(path, 1, "there is no `aipp_op { ... }` in it")
    for block in blocks:
        if not block["aipp_mode"]:
            raise block.error("this aipp_op has no aipp_mode. Add `aipp_mode: static`, or dynamic")
        if block["resize"]:
            raise block.error("AIPP does not resize. Take `resize` out, and resize with DVPP before it", "resize")
    return blocks
