"""PyTorch's `npu` device on the simulated runtime. Importing this module does not import PyTorch."""

import sys
import warnings

TESTED_VERSION = "2.13"
_INSTALL = f"Install it with: pip install 'torch=={TESTED_VERSION}.*'"


class Unsupported(NotImplementedError):
    """A program used a part of PyTorch or torch_npu that npudbg lacks."""

    def __init__(self, name: str, instead: str = "") -> None:
        super().__init__(f"npudbg does not support {name}. {instead or 'docs/pytorch.md lists what it does.'}")


def autoload() -> None:
    """Make `npu` a device of PyTorch, without loading it. `import torch` calls this, as an entry point."""
    from npudbg.frontends.pytorch import dormant

    if _version() >= _parsed(TESTED_VERSION) and "torch_npu" not in sys.modules:
        dormant.sleep()


def _parsed(version: str) -> tuple[int, ...]:
    return tuple(map(int, version.split(".")[:2]))


def _version() -> tuple[int, ...]:
    return _parsed(sys.modules["torch"].__version__)


def install(module_name: str) -> None:
    """Load the device, and fill the module that stands in for torch_npu."""
    try:
        import torch
    except ModuleNotFoundError:
        raise ModuleNotFoundError(f"npudbg's torch_npu needs PyTorch; the CPU build will do. {_INSTALL}") from None
    if _version() < _parsed(TESTED_VERSION):
        raise ImportError(f"PyTorch {torch.__version__} is too old for npudbg's torch_npu. {_INSTALL}")
    if _version() > _parsed(TESTED_VERSION):
        text = f"npudbg is tested with PyTorch {TESTED_VERSION}, not {torch.__version__}, and uses its private parts."
        warnings.warn(f"{text} {_INSTALL}", stacklevel=2)
    from npudbg.frontends.pytorch import dormant

    seeds = dormant.end_sleep()  # Before any other module takes a wrapped function for PyTorch's own.
    from npudbg.frontends.pytorch import modules

    modules.fill(sys.modules[module_name])
    for seed in seeds:
        torch.npu.manual_seed_all(seed)
