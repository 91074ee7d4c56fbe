"""PyTorch's `npu` device on the simulated runtime. Only `install` imports PyTorch."""

import sys
import warnings

TESTED_VERSION = "2.13"
_INSTALL = f"Install it with: pip install 'torch=={TESTED_VERSION}.*'"


class Unsupported(NotImplementedError):
    """A program used a part of PyTorch or torch_npu that npudbg lacks."""

    def __init__(self, name: str, instead: str = "") -> None:
        super().__init__(f"npudbg does not support {name}. {instead or 'docs/pytorch.md lists what it does.'}")


def install(module_name: str) -> None:
    """Make `npu` a device of PyTorch, and fill the module that stands in for torch_npu."""
    try:
        import torch
    except ModuleNotFoundError:
        raise ModuleNotFoundError(f"npudbg's torch_npu needs PyTorch; the CPU build will do. {_INSTALL}") from None
    if not hasattr(torch.utils.backend_registration, "_setup_privateuseone_for_python_backend"):
        raise ImportError(f"PyTorch {torch.__version__} is too old for npudbg's torch_npu. {_INSTALL}")
    if not torch.__version__.startswith(f"{TESTED_VERSION}."):
        text = f"npudbg is tested with PyTorch {TESTED_VERSION}, not {torch.__version__}, and uses its private parts."
        warnings.warn(f"{text} {_INSTALL}", stacklevel=2)
    from npudbg.frontends.pytorch import modules

    modules.fill(sys.modules[module_name])
