"""The trace that the readers of one import fill together."""

import math
from collections import Counter
from pathlib import Path
from typing import Literal

from npudbg.formats.files import Source
from npudbg.formats.runs import FAULT_KINDS, Run
from npudbg.trace.importing.builder import TraceBuilder

Level = Literal["read", "repeated", "left out", "skipped", "repaired", "warning"]
_MOST_PARTS_IN_A_NAME = 5


def _short_names(sources: list[Source]) -> dict[Source, str]:
    """Return each file's own name, with as many of its folders as it takes to tell it from the others."""
    names: dict[Source, str] = {}
    unnamed = sources
    for length in range(1, _MOST_PARTS_IN_A_NAME + 1):
        names |= {source: str(Path(*Path(source.name).parts[-length:])) for source in unnamed}
        counts = Counter(names.values())
        unnamed = [source for source in unnamed if counts[names[source]] > 1]
    return names


class Builder(TraceBuilder):
    """Adds what concerns the input files: notes on each of them, and one numbering for the devices of all runs."""

    def __init__(self, path: Path, sources: list[Source], several_runs: bool) -> None:
        super().__init__(path)
        self.several_runs = several_runs
        self._short_names = _short_names(sources)
        self._notes: Counter[tuple[str, Level, str]] = Counter()
        self._devices: set[int] = set()

    def note(self, source: Source, level: Level, text: str, count: int | None = None) -> None:
        """Note something about a file. The counts of equal notes add up, and a count of 0 leaves no note."""
        if count != 0:
            self._notes[self._short_names[source], level, text] += count or 0

    def note_on_folder(self, run: Run, level: Level, text: str, count: int | None = None) -> None:
        """Note something about a whole run, under the name of the folder that sets it apart."""
        self._notes[run.name, level, text] += count or 0

    def device(self, run: Run, number: int | None = None) -> int:
        """Return the trace's number for a device of a run, or for the run's main device if no number is given.

        Among several runs, a run's first device takes the run's rank. A number that is taken gives way to a new one.
        """
        if number is None or number < 0:
            number = run.main_device()
        if number not in run.devices:
            wanted = number
            if self.several_runs and run.rank is not None and not run.devices:
                wanted = run.rank
            if wanted in self._devices:
                wanted = max(self._devices) + 1
            run.devices[number] = wanted
            self._devices.add(wanted)
        return run.devices[number]

    def add_processes(self, runs: list[Run]) -> None:
        """Give each run that has a profile or a snapshot a process, in the order of their ranks."""
        profiled = [run for run in runs if any(source.kind not in FAULT_KINDS for source in run.sources)]
        for run in sorted(profiled, key=lambda run: math.inf if run.rank is None else run.rank):
            if not run.has_all_ranks:
                run.process_id = self.add_process(run.rank)

    def add_ranks(self, runs: list[Run]) -> None:
        """Note the rank and the files behind each device. All devices must have their numbers by now."""
        for run in runs:
            files = [] if run.has_all_ranks else [one.reference() for one in run.sources]
            for own, device in sorted(run.devices.items()):
                self.add_rank(device, own if run.has_all_ranks else run.rank, files)
                if run.has_all_ranks:
                    self.add_process(own)

    def add_thread_of(self, run: Run, name: str) -> int:
        """Add a thread of the run. Among several runs, its name starts with the run's device."""
        return self.add_thread(run.process_id, f"d{self.device(run)} {name}" if self.several_runs else name)

    def finish(self) -> None:
        for (file, level, text), count in self._notes.items():
            self.add_note(file, level, text, count or None)
        super().finish()
