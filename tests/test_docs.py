import os
import re
import runpy
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from screens import app_for, drive
from support import NPUDBG, ROOT, npudbg

from npudbg.chips.catalog import load_chip
from npudbg.chips.topology import load_server

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def test_generated_tables_are_current_and_links_lead_somewhere():
    reference = runpy.run_path(str(ROOT / "scripts/reference.py"))
    for page in PAGES:
        text = page.read_text()
        assert reference["regenerated"](text) == text, f"run `make docs` for {page.name}"
        for target in re.findall(r"\]\(([^)#]+)", text):
            assert (page.parent / target).exists(), target
    assert all(any(f"<!-- {part} -->" in page.read_text() for page in PAGES) for part in reference["PARTS"])


@pytest.mark.parametrize("page", ["tutorial.md", "sql.md", "memory.md"])
def test_shell_examples_run(page):
    path = f"{Path(NPUDBG).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        ["sh", "-ec", "".join(blocks(page, "sh"))], env=os.environ | {"PATH": path}, capture_output=True
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout


def test_the_python_and_chip_examples_work(tmp_path):
    for page in ("acl.md", "memory.md", "tile.md", "models.md", "devices.md"):
        assert blocks(page, "python"), page
        for block in blocks(page, "python"):
            subprocess.run([sys.executable, "-c", block], check=True)
    (tmp_path / "small.toml").write_text(*blocks("chips.md", "toml"))
    assert load_chip("small.toml").limits.streams == 16
    assert (tmp_path / "api.db").exists()
    (tmp_path / "pairs.toml").write_text(*blocks("devices.md", "toml"))
    assert load_server("pairs.toml").devices == 4


@pytest.mark.skipif(find_spec("torch") is None, reason="PyTorch is not installed")
def test_the_pytorch_example_is_clean(tmp_path):
    (tmp_path / "example.py").write_text(*blocks("pytorch.md", "python"))
    assert int(npudbg("check", "--strict", "example.py").stdout.split()[0]) > 64 * 64 * 4


def test_the_tutorials_keys_show_what_it_says(demo):
    steps = re.findall(r"^\| `(\w+)` \| (.*) \|$", (ROOT / "docs/tutorial.md").read_text(), re.MULTILINE)

    async def script(ui):
        for key, promise in steps:
            await ui.press(key)
            for quoted in re.findall("`([^`]{2,})`", promise):
                assert quoted in " ".join(ui.text.split()), (key, ui.text)

    assert len(steps) == 7
    drive(app_for(demo("tour")), script, (100, 30))


def test_the_files_that_the_architecture_names_exist():
    named = re.findall(r"`((?:\w+/)+\w+\.(?:py|pyx|sql|txt))`", (ROOT / "docs/architecture.md").read_text())
    assert len(named) > 20
    assert [name for name in named if not (ROOT / name).exists() and not (ROOT / "npudbg" / name).exists()] == []
