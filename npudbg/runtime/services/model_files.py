"""Reads a model from the file or the bytes that a program gives."""

from pathlib import Path

from npudbg.diagnosis.codes import Code
from npudbg.errors import NpudbgError, NpuError
from npudbg.models.compiler import Model, model_from
from npudbg.runtime.state.cluster import Cluster


def _read(path: str) -> bytes:
    try:
        if not Path(path).is_file():
            raise FileNotFoundError(0, "it is not a file" if Path(path).exists() else "it does not exist")
        return Path(path).read_bytes()
    except (OSError, ValueError) as error:
        why = getattr(error, "strerror", None) or error
        raise NpuError(Code.GE_EXEC_MODEL_PATH_INVALID, f"cannot read the model {path}: {why}") from None


def _is_file(source: str | bytes, path: str) -> bool:
    """Return whether the program's path or bytes are those of the file that the user named."""
    try:
        if isinstance(source, bytes):
            return Path(path).stat().st_size == len(source) and Path(path).read_bytes() == source
        return Path(source).resolve() == Path(path).resolve() or Path(source).name == path
    except (OSError, ValueError):
        return False


def _substitute(cluster: Cluster, source: str | bytes) -> str | None:
    """Return the file that the user wants loaded in place of this one, if any."""
    for given, other in cluster.options.models:
        if _is_file(source, given):
            cluster.recording.meta(f"substituted {given}", other)
            return other
    return None


def open_model(cluster: Cluster, source: str | bytes) -> tuple[str, Model]:
    """Return a name and the model, from a path or from a file's bytes."""
    name = Path(source).name if isinstance(source, str) else "model"
    source = _substitute(cluster, source) or source
    data = _read(source) if isinstance(source, str) else source
    try:
        if isinstance(source, str):
            return name, model_from(data, source, Path(source).parent)
        return name, model_from(data, "the model in memory", None)
    except NpudbgError as error:
        cluster.tell(str(error))
        raise NpuError(Code.PARSE_MODEL, str(error).rstrip(".")) from None
