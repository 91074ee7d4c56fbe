"""VENC: the channel that encodes H.264 and H.265."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from npudbg._core.engine import Task
from npudbg.chips.dvpp import generation_of
from npudbg.diagnosis.codes import Code
from npudbg.errors import NpuError
from npudbg.frontends.acl.media import tasks
from npudbg.frontends.acl.media.base import DVPP, Calls, Descriptor, allocate
from npudbg.frontends.acl.media.descriptors import ChannelCount, CodedStream, Picture, pixel_format
from npudbg.frontends.acl.media.tasks import Buffer
from npudbg.frontends.acl.media.video import FAILED, VideoChannel, declare_channel, declare_sending
from npudbg.frontends.acl.table import lookup, state
from npudbg.frontends.native.structs import read_array
from npudbg.kernels.media.layouts import NV12, NV21, Layout
from npudbg.kernels.media.rules import Refusal
from npudbg.kernels.media.video import Encoder, codec_name
from npudbg.runtime.ops import memory
from npudbg.runtime.ops.recorded import compound
from npudbg.runtime.state.process import HostThread

_OP_TYPE = "VideoEncode"
_SMALLEST_SIDE = 128
_LARGEST_SIDE = 4096
_MOST_KILOBITS = 614_400
_MOST_FRAMES_A_SECOND = 240
_LONGEST_INTERVAL = 65536
_HEADER_ROOM = 1 << 16
_PARAMETERS = {
    "THREAD_ID_UINT64": "thread_id",
    "CALLBACK_PTR": None,
    "PIXEL_FORMAT_UINT32": "pic_format",
    "ENCODE_TYPE_UINT32": "entype",
    "PIC_WIDTH_UINT32": "pic_width",
    "PIC_HEIGHT_UINT32": "pic_height",
    "KEY_FRAME_INTERVAL_UINT32": "key_frame_interval",
    "BUF_ADDR_PTR": "buf_addr",
    "BUF_SIZE_UINT32": "buf_size",
    "RC_MODE_UINT32": "rc_mode",
    "SRC_RATE_UINT32": "src_rate",
    "MAX_BITRATE_UINT32": "max_bit_rate",
    "MAX_IP_PROP_UINT32": "max_ip_prop",
}
"""The field that each `ACL_VENC_` parameter of C sets."""


@dataclass(eq=False)
class FrameConfig(Descriptor):
    noun = "frame config"
    eos: int = 0
    force_i_frame: int = 0


@dataclass(eq=False)
class EncoderChannel(VideoChannel):
    pic_format: int = NV12.number
    pic_width: int = 0
    pic_height: int = 0
    key_frame_interval: int = 0
    buf_addr: int = 0
    buf_size: int = 0
    max_bit_rate: int = 0
    rc_mode: int = 0
    src_rate: int = 30
    max_ip_prop: int = 0
    layout: Layout | None = None
    encoder: Encoder | None = None
    output: Buffer | None = None
    """Where each frame's bytes lie while its callback runs. Unless `buf_addr` is set, the channel allocates it."""
    owns_output: bool = False
    coded_handle: int = 0
    """The stream descriptor that every callback gets."""


def _layout(channel: EncoderChannel) -> Layout:
    format = pixel_format(channel.pic_format, (NV12, NV21), "the video encoder reads")
    sides = channel.pic_width, channel.pic_height
    if any(side % 2 or not _SMALLEST_SIDE <= side <= _LARGEST_SIDE for side in sides):
        allowed = f"{_SMALLEST_SIDE} to {_LARGEST_SIDE}"
        why = f"the picture is {sides[0]} × {sides[1]}, but each side must be even, and {allowed}"
        raise NpuError(Code.INVALID_PARAM, why)
    return Layout.padded(format, *sides, 16, 2)


@compound
def _create(me: HostThread, handle: int) -> None:
    channel = lookup(me, handle, EncoderChannel)
    chip = me.cluster.chip
    if not generation_of(chip).has_venc:
        why = f"{chip.name} has no video encoder. Pass --chip Ascend310P3, or another of the 310 family"
        me.cluster.tell(f"{why}.")
        raise NpuError(Code.FEATURE_UNSUPPORTED, why)
    channel.check_before_opening(me)
    layout = channel.layout = _layout(channel)
    if not me.cluster.options.timing_only:
        interval = min(channel.key_frame_interval or _LONGEST_INTERVAL, _LONGEST_INTERVAL)
        frame_rate = min(channel.src_rate or 30, _MOST_FRAMES_A_SECOND)
        kilobits = min(channel.max_bit_rate, _MOST_KILOBITS)
        channel.encoder = Encoder(channel.entype, layout, interval, frame_rate, kilobits)
    channel.owns_output = not (channel.buf_addr and channel.buf_size)
    size_bytes = 2 * layout.size_bytes + _HEADER_ROOM if channel.owns_output else channel.buf_size
    pointer = allocate(me, size_bytes) if channel.owns_output else channel.buf_addr
    channel.output = Buffer.at(me, "output", pointer, size_bytes)
    channel.channel_id = me.process.part(ChannelCount).next_id()
    channel.coded_handle = state(me).handles.add(CodedStream(pointer, format=channel.entype))
    channel.open(me)


@compound
def _destroy(me: HostThread, handle: int) -> None:
    channel = lookup(me, handle, EncoderChannel)
    context = channel.open_stream.context
    channel.close(me)
    channel.encoder = None
    state(me).handles.remove(channel.coded_handle)
    if channel.output and channel.owns_output and context.alive:
        memory.free(me, channel.output.place, "dvpp")


def _input_layout(own: Layout, picture: Picture) -> Layout:
    """Return a frame's layout. Its size and format are the channel's, and so are its strides unless it has some."""
    declared = own._replace(width_stride=picture.width_stride, height_stride=picture.height_stride)
    if declared.flaw is None:
        return declared
    dense = Layout.padded(own.format, own.width, own.height)
    return dense if picture.size == dense.size_bytes else own


def _describe(coded: CodedStream, size_bytes: int, ret_code: int) -> None:
    coded.size = size_bytes
    coded.ret_code = ret_code


def _encode(me: HostThread, channel: EncoderChannel, picture: Picture, is_key_frame: bool) -> int:
    """Queue a frame's task, and return how many bytes it writes."""
    assert channel.layout is not None
    assert channel.output is not None
    layout = _input_layout(channel.layout, picture)
    reads = Buffer.at(me, "input", picture.data, picture.size)
    reads.check(layout)
    channel.output.check()
    data = b"\0"
    if channel.encoder:
        pixels = tasks.bytes_now(me, reads.place, layout.size_bytes) or bytes(layout.size_bytes)
        data = channel.encoder.encode(np.frombuffer(pixels, np.uint8), is_key_frame)
    if len(data) > channel.output.size_bytes:
        why = f"the frame takes {len(data):,} bytes, but the channel's buf_size is {channel.output.size_bytes:,}"
        raise Refusal(why, "Give the channel a larger buffer, or none.")
    target = channel.output._replace(size_bytes=len(data)).coded(codec_name(channel.entype))
    channel.queue(me, _OP_TYPE, reads.holding(layout), target, np.frombuffer(data, np.uint8))
    return len(data)


def _when_over(task: Task | None, function: partial[None]) -> None:
    if task:
        task.when_over(function)
    else:
        function()


@compound
def _send(me: HostThread, handle: int, picture_handle: int, _: int, config_handle: int, user: object) -> None:
    """Send a frame. The end of the stream needs no picture, and waits for all callbacks."""
    channel = lookup(me, handle, EncoderChannel)
    config = lookup(me, config_handle, FrameConfig)
    is_last = config.eos
    channel.make_room(me)
    if picture_handle or not is_last:
        picture = lookup(me, picture_handle, Picture)
        coded = lookup(me, channel.coded_handle, CodedStream)
        try:
            outcome = _encode(me, channel, picture, bool(config.force_i_frame)), 0
        except Refusal as refusal:
            me.cluster.observer.frame_failed(me, _OP_TYPE, me.call.stack_id, str(refusal), refusal.advice, True)
            outcome = 0, FAILED
        _when_over(channel.open_stream.tail(), partial(_describe, coded, *outcome))
        channel.call_back(me, partial(channel.callback, picture_handle, channel.coded_handle, user))
    if is_last:
        channel.drain(me)


def _read_parameter(handle: int, number: int, length: int, pointer: int) -> tuple[int, int, int]:
    if pointer == 0 or length not in (4, 8):
        raise NpuError(Code.INVALID_PARAM, "the value is a null pointer, or its length is neither 4 nor 8")
    return handle, number, read_array(f"uint{8 * length}_t", pointer, 1)[0]


def _set_parameter(me: HostThread, handle: int, number: int, value: int) -> None:
    name = dict(enumerate(_PARAMETERS.values())).get(number)
    if name is None:
        raise NpuError(Code.INVALID_PARAM, f"the parameter {number} cannot be set with this call")
    setattr(lookup(me, handle, EncoderChannel), name, value)


_channels = declare_channel("venc", EncoderChannel, _create, _destroy)
_channels.getter("uint32_t", "channel_id")
_channels.fields(
    uint32_t="pic_width pic_height key_frame_interval buf_size max_bit_rate rc_mode src_rate",
    acldvppPixelFormat="pic_format",
    pointer="buf_addr",
)
DVPP.enum("aclvencChannelDescParamType", "ACL_VENC_", " ".join(_PARAMETERS))
DVPP.call(
    "aclvencSetChannelDescParam(aclvencChannelDesc *channelDesc, aclvencChannelDescParamType paramType, "
    "size_t length, const void *param)",
    _set_parameter,
    "local",
    before=_read_parameter,
)

_configs = Calls(FrameConfig, "venc_frame_config")
_configs.lifetime()
_configs.fields(uint8_t="eos force_i_frame")
declare_sending(
    "venc_send_frame",
    "aclvencChannelDesc *channelDesc, acldvppPicDesc *input, void *reserve, aclvencFrameConfig *config",
    _send,
    EncoderChannel,
)
