"""`pytest --npudbg`. Every pytest loads this module, so the simulator is imported only when it is asked for."""

import pytest

from npudbg.errors import NpudbgError


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("npudbg", "a simulated Ascend device for each test").addoption
    add(
        "--npudbg",
        action="store_true",
        help="Run each test on a fresh simulated device, and fail it on an error finding.",
    )
    add("--npudbg-strict", action="store_true", help="Fail on warnings too.")
    add("--npudbg-chip", metavar="CHIP", help="A name from `npudbg chips`, or a TOML file.")
    add("--npudbg-devices", type=int, default=1, metavar="N", help="How many devices there are.")
    add("--npudbg-hbm", metavar="SIZE", help="Memory per device.")
    add("--npudbg-allocator", default="tiered", metavar="POLICY", help="As `npudbg run --allocator`.")
    add("--npudbg-seed", type=int, default=0, metavar="N", help="Another legal schedule.")
    add(
        "--npudbg-suppress", action="append", default=[], metavar="KIND[:FILE][:LINE]", help="Leave these findings out."
    )
    add("--npudbg-traces", default="npudbg-traces", metavar="FOLDER", help="Where the traces of failed tests go.")


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """A conftest.py may import acl."""
    if getattr(early_config.known_args_namespace, "npudbg", False):
        from npudbg.runner.checked_tests import CheckedTests

        try:
            plugin = CheckedTests(early_config.known_args_namespace)
        except NpudbgError as error:
            raise pytest.UsageError(f"npudbg: {error}") from None
        early_config.add_cleanup(plugin.close)
        early_config.pluginmanager.register(plugin, "npudbg-checks")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "npudbg(suppress=[...]): leave these npudbg findings out for this test.")
