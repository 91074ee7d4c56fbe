import ctypes

import pytest

from npudbg import building
from npudbg.errors import NpudbgError


def library_of(source, builds):
    def build(folder):
        builds.append(source)
        (folder / "one.c").write_text(source)
        building.run_compilers([[*building.compiler("C"), "-shared", folder / "one.c", "-o", folder / "one.so"]])

    return building.built_folder("one", "a library", [source], build) / "one.so"


def test_a_source_is_built_once_and_again_when_it_changes(capsys):
    builds = []
    sources = ["int answer() { return 1; }", "int answer() { return 1; }", "int answer() { return 2; }"]
    answers = [ctypes.CDLL(library_of(source, builds)).answer() for source in sources]
    assert answers == [1, 1, 2]
    assert builds == sources[1:]
    assert capsys.readouterr().err.count("building a library") == 2


def test_a_failed_build_shows_the_compilers_words_and_is_not_kept():
    builds = []
    for _ in range(2):
        with pytest.raises(NpudbgError, match="no_such_type"):
            library_of("no_such_type answer;", builds)
    assert len(builds) == 2


def test_a_missing_compiler_is_named_with_what_to_install(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(NpudbgError, match=r"no-such-compiler.*build-essential"):
        building.compiler("C++")
