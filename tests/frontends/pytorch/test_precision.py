from support import npudbg, write_program

from npudbg.analysis.precision import report
from npudbg.analysis.precision.comparison import compare_values
from npudbg.trace.reader import Trace

PROGRAM = """
import sys
import torch
import torch_npu
from torch import nn

class Variance(nn.Module):
    def forward(self, x):
        return x * torch.rsqrt((x * x).mean(-1, keepdim=True))

class Shift(nn.Module):
    def __init__(self, by):
        super().__init__()
        self.by = by

    def forward(self, x):
        return x + self.by

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(16, 16)
        self.up = Shift(2000)
        self.down = Shift(-2000)
        self.norm = Variance()
        self.last = nn.Linear(16, 4)

    def forward(self, x):
        x = self.first(x)
        return self.last(self.norm(x)).relu(), self.down(self.up(x))

torch.manual_seed(0)
net = Net().npu()
x = torch.randn(8, 16).npu()
for scale in (1, 2000):
    with torch.autocast("npu", torch.float16, enabled=sys.argv[1] == "half"):
        outputs = net(x * scale)
    outputs[0].float().sum().backward()
torch.npu.synchronize()
"""


def test_modules_are_compared_across_autocast(tmp_path):
    program = write_program(tmp_path, PROGRAM, prelude="")
    for kind in ("wide", "half"):
        npudbg("run", "-o", f"{kind}.db", program, kind)
    with Trace(tmp_path / "wide.db") as wide, Trace(tmp_path / "half.db") as half:
        cancelled = report.as_json(compare_values(wide, half))
        overflowed = report.as_json(compare_values(wide, half, 0.5))
    names = [node["name"] for node in cancelled["nodes"]]
    assert names == ["Net.first", "Net.norm", "Net.last", "Net", "Net.up", "Net.down"]
    assert cancelled["first_diverging"] == "Net.down"
    assert [cancelled["cause"][key] for key in ("kind", "is_tested", "made_by")] == ["magnified", True, "Net.up"]
    assert overflowed["first_diverging"] == "Net.norm"
    assert [overflowed["cause"][key] for key in ("kind", "is_tested")] == ["made", True]
    assert "autocast" in overflowed["cause"]["advice"]
