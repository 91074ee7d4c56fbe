import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import batch, line_of, npudbg, sql, write_program

HERE = Path(__file__).parent
PRELUDE = "import torch\nfrom torch import Stream, nn\nimport torch_npu\n"


def run(folder, source, *options, status=0, **more):
    program, trace = write_program(folder, source, prelude=PRELUDE), folder / "prog.db"
    return program, trace, npudbg("run", "-o", trace, *options, program, status=status, **more)


def found(trace):
    return json.loads(npudbg("check", "--json", trace, status=None).stdout)["findings"]


def test_the_device_under_the_pytest_plugin():
    options = ["--npudbg", "--npudbg-strict", "--npudbg-devices=2", "--noconftest", "-pno:cacheprovider", "-q"]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", *options, *sorted(HERE.glob("on_device*.py"))], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "skipped" not in done.stdout


def test_a_training_run_can_be_read_stepped_and_replayed(tmp_path):
    program, trace, done = run(
        tmp_path,
        """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.layers = nn.ModuleList([nn.Linear(4, 3)])
            def forward(self, x):
                x = self.layers[0](x)
                return x.masked_fill(x > 99, float("-inf")).softmax(1)
        net = Net().npu()
        for step in range(3):
            with torch.profiler.record_function("step"):
                y = net(torch.ones(2, 4).npu())
                loss = (y - step).log().sum()
                loss.backward()
            torch_npu.npu.mstx.range_end(torch_npu.npu.mstx.range_start("idle"))
        print(y.tolist())
    """,
    )
    backward, forward = line_of(program, "backward"), line_of(program, "self.layers[0](x)")
    assert sql(trace, "SELECT DISTINCT node, line FROM tasks WHERE op_type = 'aten::addmm'") == [
        ("Net.layers.0", forward)
    ]
    assert sql(
        trace,
        """SELECT DISTINCT node, t.line, f.line FROM tasks t JOIN frames f ON f.stack_id = t.forward_stack_id
           WHERE op_type = 'aten::mm' AND f.depth = 0""",
    ) == [("Net.layers.0", backward, forward)]
    assert sql(trace, "SELECT name, count(*) FROM spans GROUP BY 1") == [("idle", 3), ("step", 3)]
    ((first_nan,),) = sql(trace, "SELECT id FROM tasks WHERE op_type = 'aten::log' LIMIT 1 OFFSET 1")
    *_, stop, _, _, _, shown = batch(
        trace, "break nonfinite", "continue", "delete", "break op _softmax", "continue", "print out0"
    )
    assert stop["task_id"] == first_nan
    assert shown["values"] == json.loads(done.stdout)
    assert json.loads(npudbg("replay", "--json", trace).stdout)["identical"]


def test_a_bad_index_fails_at_the_next_sync_and_the_dump_blames_its_line(tmp_path):
    program, trace, done = run(
        tmp_path,
        """
        table = nn.Embedding(10, 4).npu()
        ids = torch.tensor([[1, 12]]).npu()
        y = table(ids) * 2
        print("launched")
        torch.npu.synchronize()
    """,
        status=1,
    )
    assert done.stdout == "launched\n"
    assert "RuntimeError" in done.stderr
    assert "507035" in done.stderr
    dump = npudbg("dump", trace, status=None).stdout
    assert f"prog.py:{line_of(program, 'table(ids)')}" in dump
    assert "in1[0, 1] = 12" in dump
    assert f"prog.py:{line_of(program, 'ids =')}" in dump
    assert json.loads(npudbg("replay", "--json", "--minimize", "-o", "small.db", trace).stdout)["still_fails"]


def test_stream_bugs_are_found_and_their_twins_are_clean(tmp_path):
    program, trace, _ = run(
        tmp_path,
        """
        main, side = torch.npu.current_stream(), Stream(device="npu")  # The class was imported before torch_npu.
        def no_wait(fixed):
            x = torch.ones(64, 64, device="npu")
            if fixed: side.wait_stream(main)
            with torch.npu.stream(side):
                return x, x @ x
        def no_record(fixed):
            x = torch.ones(64, 64, device="npu")
            side.wait_stream(main)
            with torch.npu.stream(side):
                y = x + 1
            if fixed: x.record_stream(side)
            del x
            return y, torch.zeros(64, 64, device="npu")
        def refill(fixed):
            buffer = torch.ones(1 << 18).pin_memory()
            x = buffer.npu(non_blocking=True)
            if fixed: main.synchronize()
            buffer.fill_(2)
        def early_read(fixed):
            y = torch.ones(8, device="npu").to("cpu", non_blocking=True)
            if fixed: main.synchronize()
            return y.sum()
        for case in (no_wait, no_record, refill, early_read):
            kept = case(True); torch.npu.synchronize(); del kept
            kept = case(False); torch.npu.synchronize(); del kept
    """,
    )
    findings = found(trace)
    assert [one["kind"] for one in findings] == ["stream-race", "use-after-free", "host-race", "host-race"]
    assert "wait_stream" in findings[0]["advice"]
    assert "record_stream" in findings[1]["advice"]
    assert f"prog.py:{line_of(program, 'buffer.fill_')}" in findings[2]["summary"]
    lines = {frame["line"] for one in findings for site in one["sites"] for frame in site["stack"]}
    assert line_of(program, "case(False)") in lines
    assert line_of(program, "case(True)") not in lines


@pytest.mark.parametrize("setting", ["max_split_size_mb:64", "expandable_segments:True"])
def test_out_of_memory_and_the_snapshot_agree_with_the_trace(tmp_path, setting):
    _, trace, done = run(
        tmp_path,
        """
        torch.npu.memory._record_memory_history()
        def mib(count): return torch.empty(count << 20, dtype=torch.uint8, device="npu")
        mib(60); kept = [mib(30), mib(1), torch.ones(3).npu()]
        try: mib(200)
        except torch.OutOfMemoryError as error: print(error)
        torch.npu.memory._dump_snapshot("snapshot.pickle")
    """,
        "--hbm",
        "128MiB",
        env=os.environ | {"PYTORCH_NPU_ALLOC_CONF": setting},
    )
    assert done.stdout.startswith(
        "NPU out of memory. Tried to allocate 202.00 MiB (NPU 0; 128.00 MiB total capacity; 31.00"
    )
    own, dumped = (json.loads(npudbg("memory", "--json", x, status=None).stdout) for x in (trace, "snapshot.pickle"))
    assert dumped["source"] == "simulated"
    for key in ("peak_allocated_bytes", "peak_reserved_bytes"):
        assert own[key] == dumped[key] > 60 << 20
    assert sql(trace, "SELECT DISTINCT pool LIKE 'expandable%' FROM allocations") == [("True" in setting,)]


@pytest.mark.slow
def test_a_7b_decoder_takes_a_step_without_values(tmp_path):
    done = npudbg("run", "--timing-only", "-o", "big.db", HERE / "decoder.py", 32)
    parameters, peak_bytes, _, loss = map(int, done.stdout.split())
    assert parameters > 6.7e9
    assert 8 * parameters < peak_bytes < 9 * parameters
    assert loss == 0
    assert "no values are computed" in done.stderr
    assert found("big.db") == []
    assert (tmp_path / "big.db").stat().st_size < 20 << 20
