"""Records one of the demos."""

import subprocess
import tempfile
from pathlib import Path

from npudbg.demos import DEMOS, TOUR
from npudbg.errors import NpudbgError
from npudbg.frontends.native import toolkit
from npudbg.runner.run import Run
from npudbg.settings.options import Options, chip_with
from npudbg.text import suggestion


def record_demo(name: str, folder: Path, output: Path | None = None, replace: bool = False) -> tuple[Path, str]:
    """Return the trace, which is in the folder unless `output` names one, and what the program printed."""
    if name not in DEMOS:
        raise NpudbgError(f"There is no demo {name!r}.{suggestion(name, DEMOS)} `npudbg demo --list` lists them.")
    demo = DEMOS[name]
    if not demo.can_run:
        raise NpudbgError(f"The demo {name} needs {demo.needs}. Install it with: pip install 'npudbg[{demo.needs}]'")
    options = Options(chip_with(demo.chip, demo.hbm_bytes), demo.devices, inject=demo.inject)
    with tempfile.TemporaryFile("w+") as printed:
        run = Run(
            str(toolkit.executable_of(demo.path) if demo.path.suffix in (".cpp", ".asc") else demo.path),
            demo.arguments,
            options,
            output or folder / f"{name}.db",
            replace or output is None,
            stdin=subprocess.DEVNULL,
            stdout=printed,
            stderr=printed,
            meta={"tour": "1"} if name == TOUR else {"hint": demo.hint},
        )
        run.wait()
        printed.seek(0)
        return run.path, printed.read()
