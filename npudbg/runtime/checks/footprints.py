"""Which bytes a launch reads and writes, as the race and lifetime checks see it."""

from npudbg._core.shadow import Footprint
from npudbg.runtime.state.work import Work


def footprint_of(work: Work) -> Footprint:
    uses = []
    for position, operand in enumerate(work.operands):
        if operand and operand.address:
            uses += [(position, work.is_output(position), *run) for run in operand.runs()]
    return Footprint(uses)
