"""Every private name of PyTorch that npudbg uses, so that a new PyTorch breaks this module only.

`NAMES` gives each one a plain name here and its path in `torch`. They are looked up on first use, since some lie in
modules that are slow to import. A test names those that the installed PyTorch lacks.
"""

from pkgutil import resolve_name
from typing import Any

import torch

NAMES = {
    "python_backend": "torch._C:_acc",
    "PythonHooks": "torch.utils.backend_registration:_DummyPrivateUse1Hook",
    "register_device_module": "torch:_register_device_module",
    "script_builtins": "torch.jit._builtins:_get_builtin_table",
    "add_script_builtin": "torch.jit._builtins:_register_builtin",
    "device_factories": "torch.utils._device:_device_constructors",
    "DeviceContext": "torch.utils._device:DeviceContext",
    "LegacyStorage": "torch.storage:_LegacyStorage",
    "storage_classes": "torch:_storage_classes",
    "found_inf_by_device": "torch.amp:GradScaler._found_inf_per_device",
    "lazy_parameters_methods": "torch.nn.parameter:UninitializedTensorMixin._allowed_methods",
    "schema_of": "torch._C:_get_schema",
    "look_up_backend": "torch._dynamo:lookup_backend",
    "DispatchKey": "torch._C:DispatchKey",
    "DispatchKeySet": "torch._C:DispatchKeySet",
    "without_dispatch_keys": "torch._C:_ExcludeDispatchKeyGuard",
    "parse_schema": "torch._C:parse_schema",
    "is_under_functorch": "torch._C:_are_functorch_transforms_active",
    "attention_by_formula": "torch:_scaled_dot_product_attention_math",
    "attention_of_the_cpu": "torch:_scaled_dot_product_flash_attention_for_cpu",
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
