"""Every private name of PyTorch that npudbg uses, so that a new PyTorch breaks this module only.

`NAMES` gives each one a plain name here and its path in `torch`. They are looked up on first use, since some lie in
modules that are slow to import. A test names those that the installed PyTorch lacks.
"""

from pkgutil import resolve_name
from typing import Any

import torch

NAMES = {
    "register_device_module": "torch:_register_device_module",
    "script_builtins": "torch.jit._builtins:_get_builtin_table",
    "add_script_builtin": "torch.jit._builtins:_register_builtin",
    "device_factories": "torch.utils._device:_device_constructors",
    "DeviceContext": "torch.utils._device:DeviceContext",
    "LegacyStorage": "torch.storage:_LegacyStorage",
    "storage_classes": "torch:_storage_classes",
    "found_inf_by_device": "torch.amp:GradScaler._found_inf_per_device",
    "require_scale": "torch.amp:GradScaler._check_scale_growth_tracker",
    "lazy_parameters_methods": "torch.nn.parameter:UninitializedTensorMixin._allowed_methods",
    "delete_library": "torch.library:_del_library",
    "schema_of": "torch._C:_get_schema",
    "look_up_backend": "torch._dynamo:lookup_backend",
    "DispatchKey": "torch._C:DispatchKey",
    "DispatchKeySet": "torch._C:DispatchKeySet",
    "without_dispatch_keys": "torch._C:_ExcludeDispatchKeyGuard",
    "parse_schema": "torch._C:parse_schema",
    "is_under_functorch": "torch._C:_are_functorch_transforms_active",
    "attention_by_formula": "torch:_scaled_dot_product_attention_math",
    "attention_of_the_cpu": "torch:_scaled_dot_product_flash_attention_for_cpu",
    "with_dispatch_keys": "torch._C:_ForceDispatchKeyGuard",
    "inference_mode": "torch._C:_InferenceMode",
    "no_torch_function": "torch._C:DisableTorchFunction",
    "factories": "torch._C:_VariableFunctions",
    "negative_view": "torch:_neg_view",
    "has_kernel": "torch._C:_dispatch_has_kernel_for_dispatch_key",
    "operator_names": "torch._C:_dispatch_get_all_op_names",
    "takes_numbers_as_tensors": "torch._C:_should_allow_numbers_as_tensors",
    "uses_new_cxx_abi": "torch._C:_GLIBCXX_USE_CXX11_ABI",
    "next_sequence_number": "torch._C:_autograd._get_sequence_nr",
    "current_autograd_node": "torch._C:_current_autograd_node",
    "storage_at": "torch._C:_construct_storage_from_data_pointer",
    "storage_use_count": "torch._C:_storage_Use_Count",
    "pad_circular": "torch._C:_nn._pad_circular",
    "has_storage": "torch._C:_has_storage",
    "is_dense": "torch._prims_common:is_non_overlapping_and_dense_or_false",
    "tree_leaves": "torch.utils._pytree:tree_leaves",
    "tree_flatten": "torch.utils._pytree:tree_flatten",
    "tree_unflatten": "torch.utils._pytree:tree_unflatten",
    "tensor_text": "torch._tensor_str:_tensor_str",
    "printing": "torch:_tensor_str",
    "is_view": "torch:Tensor._is_view",
    "backend_of": "torch.distributed:ProcessGroup._get_backend",
    "make_group": "torch.distributed.distributed_c10d:_new_process_group_helper",
    "verify_replicas": "torch.distributed:_verify_params_across_processes",
    "assign_buckets": "torch.distributed:_compute_bucket_assignment_by_size",
    "rebuild_buckets": "torch.distributed:Reducer._rebuild_buckets",
    "add_backend": "torch.distributed:ProcessGroup._register_backend",
    "new_fake_backend": "torch._C._distributed_c10d:FakeProcessGroup._create_internal",
    "fake_backend": "torch.testing._internal.distributed.fake_pg",
}


def sequence_number_of(autograd_node: Any) -> int:
    """Return a node's number. Nodes share no class that has this method, so it cannot be among the names."""
    return int(autograd_node._sequence_nr())


def communication_hooks(ddp: Any) -> list[Any]:
    """Return the hooks that have been given to a DistributedDataParallel. Only its instances have that attribute."""
    return [hook for hook, _ in ddp._comm_hooks]


def __getattr__(name: str) -> Any:
    if name not in NAMES:
        raise AttributeError(name)
    try:
        found = globals()[name] = resolve_name(NAMES[name])
    except (AttributeError, ImportError):
        path = NAMES[name].replace(":", ".")
        raise ImportError(f"PyTorch {torch.__version__} has no {path}, which npudbg needs.") from None
    return found
