"""Two independent chains of kernels on the two dies of a package. With --fixed they are placed by affinity."""

import sys

import numpy as np

from npudbg.runtime import AffinityContext

with AffinityContext("adaptive" if "--fixed" in sys.argv else "off") as context:
    chains = [context.put(np.full((2048, 2048), value, np.float32), device=die) for die, value in enumerate((1, 2))]
    for die, x in enumerate(chains):
        for _ in range(4):
            chains[die] = context.launch("Add", chains[die], x)
    print("sums:", [float(chain.numpy()[0, 0]) for chain in chains])
