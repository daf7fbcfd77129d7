"""The order in which to fill replicas, so that a rate of work costs the fewest watts."""

import math
from collections.abc import Sequence

from wattshed.serve.routing.replica import Replica

_WORTH_A_CHANGE = 0.95


def shares(order: Sequence[Replica], rate: float) -> list[float]:
    """What each takes when they are filled in turn. Any excess is shared in proportion."""
    taken, left = [], rate
    for replica in order:
        taken.append(min(left, replica.kind.peak_rate))
        left -= taken[-1]
    return [share * rate / (rate - left) for share in taken] if 0 < left < rate else taken


def extra_w(order: Sequence[Replica], rates: Sequence[float]) -> float:
    pairs = zip(order, rates, strict=True)
    return sum(replica.kind.power.extra_w(rate) for replica, rate in pairs if rate)


def cheapest_order(current: Sequence[Replica], rate: float) -> list[Replica]:
    """Replicas with no meter come last, and the current order stands unless one is clearly better.

    Full replicas are best taken by joules for a unit of work. But the last is only part full, and
    there a small GPU can beat an efficient large one, so every kind is tried in each place.
    """
    metered = [replica for replica in current if replica.metered]
    unmetered = [replica for replica in current if not replica.metered]
    if rate <= 0 or len({replica.kind for replica in metered}) < 2:
        return metered + unmetered
    ranked = sorted(metered, key=lambda replica: _joules_when_full(replica, rate))
    candidates, covered = [], 0.0
    for count, following in enumerate(ranked):
        rest = ranked[count:]
        for last in {replica.kind: replica for replica in reversed(rest)}.values():
            candidates.append([*ranked[:count], last, *(r for r in rest if r is not last)])
        if (covered := covered + following.kind.peak_rate) >= rate:
            break

    def cost_w(order: list[Replica]) -> float:
        return extra_w(order, shares(order, rate))

    best = min(candidates, key=cost_w)
    return (best if cost_w(best) < cost_w(metered) * _WORTH_A_CHANGE else metered) + unmetered


def estimated_saving(order: Sequence[Replica], rate: float) -> float | None:
    """The share of an even spread's watts that packing saves. None where either is unmeasured."""
    packed, spread = shares(order, rate), [rate / len(order)] * len(order)
    for replica, share in zip([*order, *order], packed + spread, strict=True):
        if not replica.metered or (share and not replica.kind.power.covers(share)):
            return None
    idle_w = sum(replica.kind.power.idle_w or 0.0 for replica in order)
    spread_w = idle_w + extra_w(order, spread)
    return 1 - (idle_w + extra_w(order, packed)) / spread_w if rate and spread_w else None


def _joules_when_full(replica: Replica, rate: float) -> float:
    full = rate if math.isinf(replica.kind.peak_rate) else replica.kind.peak_rate
    return replica.kind.power.extra_w(full) / full
