"""Damaged sources, settings, pictures, logs and profiles give a result or one message, and never another exception."""

import json
import random
from contextlib import suppress
from pathlib import Path

import pytest
from corpus import imported
from formats import job_logs, job_profiles
from model_calls import convert
from mutations import damaged
from onnx_models import Net
from pictures import Dvpp, saved, scene
from support import DEPTH, ROOT

from npudbg.analysis import dump_text, dumps
from npudbg.analysis.memory.report import report as memory_report
from npudbg.analysis.profile import report
from npudbg.analysis.profile.profiler import profile_of
from npudbg.errors import NpudbgError
from npudbg.frontends.native.ascendc.rewriting import rewrite

SYNTAX = [b"<<<", b">>>", b"(", b")", b"{", b"}", b";", b",", b'"', b"'", b"=", b"[", b"&", b" __npudbg_global__ ", b""]


@pytest.mark.parametrize("name", ["launches.asc", "tutorial.asc"])
def test_the_rewriter_leaves_broken_kernels_to_the_compiler(name):
    source = (ROOT / "tests/programs/ascendc" / name).read_bytes().replace(b"__global__", b"__npudbg_global__")
    places = [at for at in range(len(source)) if source.startswith((b"<<<", b"__npudbg_global__"), at)]
    rng = random.Random(name)
    with_entries = 0
    for _ in range(1500 * DEPTH):
        start = rng.choice(places)
        part = damaged(source[start : start + rng.choice((20, 90, 900))], rng, SYNTAX)
        text, entries = rewrite((b'# 1 "a.asc"\n' + part).decode("latin-1"))
        assert all(entry.launcher.split("(")[0].split()[-1] in text for entry in entries)
        with_entries += bool(entries)
    assert with_entries > 10


AIPP = b"""aipp_op {
  aipp_mode: static  input_format: YUV420SP_U8  src_image_size_w: 16  src_image_size_h: 10
  crop: true  load_start_pos_w: 4  load_start_pos_h: 2  crop_size_w: 6  crop_size_h: 4
  padding: true  left_padding_size: 2  bottom_padding_size: 2
  csc_switch: true  matrix_r0c0: 256  input_bias_1: 128  mean_chn_0: 104  var_reci_chn_0: 0.0171
}"""


def test_a_damaged_aipp_file_compiles_or_names_its_line():
    net = Net(x=("float32", (1, 3, 6, 8)))
    source = net.save(Path("m.onnx"), net.Identity("x"))
    rng = random.Random(0)
    outcomes = set()
    for _ in range(400 * DEPTH):
        Path("a.cfg").write_bytes(damaged(AIPP, rng, [b"0", b"1", b" ", b"\n", b"}", b"e99", b"."]))
        try:
            convert(f"--model={source}", "--output=m", "--insert_op_conf=a.cfg")
            outcomes.add("compiled")
        except NpudbgError as error:
            assert "a.cfg" in str(error)
            outcomes.add("refused")
    assert outcomes == {"compiled", "refused"}


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_a_damaged_picture_is_decoded_or_gives_a_code(boot, kind):
    dvpp = Dvpp(boot("Ascend310P3"))
    whole = saved(scene(48, 40), kind)
    rng = random.Random(kind)
    codes = set()
    for _ in range(150 * DEPTH):
        cut = rng.choice((40, 700, len(whole)))
        data = damaged(whole[:cut], rng, [b"\xff", b"\0"]) + whole[cut:]
        dvpp.decode(data, size=1 << 16, **({"format": 12, "kind": "png"} if kind == "PNG" else {}))
        codes.add(dvpp.sync())
    assert 507018 in codes
    assert codes <= {0, 507018}


def write_logs(folder):
    texts = [job_logs.out_of_memory(2), job_logs.notify_timeout(0, 2), job_logs.watchdog(1)]
    (folder / "console.log").write_text("".join(texts) + job_logs.plog("bind port [60000] failed, errno:98"))


def write_recorder_dumps(folder):
    for rank in range(2):
        calls = [("0", "hccl:all_reduce", [4 + rank], True), ("0", "hccl:all_gather", [8], False)]
        (folder / f"hccl_trace_rank_{rank}").write_bytes(job_logs.recorder_dump(calls, {"0": [0, 1, 2]}))


def write_memscope(folder):
    header = "Event,Event Type,Name,Timestamp(ns),Device Id,Ptr,Attr,Call Stack(Python)\n"
    events = [("MALLOC", 10, 0x1000), ("MALLOC", 20, 0x3000), ("FREE", 30, 0x1000)]
    rows = [f'{event},PTA,N/A,{time},1,{at:#x},"{{size:4096,total:8192}}",a.py(2): f\n' for event, time, at in events]
    (folder / "memscope_dump_1.csv").write_text(header + "".join(rows))


def write_cluster_table(folder):
    header = "Step,Type,Index,Computing,Communication(Not Overlapped),Overlapped,Communication,Free,Stage\n"
    rows = [f"7,rank,{rank},{40 + rank * 9},{60 - rank * 9},0,{60 - rank * 9},10,110\n" for rank in range(4)]
    (folder / "cluster_step_trace_time.csv").write_text(header + "".join(rows))


def write_timeline(folder):
    (folder / "trace_view.json").write_text(job_profiles.timeline_with_waits(0, {1: 2, 2: 900}))


FOLDERS = {
    "logs": write_logs,
    "flight recorder": write_recorder_dumps,
    "memscope": write_memscope,
    "cluster": write_cluster_table,
    "ranks": lambda folder: job_profiles.write_job(folder, 2, steps=2),
    "waits": write_timeline,
    "blocks": lambda folder: job_profiles.write_op_folder(folder / "OPPROF_1"),
}


def look_at(trace):
    dump_text.all_as_text(dumps.dumps(trace, 9), False)
    profile = profile_of(trace)
    json.dumps(report.as_json(trace, profile, profile.groups["type"], 9))
    memory_report(trace)


@pytest.mark.parametrize("kind", FOLDERS)
def test_a_folder_with_a_damaged_file_gives_a_trace_or_a_message(kind):
    folder = Path("input")
    folder.mkdir()
    FOLDERS[kind](folder)
    files = {path: path.read_bytes() for path in sorted(folder.rglob("*")) if path.is_file()}
    rng = random.Random(kind)
    opened = 0
    for _ in range(40 * DEPTH):
        path = rng.choice(list(files))
        path.write_bytes(damaged(files[path], rng, [b"0", b"1e308", b"nan", b"null", b"[]", b","]))
        with suppress(NpudbgError), imported(folder) as trace:
            try:
                look_at(trace)
            finally:
                trace.path.unlink()
            opened += 1
        path.write_bytes(files[path])
    assert opened > 0
