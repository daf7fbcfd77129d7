"""One workload's points, as a sentence that says what to do."""

from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from wattshed.sweep.noise import is_clearly_lower
from wattshed.sweep.records import Point, Recommendation, Setting, Workload, show_setting


class Measured(NamedTuple):
    point: Point
    times_s: list[float]
    energies_j: list[float]

    @property
    def name(self) -> str:
        return show_setting(self.point.setting)


def recommend(
    workload: Workload, measured: Sequence[Measured], reference: Setting, max_slowdown: float
) -> Recommendation:
    usable = [one for one in measured if one.times_s and one.point.held]
    sensed = [one for one in usable if one.energies_j]
    compared = sensed if len(sensed) > 1 else usable
    setting = None
    if len(compared) < 2:
        text = "Fewer than two settings were measured, so there is nothing to compare."
    else:
        fastest = min(compared, key=lambda one: fmean(one.times_s))
        base = next((one for one in compared if one.point.setting == reference), fastest)
        if compared is sensed:
            setting, text = _by_energy(compared, base, max_slowdown)
        else:
            setting, text = _by_time(compared, base, fastest)
        if all(len(one.times_s) == 1 for one in compared):
            text += " With one run each, that may be noise: add --repeat 3."
    return Recommendation(workload.kernel, workload.framework, workload.precision, setting, text)


def _by_energy(
    measured: Sequence[Measured], base: Measured, max_slowdown: float
) -> tuple[Setting | None, str]:
    groups = [one.energies_j for one in measured]
    savers = [one for one in measured if _beats(one.energies_j, base.energies_j, groups)]
    if not savers:
        if any(_beats(base.energies_j, group, groups) for group in groups):
            return None, f"Keep {base.name}: no other setting clearly uses less energy."
        return None, f"The differences in energy are within the noise. Keep {base.name}."
    savers.sort(key=lambda one: fmean(one.energies_j))
    limit_s = fmean(base.times_s) * (1 + max_slowdown)
    chosen = next((one for one in savers if fmean(one.times_s) <= limit_s), None)
    least = savers[0]
    if chosen is None:
        bound = f"Within {max_slowdown:.0%} more time, keep {base.name}."
        return None, f"{bound} The least energy is at {_trade(least, base)}."
    text = f"{_trade(chosen, base)}, against {base.name}."
    if least is not chosen:
        text += f" The least energy is at {_trade(least, base)}."
    return chosen.point.setting, text


def _by_time(
    measured: Sequence[Measured], base: Measured, fastest: Measured
) -> tuple[Setting | None, str]:
    groups = [one.times_s for one in measured]
    if _beats(fastest.times_s, base.times_s, groups):
        saved = 1 - fmean(fastest.times_s) / fmean(base.times_s)
        return fastest.point.setting, f"{fastest.name}: {saved:.0%} less time than {base.name}."
    if any(_beats(base.times_s, group, groups) for group in groups):
        return None, f"Keep {base.name}: no other setting is clearly faster."
    return None, f"The differences in time are within the noise. Keep {base.name}."


def _beats(one: list[float], other: list[float], groups: list[list[float]]) -> bool:
    if all(len(group) == 1 for group in groups):  # The noise is unknown, and the caller says so.
        return one[0] < other[0] * 0.99
    return is_clearly_lower(one, other, groups)


def _trade(one: Measured, base: Measured) -> str:
    saved = 1 - fmean(one.energies_j) / fmean(base.energies_j)
    slower = round(fmean(one.times_s) / fmean(base.times_s) - 1, 2)
    time = f"for {slower:.0%} more" if slower > 0 else f"and {-slower:.0%} less"
    return f"{one.name}: {saved:.0%} less energy {time if slower else 'in the same'} time"
