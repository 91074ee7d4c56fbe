"""Says which private name a new PyTorch has broken."""

import re

import pytest
from support import ROOT

SOURCES = sorted(ROOT.glob("npudbg/*/pytorch/**/*.py"))


@pytest.fixture(scope="module")
def private():
    from npudbg.kernels.pytorch import private

    return private


def test_pytorch_has_every_private_name_that_is_used(private):
    broken = []
    for name, path in private.NAMES.items():
        try:
            getattr(private, name)
        except ImportError:
            broken.append(path)
    assert broken == []


def test_the_list_has_just_the_names_that_are_used(private):
    sources = "".join(path.read_text() for path in SOURCES)
    used = set(re.findall(r"\bprivate\.(\w+)", sources))
    assert used - {*private.NAMES, *vars(private)} == set()
    assert set(private.NAMES) - used == set()
