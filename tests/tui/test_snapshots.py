"""Pictures of each screen. After a deliberate change: `pytest --snapshot-update`, and look at them."""

import pytest
from corpus import CORPUS, imported, imported_run, needs_corpus
from screens import WIDE, Driver, app_for

from npudbg.tui.app import NpudbgApp

SMALL = 80, 24
OF_DEMOS = {
    "start": (None, SMALL, ""),
    "tour": ("tour", SMALL, "nc"),
    "streams": ("serve", WIDE, "nnnnnnnn"),
    "streams-small": ("bad-index", SMALL, "c"),
    "memory": ("fragmentation", WIDE, "2"),
    "memory-small": ("leak", SMALL, "2"),
    "crashes": ("bad-index", SMALL, "3"),
    "findings": ("race", WIDE, "4"),
    "findings-small": ("hang", SMALL, "4l"),
    "tensor": ("bad-index", SMALL, "cx"),
    "profile-small": ("serve", SMALL, "5vv"),
    "kernel": ("missing-flag-fixed", SMALL, "nninnnnn"),
    "topology": ("data-parallel", SMALL, "G7"),
    "folded": ("data-parallel", WIDE, "G"),
    "model": ("poisoned-request", WIDE, "c"),
    "sql": ("bad-index", SMALL, "6"),
    "help": ("bad-index", SMALL, "?"),
}
OF_REAL_PROFILES = {
    "streams": ("cnn-level1", WIDE, ""),
    "profile": ("mlp", WIDE, "5"),
    "memory-small": ("qwen3-rank0", SMALL, "2"),
}


def pressing(keys):
    async def prepare(pilot):
        driver = Driver(pilot)
        await driver.settle()
        await driver.press(*keys)

    return prepare


@pytest.mark.parametrize("name", OF_DEMOS)
def test_screen(snap_compare, demo, name):
    trace, size, keys = OF_DEMOS[name]
    assert snap_compare(app_for(demo(trace)) if trace else NpudbgApp(), terminal_size=size, run_before=pressing(keys))


@needs_corpus
@pytest.mark.parametrize("name", OF_REAL_PROFILES)
def test_real_profile(snap_compare, name):
    run, size, keys = OF_REAL_PROFILES[name]
    assert snap_compare(app_for(imported_run(run)), terminal_size=size, run_before=pressing(keys))


@needs_corpus
def test_real_snapshot(snap_compare):
    with imported(*(CORPUS / "memory_snapshot/npu-plain").iterdir()) as trace:
        path = trace.path
    assert snap_compare(app_for(path), terminal_size=WIDE, run_before=pressing(""))
