"""The calls for JPEG and PNG."""

import sys
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from npudbg._core.engine import Status, Task
from npudbg.chips.dvpp import generation_of
from npudbg.diagnosis.codes import Code
from npudbg.errors import NpuError
from npudbg.frontends.acl.media import tasks
from npudbg.frontends.acl.media.base import MEDIA, Calls, Descriptor, c_name, declare
from npudbg.frontends.acl.media.descriptors import Picture, open_channel, pixel_format
from npudbg.frontends.acl.media.tasks import Buffer
from npudbg.frontends.acl.rt.base import with_last
from npudbg.frontends.acl.table import lookup
from npudbg.kernels.media import rules, stills
from npudbg.kernels.media.layouts import BY_NAME, BY_NUMBER, NV12, NV21, UNKNOWN_FORMAT, Layout, PixelFormat, aligned
from npudbg.kernels.media.libraries import pillow
from npudbg.kernels.media.stills import Header
from npudbg.runtime.ops import memory
from npudbg.runtime.state.host_memory import Place
from npudbg.runtime.state.process import HostThread

_DECODED_FORMATS = {
    "JPEG": [one for one in BY_NUMBER.values() if one.packed == "Y" and not one.is_planar],
    "PNG": [BY_NAME["RGB"], BY_NAME["RGBA"]],
}
_ENCODED_FORMATS = [NV12, NV21, *(BY_NAME[name] for name in ("YUYV", "UYVY", "YVYU", "VYUY"))]
_WIDEST_JPEG_ALIGNMENT = 128
_JPEG_HEADER_BYTES = 768
_ENCODED_MULTIPLE = 2 << 20
_BEST_QUALITY = 100
_SIZE_BYTES = 4


@dataclass(eq=False)
class JpegConfig(Descriptor):
    noun = "JPEGE config"
    level: int = _BEST_QUALITY


def _header(me: HostThread, pointer: int, size_bytes: int, kind: str) -> Header:
    """Read a file's header on the host."""
    place = Buffer.at(me, "file", pointer, size_bytes).place
    size_bytes -= place.bytes_past_end(size_bytes)
    if place.space == "device" and me.cluster.options.run_mode != "device":
        me.cluster.tell(
            f"A {kind}'s header is read on the host, but the program points to device memory. "
            "Pass --run-mode device if it is meant for a board."
        )
    try:
        return stills.header_of(kind, bytes(memory.host_access(me, place, size_bytes, write=False)))
    except stills.BadFile as error:
        raise NpuError(Code.FAILURE, f"the file cannot be read: {error}") from None


def _info(me: HostThread, pointer: int, size_bytes: int, kind: str) -> tuple[int, int, int]:
    header = _header(me, pointer, size_bytes, kind)
    return header.width, header.height, header.components


def _info_with_sampling(me: HostThread, pointer: int, size_bytes: int) -> tuple[int, int, int, int]:
    header = _header(me, pointer, size_bytes, "JPEG")
    if header.unsupported:
        raise NpuError(Code.UNSUPPORTED_JPEG, f"the JPEG is {header.unsupported}, which the decoder does not support")
    return header.width, header.height, header.components, header.sampling


def _output_format(kind: str, number: int, header: Header | None) -> PixelFormat:
    if number != UNKNOWN_FORMAT:
        return pixel_format(number, _DECODED_FORMATS[kind], f"the {kind} decoder writes")
    if kind == "PNG":
        return BY_NAME["RGBA" if header and header.has_alpha else "RGB"]
    return header.own_format if header else NV21


def _predict_decoded(me: HostThread, pointer: int, size_bytes: int, number: int, kind: str) -> int:
    """Return the bytes of the decoded picture. A chip that takes a wider stride gets room for the usual one."""
    header = _header(me, pointer, size_bytes, kind)
    dvpp = generation_of(me.cluster.chip)
    layout = rules.decoded_layout(dvpp, kind, header, _output_format(kind, number, header))
    if kind == "JPEG" and dvpp.takes_wider_jpeg_stride:
        layout = layout._replace(width_stride=aligned(layout.width_stride, _WIDEST_JPEG_ALIGNMENT))
    return layout.size_bytes


def _decoded_layout(me: HostThread, kind: str, source: Buffer, target: Picture) -> Layout | None:
    """Return how the decoder will lay the picture out, or None if it will fail on the file."""
    dvpp = generation_of(me.cluster.chip)
    _output_format(kind, target.format, None)
    if me.cluster.options.timing_only:  # No bytes are copied then, so only the descriptor can tell the size.
        header = Header(target.width, target.height, 3)
    else:
        try:
            header = stills.header_of(kind, tasks.bytes_to_come(me, source.place, source.size_bytes))
        except stills.BadFile:
            return None
    try:
        stills.check_decodable(kind, header)
    except stills.BadFile:
        return None
    layout = rules.decoded_layout(dvpp, kind, header, _output_format(kind, target.format, header))
    declared = layout._replace(width_stride=target.width_stride)
    is_wider = target.width_stride > layout.width_stride and target.width_stride % dvpp.jpeg_alignment == 0
    if kind == "JPEG" and dvpp.takes_wider_jpeg_stride and is_wider and declared.size_bytes <= target.size:
        return declared
    return layout


def _write_back(task: Task, target: Picture, layout: Layout) -> None:
    if task.status == Status.OK:
        target.describe(layout)


def _decode(
    me: HostThread, channel_handle: int, pointer: int, size_bytes: int, target_handle: int, stream: int, kind: str
) -> None:
    pillow()
    channel = open_channel(me, channel_handle)
    target = lookup(me, target_handle, Picture)
    reads = Buffer.at(me, "input", pointer, size_bytes)
    writes = Buffer.at(me, "output", target.data, target.size)
    layout = _decoded_layout(me, kind, reads, target)
    op_type = f"{kind.title()}Decode"
    try:
        reads.check()
        writes.check(layout)
    except rules.Refusal as refusal:
        task = tasks.queue_failure(me, stream, op_type, reads, writes, refusal)
    else:
        output = writes.filled_with(me, layout) if layout else writes.raw
        task = tasks.queue(me, stream, op_type, [reads.coded(kind)], output)
        if task and layout:
            task.when_over(partial(_write_back, task, target, layout))
    channel.note(task, target)


def _quality(me: HostThread, config: int) -> int:
    level = lookup(me, config, JpegConfig).level
    if level > _BEST_QUALITY:
        raise NpuError(Code.INVALID_PARAM, f"the level is {level}, but must be 0 to {_BEST_QUALITY}")
    return level or _BEST_QUALITY


def _predict_encoded(me: HostThread, source: int, config: int) -> int:
    layout = lookup(me, source, Picture).layout(_ENCODED_FORMATS, "the JPEG encoder reads")
    _quality(me, config)
    try:
        rules.check_jpeg_input(layout)
    except rules.Refusal as refusal:
        raise NpuError(Code.INVALID_PARAM, f"the JPEG encoder would fail: {refusal}") from None
    return aligned(layout.size_bytes + _JPEG_HEADER_BYTES, _ENCODED_MULTIPLE)


def _write_length(me: HostThread, task: Task, file: Buffer, size_place: Place) -> None:
    """Tell the program how long the file is. Only zeros follow it in its buffer."""
    if task.status == Status.OK and not me.cluster.options.timing_only:
        length = tasks.bytes_now(me, file.place, file.size_bytes).rfind(stills.END_OF_JPEG) + len(stills.END_OF_JPEG)
        with suppress(NpuError):  # The program has let go of that memory.
            memory.peek(me, size_place, _SIZE_BYTES, write=True)[:] = length.to_bytes(_SIZE_BYTES, sys.byteorder)


def _encode(
    me: HostThread, channel_handle: int, source_handle: int, pointer: int, size_pointer: int, config: int, stream: int
) -> None:
    pillow()
    channel = open_channel(me, channel_handle)
    source = lookup(me, source_handle, Picture)
    layout = source.layout(_ENCODED_FORMATS, "the JPEG encoder reads")
    quality = _quality(me, config)
    size_place = Buffer.at(me, "pointer to the size", size_pointer, _SIZE_BYTES).place
    size_place.find_buffer()
    capacity = int.from_bytes(memory.host_access(me, size_place, _SIZE_BYTES, write=False), sys.byteorder)
    reads = Buffer.at(me, "input", source.data, source.size)
    writes = Buffer.at(me, "output", pointer, capacity)
    try:
        rules.check_jpeg_input(layout)
        reads.check(layout)
        writes.check()
    except rules.Refusal as refusal:
        task = tasks.queue_failure(me, stream, "JpegEncode", reads, writes, refusal)
    else:
        task = tasks.queue(me, stream, "JpegEncode", [reads.holding(layout)], writes.coded("JPEG"), quality=quality)
        if task:
            task.when_over(partial(_write_length, me, task, writes, size_place))
    channel.note(task, source)


_FILE = "const void *data, uint32_t size"
_INFO = f"{_FILE}, optional out uint32_t *width, optional out uint32_t *height, optional out int32_t *components"


def _declare_decoder(kind: str) -> None:
    info, predict, decode = (
        f"dvpp_{kind.lower()}_{one}" for one in ("get_image_info", "predict_dec_size", "decode_async")
    )
    MEDIA.values(info, f"{c_name(info)}({_INFO})", with_last(_info, kind), fallback=(0, 0, 0))
    MEDIA.values(
        predict,
        f"{c_name(predict)}({_FILE}, acldvppPixelFormat outputPixelFormat, out uint32_t *decSize)",
        with_last(_predict_decoded, kind),
    )
    parameters = f"acldvppChannelDesc *channelDesc, {_FILE}, acldvppPicDesc *outputDesc, aclrtStream stream"
    declare(decode, parameters, with_last(_decode, kind), "launch")


_declare_decoder("JPEG")
_declare_decoder("PNG")
MEDIA.values(
    "dvpp_jpeg_get_image_info_v2",
    f"acldvppJpegGetImageInfoV2({_INFO}, optional out acldvppJpegFormat *format)",
    _info_with_sampling,
    fallback=(0, 0, 0, 0),
)

_configs = Calls(JpegConfig, "dvpp_jpege_config")
_configs.lifetime()
_configs.fields(uint32_t="level")
MEDIA.values(
    "dvpp_jpeg_predict_enc_size",
    "acldvppJpegPredictEncSize(const acldvppPicDesc *inputDesc, const acldvppJpegeConfig *config, out uint32_t *size)",
    _predict_encoded,
)
declare(
    "dvpp_jpeg_encode_async",
    "acldvppChannelDesc *channelDesc, acldvppPicDesc *inputDesc, const void *data, uint32_t *size, "
    "acldvppJpegeConfig *config, aclrtStream stream",
    _encode,
    "launch",
)
