"""The environment variables that torch_npu reads. This module needs no PyTorch."""

import os
from collections.abc import Callable
from typing import NamedTuple

from npudbg.errors import NpudbgError
from npudbg.settings.policies import LEAST_FRACTION, OPTIONS, number_from, parse_option, parse_policy, split_settings
from npudbg.text import suggestion

OTHER_ALLOCATORS = "Choose among the simulated allocators with --allocator or PYTORCH_NPU_ALLOC_CONF."
_VARIABLES = ("PYTORCH_NPU_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
_SWITCHES = (
    "expandable_segments",
    "throw_on_npumalloc_oom",
    "multi_stream_lazy_reclaim",
    "pin_memory_expandable_segments",
    "pinned_use_background_threads",
    "pinned_mem_register",
    "release_lock_on_npumalloc",
)
_PINNED_SIZES = ("pinned_reserve_segment_size_mb", "pinned_max_round_threshold_mb", "pinned_max_cached_size_mb")
_FRACTION = "per_process_memory_fraction"
_KEYS = {*_SWITCHES, *_PINNED_SIZES, _FRACTION, *OPTIONS}
_BACKENDS_THAT_GO_ON = ("mlir", "default", "triton_experimental")


class BadSetting(ValueError, RuntimeError):
    """A setting that cannot be used. torch_npu raises ValueError for some of these, and RuntimeError for others."""


class AllocatorSetting(NamedTuple):
    policy: str
    """The allocator and its options, as `--allocator` would take them."""
    warnings: list[str]


def stops_on_failure() -> bool:
    """Whether a device fault makes every later call fail, which is torch_npu's default."""
    return os.environ.get("TORCHINDUCTOR_NPU_BACKEND") not in _BACKENDS_THAT_GO_ON


def _check_number(key: str, value: str, greatest: float) -> None:
    try:
        number_from(0, greatest, value)
    except ValueError as wanted:
        raise NpudbgError(f"{key} must be {wanted}, not {value!r}.") from None


def _check(key: str, value: str) -> None:
    if key not in _KEYS:
        raise NpudbgError(f"there is no key {key!r}.{suggestion(key, sorted(_KEYS - {'memory_fraction'}))}")
    if key in _SWITCHES and value not in ("True", "False"):
        raise NpudbgError(f"{key} must be True or False, not {value!r}.")
    if key in _PINNED_SIZES:
        _check_number(key, value, 1 << 40)
    elif key == _FRACTION:
        _check_number(key, value, 1)
    elif key in OPTIONS:
        parse_option(key, value)


def _refused_by_a_card(given: dict[str, str], is_expandable: bool) -> list[str]:
    """Name the settings that a card refuses, but that npudbg has always taken."""

    def holds(key: str, condition: Callable[[float], bool]) -> bool:
        return key in given and condition(float(given[key]))

    refused = {
        f"the key memory_fraction. Write {_FRACTION}": "memory_fraction" in given,
        "garbage_collection_threshold together with expandable_segments": (
            is_expandable and "garbage_collection_threshold" in given
        ),
        "a segment_size_mb below 20": holds("segment_size_mb", lambda mib: mib < 20),
        "a max_split_size_mb that is not above 20": holds("max_split_size_mb", lambda mib: mib <= 20),
    }
    return [what for what, applies in refused.items() if applies]


def _policy(given: dict[str, str], is_expandable: bool, has_giant_pages: bool) -> str:
    name = "expandable" if is_expandable else "caching"
    if is_expandable and "max_split_size_mb" in given:
        raise NpudbgError("max_split_size_mb does not go together with expandable_segments.")
    options = {key: value for key, value in given.items() if key in OPTIONS and name in OPTIONS[key].policies}
    if _FRACTION in given:
        options["memory_fraction"] = f"{max(float(given[_FRACTION]), LEAST_FRACTION):g}"
    if not has_giant_pages:
        options.pop("page_size", None)
    policy = ",".join([name, *(f"{key}={value}" for key, value in options.items())])
    parse_policy(policy)
    return policy


def allocator_setting(has_giant_pages: bool) -> AllocatorSetting:
    """Read the allocator's settings. Keys that concern only the host's memory are checked, and have no effect."""
    variables = [variable for variable in _VARIABLES if os.environ.get(variable)]
    if not variables:
        return AllocatorSetting("caching", [])
    if len(variables) > 1:
        raise BadSetting(f"{' and '.join(variables)} are both set. torch_npu takes only one: unset the other.")
    variable = variables[0]
    text = os.environ[variable]
    given = dict(setting.partition(":")[::2] for setting in split_settings(text.replace(" ", "")) if setting)
    is_expandable = given.get("expandable_segments") == "True"
    try:
        for key, value in given.items():
            _check(key, value)
        policy = _policy(given, is_expandable, has_giant_pages)
    except NpudbgError as error:
        raise BadSetting(f"{variable}={text} cannot be used: {error}") from None
    refused = _refused_by_a_card(given, is_expandable)
    return AllocatorSetting(policy, [f"{variable} works here, but a card refuses {what}." for what in refused])
