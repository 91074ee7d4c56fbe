import numpy as np
import pytest
from PIL import Image, ImageColor
from screens import app_for, drive
from support import record

from npudbg.analysis.values import Values
from npudbg.tui.widgets import tensor_pictures
from npudbg.tui.widgets.tensor_data import Loaded

PROGRAM = """
x = upload(np.arange(24, dtype=np.float32).reshape(2, 3, 4) - 2)
launch("Relu", [x], x, s1)
launch("RealDiv", [x, x], x, s1)
check(acl.rt.synchronize_stream(s1))
image = upload(np.broadcast_to(np.linspace(0, 1, 32, dtype=np.float32), (2, 3, 32, 32)).copy())
launch("Relu", [image], image, s1)
"""


def test_numbers_hex_heat_map_histogram_and_picture(tmp_path):
    async def script(ui):
        await ui.press("n", "n", "x")
        ui.shows("out0 · float32[2, 3, 4]", "1,2", "count")
        assert ui.text.count("0*") == 2
        await ui.press("v")
        ui.shows(np.float32(1).tobytes().hex())
        await ui.press("v")
        ui.shows("▀", "heat map")
        await ui.press("v", "n", "right", "!")
        ui.shows("[0, 0, 2] = nan")
        assert ui.text.count("NaN*") == 3
        await ui.command("print in0[1, :, 2")
        await ui.press("right")
        ui.shows("[1, 1, 2] = 16.0")
        await ui.press("S", "enter")
        assert np.load("task3-in0.npy").tolist() == [12, 16, 20]
        await ui.press("o")
        assert ui.task_id == 2

    async def open_a_picture(ui):
        await ui.press("G", "x", "right")
        ui.shows("32 × 32, CHW", "picture 2 of 2")

    trace = record(tmp_path, PROGRAM)[0]
    drive(app_for(trace), script)
    drive(app_for(trace), open_a_picture)


@pytest.mark.parametrize("axes", [(0, 1, 2), (2, 0, 1)])
def test_a_picture_keeps_its_colours_and_their_places(axes):
    image = np.zeros((16, 16, 3), np.uint8)
    image[:8, :8] = 255, 0, 0
    image[8:, 8:] = 0, 128, 255
    lines = tensor_pictures.picture(Loaded.of(Values(image.transpose(axes)), None, []), 0, 16, 9, is_plain=False)
    assert lines[0].spans[0] == ("▀", "#ff0000 on#ff0000")
    assert lines[0].spans[-1] == ("▀", "#000000 on#000000")
    assert lines[7].spans[-1] == ("▀", "#0080ff on#0080ff")


def test_noise_of_a_pictures_shape_opens_as_numbers():
    noise = np.random.default_rng(0).standard_normal((3, 32, 32))
    assert not tensor_pictures.looks_like_photograph(Loaded.of(Values(noise), None, []))


def test_a_picture_buffer_is_drawn_as_its_task_sees_it_and_can_be_saved(demo):
    async def script(ui):
        await ui.press("n", "n", "x")
        ui.shows("JpegDecode", "NV12 400 × 300 with strides 448 × 304", "▀╱╱╱", "padding")
        await ui.press("S", "enter", "n")
        await ui.command("print in0")
        ui.shows("with strides 400 × 300")
        ui.lacks("╱")
        await ui.press("S", "enter")
        await ui.command("print in0 as nv12 400x200 448x208")
        ui.shows("NV12 400 × 200 with strides 448 × 208")

    drive(app_for(demo("wrong-stride")), script)
    written, read = (np.asarray(Image.open(name), int) for name in ("task2-out0.png", "task3-in0.png"))
    assert np.abs(written[100, 170] - ImageColor.getrgb("firebrick")).max() < 4
    assert np.abs(read[100, 170] - ImageColor.getrgb("firebrick")).max() > 50
