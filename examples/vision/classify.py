"""Prints the five likeliest classes of each JPEG. Arguments: the model, then the files."""

import sys
from pathlib import Path

from support import Device, Dvpp, Model

device = Device()
dvpp = Dvpp(device)
model = Model(device, sys.argv[1])
for path in map(Path, sys.argv[2:]):
    picture = dvpp.decode(path.read_bytes())
    [scores] = model.run(dvpp.resize(picture, model.width, model.height))
    print(path.name, *scores[0].argsort()[::-1][:5])
