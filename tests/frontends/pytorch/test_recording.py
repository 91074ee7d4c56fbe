"""What the trace of a training keeps, and what is computed again."""

import json
import os
import shutil
import sqlite3
from contextlib import closing

import numpy as np
import pytest
from support import batch, npudbg, sql, write_program

STEPS = 400
BUDGET_BYTES = 12 << 20
TRAINING = f"""
    import json
    import torch
    import torch_npu
    from torch import nn
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(192, 96), nn.GELU(), nn.Dropout(0.1), nn.Linear(96, 10)).npu()
    optimiser = torch.optim.Adam(model.parameters())
    logits = []
    for step in range({STEPS} + 1):
        labels = torch.randint(10, (32,))
        labels[3] = 11 if step == {STEPS} else 0
        y = model(torch.randn(32, 192).npu())
        loss = nn.functional.cross_entropy(y, labels.npu())
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        print(json.dumps(y[0].tolist()))
"""


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A training whose batches alone overrun its budget, and whose last step fails. Also what each step printed."""
    folder = tmp_path_factory.mktemp("trained")
    program = write_program(folder, TRAINING, prelude="")
    trace = folder / "train.db"
    done = npudbg("run", "--max-data", BUDGET_BYTES, "-o", trace, program, status=1)
    return trace, [json.loads(line) for line in done.stdout.splitlines()]


@pytest.fixture
def without_pytorch(tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError('no PyTorch here')")
    return os.environ | {"PYTHONPATH": str(tmp_path)}


def logits_of(trace, step):
    """Return the commands that print the first row of a step's logits."""
    ((task_id,),) = sql(trace, f"SELECT id FROM tasks WHERE op_type = 'aten::_log_softmax' LIMIT 1 OFFSET {step}")
    return f"goto {task_id}", "print in0[0]"


def shown(trace, commands, environment):
    options = [word for command in commands for word in ("-ex", command)]
    return npudbg("open", "--batch", *options, trace, env=environment).stdout


def test_early_middle_and_last_steps_show_the_values_that_the_program_saw(trained):
    trace, printed = trained
    steps = [0, 37, 150, STEPS - 12, STEPS - 1]
    replies = batch(trace, *(command for step in steps for command in logits_of(trace, step)))
    assert [reply["values"] for reply in replies[1::2]] == [printed[step] for step in steps]


def test_the_data_stays_within_the_budget_because_old_checkpoints_are_thinned_out(trained):
    trace, _ = trained
    assert sql(trace, "SELECT value FROM meta WHERE key = 'data_budget'") == [("exceeded",)]
    ((stored_bytes,),) = sql(trace, "SELECT sum(length(data)) FROM _blob")
    assert stored_bytes < BUDGET_BYTES * 1.01
    ((kept, taken),) = sql(trace, "SELECT count(*), max(number) FROM _checkpoint")
    assert 1 < kept < taken
    assert sql(trace, "SELECT * FROM _page WHERE blob_id NOT IN (SELECT id FROM _blob)") == []


def test_the_fault_and_the_last_step_need_no_pytorch_and_earlier_steps_say_that_they_do(trained, without_pytorch):
    trace, printed = trained
    dump = npudbg("dump", trace, status=None, env=without_pytorch).stdout
    assert "in1[3] = 11" in dump
    assert "not recorded" not in dump
    last = shown(trace, logits_of(trace, STEPS - 1), without_pytorch)
    assert f"{printed[-1][0]:.3f}"[:-1] in last
    assert "needs PyTorch" in shown(trace, logits_of(trace, 37), without_pytorch)


@pytest.mark.slow
def test_a_replay_fails_in_the_same_way_with_pytorch_and_without(trained, without_pytorch):
    trace, _ = trained
    with_it = json.loads(npudbg("replay", "--json", trace).stdout)
    assert (with_it["identical"], with_it["codes"]) == (True, [507035])
    without = npudbg("replay", trace, env=without_pytorch, status=None).stdout
    assert "507035" in without
    assert "needs PyTorch" in without


def test_a_trace_cannot_name_an_operator_that_does_more_than_compute(trained, tmp_path):
    trace = shutil.copy(trained[0], tmp_path / "changed.db")
    commands = logits_of(trace, 37)
    with closing(sqlite3.connect(trace)) as db, db:
        db.execute("UPDATE _foreign SET call = replace(call, 'aten::addmm', 'aten::from_file')")
    options = [word for command in commands for word in ("-ex", command)]
    assert "aten::from_file, which is not among" in npudbg("open", "--batch", *options, trace, status=2).stderr


def test_another_schedule_gives_a_race_other_values(tmp_path):
    program = write_program(
        tmp_path,
        """
        import torch
        import torch_npu
        x = torch.zeros(64, device="npu")
        side = torch.npu.Stream()
        torch.npu.synchronize()
        x.fill_(1)
        with torch.npu.stream(side):
            print(x.sum().item())
        """,
        prelude="",
    )
    recorded = float(npudbg("run", "-o", "race.db", program).stdout)
    for seed in range(1, 12):
        replay = npudbg("replay", "--json", "--seed", seed, "-o", f"{seed}.db", "race.db", status=None)
        if not json.loads(replay.stdout)["identical"]:
            break
    _, _, total = batch(f"{seed}.db", "break op sum", "continue", "print out0")
    assert np.asarray(total["values"]) == 64 - recorded


def test_operators_of_libraries_still_run_when_the_program_ends_without_a_wait(tmp_path):
    program = """
        import torch
        import torch_npu
        x = torch.ones(4, 32).npu()
        torch_npu.npu_rms_norm(x, x[0])
    """
    npudbg("run", "-o", "t.db", write_program(tmp_path, program, prelude=""))
    assert sql("t.db", "SELECT status FROM tasks WHERE op_type = 'npu::npu_rms_norm'") == [("ok",)]
