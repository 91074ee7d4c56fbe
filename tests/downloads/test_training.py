"""Real libraries train on the npu, alone and on two ranks, to the weights that they reach on the CPU."""

import importlib.util
import subprocess
import sys
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from rank_programs import torchrun
from safetensors.numpy import load_file
from support import NPUDBG, sql

CLIENTS = Path(__file__).with_name("clients")
TORCHRUN = torchrun(2)
ACCELERATE = ("--devices=2", "accelerate", "launch", "--multi_gpu", "--num_processes=2", "--main_process_ip=127.0.0.1")


def weights_from(folder, *command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    [path] = Path(folder, "final").glob("*.safetensors")
    return load_file(path)


@pytest.fixture(scope="module")
def on_cpu(tmp_path_factory):
    @cache
    def weights_of(program):
        folder = tmp_path_factory.mktemp("cpu")
        return weights_from(folder, sys.executable, CLIENTS / program, "cpu", folder)

    return weights_of


@pytest.mark.parametrize(
    ("program", "launcher", "more"),
    [
        pytest.param("trainer.py", (), (), id="trainer"),
        pytest.param("trainer.py", TORCHRUN, (), id="trainer-ddp"),
        pytest.param("trainer.py", TORCHRUN, ("fsdp",), id="trainer-fsdp"),
        pytest.param("lora.py", (), (), id="lora"),
        pytest.param("lora.py", ACCELERATE, (), id="lora-accelerate-launch"),
    ],
)
def test_the_weights_are_the_cpus_and_nothing_is_found(on_cpu, program, launcher, more):
    found = weights_from("out", NPUDBG, "run", "-o", "job.db", *launcher, CLIENTS / program, "npu", "out", *more)
    wanted = on_cpu(program)
    assert found.keys() == wanted.keys()
    for name in wanted:
        np.testing.assert_allclose(found[name], wanted[name], rtol=1e-4, atol=2e-5, err_msg=name)
    assert sql("job.db", "SELECT message FROM findings WHERE severity = 'error'") == []


@pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="pip install deepspeed")
def test_deepspeeds_three_stages_agree_with_the_cpu():
    done = subprocess.run(
        [NPUDBG, "run", "-o", "job.db", *TORCHRUN, CLIENTS / "zero.py"], capture_output=True, text=True
    )
    assert done.stdout.count(" agrees ") == 6, done.stdout + done.stderr
    assert sql("job.db", "SELECT message FROM findings WHERE severity = 'error'") == []
