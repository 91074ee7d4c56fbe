"""A trace names its operations, so a stored name and the order of its arguments can never change."""

import inspect
from pathlib import Path

import pytest

from npudbg.runtime.ops.catalog import OPERATIONS
from npudbg.runtime.ops.launches import LAUNCH
from npudbg.runtime.ops.recorded import COMPOUND

LINES = Path(__file__).with_name("operations.txt").read_text().splitlines()
PINNED = {name: arguments for name, *arguments in (line.split() for line in LINES if not line.startswith("#"))}


def test_the_list_has_every_operation_and_no_other():
    assert sorted(OPERATIONS) == sorted(PINNED)


def test_launches_and_compound_calls_keep_their_names():
    assert LAUNCH == "launches.launch"
    assert COMPOUND == "compound"


@pytest.mark.parametrize("name", PINNED)
def test_an_operation_takes_its_stored_arguments_in_order(name):
    parameters = list(inspect.signature(OPERATIONS[name]).parameters.values())[1:]
    stored, added = parameters[: len(PINNED[name])], parameters[len(PINNED[name]) :]
    assert [parameter.name for parameter in stored] == PINNED[name]
    assert [parameter.name for parameter in added if parameter.default is parameter.empty] == []
