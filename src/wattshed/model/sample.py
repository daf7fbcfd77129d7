"""What a node sees of a running attempt."""

from typing import Literal

from msgspec import Struct

from wattshed.model.job import Usage

ProgressSource = Literal["file", "pattern", "bar", "epochs", "steps"]


class Progress(Struct, frozen=True):
    """At `at_s`, `done` of `total` were finished. With no total, only the speed can be told."""

    at_s: float
    done: float
    total: float | None
    source: ProgressSource

    @property
    def fraction(self) -> float | None:
        return min(self.done / self.total, 1.0) if self.total else None


class Sample(Struct, frozen=True, omit_defaults=True):
    at_s: float
    usage: Usage
    progress: Progress | None = None
    # The power limit that the attempt has set and read back, or None while it has set none.
    limit_w: float | None = None
    # Why the limit that was asked for is not in force.
    limit_fault: str | None = None
