"""How many cores operators may use, how many are busy, and tasks that only take time or mark a place."""

from npudbg._core.engine import Action
from npudbg.chips.cost import Cost
from npudbg.diagnosis.codes import Code
from npudbg.errors import NpuError
from npudbg.kernels.effects import Recipe
from npudbg.kernels.operator import Problem
from npudbg.runtime.device.plans import Draft, control_work, new_work, plan_for
from npudbg.runtime.ops import streams
from npudbg.runtime.ops.recorded import operation
from npudbg.runtime.state.process import HostThread

_KINDS = ("cube", "vector")
_LONGEST_SLEEP_CYCLES = 1 << 50


def _limits_of(me: HostThread, stream_handle: int | None) -> dict[str, int]:
    if stream_handle is None:
        return me.require_context().share.core_limits
    return streams.find(me, stream_handle).core_limits


@operation("cores.limit")
def limit(me: HostThread, stream_handle: int | None, cube: int, vector: int) -> None:
    """Cap the cores of a stream's later operators, or without one of the device's. -1 leaves a cap as it is."""
    units = me.cluster.chip.units()
    wanted = {kind: count for kind, count in zip(_KINDS, (cube, vector), strict=True) if count != -1}
    for kind, count in wanted.items():
        if not 0 < count <= units[kind]:
            raise NpuError(Code.INVALID_PARAM, f"{me.cluster.chip.name} has {units[kind]} {kind} cores, not {count}")
    _limits_of(me, stream_handle).update(wanted)


@operation("cores.reset_limit")
def reset_limit(me: HostThread, stream_handle: int | None) -> None:
    _limits_of(me, stream_handle).clear()


@operation("cores.limits")
def limits(me: HostThread, stream_handle: int | None) -> tuple[int, int]:
    """Return how many cube and vector cores an operator may use."""
    found = me.cluster.chip.units() | _limits_of(me, None) | _limits_of(me, stream_handle)
    return found["cube"], found["vector"]


@operation("cores.utilization")
def utilization(me: HostThread) -> int:
    """Return the percentage of the cube cores, or of the vector cores if that is more, that work at this moment."""
    resources = me.require_context().device.resources
    return max(100 - 100 * resources[kind].free // resources[kind].capacity for kind in _KINDS if kind in resources)


@operation("cores.sleep")
def sleep(me: HostThread, stream_handle: int, cycles: int) -> None:
    """Keep a stream busy for this many cycles of the cores' clock."""
    if not 0 <= cycles <= _LONGEST_SLEEP_CYCLES:
        raise NpuError(Code.INVALID_PARAM, f"a stream cannot sleep for {cycles} cycles")
    stream = streams.find(me, stream_handle)
    cost = Cost(None, 0, max(cycles * 1000 // me.cluster.chip.cores.clock_mhz, 1))
    draft = Draft("sleep", Recipe("control", None, Problem((), {"cycles": cycles})), cost)
    plan = plan_for(me.cluster, ("sleep", cycles), lambda: draft)
    streams.submit(me, stream, new_work(stream.context.share, plan, Action.RUN))


@operation("cores.mark")
def mark(me: HostThread, stream_handle: int, name: str) -> None:
    """Queue a task that does nothing but show its name."""
    stream = streams.find(me, stream_handle)
    streams.submit(me, stream, control_work(stream.context.share, "control", name, Action.RUN))
