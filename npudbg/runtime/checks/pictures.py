"""Findings about DVPP: pictures that are read otherwise than they were written, and descriptors that are in use."""

from collections.abc import Sequence
from typing import NamedTuple

from npudbg._core.engine import Task
from npudbg.kernels import effects
from npudbg.kernels.media.layouts import Layout
from npudbg.kernels.media.operators import ENGINE_OF
from npudbg.kernels.tensors import Array
from npudbg.runtime.checks.accesses import call_site, name_of, site_of, stream_of
from npudbg.runtime.checks.thread_order import CANNOT_SEE, ThreadOrder
from npudbg.runtime.state.cluster import Cluster
from npudbg.runtime.state.findings import at
from npudbg.runtime.state.process import HostThread
from npudbg.runtime.state.work import work_of
from npudbg.text import sentence
from npudbg.trace.rows import Site

KIND = "bad-picture"
_MOST_REMEMBERED = 100_000


class Written(NamedTuple):
    layout: Layout
    task: Task


class Mismatch(NamedTuple):
    """How a reader's idea of a picture is wrong."""

    consequence: str
    advice: str
    is_error: bool = True


def _between(written: Layout, read: Layout) -> Mismatch | None:
    """Compare how a picture was written with how a task of DVPP reads it."""
    advice = f"Describe the picture as it was written: {written}. A decoder puts that into its output's descriptor."
    is_luma_alone = read.format.name == "GREY" and written.format.packed == "Y"
    if read.format != written.format and not is_luma_alone:
        return Mismatch("Its colours come out wrong", advice)
    if read.width_stride != written.width_stride:
        return Mismatch("Each row starts at the wrong place, so the picture is skewed", advice)
    if read.height_stride != written.height_stride and read.format.chroma:
        return Mismatch("The colour plane starts at the wrong place, so the colours are shifted", advice)
    return None


class Pictures:
    """Remembers the layout of each picture that DVPP has written, by its address, and follows its copies.

    Nothing is forgotten when bytes are overwritten or freed. Before a finding is made, the hash of the bytes shows
    whether the picture is still there.
    """

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self.written: dict[int | None, Written] = {}

    def computed(self, task: Task, inputs: Sequence[Array | None]) -> None:
        work = work_of(task)
        recipe = work.plan.recipe
        source = work.inputs[0] if work.inputs else None
        written = self.written.get(source.address) if source and source.space == "device" else None
        if recipe.op_type in ENGINE_OF:
            read = Layout.of(source.spec) if source else None
            if written and read and (mismatch := _between(written.layout, read)):
                self._tell(task, written, f"as {read}", mismatch)
            if layout := Layout.of(work.outputs[0].spec):
                self._remember(work.outputs[0].address, Written(layout, task))
        elif written and recipe.kind == "copy" and work.outputs[0].space == "device":
            self._remember(work.outputs[0].address, written)

    def _remember(self, address: int | None, written: Written) -> None:
        if len(self.written) >= _MOST_REMEMBERED:
            self.written.clear()
        self.written[address] = written

    def _is_still_there(self, address: int, written: Written) -> bool:
        device = self._cluster.device_at(address)
        size_bytes = written.layout.size_bytes
        if device is None or device.memory.first_unmapped(address, size_bytes) is not None:
            return False
        work = work_of(written.task)
        data = work.outputs[0].over(device.memory.view(address, size_bytes))
        return effects.digest(work.plan.recipe, [data]) == written.task.digest

    def _tell(self, task: Task, written: Written, how: str, mismatch: Mismatch) -> None:
        source = work_of(task).inputs[0]
        if source is None or not self._is_still_there(source.address or 0, written):
            return
        writer = written.task
        findings = self._cluster.findings
        if finding := findings.first_or_graver(mismatch.is_error, KIND, task.stack_id, writer.stack_id):
            summary = (
                f"{name_of(task)} ({at(task.stack_id)}) reads a picture {how}, but {name_of(writer)} "
                f"({at(writer.stack_id)}) wrote it as {written.layout}. {mismatch.consequence}, "
                "and a card gives no error."
            )
            sites = [site_of(task, False), site_of(writer, True)]
            finding.tell(sentence(summary), mismatch.advice, sites, mismatch.is_error)


def descriptor_touched(order: ThreadOrder, me: HostThread, task: Task, noun: str, how: str) -> None:
    """Report a call that changes or destroys a descriptor, unless the thread knows its task to be over."""
    stream = stream_of(task)
    if stream is None or me.seen is None or me.seen.covers(stream.slot, task.id):
        return
    is_certain = not order.may_be_unseen(task, me, me.clock_ns)
    kind = "use-after-free" if how == "destroys" else "host-race"
    if finding := me.cluster.findings.first_or_graver(is_certain, kind, task.stack_id, noun):
        here = at(me.call.stack_id)
        state = "had not run yet" if task.end_ns < 0 else "happened to be over in this run"
        why = f"The stream reads it only when it gets to that task, which {state}." if is_certain else CANNOT_SEE
        wait = (
            "Wait for the frame's callback" if stream.report_thread is not None else f"Synchronise {stream.full_name}"
        )
        finding.tell(
            f"The call at {here} {how} a {noun} that {name_of(task)} ({at(task.stack_id)}) still needs. {why}",
            f"{wait} before {here}, or give each queued task descriptors of its own.",
            [
                call_site(me, "call", f"the call {how} it"),
                Site("submitted", task.stack_id, "its task is queued", task.id),
            ],
            is_certain,
        )


def frame_failed(me: HostThread, op_type: str, stack_id: int, why: str, advice: str, is_error: bool) -> None:
    if finding := me.cluster.findings.first_or_graver(is_error, KIND, stack_id, is_error):
        summary = f"{op_type} fails on the frame sent at {at(stack_id)}: {why}. Its callback gets the ret_code 1."
        finding.tell(summary, advice, [Site("call", stack_id, "the frame is sent")], is_error)
