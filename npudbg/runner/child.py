"""The process in which a program runs: its arguments are the job, the program and the program's."""

import mmap
import os
import signal
import sys
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType, TracebackType

import msgspec

from npudbg._core.lifeline import die_at_end_of
from npudbg._core.records import Recorder
from npudbg.frontends import standins
from npudbg.runner.job import Job
from npudbg.runtime.host.lifetime import LifelongSimulation
from npudbg.trace.recording import is_own_frame


class Child:
    def __init__(self, job: Job) -> None:
        die_at_end_of(job.lifeline_fd)
        os.set_inheritable(job.lifeline_fd, False)
        self.lifelong = LifelongSimulation(job.options, Recorder(mmap.mmap(job.buffer_fd, 0)))
        self.simulation = self.lifelong.simulation
        os.close(job.buffer_fd)
        self.recording = self.simulation.cluster.recording
        self.control = None
        if job.control_fd is not None:
            from npudbg.runner.control import Control  # A run that nobody debugs starts sooner without it.

            self.control = Control(self.simulation, job.control_fd)
            os.register_at_fork(after_in_child=self.control.detach)

    def run(self, program: str, arguments: list[str]) -> None:
        """Run the program as `python PROG.py` does."""
        path = os.path.abspath(program)
        sys.argv = [program, *arguments]
        sys.path[:0] = [os.path.dirname(os.path.realpath(path)), str(Path(standins.__file__).parent)]
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (sys.path[1], os.environ.get("PYTHONPATH"))))
        loader = SourceFileLoader("__main__", path)
        sys.modules["__main__"] = ModuleType("__main__")
        namespace = vars(sys.modules["__main__"])
        namespace.update(__file__=path, __loader__=loader, __cached__=None, __builtins__=sys.modules["builtins"])
        self.recording.meta("program_file", path)
        self.recording.keep_source(path)
        if self.control:
            self.control.pause("start")
        try:
            exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), namespace)
        except SystemExit:
            raise
        except BaseException as error:
            self.lifelong.died_of(error)
            error.__traceback__ = _without_own_frames(error.__traceback__)
            sys.excepthook(type(error), error, error.__traceback__)
            sys.exit(128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1)


def _without_own_frames(entry: TracebackType | None) -> TracebackType | None:
    kept = []
    while entry:
        file = entry.tb_frame.f_code.co_filename
        if not is_own_frame(file) and not file.endswith(".pyx"):
            kept.append(entry)
        entry = entry.tb_next
    for outer, inner in zip(kept, [*kept[1:], None], strict=False):
        outer.tb_next = inner
    return kept[0] if kept else None


def main() -> None:
    job, program, *arguments = sys.argv[1:]
    Child(msgspec.json.decode(job, type=Job)).run(program, arguments)
