"""Finds, reads and checks chip descriptions."""

import json
import re
import tomllib
from pathlib import Path
from typing import Any

import msgspec

from npudbg.chips.chip import Chip
from npudbg.errors import NpudbgError
from npudbg.text import encoding_of, parse_size, suggestion

DEFAULT_CHIP = "Ascend910B3"
VERSION = 1
_FOLDER = Path(__file__).parent
_LARGEST_FILE = 1 << 20
_SHORT_NAMES = {"310b": "310b1", "310p": "310p3", "a2": "910b3", "a3": "910_9391"}


def chip_names() -> list[str]:
    return sorted(path.stem for path in _FOLDER.glob("*.toml"))


def load_chip(name_or_path: str) -> Chip:
    """Load a built-in chip by its name (any letter case, `Ascend` optional), or a user's TOML file."""
    path = _built_in(name_or_path)
    if path is None:
        path = Path(name_or_path)
        if path.suffix.lower() != ".toml" and not path.exists():
            raise NpudbgError(_unknown(name_or_path) + " Pass one of them, or the path of a TOML file.")
    fields = _fields(path)
    try:
        return msgspec.convert(fields, Chip)
    except msgspec.ValidationError as error:
        raise NpudbgError(
            f"{path} is not a valid chip description: {explain(error)}. "
            f'`npudbg chips {DEFAULT_CHIP}` prints a whole one; with `base = "{DEFAULT_CHIP}"` '
            "a file needs only the fields that differ."
        ) from None


def toml_lines(fields: dict[str, Any], table: str = "") -> list[str]:
    """Write fields as TOML. `table` is the name of the table that holds them, with a dot at its end."""
    fields = msgspec.to_builtins(fields)
    plain = {key: value for key, value in fields.items() if not isinstance(value, dict)}
    lines = ["", f"[{table[:-1]}]"] if table and plain else []
    lines += [f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in plain.items()]
    for key, value in fields.items():
        if key not in plain:
            lines += toml_lines(value, f"{table}{key}.")
    return lines


def as_toml(chip: Chip) -> str:
    return "\n".join(toml_lines(msgspec.to_builtins(chip))) + "\n"


def _built_in(name: str) -> Path | None:
    short = name.strip().lower().removeprefix("ascend")
    wanted = "ascend" + _SHORT_NAMES.get(short, short)
    return next((_FOLDER / f"{known}.toml" for known in chip_names() if known.lower() == wanted), None)


def _unknown(name: str) -> str:
    return f"Unknown chip {name!r}.{suggestion(name, chip_names())} Known chips: {', '.join(chip_names())}."


def explain(error: msgspec.ValidationError) -> str:
    """Reword msgspec's message for someone who is editing a TOML file."""
    text = re.sub(r" - at `\$\.?(.*)`", r" at `\1`", str(error))
    return text.replace("Object contains unknown", "unknown").replace("Object missing", "missing")


def read_toml(path: Path, kind: str = "chip") -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            raw = file.read(_LARGEST_FILE + 1)
    except OSError as error:
        raise NpudbgError(f"Cannot read the {kind} file {path}: {error.strerror}. Check the path.") from None
    if len(raw) > _LARGEST_FILE:
        raise NpudbgError(f"{path} is over 1 MiB, too large for a {kind} description. Check the path.")
    encoding = "utf_8" if path.is_relative_to(_FOLDER) else encoding_of(raw)  # Every run reads a built-in file.
    try:
        return tomllib.loads(raw.decode(encoding).removeprefix("\ufeff"))
    except UnicodeDecodeError:
        raise NpudbgError(f"{path} is not UTF-8 text. Save the {kind} file as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise NpudbgError(f"{path} is not valid TOML: {error}. Mend the file there.") from None


def check_version(path: Path, fields: dict[str, Any], kind: str = "chip") -> None:
    version = fields.get("version")
    if type(version) is not int or version < 1:
        raise NpudbgError(f"{path} has no valid `version`. Begin a {kind} file with `version = {VERSION}`.")
    if version > VERSION:
        raise NpudbgError(
            f"{path} uses {kind} format version {version}; this npudbg reads up to {VERSION}. Upgrade npudbg to use it."
        )


def _fields(path: Path) -> dict[str, Any]:
    """Read a chip's file, with its sizes parsed and the fields of its base and its fitted families merged in."""
    fields = read_toml(path)
    check_version(path, fields)
    for section in filter(lambda value: isinstance(value, dict), fields.values()):
        for key, value in section.items():
            if key.endswith("_bytes") and isinstance(value, str):
                try:
                    section[key] = parse_size(value)
                except NpudbgError as error:
                    raise NpudbgError(f"{path}, `{key}`: {error}") from None
    if "base" in fields:
        base_name = str(fields.pop("base"))
        base = _built_in(base_name)
        if base is None:
            raise NpudbgError(f"{path}, `base`: {_unknown(base_name)}")
        fields = _merged(_fields(base), fields)
    if path.parent == _FOLDER and "fitted" in fields:
        fitted = read_toml(_FOLDER / "fitted" / f"{fields.pop('fitted')}.toml")
        fields |= fitted
    return fields


def _merged(base: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    tables = [key for key, value in own.items() if isinstance(value, dict) and isinstance(base.get(key), dict)]
    return base | own | {key: _merged(base[key], own[key]) for key in tables}
