"""The rows of a query as CSV or JSON."""

import csv
import json
import math
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path
from typing import TextIO

from npudbg.errors import NpudbgError
from npudbg.text import csv_cell

Rows = Iterable[Sequence[object]]


def _plain_value(value: object) -> object:
    """Return bytes as hexadecimal text, an infinity as "inf" or "-inf", and anything else as it is."""
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return value.hex() if isinstance(value, bytes) else value


def write_csv(file: TextIO, names: Sequence[str], rows: Rows) -> None:
    writer = csv.writer(file, lineterminator="\n")
    for row in chain([names], rows):
        writer.writerow([csv_cell(value) if isinstance(value, str) else _plain_value(value) for value in row])


def write_json(file: TextIO, names: Sequence[str], rows: Rows) -> None:
    """Write an array with one object on each line."""
    separator = "["
    for row in rows:
        file.write(separator + json.dumps(dict(zip(names, map(_plain_value, row), strict=True))))
        separator = ",\n "
    file.write("[]\n" if separator == "[" else "]\n")


def export(path: Path, names: Sequence[str], rows: Rows) -> None:
    """Write a new file in the format that its name ends with. If that fails on the way, no file is left."""
    write = {".csv": write_csv, ".json": write_json}.get(path.suffix.lower())
    if write is None:
        raise NpudbgError(f"Cannot tell the format of {path.name or 'that file'}. End its name with .csv or .json.")
    try:
        with path.open("x", encoding="utf-8", newline="") as file:
            try:
                write(file, names, rows)
            except BaseException:
                path.unlink()
                raise
    except (OSError, ValueError) as error:
        raise NpudbgError(f"Cannot write {path}: {getattr(error, 'strerror', error)}. Choose another name.") from None
