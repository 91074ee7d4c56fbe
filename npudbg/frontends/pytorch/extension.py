"""The device's C++ side, in `device/`. It is built against the installed PyTorch when this module is first imported."""

import importlib.util
import os
import sysconfig
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from npudbg import building
from npudbg.errors import NpudbgError
from npudbg.kernels.pytorch import private

_NAME = "npudbg_device"
_SOURCES = Path(__file__).with_name("device")
_TORCH = Path(torch.__file__).parent


def _build(folder: Path) -> None:
    python_headers = Path(sysconfig.get_path("include"))
    if not (python_headers / "Python.h").exists():
        raise NpudbgError("The npu device needs Python's headers. Install them, as with `apt install python3-dev`.")
    flags = ["-std=c++20", "-O1", "-shared", "-fPIC", "-fvisibility=hidden"]
    flags.append(f"-D_GLIBCXX_USE_CXX11_ABI={private.uses_new_cxx_abi:d}")
    headers = [f"-isystem{_TORCH}/include", f"-isystem{python_headers}"]
    libraries = [f"-L{_TORCH}/lib", "-lc10", "-ltorch_cpu", "-ltorch_python"]
    files = [f"{_SOURCES}/module.cpp", f"-o{folder}/{_NAME}.so"]
    building.run_compilers([[*building.compiler("C++"), *flags, *headers, *files, *libraries]])


def _beside_bytecode() -> Path | None:
    """Return the folder of this package's bytecode, if it can be written: the extension belongs to one installation."""
    folder = Path(importlib.util.cache_from_source(__file__)).parent
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return folder if os.access(folder, os.W_OK) else None


def _load() -> Any:
    inputs = [torch.__version__, torch.version.git_version, *map(Path.read_bytes, sorted(_SOURCES.iterdir()))]
    title = f"the npu device for PyTorch {torch.__version__}"
    folder = building.built_folder(_NAME, title, inputs, _build, _beside_bytecode())
    spec = importlib.util.spec_from_file_location(_NAME, folder / f"{_NAME}.so")
    assert spec is not None
    assert spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


extension = _load()
