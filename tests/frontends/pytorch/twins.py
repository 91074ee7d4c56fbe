"""Runs small functions on the npu, each in a simulation of its own, and prints their findings as JSON.

The argument is a Python file. Its dict `CASES` holds functions, or pairs of a function and options for `simulate`.
"""

import json
import runpy
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import torch

import npudbg
from npudbg.analysis import findings
from npudbg.runtime import simulate
from npudbg.trace.reader import Trace


def findings_of(case, path):
    function, options = case if isinstance(case, tuple) else (case, {})
    with simulate(trace=path, **options):
        torch.manual_seed(0)
        function()
        with suppress(RuntimeError):  # A fault is among the findings.
            torch.npu.synchronize()
    with Trace(path) as trace:
        return [findings.describe(trace, finding) for finding in findings.shown(trace)]


if __name__ == "__main__":
    sys.path.append(str(Path(npudbg.__file__).parent / "frontends/standins"))
    cases = runpy.run_path(sys.argv[1])["CASES"]
    with tempfile.TemporaryDirectory() as folder:
        found = {name: findings_of(case, Path(folder, f"{n}.db")) for n, (name, case) in enumerate(cases.items())}
    print(json.dumps(found))
