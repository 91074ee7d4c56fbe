"""Benchmarks, each beside its peer in the same run. `python tests/bench/run.py [NAME...]`"""

import sys
import tempfile
from pathlib import Path

import features
import scale

sys.path.insert(0, str(Path(__file__).parent.parent))
USUAL = "launches report interface checks reverse_step live_step allocators memory imports kernels ranks pytorch"

with tempfile.TemporaryDirectory() as scratch:
    for name in sys.argv[1:] or USUAL.split():
        (getattr(scale, name, None) or getattr(features, name))(Path(scratch))
