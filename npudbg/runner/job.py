"""What the process that hosts a run's engine starts with."""

from typing import NamedTuple

from msgspec import Struct

from npudbg.settings.options import Options


class Descriptors(NamedTuple):
    buffer: int
    """The record buffer."""
    lifeline: int
    """A socket that closes when the process that writes the trace has gone."""
    door: int
    """The run's listening socket."""
    control: int | None = None
    """A socket for the messages of orders.py, one JSON value a line. Only a debugged run has one."""


class Job(Struct, frozen=True):
    options: Options
    descriptors: Descriptors
    command_pid: int | None = None
    """The process that npudbg started, if that is not the one that hosts the engine."""
