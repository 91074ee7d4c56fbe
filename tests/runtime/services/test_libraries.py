import json
import subprocess
from pathlib import Path

import numpy as np
import pytest
from support import batch, npudbg, sql

from npudbg.kernels.registry import OPERATORS
from npudbg.runtime import Context, Library, NpuError, Stream, Tensor

C_SOURCE = """
#include <string.h>
#include "npudbg_kernel.h"
static int32_t scale(npudbg_call *call) {
    if (call->attr_count != 1) { strcpy(call->message, "no factor"); return 1; }
    for (int64_t i = 0; i < call->inputs[0].elements + EXTRA; i++)
        ((float *)call->outputs[0].data)[i] =
            ((float *)call->inputs[0].data)[i % call->inputs[0].elements] * call->attrs[0].number + SHIFT;
    return 0;
}
static const npudbg_kernel all[] = {{"Scale", 1, 1, scale}, {NAME, 1, 1, scale}, {0}};
int32_t npudbg_abi(void) { return VERSION; }
const npudbg_kernel *npudbg_kernels(void) { return all; }
"""
PYTHON_SOURCE = """
def scale(x, out, **attrs):
    if not attrs:
        raise ValueError("no factor")
    out[...] = x * attrs["factor"] + {SHIFT}
NPUDBG_ABI, KERNELS = {VERSION}, {{"Scale": scale, {NAME}: scale}}
"""


@pytest.fixture(params=["so", "py"])
def build(request):
    def built(**changes):
        values, path = (
            {"SHIFT": 0, "EXTRA": 0, "VERSION": 1, "NAME": '"Twin"'} | changes,
            Path(f"kernels.{request.param}"),
        )
        if request.param == "py":
            path.write_text(PYTHON_SOURCE.format(**values))
        else:
            defines = [f"-D{name}={value}" for name, value in values.items()]
            command = ["cc", "-shared", "-fPIC", f"-I{Library.include_dir}", *defines, "-xc", "-", "-o", path]
            subprocess.run(command, input=C_SOURCE, text=True, check=True)
        return path

    return built


def test_a_library_is_replaced_hot_unloads_after_its_kernels_and_is_not_needed_for_replay(card, build):
    x, stream = Tensor.from_numpy(np.float32([1, 2])), Stream()
    with Library(build()) as library:
        card.slow(stream._handle)
        old = stream.launch("Scale", x, factor=3.0)
        library.replace(build(SHIFT=100))
        with pytest.raises(NpuError, match="interface version 2"):
            library.replace(build(VERSION=2))
        new = stream.launch("Scale", x, factor=3.0)
        stream.launch("Twin", x)
        assert not stream.is_idle()
    assert stream.is_idle() and "Scale" not in OPERATORS
    with pytest.raises(NpuError, match="no factor"):
        stream.synchronize()
    assert (old.numpy().tolist(), new.numpy().tolist()) == ([3, 6], [103, 106])
    trace = card.finish()
    build().unlink()
    result = json.loads(npudbg("replay", "--json", trace).stdout)
    assert result["identical"] and result["codes"] == [507035] and not result["outputs_not_compared"]
    [(last,)] = sql(trace, "SELECT max(id) FROM tasks WHERE op_type = 'Scale'")
    assert batch(trace, f"goto {last}", "print out0")[1]["values"] == [103, 106]


def test_references_are_counted_per_context_and_a_bad_library_registers_nothing(card, build):
    with pytest.raises(NpuError, match="operator Add already"):
        Library(build(NAME='"Add"'))
    assert "Scale" not in OPERATORS
    first, second, x = Library(path := build()), Library(path), Tensor.from_numpy(np.float32([1]))
    first.close()
    with Stream() as stream:
        stream.launch("Scale", x, factor=1.0)
    with Context(), Stream() as stream:
        with pytest.raises(NpuError, match="this context has not loaded"):
            stream.launch("Scale", x, factor=1.0)
        Library(path)
        second.close()
        stream.launch("Scale", x, factor=1.0)
    assert "Scale" not in OPERATORS


def test_a_file_that_is_no_library_is_refused(card, build):
    path = build()
    path.write_bytes(path.read_bytes()[: 5000 if path.suffix == ".so" else 60])
    with pytest.raises(NpuError, match="cannot load the library"):
        Library(path)
    subprocess.run(["cc", "-shared", "-xc", "/dev/null", "-o", "empty.so"], check=True)
    with pytest.raises(NpuError, match="lacks the entry point npudbg_abi"):
        Library("empty.so")


@pytest.mark.parametrize("build", ["so"], indirect=True)
def test_a_native_kernel_that_overruns_its_output_is_a_fault(card, build):
    with Library(build(EXTRA=16)), pytest.raises(NpuError, match="64 bytes past the end of out0"), Stream() as stream:
        stream.launch("Scale", Tensor.from_numpy(np.float32([1, 2])), factor=3.0)
