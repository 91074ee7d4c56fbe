"""DVPP from C++, as a client of the engine, and in a replay."""

import json
from pathlib import Path

from native_programs import PROGRAMS, findings
from pictures import distance, saved, scene
from PIL import Image
from support import npudbg


def test_a_picture_goes_through_every_engine_and_replays(toolkit):
    program = toolkit.compile(PROGRAMS / "media.cpp", "-g", "-lacl_dvpp")
    Path("in.jpg").write_bytes(saved(scene()))
    Path("run.sh").write_text(f"{program} in.jpg out.jpg\nexit $?\n")
    npudbg("run", "--chip", "Ascend310P3", "-o", "t.db", "run.sh")
    assert distance(Image.open("out.jpg"), scene().crop((0, 0, 120, 120)).resize((128, 128))) < 3
    assert findings("t.db") == []
    assert json.loads(npudbg("replay", "--json", "t.db").stdout)["first_difference"] is None
