"""One attempt's power curve, from the windows that it has run at each limit."""

from collections.abc import Iterable

from wattshed.estimation.history import Mark, blend
from wattshed.model.job import Level
from wattshed.model.profile import Point

# Older windows fade once a level holds this many, so that it follows a job that changes.
_MOST_WINDOWS = 12.0
# A job that differs from its family's curve by this much is not like it after all.
_UNLIKE = 0.08


class Measurements:
    """Keeps its figures in `levels`, which are saved with the attempt. None is the limit found."""

    def __init__(self, levels: list[Level], earlier: Iterable[Mark] = ()) -> None:
        self._levels = levels
        self._by_limit = {level.limit_w: level for level in levels}
        self._earlier = {mark.limit_w: mark for mark in earlier}
        self.points: tuple[Point, ...] = ()
        self._speeds: dict[float | None, float] = {}
        self._redraw()

    @property
    def found(self) -> Level:
        return self.level(None)

    def level(self, limit_w: float | None) -> Level:
        if limit_w not in self._by_limit:
            self._by_limit[limit_w] = level = Level(limit_w)
            self._levels.append(level)
        return self._by_limit[limit_w]

    def record(self, limit_w: float | None, speed: float, power_w: float | None) -> None:
        level = self.level(limit_w)
        level.windows = min(level.windows + 1, _MOST_WINDOWS)
        level.speed += (speed - level.speed) / level.windows
        if power_w is not None:
            old_w = power_w if level.power_w is None else level.power_w
            level.power_w = old_w + (power_w - old_w) / level.windows
        self._redraw()

    def forget_speeds(self) -> None:
        """The job has changed its pace. The shape of its curve is kept."""
        self._earlier |= {mark.limit_w: mark for mark in self.marks()}
        for level in self._levels:
            level.windows = 0.0
        self._redraw()

    def knows(self, limit_w: float | None) -> bool:
        return limit_w in self._speeds

    def relative_speed(self, limit_w: float | None) -> float:
        """At a limit that has not been measured, speed is taken to fall with the power."""
        if limit_w is None:
            return 1.0
        if limit_w in self._speeds:
            return self._speeds[limit_w]
        return min(limit_w / (self.found.power_w or limit_w), 1.0)

    @property
    def lost_s(self) -> float:
        """The time run, less what the same work takes at the limit found."""
        return sum(each.spent_s * (1 - self.relative_speed(each.limit_w)) for each in self._levels)

    @property
    def saved_j(self) -> float | None:
        """For each device, against the limit found, from this attempt's own windows alone."""
        found_w, marks = self.found.power_w, self.marks()
        if found_w is None or not marks:
            return None
        return sum(
            self.level(mark.limit_w).spent_s * (found_w * mark.speed - mark.power_w)
            for mark in marks
        )

    def marks(self) -> tuple[Mark, ...]:
        found = self.found
        return tuple(
            Mark(
                each.limit_w,
                min(each.speed / found.speed, 1.0),
                each.power_w,
                1 / (1 / each.windows + 1 / found.windows),
            )
            for each in self._levels
            if each.limit_w and each.windows and found.windows and each.power_w is not None
        )

    def _redraw(self) -> None:
        own = self.marks()
        pairs = ((mark, self._earlier.get(mark.limit_w)) for mark in own)
        if any(old and abs(new.speed - old.speed) > _UNLIKE for new, old in pairs):
            self._earlier = {}
        marks = self._earlier | {m.limit_w: blend(self._earlier.get(m.limit_w), m) for m in own}
        points, speed = [Point(1.0, None, self.found.power_w)], 1.0
        for limit_w in sorted(marks, reverse=True):
            speed = min(speed, marks[limit_w].speed)  # A lower limit is never faster.
            points.append(Point(speed, limit_w, marks[limit_w].power_w))
        self.points = tuple(points)
        self._speeds = {point.limit_w: point.speed for point in points}
