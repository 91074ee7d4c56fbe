"""The descriptors of pictures, streams and regions, and the channels of VPC, JPEG and PNG."""

from collections.abc import Collection
from dataclasses import dataclass, field

from npudbg._core.engine import Task
from npudbg.diagnosis.codes import Code
from npudbg.errors import NpuError
from npudbg.frontends.acl.media.base import MEDIA, Calls, Descriptor, change, declare, destroy
from npudbg.frontends.acl.table import lookup, state
from npudbg.kernels.media.layouts import BY_NUMBER, NV12, Layout, PixelFormat, Region
from npudbg.runtime.ops import streams
from npudbg.runtime.ops.recorded import compound
from npudbg.runtime.state.process import HostThread

LARGEST_BATCH = 256
_EVERY_MODE = 15


def pixel_format(number: int, allowed: Collection[PixelFormat], what: str) -> PixelFormat:
    """Return the format of this number. `what` says who takes the allowed ones, such as `VPC reads`."""
    found = BY_NUMBER.get(number)
    if found is None or found not in allowed:
        names = ", ".join(f"{one.name} ({one.number})" for one in allowed)
        given = f"{found.name} ({number})" if found else number
        raise NpuError(Code.FORMAT_NOT_MATCH, f"the pixel format is {given}, but {what} only {names}")
    return found


@dataclass(eq=False)
class Picture(Descriptor):
    noun = "picture descriptor"
    data: int = 0
    size: int = 0
    format: int = NV12.number
    width: int = 0
    height: int = 0
    width_stride: int = 0
    height_stride: int = 0
    ret_code: int = 0

    def layout(self, allowed: Collection[PixelFormat], what: str) -> Layout:
        format = pixel_format(self.format, allowed, what)
        return Layout(format, self.width, self.height, self.width_stride, self.height_stride)

    def describe(self, layout: Layout) -> None:
        """Take on what a decoder has written."""
        self.format = layout.format.number
        _, self.width, self.height, self.width_stride, self.height_stride = layout
        self.size = layout.size_bytes


@dataclass(eq=False)
class Batch(Descriptor):
    noun = "batch of picture descriptors"
    handles: tuple[int, ...] = ()


@dataclass(eq=False)
class CodedStream(Descriptor):
    noun = "stream descriptor"
    data: int = 0
    size: int = 0
    format: int = 0
    timestamp: int = 0
    ret_code: int = 0
    eos: int = 0


@dataclass(eq=False)
class Roi(Descriptor):
    noun = "region"
    left: int
    right: int
    top: int
    bottom: int

    @property
    def region(self) -> Region:
        return Region(self.left, self.right, self.top, self.bottom)


@dataclass(eq=False)
class Channel(Descriptor):
    """A channel has no handle of its own, so this is both it and its descriptor."""

    noun = "channel descriptor"
    channel_id: int = 0
    mode: int = _EVERY_MODE
    is_open: bool = False
    latest: dict[int, Task] = field(default_factory=dict)
    """The channel's latest task on each stream."""

    def note(self, task: Task | None, *pictures: Picture) -> None:
        """Note a task that has been queued through the channel, with the descriptors that its stream will read."""
        if task:
            self.latest[task.stream.id] = task
        for picture in pictures:
            picture.lend_to(task)


class ChannelCount:
    """How many channels a process has created."""

    def __init__(self) -> None:
        self.count = 0

    def next_id(self) -> int:
        self.count += 1
        return self.count - 1


def open_channel(me: HostThread, handle: int) -> Channel:
    channel = lookup(me, handle, Channel)
    if not channel.is_open:
        raise NpuError(Code.INVALID_PARAM, "the descriptor has no channel. Call dvpp_create_channel with it first")
    return channel


def _create_channel(me: HostThread, handle: int) -> None:
    channel = lookup(me, handle, Channel)
    me.require_context()
    channel.channel_id = me.process.part(ChannelCount).next_id()
    channel.is_open = True


@compound
def _destroy_channel(me: HostThread, handle: int) -> None:
    """Wait for the channel's tasks. No context is needed, since a finaliser may call this after a reset."""
    channel = open_channel(me, handle)
    channel.is_open = False
    for task in list(channel.latest.values()):
        streams.reach_task(me, task)
    channel.latest.clear()


def _create_batch(me: HostThread, count: int) -> int:
    if not 0 < count <= LARGEST_BATCH**2:
        raise NpuError(Code.INVALID_PARAM, f"a batch cannot have {count:,} pictures")
    handles = state(me).handles
    return handles.add(Batch(tuple(handles.add(Picture()) for _ in range(count))))


def _destroy_batch(me: HostThread, handle: int) -> None:
    for member in lookup(me, handle, Batch).handles:
        destroy(me, member, Picture)
    state(me).handles.remove(handle)


def _member(me: HostThread, handle: int, index: int) -> int:
    members = lookup(me, handle, Batch).handles
    if index >= len(members):
        raise NpuError(Code.INVALID_PARAM, f"the batch has {len(members)} pictures, and none at {index}")
    return members[index]


def _set_region(me: HostThread, handle: int, *edges: int) -> None:
    for name, value in zip(Region._fields, edges, strict=True):
        change(me, lookup(me, handle, Roi), name, value)


_pictures = Calls(Picture, "dvpp_pic_desc")
_pictures.lifetime()
_pictures.fields(
    pointer="data", uint32_t="size width height width_stride height_stride ret_code", acldvppPixelFormat="format"
)

MEDIA.value(
    "dvpp_create_batch_pic_desc", "acldvppBatchPicDesc *acldvppCreateBatchPicDesc(uint32_t size)", _create_batch
)
MEDIA.value(
    "dvpp_get_pic_desc", "acldvppPicDesc *acldvppGetPicDesc(acldvppBatchPicDesc *batch, uint32_t index)", _member
)
declare("dvpp_destroy_batch_pic_desc", "acldvppBatchPicDesc *batch", _destroy_batch)

_streams = Calls(CodedStream, "dvpp_stream_desc")
_streams.lifetime()
_streams.fields(
    pointer="data", uint32_t="size ret_code", acldvppStreamFormat="format", uint64_t="timestamp", uint8_t="eos"
)

_EDGES = ", ".join(f"uint32_t {edge}" for edge in Region._fields)
_regions = Calls(Roi, "dvpp_roi_config")
_regions.lifetime(_EDGES)
for _edge in Region._fields:
    _regions.setter("uint32_t", _edge)
declare("dvpp_set_roi_config", f"acldvppRoiConfig *config, {_EDGES}", _set_region)

_channels = Calls(Channel, "dvpp_channel_desc")
_channels.lifetime()
_channels.getter("uint64_t", "channel_id")
_channels.setter("uint32_t", "mode")
declare("dvpp_create_channel", "acldvppChannelDesc *channelDesc", _create_channel, "create")
declare("dvpp_destroy_channel", "acldvppChannelDesc *channelDesc", _destroy_channel, "create")
