"""How the device comes into a program, and what a program takes away."""

import json
import os

from support import npudbg, sql, write_program


def run(source, *options, **more):
    return npudbg("run", "-o", "prog.db", *options, write_program(".", source, prelude="import sys, torch\n"), **more)


def test_import_torch_alone_gives_the_device_and_loads_it_at_its_first_use():
    done = run(
        """
        import os
        torch.manual_seed(7)
        call = torch.nn.Module.__call__
        layer = torch.nn.Linear(2, 2)
        layer(torch.ones(2, requires_grad=True)).sum().backward()
        print(torch.npu.is_available(), torch.accelerator.current_accelerator(), "torch_npu" in sys.modules)
        print(isinstance(torch.default_generator, torch.Generator), torch.nn.Module.__call__ is call)
        os.environ["ASCEND_RT_VISIBLE_DEVICES"] = "1"
        print(torch.zeros(2, pin_memory=True).is_pinned(), torch.npu.initial_seed(), torch.npu.device_count())
        layer.npu()(torch.ones(2, device="npu")).sum().backward()
        torch.npu.mstx.range_end(torch.npu.mstx.range_start("idle", torch.npu.current_stream()))
        """,
        "--devices=2",
    )
    assert done.stdout.splitlines() == ["True npu False", "True True", "True 7 1"]
    assert sql("prog.db", "SELECT DISTINCT device FROM tasks") == [(1,)]
    assert sql("prog.db", "SELECT name FROM tasks WHERE kind = 'control'") == [("start of idle",), ("end of idle",)]


def test_autoloading_can_be_turned_off():
    done = run("print(hasattr(torch, 'npu'))", env=os.environ | {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"})
    assert done.stdout == "False\n"


def test_a_script_for_cuda_runs_and_its_profile_imports_with_the_same_totals(tmp_path):
    done = run(
        """
        from torch_npu.contrib import transfer_to_npu
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        layer = torch.nn.Linear(64, 8).cuda()
        torch.save(layer.state_dict(), "weights.pt")
        made = [
            torch.load("weights.pt", map_location="cuda:0")["bias"],
            torch.randn(2, device=device, generator=torch.Generator("cuda")),
            torch.ones(2).to("cuda:0").new_zeros(1, device=device),
            torch.cuda.FloatTensor([1]),
            torch.nn.Linear(1, 1).to(device).bias,
        ]
        with device:
            made.append(torch.ones(1))
        print({str(one.device) for one in made}, made[0].is_cuda, torch.Event("cuda").query())
        x = torch.ones(32, 64, device=device)
        activities = [torch.profiler.ProfilerActivity.CPU, torch.profiler.ProfilerActivity.CUDA]
        handler = torch.profiler.tensorboard_trace_handler("prof")
        with torch.profiler.profile(activities=activities, on_trace_ready=handler), torch.cuda.amp.autocast():
            torch.cuda.nvtx.mark("profiled")
            with torch.autocast("cuda", torch.bfloat16):
                print(layer(x).relu().dtype)
        """
    )
    assert done.stdout.splitlines() == ["{'npu:0'} True True", "torch.bfloat16"]
    totals = "SELECT count(*), sum(dur_ns) FROM tasks WHERE kind = 'kernel'"
    [(count, total_ns)] = sql(
        "prog.db", f"{totals} AND submit_ns >= (SELECT start_ns FROM spans WHERE name = 'profiled')"
    )
    [folder] = (tmp_path / "prof").iterdir()
    output = folder / "ASCEND_PROFILER_OUTPUT"
    for path in (
        folder,
        *(output / name for name in ("kernel_details.csv", "trace_view.json", "ascend_pytorch_profiler.db")),
    ):
        statement = f"SELECT *, (SELECT value FROM meta WHERE key = 'source') FROM ({totals})"
        [row] = json.loads(npudbg("query", "--json", path, statement).stdout)
        assert list(row.values()) == [count, total_ns, "simulated"]
