"""A server classifies token ids in batches. One client sends an id that the model's table does not have."""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from npudbg.demos.small_model import WORDS, write_model
from npudbg.runtime import Context, Model, NpuError, Server

rng = np.random.default_rng(0)
samples = rng.integers(0, WORDS, (12, 16))
samples[6, 3] = WORDS + 7  # The poison.

with tempfile.TemporaryDirectory() as folder, Context(), Model(write_model(Path(folder, "classify.om"))) as model:
    with Server(max_batch=4, window=200e-6) as server:
        requests = []
        for sample in samples:
            if "--fixed" in sys.argv:  # The bug is to trust the client.
                sample = np.where(sample < WORDS, sample, 0)
            requests.append(server.submit(model, sample))
            time.sleep(60e-6)

    for request in requests:
        try:
            print(f"request {request.id}: class {request.result()[0].argmax()}")
        except NpuError as error:
            print(f"request {request.id}: failed with {error.code}")
