"""The one part of `torch_npu.contrib` that most scripts use."""
