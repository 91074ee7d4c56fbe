"""Benchmarks, each beside its peer in the same run. `python tests/bench/run.py [NAME...]`"""

import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

import features
import from_c
import scale

USUAL = "launches report interface checks reverse_step live_step allocators memory imports kernels ranks pytorch native"

with tempfile.TemporaryDirectory() as scratch:
    for name in sys.argv[1:] or USUAL.split():
        next(getattr(module, name) for module in (scale, features, from_c) if hasattr(module, name))(Path(scratch))
