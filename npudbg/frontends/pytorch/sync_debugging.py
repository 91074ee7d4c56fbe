"""`torch.npu.set_sync_debug_mode`, which shows the calls that make the host wait for a stream."""

import warnings

from npudbg.diagnosis.trailers import with_trailer

__all__ = ["get_sync_debug_mode", "set_sync_debug_mode"]

_MODES = ("default", "warn", "error")
_MESSAGE = "called a synchronizing NPU operation"
_mode = 0


def set_sync_debug_mode(debug_mode: int | str) -> None:
    global _mode
    if debug_mode not in (*_MODES, *range(len(_MODES))):
        why = f"invalid value of debug_mode, expected one of `default`, `warn`, `error` or 0 to 2, not {debug_mode!r}"
        raise RuntimeError(with_trailer(why, "ERR00003"))
    _mode = _MODES.index(debug_mode) if isinstance(debug_mode, str) else debug_mode


def get_sync_debug_mode() -> int:
    return _mode


def note_sync() -> None:
    if _MODES[_mode] == "error":
        raise RuntimeError(with_trailer(_MESSAGE, "ERR00100"))
    if _MODES[_mode] == "warn":
        warnings.warn(_MESSAGE, stacklevel=1)
