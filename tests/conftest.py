import fcntl
import os
from contextlib import ExitStack

import pytest
from hypothesis import HealthCheck, settings
from native_programs import Toolkit
from support import NO_CORPUS, ROOT, Card, npudbg, ok

from npudbg.demos import DEMOS
from npudbg.frontends.acl import build
from npudbg.runtime.host.simulation import in_this_process
from npudbg.settings.options import Options, chip_with

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--fail-on-skip", action="store_true", help="Fail a test that is skipped for anything but a missing corpus."
    )


def _fail_an_unexpected_skip(report, config):
    if report.skipped and config.getoption("--fail-on-skip") and not hasattr(report, "wasxfail"):
        _, _, reason = report.longrepr
        if NO_CORPUS not in reason:
            report.outcome = "failed"
            report.longrepr = f"An unexpected skip. {reason}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _fail_an_unexpected_skip((yield), item.config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _fail_an_unexpected_skip((yield), collector.config)


@pytest.fixture(autouse=True)
def private_state(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path.parent / f"{tmp_path.name}-cache"))
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def boot(tmp_path):
    """Starts a simulation in this process. `card.finish()` ends it and gives its trace."""
    with ExitStack() as stack:

        def start(chip="Ascend910B3", hbm_bytes=None, set_device=True, **options):
            path = tmp_path / "sim.db"
            process = stack.enter_context(in_this_process(Options(chip_with(chip, hbm_bytes), **options), path, True))

            def finish():
                stack.close()
                return path

            card = Card(build())
            card.process = process
            card.finish = finish
            if set_device:
                ok(card.rt.set_device(0))
            return card

        yield start


@pytest.fixture
def card(boot):
    return boot()


@pytest.fixture
def in_stretches(monkeypatch):
    """Makes every run count as long, with blocks of so many tasks."""

    def begin(tasks):
        monkeypatch.setattr("npudbg.trace.stored_results.MOST_TASKS_OF_A_SHORT_RUN", 0)
        monkeypatch.setattr("npudbg.analysis.profile.stretches.TASKS_IN_A_BLOCK", tasks)
        monkeypatch.setattr("npudbg.analysis.profile.stretches.BLOCKS_IN_A_STRETCH", 2)

    return begin


@pytest.fixture(scope="session")
def shared(tmp_path_factory, worker_id):
    """A folder that all workers of this run share."""
    base = tmp_path_factory.getbasetemp()
    folder = (base if worker_id == "master" else base.parent) / "shared"
    folder.mkdir(exist_ok=True)
    return folder


@pytest.fixture(scope="session")
def toolkit(tmp_path_factory, shared):
    """The toolkit for C and C++, built once."""
    environment = os.environ | {"XDG_CACHE_HOME": str(shared / "cache")}
    return Toolkit(npudbg("sdk", env=environment).stdout.strip(), tmp_path_factory.mktemp("native"))


@pytest.fixture(scope="session")
def demo(shared):
    """The trace of a demo, recorded once."""

    def trace_of(name):
        path = shared / f"{name}.db"
        if not DEMOS[name].can_run:
            pytest.skip(f"the demo needs {DEMOS[name].needs}, which is not installed")
        with open(path.with_suffix(".making"), "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not path.exists():
                environment = os.environ | {"XDG_CACHE_HOME": str(shared / "cache")}
                path.with_suffix(".txt").write_text(npudbg("demo", name, "-o", path, env=environment).stdout)
        return path

    return trace_of


@pytest.fixture(scope="session")
def training(tmp_path_factory):
    """The trace of six training steps of a two-layer GPT, recorded once and without values."""
    if not DEMOS["record-stream"].can_run:
        pytest.skip("PyTorch is not installed")
    path = tmp_path_factory.mktemp("training") / "train.db"
    npudbg("run", "--timing-only", "-o", path, ROOT / "tests/programs/train_gpt.py", 256, 2)
    return path
