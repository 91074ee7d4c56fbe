"""The stand-in for the vendor's toolkit: its headers, libraries and scripts, laid out as builds expect them."""

import json
import platform
import shlex
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from npudbg import __version__
from npudbg._core import native
from npudbg.building import built_folder, compiler, run_compilers
from npudbg.chips.catalog import DEFAULT_CHIP
from npudbg.errors import NpudbgError
from npudbg.frontends.native import catalog, generate
from npudbg.frontends.native.declarations import Header

_HERE = Path(__file__).parent
_LIBRARY = "libascendcl.so"
"""The one real library. It has every function, and the other names are links to it."""
_SOURCES = "src"
_OTHER_LIBRARIES = "acl_retr ascend_hal ascendalog c_sec error_manager mmpa unified_dlog"
"""Names that builds link with, whether or not they call anything of them."""
_MIRRORS = (f"{platform.machine()}-linux", "runtime", "acllib", "compiler", "fwkacllib", "toolkit", "tools")
"""The folders in which other releases keep `include` and `lib64`."""
_FLAGS = ("-std=gnu11", "-fPIC", "-fvisibility=hidden", "-fexceptions", "-pthread", "-U_FORTIFY_SOURCE")


def python_library() -> Path:
    """Return this Python's shared library. An interpreter that is linked statically may still have one beside it."""
    name = f"libpython{sysconfig.get_config_var('LDVERSION')}.so.1.0"
    folders = [sysconfig.get_config_var("LIBDIR") or "", f"{sys.base_prefix}/lib"]
    folders += [f"{folder}/{sysconfig.get_config_var('MULTIARCH')}" for folder in folders]
    for folder in folders:
        if Path(folder, name).is_file():
            return Path(folder, name)
    version = sysconfig.get_python_version()
    raise NpudbgError(
        f"C and C++ programs need Python's shared library, {name}, and {sys.executable} has none. Install it, as with "
        f"`apt install libpython{version}`, or use a Python that was configured with --enable-shared."
    )


def _shipped(folder: str) -> Iterator[tuple[str, str]]:
    """Yield the path and the text of each file in a folder of this package."""
    for path in sorted((_HERE / folder).rglob("*")):
        if path.is_file():
            yield str(path.relative_to(_HERE / folder)), path.read_text()


def _files(headers: list[Header]) -> dict[str, str]:
    """Return the text of every file that is not compiled, by its path under the root."""
    words = {
        "@PYTHON@": shlex.quote(sys.executable),
        "@VERSION@": __version__,
        "@MACHINE@": platform.machine(),
        "@CHIP@": DEFAULT_CHIP,
    }
    files = {}
    for path, text in _shipped("root"):
        for word, meaning in words.items():
            text = text.replace(word, meaning)
        files[path] = text
    files |= {f"{_SOURCES}/{path}": text for path, text in _shipped("c")}
    for header in headers:
        files[f"{_SOURCES if header.is_private else 'include'}/{header.path}"] = generate.header_text(header)
    paths = {"PYTHON_LIBRARY": python_library(), "PYTHON_PROGRAM": sys.executable, "BRIDGE_MODULE": native.__file__}
    files[f"{_SOURCES}/paths.h"] = "".join(
        f"#define {name} {json.dumps(str(path), ensure_ascii=False)}\n" for name, path in paths.items()
    )
    files[f"{_SOURCES}/stubs.c"] = generate.stubs_text(headers)
    return files


def _compile(root: Path) -> None:
    command: list[str | Path] = [*compiler("C"), *_FLAGS, "-I", root / "include"]
    sources = sorted((root / _SOURCES).glob("*.c"), key=lambda source: -source.stat().st_size)
    objects = [source.with_suffix(".o") for source in sources]
    # The stubs only pass their arguments on, and would take ten times as long to optimise.
    run_compilers(
        [*command, "-O0" if source.stem == "stubs" else "-O2", "-c", source, "-o", source.with_suffix(".o")]
        for source in sources
    )
    linking: list[str | Path] = [
        "-shared",
        f"-Wl,-soname,{_LIBRARY},-z,nodelete,-z,now",
        "-o",
        root / "lib64" / _LIBRARY,
    ]
    run_compilers([[*command, *linking, *objects, "-ldl", "-lrt"]])
    for path in objects:
        path.unlink()


def _links(headers: list[Header]) -> dict[str, str]:
    """Return where each symbolic link leads."""
    names = {name for header in headers for name in header.libraries.split()} | set(_OTHER_LIBRARIES.split())
    links = {f"lib64/lib{name}.so": _LIBRARY for name in sorted(names) if f"lib{name}.so" != _LIBRARY}
    links |= {
        "lib64/stub": ".",
        "lib": "lib64",
        "devlib": "lib64",
        "pkg_inc": "include",
        "bin/setenv.bash": "../set_env.sh",
    }
    links |= {"bin/npudbg-c++": "npudbg-cc", "bin/ccec": "bisheng", "compiler/tikcpp": "../tikcpp"}
    links |= {f"{platform.machine()}-linux/tikcpp": "../tikcpp", "tools/tikcpp": "../tikcpp"}
    links |= {"compiler/ccec_compiler/bin": "../../bin", "tools/ccec_compiler/bin": "../../bin"}
    links |= {f"{platform.machine()}-linux/ccec_compiler/bin": "../../bin", "tikcpp/tikcfw": "../include"}
    links |= {f"python/site-packages/{name}": str(_HERE.parent / "standins" / name) for name in ("acl.py", "torch_npu")}
    for mirror in _MIRRORS:
        links |= {
            f"{mirror}/{name}": f"../{name}" for name in ("include", "lib64", "devlib", "pkg_inc", "bin", "tikcpp")
        }
    return links


def root() -> Path:
    """Return the toolkit's root folder. The first call builds it, into the user's cache."""
    if sys.platform != "linux":
        raise NpudbgError("The toolkit for C and C++ programs needs Linux. Use a container or a virtual machine.")
    headers = catalog.all_headers()
    files = _files(headers)
    links = _links(headers)

    def build(folder: Path) -> None:
        for name, text in files.items():
            path = folder / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text.replace("@ROOT@", shlex.quote(str(folder))))
            if text.startswith("#!"):
                path.chmod(0o755)
        for name, target in links.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).symlink_to(target)
        _compile(folder)

    return built_folder("toolkit", "the toolkit for C and C++", [repr(files), repr(links), repr(_FLAGS)], build)


def executable_of(source: Path) -> Path:
    """Return a C++ or Ascend C file's program, built against the toolkit into the user's cache."""
    toolkit = root()
    flags = ["-g", f"-I{toolkit}/include", f"-L{toolkit}/lib64", f"-Wl,-rpath,{toolkit}/lib64", "-lascendcl"]

    command = [str(toolkit / "bin" / "bisheng")] if source.suffix == ".asc" else compiler("C++")

    def build(folder: Path) -> None:
        run_compilers([[*command, source, "-o", folder / source.stem, *flags]])

    inputs: list[str | bytes] = [str(source), source.read_bytes(), *flags]
    return built_folder("program", f"{source.parent.name}/{source.name}", inputs, build) / source.stem
