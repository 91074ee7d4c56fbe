"""Tells what kind of program a command line names, and how to start it."""

import os
import re
import shlex
import shutil
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from npudbg.errors import NpudbgError
from npudbg.runtime.host.run_folder import MODELLED_RANKS
from npudbg.settings.options import Options

MODULE = "-m"
"""Stands in the program's place when the first argument is a module to run."""
STANDINS = str(Path(__file__).parents[1] / "frontends" / "standins")
_NOTEBOOK_START = re.compile(rb'(\xef\xbb\xbf)?\s*\{\s*"(cells|metadata|nbformat)"\s*:')
_EXECUTABLE_START = b"\x7fELF"
_SHELL_SUFFIXES = (".sh", ".bash")
_LAUNCHERS = re.compile(r"torch\.distributed\.(run|launch)|(accelerate\.commands|deepspeed\.launcher)\..*")
"""Modules that only start other processes. Their sleeps must not take part in virtual time."""
_WHAT_TO_PASS = "Pass a Python or shell script, an executable, a command on the search path, or -m MODULE."


class Program(NamedTuple):
    words: list[str]
    is_python: bool
    """Whether npudbg runs the words itself, as `python WORDS` would. Otherwise they are a command line."""
    name: str
    """What to name its trace after."""


def with_standins(environment: Mapping[str, str]) -> dict[str, str]:
    """Return an environment in which Python finds the stand-ins for `acl` and `torch_npu`."""
    return {**environment, "PYTHONPATH": os.pathsep.join(filter(None, (STANDINS, environment.get("PYTHONPATH"))))}


def as_first_rank(options: Options) -> dict[str, str]:
    """Return the variables that a launcher would give rank 0 of the job that --ranks describes."""
    places = {"RANK": 0, "LOCAL_RANK": 0, "GROUP_RANK": 0, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 29500}
    sizes = {"WORLD_SIZE": options.ranks, "LOCAL_WORLD_SIZE": min(options.ranks, options.devices)}
    return {name: str(value) for name, value in {**places, **sizes, MODELLED_RANKS: options.ranks}.items()}


def on_search_path(name: str) -> str | None:
    """Find a command as a shell would, or else among those that were installed together with npudbg."""
    if os.sep in name:
        return None
    return shutil.which(name) or shutil.which(name, path=os.path.dirname(sys.executable))


def _start_of(program: str) -> bytes:
    try:
        with open(program, "rb") as file:
            return file.read(512)
    except OSError as error:
        raise NpudbgError(f"Cannot read the program {program}: {error.strerror}.") from None


def is_command(program: str) -> bool:
    """Return whether the word names something to run other than a plain Python script."""
    path = Path(program)
    if not path.exists():
        return program == MODULE or path.suffix in _SHELL_SUFFIXES or on_search_path(program) is not None
    if not (path.is_file() and os.access(path, os.R_OK)):
        return False
    return path.suffix in _SHELL_SUFFIXES or _start_of(program).startswith((_EXECUTABLE_START, b"#!"))


def _module(arguments: Sequence[str]) -> Program:
    name = arguments[0]
    if not all(part.isidentifier() for part in name.split(".")) or name.endswith(".py"):
        raise NpudbgError(f"{name} is not the name of a module. Write it like package.module, or leave out -m.")
    if _LAUNCHERS.fullmatch(name):
        return Program([sys.executable, MODULE, *arguments], False, _name_among(arguments, name))
    return Program([MODULE, *arguments], True, name.rpartition(".")[2])


def _name_among(arguments: Sequence[str], otherwise: str) -> str:
    """Return the name of the script that a launcher is given, if it is given one."""
    return next((Path(word).stem for word in arguments if word.endswith(".py")), otherwise)


def _is_this_python(executable: str) -> bool:
    same_environment = os.path.dirname(os.path.abspath(executable)) == os.path.dirname(sys.executable)
    return same_environment and os.path.samefile(executable, sys.executable)


def _executable(path: str, arguments: Sequence[str]) -> Program:
    if _is_this_python(path):
        if len(arguments) > 1 and arguments[0] == MODULE:
            return _module(arguments[1:])
        if arguments and arguments[0].endswith(".py"):
            return _file(arguments[0], arguments[1:])
    return Program([path, *arguments], False, _name_among(arguments, Path(path).stem))


def _refuse_data(program: str, start: bytes) -> None:
    if start.startswith(b"SQLite format 3"):
        raise NpudbgError(f"{program} is a database, not a program. To look at a trace, use `npudbg open`.")
    if Path(program).suffix.lower() == ".ipynb" or _NOTEBOOK_START.match(start):
        raise NpudbgError(
            f"{program} is a notebook, and npudbg runs scripts. Convert it with "
            f"`jupyter nbconvert --to script {shlex.quote(program)}`, and give npudbg the .py file that this writes."
        )
    if b"\0" in start:
        raise NpudbgError(f"{program} is not a Python script in UTF-8, nor an executable for Linux. {_WHAT_TO_PASS}")


def _file(program: str, arguments: Sequence[str]) -> Program:
    path = Path(program)
    if not path.is_file():
        problem = "is not a file" if path.exists() else "does not exist"
        raise NpudbgError(f"The program {program} {problem}. {_WHAT_TO_PASS}")
    start = _start_of(program)
    runnable = program if os.sep in program else os.path.join(os.curdir, program)
    if start.startswith(_EXECUTABLE_START):
        if not os.access(path, os.X_OK):
            raise NpudbgError(f"{program} may not be executed. Allow that with `chmod +x {shlex.quote(program)}`.")
        return _executable(runnable, arguments)
    first_line = os.fsdecode(start.partition(b"\n")[0]).strip()
    interpreter = first_line[2:].split(None, 1) if first_line.startswith("#!") else []
    if interpreter and path.suffix != ".py" and "python" not in first_line:
        return Program([*interpreter, runnable, *arguments], False, path.stem)
    if path.suffix in _SHELL_SUFFIXES:
        return Program([shutil.which("bash") or "/bin/sh", runnable, *arguments], False, path.stem)
    _refuse_data(program, start)
    return Program([program, *arguments], True, path.stem)


def find_program(program: str, arguments: Sequence[str]) -> Program:
    """Return how to start the program. A file of that name goes before a command on the search path."""
    if program == MODULE:
        return _module(arguments)
    if not os.path.isfile(program) and (found := on_search_path(program)):
        return _executable(found, arguments)
    return _file(program, arguments)
