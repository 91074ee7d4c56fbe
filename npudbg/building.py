"""Compiles the native parts that depend on the user's machine, on their first use, and keeps them."""

import fcntl
import os
import platform
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from time import monotonic

import xxhash

from npudbg.errors import NpudbgError
from npudbg.folders import cache_folder

_COMPILERS = {"C": ("CC", "cc"), "C++": ("CXX", "c++")}
"""For each language, the variable that names its compiler, and the usual name."""
_LINES_SHOWN = 30


def compiler(language: str) -> list[str]:
    """Return the command of the compiler for "C" or "C++"."""
    variable, usual_name = _COMPILERS[language]
    command = shlex.split(os.environ.get(variable, "")) or [usual_name]
    if shutil.which(command[0]) is None:
        raise NpudbgError(
            f"npudbg needs a {language} compiler for this, and cannot find `{command[0]}`. "
            f"Install one, as with `apt install build-essential`, or name yours in {variable}."
        )
    return command


def _run(command: Sequence[str | Path]) -> None:
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    if done.returncode:
        first_lines = "\n".join(done.stderr.splitlines()[:_LINES_SHOWN])
        raise NpudbgError(f"`{command[0]}` failed. Name another compiler in CC or CXX. It said:\n{first_lines}")


def run_compilers(commands: Iterable[Sequence[str | Path]]) -> None:
    """Run compiler commands side by side, one on each core."""
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(_run, commands))


def built_folder(
    name: str, title: str, inputs: Iterable[str | bytes], build: Callable[[Path], None], parent: Path | None = None
) -> Path:
    """Return the folder that `build` has filled from these inputs, and have it do so now if it has not yet.

    The folder is in `parent`, or else in the user's cache. Processes that need it at the same time wait for one build.
    """
    hasher = xxhash.xxh3_64(f"{sys.version} {platform.machine()}".encode())
    for part in inputs:
        hasher.update(os.fsencode(part))
    folder = (parent or cache_folder("built")) / f"{name}-{hasher.hexdigest()}"
    finished = folder / ".finished"
    if finished.exists():
        return folder
    try:
        with folder.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not finished.exists():
                print(f"npudbg: building {title}. This happens only once.", file=sys.stderr, flush=True)
                start_s = monotonic()
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir()
                build(folder)
                finished.touch()
                print(f"npudbg: built {title} in {monotonic() - start_s:.0f} s.", file=sys.stderr, flush=True)
    except OSError as error:
        raise NpudbgError(
            f"Cannot build {title} in {folder}: {error.strerror}. Set XDG_CACHE_HOME to a writable folder."
        ) from None
    return folder
