"""Joins the run, in a process that npudbg started or that descends from one, when it first needs a device."""

import os
import socket

import msgspec

from npudbg.runner.job import Descriptors, Job
from npudbg.runtime.host.run_folder import RUN_FOLDER, socket_address

_LONGEST_JOB = 1 << 20


def join_the_run() -> None:
    with socket.socket(socket.AF_UNIX) as connection:
        try:
            with socket_address(os.environ[RUN_FOLDER]) as address:
                connection.connect(address)
            text, descriptors, _, _ = socket.recv_fds(connection, _LONGEST_JOB, len(Descriptors._fields))
        except OSError:
            return
    if descriptors:
        from npudbg.runner.child import Child

        Child(Job(msgspec.json.decode(text, type=Job).options, Descriptors(*descriptors))).adopt()
    else:
        from npudbg.runtime.host import lifetime

        lifetime.join_the_run()
