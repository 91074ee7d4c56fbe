"""The figures of C programs, beside Python's."""

import os
import subprocess
import sys
from pathlib import Path
from statistics import median

from measuring import PROGRAM, timed, usage_of
from native_programs import Toolkit

_LAUNCHES = 400_000


def native(folder):
    npudbg = [sys.executable, "-m", "npudbg"]
    environment = os.environ | {"XDG_CACHE_HOME": str(folder / "cache")}
    roots = []
    seconds = timed(lambda: roots.append(subprocess.check_output([*npudbg, "sdk"], env=environment, text=True)))
    print(f"building the toolkit: {seconds:.1f} s of wall time")
    program = Toolkit(roots[0].strip(), folder).compile(Path(PROGRAM).with_suffix(".c"), "-O2", "-g")
    run = [*npudbg, "run", "--force", "-o", folder / "c.db", "--timing-only"]
    first_calls = [float(subprocess.run([*run, program], capture_output=True, check=True).stdout) for _ in range(5)]
    print(f"the first call of a recorded C program, median of 5: {median(first_calls):.2f} s of wall time")
    from_c, from_python = (
        min(usage_of([*run, one, str(_LAUNCHES)])[0] for _ in range(3)) for one in (program, PROGRAM)
    )
    print(f"{_LAUNCHES:,} launches, best of 3: {from_c:.2f} s of CPU from C, and {from_python:.2f} s from Python")


def aclnn(folder):
    """Each figure is the difference between a long and a short run, so that the start of a run does not count."""
    npudbg = [sys.executable, "-m", "npudbg"]
    root = subprocess.check_output([*npudbg, "sdk"], text=True).strip()
    program = Toolkit(root, folder).compile(Path(PROGRAM).with_name("aclnn_launches.c"), "-O2", "-g")
    forms = {"Python": [PROGRAM], "both phases": [program], "a repeatable executor": [program, "repeatable"]}
    for title, options, launches in (("with values", [], 60_000), ("timing only", ["--timing-only"], 200_000)):
        run = [*npudbg, "run", "--force", "-o", folder / "aclnn.db", *options]
        seconds = {name: [[], []] for name in forms}
        for _ in range(3):
            for name, (command, *more) in forms.items():
                for samples, count in zip(seconds[name], (400, 400 + launches), strict=True):
                    samples.append(usage_of([*run, command, str(count), *more])[0])
        each = {name: (min(long) - min(short)) / launches * 1e6 for name, (short, long) in seconds.items()}
        print(
            f"CPU for a repeated Add, {title}, best of 3:",
            ", ".join(f"{name} {us:.1f} µs" for name, us in each.items()),
        )
