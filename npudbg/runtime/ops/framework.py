"""Launching an operator of PyTorch, which is data: a call, the addresses of its tensors, and its numbers."""

from collections.abc import Hashable, Sequence
from functools import partial
from typing import NamedTuple

from npudbg.diagnosis.codes import Code
from npudbg.errors import NpuError
from npudbg.kernels.effects import Operand
from npudbg.kernels.operator import Foreign
from npudbg.kernels.pytorch import calls
from npudbg.kernels.pytorch.calls import Numbers, TensorArgument
from npudbg.kernels.pytorch.foreign import kernel_of
from npudbg.kernels.tensors import Shape, Spec
from npudbg.runtime.device.plans import new_work_on
from npudbg.runtime.ops import launches, memory, streams
from npudbg.runtime.ops.recorded import note_operation
from npudbg.runtime.state.host_memory import Place
from npudbg.runtime.state.objects import Stream
from npudbg.runtime.state.process import HostThread
from npudbg.runtime.state.remote import in_engine
from npudbg.runtime.state.work import Work

_MOST_FORMS = 20_000
_MOST_OPERANDS = 200_000
_OPERANDS_LIKE_A_LAUNCH = 8
"""A launch itself takes about as much memory as this many of its operands."""


class OutOfMemory(NpuError):
    """A failed allocation. The trace records `message`, and the program gets `shown`, in torch_npu's form."""

    def __init__(self, message: str, shown: str) -> None:
        super().__init__(Code.MEMORY_ALLOCATION, message)
        self.args = message, shown
        self.shown = shown


class Origin(NamedTuple):
    """Where an operator comes from: its module's path and, in a backward pass, the stack of its forward one."""

    path: str | None
    forward_stack_id: int | None


class _Layout(dict[int, Operand]):
    """The operands of one type, shape and strides, by address. A weight is one object in all of its launches."""

    def __init__(self, spec: Spec, strides: Shape | None) -> None:
        self.spec = spec
        self.strides = strides

    def __missing__(self, address: int) -> Operand:
        operand = self[address] = Operand(self.spec, "device", address, None, self.strides)
        return operand


class _Form(NamedTuple):
    """What all launches of one call share. A tensor's place is its index among the arguments' and then the new ones."""

    request: launches.Request
    inputs: list[tuple[int, _Layout]]
    outputs: list[tuple[int, _Layout]]
    new_sizes: list[int]


class _Known:
    """The calls that a process has launched, by their text, and their launches. All is forgotten when it is much."""

    def __init__(self) -> None:
        self.forms: dict[bytes, _Form] = {}
        self.launches: dict[Hashable, Work] = {}
        self._layouts: dict[tuple[Spec, Shape | None], _Layout] = {}
        self._operand_count = 0

    def _layout_of(self, tensor: TensorArgument) -> _Layout:
        key = tensor.spec, tensor.byte_strides
        return self._layouts.setdefault(key, _Layout(*key))

    def learn(self, text: bytes, kernel: Foreign | None) -> _Form:
        if len(self.forms) >= _MOST_FORMS:
            self.forms.clear()
            self._layouts.clear()
        call = calls.decode(text)
        new = [result for result in call.results if result is not None and result.output is not None]
        placed = list(enumerate([*call.tensors(), *new]))
        inputs = [(at, self._layout_of(one)) for at, one in placed if one.input is not None]
        outputs = [(at, self._layout_of(one)) for at, one in placed if one.output is not None]
        specs = (tuple(layout.spec for _, layout in side) for side in (inputs, outputs))
        request = launches.Request(call.name, next(specs), next(specs), call.attributes, kernel or kernel_of(call))
        form = self.forms[text] = _Form(request, inputs, outputs, [result.spec.size_bytes for result in new])
        return form

    def new_launch(self, stream: Stream, form: _Form, addresses: Sequence[int], origin: Origin) -> Work:
        self._operand_count += len(addresses) + _OPERANDS_LIKE_A_LAUNCH
        if self._operand_count > _MOST_OPERANDS:
            self._operand_count = 0
            self.launches.clear()
            for layout in self._layouts.values():
                layout.clear()
        share = stream.context.share
        plan = launches.plan(
            share.process.cluster, form.request._replace(core_limits=stream.core_caps), stream.saturates
        )
        inputs = tuple([layout[addresses[at]] for at, layout in form.inputs])
        outputs = tuple([layout[addresses[at]] for at, layout in form.outputs])
        return new_work_on(share, plan, inputs, outputs, *origin)


def allocate(me: HostThread, size_bytes: int, stream_handle: int) -> int:
    """Return the address of a new block of the framework's allocator."""
    try:
        return memory.allocate_cached(me, size_bytes, stream_handle)
    except NpuError as error:
        books = me.require_context().share.books
        if error.code != Code.MEMORY_ALLOCATION or books is None:
            raise
        raise OutOfMemory(error.message, books.out_of_memory(size_bytes)) from None


@in_engine
def note_model_output(me: HostThread, model: str, output: Operand, stream_handle: int, stack_id: int) -> None:
    """Have the checks look at what a model has returned, once the stream has computed it."""
    cluster = me.cluster
    stream = me.process.handles.get(stream_handle, Stream) if stream_handle else me.require_context().default_stream
    look = partial(cluster.observer.model_returned, model, output, stack_id, cluster.engine.task_count + 1)
    if last := stream.tail():
        last.when_over(look)
    else:
        look()


def launch(
    me: HostThread,
    stream_handle: int,
    text: bytes,
    addresses: list[int],
    numbers: Numbers,
    origin: Origin,
    kernel: Foreign | None = None,
) -> list[int]:
    """Allocate a call's new tensors, queue its task, and return their addresses.

    `addresses` are those of the tensors among the arguments, perhaps with those of the new ones after them.
    `kernel` runs an operator that only the program's own process has.
    """
    known = me.process.part(_Known)
    form = known.forms.get(text) or known.learn(text, kernel)
    new: list[int] = []
    try:
        if form.outputs and len(addresses) <= form.outputs[-1][0]:
            for size_bytes in form.new_sizes:
                new.append(allocate(me, size_bytes, stream_handle))
        if form.inputs or form.outputs:
            stream = streams.find(me, stream_handle)
            key = (text, origin, stream.saturates, stream.core_caps, *addresses, *new)
            work = known.launches.get(key)
            if work is None:
                work = known.launches[key] = known.new_launch(stream, form, addresses + new, origin)
            note_operation(me, launches.LAUNCH, (stream_handle, work.id))
            streams.submit(me, stream, work).numbers = numbers
    except NpuError:
        for address in new:
            memory.free(me, Place("device", address))
        raise
    return new
