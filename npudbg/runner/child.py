"""The process in which a program runs: its arguments are the job, the program and the program's."""

import mmap
import os
import runpy
import signal
import sys
from importlib.machinery import SourceFileLoader
from types import ModuleType, TracebackType

import msgspec

from npudbg._core.lifeline import die_at_end_of
from npudbg._core.records import Recorder
from npudbg.runner.job import Job
from npudbg.runner.programs import MODULE, STANDINS, with_standins
from npudbg.runtime.host.lifetime import LifelongSimulation
from npudbg.trace.recording import is_own_frame


class Child:
    """Hosts the run's engine in this process."""

    def __init__(self, job: Job) -> None:
        descriptors = job.descriptors
        for descriptor in job.open_files:
            os.set_inheritable(descriptor, False)
        die_at_end_of(descriptors.lifeline)
        self.lifelong = LifelongSimulation(job.options, Recorder(mmap.mmap(descriptors.buffer, 0)), descriptors.door)
        self.simulation = self.lifelong.simulation
        os.close(descriptors.buffer)
        self.recording = self.simulation.cluster.recording
        self.control = None
        if descriptors.control is not None:
            from npudbg.runner.control import Control  # A run that nobody debugs starts sooner without it.

            self.control = Control(self.simulation, descriptors.control)
            os.register_at_fork(after_in_child=self.control.detach)

    def _begin(self, program_file: str | None) -> None:
        if program_file:
            self.recording.meta("program_file", program_file)
            self.recording.keep_source(program_file)
        if self.control:
            self.control.pause("start")

    def adopt(self) -> None:
        """Take over a program that is running already."""
        self.lifelong.looks_for_exception = True
        self._begin(getattr(sys.modules.get("__main__"), "__file__", None))

    def _run_file(self, program: str, arguments: list[str]) -> None:
        path = os.path.abspath(program)
        sys.argv = [program, *arguments]
        sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
        loader = SourceFileLoader("__main__", path)
        namespace = vars(sys.modules["__main__"])
        namespace.update(__file__=path, __loader__=loader, __cached__=None)
        self._begin(path)
        exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), namespace)

    def _run_module(self, name: str, arguments: list[str]) -> None:
        sys.argv = [MODULE, *arguments]
        sys.path.insert(0, os.getcwd())
        self._begin(None)
        runpy._run_module_as_main(name)  # type: ignore[attr-defined]

    def run(self, first: str, *rest: str) -> None:
        """Run the program as `python` does with these arguments."""
        sys.path.insert(0, STANDINS)
        os.environ.update(with_standins(os.environ))
        sys.modules["__main__"] = ModuleType("__main__")
        vars(sys.modules["__main__"])["__builtins__"] = sys.modules["builtins"]
        try:
            if first == MODULE:
                self._run_module(rest[0], list(rest[1:]))
            else:
                self._run_file(first, list(rest))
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
    job, *words = sys.argv[1:]
    Child(msgspec.json.decode(job, type=Job)).run(*words)
