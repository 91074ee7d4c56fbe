"""Reads the small text files that the converter's options name."""

from pathlib import Path

from npudbg.errors import NpudbgError
from npudbg.text import encoding_of

_LARGEST_FILE = 1 << 20


def read_text(path: str, option: str) -> str:
    try:
        with Path(path).open("rb") as file:
            raw = file.read(_LARGEST_FILE + 1)
    except OSError as error:
        raise NpudbgError(f"--{option} names {path}, which cannot be read: {error.strerror}. Check the path") from None
    if len(raw) > _LARGEST_FILE:
        raise NpudbgError(f"--{option} names {path}, which is over 1 MiB. Check the path")
    return raw.decode(encoding_of(raw), "replace").removeprefix("\ufeff")
