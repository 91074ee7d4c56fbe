"""VDEC and VENC, against PyAV."""

import io
from fractions import Fraction

import av
import numpy as np
import pytest
from pictures import Dvpp, distance, nv12_of, scene
from support import ok

WIDTH, HEIGHT = 136, 128
H265, H264 = 0, 3


def frames(count):
    return [nv12_of(scene(WIDTH, HEIGHT, shift=6 * number)) for number in range(count)]


def packets(entype, pictures, b_frames=0):
    codec = av.CodecContext.create("libx265" if entype == H265 else "libx264", "w")
    codec.width, codec.height, codec.pix_fmt, codec.time_base = WIDTH, HEIGHT, "yuv420p", Fraction(1, 25)
    settings = f"bframes={b_frames}:b-adapt=0:qp=12"
    codec.options = {"x265-params": f"{settings}:log-level=none"} if entype == H265 else {"x264-params": settings}
    found = []
    for number, data in enumerate(pictures):
        frame = av.VideoFrame.from_ndarray(data, "nv12")
        frame.pts = number
        found += codec.encode(frame)
    return [bytes(packet) for packet in found + codec.encode(None)]


class Video(Dvpp):
    """Adds a thread for callbacks, which keep what they get in `results`."""

    def __init__(self, card):
        super().__init__(card)
        self.results = []
        self.is_running = True
        self.thread = ok(card.acl.util.start_thread(self._serve, ok(card.rt.get_context())))

    def _serve(self, context):
        ok(self.card.rt.set_context(context))
        while self.is_running:
            self.card.rt.process_report(100)

    def stop(self):
        self.is_running = False
        ok(self.card.acl.util.stop_thread(self.thread))

    def open(self, prefix, **fields):
        channel = getattr(self.media, f"{prefix}_create_channel_desc")()
        callback = self._decoded if prefix == "vdec" else self._encoded
        for name, value in (fields | {"thread_id": self.thread, "callback": callback}).items():
            ok(getattr(self.media, f"{prefix}_set_channel_desc_{name}")(channel, value))
        return channel, getattr(self.media, f"{prefix}_create_channel")(channel)

    def _decoded(self, coded, picture, user):
        media = self.media
        data = None
        if picture and media.dvpp_get_pic_desc_ret_code(picture) == 0:
            data = self.download(media.dvpp_get_pic_desc_data(picture), media.dvpp_get_pic_desc_size(picture))
            data = np.frombuffer(data, np.uint8).reshape(-1, media.dvpp_get_pic_desc_width_stride(picture))[:, :WIDTH]
        self.results.append((user, data))
        ok(media.dvpp_free(media.dvpp_get_stream_desc_data(coded)))
        ok(media.dvpp_destroy_stream_desc(coded))
        if picture:
            ok(media.dvpp_destroy_pic_desc(picture))

    def _encoded(self, _, coded, user):
        pointer = self.media.dvpp_get_stream_desc_data(coded)
        self.results.append(self.download(pointer, self.media.dvpp_get_stream_desc_size(coded)))

    def coded(self, packet):
        desc = self.media.dvpp_create_stream_desc()
        ok(self.media.dvpp_set_stream_desc_data(desc, self.upload(packet)))
        ok(self.media.dvpp_set_stream_desc_size(desc, len(packet)))
        return desc

    def send(self, channel, packet, user=None, size=144 * 192):
        ok(self.media.vdec_send_frame(channel, self.coded(packet), self.picture(size=size).desc, 0, user))


@pytest.fixture
def video(boot):
    video = Video(boot("Ascend310P3"))
    yield video
    video.is_running = False


@pytest.mark.parametrize("entype", [H264, H265])
@pytest.mark.parametrize("b_frames", [0, 2])
def test_pictures_come_in_the_order_of_display_by_the_end_of_the_stream(video, entype, b_frames):
    pictures = frames(7)
    channel = ok(video.open("vdec", entype=entype))
    for packet in packets(entype, pictures, b_frames):
        video.send(channel, packet)
    end = video.media.dvpp_create_stream_desc()
    ok(video.media.dvpp_set_stream_desc_eos(end, 1))
    ok(video.media.vdec_send_frame(channel, end, 0, 0, None))
    for (_, found), expected in zip(video.results, pictures, strict=True):
        assert distance(found, expected) < 1
    ok(video.media.vdec_destroy_channel(channel))
    video.stop()
    assert video.findings() == []


@pytest.mark.parametrize("entype", [H264, H265])
def test_one_key_frame_sent_ten_times_gives_ten_pictures(video, entype):
    channel = ok(video.open("vdec", entype=entype))
    key_frame = packets(entype, frames(4), 2)[0]
    for number in range(10):
        video.send(channel, key_frame, [number])
    ok(video.media.vdec_destroy_channel(channel))
    assert [user for user, data in video.results if data is not None] == [[number] for number in range(10)]
    video.stop()


def test_a_skipped_frame_is_decoded_without_a_picture(video):
    channel = ok(video.open("vdec", entype=H264))
    first, second = packets(H264, frames(2))
    ok(video.media.vdec_send_skipped_frame(channel, video.coded(first), 0, "skipped"))
    video.send(channel, second)
    ok(video.media.vdec_destroy_channel(channel))
    assert video.results[0] == ("skipped", None)
    assert distance(video.results[1][1], frames(2)[1]) < 1
    video.stop()


@pytest.mark.parametrize(
    ("entype", "size", "severity", "why"),
    [(H265, 144 * 192, "warning", "give no picture as H.265"), (H264, WIDTH * 192, "error", "takes 27,648 bytes")],
)
def test_a_frame_that_fails_comes_back_with_a_code(video, entype, size, severity, why):
    channel = ok(video.open("vdec", entype=entype))
    video.send(channel, packets(H264, frames(1))[0], "bad", size)
    ok(video.media.vdec_destroy_channel(channel))
    assert video.results == [("bad", None)]
    video.stop()
    [found] = video.findings()
    assert found[:2] == ("bad-picture", severity)
    assert why in found[2]


def test_a_channel_may_be_destroyed_after_its_thread_and_its_context(video):
    channel = ok(video.open("vdec", entype=H264))
    video.stop()
    ok(video.card.rt.reset_device(0))
    assert video.media.vdec_destroy_channel(channel) == 0
    assert video.media.dvpp_destroy_channel(video.channel) == 0
    assert video.findings() == []


@pytest.mark.parametrize("entype", [H265, 1, 2, H264])
def test_what_the_encoder_gives_is_a_raw_stream(video, entype):
    media = video.media
    channel = ok(video.open("venc", entype=entype, pic_width=WIDTH, pic_height=HEIGHT, key_frame_interval=4))
    config = media.venc_create_frame_config()
    for number in range(7):
        ok(media.venc_set_frame_config_force_i_frame(config, number == 6))
        ok(media.venc_send_frame(channel, video.of(scene(WIDTH, HEIGHT, shift=6 * number)).desc, 0, config, None))
    ok(media.venc_set_frame_config_eos(config, 1))
    ok(media.venc_send_frame(channel, 0, 0, config, None))
    with av.open(io.BytesIO(b"".join(video.results)), format="hevc" if entype == H265 else "h264") as file:
        decoded = list(file.decode())
    assert [number for number, frame in enumerate(decoded) if frame.key_frame] == [0, 4, 6]
    for frame, expected in zip(decoded, frames(7), strict=True):
        assert distance(frame.to_ndarray(format="nv12"), expected) < 3
    ok(media.venc_destroy_channel(channel))
    video.stop()
    assert video.findings() == []


def test_an_a2_has_no_encoder(boot):
    video = Video(boot("Ascend910B3"))
    assert video.open("venc", pic_width=WIDTH, pic_height=HEIGHT)[1] == 200006
    video.stop()


def test_sending_without_a_callback_raises(card):
    with pytest.raises(RuntimeError, match="no callback"):
        card.acl.media.vdec_send_frame(card.acl.media.vdec_create_channel_desc(), 0, 0, 0, None)
