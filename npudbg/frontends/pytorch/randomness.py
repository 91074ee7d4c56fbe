"""The npu's random numbers. Each device has a generator of its own, apart from the CPU's."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from npudbg.frontends.pytorch import devices
from npudbg.frontends.pytorch.extension import extension

__all__ = [
    "default_generators",
    "get_rng_state",
    "get_rng_state_all",
    "initial_seed",
    "manual_seed",
    "manual_seed_all",
    "seed",
    "seed_all",
    "set_rng_state",
    "set_rng_state_all",
]

_MOST_DEVICES = 128


class _DefaultGenerators:
    """A sequence with the generator of each device. How many there are is known only once a simulation runs."""

    def __len__(self) -> int:
        return devices.device_count()

    def __iter__(self) -> Iterator[Any]:
        return map(extension.default_generator, range(len(self)))

    def __getitem__(self, index: int | slice) -> Any:
        return tuple(self)[index]


default_generators = _DefaultGenerators()


def _generator_of(device: Any) -> Any:
    return extension.default_generator(devices.index_of(device))


def manual_seed(seed: int) -> None:
    extension.default_generator(extension.current_device()).manual_seed(int(seed))


def manual_seed_all(seed: int) -> None:
    """Seed all devices. `torch.manual_seed` calls this, also in processes that must not start a simulation for it."""
    for number in range(_MOST_DEVICES):
        extension.default_generator(number).manual_seed(int(seed))


def seed() -> None:
    _generator_of(None).seed()


def seed_all() -> None:
    manual_seed_all(_generator_of(None).seed())


def initial_seed() -> int:
    return int(_generator_of(None).initial_seed())


def get_rng_state(device: Any = "npu") -> torch.Tensor:
    return _generator_of(device).get_state()


def get_rng_state_all() -> list[torch.Tensor]:
    return [generator.get_state() for generator in default_generators]


def set_rng_state(new_state: torch.Tensor, device: Any = "npu") -> None:
    _generator_of(device).set_state(new_state.contiguous())


def set_rng_state_all(new_states: Sequence[torch.Tensor]) -> None:
    for number, state in enumerate(new_states):
        set_rng_state(state, number)
