"""Builds C and C++ programs against the stand-in toolkit, for the tests."""

import json
import os
import subprocess
import textwrap
from pathlib import Path

from support import ROOT, npudbg

PROGRAMS = Path(__file__).parent / "programs" / "native"
PRELUDE = '#include "expect.h"\n'
"""That header has `OK(call)` and `EXPECT(call, value)`, and includes `acl/acl.h` and the C library's usual headers."""


class Toolkit:
    """The toolkit at `root`. Programs are built into `folder`, and find the library without any variable."""

    def __init__(self, root, folder):
        self.root = Path(root)
        self.folder = Path(folder)
        self.flags = [
            f"-I{PROGRAMS}",
            f"-I{root}/include",
            f"-L{root}/lib64",
            f"-Wl,-rpath,{root}/lib64",
            "-lascendcl",
            "-pthread",
        ]

    def compile(self, source, *flags, output=None):
        """Build a source file, and return the executable."""
        output = output or self.folder / Path(source).stem
        compiler = "cc" if Path(source).suffix == ".c" else "c++"
        done = subprocess.run([compiler, source, "-o", output, *flags, *self.flags], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return output

    def build(self, name, text, *flags, prelude=PRELUDE):
        """Build a program from its text, with lines unless other flags are given. `name` has its suffix."""
        source = self.folder / name
        source.write_text(prelude + textwrap.dedent(text).lstrip("\n"))
        return self.compile(source, *(flags or ["-g"]))


def findings(*command, status=None):
    """Return the findings of `npudbg check` for a command, which its options may precede."""
    done = npudbg("check", "--json", *command, status=status)
    assert done.returncode in (0, 1), done.stderr
    return json.loads(done.stdout)["findings"]


def assert_clean(*command):
    """Check that a command ends well and has no finding at all. Return what it printed."""
    done = npudbg("check", "--json", "--strict", *command)
    assert json.loads(done.stdout)["findings"] == []
    return done.stderr


def build_example(toolkit, name, python):
    """Build one of `examples/` into the current folder, for this Python. Return its main program."""
    folder = ROOT / "examples" / name
    path = f"{Path(python).parent}{os.pathsep}{os.environ['PATH']}"
    subprocess.run(
        [folder / "build.sh"], env=os.environ | {"PATH": path, "ASCEND_HOME_PATH": str(toolkit.root)}, check=True
    )
    return folder / "main.py"
