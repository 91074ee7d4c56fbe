"""The folders in which npudbg keeps files for its user.

platformdirs is imported only when a folder is asked for, since most commands need none and must start quickly.
"""

import tempfile
from functools import cache
from pathlib import Path

from npudbg.errors import NpudbgError


def cache_folder(purpose: str) -> Path:
    """Return the folder for one kind of file that can be made again, such as "imports". It is created if need be."""
    import platformdirs

    folder = platformdirs.user_cache_path("npudbg") / purpose
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise NpudbgError(
            f"Cannot make the cache folder {folder}: {error.strerror}. Set XDG_CACHE_HOME to a writable folder."
        ) from None
    return folder


@cache
def _temporary_directory() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="npudbg-")


def scratch_folder() -> Path:
    """Return a folder that lasts until this process ends. It serves users whose home cannot be written."""
    return Path(_temporary_directory().name)


def state_folder() -> Path:
    """Return the folder for what is kept between runs, such as the commands that were typed. It may not exist yet."""
    import platformdirs

    return platformdirs.user_state_path("npudbg")
