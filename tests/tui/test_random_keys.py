import random
from pathlib import Path

import pytest
from formats import job_logs, job_profiles, samples
from screens import app_for, drive
from support import DEPTH, npudbg, record

from npudbg.cli.inputs import trace_path
from npudbg.demos import DEMOS

ODD_TEXT = r"""
stamp = acl.prof.create_stamp()
acl.prof.set_stamp_trace_message(stamp, "[red]推理\x1b[2J'\"", 99); acl.prof.push(stamp)
x = upload(np.float32(1))
launch("Add", [x, x], x, s1)  # [/nope] 中文
acl.rt.stream_wait_event(s2, check(acl.rt.create_event_with_flag(1)))
launch("Add", [x, x], x, s2)
"""
IMPORTS = {
    "op_summary.csv": samples.SUMMARY.encode(),
    "trace_view.json": samples.timeline(),
    "snapshot.pickle": samples.snapshot(),
    "plog.log": samples.LOG.replace("Gather/a-b", "[/b]核\x1b[2J").encode(),
    "tensor.dump": samples.dump(),
    "console.log": (job_logs.notify_timeout(0, 3) + job_logs.notify_timeout(3, 2)).encode(),
}
FOLDERS = {
    "few-ranks": lambda name: job_profiles.write_job(name, 3),
    "folded-ranks": lambda name: job_profiles.write_job(name, 17, steps=2),
    "OPPROF_1": job_profiles.write_op_folder,
}
NAMES = [*(name for name in DEMOS if not name.endswith("-fixed")), *IMPORTS, *FOLDERS, "odd", "empty"]
KEYS = [*"nnnNcCxxomMWzbwasdfFjjkgGvvtTuUHOyPir,.]", "tab", "tab", "enter", "enter", "left", "right", "shift+right"]
SIZES = (80, 24), (30, 8), (121, 35), (160, 45), (60, 15), (5, 2)


def trace_of(name, demo, folder):
    if name in DEMOS:
        return demo(name)
    if name in IMPORTS:
        Path(name).write_bytes(IMPORTS[name])
        return trace_path(Path(name))
    if name in FOLDERS:
        return trace_path(Path(FOLDERS[name](name)))
    if name == "empty":
        Path("none.py").touch()
        npudbg("run", "none.py")
        return Path("none.db")
    return record(folder, ODD_TEXT, name="[b]名\x1b[2J '\"")[0]


@pytest.mark.parametrize("seed", range(DEPTH))
@pytest.mark.parametrize("name", NAMES)
def test_random_keys_on_every_screen_at_any_size_raise_nothing(demo, tmp_path, name, seed):
    rng = random.Random(f"{name}{seed}")

    async def script(ui):
        if name == "odd":
            await ui.press("H")
            ui.shows(r"[red]推理\x1b[2J", "[/nope] 中文")
        for step, tab in enumerate(rng.sample("12345679", 8)):
            if step in (3, 5):
                await ui.pilot.resize_terminal(*rng.choice(SIZES))
            await ui.press_quickly("escape", "escape", tab, *rng.choices(KEYS, k=3 if DEPTH == 1 else 12))
            assert "\x1b" not in ui.text

    drive(app_for(trace_of(name, demo, tmp_path)), script, (160, 45) if name == "odd" else (80, 24))


@pytest.mark.parametrize("seed", range(DEPTH))
@pytest.mark.parametrize(
    ("name", "commands", "view"),
    [
        ("serve", ["compare {other}"], "compare"),
        ("bad-index", ["diff {other}"], "values"),
        ("ascend-c", ["goto 3", "into"], "kernel"),
        ("wrong-stride", ["goto 2", "print out0"], "tensor"),
    ],
)
def test_random_keys_on_the_screens_that_commands_open_raise_nothing(demo, name, commands, view, seed):
    rng = random.Random(f"{name}{seed}")
    other = demo("bad-index-fixed")

    async def script(ui):
        for size in rng.sample(SIZES, 3):
            for command in commands:
                await ui.command(command.format(other=other))
            assert ui.view.id == view
            await ui.pilot.resize_terminal(*size)
            await ui.press_quickly(*rng.choices(KEYS, k=8 * DEPTH), "escape", "escape", "escape")
            await ui.pilot.resize_terminal(80, 24)

    drive(app_for(demo(name)), script)
