"""Initialisation, devices and contexts."""

from dataclasses import dataclass

from npudbg.diagnosis.codes import Code
from npudbg.errors import NpuError
from npudbg.runtime.device import faults
from npudbg.runtime.device.execution import executor_of
from npudbg.runtime.ops import events, ledger, memory, spans, streams
from npudbg.runtime.ops.recorded import operation
from npudbg.runtime.state.books import Books
from npudbg.runtime.state.devices import Device, DeviceShare
from npudbg.runtime.state.objects import Context
from npudbg.runtime.state.process import HostThread


@dataclass
class _Initialisation:
    """How a process has called init."""

    references: int = 0
    config: str | None = None
    has_finalized: bool = False


def is_initialized(me: HostThread) -> bool:
    return me.process.part(_Initialisation).references > 0


@operation("devices.initialize")
def initialize(me: HostThread, config: str, default_device: int | None) -> None:
    """Initialise the process. `config` is a hash of the configuration file, or empty if there is none."""
    state = me.process.part(_Initialisation)
    if state.references:
        state.references += 1
        raise NpuError(Code.REPEAT_INITIALIZE, "init has been called before; this may be ignored")
    if config and state.config not in (None, config):
        raise NpuError(Code.INVALID_PARAM, "the configuration differs from that of the first init")
    if default_device is not None:
        me.process.share(default_device)
        me.process.give_context = lambda thread: set_device(thread, default_device)
    state.config = config or state.config
    state.references = 1


@operation("devices.finalize")
def finalize(me: HostThread, one_reference: bool) -> int:
    """Undo one init, or all. Return how many references are left."""
    state = me.process.part(_Initialisation)
    if state.references == 0 and (state.has_finalized or one_reference):
        raise NpuError(Code.REPEAT_FINALIZE, "finalize has been called before, or init has not")
    state.has_finalized = True
    state.references = state.references - 1 if one_reference else 0
    if state.references == 0:
        me.process.give_context = None
    return state.references


def reclaim_from_ended(me: HostThread, device: Device) -> None:
    """Take back what processes that have ended held on a device.

    That waits until another process uses the device, so that reports show each rank's pools as it left them.
    """
    ended = [context for context in device.contexts.values() if context.share.process.ending]
    for context in ended:
        context.alive = False
        del device.contexts[context.id]
        for signal in list(context.signals.values()):
            events.close_signal(me, signal)
        for allocation in list(context.allocations.values()):
            allocation.users.clear()
            memory.give_back(me, allocation)
            me.cluster.observer.range_settled(allocation.address, allocation.end)
    for share in dict.fromkeys(context.share for context in ended):
        memory.release_caches(me, share)
    if ended and not device.contexts:
        device.broken_by = None


def _open_context(me: HostThread, share: DeviceShare, is_default: bool) -> Context:
    reclaim_from_ended(me, share.device)
    context = Context(me.cluster.recording.new_id("context"), share, is_default, me.name)
    context.default_stream = streams.open_stream(me, context, 0, is_default=True)
    context.handle = me.process.handles.add(context)
    share.device.contexts[context.id] = context
    return context


def _close_context(me: HostThread, context: Context) -> None:
    """Wait for the context's work, then release all that it owns."""
    while busy := next((one for one in context.streams.values() if one.tail() and not one.persistent), None):
        streams.wait_for(me, busy, busy.tail())
    if not context.alive:
        return  # Another thread was faster.
    context.alive = False
    context.closed_stack_id = me.call.stack_id
    for release in list(context.on_close.values()):
        release()
    ledger.note_teardown(me.cluster)
    for stream in list(context.streams.values()):
        streams.close_stream(me, stream, wait=False)
    for signal in list(context.signals.values()):
        events.close_signal(me, signal)
    for allocation in list(context.allocations.values()):
        memory.give_back(me, allocation)
        context.share.orphans[allocation.address] = allocation
    del context.device.contexts[context.id]
    if not context.device.contexts:
        context.device.broken_by = None
    me.process.handles.remove(context.handle)
    if me.context is context:
        me.context = None
        me.lost_context = context


def _make_current(me: HostThread, context: Context) -> None:
    previous = me.context
    me.context = context
    if previous is not None and previous is not context:
        span_id = spans.begin(me, "context-switch", f"context {previous.id} → {context.id}")
        me.cluster.gate.spend(me, me.cluster.chip.costs.context_switch_ns)
        spans.end(me, span_id)


@operation("devices.set_device")
def set_device(me: HostThread, number: int) -> None:
    share = me.process.share(number)
    if share.default_context is None:
        share.default_context = _open_context(me, share, is_default=True)
    share.references += 1
    _make_current(me, share.default_context)


@operation("devices.attach_framework")
def attach_framework(me: HostThread, allocator: str, is_asynchronous: bool = False) -> None:
    """Let a framework take over the current device. It brings its allocator, unless one is in use or caches."""
    share = me.require_context().share
    share.has_framework = True
    share.computes_at_launch = not is_asynchronous
    if is_asynchronous:
        executor_of(me.cluster).kept.prepare_for_training()
    else:
        executor_of(me.cluster).kept.checkpoints.active = False
    if not (share.main.caches or share.main.allocator.reserved_bytes):
        share.use_allocator(allocator)
        me.cluster.recording.meta("framework_allocator", allocator)
    share.books = share.books or Books(share)


@operation("devices.reset_device")
def reset_device(me: HostThread, number: int, force: bool) -> None:
    share = me.process.share(number)
    context = share.default_context
    if context is None:
        # Programs that only ever create contexts also end with one reset.
        if share.used_without_reference:
            share.used_without_reference = False
            return
        raise NpuError(Code.CONTEXT_RELEASE_ERROR, f"device {number} is reset more often than it was set")
    share.references = 0 if force else share.references - 1
    if share.references == 0:
        share.default_context = None
        share.used_without_reference = False
        _close_context(me, context)


@operation("devices.create_context")
def create_context(me: HostThread, number: int) -> int:
    share = me.process.share(number)
    context = _open_context(me, share, is_default=False)
    share.used_without_reference = share.references == 0
    _make_current(me, context)
    return context.handle


@operation("devices.destroy_context")
def destroy_context(me: HostThread, handle: int, releases_all: bool = False) -> None:
    context = me.process.handles.get(handle, Context, Code.CONTEXT_NULL)
    if context.is_default:
        raise NpuError(Code.CONTEXT_NULL, "the default context cannot be destroyed. Use reset_device")
    context.releases_all = releases_all
    _close_context(me, context)


@operation("devices.set_context")
def set_context(me: HostThread, handle: int) -> None:
    _make_current(me, me.process.handles.get(handle, Context, Code.CONTEXT_NULL))


@operation("devices.current_context")
def current_context(me: HostThread) -> Context:
    return me.require_context(only_asks=True)


@operation("devices.synchronize")
def synchronize(me: HostThread, timeout_ms: int) -> None:
    """Wait for the current context's streams. Every stream's fault is cleared, and the first is raised."""
    deadline_ns = me.deadline(timeout_ms)
    last_tasks = {stream: stream.tail() for stream in me.require_context().streams.values()}
    for stream in last_tasks:
        streams.refuse_sync_if_captured(me, stream)
    for stream, last in last_tasks.items():
        streams.wait_for(me, stream, last, deadline_ns)
    errors = []
    for stream in last_tasks:
        try:
            faults.report(me, stream)
        except NpuError as error:
            errors.append(error)
    if errors:
        raise errors[0]


@operation("devices.set_saturation")
def set_saturation(me: HostThread, saturates: bool) -> None:
    share = me.require_context().share
    if not saturates and not me.cluster.chip.features.inf_nan:
        raise NpuError(Code.FEATURE_NOT_SUPPORT, f"{me.cluster.chip.name} can only saturate")
    share.saturates = saturates


@operation("devices.set_peer_access")
def set_peer_access(me: HostThread, peer: int, enabled: bool) -> None:
    share = me.require_context().share
    other = me.process.share(peer)
    if other is share:
        raise NpuError(Code.INVALID_PARAM, f"device {peer} cannot be its own peer")
    if enabled:
        share.peers.add(other.device.number)
    else:
        share.peers.discard(other.device.number)
    me.cluster.engine.epoch += 1


@operation("devices.bind_numa")
def bind_numa(me: HostThread, node: int | None) -> None:
    nodes = me.cluster.topology.numa_nodes
    if node is not None and not 0 <= node < nodes:
        raise NpuError(Code.INVALID_PARAM, f"there is no NUMA node {node}: this run has {nodes}")
    me.numa_node = node
