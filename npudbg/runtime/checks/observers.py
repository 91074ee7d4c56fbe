"""Leads each thing that happens in a run to the checks that look at it."""

from collections.abc import Hashable, Sequence
from functools import partial

from npudbg._core.engine import Task
from npudbg.chips.engines import ENGINES
from npudbg.kernels.aipp import AippPort
from npudbg.kernels.effects import Operand
from npudbg.kernels.tensors import Array
from npudbg.kernels.tile.interpreter import Run, TiledKernel
from npudbg.runtime.checks import calls, deadlock, executors, faults, lifetimes, masks, picture_sizes, pictures, races
from npudbg.runtime.checks.footprints import footprint_of
from npudbg.runtime.checks.leaks import Leaks
from npudbg.runtime.checks.memory import WatchedMemory
from npudbg.runtime.checks.mismatches import Mismatches
from npudbg.runtime.checks.overflows import Overflows
from npudbg.runtime.checks.pinned import PinnedGuards
from npudbg.runtime.checks.pipes import KernelChecks
from npudbg.runtime.checks.replicas import Replicas
from npudbg.runtime.state.capture import CapturedTask
from npudbg.runtime.state.cluster import Cluster
from npudbg.runtime.state.communicators import CollectiveInstance, Comparison
from npudbg.runtime.state.devices import Device
from npudbg.runtime.state.host_memory import Place
from npudbg.runtime.state.objects import Allocation, Context, Stream
from npudbg.runtime.state.observer import Observer
from npudbg.runtime.state.process import HostThread
from npudbg.runtime.state.work import Fault, Work, work_of

_QUERY_KEY_AND_VALUE = 3


class CallChecks(Observer):
    """The checks that need only the calls and the tasks. A replay can run these."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._mismatches = Mismatches(cluster)
        self._overflows = Overflows(cluster)
        self._pipes = KernelChecks(cluster)
        self._pictures = pictures.Pictures(cluster)
        self._has_timed_out = False

    def wait_timed_out(self) -> None:
        self._has_timed_out = True

    def no_context(self, me: HostThread) -> None:
        calls.no_context(me)

    def wrong_context(self, me: HostThread, stream: Stream, current: Context, model: str = "") -> None:
        calls.wrong_context(me, stream, current, model)

    def waited_in_capture(self, me: HostThread, stream: Stream, what: str) -> None:
        calls.waited_in_capture(me, stream, what)

    def exhausted(self, me: HostThread, device: Device, plural: str, limit: int) -> None:
        calls.exhausted(me, device, plural, limit)

    def bad_free(self, me: HostThread, why: str, allocation: Allocation | None, is_harmful: bool) -> None:
        calls.bad_free(me, why, allocation, is_harmful)

    def bad_host_range(self, me: HostThread, why: str, write: bool) -> None:
        calls.bad_host_range(me, why, write)

    def freed_with_other_call(self, me: HostThread, allocation: Allocation, proper_call: str) -> None:
        calls.freed_with_other_call(me, allocation, proper_call)

    def host_overread(self, me: HostThread, held_bytes: int, size_bytes: int) -> None:
        calls.host_overread(me, held_bytes, size_bytes)

    def device_memory_touched(self, me: HostThread, address: int) -> None:
        calls.device_memory_touched(me, address)

    def picture_size_differs(
        self, me: HostThread, what: str, port: AippPort, address: int, size_bytes: int, buffer: Allocation | None
    ) -> None:
        is_full = address not in self._pictures.written and self._is_known_written(address + size_bytes - 1)
        picture_sizes.check(me, what, port, size_bytes, buffer, is_full)

    def _is_known_written(self, address: int) -> bool:
        return False  # Only the checks of memory can tell.

    def buffer_too_small(self, me: HostThread, what: str, why: str, buffer: Allocation | None) -> None:
        calls.buffer_too_small(me, what, why, buffer)

    def dead_object_used(self, me: HostThread, noun: str, stack_id: int, how: str, is_destroying: bool) -> None:
        executors.dead_object_used(me, noun, stack_id, how, is_destroying)

    def workspace_too_small(self, me: HostThread, op_type: str, given_bytes: int, needed_bytes: int) -> None:
        executors.workspace_too_small(me, op_type, given_bytes, needed_bytes)

    def workspace_overlaps(self, me: HostThread, op_type: str, parameter: str) -> None:
        executors.workspace_overlaps(me, op_type, parameter)

    def out_of_memory(self, me: HostThread, message: str, injected: bool) -> None:
        calls.out_of_memory(me, message, injected)

    def allocated(self, me: HostThread, allocation: Allocation) -> None:
        if allocation.purpose == "buffer" and not allocation.is_sub_allocation:
            calls.judge_out_of_memory(me, is_error=False)

    def tiles_ran(self, task: Task, kernel: TiledKernel, run: Run | None) -> None:
        self._pipes.check(task, kernel, run)

    def computed(self, task: Task, inputs: Sequence[Array | None], outputs: Sequence[Array], overflowed: int) -> None:
        self._overflows.check(task, inputs, outputs, overflowed)
        if len(inputs) > _QUERY_KEY_AND_VALUE:
            masks.check(task, inputs)
        if self._pictures.written or work_of(task).plan.cost.resource in ENGINES:
            self._pictures.computed(task, inputs)

    def frame_failed(self, me: HostThread, op_type: str, stack_id: int, why: str, advice: str, is_error: bool) -> None:
        pictures.frame_failed(me, op_type, stack_id, why, advice, is_error)

    def model_returned(self, name: str, output: Operand, stack_id: int, next_task_id: int) -> None:
        self._overflows.model_returned(name, output, stack_id, next_task_id)

    def loss_is_scaled(self) -> None:
        self._overflows.sources.scales_loss = True

    def task_failed(self, fault: Fault) -> None:
        faults.device_fault(self._cluster.findings, fault)
        if kernel := work_of(fault.task).plan.recipe.tiled:
            self._pipes.check(fault.task, kernel, None)

    def collective_changed(self, instance: CollectiveInstance) -> None:
        self._mismatches.on_change(instance)

    def collective_waits(self, instance: CollectiveInstance) -> None:
        self._mismatches.on_wait(instance)

    def process_ended(self, me: HostThread, ended_well: bool) -> None:
        if ended_well:
            deadlock.report_stranded_streams(self._cluster, [me.process])

    def standstill(self) -> None:
        self._mismatches.on_standstill()

    def run_ended(self, ended_well: bool) -> None:
        self._overflows.run_ended()
        faults.unseen_faults(self._cluster)
        if ended_well or self._has_timed_out:
            self._mismatches.on_standstill()
        if ended_well:
            deadlock.report_stranded_streams(self._cluster, [one for one in self._cluster.processes if not one.ending])


class AllChecks(CallChecks):
    """Adds the checks of memory, which need the program's own locks, loads and stores."""

    def __init__(self, cluster: Cluster) -> None:
        super().__init__(cluster)
        self.memory = WatchedMemory(cluster)
        self.memory.shadow.on_race = partial(races.on_race, self.memory)
        self.memory.shadow.on_stray = partial(lifetimes.on_stray, self.memory)
        self.memory.shadow.on_unwritten = partial(lifetimes.on_unwritten, self.memory)
        cluster.engine.observer = self.memory.shadow
        self._overflows = Overflows(cluster, self.memory)
        self._pinned = PinnedGuards(self.memory)
        self._leaks = Leaks(cluster.findings, cluster.gate)
        self._graphs = lifetimes.CapturedBuffers(self.memory)
        self._replicas = Replicas(cluster)

    def computed(self, task: Task, inputs: Sequence[Array | None], outputs: Sequence[Array], overflowed: int) -> None:
        super().computed(task, inputs, outputs, overflowed)
        if self._replicas.latest:
            self._replicas.note(task)

    def replicas_should_agree(self, comparison: Comparison, stream: Stream) -> None:
        self._replicas.compare(comparison, stream)

    def thread_adopted(self, thread: HostThread) -> None:
        self.memory.thread_adopted(thread)

    def thread_ended(self, thread: HostThread) -> None:
        self.memory.thread_ended(thread)

    def thread_slept(self, me: HostThread, since_ns: int, is_polling: bool) -> None:
        if is_polling:
            self.memory.thread_order.may_have_polled(me)
        else:
            self.memory.thread_order.slept_once(me, since_ns)

    def thread_went_away(self, thread: HostThread) -> None:
        self.memory.thread_order.may_have_polled(thread)

    def stream_opened(self, me: HostThread, stream: Stream) -> None:
        self.memory.stream_opened(me, stream)

    def stream_closed(self, stream: Stream) -> None:
        self.memory.stream_closed(stream)

    def stream_synchronizing(self, me: HostThread, stream: Stream) -> None:
        self.memory.note_sync(me, stream)

    def created(self, me: HostThread, thing: Hashable, noun: str, context: Context, size_bytes: int = 0) -> None:
        self._leaks.opened(me, thing, noun, context, size_bytes)

    def destroyed(self, thing: Hashable) -> None:
        self._leaks.closed(thing)

    def taken_over(self, thing: Hashable) -> None:
        self._leaks.forget(thing)

    def allocated(self, me: HostThread, allocation: Allocation) -> None:
        if allocation.is_sub_allocation:
            return
        if allocation.purpose == "buffer":
            noun = "buffer" if allocation.context else "pinned buffer"
            self._leaks.opened(me, allocation, noun, allocation.context, allocation.size_bytes)
            calls.judge_out_of_memory(me, is_error=False)
        self.memory.allocated(allocation)
        if self.memory.awaiting_reuse:
            lifetimes.on_reuse(self.memory, allocation)

    def freed(self, me: HostThread, allocation: Allocation) -> None:
        if allocation.is_sub_allocation:
            return
        if allocation.context is None:
            self._pinned.of(me.process).freed(allocation)
        if allocation.context is None or allocation.context.alive:  # Otherwise it only went with its context.
            self._leaks.closed(allocation)
            lifetimes.check_free(self.memory, me, allocation)
        self.memory.freed(allocation)

    def descriptor_touched(self, me: HostThread, task: Task, noun: str, how: str) -> None:
        pictures.descriptor_touched(self.memory.thread_order, me, task, noun, how)

    def _is_known_written(self, address: int) -> bool:
        return self.memory.shadow.is_written(address)

    def range_left_as_padding(self, start: int, stop: int) -> None:
        self.memory.shadow.mark_written(start, stop)

    def range_settled(self, start: int, stop: int) -> None:
        self.memory.shadow.forget(start, stop)

    def host_range_given(self, me: HostThread, place: Place, size_bytes: int, write: bool) -> None:
        lifetimes.check_host_range(self.memory, me, place, size_bytes, write)

    def host_accessed(self, me: HostThread, place: Place, size_bytes: int, write: bool) -> None:
        if place.address is not None and lifetimes.check_host_range(self.memory, me, place, size_bytes, write):
            self.memory.touch(me, me.call.stack_id, place.address, place.address + size_bytes, write)

    def host_transferred(self, me: HostThread, stack_id: int, place: Place, size_bytes: int, write: bool) -> None:
        if place.address is not None and size_bytes > 0:
            self.memory.touch(me, stack_id, place.address, place.address + size_bytes, write)

    def range_exposed(self, start: int, stop: int) -> None:
        self.memory.shadow.mark_written(start, stop)

    def work_created(self, work: Work) -> None:
        work.footprint = footprint_of(work)

    def host_operands_submitted(self, task: Task) -> None:
        self._pinned.of(task.stream.context.share.process).submitted(task)

    def host_operands_reached(self, task: Task) -> None:
        self._pinned.of(task.stream.context.share.process).reached(task)

    def task_failed(self, fault: Fault) -> None:
        is_explained = self.memory.blamed_task is fault.task and "address" in fault.details
        if not is_explained:
            super().task_failed(fault)

    def task_captured(self, captured: CapturedTask) -> None:
        self._graphs.remember(captured)

    def captured_task_replayed(self, captured: CapturedTask, graph: str, stack_id: int) -> None:
        self._graphs.check(captured, graph, stack_id)

    def process_ended(self, me: HostThread, ended_well: bool) -> None:
        super().process_ended(me, ended_well)
        self._leaks.report(me.process, ended_well)
        self._pinned.close(me.process)

    def run_ended(self, ended_well: bool) -> None:
        super().run_ended(ended_well)
        for process in self._cluster.processes:
            with self._cluster.findings.about(process.id):
                self._leaks.report(process, ended_well and not process.ending)

    def stop_watching(self) -> None:
        self._pinned.close(self._cluster.processes[0])

    def close(self) -> None:
        self.memory.shadow.forget(0, 1 << 63)  # The garbage collector cannot see what the shadow refers to.
