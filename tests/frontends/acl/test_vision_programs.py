"""The programs in examples/vision, with a tiny model. tests/downloads/test_vision.py has real ones."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
from model_calls import convert
from onnx_models import Net
from pictures import distance, saved, scene
from PIL import Image
from support import npudbg, sql
from vision import CHIP, EXAMPLES, infer, read_video, session_for, stretched, write_video

SIZE = 128, 128


@pytest.fixture
def session():
    """Write m.om, whose classes are the brightness of each channel in each of 16 squares."""
    net = Net(image=("float32", (1, 3, *SIZE)))
    net.save("m.onnx", net.Flatten(net.AveragePool("image", kernel_shape=[32, 32], strides=[32, 32])))
    aipp = f"--insert_op_conf={EXAMPLES / 'imagenet.cfg'}"
    convert("--model=m.onnx", "--framework=5", "--output=m", f"--soc_version={CHIP}", aipp)
    return session_for("m.onnx")


def with_light(square):
    """Return a dim picture with one bright red square."""
    pixels = np.asarray(scene(320, 240)) // 3
    row, column = divmod(square, 4)
    pixels[60 * row : 60 * row + 60, 80 * column : 80 * column + 80, 0] = 230
    return Image.fromarray(pixels)


def test_a_classifier_answers_and_then_stops_at_a_progressive_file(session):
    Path("good.jpg").write_bytes(saved(with_light(6)))
    Path("bad.jpg").write_bytes(saved(with_light(6), progressive=True))
    done = npudbg(
        "run", "--chip", CHIP, "-o", "t.db", EXAMPLES / "classify.py", "m.om", "good.jpg", "bad.jpg", status=1
    )
    assert int(done.stdout.split()[1]) == infer(session, stretched(Image.open("good.jpg"), SIZE))[0].argmax() == 6
    assert "ACL error 507018" in done.stderr
    assert "Exception ignored" not in done.stderr
    [(message,)] = sql("t.db", "SELECT message FROM findings")
    assert "the JPEG is progressive" in message
    assert "from classify.py:" in message


def test_a_video_goes_through_decode_inference_and_encode_in_a_client(session):
    images = [with_light(square) for square in range(8)]
    write_video(Path("in.h264"), images)
    Path("run.sh").write_text(f"{sys.executable} {EXAMPLES / 'video.py'} m.om in.h264 out.h264\nexit $?\n")
    done = npudbg("run", "--chip", CHIP, "-o", "t.db", "run.sh")
    assert done.stdout.split() == list("01234567")
    for written, image in zip(read_video("out.h264"), images, strict=True):
        assert distance(written, stretched(image, SIZE)) < 4
    assert sql("t.db", "SELECT message FROM findings") == []
    assert json.loads(npudbg("replay", "--json", "t.db").stdout)["identical"]
