"""A PyTorch extension launches an Ascend C kernel. PyTorch's headers make it too slow to build for the usual tests."""

from importlib.util import find_spec
from pathlib import Path

from kernel_programs import in_toolkit
from native_programs import PROGRAMS, assert_clean

USER = """
import torch, torch_npu
torch.ops.load_library("./doubling.so")
with torch.npu.stream(torch.npu.Stream()):
    print((torch.ops.own.doubled(torch.arange(4.0).npu() + 1) + 1).tolist())
"""


def test_an_extension_launches_on_the_current_stream(toolkit, tmp_path):
    torch = Path(find_spec("torch").origin).parent
    source = PROGRAMS.parent / "ascendc" / "doubling.asc"
    flags = f"-std=c++20 -I{torch}/include -L{torch}/lib -lc10 -ltorch_cpu -ltorch_npu"
    done = in_toolkit(toolkit, f"bisheng -shared {source} -o doubling.so {flags}", tmp_path)
    assert done.returncode == 0, done.stderr[:4000]
    (tmp_path / "user.py").write_text(USER)
    assert "[3.0, 5.0, 7.0, 9.0]" in assert_clean("user.py")
