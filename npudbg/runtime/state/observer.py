"""The one interface through which the checks watch a run.

Operations and devices report what happens to `cluster.observer`, and never ask whether anything listens. The
methods here do nothing, which is a run with no checks. An observer may make findings, but it never changes a
return code, a value or the schedule.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from npudbg._core.engine import Task
    from npudbg.kernels.aipp import AippPort
    from npudbg.kernels.effects import Operand
    from npudbg.kernels.tensors import Array
    from npudbg.kernels.tile.interpreter import Run, TiledKernel
    from npudbg.runtime.state.capture import CapturedTask
    from npudbg.runtime.state.communicators import CollectiveInstance, Comparison
    from npudbg.runtime.state.devices import Device
    from npudbg.runtime.state.host_memory import Place
    from npudbg.runtime.state.objects import Allocation, Context, Stream
    from npudbg.runtime.state.process import HostThread
    from npudbg.runtime.state.work import Fault, Work


class Observer:
    # Threads and streams.

    def thread_adopted(self, thread: HostThread) -> None:
        """A thread has called the runtime whose start was not seen."""

    def thread_ended(self, thread: HostThread) -> None:
        """A thread has run to its end."""

    def thread_slept(self, me: HostThread, since_ns: int, is_polling: bool) -> None:
        """A thread has woken from a sleep. One that sleeps inside a loop may be polling."""

    def thread_went_away(self, thread: HostThread) -> None:
        """A thread has blocked, or computed for long, where npudbg cannot see why."""

    def process_ended(self, me: HostThread, ended_well: bool) -> None:
        """The thread's process has ended while others go on. It still has all that it had."""

    def stream_opened(self, me: HostThread, stream: Stream) -> None:
        """A stream has been created, by the program or by the runtime."""

    def stream_closed(self, stream: Stream) -> None:
        """A stream has been destroyed."""

    def stream_synchronizing(self, me: HostThread, stream: Stream) -> None:
        """The program is about to wait for one stream."""

    def wait_timed_out(self) -> None:
        """The program has given up waiting for a stream."""

    # Objects that the program must give back.

    def created(self, me: HostThread, thing: Hashable, noun: str, context: Context, size_bytes: int = 0) -> None:
        """The program has created a stream, an event, a notify, a graph or a model."""

    def destroyed(self, thing: Hashable) -> None:
        """The program has given the thing back."""

    def taken_over(self, thing: Hashable) -> None:
        """The runtime or a framework looks after the thing, so the program need not give it back."""

    # Calls that the runtime refuses.

    def no_context(self, me: HostThread) -> None:
        """The call needs a context, and the thread has no live one."""

    def wrong_context(self, me: HostThread, stream: Stream, current: Context, model: str = "") -> None:
        """The call uses a stream of another context, or the named model of that stream's context."""

    def waited_in_capture(self, me: HostThread, stream: Stream, what: str) -> None:
        """A call would wait for a stream that is being captured. `what` names the kind of call."""

    def exhausted(self, me: HostThread, device: Device, plural: str, limit: int) -> None:
        """The device has no more `streams`, `events` or `notifies`."""

    def bad_free(self, me: HostThread, why: str, allocation: Allocation | None, is_harmful: bool) -> None:
        """A free has failed. `allocation` is the one that the program probably meant."""

    def bad_host_range(self, me: HostThread, why: str, write: bool) -> None:
        """The call's range of pageable host memory is not all there."""

    def picture_size_differs(
        self, me: HostThread, what: str, port: AippPort, address: int, size_bytes: int, buffer: Allocation | None
    ) -> None:
        """A model's static AIPP was given a buffer of another size than its pictures have."""

    def buffer_too_small(self, me: HostThread, what: str, why: str, buffer: Allocation | None) -> None:
        """A model's input or output, named by `what`, does not fit into its buffer."""

    def dead_object_used(self, me: HostThread, noun: str, stack_id: int, how: str, is_destroying: bool) -> None:
        """The call uses or destroys a host object of aclnn's that died at that stack, as `how` says."""

    def out_of_memory(self, me: HostThread, message: str, injected: bool) -> None:
        """An allocation has failed."""

    # Mistakes that a card tolerates.

    def workspace_too_small(self, me: HostThread, op_type: str, given_bytes: int, needed_bytes: int) -> None:
        """An operator is launched with less workspace than its first phase asked for."""

    def workspace_overlaps(self, me: HostThread, op_type: str, parameter: str) -> None:
        """An operator is launched with a workspace that overlaps one of its own tensors."""

    def host_overread(self, me: HostThread, held_bytes: int, size_bytes: int) -> None:
        """A copy reads more bytes from a pageable host buffer than that holds."""

    def freed_with_other_call(self, me: HostThread, allocation: Allocation, proper_call: str) -> None:
        """The program frees a buffer with the call of another pool."""

    # DVPP.

    def descriptor_touched(self, me: HostThread, task: Task, noun: str, how: str) -> None:
        """The call changes or destroys a descriptor that the task was given. `how` is the verb."""

    def range_left_as_padding(self, start: int, stop: int) -> None:
        """A task of DVPP or a model was given these addresses as part of its output, and may leave them as they are."""

    def frame_failed(self, me: HostThread, op_type: str, stack_id: int, why: str, advice: str, is_error: bool) -> None:
        """A frame of video, sent from that stack, will come back with a code of failure."""

    # Memory.

    def allocated(self, me: HostThread, allocation: Allocation) -> None:
        """An allocation's life has begun."""

    def freed(self, me: HostThread, allocation: Allocation) -> None:
        """An allocation's life has ended."""

    def range_settled(self, start: int, stop: int) -> None:
        """The runtime has seen all tasks that used these addresses end, and may now reuse them."""

    def host_range_given(self, me: HostThread, place: Place, size_bytes: int, write: bool) -> None:
        """The call was given this range of pinned memory, for a task to read or write."""

    def host_accessed(self, me: HostThread, place: Place, size_bytes: int, write: bool) -> None:
        """The call itself reads or writes this range, now."""

    def host_transferred(self, me: HostThread, stack_id: int, place: Place, size_bytes: int, write: bool) -> None:
        """A system call of the program reads or writes this range of pinned memory, now."""

    def device_memory_touched(self, me: HostThread, address: int) -> None:
        """The program has followed a device pointer on the host, and is dying of it."""

    def range_exposed(self, start: int, stop: int) -> None:
        """The program has got a view through which it can write these device addresses."""

    # Tasks.

    def work_created(self, work: Work) -> None:
        """A new launch with operands is about to be submitted for the first time."""

    def host_operands_submitted(self, task: Task) -> None:
        """A task that uses host memory has been queued. Its payload holds those places."""

    def host_operands_reached(self, task: Task) -> None:
        """Such a task is about to take effect."""

    def tiles_ran(self, task: Task, kernel: TiledKernel, run: Run | None) -> None:
        """A tiled kernel has run. Without values, or if it has failed, there is no `run`."""

    def computed(self, task: Task, inputs: Sequence[Array | None], outputs: Sequence[Array], overflowed: int) -> None:
        """A task's outputs are about to be written. `overflowed` of them came out as Inf or NaN, or were clamped."""

    def model_returned(self, name: str, output: Operand, stack_id: int, next_task_id: int) -> None:
        """A framework's outermost module has returned an output, which tasks before `next_task_id` have made."""

    def loss_is_scaled(self) -> None:
        """The program uses a GradScaler, which makes overflow in backward passes expected."""

    def task_failed(self, fault: Fault) -> None:
        """A task has ended with a device fault."""

    # Graphs and collectives.

    def task_captured(self, captured: CapturedTask) -> None:
        """A capture has stored a task."""

    def captured_task_replayed(self, captured: CapturedTask, graph: str, stack_id: int) -> None:
        """The named graph, run from that stack, is about to queue a task that it stored."""

    def collective_changed(self, instance: CollectiveInstance) -> None:
        """A rank has made its call of this collective, or has left the communicator."""

    def collective_waits(self, instance: CollectiveInstance) -> None:
        """A rank's task has reached the head of its stream, and must wait for other ranks."""

    def replicas_should_agree(self, comparison: Comparison, stream: Stream) -> None:
        """Once the stream has done what it has queued, all ranks should hold these weights alike."""

    # The end.

    def standstill(self) -> None:
        """No thread and no task can go on."""

    def run_ended(self, ended_well: bool) -> None:
        """The program has ended, and the devices have finished all that they can."""

    def stop_watching(self) -> None:
        """The program goes on without the simulation, so its own memory must be left alone from now on."""

    def close(self) -> None:
        """The simulation is over."""
