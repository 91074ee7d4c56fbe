"""Launching an Ascend C kernel. What it does depends on values, so it is listed once its task is ready."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np
import xxhash

from npudbg._core.engine import Action, Task
from npudbg.chips.cost import Cost, resource_for
from npudbg.diagnosis.codes import Code
from npudbg.errors import NpuError
from npudbg.kernels.effects import Operand, Recipe
from npudbg.kernels.operator import Foreign, Problem
from npudbg.kernels.tensors import Array, Spec
from npudbg.kernels.tile import timing
from npudbg.kernels.tile.interpreter import TiledKernel
from npudbg.kernels.tile.program import MOST_BLOCKS, Program
from npudbg.runtime.device.plans import Draft, Plans, new_work, plan_for, work_on
from npudbg.runtime.ops import streams
from npudbg.runtime.ops.recorded import note_operation, operation
from npudbg.runtime.state.cluster import Cluster
from npudbg.runtime.state.host_memory import Place
from npudbg.runtime.state.process import HostThread
from npudbg.runtime.state.reach import Reach
from npudbg.runtime.state.work import Plan, Work, work_of

_LAUNCH = "kernels.launch"
_UNLISTED_NS = 1000


class Listing(NamedTuple):
    """What a kernel does in one task."""

    program: bytes
    pointers: list[int]
    """Where its inputs and then its outputs start, as the program sees memory."""
    printed: str
    results: list[tuple[Array, Array]]
    """If its instructions do not give them: for each output, which bytes it changes, and what they then hold."""


class Kernel(Protocol):
    """A kernel with its arguments. It stays in the program's process, which alone has its code."""

    def list(self, reach: Reach) -> Listing: ...

    def say(self, text: str) -> None: ...


def _apply(results: list[tuple[Array, Array]], _: Problem, __: object, before: Sequence[Array]) -> list[Array]:
    pairs = zip(results, before, strict=True)
    return [np.where(changed, data, old.view(np.uint8)).view(old.dtype) for (changed, data), old in pairs]


def _draft(cluster: Cluster, name: str, listing: Listing, limit_ns: int) -> Draft:
    program = Program.decode(listing.program)
    specs = [Spec(buffer.dtype, buffer.shape) for buffer in program.buffers[: program.inputs + program.outputs]]
    cost, times = timing.price(cluster.chip, "elementwise", program)
    if program.stop and "endless" in program.stop.details:
        cost = replace(cost, duration_ns=limit_ns, counters={})
    foreign = Foreign(partial(_apply, listing.results)) if program.gap and not program.stop else None
    problem = Problem(tuple(specs[: program.inputs]), {}, tuple(specs[program.inputs :]))
    return Draft(name, Recipe("kernel", name, problem, False, TiledKernel(program, times), foreign), cost)


def work_for(task: Task, plan: Plan, places: Sequence[Place]) -> Work:
    """Return the launch of a listed kernel on the places of its inputs and outputs, and give those to its task."""
    share = work_of(task).share
    problem = plan.recipe.problem
    specs = filter(None, (*problem.inputs, *problem.outputs))
    operands = [Operand(spec, place.space, place.address) for spec, place in zip(specs, places, strict=True)]
    count = len(problem.inputs)
    task.payload = {at: place for at, place in enumerate(places) if place.space != "device"}
    return work_on(share, plan, tuple(operands[:count]), tuple(operands[count:]))


def _resolve(kernel: Kernel, reach: Reach, task: Task) -> Work:
    unlisted = work_of(task)
    process = unlisted.share.process
    cluster = process.cluster
    try:
        listing = kernel.list(reach)
    except (OSError, EOFError, NpuError):  # The process that has its code is gone.
        return unlisted
    name = unlisted.plan.name
    key = name, xxhash.xxh3_128_digest(listing.program), process.kernel_limit_ns, task.id if listing.results else 0
    plan = plan_for(cluster, key, lambda: _draft(cluster, name, listing, process.kernel_limit_ns))
    if plan.recipe.tiled and (gap := plan.recipe.tiled.program.gap) and not plan.recipe.tiled.program.stop:
        cluster.tell(f"The kernel {name} {gap}.")
        cluster.recording.meta("kernel_gap", f"The kernel {name} {gap}")
    if listing.printed:
        task.when_over(partial(_say, kernel, listing.printed, task))
    return work_for(task, plan, [process.locate(pointer) for pointer in listing.pointers])


def _say(kernel: Kernel, text: str, task: Task) -> None:
    if task.start_ns >= 0:
        with suppress(OSError, EOFError, NpuError):
            kernel.say(text)


def _submit(me: HostThread, stream_handle: int, name: str, blocks: int, resolve: Callable[[Task], Work] | None) -> None:
    if not 0 < blocks <= MOST_BLOCKS:
        raise NpuError(Code.PARAM_INVALID, f"{name} is launched with {blocks} blocks, not 1 to {MOST_BLOCKS:,}")
    stream = streams.find(me, stream_handle)
    cluster = me.cluster
    cost = Cost(resource_for(cluster.chip, False)[0], 1, _UNLISTED_NS)
    draft = Draft(name, Recipe("kernel", name, Problem((), {}), foreign=Foreign(lambda *_: [])), cost)
    work = new_work(stream.context.share, plan_for(cluster, (_LAUNCH, name), lambda: draft), Action.RUN)
    work.resolve = resolve
    streams.submit(me, stream, work)


def launch(me: HostThread, stream_handle: int, name: str, blocks: int, kernel: Kernel, words: Sequence[int]) -> None:
    """Queue a kernel. `words` are those of its arguments, some of which are pointers."""
    note_operation(me, _LAUNCH, (stream_handle, name, blocks))
    reach = Reach(streams.find(me, stream_handle).context.share, words)
    _submit(me, stream_handle, name, blocks, partial(_resolve, kernel, reach))


@operation(_LAUNCH)
def launch_as_recorded(me: HostThread, stream_handle: int, name: str, blocks: int) -> None:
    """Queue a kernel in a replay, which takes its instructions from the trace."""
    _submit(me, stream_handle, name, blocks, me.cluster.part(Plans).stored_listing)
