"""Native code that a Python program calls joins its run, with mixed stacks."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from native_programs import assert_clean, build_example, findings
from support import line_of, write_program

LIBRARY = """
int clear(void *buffer, aclrtStream stream) {
    return aclrtMemsetAsync(buffer, 1 << 20, 0, 1 << 20, stream);
}
"""
CTYPES = """
import ctypes
runtime, library = ctypes.CDLL(sys.argv[1]), ctypes.CDLL(sys.argv[2])
buffer = ctypes.c_void_p()
assert runtime.aclrtMalloc(ctypes.byref(buffer), ctypes.c_size_t(1 << 20), 0) == 0
check(acl.rt.memset_async(buffer.value, 1 << 20, 1, 1 << 20, s1))
assert library.clear(buffer, ctypes.c_void_p(s2)) == 0
"""


def frames(site):
    return [(Path(frame["file"]).name, frame["function"]) for frame in site["stack"]]


def test_ctypes_shares_handles_with_the_acl_module(toolkit, tmp_path):
    library = toolkit.build("clear.c", LIBRARY, "-g", "-shared", "-fPIC")
    program = write_program(tmp_path, CTYPES)
    race = findings(program, toolkit.root / "lib64/libascendcl.so", library, status=1)[0]
    assert race["kind"] == "stream-race"
    assert frames(race["sites"][0]) == [("prog.py", "<module>")]
    assert frames(race["sites"][1]) == [("clear.c", "clear"), ("prog.py", "<module>")]


def test_ctypes_works_in_a_python_that_npudbg_did_not_start(toolkit):
    text = "import ctypes, sys; print(ctypes.CDLL(sys.argv[1]).aclrtSetDevice(0))"
    assert subprocess.check_output([sys.executable, "-c", text, toolkit.root / "lib64/libacl_rt.so"]) == b"0\n"


@pytest.mark.skipif(find_spec("torch") is None, reason="PyTorch is not installed")
@pytest.mark.slow
def test_a_pytorch_extension_races_with_pytorchs_own_kernel(toolkit, monkeypatch):
    program = build_example(toolkit, "pytorch_extension", sys.executable)
    monkeypatch.setenv("LD_LIBRARY_PATH", f"{toolkit.root}/lib64", prepend=os.pathsep)
    race = next(found for found in findings(program, status=1) if found["kind"] == "stream-race")
    (site,) = (site for site in race["sites"] if len(site["stack"]) > 1)
    assert frames(site) == [("copy_rows.cpp", "copy_rows"), ("main.py", "<module>")]
    assert site["stack"][1]["line"] == line_of(program, "example.copy_rows")
    assert "512.0" in assert_clean(program, "--fixed")
