"""`--fail-on-skip`, which `make test` passes, lets no test drop out unnoticed."""

import os
import shutil
import subprocess
import sys

from support import NO_CORPUS, ROOT

TESTS = f"""
import pytest

def test_skipped_inside():
    pytest.skip("a module is missing")

@pytest.mark.skip(reason="a module is missing")
def test_skipped_by_its_mark(): ...

@pytest.mark.skip(reason="{NO_CORPUS} here")
def test_of_the_corpus(): ...
"""


def test_only_a_missing_corpus_excuses_a_skip(tmp_path):
    shutil.copy(ROOT / "tests/conftest.py", tmp_path)
    (tmp_path / "test_some.py").write_text(TESTS)
    (tmp_path / "test_whole_file.py").write_text("import pytest\npytest.importorskip('no_such_module')")
    command = [sys.executable, "-m", "pytest", "-q", "--fail-on-skip", "--continue-on-collection-errors"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (ROOT, ROOT / "tests")))}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert "1 failed, 1 skipped, 2 errors" in done.stdout, done.stdout + done.stderr
