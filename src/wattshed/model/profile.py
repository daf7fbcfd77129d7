"""How fast a piece of work runs, and at how many watts, on each type of device."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

# Bounded both ways, so that no product or quotient of a few of them is zero or infinite.
Positive = Annotated[float, Meta(ge=1e-12, le=1e18)]
NonNegative = Annotated[float, Meta(ge=0, le=1e18)]
Bytes = Annotated[int, Meta(ge=0, le=2**60)]
Name = Annotated[str, Meta(min_length=1, max_length=200)]
MAX_TYPES = 200
# "given" is a workload's own figure; "expected" is the user's --expect.
Basis = Literal["given", "measured", "history", "predicted", "expected"]


class Point(Struct, frozen=True, omit_defaults=True):
    """Work done each second at one power limit. `power_w` is the draw of each device held."""

    speed: Positive
    limit_w: Positive | None = None
    power_w: NonNegative | None = None
    occupancy: NonNegative | None = None


class Curve(Struct, frozen=True, omit_defaults=True):
    """The points on one type of device, the default limit first.

    `sigma` is the standard deviation of the logarithm of the speed's error.
    """

    points: Annotated[tuple[Point, ...], Meta(min_length=1, max_length=1000)]
    sigma: Annotated[float, Meta(ge=0, le=10)] = 0.0
    memory_bytes: Bytes | None = None


class Profile(Struct, frozen=True):
    """A job runs for `work / speed` seconds. `curves` is keyed by the type of device."""

    curves: Annotated[dict[Name, Curve], Meta(min_length=1, max_length=MAX_TYPES)]
    work: Positive = 1.0
    basis: Basis = "given"
