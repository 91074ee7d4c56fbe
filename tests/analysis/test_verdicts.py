"""Out-of-memory verdicts, for recorded runs, snapshots and pasted messages."""

import importlib.util
import json
import pickle
import subprocess
import textwrap
from itertools import accumulate
from pathlib import Path

import pytest
from corpus import content, file_of, needs_corpus
from support import NPUDBG, ROOT, npudbg, ok

from npudbg.analysis import dumps, findings
from npudbg.analysis.memory.report import report
from npudbg.cli.inputs import open_trace
from npudbg.diagnosis.verdicts import Figures, judge
from npudbg.trace.reader import Trace

MIB = 1 << 20
GIB = 1 << 30
PROGRAMS = ROOT / "tests/programs/out_of_memory.py"


@pytest.mark.parametrize(
    ("figures", "verdict"),
    [
        (Figures(1, 1000, external=0, allocated=990, in_pieces=10), "capacity"),
        (Figures(1, 1000, external=49, allocated=902, in_pieces=49), "capacity"),
        (Figures(1, 1000, external=0, allocated=950, in_pieces=50), "fragmentation"),
        (Figures(1, 1000, external=50, allocated=940, in_pieces=10), "external"),
        (Figures(1, 1000, external=100, allocated=800, in_pieces=100, leaked=101), "leak"),
        (Figures(1, 1000, external=100, allocated=700, in_pieces=200, leaked=150), "fragmentation"),
        (Figures(1, 1000, external=0, allocated=1000, in_pieces=0, leaked=49), "capacity"),
        (Figures(250, 1000, external=100, allocated=700, in_pieces=200), "external"),
        (Figures(301, 1000, external=100, allocated=700, in_pieces=200), "capacity"),
        (Figures(50, 1000, external=300, allocated=500, in_pieces=0, allowed=500), "capacity"),
        (Figures(50, 1000, external=0, allocated=500, in_pieces=0, leaked=400, allowed=500), "leak"),
        (Figures(50, 1000, external=600, allocated=400, in_pieces=0, allowed=500), "external"),
        (Figures(150, 1000, external=600, allocated=400, in_pieces=0, allowed=500), "capacity"),
    ],
)
def test_the_verdict_is_the_largest_part_that_is_a_real_share_and_enough(figures, verdict):
    assert judge(figures).verdict == verdict


def message(requested, allocated, free, reserved, allowed=""):
    return (
        f"RuntimeError: NPU out of memory. Tried to allocate {requested} (NPU 5; 29.50 GiB total capacity; "
        f"{allocated} GiB already allocated; {allocated} GiB current active; {free} free; {allowed}"
        f"{reserved} GiB reserved in total by PyTorch) If reserved memory is >> allocated memory try something."
    )


def pasted(text):
    Path("console.log").write_text(text + "\n")
    with open_trace(Path("console.log")) as trace:
        (dump,) = dumps.dumps(trace, 5)
        assert report(trace)["ooms"] == [dump["out_of_memory"]]
    return dump


@pytest.mark.parametrize("width", [1000, 80, 61])
@pytest.mark.parametrize(
    ("text", "verdict"),
    [
        (message("20.00 MiB", "28.41", "3.52 MiB", "28.72"), "capacity"),
        (message("2.00 MiB", "4.10", "1.09 MiB", "4.35"), "external"),
        (message("1.50 GiB", "22.00", "512 bytes", "28.60"), "fragmentation"),
        (message("12.00 GiB", "22.00", "300.00 MiB", "28.60"), "capacity"),
        (
            "torch.OutOfMemoryError: NPU out of memory. Tried to allocate 1.00 GiB. NPU 5 has a total capacity of "
            "29.50 GiB of which 10.00 MiB is free. Of the allocated memory 20.00 GiB is allocated by PyTorch, and "
            "9.00 GiB is reserved by PyTorch but unallocated.",
            "fragmentation",
        ),
    ],
)
def test_a_pasted_message_gets_its_verdict_however_it_is_wrapped(text, verdict, width):
    dump = pasted("\n".join(textwrap.wrap(text, width)))
    assert dump["out_of_memory"]["verdict"] == verdict
    assert dump["message"].endswith(verdict)
    assert dump["device"] == 5
    assert "expandable_segments" not in dump["out_of_memory"]["advice"]


def test_a_message_shows_its_arithmetic():
    failure = pasted(message("2.00 MiB", "4.10", "1.00 GiB", "4.35"))["out_of_memory"]
    assert failure["arithmetic"].startswith("29.5 GiB − 24.15 GiB held by others − 4.1 GiB allocated = 1.25 GiB free")
    assert failure["external_bytes"] == pytest.approx(24.15 * GIB)


def test_a_message_names_the_processs_own_cap():
    dump = pasted(message("1.00 GiB", "11.50", "17.00 GiB", "11.70", allowed="11.80 GiB allowed; "))
    assert dump["message"].endswith("capacity, under the process's own cap of 11.8 GiB")
    assert "set_per_process_memory_fraction): the device has 17 GiB free" in dump["out_of_memory"]["advice"]
    assert "larger device" not in dump["out_of_memory"]["advice"]


def test_messages_with_few_figures_get_no_invented_ones():
    workspace = pasted(
        "NPU out of memory. NPUWorkspaceAllocator tried to allocate 3.00 GiB(NPU 1; 29.50 GiB total capacity; "
        "1.00 GiB free)."
    )["out_of_memory"]
    assert workspace["pool"] == "operator workspace"
    assert workspace["allocated_bytes"] is None
    assert "allocated" not in workspace["arithmetic"]
    assert "TASK_QUEUE_ENABLE=1" in workspace["advice"]
    mindspore = pasted("Device(id:6) memory isn't enough and alloc failed, kernel name: a/Add-op1, alloc size: 4096B.")
    assert mindspore["message"] == "Out of memory for 4 KiB in a/Add-op1"
    assert mindspore["device"] == 6
    assert mindspore["out_of_memory"]["verdict"] is None


def test_a_cut_message_borrows_no_figures_from_the_next():
    whole = message("2.00 MiB", "4.10", "1.09 MiB", "4.35")
    Path("console.log").write_text(f"{whole[:100]}\n{whole}\n")
    with open_trace(Path("console.log")) as trace:
        assert [failure["verdict"] for failure in report(trace)["ooms"]] == [None, "external"]


def test_a_run_under_its_own_cap_names_it_and_its_finding_and_dump_agree(boot):
    card = boot(hbm_bytes=256 * MIB, allocator="caching,memory_fraction=0.25")
    ok(card.rt.malloc(50 * MIB, 0))
    card.rt.malloc(30 * MIB, 0)
    with Trace(card.finish()) as trace:
        (failure,) = report(trace)["ooms"]
        (dump,) = dumps.dumps(trace, 5)
        finding = findings.describe(trace, trace.findings()[0])
    assert failure["cause"] == "capacity, under the process's own cap of 64 MiB"
    assert failure["saved_by"] == []
    assert dump["message"].endswith(failure["cause"])
    assert finding["verdict"] == "capacity"
    assert failure["arithmetic"] in finding["message"]


def snapshot_verdict(steps, requested, device_free):
    """Each step is a stack, outermost frame first, and the MiB that it takes and keeps. A temporary follows each."""
    events = []
    segments = []

    def frames(stack):
        places = [place.split(":") for place in reversed(stack.split())]
        return [{"filename": file, "line": int(line), "name": name} for file, line, name in places]

    for number, (stack, size_mib) in enumerate(steps):
        common = {"stream": 0, "frames": frames(stack), "addr": (number + 1) * GIB, "size": size_mib * MIB}
        scratch = common | {"size": 512, "frames": frames(f"{stack} util.py:1:scratch")}
        events += [common | {"action": "segment_alloc"}]
        events += [scratch | {"action": action} for action in ("alloc", "free_requested", "free_completed")]
        events += [common | {"action": "alloc"}]
        block = {"size": size_mib * MIB, "requested_size": size_mib * MIB, "state": "active_allocated"}
        segment = {"device": 0, "address": common["addr"], "total_size": size_mib * MIB, "segment_type": "large"}
        segments.append(segment | {"stream": 0, "blocks": [block | {"frames": frames(stack)}]})
    failure = {"action": "oom", "size": requested * MIB, "device_free": device_free * MIB}
    events.append(failure | {"stream": 0, "frames": frames(steps[-1][0])})
    Path("snapshot.pickle").write_bytes(pickle.dumps({"segments": segments, "device_traces": [events]}))
    with open_trace(Path("snapshot.pickle")) as trace:
        (oom,) = report(trace)["ooms"]
    return oom


CALL = "train.py:9:main torch/nn/modules/module.py:1:_call_impl"
LAYER = "torch/nn/modules/module.py:1:_call_impl net.py:5:forward"


def test_a_snapshot_blames_a_leak_on_the_line_that_calls_the_model():
    one_step = [f"{CALL} net.py:20:forward", *[f"{CALL} net.py:21:forward {LAYER}"] * 3]
    oom = snapshot_verdict([(stack, 20 + 2 * (step % 5)) for step in range(9) for stack in one_step], 20, 4)
    assert oom["verdict"] == "leak"
    assert oom["lines"][0]["site"] == "train.py:9"


@pytest.mark.parametrize("stack", [f"{CALL} net.py:21:forward {LAYER}", "train.py:7:main torch/optim/adam.py:3:step"])
def test_a_snapshots_single_pass_or_optimiser_state_is_no_leak(stack):
    assert snapshot_verdict([(stack, 20)] * 30, 20, 4)["verdict"] == "capacity"


def test_a_snapshot_whose_device_had_room_names_a_cap():
    assert "own cap" in snapshot_verdict([("train.py:3:main", 500)], 100, 2000)["cause"]


@needs_corpus
@pytest.mark.parametrize(("run", "verdict"), [("npu-expandable", "leak"), ("cuda-forward", "capacity")])
def test_a_real_snapshot_that_fails_at_its_peak(run, verdict):
    """The first is of a demonstration of a leak. The second is of one forward pass, which only ever adds memory."""
    snapshot = pickle.loads(content(file_of("memory_snapshot", run)))
    events = max(snapshot["device_traces"], key=len)
    signs = {"alloc": 1, "free_completed": -1}
    held = list(accumulate(signs.get(event["action"], 0) * event.get("size", 0) for event in events))
    peak = held.index(max(held))
    events.insert(peak, events[peak] | {"action": "oom", "device_free": 0})
    Path("snapshot.pickle").write_bytes(pickle.dumps(snapshot))
    with open_trace(Path("snapshot.pickle")) as trace:
        assert [oom["verdict"] for oom in report(trace)["ooms"]] == [verdict]


@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="PyTorch is not installed")
@pytest.mark.slow
def test_pytorch_programs_get_their_verdicts_from_the_run_and_from_its_snapshot():
    command = [NPUDBG, "run", "--timing-only", "--hbm", "256MiB", "--devices", "16", "-o", "run.db", PROGRAMS]
    names = subprocess.run(command, capture_output=True, text=True, timeout=300, check=True).stdout.split()
    source = PROGRAMS.read_text().splitlines()
    for path in ("run.db", "snapshot.pickle"):
        ooms = json.loads(npudbg("memory", path, "--json").stdout)["ooms"]
        verdicts = {names[oom["device"]]: oom["verdict"] for oom in ooms}
        assert verdicts == {name: name.partition("_")[0] for name in names}, path
        for oom in ooms:
            if oom["verdict"] == "leak":
                assert source[oom["lines"][0]["stack"][0]["line"] - 1].endswith("# keeps adding"), path
            assert ("expandable_segments" in oom["advice"]) == (oom["verdict"] == "fragmentation"), path
