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


@pytest.mark.parametrize("fetch", [minilm, resnet18])
def test_a_real_model_in_float16_stays_near_and_no_node_diverges(fetch, tmp_path):
    source, feeds = fetch(tmp_path)
    traces = []
    for mode in ("must_keep_origin_dtype", "force_fp16"):
        npudbg("compile", source, "-o", f"{mode}.om", shapes_option(feeds), f"--precision_mode={mode}")
        (got,), trace, _ = recorded(tmp_path, f"{mode}.om", feeds)
        traces.append(trace.rename(f"{mode}.db"))
    found = json.loads(npudbg("diff", "--values", "--json", *traces).stdout)
    error = np.abs(got - truth(source, **feeds)[0]).max()
    print(f"{fetch.__name__}: largest difference {error:.1e} in float16, over {len(found['nodes'])} nodes")
    assert error < 0.1
    assert found["nodes"][-1]["max_abs_error"] == pytest.approx(error, abs=1e-3)
    assert found["only_in_a"] == found["only_in_b"] == []
