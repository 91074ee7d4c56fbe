"""The toolkit as builds find it: its scripts, headers and libraries."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from support import NPUDBG, ROOT, npudbg

from npudbg.errors import NpudbgError
from npudbg.frontends.native import catalog
from npudbg.frontends.native import toolkit as building

STRICT = ["-Wall", "-Wextra", "-Werror", "-fsyntax-only"]
COMPILERS = ["gcc", *(["clang"] if shutil.which("clang") else [])]


def shell(script):
    done = subprocess.run(["bash", "-c", f"set -euo pipefail; {script}"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("script", ["set_env.sh", "bin/setenv.bash"])
def test_either_script_sets_the_variables_and_may_be_sourced_twice(toolkit, script):
    printed = shell(f"unset LD_LIBRARY_PATH; . {toolkit.root / script}; . {toolkit.root / script}; env")
    variables = dict(line.partition("=")[::2] for line in printed.splitlines())
    for name in ("ASCEND_HOME_PATH", "ASCEND_INSTALL_PATH", "ASCEND_TOOLKIT_HOME", "INSTALL_DIR", "DDK_PATH"):
        assert variables[name] == str(toolkit.root)
    assert variables["LD_LIBRARY_PATH"] == f"{toolkit.root}/lib64"
    assert variables["SOC_VERSION"] == "Ascend910B3"
    assert Path(variables["NPU_HOST_LIB"], "libascendcl.so").exists()


def test_every_release_finds_its_folders(toolkit):
    machine = os.uname().machine
    paths = ["lib64/libacl_rt.so", "lib64/libruntime.so", "lib64/libacl_op_compiler.so", "lib64/libc_sec.so"]
    paths += [f"{machine}-linux/include/acl/acl.h", f"{machine}-linux/lib64/libascendcl.so"]
    paths += ["runtime/include/acl/acl_prof.h", "acllib/lib64/stub/libascendcl.so", "compiler/lib64/stub/libhccl.so"]
    assert [path for path in paths if not (toolkit.root / path).exists()] == []


def test_the_library_exports_every_declared_function(toolkit):
    exported = set(shell(f"nm -D --defined-only --format=just-symbols {toolkit.root}/lib64/libascendcl.so").split())
    declared = {one.name for header in catalog.all_headers() if not header.is_private for one in header.functions}
    assert declared <= exported
    assert [name for name in exported if name.startswith(("hook_", "Py"))] == []


def public_headers():
    return [header.path for header in catalog.all_headers() if not header.is_private]


@pytest.mark.parametrize("compiler", COMPILERS)
@pytest.mark.parametrize("standard", ["c99", "c17", "c++11", "c++14", "c++17", "c++20"])
def test_the_headers_give_no_warning(toolkit, compiler, standard):
    text = "".join(f"#include <{path}>\n" for path in [*public_headers(), "securec.h"])
    language = standard.rstrip("0123456789")
    command = [compiler, *STRICT, "-pedantic", f"-std={standard}", f"-I{toolkit.root}/include", "-x", language, "-"]
    done = subprocess.run(command, input=text, capture_output=True, text=True)
    assert done.stderr == ""


def test_each_header_stands_alone_and_needs_only_its_own_folder(toolkit):
    paths = [toolkit.root / "include" / path for path in public_headers() if not path.startswith("aclnnop/")]
    subprocess.run(["gcc", *STRICT, "-x", "c", *paths], check=True)


def test_no_compiler_gets_a_message_that_says_what_to_install():
    assert "apt install build-essential" in npudbg("sdk", status=2, env=os.environ | {"CC": "no-such-compiler"}).stderr


def test_no_shared_python_gets_a_message_that_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sysconfig.get_config_vars(), "LDVERSION", "3.0")
    with pytest.raises(NpudbgError, match="apt install libpython3"):
        building.python_library()


def test_the_compiler_wrapper_keeps_lines_in_a_stripped_build(toolkit):
    Path("empty.c").write_text("int main(void) { return 0; }\n")
    assert ".debug_line" in shell(f"{toolkit.root}/bin/npudbg-cc -s -O2 empty.c -o empty && readelf -S empty")


def test_python_in_a_shell_that_sourced_the_script_just_runs(toolkit):
    program = "import acl; print(acl.rt.get_device_count())"
    assert shell(f". {toolkit.root}/set_env.sh; NPUDBG_DEVICES=2 {sys.executable} -c '{program}'") == "(2, 0)\n"


def test_the_docs_take_a_cmake_project_from_its_build_to_its_race(toolkit, monkeypatch):
    page = (ROOT / "docs/native.md").read_text()
    shutil.copytree(ROOT / "npudbg/demos/cpp_race", ".", dirs_exist_ok=True)
    monkeypatch.setenv("XDG_CACHE_HOME", str(toolkit.root.parents[2]))
    monkeypatch.setenv("PATH", str(Path(NPUDBG).parent), prepend=os.pathsep)
    printed = " ".join(shell("".join(re.findall("```sh\n(.*?)```", page, re.DOTALL))).split())
    (quoted,) = re.findall("```text\n(.*?)```", page, re.DOTALL)
    for part in quoted.split("..."):
        assert " ".join(part.split()) in printed
    assert "Written by task 2 (H2D) at main.cpp:52" in printed
    assert printed.endswith("Found nothing.")
