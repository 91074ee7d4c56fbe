import numpy as np
import pytest
from support import sql

from npudbg import runtime
from npudbg.runtime import Buffer, Context, Event, Notify, NpuError, Stream, Tensor


def test_a_two_stream_pipeline(tmp_path):
    x = np.arange(12, dtype=np.float32).reshape(3, 4)
    with runtime.simulate("910B4", trace=tmp_path / "t.db"), Context(), Stream() as one, Stream(3) as two:
        start, done, notify, pinned = Event(), Event(), Notify(), Buffer(12, pinned=True)
        one.record(start)
        with runtime.span("model"):
            a = Tensor.from_numpy(x)
            sums = one.launch("ReduceSum", one.launch("MatMul", a, a, transpose_x2=True), [1])
        one.record(notify)
        two.wait(notify)
        two.copy(pinned, sums)
        two.record(done)
        assert not done.is_complete() and not pinned.view().any()
        done.synchronize()
        assert (pinned.view(np.float32) == (x @ x.T).sum(1)).all() and start.elapsed_ms(done) > 0
    assert sql(tmp_path / "t.db", "SELECT DISTINCT file FROM tasks") == [(__file__,)]
    freed = "SELECT free_ns NOT NULL FROM allocations WHERE device = 0 AND purpose = 'buffer'"
    assert sql(tmp_path / "t.db", freed) == [(1,)] * 3


def test_failures_are_exceptions_and_closing_a_stream_raises_its_fault():
    with runtime.simulate(hbm_bytes=1 << 22), Context():
        with pytest.raises(NpuError, match="out of memory") as caught:
            Buffer(1 << 23)
        assert caught.value.code == 207001
        with pytest.raises(NpuError, match=r"in1\[0\] = 9") as caught, Stream() as stream:
            stream.launch("Gather", Tensor.from_numpy(np.ones(3, np.float32)), Tensor.from_numpy([9]))
        assert caught.value.code == 507035
        stream.close()
        with pytest.raises(NpuError, match="destroyed"):
            stream.synchronize()
