"""Rebuilds screenshots/ from the real application: one picture for each screen, and the animation of the tour.

Besides the demos it records a GPT's training steps and a ResNet-18, which need the `models` extra, and opens profiles
from the corpus beside the checkout. A picture whose workload is out of reach is kept as it is.
"""

import asyncio
import os
import re
import sys
import tempfile
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from npudbg.demos import DEMOS, TOUR
from npudbg.runner.demo import record_demo
from npudbg.tui.app import NpudbgApp
from npudbg.tui.tour import HINTS

ROOT = Path(__file__).parent.parent
sys.path.insert(0, str(ROOT / "tests"))
import corpus  # noqa: E402
from screens import Driver, app_for, live_app_for  # noqa: E402
from support import line_of, npudbg  # noqa: E402

TRAINING = ROOT / "tests/programs/train_gpt.py"
LARGE = 160, 45
SECONDS_PER_FRAME = 4

# Each picture has a workload, a size and some steps. A step is a key, or a debugger command after a colon.
SHOTS = {
    "streams": ("gpt", LARGE, [":goto step 2", *["u"] * 30, "w", "w", "w"]),
    "profile": ("gpt", LARGE, ["5", "j", "j", "j"]),
    "memory": ("gpt", LARGE, ["2"]),
    "sql": ("gpt", (140, 38), ["6"]),
    "compare": ("gpt", LARGE, [":compare gpt-wide.db"]),
    "models": ("resnet", LARGE, [":goto step 2", ":break node layer2.0.conv2", "c", "w", "w"]),
    "picture": ("resnet", (120, 40), [":break node conv1", "c", ":print in0"]),
    "heat-map": ("resnet", (120, 32), [":break node layer1.0.conv1", "c", ":print out0[0, 5]", "v", "v"]),
    "padding": ("wrong-stride", (100, 30), ["n", "n", "x"]),
    "measured": ("cnn-level1", LARGE, []),
    "fault": (TOUR, (100, 30), ["escape", "c"]),
    "crashes": (TOUR, (100, 30), ["escape", "3"]),
    "tensor": ("nan", (120, 32), [":break nonfinite", "c", "x"]),
    "findings": ("race", (130, 36), ["4"]),
    "kernel": ("ascend-c", (140, 38), [":break add.asc:40", ":continue", ":continue"]),
    "topology": ("data-parallel", (140, 38), [":break op AllReduce", "c", "7"]),
    "pytorch": ("record-stream", (130, 36), ["4"]),
    "live": ("live", (150, 40), [f":break tour.py:{line_of(DEMOS[TOUR].path, 'tokens = ')}", "c", "c", "c"]),
}


def record_training() -> Path:
    """Record a model of GPT-2's size, and a wider one to compare it with."""
    npudbg("run", "--timing-only", "-o", "gpt-wide.db", TRAINING, 1024, 12)
    npudbg("run", "--timing-only", "-o", "gpt.db", TRAINING, 768, 12)
    return Path("gpt.db")


def sunset() -> np.ndarray:
    """Return a drawn picture as a network's input."""
    y, x = np.mgrid[0:1:224j, 0:1:224j]
    image = np.stack([0.3 + 0.9 * y, 0.25 + 0.5 * y, 0.7 - 0.6 * y])
    image[:, (x - 0.62) ** 2 + (y - 0.45) ** 2 < 0.02] = [[1], [0.95], [0.6]]
    image[:, y > 0.62 + 0.08 * np.sin(9 * x)] = [[0.25], [0.2], [0.4]]
    image[:, y > 0.8 + 0.06 * np.cos(6 * x)] = [[0.05], [0.2], [0.15]]
    return ((image[None] - 0.45) / 0.225).astype(np.float32)


def record_resnet() -> Path:
    from downloads.pretrained import resnet18, shapes_option
    from onnx_models import recorded

    source, feeds = resnet18(Path())
    npudbg("compile", source, "-o", "resnet18.om", shapes_option(feeds))
    return recorded(Path(), "resnet18.om", {"image": sunset()}, repeats=3)[1].rename("resnet18.db")


@cache
def trace_of(workload: str) -> Path | None:
    if workload == "gpt":
        return record_training() if find_spec("torch") else None
    if workload == "resnet":
        return record_resnet() if find_spec("huggingface_hub") and find_spec("safetensors") else None
    if workload in DEMOS:
        return record_demo(workload, Path())[0] if DEMOS[workload].can_run else None
    return corpus.imported_run(workload) if corpus.FILES else None


def picture_of(app: NpudbgApp) -> str:
    picture = re.sub(r"@font-face \{.*?\}", "", app.export_screenshot(), flags=re.DOTALL)  # No remote fonts.
    picture = picture.replace("Fira Code,", "Fira Code, DejaVu Sans Mono,")
    return picture.replace("<text ", '<text xml:space="preserve" ')


async def pictures(app: NpudbgApp, size: tuple[int, int], steps: list[str]) -> list[str]:
    """Return the screen at first, and after each step."""
    async with app.run_test(size=size) as pilot:
        driver = Driver(pilot)
        await driver.settle()
        taken = [picture_of(app)]
        for step in steps:
            if step.startswith(":"):
                await driver.command(step[1:])
            else:
                await driver.press(step)
            taken.append(picture_of(app))
        return taken


def animation(frames: list[str]) -> str:
    """Return an SVG that shows the frames in turn. Where CSS is not animated, it shows the first."""
    view_box = re.search(r'viewBox="[^"]*"', frames[0])[0]
    style = (
        f".frame {{ opacity: 0; animation: turn {SECONDS_PER_FRAME * len(frames)}s step-end infinite }} "
        f"@keyframes turn {{ 0% {{ opacity: 1 }} {100 / len(frames):.3f}% {{ opacity: 0 }} }}"
    )
    # The first frame is the ground, and each later one covers it for its turn.
    later = [
        f'<g class="frame" style="animation-delay: {number * SECONDS_PER_FRAME}s">{frame}</g>'
        for number, frame in enumerate(frames[1:], 1)
    ]
    return f'<svg {view_box} xmlns="http://www.w3.org/2000/svg"><style>{style}</style>{frames[0]}{"".join(later)}</svg>'


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_STATE_HOME"] = os.environ["XDG_CACHE_HOME"] = folder
        os.chdir(folder)
        tour = asyncio.run(pictures(app_for(trace_of(TOUR)), (110, 32), [hint.key for hint in HINTS[:-1]]))
        (ROOT / "screenshots/tour.svg").write_text(animation(tour))
        for name, (workload, size, steps) in SHOTS.items():
            if workload != "live" and trace_of(workload) is None:
                print(f"Kept {name}.svg, since its workload, {workload}, cannot be made here.")
                continue
            app = live_app_for(DEMOS[TOUR].path) if workload == "live" else app_for(trace_of(workload))
            (ROOT / "screenshots" / f"{name}.svg").write_text(asyncio.run(pictures(app, size, steps))[-1])


if __name__ == "__main__":
    main()
