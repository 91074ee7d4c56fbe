"""Findings as SARIF 2.1.0, which code hosts show beside the source."""

from pathlib import Path
from typing import Any
from urllib.parse import quote

from npudbg import __version__
from npudbg.analysis.findings import Found, main_frame
from npudbg.diagnosis.kinds import KINDS
from npudbg.text import storable
from npudbg.trace.rows import Frame


def _text(text: str) -> dict[str, str]:
    """In SARIF, brackets make links and braces are placeholders."""
    return {"text": text.replace("[", "\\[").replace("]", "\\]").replace("{", "{{").replace("}", "}}")}


def _location(frame: Frame, text: str) -> dict[str, Any]:
    path = Path(storable(frame.file))
    path = path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
    where = {"uri": path.as_uri() if path.is_absolute() else quote(path.as_posix())}
    place = {"artifactLocation": where, "region": {"startLine": max(frame.line, 1)}}
    return {"physicalLocation": place, "message": _text(text)}


def _result(found: Found, rules: list[str]) -> dict[str, Any]:
    sites = [(site, frame) for site in found["sites"] if (frame := main_frame(site))]
    locations = [_location(frame, site["text"]) for site, frame in sites]
    stacks = [
        {
            "message": _text(f"{site['role']}: {site['text']}"),
            "frames": [{"location": _location(Frame(**frame), frame["function"])} for frame in site["stack"]],
        }
        for site, _ in sites
    ]
    return {
        "ruleId": found["kind"], "ruleIndex": rules.index(found["kind"]), "level": found["severity"],
        "message": _text(found["message"]), "occurrenceCount": found["count"], "locations": locations[:1],
        "relatedLocations": [{"id": number} | one for number, one in enumerate(locations[1:], 1)],
        "stacks": [stack for index, stack in enumerate(stacks) if stack not in stacks[:index]],
    }  # fmt: skip


def sarif(findings: list[Found]) -> dict[str, Any]:
    rules = sorted({found["kind"] for found in findings})
    described = [{"id": kind, "shortDescription": {"text": KINDS.get(kind, kind)}} for kind in rules]
    driver = {"name": "npudbg", "version": __version__, "rules": described}
    run = {"tool": {"driver": driver}, "results": [_result(found, rules) for found in findings]}
    return {"$schema": "https://json.schemastore.org/sarif-2.1.0.json", "version": "2.1.0", "runs": [run]}
