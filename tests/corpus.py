"""The real files beside the checkout. Tests read them in place."""

import gzip
import json
import os
from pathlib import Path

import pytest
from support import NO_CORPUS, ROOT

from npudbg.formats.inputs import find_sources
from npudbg.loading.importing import import_job
from npudbg.spreading import Workers
from npudbg.trace.reader import Trace

CORPUS = Path(os.environ.get("NPUDBG_CORPUS", ROOT.parent / "shared" / "corpus"))
FILES = json.loads((CORPUS / "expected.json").read_text())["files"] if CORPUS.is_dir() else []
needs_corpus = pytest.mark.skipif(not FILES, reason=f"{NO_CORPUS} in {CORPUS}")


def of_kind(*kinds):
    entries = [entry for entry in FILES if entry["kind"] in kinds]
    cases = [pytest.param(CORPUS / entry["file"], entry["expected"], id=entry["file"][:48]) for entry in entries]
    return pytest.mark.parametrize(("path", "expected"), cases or [pytest.param(None, None, marks=needs_corpus)])


def file_of(kind, run):
    return next(CORPUS / entry["file"] for entry in FILES if (entry["kind"], entry["run"]) == (kind, run))


def content(path):
    return gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()


def imported(*paths):
    """Import files into a new trace in the test's own folder, and open it."""
    target = Path(f"imported-{len(list(Path().glob('imported-*')))}.db")
    import_job(find_sources(list(map(Path, paths))), target, "test", lambda _: None, Workers(1))
    return Trace(target)


def rows(trace, statement):
    return list(trace.rows(statement))


def profile_folder(folder, run):
    """Make a folder of links to one run's files, laid out as torch_npu does."""
    for entry in (entry for entry in FILES if entry["run"] == run):
        inner = "PROF_1_x/mindstudio_profiler_output" if "PROF_" in entry["path"] else "ASCEND_PROFILER_OUTPUT"
        link = Path(folder, "" if entry["kind"] == "run_info" else inner, Path(entry["file"]).name)
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(CORPUS / entry["file"])
    return Path(folder)


def imported_run(run):
    """Import all the files of one run into the test's own folder, and return the trace's path."""
    with imported(profile_folder(Path(run), run)) as trace:
        return trace.path.rename(f"{run}.db")
