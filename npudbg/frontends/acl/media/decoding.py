"""VDEC: the channel that decodes H.264 and H.265."""

from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from npudbg.frontends.acl.media import tasks
from npudbg.frontends.acl.media.base import Calls, Descriptor
from npudbg.frontends.acl.media.descriptors import CodedStream, Picture, pixel_format
from npudbg.frontends.acl.media.tasks import Buffer
from npudbg.frontends.acl.media.video import FAILED, VideoChannel, declare_channel, declare_sending
from npudbg.frontends.acl.table import lookup
from npudbg.kernels.media import pixels
from npudbg.kernels.media.layouts import BY_NAME, NV12, NV21, Layout, PixelFormat
from npudbg.kernels.media.rules import Refusal
from npudbg.kernels.media.video import Decoded, Decoder, codec_name
from npudbg.runtime.ops.recorded import compound
from npudbg.runtime.state.process import HostThread

_FORMATS = (NV12, NV21, BY_NAME["RGB"], BY_NAME["BGR"])
_LONGEST_DELAY = 32
"""How many frames may follow one before it counts as lost. The standards let a decoder hold 16 back."""
_OP_TYPE = "VideoDecode"


@dataclass(eq=False)
class FrameConfig(Descriptor):
    noun = "frame config"


class Sent(NamedTuple):
    """A frame whose picture has yet to come out of the decoder. One that is skipped has no `picture`."""

    stack_id: int
    coded: CodedStream
    reads: Buffer
    picture: Picture | None
    writes: Buffer | None
    format: PixelFormat
    callback: partial[object]


@dataclass(eq=False)
class DecoderChannel(VideoChannel):
    out_pic_format: int = NV12.number
    out_pic_width: int = 0
    out_pic_height: int = 0
    ref_frame_num: int = 8
    out_mode: int = 0
    bit_depth: int = 0
    decoder: Decoder | None = None
    sent_count: int = 0
    waiting: dict[int, Sent] = field(default_factory=dict)
    """The frames that the decoder holds, by their number."""


def _finish(me: HostThread, channel: DecoderChannel, sent: Sent, ret_code: int) -> None:
    sent.coded.ret_code = ret_code
    if sent.picture:
        sent.picture.ret_code = ret_code
    channel.call_back(me, sent.callback)


def _fail(me: HostThread, channel: DecoderChannel, sent: Sent, refusal: Refusal, is_error: bool) -> None:
    me.cluster.observer.frame_failed(me, _OP_TYPE, sent.stack_id, str(refusal), refusal.advice, is_error)
    _finish(me, channel, sent, FAILED)


def _lose(me: HostThread, channel: DecoderChannel, number: int) -> None:
    """Fail a frame that gives no picture. That only warns, as a camera's stream may well start in the middle."""
    sent = channel.waiting.pop(number)
    refusal = Refusal(
        f"its {sent.reads.size_bytes:,} bytes give no picture as {codec_name(channel.entype)}",
        "Check the channel's entype. Send exactly one whole frame at a time, with start codes, from a key frame on.",
    )
    _fail(me, channel, sent, refusal, is_error=False)


def _layout(sent: Sent, picture: Picture, width: int, height: int) -> Layout:
    """Return the picture's layout: with the strides of its descriptor where those can hold it, or else the least."""
    least = Layout.padded(sent.format, width, height, 16, 2)
    declared = least._replace(width_stride=picture.width_stride, height_stride=picture.height_stride)
    fits = declared.flaw is None and declared.width_stride % 16 == 0 and declared.size_bytes <= picture.size
    return declared if fits else least


def _deliver(me: HostThread, channel: DecoderChannel, sent: Sent, planes: pixels.Planes | None) -> None:
    """Queue the task that writes a picture, and its callback. With --timing-only there are no planes."""
    picture = sent.picture
    if picture is None or sent.writes is None:
        _finish(me, channel, sent, 0)
        return
    if planes:
        height, width = planes["Y"].shape
    else:
        width = picture.width or channel.out_pic_width
        height = picture.height or channel.out_pic_height
    layout = _layout(sent, picture, width, height) if width and height else None
    try:
        sent.writes.check(layout)
    except Refusal as refusal:
        _fail(me, channel, sent, refusal, is_error=True)
        return
    result = pixels.laid_out(planes, layout) if planes and layout else None
    target = sent.writes.filled_with(me, layout) if layout else sent.writes.raw
    task = channel.queue(me, _OP_TYPE, sent.reads.coded(codec_name(channel.entype)), target, result)
    if layout:
        picture.describe(layout)
    picture.lend_to(task)
    sent.coded.lend_to(task)
    _finish(me, channel, sent, 0)


def _deliver_all(me: HostThread, channel: DecoderChannel, pictures: list[Decoded]) -> None:
    for number, planes in pictures:
        if number in channel.waiting:
            _deliver(me, channel, channel.waiting.pop(number), planes)


def _decode(me: HostThread, channel: DecoderChannel, sent: Sent) -> None:
    try:
        sent.reads.check()
    except Refusal as refusal:
        _fail(me, channel, sent, refusal, is_error=True)
        return
    if channel.decoder is None:
        _deliver(me, channel, sent, None)
        return
    number = channel.sent_count
    channel.sent_count += 1
    channel.waiting[number] = sent
    pictures = channel.decoder.decode(number, tasks.bytes_now(me, sent.reads.place, sent.reads.size_bytes))
    if pictures is None:
        _lose(me, channel, number)
    _deliver_all(me, channel, pictures or [])
    if number - _LONGEST_DELAY in channel.waiting:
        _lose(me, channel, number - _LONGEST_DELAY)


def _flush(me: HostThread, channel: DecoderChannel) -> None:
    if channel.decoder:
        _deliver_all(me, channel, channel.decoder.flush())
    for number in list(channel.waiting):
        _lose(me, channel, number)


@compound
def _send(me: HostThread, handle: int, coded_handle: int, picture_handle: int | None, _: int, user: object) -> None:
    """Send a frame. The end of the stream needs no data and no picture, and waits for all callbacks."""
    channel = lookup(me, handle, DecoderChannel)
    coded = lookup(me, coded_handle, CodedStream)
    is_last = coded.eos
    channel.make_room(me)
    if not is_last or (coded.data and coded.size and picture_handle):
        picture = None if picture_handle is None else lookup(me, picture_handle, Picture)
        reads = Buffer.at(me, "input", coded.data, coded.size)
        writes = Buffer.at(me, "output", picture.data, picture.size) if picture else None
        is_set = picture is not None and picture.format != NV12.number
        number = picture.format if picture and is_set else channel.out_pic_format
        format = pixel_format(number, _FORMATS, "the video decoder writes")
        callback = partial(channel.callback, coded_handle, picture_handle or 0, user)
        _decode(me, channel, Sent(me.call.stack_id, coded, reads, picture, writes, format, callback))
    if is_last:
        _flush(me, channel)
        channel.drain(me)


def _send_skipped(me: HostThread, handle: int, coded_handle: int, config: int, user: object) -> None:
    _send(me, handle, coded_handle, None, config, user)


@compound
def _create(me: HostThread, handle: int) -> None:
    channel = lookup(me, handle, DecoderChannel)
    channel.check_before_opening(me)
    pixel_format(channel.out_pic_format, _FORMATS, "the video decoder writes")
    if not me.cluster.options.timing_only:
        channel.decoder = Decoder(channel.entype)
    channel.open(me)


@compound
def _destroy(me: HostThread, handle: int) -> None:
    channel = lookup(me, handle, DecoderChannel)
    if channel.is_served(me) and channel.open_stream.context is me.context:
        _flush(me, channel)
    channel.waiting.clear()
    channel.decoder = None
    channel.close(me)


_channels = declare_channel("vdec", DecoderChannel, _create, _destroy)
_channels.fields(
    uint32_t="channel_id out_pic_width out_pic_height ref_frame_num out_mode bit_depth",
    acldvppPixelFormat="out_pic_format",
)
Calls(FrameConfig, "vdec_frame_config").lifetime()

_INPUT = "aclvdecChannelDesc *channelDesc, acldvppStreamDesc *input"
declare_sending(
    "vdec_send_frame", f"{_INPUT}, acldvppPicDesc *output, aclvdecFrameConfig *config", _send, DecoderChannel
)
declare_sending("vdec_send_skipped_frame", f"{_INPUT}, aclvdecFrameConfig *config", _send_skipped, DecoderChannel)
