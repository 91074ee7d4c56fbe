"""Findings for the mistakes inside a user's kernel."""

from weakref import WeakKeyDictionary

from npudbg._core.engine import Task
from npudbg.kernels.tile import mistakes
from npudbg.kernels.tile.interpreter import Run, TiledKernel
from npudbg.kernels.tile.mistakes import Mistake
from npudbg.kernels.tile.program import SITE
from npudbg.runtime.state.cluster import Cluster
from npudbg.runtime.state.work import work_of
from npudbg.trace.rows import Site


class KernelChecks:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._found: WeakKeyDictionary[TiledKernel, list[Mistake]] = WeakKeyDictionary()

    def check(self, task: Task, kernel: TiledKernel, run: Run | None) -> None:
        """Report the kernel's mistakes. They are searched once, unless its addresses depend on values."""
        program = kernel.program
        if program.is_built_in or (kernel.certain_fault and not program.is_native):
            return
        if kernel not in self._found or (kernel.is_dynamic and run):
            self._found[kernel] = mistakes.find(kernel, run)
        for mistake in self._found[kernel]:
            self._tell(task, kernel, mistake)

    def _tell(self, task: Task, kernel: TiledKernel, mistake: Mistake) -> None:
        program = kernel.program
        stack = self._cluster.recording.stack
        sites = [
            Site(part.role, stack([program.sites[program.code[part.instruction, SITE]]]), part.text, task.id)
            for part in mistake.parts
        ]
        key = frozenset(site.stack_id for site in sites), mistake.variety
        finding = self._cluster.findings.first_or_graver(mistake.is_error, mistake.kind, *key)
        if finding is None:
            return
        name = work_of(task).plan.recipe.op_type
        sites.append(Site("submitted", task.stack_id, f"{name} is launched", task.id))
        if mistake.allocated:
            sites.append(Site("allocated", stack(mistake.allocated), "it is allocated"))
        finding.tell(f"In {name}, {mistake.summary}", mistake.advice, sites, mistake.is_error)
