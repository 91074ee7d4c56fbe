"""Prints the class and the box of each thing that DETR finds in each JPEG. Arguments: the model, then the files."""

import sys
from pathlib import Path

import numpy as np
from support import Device, Dvpp, Model

THRESHOLD = 0.9

device = Device()
dvpp = Dvpp(device)
model = Model(device, sys.argv[1])
for path in map(Path, sys.argv[2:]):
    picture, scale = dvpp.letterbox(dvpp.decode(path.read_bytes()), model.width, model.height)
    logits, boxes = model.run(picture)
    weights = np.exp(logits[0] - logits[0].max(1, keepdims=True))
    chances = (weights / weights.sum(1, keepdims=True))[:, :-1]  # The last class is "nothing".
    for index in np.flatnonzero(chances.max(1) > THRESHOLD):
        centre_and_size = boxes[0, index] * ([model.width, model.height] * 2) / scale
        print(path.name, chances[index].argmax(), *centre_and_size.round().astype(int))
