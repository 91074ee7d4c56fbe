"""Builds core/*.pyx as npudbg._core.*. NPUDBG_CHECKED=1 turns bounds checks on, and CFLAGS can change the -O2."""

import os
import shutil
import sys
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup

checked = os.environ.get("NPUDBG_CHECKED") == "1"
SHARED = "npudbg._core._shared"
COLD_MODULES = ("guard", "ids", "lifeline", "locks", "staged")
"""These are not on the path of a launch, so they are left unoptimised to shorten the build."""


def flags_for(module: str) -> list[str]:
    return ["-O0" if module in COLD_MODULES else "-O2", "-g0", *os.environ.get("CFLAGS", "").split()]


# Cython finds a .pxd by package path alone, so they are copied into a folder of that shape.
include = Path("build/pxd")
package = include / "npudbg" / "_core"
package.mkdir(parents=True, exist_ok=True)
for folder in (package, package.parent):
    if not (folder / "__init__.pxd").exists():
        (folder / "__init__.pxd").touch()
for header in Path("core").glob("*.pxd"):
    shutil.copy2(header, package)

# The longest come first, so that no core is left to finish one alone.
sources = sorted(Path("core").glob("*.pyx"), key=lambda source: -source.stat().st_size)
extensions = [
    Extension(f"npudbg._core.{source.stem}", [str(source)], extra_compile_args=flags_for(source.stem))
    for source in sources
]
# The code that Cython adds to every module is half of all the C, so it is built once and shared.
extensions.append(Extension(SHARED, ["build/_shared.c"], extra_compile_args=flags_for("_shared")))
setup(
    ext_modules=cythonize(
        extensions,
        include_path=[str(include)],
        build_dir="build/checked" if checked else "build/release",
        shared_utility_qualified_name=SHARED,
        nthreads=os.cpu_count() if sys.platform == "linux" else 0,
        compiler_directives={
            "language_level": 3,
            "boundscheck": checked,
            "wraparound": False,
            "cdivision": True,
            "auto_pickle": False,
        },
    ),
    options={"build_ext": {"parallel": os.cpu_count()}},
)
