"""Builds Ascend C programs with the stand-in toolkit, for the tests."""

import subprocess

from native_programs import PROGRAMS

HOST = f'#include "{PROGRAMS.parent}/ascendc/host.h"'


def in_toolkit(toolkit, script, folder):
    """Run shell commands after the toolkit's set_env.sh."""
    command = f'. "{toolkit.root}/set_env.sh" && {script}'
    return subprocess.run(["sh", "-c", command], cwd=folder, capture_output=True, text=True)


def bisheng(toolkit, path, text=None, output=None):
    """Build a source file, which is written first if its text is given. Return the executable."""
    if text is not None:
        path.write_text(text)
    output = output or path.with_suffix("")
    done = in_toolkit(toolkit, f'bisheng "{path}" -o "{output}" --npu-arch=dav-2201', output.parent)
    assert done.returncode == 0, done.stderr[:4000]
    return output
