"""The TensorFlow example. `make test-tensorflow` names a Python that has TensorFlow in TENSORFLOW_PYTHON."""

import os
from pathlib import Path

from native_programs import assert_clean, build_example, findings


def test_a_custom_operator_joins_the_run_with_mixed_stacks(toolkit, monkeypatch):
    python = os.environ["TENSORFLOW_PYTHON"]
    program = build_example(toolkit, "tensorflow_operator", python)
    monkeypatch.setenv("LD_LIBRARY_PATH", f"{toolkit.root}/lib64", prepend=os.pathsep)
    printed = assert_clean(python, program, "--fixed")
    assert "[0.0, 2.0, 4.0, 6.0]" in printed
    assert "[0.0, 4.0, 8.0, 12.0]" in printed
    race = findings(python, program, status=1)[0]
    assert race["kind"] == "stream-race"
    files = [Path(frame["file"]).name for frame in race["sites"][0]["stack"]]
    assert files[0] == "device_add.cpp"
    assert files[-2:] == ["main.py", "main.py"]
