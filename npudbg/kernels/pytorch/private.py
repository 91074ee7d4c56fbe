"""Every private name of PyTorch that npudbg uses, so that a new PyTorch breaks this module only.

`NAMES` gives each one a plain name here and its path in `torch`. They are looked up on first use, since some lie in
modules that are slow to import. A test names those that the installed PyTorch lacks.
"""

from pkgutil import resolve_name
from typing import Any

import torch

NAMES = {
    "set_up_python_backend": "torch.utils.backend_registration:_setup_privateuseone_for_python_backend",
    "DispatchKey": "torch._C:DispatchKey",
    "DispatchKeySet": "torch._C:DispatchKeySet",
    "without_dispatch_keys": "torch._C:_ExcludeDispatchKeyGuard",
    "is_view": "torch:Tensor._is_view",
}


def __getattr__(name: str) -> Any:
    if name not in NAMES:
        raise AttributeError(name)
    try:
        found = globals()[name] = resolve_name(NAMES[name])
    except (AttributeError, ImportError):
        path = NAMES[name].replace(":", ".")
        raise ImportError(f"PyTorch {torch.__version__} has no {path}, which npudbg needs.") from None
    return found
