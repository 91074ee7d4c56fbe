"""What a release made public keeps working: the facts in surface-*.txt stay true, and the lists only grow."""

import hashlib
import subprocess
import sys
from pathlib import Path

import pytest

FOLDER = Path(__file__).parent
LINES = {line for path in FOLDER.glob("surface-*.txt") for line in path.read_text().splitlines()}
LISTED = {line for line in LINES if not line.startswith("#")}
RELEASED_SHA256 = {"surface-0.1.0.txt": "2d5ae9bf61ee1137990443a737e5925abbfee61cf6c46190cec9df69c9f9f1e3"}
REQUIRES = ": requires "


@pytest.fixture(scope="module")
def current():
    done = subprocess.run([sys.executable, FOLDER / "surface.py"], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return set(done.stdout.splitlines())


def test_every_listed_fact_still_holds(current):
    """A parameter that was required may become optional. Nothing else may go."""
    assert sorted(fact for fact in LISTED - current if REQUIRES not in fact) == []


def test_no_listed_function_or_command_requires_more_than_it_did(current):
    new = [fact for fact in current - LISTED if REQUIRES in fact]
    assert sorted(fact for fact in new if fact.partition(REQUIRES)[0] in LISTED) == []


@pytest.mark.parametrize("name", RELEASED_SHA256)
def test_the_list_of_a_release_is_as_it_was_released(name):
    assert hashlib.sha256((FOLDER / name).read_bytes()).hexdigest() == RELEASED_SHA256[name]
