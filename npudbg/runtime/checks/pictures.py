"""Findings about DVPP: pictures that are read otherwise than they were written, and descriptors that are in use."""

from collections.abc import Sequence
from typing import NamedTuple

from npudbg._core.engine import Task
from npudbg.kernels import aipp, effects
from npudbg.kernels.media.layouts import Layout
from npudbg.kernels.media.models import AippInput, inputs_of_aipp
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
_COPIES = ("D2D", "P2P", "D2H")
_MOST_REMEMBERED = 100_000
_TOLERABLE_PADDING = 0.02
"""Up to this share of a model's input, padding hardly changes its answer, and only warns."""


class Written(NamedTuple):
    layout: Layout
    writer: Task
    latest: Task
    """The task that put these bytes here: the writer, or a copy, which may have taken only the first of them."""


class Mismatch(NamedTuple):
    """How a reader's idea of a picture is wrong."""

    consequence: str
    advice: str
    is_error: bool = True


def _of_strides(written: Layout, read: Layout, advice: str) -> Mismatch | None:
    if read.width_stride != written.width_stride:
        return Mismatch("Each row starts at the wrong place, so the picture is skewed", advice)
    if read.height_stride != written.height_stride and read.format.chroma:
        return Mismatch("The colour plane starts at the wrong place, so the colours are shifted", advice)
    return None


def _between(written: Layout, read: Layout) -> Mismatch | None:
    """Compare how a picture was written with how a task of DVPP reads it."""
    advice = f"Describe the picture as it was written: {written}. A decoder puts that into its output's descriptor."
    is_luma_alone = read.format.name == "GREY" and written.format.packed == "Y"
    if read.format == written.format or is_luma_alone:
        return _of_strides(written, read, advice)
    if sorted(read.format.packed + read.format.chroma) != sorted(written.format.packed + written.format.chroma):
        return Mismatch("What it reads is noise", advice)
    # A program may name the other order on purpose, to swap the channels.
    is_reordered = not read.format.is_yuv
    return _of_strides(written, read, advice) or Mismatch("Its colours come out wrong", advice, not is_reordered)


def _format_for_aipp(written: Layout, read: AippInput) -> Mismatch | None:
    """Compare the formats. The order of red and blue is not judged, since only the model knows which it wants."""
    given = written.format
    taken = read.layout.format
    if {given.name, taken.name} == {"NV12", "NV21"}:
        # Some configurations swap the two on purpose, as a rough way from RGB to BGR.
        is_error = given.name == "NV21" and read.settings.csc_switch
        other_way = "off" if read.settings.rbuv_swap_switch else "on"
        advice = f"Have DVPP write {taken.name}, or turn rbuv_swap_switch {other_way}."
        return Mismatch("U and V change places, so red comes out blue", advice, is_error)
    is_luma_alone = taken.name == "GREY" and given.packed == "Y"
    is_same_packing = not given.chroma and not taken.chroma and len(given.packed) == len(taken.packed)
    if given == taken or is_luma_alone or (is_same_packing and given.across == 1):
        return None
    advice = f"Have DVPP write {taken.name}, or convert the model with the input_format that fits {given.name}."
    return Mismatch("The model gets noise", advice)


def _for_aipp(written: Layout, read: AippInput) -> Mismatch | None:
    """Compare how a picture was written with how a model's AIPP reads it."""
    of_format = _format_for_aipp(written, read)
    if of_format and of_format.is_error:
        return of_format
    region = read.region
    source_size = f"{read.layout.width} × {read.layout.height}"
    advice = (
        f"AIPP has no strides. Declare the source as the buffer is, with src_image_size_w: {written.columns} and "
        f"src_image_size_h: {written.height_stride}, and crop it to the picture. Or have VPC write {source_size}."
    )
    if mismatch := _of_strides(written, read.layout, advice):
        return mismatch
    columns = min(region.right + 1, written.width) - region.left
    rows = min(region.bottom + 1, written.height) - region.top
    share = 1 - max(columns, 0) * max(rows, 0) / (region.width * region.height)
    if share:
        consequence = f"So {share:.1%} of what the model gets is padding, whose bytes are undefined"
        advice = f"Have VPC write {source_size}, or make AIPP crop to the picture."
        return Mismatch(consequence, advice, is_error=share > _TOLERABLE_PADDING)
    return of_format


class Pictures:
    """Remembers the layout of each picture that DVPP has written, by its address, and follows its copies.

    On the host a picture may move unseen, so there it is known by the hash of its bytes.
    Nothing is forgotten when bytes are overwritten or freed. Before a finding is made, the hash of the bytes shows
    whether the picture is still there.
    """

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self.written: dict[int, Written] = {}
        self._downloaded: dict[int, Written] = {}
        self._downloaded_sizes: set[int] = set()

    def computed(self, task: Task, inputs: Sequence[Array | None]) -> None:
        work = work_of(task)
        recipe = work.plan.recipe
        source = work.inputs[0] if work.inputs else None
        if source is None:
            return
        if source.space != "device":
            may_be_picture = work.plan.name == "H2D" and source.size_bytes in self._downloaded_sizes
            if may_be_picture and (downloaded := self._downloaded.get(effects.input_digest(inputs))):
                self._remember(downloaded._replace(latest=task))
            return
        written = self.written.get(source.address or 0)
        if recipe.op_type in ENGINE_OF:
            read = Layout.of(source.spec)
            if written and read and (mismatch := _between(written.layout, read)):
                self._tell(task, written, read, f"as {read}", mismatch)
            if layout := Layout.of(work.outputs[0].spec):
                self._remember(Written(layout, task, task))
        elif recipe.op_type == aipp.OP_TYPE:
            self._check_aipp(task, source.address or 0, inputs_of_aipp(recipe.problem, inputs))
        elif written and work.plan.name in _COPIES and source.pitch is None and self._is_still_there(written):
            self._follow(task, written, inputs)

    def _follow(self, copy: Task, written: Written, inputs: Sequence[Array | None]) -> None:
        work = work_of(copy)
        if work.outputs[0].space == "device":
            self._remember(written._replace(latest=copy))
        elif work.outputs[0].size_bytes >= written.layout.size_bytes:
            if len(self._downloaded) >= _MOST_REMEMBERED:
                self._downloaded.clear()
                self._downloaded_sizes.clear()
            self._downloaded[effects.input_digest(inputs)] = written
            self._downloaded_sizes.add(work.outputs[0].size_bytes)

    def _check_aipp(self, task: Task, address: int, batch: Sequence[AippInput]) -> None:
        for read in batch:
            written = self.written.get(address + read.offset)
            if written and (mismatch := _for_aipp(written.layout, read)):
                layout = read.layout
                how = f"as {layout.format.name} of {layout.width} × {layout.height}, as the model's AIPP says"
                self._tell(task, written, layout, how, mismatch)

    def _remember(self, written: Written) -> None:
        if len(self.written) >= _MOST_REMEMBERED:
            self.written.clear()
        self.written[work_of(written.latest).outputs[0].address or 0] = written

    def _is_still_there(self, written: Written) -> bool:
        work = work_of(written.latest)
        place = work.outputs[0]
        address = place.address or 0
        device = self._cluster.device_at(address)
        if device is None or device.memory.first_unmapped(address, place.size_bytes) is not None:
            return False
        data = place.over(device.memory.view(address, place.size_bytes))
        return effects.digest(work.plan.recipe, [data]) == written.latest.digest

    def _tell(self, task: Task, written: Written, read: Layout, how: str, mismatch: Mismatch) -> None:
        """Report the mismatch, unless the program has since put other bytes there, or has repacked the picture."""
        is_in_pieces = work_of(written.latest).outputs[0].size_bytes < min(read.size_bytes, written.layout.size_bytes)
        if is_in_pieces or not self._is_still_there(written):
            return
        writer = written.writer
        findings = self._cluster.findings
        if finding := findings.first_or_graver(mismatch.is_error, KIND, task.stack_id, writer.stack_id):
            summary = (
                f"{name_of(task)} ({at(task.stack_id)}) reads a picture {how}, but {name_of(writer)} "
                f"({at(writer.stack_id)}) wrote it as {written.layout}. {mismatch.consequence}. A card gives no error."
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
