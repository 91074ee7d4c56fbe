"""The libraries that do the codecs. They are an extra, and are loaded at their first use."""

from importlib import import_module
from typing import Any

from npudbg.errors import NpudbgError


def _load(module: str, package: str, purpose: str) -> Any:
    try:
        return import_module(module)
    except ImportError:
        why = f"{purpose} needs {package}, which is not installed. Install it with: pip install 'npudbg[media]'"
        raise NpudbgError(why) from None


def pillow(module: str = "Image") -> Any:
    """Return a module of Pillow."""
    return _load(f"PIL.{module}", "Pillow", "Working with JPEG and PNG")


def pyav() -> Any:
    return _load("av", "PyAV", "Working with video")
