"""Findings as SARIF 2.1.0, which code hosts show beside the source."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from npudbg import __version__
from npudbg.analysis.findings import Found, main_frame
from npudbg.diagnosis.kinds import KINDS
from npudbg.text import storable
from npudbg.trace.rows import Frame


def _message(text: str) -> dict[str, str]:
    """Return a message that shows this text. In SARIF, brackets would make links and braces are placeholders."""
    return {"text": text.replace("[", "\\[").replace("]", "\\]").replace("{", "{{").replace("}", "}}")}


def _location(frame: Frame, text: str) -> dict[str, Any]:
    path = Path(storable(frame.file))
    if path.is_relative_to(Path.cwd()):
        path = path.relative_to(Path.cwd())
    uri = path.as_uri() if path.is_absolute() else quote(path.as_posix())
    return {
        "physicalLocation": {"artifactLocation": {"uri": uri}, "region": {"startLine": max(frame.line, 1)}},
        "message": _message(text),
    }


def _stack(site: dict[str, Any]) -> dict[str, Any]:
    return {
        "message": _message(f"{site['role']}: {site['text']}"),
        "frames": [{"location": _location(Frame.from_json(frame), frame["function"])} for frame in site["stack"]],
    }


def _result(found: Found, kinds: list[str]) -> dict[str, Any]:
    locations = []
    stacks = []
    for site in found["sites"]:
        if frame := main_frame(site):
            locations.append(_location(frame, site["text"]))
            if (stack := _stack(site)) not in stacks:  # SARIF allows no two equal stacks.
                stacks.append(stack)
    return {
        "ruleId": found["kind"],
        "ruleIndex": kinds.index(found["kind"]),
        "level": found["severity"],
        "message": _message(found["message"]),
        "occurrenceCount": found["count"],
        "locations": locations[:1],
        "relatedLocations": [{"id": number} | location for number, location in enumerate(locations[1:], 1)],
        "stacks": stacks,
    }


def _invocation(caveats: Sequence[dict[str, str]]) -> dict[str, Any]:
    """Return how the check itself went. One of a run that is not whole did not succeed."""
    return {
        "executionSuccessful": all(caveat["severity"] != "error" for caveat in caveats),
        "toolExecutionNotifications": [
            {"descriptor": {"id": caveat["kind"]}, "level": caveat["severity"], "message": _message(caveat["message"])}
            for caveat in caveats
        ],
    }


def sarif(findings: list[Found], caveats: Sequence[dict[str, str]] = ()) -> dict[str, Any]:
    kinds = sorted({found["kind"] for found in findings})
    rules = [{"id": kind, "shortDescription": {"text": KINDS.get(kind, kind)}} for kind in kinds]
    run = {
        "tool": {"driver": {"name": "npudbg", "version": __version__, "rules": rules}},
        "invocations": [_invocation(caveats)],
        "results": [_result(found, kinds) for found in findings],
    }
    return {"$schema": "https://json.schemastore.org/sarif-2.1.0.json", "version": "2.1.0", "runs": [run]}
