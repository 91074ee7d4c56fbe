"""The npu's random numbers.

Until a device gets a seed of its own it draws from the CPU's generator, so that a seeded run equals the CPU's.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from npudbg.frontends.pytorch.session import DEVICE_TYPES, current

_Generator = torch.Generator
_states: dict[int, torch.Tensor] = {}
_seeds: dict[int, int] = {}


def has_own_state(number: int) -> bool:
    return number in _states


@contextmanager
def of_device(number: int) -> Iterator[None]:
    """Make the CPU's generator draw the device's numbers, within the block."""
    state_of_cpu = torch.get_rng_state()
    torch.set_rng_state(_states[number])
    try:
        yield
    finally:
        _states[number] = torch.get_rng_state()
        torch.set_rng_state(state_of_cpu)


def _seed(numbers: range, seed: int) -> None:
    state = _Generator().manual_seed(int(seed)).get_state()
    for number in numbers:
        _seeds[number] = seed
        set_rng_state(state, number)


def manual_seed(seed: int) -> None:
    number = current().thread.device
    _seed(range(number, number + 1), seed)


def manual_seed_all(seed: int) -> None:
    if sys._getframe(1).f_globals.get("__name__") == "torch.random":  # torch.manual_seed, which seeds the CPU next.
        _states.clear()
    else:
        _seed(range(len(current().process.visible)), seed)


def initial_seed() -> int:
    number = current().thread.device
    return _seeds[number] if has_own_state(number) and number in _seeds else int(torch.initial_seed())


def get_rng_state(device: Any = None) -> torch.Tensor:
    number = current().index(device)
    return _states[number].clone() if has_own_state(number) else torch.get_rng_state()


def set_rng_state(new_state: torch.Tensor, device: Any = None) -> None:
    number = current().index(device)
    _states[number] = new_state.clone()
    if new_state.equal(torch.get_rng_state()):
        del _states[number]


class _AnyGenerator(type(_Generator)):  # type: ignore[misc]
    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, _Generator)


class Generator(_Generator, metaclass=_AnyGenerator):  # type: ignore[misc, valid-type]
    """Stands in for `torch.Generator`. A generator for the npu is really one for the CPU."""

    def __new__(cls, device: Any = "cpu") -> Any:
        return _Generator("cpu" if torch.device(device).type in DEVICE_TYPES else device)
