"""The blocks of kernels that `msprof op` measured: each one's time and pipes, and how evenly they are loaded."""

from collections import defaultdict
from typing import Any, NamedTuple

from npudbg.analysis.profile.advice import Advice
from npudbg.analysis.profile.operators import bound_by
from npudbg.chips.counters import PIPE_RATIO
from npudbg.text import duration
from npudbg.trace.queries import profile as queries
from npudbg.trace.reader import Trace

_TIME_METRICS = ("aic_time(us)", "aiv_time(us)", "aicore_time(us)")
_UNEVEN = 1.2


class Block(NamedTuple):
    block: int
    core: str
    counters: dict[str, float]

    @property
    def time_ns(self) -> int:
        return round(1000 * max(self.counters.get(metric, 0) for metric in _TIME_METRICS))

    @property
    def pipes(self) -> dict[str, float]:
        """Each pipe's busy share, the busiest first."""
        shares = {
            found[1]: value
            for name, value in self.counters.items()
            if (found := PIPE_RATIO.fullmatch(name)) and value > 0
        }
        return dict(sorted(shares.items(), key=lambda item: -item[1]))

    @property
    def bound(self) -> str | None:
        return bound_by(self.pipes, None)


class Blocks(NamedTuple):
    """One launch of a kernel."""

    task_id: int
    kernel: str
    duration_ns: int
    blocks: list[Block]

    @property
    def rivals(self) -> list[Block]:
        """The blocks on the same kind of core as the slowest, which comes first."""
        timed = sorted((block for block in self.blocks if block.time_ns), key=lambda block: -block.time_ns)
        return [block for block in timed if block.core.rstrip("0123456789") == timed[0].core.rstrip("0123456789")]

    @property
    def imbalance(self) -> float | None:
        """How many times as long the slowest block takes as the fastest."""
        rivals = self.rivals
        return round(rivals[0].time_ns / rivals[-1].time_ns, 2) if rivals else None


def blocks_of(trace: Trace) -> list[Blocks]:
    counters: dict[int, dict[tuple[int, str], dict[str, float]]] = defaultdict(lambda: defaultdict(dict))
    for task_id, block, core, metric, value in queries.block_counters(trace):
        counters[task_id][block, core][metric] = value
    found = []
    for task_id, by_block in counters.items():
        if task := trace.task(task_id):
            blocks = [Block(*place, own) for place, own in by_block.items()]
            found.append(Blocks(task_id, trace.plan_of(task).title, task.duration_ns or 0, blocks))
    return found


def advise(kernels: list[Blocks]) -> list[Advice]:
    """Name the kernel that would gain the most if its blocks took equally long."""
    found = []
    for kernel in kernels:
        if (kernel.imbalance or 0) >= _UNEVEN:
            slowest, *_, fastest = rivals = kernel.rivals
            evidence = (
                f"Block {slowest.block} of {kernel.kernel} takes {duration(slowest.time_ns)}, {kernel.imbalance:.1f} "
                f"times as long as block {fastest.block}, and the kernel lasts as long as its slowest block."
            )
            saves_ns = slowest.time_ns - sum(block.time_ns for block in rivals) // len(rivals)
            found.append(
                Advice(
                    "block-imbalance", evidence, "Tile the work evenly, the last block too.", kernel.task_id, saves_ns
                )
            )
    return sorted(found, key=lambda advice: -advice.saves_ns)[:1]


def as_json(kernel: Blocks) -> dict[str, Any]:
    blocks = [
        {"block": one.block, "core": one.core, "time_ns": one.time_ns or None, "bound": one.bound, "pipes": one.pipes}
        for one in kernel.blocks
    ]
    return kernel._asdict() | {"block_imbalance": kernel.imbalance, "blocks": blocks}
