"""Benchmarks, each beside its peer in the same run. `python tests/bench/run.py [NAME...]`"""

import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

import features
import frames
import from_c
import inside_kernels
import jobs_of_ranks
import processes
import real_jobs
import scale
import training

USUAL = "launches afterwards report interface checks reverse_step live_step allocators memory imports kernels"
USUAL += " into ranks pytorch training native aclnn ddp eight_ranks modelled_ranks lone_process round_trip"
USUAL += " far_fault frames many_ranks large_log"
MODULES = (inside_kernels, scale, features, frames, from_c, training, jobs_of_ranks, processes, real_jobs)

with tempfile.TemporaryDirectory() as scratch:
    for name in sys.argv[1:] or USUAL.split():
        next(getattr(module, name) for module in MODULES if hasattr(module, name))(Path(scratch))
