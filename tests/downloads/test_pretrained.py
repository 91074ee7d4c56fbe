import json

import numpy as np
import pytest
from downloads.pretrained import minilm, resnet18, shapes_option
from onnx_models import recorded, truth
from support import batch, npudbg, sql


@pytest.mark.parametrize("fetch", [minilm, resnet18])
def test_a_real_model_matches_onnxruntime_and_its_trace_replays_and_steps(fetch, tmp_path):
    source, feeds = fetch(tmp_path)
    npudbg("compile", source, "-o", "model.om", shapes_option(feeds))
    (got,), trace, _ = recorded(tmp_path, "model.om", feeds, repeats=3)
    error = np.abs(got - truth(source, **feeds)[0]).max()
    print(f"{fetch.__name__}: largest difference {error:.1e}")
    assert error < 1e-3
    assert sql(trace, "SELECT * FROM findings") == []
    assert trace.stat().st_size < 1.1 * (tmp_path / "model.om").stat().st_size + (8 << 20)
    assert json.loads(npudbg("replay", "--json", trace).stdout)["identical"]
    [(last,)] = sql(trace, "SELECT max(id) FROM tasks WHERE kind = 'kernel'")
    *_, shown = batch(trace, f"goto {last}", "reverse-step", "step", "print out0[0]")
    np.testing.assert_array_equal(np.float32(shown["values"]), got[0])
