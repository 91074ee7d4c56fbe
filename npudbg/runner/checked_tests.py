"""The working part of the pytest plugin."""

import re
import shutil
import tempfile
from argparse import Namespace
from contextlib import ExitStack
from pathlib import Path
from shlex import quote

import pytest
import xxhash
from _pytest.runner import runtestprotocol

from npudbg._core.calls import active_gate
from npudbg.analysis import findings
from npudbg.chips.catalog import DEFAULT_CHIP
from npudbg.errors import NpudbgError
from npudbg.frontends import standins
from npudbg.runtime.host.simulation import in_this_process
from npudbg.runtime.host.standard_library import in_virtual_time
from npudbg.settings.options import Options, chip_with
from npudbg.text import parse_size, storable
from npudbg.trace.reader import Trace

_LONGEST_NAME = 120


class CheckedTests:
    def __init__(self, given: Namespace) -> None:
        chip = chip_with(given.npudbg_chip or DEFAULT_CHIP, parse_size(given.npudbg_hbm) if given.npudbg_hbm else None)
        self._options = Options(chip, given.npudbg_devices, seed=given.npudbg_seed, allocator=given.npudbg_allocator)
        self._rules = list(map(findings.parse_suppression, given.npudbg_suppress))
        self._strict = given.npudbg_strict
        self._kept = Path(given.npudbg_traces).absolute()
        self._undo = ExitStack()
        self._collecting = ExitStack()
        self._scratch = Path(self._undo.enter_context(tempfile.TemporaryDirectory(prefix="npudbg-")), "test.db")
        self._undo.enter_context(pytest.MonkeyPatch.context()).syspath_prepend(Path(standins.__file__).parent)
        self._undo.enter_context(in_virtual_time())  # So that locks made on import order threads too.
        self._undo.push(self._collecting)

    def close(self) -> None:
        self._undo.close()

    @pytest.hookimpl(tryfirst=True)
    def pytest_collectstart(self) -> None:
        """Give modules that call the runtime when they are imported a device that no test sees."""
        if active_gate() is None:
            self._collecting.enter_context(in_this_process(self._options))

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self) -> None:
        self._collecting.close()

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> bool:
        """Run one test. Its reports wait for the teardown, since a fixture may be the one to synchronise and free."""
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        with in_this_process(self._options, self._scratch, True, {"program": item.nodeid}):
            reports = runtestprotocol(item, log=False, nextitem=nextitem)
        self._judge(item, reports)
        for report in reports:
            item.ihook.pytest_runtest_logreport(report=report)
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        return True

    def _findings(self, item: pytest.Item) -> tuple[list[findings.Found], bool]:
        """Return the test's findings, and whether it used the device at all."""
        marked = [mark.kwargs.get("suppress", ()) for mark in item.iter_markers("npudbg")]
        texts = [text for given in marked for text in ([given] if isinstance(given, str) else given)]
        rules = [*self._rules, *map(findings.parse_suppression, texts)]
        with Trace(self._scratch) as trace:
            return [findings.describe(trace, one) for one in findings.shown(trace, rules)], trace.call(1) is not None

    def _judge(self, item: pytest.Item, reports: list[pytest.TestReport]) -> None:
        call = next((report for report in reports if report.when == "call"), None)
        try:
            found, used = self._findings(item)
            text = "\n\n".join(map(findings.as_text, found))
            fails = any(self._strict or one["severity"] == "error" for one in found)
        except NpudbgError as error:
            text = str(error)
            fails = True
            used = False
        for report in reports:
            if report.failed and "error: deadlock" in text and "DeadlockError" in report.longreprtext:
                report.longrepr = text  # The chain of waits says more than a traceback.
                if report.when != "setup":
                    report.outcome = "passed"  # The finding fails the test below.
        if call and fails and call.passed:
            call.outcome = "skipped" if hasattr(call, "wasxfail") else "failed"
            call.longrepr = storable(f"npudbg: {text}")
            text = ""
        failed = next((report for report in reports if report.failed), None)
        if used and failed:
            text = f"{text}\n\n{self._keep(item)}".strip()
        if text and (shown := failed or call):
            shown.sections.append(("npudbg", storable(text)))

    def _keep(self, item: pytest.Item) -> str:
        name = re.sub(r"[^\w.-]+", "-", item.nodeid.replace(".py::", "::"), flags=re.ASCII)
        if "[" in item.nodeid or len(name) > _LONGEST_NAME:
            name = f"{name[:_LONGEST_NAME].rstrip('-')}-{xxhash.xxh32_hexdigest(storable(item.nodeid).encode())}"
        path = self._kept / f"{name}.db"
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(self._scratch, path)
        except OSError as error:
            return f"Cannot keep the trace in {path.parent}: {error.strerror}. Choose a folder with --npudbg-traces."
        return f"The trace is kept: npudbg open {quote(str(path))}"
