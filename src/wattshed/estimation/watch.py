"""A running attempt's speed and remaining time, as they would be at the limit found."""

from wattshed.estimation.rate import Rate
from wattshed.model.sample import Progress, Sample
from wattshed.model.units import MAX_DURATION_S

_LEAST_COUNT, _MOST_COUNT = 1e-12, 1e24
_SURE_SIGMA = 0.12


class Watch:
    def __init__(self) -> None:
        self.progress: Progress | None = None
        self.rate = Rate()
        self.at_s: float | None = None
        # A clock that runs slow while a power limit slows the job, and what it read at `progress`.
        self._clock_s = self._progress_clock_s = 0.0

    def add(self, sample: Sample, relative_speed: float, guessed: bool = False) -> None:
        """`relative_speed` is that of the limit which was in force since the last sample.

        Where that is only `guessed`, the stretch counts as if it had run at the usual speed.
        """
        if self.at_s is not None:
            self._clock_s += max(sample.at_s - self.at_s, 0.0) * relative_speed
        self.at_s = sample.at_s
        old, new = self.progress, sample.progress
        if new is None or new == old or not _is_plausible(new):
            return
        if old is not None and (old.source, old.total) != (new.source, new.total):
            self.rate = Rate()  # The count may be in other units now.
        since_s = (sample.at_s - new.at_s) * relative_speed
        if guessed and old is not None and new.done > old.done and (per_s := self.rate.per_s):
            self._clock_s = self._progress_clock_s + (new.done - old.done) / per_s + since_s
        self.progress, self._progress_clock_s = new, self._clock_s - since_s
        self.rate.add(self._progress_clock_s, new.done)

    def forget_rate(self) -> None:
        self.rate = Rate()

    @property
    def is_sure(self) -> bool:
        """Whether its speed is known well enough for other jobs to be planned by it."""
        return self.rate.per_s is not None and self.rate.sigma <= _SURE_SIGMA

    @property
    def remaining_s(self) -> float | None:
        """From the last sample. Below zero, the job should have ended by now."""
        progress, per_s = self.progress, self.rate.per_s
        if progress is None or not progress.total or not per_s or self.whole_s is None:
            return None
        return (progress.total - progress.done) / per_s - (self._clock_s - self._progress_clock_s)

    @property
    def whole_s(self) -> float | None:
        """For all of the job's steps, without its start-up."""
        total, per_s = self.progress.total if self.progress else None, self.rate.per_s
        return total / per_s if total and per_s and total / per_s < MAX_DURATION_S else None


def _is_plausible(progress: Progress) -> bool:
    counts = progress.done, progress.total or 0.0
    return all(count == 0 or _LEAST_COUNT <= count <= _MOST_COUNT for count in counts)
