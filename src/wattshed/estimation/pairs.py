"""From the pairs that have been seen to a model of those that have not."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from wattshed.estimation.history import SeenPair
from wattshed.model.pairs import PairKey, PairModel

_PASSES = 4
# Each correction is held back as if by this many pairs that agreed with the prior.
_SHRINKAGE = 1.0
_OFFSET_SHRINKAGE = 8.0


def fit_pairs(seen: Iterable[SeenPair], given: Mapping[PairKey, float]) -> PairModel:
    """A pair's error against its prior is split between the device, the job and its neighbour."""
    pairs = list(seen)
    running = [pair for pair in pairs if pair.speed > 0]
    offset: dict[str, float] = {}
    tolerance: dict[tuple[str, str], float] = {}
    courtesy: dict[tuple[str, str], float] = {}
    for _ in range(_PASSES):
        errors = [(p, p.speed - p.prior - offset.get(p.type, 0.0)) for p in running]
        tolerance = _means(
            ((p.type, p.family), error - courtesy.get((p.type, p.beside), 0.0))
            for p, error in errors
        )
        courtesy = _means(
            ((p.type, p.beside), error - tolerance[p.type, p.family]) for p, error in errors
        )
        left = (
            (
                (p.type, ""),
                p.speed - p.prior - tolerance[p.type, p.family] - courtesy[p.type, p.beside],
            )
            for p in running
        )
        offset = {name: value for (name, _), value in _means(left, _OFFSET_SHRINKAGE).items()}
    known = {(pair.type, pair.family, pair.beside): pair.speed for pair in pairs}
    return PairModel(known | dict(given), tolerance, courtesy, offset)


def _means(
    values: Iterable[tuple[tuple[str, str], float]], shrinkage: float = _SHRINKAGE
) -> dict[tuple[str, str], float]:
    groups = defaultdict(list)
    for key, value in values:
        groups[key].append(value)
    return {key: sum(group) / (len(group) + shrinkage) for key, group in groups.items()}
