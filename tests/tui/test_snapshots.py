"""Pictures of each screen. After a deliberate change: `pytest --snapshot-update`, and look at them."""

import pytest
from screens import Driver, app_for

from npudbg.tui.app import NpudbgApp

SCENES = {
    "start": (None, (80, 24), []),
    "streams": ("serve", (160, 45), ["n"] * 8),
    "streams-small": ("bad-index", (80, 24), ["c"]),
    "memory": ("fragmentation", (160, 45), ["3", "enter"]),
    "memory-small": ("leak", (80, 24), ["2", "P"]),
    "crashes": ("bad-index", (80, 24), ["3"]),
    "findings": ("race", (160, 45), ["4"]),
    "findings-small": ("hang", (80, 24), ["4", "right"]),
    "tensor": ("bad-index", (80, 24), ["c", "x"]),
    "profile": ("serve", (160, 45), ["5", "j"]),
    "profile-small": ("serve", (80, 24), ["5", "b", "v"]),
    "kernel": ("missing-flag-fixed", (80, 24), ["n", "n", "i", *"nnnnn"]),
    "topology": ("data-parallel", (80, 24), ["G", "7"]),
    "folded": ("data-parallel", (160, 45), ["G"]),
    "model": ("poisoned-request", (160, 45), ["c"]),
    "sql": ("bad-index", (80, 24), ["6", "enter"]),
    "help": ("bad-index", (80, 24), ["question_mark"]),
}


@pytest.mark.parametrize("name", SCENES)
def test_screen(snap_compare, demo, name):
    trace, size, keys = SCENES[name]

    async def prepare(pilot):
        await Driver(pilot).press("f12", *keys)

    assert snap_compare(app_for(demo(trace)) if trace else NpudbgApp(), terminal_size=size, run_before=prepare)
