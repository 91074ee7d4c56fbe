"""Drives the interface in tests, and reads what it shows."""

import asyncio

from textual.events import Key
from textual.keys import _character_to_key

from npudbg.debugger.language import Debugger
from npudbg.runner.live import LiveRun
from npudbg.settings.options import Options, chip_with
from npudbg.trace.reader import Trace
from npudbg.tui.app import NpudbgApp

WIDE = 160, 45
_CHARACTERS = {"enter": "\r", "tab": "\t"}


def app_for(path):
    return NpudbgApp(Debugger(Trace(path), interactive=True))


def live_app_for(program):
    live = LiveRun(str(program), [], Options(chip_with()), None, False)
    return NpudbgApp(Debugger(Trace(live.path), live, interactive=True))


class Driver:
    def __init__(self, pilot):
        self.pilot = pilot
        self.app = pilot.app

    async def settle(self):
        """Wait until no worker is left. A worker's answer may start another."""
        await self.pilot.pause()
        while any(not worker.is_finished for worker in self.app.workers):
            await asyncio.sleep(0.01)
            await self.pilot.pause()
        await self.pilot.pause()

    async def press(self, *keys):
        for key in keys:
            await self.press_quickly(key)

    async def press_quickly(self, *keys):
        """Send the keys in one burst, as a slow link delivers them."""
        for key in keys:
            self.app.post_message(Key(_character_to_key(key), key) if len(key) == 1 else Key(key, _CHARACTERS.get(key)))
        await self.settle()

    async def command(self, text):
        await self.press_quickly(":", *text, "enter")

    def shows(self, *texts):
        for text in texts:
            assert text in self.text, f"{text!r} is not on the screen:\n{self.text}"

    def lacks(self, *texts):
        for text in texts:
            assert text not in self.text, f"{text!r} is on the screen:\n{self.text}"

    def row_with(self, text):
        self.shows(text)
        return next(row for row in self.text.split("\n") if text in row)

    @property
    def footer(self):
        return self.text.split("\n")[-1]

    @property
    def view(self):
        return self.app.screen.view

    async def until(self, text):
        for _ in range(1000):
            if text in self.text:
                return
            await self.pilot.pause(0.02)
        raise AssertionError(f"{text!r} never showed:\n{self.text}")

    @property
    def text(self):
        return "\n".join(strip.text for strip in self.app.screen._compositor.render_strips())

    @property
    def task_id(self):
        task = self.app.screen.scene.task
        return task and task.id

    def find(self, text):
        """Return the screen position of the first cell of this text."""
        self.shows(text)
        return next((row.index(text), y) for y, row in enumerate(self.text.split("\n")) if text in row)


def drive(app, script, size=(80, 24)):
    async def run():
        async with app.run_test(size=size) as pilot:
            driver = Driver(pilot)
            await driver.settle()
            await script(driver)

    asyncio.run(run())
