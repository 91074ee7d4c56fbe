"""The steps of `SyncBatchNorm`, for which PyTorch has no kernels on the CPU. Statistics are kept in float32."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def _all_but_channels(values: Tensor) -> list[int]:
    return [0, *range(2, values.dim())]


def _along_channels(statistic: Tensor, values: Tensor) -> Tensor:
    """Return one number for each channel, in the shape that broadcasts to the values."""
    return statistic.reshape(-1, *[1] * (values.dim() - 2))


def _stats(values: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(values.float(), _all_but_channels(values), correction=0)
    return mean, (variance + eps).rsqrt()


def _gather_stats(
    values: Tensor,
    means: Tensor,
    invstds: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: float,
    eps: float,
    counts: Tensor,
) -> tuple[Tensor, Tensor]:
    """Merge the statistics of the ranks, which have a row each, and update the running ones."""
    counts = counts.float()[:, None]
    total = counts.sum()
    mean = (means * counts).sum(0) / total
    squares = ((invstds.pow(-2) - eps + (means - mean).square()) * counts).sum(0)
    for running, newest in ((running_mean, mean), (running_var, squares / (total - 1))):
        if running is not None:
            running.lerp_(newest.to(running.dtype), momentum)
    return mean, (squares / total + eps).rsqrt()


def _normalised(
    values: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, invstd: Tensor, eps: float
) -> Tensor:
    scale = invstd if weight is None else invstd * weight
    result = (values - _along_channels(mean, values)) * _along_channels(scale, values)
    if bias is not None:
        result += _along_channels(bias, values)
    return result.to(values.dtype)


def _backward_sums(
    upstream: Tensor, values: Tensor, mean: Tensor, invstd: Tensor, weight: Tensor | None, *wanted: bool
) -> tuple[Tensor, ...]:
    """Return the two sums that the ranks then add up, and this rank's gradients of the weight and the bias."""
    axes = _all_but_channels(values)
    plain_sum = upstream.sum(axes, dtype=torch.float32)
    centred_sum = (upstream * (values - _along_channels(mean, values))).sum(axes)
    dtype = torch.float32 if weight is None else weight.dtype
    return plain_sum, centred_sum, (centred_sum * invstd).to(dtype), plain_sum.to(dtype, copy=True)


def _gradient(
    upstream: Tensor,
    values: Tensor,
    mean: Tensor,
    invstd: Tensor,
    weight: Tensor | None,
    plain_sum: Tensor,
    centred_sum: Tensor,
    counts: Tensor,
) -> Tensor:
    total = counts.sum()
    centred = values - _along_channels(mean, values)
    slope = _along_channels(invstd.square() * centred_sum / total, values)
    scale = _along_channels(invstd if weight is None else invstd * weight, values)
    return ((upstream - _along_channels(plain_sum / total, values) - centred * slope) * scale).to(values.dtype)


STEPS: dict[str, Callable[..., Any]] = {
    "batch_norm_stats": _stats,
    "batch_norm_gather_stats_with_counts": _gather_stats,
    "batch_norm_elemt": _normalised,
    "batch_norm_backward_reduce": _backward_sums,
    "batch_norm_backward_elemt": _gradient,
}
