"""Which operators `torch.autocast("npu")` runs in which type. The lists are torch_npu's."""

import threading
from collections.abc import Callable
from functools import cache
from typing import Any, NoReturn

import torch

from npudbg.diagnosis.trailers import with_trailer
from npudbg.kernels.pytorch import private

_NARROW = """
    _convolution convolution conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d conv_transpose3d prelu
    addmm addmv addr matmul einsum mm mv linear addbmm baddbmm bmm chain_matmul linalg_multi_dot lstm_cell gru_cell
    _thnn_fused_lstm_cell _thnn_fused_gru_cell rnn_tanh_cell rnn_relu_cell scaled_dot_product_attention
    _scaled_dot_product_flash_attention
"""
_WIDE = """
    acos asin cosh sinh tan erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt pow softplus layer_norm
    native_layer_norm group_norm frobenius_norm nuclear_norm cosine_similarity dist pdist cdist renorm logsumexp kl_div
    binary_cross_entropy_with_logits nll_loss2d nll_loss poisson_nll_loss cosine_embedding_loss hinge_embedding_loss
    l1_loss smooth_l1_loss huber_loss mse_loss margin_ranking_loss multilabel_margin_loss soft_margin_loss
    triplet_margin_loss multi_margin_loss
"""
_WIDE_BY_DEFAULT = "softmax log_softmax sum prod cumsum cumprod norm linalg_vector_norm linalg_matrix_norm"
_WIDEST = "addcdiv addcmul atan2 bilinear cross dot grid_sampler index_put tensordot scatter_add"
_weights = threading.local()
"""The casts of weights that this thread's outermost autocast scope has made."""
_KEYS = private.DispatchKeySet(private.DispatchKey.AutocastPrivateUse1)


def _is_eligible(value: Any) -> bool:
    if not isinstance(value, torch.Tensor):
        return False
    return bool(value.is_floating_point() and value.dtype != torch.float64 and value.device.type == "npu")


def _cast(value: Any, dtype: torch.dtype) -> Any:
    if isinstance(value, list):
        return [_cast(item, dtype) for item in value]
    if not _is_eligible(value) or value.dtype == dtype:
        return value
    is_weight = value.dtype == torch.float32 and value.requires_grad and value.is_leaf and not private.is_view(value)
    if not (is_weight and torch.is_autocast_cache_enabled()):
        return value.to(dtype)
    casts = vars(_weights)
    key = f"{id(value)} {dtype} {torch.is_grad_enabled()}"
    if key not in casts:
        casts[key] = value, value.to(dtype)  # The weight stays too, so that no other tensor takes its id.
    return casts[key][1]


def follow_scopes() -> None:
    """Forget the casts of weights when the outermost autocast scope ends."""
    clear = torch.clear_autocast_cache

    def clear_autocast_cache() -> None:
        vars(_weights).clear()
        clear()

    torch.clear_autocast_cache = clear_autocast_cache


def _run_in(dtype: torch.dtype, op: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    with private.without_dispatch_keys(_KEYS):
        return op(*_cast(list(arguments), dtype), **keywords)


def _narrow(op: Any, /, *arguments: Any, **keywords: Any) -> Any:
    return _run_in(torch.get_autocast_dtype("npu"), op, arguments, keywords)


def _wide(op: Any, /, *arguments: Any, **keywords: Any) -> Any:
    return _run_in(torch.float32, op, arguments, keywords)


@cache
def _place_of_dtype(op: Any) -> int | None:
    name, _, overload = op.name().partition(".")
    names = [argument.name for argument in private.schema_of(name, overload).arguments]
    return names.index("dtype") if "dtype" in names else None


def _wide_by_default(op: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """Ask for a float32 result, unless the call names a type. The kernel then widens its input by itself."""
    place = _place_of_dtype(op)
    if place is None:
        return _run_in(torch.float32, op, arguments, keywords)
    given = arguments[place] if place < len(arguments) else keywords.get("dtype")
    if given is None and _is_eligible(arguments[0]):
        arguments = arguments[:place]
        keywords["dtype"] = torch.float32
    with private.without_dispatch_keys(_KEYS):
        return op(*arguments, **keywords)


def _widest(op: Any, /, *arguments: Any, **keywords: Any) -> Any:
    found = {value.dtype for value in arguments if _is_eligible(value)}
    return _run_in(found.pop() if len(found) == 1 else torch.float32, op, arguments, keywords)


def _refuse(*_: Any, **__: Any) -> NoReturn:
    why = (
        "torch.nn.functional.binary_cross_entropy and torch.nn.BCELoss are unsafe to autocast. Give the values from "
        "before the sigmoid to binary_cross_entropy_with_logits or BCEWithLogitsLoss, which are safe."
    )
    raise RuntimeError(with_trailer(why, "ERR00007"))


_RULES: dict[str, Callable[..., Any]] = {
    _NARROW: _narrow,
    _WIDE: _wide,
    _WIDE_BY_DEFAULT: _wide_by_default,
    _WIDEST: _widest,
    "binary_cross_entropy": _refuse,
}
_POLICIES = {name: rule for names, rule in _RULES.items() for name in names.split()}


def policy(name: str) -> Callable[..., Any] | None:
    """Return the function that runs an operator under autocast, or None if it runs in its inputs' type."""
    return _POLICIES.get(name)
