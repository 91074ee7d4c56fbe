"""What the programs in examples/vision do, done with Pillow, PyAV and onnxruntime alone."""

from fractions import Fraction

import av
import numpy as np
import onnxruntime
from PIL import Image
from support import ROOT, npudbg

EXAMPLES = ROOT / "examples" / "vision"
CHIP = "Ascend310P3"
MEAN = np.float32([123.675, 116.28, 103.53])
DEVIATION = np.float32([58.395, 57.12, 57.375])


def compile_with_aipp(source, *options):
    """Compile a model as `atc` does by default, and return its path."""
    target = source.with_suffix(".om")
    aipp = f"--insert_op_conf={EXAMPLES / 'imagenet.cfg'}"
    npudbg("compile", source, "-o", target, f"--soc_version={CHIP}", aipp, "--precision_mode=force_fp16", *options)
    return target


def session_for(source):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(str(source), options)


def infer(session, image):
    pixels = (np.asarray(image, np.float32) - MEAN) / DEVIATION
    return session.run(None, {session.get_inputs()[0].name: pixels.transpose(2, 0, 1)[None]})


def stretched(image, size):
    """Resize as VPC and OpenCV do, with no smoothing first."""
    return image.convert("RGB").transform(size, Image.Transform.EXTENT, (0, 0, *image.size), Image.Resampling.BILINEAR)


def write_video(path, images):
    """Write full-range H.264 with B-frames, as a raw stream."""
    codec = av.CodecContext.create("libx264", "w")
    codec.width, codec.height = images[0].size
    codec.pix_fmt = "yuvj420p"
    codec.time_base = Fraction(1, 25)
    codec.options = {"x264-params": "bframes=2:b-adapt=0:scenecut=0:crf=18", "preset": "veryfast"}
    packets = []
    for number, image in enumerate(images):
        frame = av.VideoFrame.from_image(image)
        frame.pts = number
        packets += codec.encode(frame)
    path.write_bytes(b"".join(map(bytes, packets + codec.encode(None))))


def read_video(path):
    """Return the frames of a stream, taking it for full range whatever it says."""
    with av.open(str(path)) as file:
        frames = list(file.decode())
    return [frame.to_image(src_color_range="JPEG") for frame in frames]
