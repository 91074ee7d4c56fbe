"""What the channels of the video decoder and the video encoder share.

A channel has a stream of its own. Each frame is a task on it, followed by a callback that holds the stream. A codec
needs its frames in order and decides sizes, so it runs at the call; the task then only writes what came out.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from npudbg._core.engine import Task
from npudbg.diagnosis.codes import Code
from npudbg.errors import NpuError
from npudbg.frontends.acl.media import tasks
from npudbg.frontends.acl.media.base import DVPP, MEDIA, Calls, Descriptor, c_name, declare
from npudbg.frontends.acl.rt.base import with_last
from npudbg.frontends.acl.rt.callback import thread_id
from npudbg.frontends.acl.table import Body, lookup
from npudbg.kernels.media.video import PROFILES
from npudbg.kernels.operator import Foreign
from npudbg.kernels.tensors import Array
from npudbg.runtime.ops import callbacks, streams
from npudbg.runtime.state.objects import Stream
from npudbg.runtime.state.process import HostThread

FAILED = 1
"""The `ret_code` of a frame that was not decoded or encoded."""
_MOST_QUEUED_TASKS = 64


@dataclass(eq=False)
class VideoChannel(Descriptor):
    """A channel, together with its descriptor."""

    noun = "channel descriptor"
    channel_id: int = 0
    thread_id: int = 0
    callback: Any = 0
    entype: int = 0
    stream: Stream | None = None

    def open(self, me: HostThread) -> None:
        """Create the channel's stream, and make the descriptor's thread run its callbacks."""
        handle = streams.create_internal(me, 0)
        try:
            callbacks.subscribe(me, thread_id(me, self.thread_id), handle)
        except NpuError:
            streams.retire(me, handle)
            raise
        self.stream = streams.find(me, handle)

    def check_before_opening(self, me: HostThread) -> None:
        me.require_context()
        if self.stream:
            raise NpuError(Code.INVALID_PARAM, "the descriptor already has a channel")
        if self.entype not in PROFILES:
            raise NpuError(Code.INVALID_PARAM, f"the entype is {self.entype}, but must be 0 to {max(PROFILES)}")

    @property
    def open_stream(self) -> Stream:
        if self.stream is None:
            raise NpuError(Code.INVALID_PARAM, "the descriptor has no channel. Create the channel with it first")
        return self.stream

    def is_served(self, me: HostThread) -> bool:
        """Return whether its stream and the thread of its callbacks are both still there."""
        stream = self.open_stream
        return stream.id in me.cluster.streams and stream.report_thread in me.process.threads

    def make_room(self, me: HostThread) -> None:
        """Make sure that the thread may send a frame, and wait while the channel's queue is full."""
        stream = streams.find(me, self.open_stream.handle)
        if not self.callback:
            raise NpuError(Code.INVALID_PARAM, "the descriptor has no callback")
        if not self.is_served(me):
            raise NpuError(Code.INVALID_PARAM, "the thread id of the descriptor is that of no live thread")
        if stream.submitted - stream.finished > _MOST_QUEUED_TASKS:
            streams.reach(me, stream.id, stream.submitted - _MOST_QUEUED_TASKS)

    def queue(
        self, me: HostThread, op_type: str, source: tasks.Given, target: tasks.Given, result: Array | None
    ) -> Task | None:
        """Queue the task that writes a codec's result."""
        foreign = Foreign(partial(_hand_over, [result]), on_aicpu=True)
        return tasks.queue(me, self.open_stream.handle, op_type, [source], target, foreign)

    def call_back(self, me: HostThread, function: Callable[[], object]) -> Task:
        task = callbacks.launch(me, self.open_stream.handle, True)
        callbacks.attach(task, function)
        return task

    def drain(self, me: HostThread) -> None:
        """Wait until all callbacks have returned."""
        stream = self.open_stream
        streams.reach(me, stream.id, stream.submitted)

    def close(self, me: HostThread) -> None:
        """Wait for the callbacks, unless their thread is gone, and destroy the stream."""
        stream = self.open_stream
        is_served = self.is_served(me)
        self.stream = None
        if stream.id in me.cluster.streams:
            if not is_served:
                streams.abort(me, stream.handle)
            streams.retire(me, stream.handle)


def _hand_over(results: list[Any], *_: object) -> Sequence[Array]:
    """Return a task's result, and let go of it, since its plan lives on."""
    return [results.pop()]


def _set_callback(me: HostThread, handle: int, function: object, name: str, kind: type[VideoChannel]) -> None:
    if not callable(function):
        raise TypeError(f"acl.media.{name} args parse failed: the callback is not callable")
    lookup(me, handle, kind).callback = function


def declare_channel(prefix: str, kind: type[VideoChannel], create: Body, destroy: Body) -> Calls:
    """Declare the calls that both kinds of channels have. Return what declares the others of the descriptor."""
    calls = Calls(kind, f"{prefix}_channel_desc")
    calls.lifetime()
    calls.fields(uint64_t="thread_id", acldvppStreamFormat="entype")
    descriptor = f"acl{prefix}ChannelDesc *channelDesc"
    declare(f"{prefix}_create_channel", descriptor, create, "create")
    declare(f"{prefix}_destroy_channel", descriptor, destroy, "create")
    setter = f"{prefix}_set_channel_desc_callback"
    declare(setter, f"{descriptor}, acl{prefix}Callback callback", with_last(_set_callback, setter, kind))
    getter = f"{prefix}_get_channel_desc_callback"
    MEDIA.value(getter, "K", lambda me, handle: lookup(me, handle, kind).callback)
    DVPP.call(
        f"acl{prefix}Callback {c_name(getter)}(const {descriptor})",
        lambda me, handle: getattr(lookup(me, handle, kind).callback, "address", 0),
        "local",
    )
    return calls


def declare_sending(name: str, parameters: str, body: Body, kind: type[VideoChannel]) -> None:
    """Declare a call that sends a frame. In Python its last argument is any object, and a missing callback raises."""

    def in_python(me: HostThread, handle: int, *rest: object) -> None:
        if not lookup(me, handle, kind).callback:
            raise RuntimeError(f"acl.media.{name}: the channel's descriptor has no callback")
        body(me, handle, *rest)

    MEDIA.code(name, "K" * (parameters.count(",") + 1) + "O", in_python, "launch")
    vars(MEDIA.entries[name])["feeds_callback"] = True  # So a client hands over its very object, and no copy.
    DVPP.call(f"{c_name(name)}({parameters}, void *userData)", body, "launch")
