"""H.264 and H.265, one frame at a time."""

from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from npudbg.kernels.media.layouts import Layout
from npudbg.kernels.media.libraries import pyav
from npudbg.kernels.media.pixels import Planes
from npudbg.kernels.tensors import Array

H265_MAIN = 0
PROFILES = {H265_MAIN: "main", 1: "baseline", 2: "main", 3: "high"}
"""The profile of each stream format, by its number. All but the first are H.264."""


def codec_name(stream_format: int) -> str:
    return "H.265" if stream_format == H265_MAIN else "H.264"


class Decoded(NamedTuple):
    """A picture, with the number of the frame that it was sent as."""

    number: int
    planes: Planes


class Decoder:
    """Gives pictures in the order of display, so it may hold some back until later frames have come."""

    def __init__(self, stream_format: int) -> None:
        self._av = pyav()
        self._codec = self._av.CodecContext.create("hevc" if stream_format == H265_MAIN else "h264", "r")
        self._codec.thread_count = 1

    def _decoded(self, frame: Any) -> Decoded:
        if frame.format.name not in ("yuv420p", "yuvj420p"):
            frame = frame.reformat(format="yuv420p")
        planes = [np.frombuffer(one, np.uint8).reshape(one.height, -1)[:, : one.width] for one in frame.planes]
        return Decoded(frame.pts, dict(zip("YUV", planes, strict=True)))

    def decode(self, number: int, data: bytes) -> list[Decoded] | None:
        """Return the pictures that are due now, or None if the bytes are no frame."""
        packet = self._av.Packet(len(data))
        packet.update(data)
        packet.pts = number
        try:
            return [self._decoded(frame) for frame in self._codec.decode(packet)]
        except self._av.FFmpegError:
            return None

    def flush(self) -> list[Decoded]:
        """Return the pictures that are held back, and get ready for another stream."""
        try:
            return [self._decoded(frame) for frame in self._codec.decode(None)]
        except self._av.FFmpegError:
            return []
        finally:
            self._codec.flush_buffers()


class Encoder:
    """Gives each picture's bytes at once. It makes no B-frames, and repeats the headers at each key frame."""

    def __init__(self, stream_format: int, layout: Layout, interval: int, frame_rate: int, kilobits: int) -> None:
        self._av = pyav()
        self._layout = layout
        self._count = 0
        is_h265 = stream_format == H265_MAIN
        codec = self._codec = self._av.CodecContext.create("libx265" if is_h265 else "libx264", "w")
        codec.width = layout.width
        codec.height = layout.height
        codec.pix_fmt = "yuv420p"
        codec.time_base = Fraction(1, frame_rate)
        codec.framerate = Fraction(frame_rate)
        codec.thread_count = 1
        if kilobits:
            codec.bit_rate = kilobits * 1000
        settings = f"keyint={interval}:scenecut=0:repeat-headers=1"
        options = {"preset": "superfast", "tune": "zerolatency", "profile": PROFILES[stream_format], "forced-idr": "1"}
        if is_h265:
            options["x265-params"] = f"{settings}:open-gop=0:info=0:pools=none:frame-threads=1:log-level=none"
        else:
            options["x264-params"] = settings
        codec.options = options

    def encode(self, data: Array, is_key_frame: bool) -> bytes:
        planes = self._layout.planes_in(data, self._layout.whole)
        joined = np.concatenate([planes[letter].ravel() for letter in "YUV"]).reshape(-1, self._layout.width)
        frame = self._av.VideoFrame.from_ndarray(joined, "yuv420p")
        frame.pts = self._count
        self._count += 1
        if is_key_frame:
            frame.pict_type = self._av.video.frame.PictureType.I
        return b"".join(bytes(packet) for packet in self._codec.encode(frame))
