"""Gives a run its engine, when one of its processes first needs a device.

The process that npudbg started hosts the engine itself, so that a lone program runs at full speed. If a descendant
comes first, the command is a launcher or a script, and the engine gets a process of its own, which outlives any rank.
"""

import os
import select
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from typing import Any

import msgspec

from npudbg.runner.job import Descriptors, Job, Service
from npudbg.runner.sweep import Keeper, outside_the_run
from npudbg.runtime.host.clients import messages
from npudbg.runtime.host.run_folder import pid_behind, socket_address
from npudbg.settings.options import Options


class Reception:
    """Owns the run's folder and socket. `buffer` and `control` are the descriptors of those names in a job."""

    def __init__(self, options: Options, buffer: int, control: int | None) -> None:
        self._options = options
        self._buffer = os.dup(buffer)
        self._control = None if control is None else os.dup(control)
        self.folder = tempfile.mkdtemp(prefix="npudbg-")
        self._keeper = Keeper(self.folder)
        self._door = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with socket_address(self.folder) as address:
            self._door.bind(address)
            os.chmod(address, 0o600)
        self._door.listen(socket.SOMAXCONN)
        self._lifeline: socket.socket | None = None
        """Its other end is the engine's. Each side sees by it that the other has gone."""
        self.service: subprocess.Popen[bytes] | None = None

    @property
    def watched(self) -> socket.socket:
        """The socket that becomes readable when there is something to do."""
        return self._lifeline or self._door

    def new_job(self) -> Job:
        """Return what a new engine starts with. Once it has that, `handed_over` must follow."""
        self._lifeline, theirs = socket.socketpair()
        return Job(self._options, Descriptors(self._buffer, theirs.detach(), self._door.fileno(), self._control))

    def handed_over(self, job: Job) -> None:
        os.close(job.descriptors.lifeline)

    def attend(self, command_pid: int, is_unused: bool, streams: dict[str, Any]) -> None:
        """Answer a process that needs an engine. A second engine can follow only one that has recorded no call."""
        if not select.select([self.watched], [], [], 0)[0]:
            return
        if self._lifeline:
            self._lifeline.close()
            self._lifeline = None
            return
        with self._door.accept()[0] as connection, suppress(ConnectionError):
            if not is_unused:
                messages.receive(connection)
                why = "The process that simulated this run's devices has ended, so no other can use them any more."
                messages.send(connection, messages.Refusal(why))
                return
            job = self.new_job()
            try:
                if pid_behind(connection) == command_pid:
                    messages.receive(connection)
                    messages.send(connection, messages.BeHost(msgspec.Raw(msgspec.json.encode(job))), job.open_files)
                else:
                    self._start_service(Service(job, self.folder, command_pid, connection.fileno()), streams)
            finally:
                self.handed_over(job)

    def _start_service(self, service: Service, streams: dict[str, Any]) -> None:
        self.service = subprocess.Popen(
            [sys.executable, "-P", "-m", "npudbg.runner.service", msgspec.json.encode(service).decode()],
            pass_fds=[*service.job.open_files, service.first_client],
            stdin=subprocess.DEVNULL,
            stdout=streams.get("stdout"),
            stderr=streams.get("stderr"),
            env=outside_the_run(streams["env"]),
            start_new_session=True,  # Ctrl-C is for the program.
        )

    @property
    def is_serving(self) -> bool:
        return self.service is not None and self.service.poll() is None

    def stop_service(self) -> None:
        if self.service:
            self.service.kill()
            self.service.wait()

    def close(self) -> None:
        for one in (self._lifeline, self._door):
            if one:
                one.close()
        for descriptor in (self._buffer, self._control):
            if descriptor is not None:
                os.close(descriptor)
        shutil.rmtree(self.folder, ignore_errors=True)
        self._keeper.dismiss()
