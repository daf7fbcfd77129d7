"""One replica's watts by load, and its capacity, from a result. A gateway can start from it."""

from msgspec import Struct

from wattshed.model.energy import known_sum
from wattshed.serve.load.result import Gpu, LoadResult, Point, held_points


class Step(Struct, frozen=True):
    """One replica at one load."""

    rate: float
    tokens_per_s: float | None
    in_flight: float | None
    power_w: float | None


class ReplicaCurve(Struct, frozen=True):
    """Watts are those of the replica's own GPUs, or of the CPUs where it used no GPU."""

    idle_w: float | None
    steps: tuple[Step, ...]  # those that held, by rising rate: the last is its capacity
    saturated: bool  # a higher rate was tried and failed; if not, the capacity is a lower bound
    gpus: tuple[Gpu, ...]
    estimated: bool  # the watts come from CPU time, and not from a sensor


def replica_curve(result: LoadResult) -> ReplicaCurve:
    """The first URL's replica, by itself. `steps` is empty if it held no rate."""
    gpus = tuple(gpu for gpu in result.gpus if gpu.replica == 1)
    ids = {gpu.id for gpu in gpus}
    held = held_points(result.points, 1)

    def power_w(point: Point) -> float | None:
        if ids:
            return known_sum(use.power_w for use in point.gpus if use.id in ids)
        if point.cpu_energy_j is None or not point.seconds:
            return None
        return point.cpu_energy_j / point.seconds

    idle_w = known_sum(gpu.idle_w for gpu in gpus)
    if not ids and result.idle_w is not None:
        idle_w = max(result.idle_w - sum(gpu.idle_w or 0.0 for gpu in result.gpus), 0.0)
    return ReplicaCurve(
        idle_w=idle_w,
        steps=tuple(Step(p.rate, p.tokens_per_s, p.in_flight, power_w(p)) for p in held),
        saturated=any(p.replicas == 1 and p.holds is False for p in result.points),
        gpus=gpus,
        estimated=not ids and any(p.energy_source.get("cpu") == "estimated" for p in held),
    )
