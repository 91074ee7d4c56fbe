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

    @property
    def open_files(self) -> list[int]:
        return [descriptor for descriptor in self.descriptors if descriptor is not None]


class Service(Struct, frozen=True):
    """What a process starts with that hosts the engine for others, and has no program of its own."""

    job: Job
    folder: str
    command_pid: int
    first_client: int
    """The descriptor of the connection that made an engine necessary."""
