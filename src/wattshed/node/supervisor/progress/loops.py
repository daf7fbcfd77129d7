"""One loop of a job, followed through all that its output says of it."""

from wattshed.node.supervisor.progress.marks import Epoch, Steps

# A bar that erases itself seldom draws its last step.
NEARLY_ALL = 0.8
# A count of unknown meaning is believed after two equal rises, or three within this ratio.
_ALIKE_RATIO = 3.0
_EVIDENCE_NEEDED = 3


class Counter:
    """A loop over steps, through every pass that it makes."""

    def __init__(self, steps: Steps, at_s: float) -> None:
        self.count = steps.done
        self.total = steps.total
        self.name = steps.name
        self.is_bar = steps.is_bar
        self.starts_at_zero = steps.done == 0
        self.restarts = 0
        self.has_risen = False
        # What else its lines have shown.
        self.names_epoch = self.shows_loss = False
        self._evidence = _EVIDENCE_NEEDED if steps.is_sure else 0
        self._earlier = 0.0
        self._risen = self._spent_s = self._last_rise = 0.0
        self._changed_at_s = at_s

    @property
    def done(self) -> float:
        """Over all passes."""
        return self._earlier + self.count

    @property
    def is_believed(self) -> bool:
        return self._evidence >= _EVIDENCE_NEEDED

    @property
    def nearly_finished(self) -> bool:
        return self.total is not None and self.count >= NEARLY_ALL * self.total

    @property
    def duration_s(self) -> float:
        """The time that it has taken, and will take to the end of this pass."""
        left = max((self.total or 0) - self.count, 0)
        return self._spent_s * (1 + left / self._risen) if self._risen else 0.0

    def update(self, count: float, at_s: float) -> bool:
        """Take a new count, and say whether it was accepted.

        A small step back is a slower rank printing, or a return to a checkpoint. It is waited out.
        """
        if not self.is_believed and count != self.count:
            self._weigh(count - self.count)
        if count > self.count:
            self._risen += count - self.count
            self._spent_s += max(at_s - self._changed_at_s, 0)
            self.count, self._changed_at_s, self.has_risen = count, at_s, True
        elif 2 * count <= self.count and self.count > (self.total or 0) / 10:
            self.restart(count, at_s)
        else:
            return False
        return True

    def restart(self, count: float, at_s: float) -> None:
        self._earlier += self.total if self.total and self.nearly_finished else self.count
        self.count, self._changed_at_s = count, at_s
        self.restarts += 1

    def _weigh(self, rise: float) -> None:
        last, self._last_rise = self._last_rise, max(rise, 0)
        if rise > 0 and (not last or last / _ALIKE_RATIO <= rise <= last * _ALIKE_RATIO):
            self._evidence += 1 + (rise == last)
        else:
            self._evidence = int(rise > 0)


class Epochs:
    """How many epochs a job has finished, by the lines that number them."""

    def __init__(self) -> None:
        self.finished = 0
        self.total: int | None = None
        self._number: int | None = None
        self._shows_total = False
        self._first_number = 1
        self._earlier = 0

    def update(self, epoch: Epoch, announced: int | None = None) -> bool:
        """Take a mention, and say whether another epoch has finished."""
        if self._shows_total and epoch.total is None:  # Such as "saved epoch 3". Not to be trusted.
            return False
        if epoch.total is not None and not self._shows_total:
            self.finished, self._number, self._earlier, self._shows_total = 0, None, 0, True
        if epoch.number == 0 or (epoch.total and announced == epoch.total + 1):
            self._first_number = 0
        finished = epoch.number - self._first_number + epoch.ended
        # One epoch back is a slower rank. A return to the start is the next fold, seed or stage.
        if self._number is not None and epoch.number <= min(1, self._number - 2):
            self._earlier, self._number = self.finished + 1, None
        self._number = max(epoch.number, self._number or 0)
        stated = epoch.total or announced
        if self._earlier or not stated or self._number > stated:
            self.total = None
        else:
            least = self._number - self._first_number + 1
            self.total = max(stated + self._states_last(epoch, announced), least)
        before, self.finished = self.finished, max(self.finished, self._earlier + finished)
        return self.finished > before

    def _states_last(self, epoch: Epoch, announced: int | None) -> bool:
        """Scripts that count from 0 print either the number of epochs or the last one's."""
        if self._first_number or not epoch.total or announced == epoch.total:
            return False
        return announced == epoch.total + 1 or epoch.total_is_last or epoch.total % 10 == 9
