"""The programs in examples/vision with real models, on the photographs that come with scikit-image."""

import json
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from downloads.pretrained import detr, resnet18
from pictures import distance
from PIL import Image
from support import npudbg, sql
from vision import CHIP, EXAMPLES, compile_with_aipp, infer, read_video, session_for, stretched, write_video

PHOTOGRAPHS = Path(find_spec("skimage").origin).with_name("data")
NEAR_TIE = 0.25
"""Two classes whose logits are closer may change places, since NV12 has a quarter of the colour samples."""


def as_jpegs(*names):
    for name in names:
        Image.open(next(PHOTOGRAPHS.glob(f"{name}.*"))).convert("RGB").save(f"{name}.jpg", quality=92)
    return [f"{name}.jpg" for name in names]


def with_even_sides(image):
    """Repeat the last row or column of an odd side, as the decoder does. NV12 has no odd sides."""
    return Image.fromarray(np.pad(image, ((0, image.height % 2), (0, image.width % 2), (0, 0)), "edge"))


def run(program, *arguments):
    """Run an example, check that it has no finding and replays, and return the words of each line that it printed."""
    done = npudbg("run", "--chip", CHIP, "--force", "-o", "t.db", EXAMPLES / program, *arguments)
    assert "Exception ignored" not in done.stderr
    assert sql("t.db", "SELECT message FROM findings") == []
    assert json.loads(npudbg("replay", "--json", "t.db").stdout)["identical"]
    return [line.split() for line in done.stdout.splitlines()]


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    source, _ = resnet18(tmp_path_factory.mktemp("classifier"))
    return compile_with_aipp(source, "--input_shape=image:1,3,224,224"), session_for(source)


def test_the_classifier_gives_the_answers_of_pillow_with_onnxruntime(classifier):
    model, session = classifier
    files = as_jpegs("chelsea", "coffee", "rocket", "motorcycle_left", "astronaut", "camera", "coins")
    for (_, *classes), file in zip(run("classify.py", model, *files), files, strict=True):
        scores = infer(session, stretched(with_even_sides(Image.open(file)), (224, 224)))[0][0]
        expected = scores.argsort()[::-1][:5].tolist()
        print(file, classes, expected, f"lead {scores[expected[0]] - scores[expected[1]]:.2f}")
        assert scores.max() - scores[int(classes[0])] < NEAR_TIE
        assert len(set(map(int, classes)) & set(expected)) >= 4


def overlap(one, other):
    """Return the intersection over the union of two boxes, each given by its centre and size."""
    low = np.maximum(one[:2] - one[2:] / 2, other[:2] - other[2:] / 2)
    high = np.minimum(one[:2] + one[2:] / 2, other[:2] + other[2:] / 2)
    shared = np.maximum(high - low, 0).prod()
    return shared / (one[2:].prod() + other[2:].prod() - shared)


def test_the_detector_finds_what_pillow_with_onnxruntime_finds(tmp_path):
    source = detr(tmp_path, 384, 512)
    session = session_for(source)
    files = as_jpegs("chelsea", "coffee", "motorcycle_left")
    found = run("detect.py", compile_with_aipp(source), *files)
    for file in files:
        image = Image.open(file)
        scale = min(512 / image.width, 384 / image.height)
        boxed = Image.new("RGB", (512, 384), (128, 128, 128))
        boxed.paste(stretched(image, tuple(round(side * scale / 2) * 2 for side in image.size)))
        logits, boxes = (output[0] for output in infer(session, boxed))
        chances = (np.exp(logits) / np.exp(logits).sum(1, keepdims=True))[:, :-1]
        expected = np.c_[chances.argmax(1), boxes * [512, 384, 512, 384] / scale]
        ours = np.array([row[1:] for row in found if row[0] == file], int)
        print(file, ours.tolist(), expected[chances.max(1) > 0.9].round().tolist())
        # What is near the threshold may fall on either side of it.
        assert len(ours) > 0
        for these, those in ((expected[chances.max(1) > 0.95], ours), (ours, expected[chances.max(1) > 0.8])):
            for one in these:
                assert any(one[0] == other[0] and overlap(one[1:], other[1:]) > 0.9 for other in those)


def test_a_video_goes_through_decode_inference_and_encode(classifier):
    model, session = classifier
    stills = [Image.open(file).resize((660, 360)) for file in as_jpegs("chelsea", "coffee", "motorcycle_left")]
    write_video(
        Path("in.h264"), [still.crop((left, 0, left + 640, 360)) for still in stills for left in range(0, 20, 4)]
    )
    frames = [stretched(frame, (224, 224)) for frame in read_video("in.h264")]
    classes = [int(number) for (number,) in run("video.py", model, "in.h264", "out.h264")]
    assert classes == [infer(session, frame)[0].argmax() for frame in frames]
    for written, frame in zip(read_video("out.h264"), frames, strict=True):
        assert distance(written, frame) < 8
