"""Modules, nodes and training steps as places to stop at, and what `continue` stops at by itself."""

import numpy as np
import onnx_models
import pytest
from corpus import imported_run, needs_corpus
from support import batch, npudbg, record, sql

from npudbg.demos import DEMOS


def first(trace, where):
    return sql(trace, f"SELECT min(id) FROM tasks WHERE {where}")[0][0]


def test_break_module_and_steps_by_module_and_by_iteration(training):
    commands = "break module blocks.1.mlp", "continue", "step module", "goto step 3", "step iteration", "rs iteration"
    _, entered, next_module, third, fourth, back = batch(training, *commands)
    assert entered["task_id"] == first(training, "node = 'GPT.blocks.1.mlp.0'")
    assert next_module["task_id"] == first(training, "node = 'GPT.blocks.1.mlp.1'")
    downloads = [task_id for (task_id,) in sql(training, "SELECT id FROM tasks WHERE name = 'D2H' ORDER BY id")]
    assert third["task_id"] == downloads[1] + 1
    assert fourth["task_id"] == downloads[2] + 1
    assert back["task_id"] == third["task_id"]


def test_a_module_matches_only_whole_parts_of_a_path(training):
    part, typo = batch(training, "break module block", "break module blocks.0.qvk")
    assert "can never stop" in part["warning"]
    assert "Did you mean blocks.0.qkv?" in typo["warning"]


def test_break_node_stops_in_each_run_of_a_model(tmp_path):
    npudbg("compile", onnx_models.cnn(tmp_path / "cnn.onnx"), "-o", "cnn.om")
    _, trace, _ = onnx_models.recorded(tmp_path, "cnn.om", {"x": np.ones((1, 3, 16, 16), np.float32)}, repeats=2)
    _, *stops, step, missing = batch(trace, "break node tail", "c", "c", "goto step 2", "break node tial")
    assert [(stop["task_id"],) for stop in stops] == sql(trace, "SELECT id FROM tasks WHERE node = 'tail'")
    assert step["task_id"] == first(trace, "execution = 2")
    assert "Did you mean tail?" in missing["warning"]


@needs_corpus
def test_break_module_works_on_a_real_profile():
    trace = imported_run("cnn-level1")
    [(start_ns, end_ns)] = sql(trace, "SELECT start_ns, end_ns FROM spans WHERE name = 'nn.Module: Conv2d_1'")
    launched = f"span_id IN (SELECT id FROM spans WHERE thread = 1 AND start_ns BETWEEN {start_ns} AND {end_ns})"
    assert batch(trace, "break module Conv2d_1", "continue")[1]["task_id"] == first(trace, launched)


@pytest.mark.parametrize("command", ["open", "debug"])
def test_continue_stops_at_a_failed_allocation(demo, command):
    target = [demo("fragmentation")] if command == "open" else ["--hbm", "288MiB", DEMOS["fragmentation"].path]
    printed = npudbg(command, "--batch", "-ex", "c", "-ex", "bt", *target).stdout
    assert printed.startswith("Out of memory: 96 MiB requested")
    assert "acl.rt.malloc(96 * MIB, 0)" in printed


@pytest.mark.parametrize("place", ["error", "oom", "stream 77", "op Conv2D", "module layer1"])
def test_a_breakpoint_that_nothing_fits_says_so(demo, place):
    assert "It can never stop" in batch(demo("serve"), f"break {place}")[0]["warning"]


def test_a_live_run_goes_from_step_to_step_as_its_recording_does(tmp_path):
    source = """
        x = upload(np.ones(4, np.float32))
        info = acl.prof.create_step_info()
        for _ in range(3):
            acl.prof.get_step_timestamp(info, 0, s1)
            launch("Relu", [x], x, s1)
            launch("Abs", [x], x, s1)
            acl.prof.get_step_timestamp(info, 1, s1)
    """
    trace = record(tmp_path, source, name="stepped")[0]
    commands = ["step iteration"] * 3
    for target, command in ((trace, "open"), (trace.with_suffix(".py"), "debug")):
        assert [reply["task_id"] for reply in batch(target, *commands, command=command)] == [2, 4, 6]
