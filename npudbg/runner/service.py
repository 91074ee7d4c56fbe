"""The process that hosts the engine of a run whose own command does not: its argument is a `Service`."""

import mmap
import socket
import sys

import msgspec

from npudbg._core.lifeline import die_at_end_of
from npudbg._core.records import Recorder
from npudbg.runner.control import Control
from npudbg.runner.job import Service
from npudbg.runtime.host.clients.door import Door
from npudbg.runtime.host.endings import exit_now
from npudbg.runtime.host.lifetime import end_deadlock
from npudbg.runtime.host.simulation import Simulation


def serve(service: Service) -> None:
    descriptors = service.job.descriptors
    die_at_end_of(descriptors.lifeline)
    recorder = Recorder(mmap.mmap(descriptors.buffer, 0))
    simulation = Simulation(service.job.options, recorder, end_deadlock, has_program=False)
    simulation.others_may_act = lambda: True
    if descriptors.control is not None:
        Control(simulation, descriptors.control).pause("start")
    door = Door(simulation, descriptors.door, service.folder, service.command_pid)
    door.connections.add(socket.socket(fileno=service.first_client))
    door.run()
    simulation.drain()


if __name__ == "__main__":
    serve(msgspec.json.decode(sys.argv[1], type=Service))
    exit_now(0)  # The threads of clients that were killed in a call never end.
