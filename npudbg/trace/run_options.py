"""Stores a run's options in its trace, and reads them back."""

from functools import lru_cache
from typing import TYPE_CHECKING

from msgspec import DecodeError, json, structs

from npudbg.errors import NpudbgError
from npudbg.settings.options import Options, topology_of

if TYPE_CHECKING:  # A recorded program imports this module, and starts sooner without the reader.
    from npudbg.trace.reader import Trace

RULES = "2"
"""The version of the runtime's rules under which a run is recorded. Traces of format 1 have none."""


def run_meta(options: Options) -> dict[str, object]:
    """Return what a trace says about a run before the run starts."""
    options = structs.replace(options, server=topology_of(options).server)
    meta: dict[str, object] = {"source": "simulated", "chip": options.chip.name, "rules": RULES}
    if options.ranks:
        meta["modelled"] = f"Only rank 0 of {options.ranks} ran. Its peers are modelled, as twins that are never late."
    return meta | {"options": json.encode(options).decode()}


def options_of(trace: "Trace") -> Options:
    """Return the options with which the trace was recorded."""
    try:
        return _decode(trace.meta.get("options", ""))
    except (DecodeError, NpudbgError) as error:
        raise trace.damaged(f"its run options cannot be read: {error}") from None


@lru_cache(16)
def _decode(text: str) -> Options:
    return json.decode(text, type=Options)
