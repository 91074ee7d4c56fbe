"""Rebuilds screenshots/ from the real application."""

import asyncio
import os
import re
import sys
import tempfile
from pathlib import Path

from npudbg.demos import DEMOS
from npudbg.runner.demo import record_demo
from npudbg.tui.app import NpudbgApp

ROOT = Path(__file__).parent.parent
sys.path.insert(0, str(ROOT / "tests"))
from screens import Driver, app_for, live_app_for  # noqa: E402

# A step is a key, or a debugger command after a colon.
SHOTS = {
    "streams": ("serve", (150, 44), [":goto 8"]),
    "fault": ("bad-index", (80, 24), ["c"]),
    "crashes": ("bad-index", (120, 36), ["3"]),
    "tensor": ("nan", (120, 32), [":break nonfinite", "c", "x"]),
    "heat-map": ("nan", (120, 32), [":goto end", "x", "v", "v"]),
    "memory": ("fragmentation", (150, 44), ["3", "enter"]),
    "findings": ("race", (130, 36), ["4"]),
    "profile": ("serve", (150, 44), ["5"]),
    "kernel": ("double-buffer", (140, 38), [":goto 3", ":into 20"]),
    "sql": ("serve", (120, 30), ["6", "escape", "j", "enter"]),
    "topology": ("data-parallel", (140, 38), [":break op AllReduce", "c", "7"]),
    "models": ("poisoned-request", (140, 38), ["c"]),
    "pytorch": ("record-stream", (130, 36), ["4"]),
    "help": ("bad-index", (100, 30), ["question_mark"]),
    "live": ("live", (150, 40), [":break op Softmax", "c"]),
    "start": (None, (100, 20), []),
}


async def take(name: str, app: NpudbgApp, size: tuple[int, int], steps: list[str]) -> None:
    async with app.run_test(size=size) as pilot:
        driver = Driver(pilot)
        await driver.settle()
        for step in steps:
            if step.startswith(":"):
                await driver.command(step[1:])
            else:
                await driver.press(step)
        picture = re.sub(r"@font-face \{.*?\}", "", app.export_screenshot(), flags=re.DOTALL)  # No remote fonts.
        picture = picture.replace("Fira Code,", "Fira Code, DejaVu Sans Mono,")
        (ROOT / "screenshots" / f"{name}.svg").write_text(picture.replace("<text ", '<text xml:space="preserve" '))


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_STATE_HOME"] = folder
        os.chdir(folder)
        for name, (demo, size, steps) in SHOTS.items():
            if demo == "live":
                app = live_app_for(DEMOS["serve"].path)
            elif demo is None:
                app = NpudbgApp()
            elif DEMOS[demo].can_run:
                app = app_for(record_demo(demo, Path(folder))[0])
            else:
                print(f"Kept {name}.svg, since its demo needs {DEMOS[demo].needs}.")
                continue
            asyncio.run(take(name, app, size, steps))


if __name__ == "__main__":
    main()
