"""The media engines of each generation of chips: what they take, and how fast they are. docs/media.md has the table."""

from math import ceil
from typing import NamedTuple

from npudbg.chips.chip import Chip
from npudbg.chips.cost import Cost
from npudbg.chips.engines import ENGINES

_FULL_HD_PIXELS = 1920 * 1080


class Rate(NamedTuple):
    """Frames per second at 1920 × 1080: of one channel, and of a whole chip."""

    one: int
    most: int


class Generation(NamedTuple):
    """The DVPP of one product line."""

    jpegd: Rate
    vpc: Rate
    vdec: Rate
    is_first: bool = False
    """Whether it is the DVPP of the 310 and the 910, whose VPC writes only NV12 and NV21."""
    has_venc: bool = True
    takes_any_input_stride: bool = False
    takes_wider_jpeg_stride: bool = False
    """Whether its JPEG decoder also writes with a declared stride that is wider than its own."""
    tallest_output: int = 4096

    @property
    def jpeg_alignment(self) -> int:
        """The multiple to which its JPEG decoder rounds the width stride up."""
        return 128 if self.is_first else 64

    def rate(self, engine: str) -> Rate:
        """Return an engine's rate. None is published for the encoders and PNG, which get that of a decoder."""
        if engine == "vpc":
            return self.vpc
        return self.vdec if engine in ("vdec", "venc") else self.jpegd


_310 = Generation(Rate(128, 256), Rate(360, 1440), Rate(240, 480), is_first=True)
_910 = _310._replace(jpegd=Rate(128, 2048), has_venc=False)
_310P = Generation(Rate(128, 2048), Rate(360, 4320), Rate(240, 2880))
_310B = Generation(
    Rate(256, 512),
    Rate(800, 1600),
    Rate(300, 1200),
    takes_any_input_stride=True,
    takes_wider_jpeg_stride=True,
    tallest_output=8192,
)
_A2 = Generation(
    Rate(512, 14336),
    Rate(1440, 14400),
    Rate(240, 480),
    has_venc=False,
    takes_wider_jpeg_stride=True,
    tallest_output=8192,
)
_BY_PREFIX = {
    "Ascend310P": _310P,
    "Ascend310B": _310B,
    "Ascend310": _310,
    "Ascend910B": _A2,
    "Ascend910_": _A2,
    "Ascend910": _910,
}


def generation_of(chip: Chip) -> Generation:
    """Return the chip's DVPP. A chip of the user's own gets the A2's if it has vector cores, and else the 310P's."""
    by_name = (generation for prefix, generation in _BY_PREFIX.items() if chip.name.startswith(prefix))
    return next(by_name, _A2 if chip.split else _310P)


def engine_counts(chip: Chip) -> dict[str, int]:
    """Return how many frames each kind of engine works on at once."""
    rates = {engine: generation_of(chip).rate(engine) for engine in ENGINES}
    return {engine: rate.most // rate.one for engine, rate in rates.items()}


def engine_cost(chip: Chip, engine: str, pixels: int) -> Cost:
    """Return the cost of one frame. An AI CPU task drives the engine, so none is quicker than such a task."""
    duration_ns = ceil(1e9 * pixels / _FULL_HD_PIXELS / generation_of(chip).rate(engine).one)
    return Cost(engine, 1, max(duration_ns, chip.costs.aicpu_kernel_ns))
