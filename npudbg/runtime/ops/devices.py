"""Initialisation, devices and contexts."""

from npudbg.diagnosis.codes import Code
from npudbg.errors import NpuError
from npudbg.runtime.device import faults
from npudbg.runtime.ops import events, memory, spans, streams
from npudbg.runtime.state.machine import Machine, operation
from npudbg.runtime.state.objects import Context, Device, HostThread


@operation("devices.initialize")
def initialize(machine: Machine, me: HostThread, config: str, default_device: int | None) -> None:
    """`config` stands for the content of the configuration file; it is empty for none."""
    if machine.init_count:
        machine.init_count += 1
        raise NpuError(Code.REPEAT_INITIALIZE, "init has been called before; this may be ignored")
    if config and machine.init_config not in (None, config):
        raise NpuError(Code.INVALID_PARAM, "the configuration differs from that of the first init")
    if default_device is not None:
        machine.device(default_device)
        machine.give_context = lambda thread: set_device(machine, thread, default_device)
    machine.init_config, machine.init_count = config or machine.init_config, 1


@operation("devices.finalize")
def finalize(machine: Machine, me: HostThread, one_reference: bool) -> int:
    """Returns the references that are left."""
    if machine.init_count == 0:
        raise NpuError(Code.REPEAT_FINALIZE, "finalize has been called before, or init has not")
    machine.init_count = machine.init_count - 1 if one_reference else 0
    if machine.init_count == 0:
        machine.give_context = None
    return machine.init_count


def _open_context(machine: Machine, me: HostThread, device: Device, is_default: bool) -> Context:
    context = Context(machine.recording.new_id("_context"), device, is_default, me.name, stopped_by=device.broken_by)
    context.default_stream = streams.open_stream(machine, me, context, 0, is_default=True)
    context.handle = machine.handles.add(context)
    device.contexts[context.id] = context
    return context


def _close_context(machine: Machine, me: HostThread, context: Context) -> None:
    """Wait for its work, then release all that it owns."""
    while busy := next((s for s in context.streams.values() if s.tail() and not s.persistent), None):
        streams.wait_for(machine, me, busy, busy.tail(), -1)
    if not context.alive:
        return  # Another thread was faster.
    context.alive, context.closed_stack_id = False, me.call.stack_id
    for release in list(context.on_close.values()):
        release()
    if machine.before_teardown is None:
        machine.before_teardown = machine.recording.last_id("_memory_event")
        machine.recording.meta("last_event_before_teardown", machine.before_teardown)
    for stream in list(context.streams.values()):
        streams.close_stream(machine, me, stream, wait=False)
    for signal in list(context.signals.values()):
        events.close_signal(machine, me, signal)
    for allocation in list(context.allocations.values()):
        memory.give_back(machine, me, allocation)
        context.device.orphans[allocation.address] = allocation
    del context.device.contexts[context.id]
    if not context.device.contexts:
        context.device.broken_by = None
    machine.handles.remove(context.handle)
    if me.context is context:
        me.context, me.lost_context = None, context


def _make_current(machine: Machine, me: HostThread, context: Context) -> None:
    previous, me.context = me.context, context
    if previous is not None and previous is not context:
        span = spans.begin(machine, me, "context-switch", f"context {previous.id} → {context.id}")
        machine.gate.spend(me, machine.chip.costs.context_switch_ns)
        spans.end(machine, me, span)


@operation("devices.set_device")
def set_device(machine: Machine, me: HostThread, number: int) -> None:
    device = machine.device(number)
    if device.default_context is None:
        device.default_context = _open_context(machine, me, device, is_default=True)
    device.references += 1
    _make_current(machine, me, device.default_context)


@operation("devices.attach_framework")
def attach_framework(machine: Machine, me: HostThread, allocator: str) -> None:
    """A framework takes over the current device. It brings its allocator, unless one is in use or caches already."""
    device = machine.context_of(me).device
    device.has_framework, machine.checkpoints.active = True, False
    if not (device.main.caches or device.main.allocator.reserved_bytes):
        device.use_allocator(allocator)
        machine.recording.meta("framework_allocator", allocator)


@operation("devices.reset_device")
def reset_device(machine: Machine, me: HostThread, number: int, force: bool) -> None:
    device = machine.device(number)
    context = device.default_context
    if context is None:
        # Programs that only ever create contexts also end with one reset.
        if force or device.used_without_reference:
            device.used_without_reference = False
            return
        raise NpuError(Code.CONTEXT_RELEASE_ERROR, f"device {number} is reset more often than it was set")
    device.references = 0 if force else device.references - 1
    if device.references == 0:
        device.default_context, device.used_without_reference = None, False
        _close_context(machine, me, context)


@operation("devices.create_context")
def create_context(machine: Machine, me: HostThread, number: int) -> int:
    device = machine.device(number)
    context = _open_context(machine, me, device, is_default=False)
    device.used_without_reference = device.references == 0
    _make_current(machine, me, context)
    return context.handle


@operation("devices.destroy_context")
def destroy_context(machine: Machine, me: HostThread, handle: int, releases_all: bool = False) -> None:
    context = machine.handles.get(handle, Context, Code.CONTEXT_NULL)
    if context.is_default:
        raise NpuError(Code.CONTEXT_NULL, "the default context cannot be destroyed. Use reset_device")
    context.releases_all = releases_all
    _close_context(machine, me, context)


@operation("devices.set_context")
def set_context(machine: Machine, me: HostThread, handle: int) -> None:
    _make_current(machine, me, machine.handles.get(handle, Context, Code.CONTEXT_NULL))


@operation("devices.current_context")
def current_context(machine: Machine, me: HostThread) -> Context:
    return machine.context_of(me, only_asks=True)


@operation("devices.synchronize")
def synchronize(machine: Machine, me: HostThread, timeout_ms: int) -> None:
    """Wait for the current context's streams. Every stream's fault is cleared; the first is raised."""
    deadline_ns = me.deadline(timeout_ms)
    lasts = [(stream, stream.tail()) for stream in machine.context_of(me).streams.values()]
    for stream, _ in lasts:
        streams.refuse_if_captured(stream)
    for stream, last in lasts:
        streams.wait_for(machine, me, stream, last, deadline_ns)
    errors = []
    for stream, _ in lasts:
        try:
            faults.report(machine, me, stream)
        except NpuError as error:
            errors.append(error)
    if errors:
        raise errors[0]


@operation("devices.set_saturation")
def set_saturation(machine: Machine, me: HostThread, saturates: bool) -> None:
    device = machine.context_of(me).device
    if not saturates and not machine.chip.features.inf_nan:
        raise NpuError(Code.FEATURE_NOT_SUPPORT, f"{machine.chip.name} can only saturate")
    device.saturates = saturates


@operation("devices.set_peer_access")
def set_peer_access(machine: Machine, me: HostThread, peer: int, enabled: bool) -> None:
    device = machine.context_of(me).device
    if machine.device(peer) is device:
        raise NpuError(Code.INVALID_PARAM, f"device {peer} cannot be its own peer")
    (device.peers.add if enabled else device.peers.discard)(peer)
    machine.engine.epoch += 1


@operation("devices.bind_numa")
def bind_numa(machine: Machine, me: HostThread, node: int | None) -> None:
    if node is not None and not 0 <= node < machine.topology.numa_nodes:
        raise NpuError(Code.INVALID_PARAM, f"there is no NUMA node {node}: this run has {machine.topology.numa_nodes}")
    me.numa_node = node
