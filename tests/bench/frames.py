"""A frame from JPEG to answer, through DVPP and AIPP, beside Pillow with onnxruntime."""

import os
import sys
from statistics import median

import numpy as np
from measuring import cpu_of, usage_of
from onnx_models import Net
from pictures import scene
from PIL import Image
from vision import CHIP, EXAMPLES, compile_with_aipp, infer, session_for

FEW, MANY = 4, 44
ROUNDS = 3


def _resnet18(path):
    """Write a network of ResNet-18's shape, with random weights and its normalisations folded in."""
    random = np.random.default_rng(0)
    net = Net(image=("float32", (1, 3, 224, 224)))

    def convolve(x, inputs, outputs, size=3, stride=1):
        kernel = random.normal(0, (inputs * size * size) ** -0.5, (outputs, inputs, size, size)).astype(np.float32)
        return net.Conv(x, kernel, np.zeros(outputs, np.float32), strides=[stride] * 2, pads=[size // 2] * 4)

    x = net.MaxPool(net.Relu(convolve("image", 3, 64, 7, 2)), kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    inputs = 64
    for outputs in (64, 64, 128, 128, 256, 256, 512, 512):
        stride = outputs // inputs
        y = convolve(net.Relu(convolve(x, inputs, outputs, 3, stride)), outputs, outputs)
        x = net.Relu(net.Add(y, x if stride == 1 else convolve(x, inputs, outputs, 1, stride)))
        inputs = outputs
    weights = random.normal(0, 0.05, (1000, 512)).astype(np.float32)
    net.save(path, net.Gemm(net.Flatten(net.GlobalAveragePool(x)), weights, np.zeros(1000, np.float32), transB=1))
    return path


def _pooling_alone(path):
    net = Net(image=("float32", (1, 3, 224, 224)))
    net.save(path, net.Flatten(net.GlobalAveragePool("image")))
    return path


def _photographs(folder, size):
    random = np.random.default_rng(0)
    grainy = np.asarray(scene(*size)) + random.integers(0, 12, (size[1], size[0], 1), np.uint8)
    files = [folder / f"{number}.jpg" for number in range(MANY)]
    for number, file in enumerate(files):
        Image.fromarray(np.roll(grainy, number, 1)).save(file, quality=90)
    return files


def _ours_ms(folder, model, files):
    """Return the CPU time of one more frame, in the program and the recorder together."""
    command = [sys.executable, "-m", "npudbg", "run", "--force", "--chip", CHIP, "-o", folder / "frames.db"]
    few, many = (usage_of([*command, EXAMPLES / "classify.py", model, *files[:count]])[0] for count in (FEW, MANY))
    return 1000 * (many - few) / (MANY - FEW)


def _theirs_ms(session, files):
    def classify_all():
        for file in files:
            infer(session, Image.open(file).resize((224, 224), Image.Resampling.BILINEAR))

    return 1000 * cpu_of(classify_all) / len(files)


def frames(folder):
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # As onnxruntime has here. Idle threads would spin.
    for name, make in (("ResNet-18", _resnet18), ("no network", _pooling_alone)):
        source = make(folder / "frames.onnx")
        model = compile_with_aipp(source, "--force")
        session = session_for(source)
        for size in ((640, 480), (1920, 1080)):
            files = _photographs(folder, size)
            pairs = [(_ours_ms(folder, model, files), _theirs_ms(session, files)) for _ in range(ROUNDS)]
            ours, theirs = map(median, zip(*pairs, strict=True))
            print(
                f"a JPEG of {size[0]} × {size[1]} and {name}: {ours:.1f} ms of CPU; "
                f"Pillow with onnxruntime {theirs:.1f} ms; {ours / theirs:.1f}×"
            )
