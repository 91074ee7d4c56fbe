"""The benchmarks of torch.distributed."""

import os
import sys
from pathlib import Path
from time import monotonic

from measuring import usage_of

HERE = Path(__file__).parent
STEPS = 60


def _job(ranks, device, steps):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc_per_node={ranks}"]
    return [*launcher, HERE / "data_parallel.py", device, str(steps)]


def _run(folder):
    return [sys.executable, "-m", "npudbg", "run", "--force", "-o", folder / "job.db"]


def _step_ms(command_for):
    """What a longer run takes more leaves the start out."""
    longer, shorter = (usage_of(command_for(steps))[0] for steps in (STEPS + 2, 2))
    return (longer - shorter) / STEPS * 1000


def ddp(folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    own = _step_ms(lambda steps: [*_run(folder), "--devices=2", *_job(2, "npu", steps)])
    peer = _step_ms(lambda steps: [sys.executable, *_job(2, "cpu", steps)])
    print(f"a DDP step of two ranks: {own:.0f} ms of CPU on hccl, {peer:.0f} ms on gloo, {own / peer:.1f}×")


def eight_ranks(folder):
    start_s = monotonic()
    seconds, megabytes = usage_of([*_run(folder), "--devices=8", *_job(8, "npu", 20)])
    wall_s = monotonic() - start_s
    print(
        f"eight ranks, 20 DDP steps: {wall_s:.0f} s of wall time, {seconds:.0f} s of CPU, at most {megabytes} MB each"
    )


def modelled_ranks(folder):
    seconds, megabytes = usage_of([*_run(folder), "--timing-only", "--ranks=64", HERE / "sharded_decoder.py", "80"])
    print(f"an FSDP step of a 70B decoder with --ranks 64: {seconds:.0f} s, {megabytes} MB")
