"""The record of a server's requests: a row for each, and its three phases as spans in lanes of their own."""

from dataclasses import dataclass
from itertools import pairwise

from npudbg.errors import NpuError
from npudbg.runtime.state.machine import Machine
from npudbg.runtime.state.objects import HostThread
from npudbg.trace.rows import REQUESTS_THREAD


class Ledger:
    def __init__(self, machine: Machine, me: HostThread) -> None:
        self._machine = machine
        self.thread_id = machine.recording.new_id("_thread") - 1
        self.lane_ends: list[int] = []
        machine.recording.row("_thread", self.thread_id, REQUESTS_THREAD, me.clock_ns)

    @staticmethod
    def of(machine: Machine, me: HostThread) -> "Ledger":
        if "requests" not in machine.front_ends:
            machine.front_ends["requests"] = Ledger(machine, me)
        found: Ledger = machine.front_ends["requests"]
        return found

    def now_ns(self) -> int:
        thread = self._machine.gate.current()
        return thread.clock_ns if thread else 0

    def open(self, machine: Machine, me: HostThread, model: str, priority: int) -> "Ticket":
        ticket = Ticket(self, machine.recording.new_id("_request"), model, priority, me.clock_ns, me.call.stack_id)
        ticket.write(machine, None, None)
        return ticket


@dataclass(eq=False)
class Ticket:
    ledger: Ledger
    id: int
    model: str
    priority: int
    queued_ns: int
    stack_id: int
    batched_ns: int | None = None
    run_ns: int | None = None
    batch_size: int | None = None
    call_id: int | None = None

    def write(self, machine: Machine, done_ns: int | None, error: str | None) -> None:
        machine.recording.row(
            "_request", self.id, self.model, self.priority, self.queued_ns, self.batched_ns, self.run_ns, done_ns,
            self.batch_size, self.call_id, error, self.stack_id,
        )  # fmt: skip

    def answer(self, machine: Machine, me: HostThread, error: NpuError | None) -> None:
        self.write(machine, me.clock_ns, None if error is None else str(error))
        ends = self.ledger.lane_ends
        lane = next((lane for lane, end_ns in enumerate(ends) if end_ns <= self.queued_ns), len(ends))
        ends[lane : lane + 1] = [me.clock_ns]
        times = [time_ns for time_ns in (self.queued_ns, self.batched_ns, self.run_ns, me.clock_ns) if time_ns]
        phases = [*["queued", "batched"][: len(times) - 2], "failed" if error else "run"]
        for phase, (start_ns, end_ns) in zip(phases, pairwise(times), strict=True):
            name = f"#{self.id} {phase}"
            machine.recording.add(
                "_span", "request", name, self.ledger.thread_id, lane, start_ns, end_ns, self.stack_id
            )
