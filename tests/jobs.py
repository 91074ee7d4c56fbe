"""Jobs of several ranks that start quickly: a shell is their launcher, and a file their store."""

import json
import os
import sys
import textwrap
from pathlib import Path

from support import npudbg, sql

LAUNCHER = """\
ranks=$1; shift
for rank in $(seq $((ranks - 1)) -1 0); do
    RANK=$rank WORLD_SIZE=$ranks "$PYTHON" "$@" &
    pids="$pids $!"
done
status=0
for pid in $pids; do wait $pid || status=1; done
exit $status
"""

RANK_PRELUDE = """\
import os, random, signal, sys, threading, time
import numpy as np
from npudbg import hccl
from npudbg.runtime import Context, Stream, Tensor
rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
time.sleep(random.random() * float(os.environ.get("JITTER", 0)))
context = Context(rank)
if rank == 0:
    root_info = hccl.get_root_info()
    for other in range(1, size):
        with open(f"{sys.argv[1]}/{other}", "w") as pipe:
            pipe.write(str(root_info))
else:
    root_info = int(open(f"{sys.argv[1]}/{rank}").read())
comm = hccl.comm_init_root_info(size, root_info, rank)
stream = Stream()
x = Tensor.from_numpy(np.full(256, rank + 1, np.float32))
def all_reduce():
    hccl.all_reduce(x, x, 256, np.float32, "sum", comm, stream)
"""

TRAINING = """
for step in range(5):
    stream.launch("Add", x, x, out=x)
    all_reduce()
    stream.synchronize()
    print(f"rank {rank} step {step}")
print("result", x.numpy()[0])
context.close()
"""


def job(folder, source, ranks=2):
    """Write a job whose ranks run the source after RANK_PRELUDE. Return the words that follow `npudbg run`."""
    folder = Path(folder)
    (folder / "rank.py").write_text(RANK_PRELUDE + textwrap.dedent(source).lstrip("\n"))
    (folder / "launch.sh").write_text(LAUNCHER.replace("$PYTHON", sys.executable))
    for rank in range(1, ranks):
        if not (folder / str(rank)).exists():
            os.mkfifo(folder / str(rank))
    return ["--devices", ranks, folder / "launch.sh", ranks, folder / "rank.py", folder]


def as_client(folder):
    """Return a script that runs Python in a process of its own, which makes that a client."""
    path = Path(folder, "client.sh")
    path.write_text(f'"{sys.executable}" "$@"\nexit $?\n')
    return path


def as_json(command, *arguments, status=0, **options):
    return json.loads(npudbg(command, "--json", *arguments, status=status, **options).stdout)


def errors_of(result):
    return [found for found in result["findings"] if found["severity"] == "error"]


def endings(trace):
    return dict(sql(trace, "SELECT rank, ending FROM processes WHERE rank NOT NULL"))
