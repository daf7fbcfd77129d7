"""How many learners a device should run: Crossbow's tuner, with a guard on learning.

Crossbow adds learners while throughput rises. That alone is unsafe: k learners move the central
model about one step for every k batches, so more samples a second can still mean less learnt in a
second. Here throughput only nominates a count. To be taken up, it must then reach a lower loss
than the present count in the same time.

Before a review the run notes where the model stands, and keeps the batches that it trains on next.
Trials replay those on copies, so they use up no data and leave no mark on the run.
"""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import takewhile

import torch
from torch import Tensor

from wattshed.train.batches import Batch, tensors, to_device
from wattshed.train.engines.base import unless_out_of_memory
from wattshed.train.learners import central
from wattshed.train.randomness import side_streams
from wattshed.train.team import Setup, Team, TeamState

_MIN_GAIN = 1.1
# Rounds a second, as a share of one learner's. A short trial cannot see what slower rounds cost
# over a whole run: it can be won by a team that hardly moves.
_MIN_PACE = 0.7
# vmap has a fixed cost, so two learners or four may gain nothing where eight do.
_PATIENCE = 3

SHARE_OF_RUN = 0.05  # The most that trials may add to a run's time.
_COUNTS = (1, 2, 4, 8, 16)
_MAX_ALL_LEARNERS = 64
_FIRST_REVIEW = 256  # In batches of one device, as are the next three.
_WINDOW = 160
_MIN_WINDOW = 40
_TRIAL_COST = 200
_MAX_KEPT_BYTES = 2**29
_STANDARD_ERRORS = 2  # By which a rival must win.


class Tuner:
    def __init__(self, counts: Sequence[int]) -> None:
        self._counts = list(counts)  # Those allowed, rising from 1.
        self._speeds: dict[int, float] = {}

    @property
    def is_settled(self) -> bool:
        """Whether more learners are known not to help."""
        return self._next_to_time() is None and len(self.ladder) <= 1

    @property
    def ladder(self) -> list[int]:
        """The counts that are faster than every smaller one, and whose rounds keep pace."""
        rungs: list[int] = []
        for count in takewhile(self._speeds.__contains__, self._counts):
            if not rungs or self._gains(count, over=rungs[-1]):
                rungs.append(count)
        return rungs

    def _gains(self, count: int, over: int) -> bool:
        speeds = self._speeds
        keeps_pace = speeds[count] / count >= _MIN_PACE * speeds[1]
        return keeps_pace and speeds[count] > _MIN_GAIN * speeds[over]

    def review(self, present: int, trials: "Replays") -> int:
        """The count to go on with."""
        while (count := self._next_to_time()) is not None:
            if not trials.affordable():
                return present
            speed = trials.speed(count)
            if speed is None:
                self.back_off(count)
            else:
                self._speeds[count] = speed
        more = [count for count in self.ladder if count > present]
        fewer = [count for count in self.ladder if count < present]
        if not self._speeds.get(present):  # A resumed run's count, which gains nothing here.
            return fewer[-1] if fewer else present
        for rival in (*more[:1], *fewer[-1:]):
            ratio = self._speeds[rival] / self._speeds[present]
            if trials.affordable() and trials.learns_faster(rival, present, ratio):
                return rival
        return present

    def back_off(self, too_many: int) -> int:
        """Never try `too_many` or more again. Return the most that are left."""
        self._counts = [count for count in self._counts if count < too_many] or [1]
        if too_many == 1:
            self._speeds[1] = 0.0
        return self._counts[-1]

    def _next_to_time(self) -> int | None:
        timed = [count for count in self._counts if count in self._speeds]
        if len(timed) == len(self._counts):
            return None
        if timed and sum(count > self.ladder[-1] for count in timed) >= _PATIENCE:
            return None
        return self._counts[len(timed)]


class ReviewSchedule:
    """Calls on the tuner at ever longer intervals, and again soon after it changes the count."""

    def __init__(self, setup: Setup) -> None:
        ranks = setup.transport.ranks
        allowed = [
            count
            for count in _COUNTS[1:]
            if count * ranks <= _MAX_ALL_LEARNERS and setup.options.is_stable(count * ranks)
        ]
        self.tuner = Tuner([1, *allowed])
        self.batches_ahead = 0  # As far as the run knows, on all ranks together.
        # Compiling for each trial would cost far more than the trial.
        engine = "vectorised" if setup.options.engine == "compiled" else setup.options.engine
        self._setup = replace(setup, options=replace(setup.options, compile=False, engine=engine))
        self._engines: dict[int, str] = {}
        self._batches = 0
        self._due = _FIRST_REVIEW
        self._began = 0.0
        self._spent_s = 0.0
        self._start: TeamState | None = None
        self._window = 0
        self._kept: list[Batch] = []

    def after_round(self, team: Team, batches: Sequence[Batch]) -> int:
        """Note a round, whose batches are as the loader gave them. Return the next one's count."""
        if self._batches == 0:
            self._began = time.perf_counter()
        self._batches += team.count
        if self._batches < self._due:
            return team.count
        if self._start is None:
            self._begin_window(team, batches)
            return team.count
        self._kept += batches
        if self._batches < self._due + self._window:
            return team.count
        count = self._review(team.count, self._start)
        self._start, self._kept = None, []
        self._due = self._batches + (_FIRST_REVIEW if count != team.count else self._batches)
        return count

    def _begin_window(self, team: Team, batches: Sequence[Batch]) -> None:
        if self.tuner.is_settled or not self._affordable():
            self._due = self._batches + max(_FIRST_REVIEW, self._batches // 4)
            return
        size = sum(tensor.nbytes for tensor in tensors(batches[:1]) if not tensor.is_sparse)
        fitting = _MAX_KEPT_BYTES // max(*self._setup.transport.exchange(size), 1)
        self._window = min(max(fitting, _MIN_WINDOW), _WINDOW)
        self._start, self._due = team.start_for_another(), self._batches

    def _review(self, present: int, start: TeamState) -> int:
        usable = min(self._setup.transport.exchange(len(self._kept)))
        if usable < _MIN_WINDOW:  # Some rank has run out of data.
            return present
        began, scale = time.perf_counter(), self._setup.criterion.state()
        spent_before = self._spent_s

        def affordable() -> bool:
            self._spent_s = spent_before + time.perf_counter() - began
            return self._affordable()

        trials = Replays(self._setup, start, self._kept[:usable], self._engines, affordable)
        with side_streams(self._setup.layout.device):
            count = self.tuner.review(present, trials)
        self._setup.criterion.load_state(scale)
        self._spent_s = spent_before + time.perf_counter() - began
        return count

    def _affordable(self) -> bool:
        batch_s = (time.perf_counter() - self._began - self._spent_s) / self._batches
        in_all = self._batches + max(self.batches_ahead, 0) / self._setup.transport.ranks
        fits = self._spent_s + _TRIAL_COST * batch_s <= SHARE_OF_RUN * in_all * batch_s
        return all(self._setup.transport.exchange(fits))


class Replays:
    """Trials on kept batches, whose last fifth only score the result. All ranks answer alike."""

    def __init__(
        self,
        setup: Setup,
        start: TeamState,
        batches: Sequence[Batch],
        engines: dict[int, str],
        affordable: Callable[[], bool],
    ) -> None:
        self.affordable = affordable  # Whether there is time for another.
        self._setup = setup
        self._start = start
        self._engines = engines
        cut = len(batches) * 4 // 5
        self._training, self._held_out = batches[:cut], batches[cut:]

    def speed(self, count: int) -> float | None:
        """Batches a second with `count` learners, or None if they do not fit in memory."""

        def measure() -> float:
            team, batches = self._team(count), self._round(0, count)
            engine = team.engine or team.loop
            self._engines[count] = engine.name
            if count > 1 and engine is team.loop:  # One after another, they cannot be faster.
                return 0.0
            # One learner's round is short and is the yardstick for all, so it is timed most.
            return count / min(team.round_s(engine, batches) for _ in range(max(6 // count, 1)))

        speeds = self._setup.transport.exchange(unless_out_of_memory(measure))
        return None if None in speeds else min(filter(None, speeds), default=0.0)

    def learns_faster(self, rival: int, present: int, speed_ratio: float) -> bool:
        """Whether `rival`, at `speed_ratio` times the speed of `present`, clearly learns faster."""
        batches = len(self._training) / max(speed_ratio, 1)
        rival_losses = self._losses_after(rival, batches * speed_ratio)
        present_losses = self._losses_after(present, batches)
        if rival_losses is None or present_losses is None:
            return False
        gains = torch.cat(self._setup.transport.exchange(present_losses - rival_losses))
        return bool(gains.mean() > _STANDARD_ERRORS * gains.std() / math.sqrt(len(gains)))

    def _losses_after(self, count: int, batches: float) -> Tensor | None:
        # Memory is tried before any all-reduce, so that no rank is left waiting in one.
        team = unless_out_of_memory(lambda: self._team(count))
        if not all(self._setup.transport.exchange(team is not None)) or team is None:
            return None
        module, layout = team.learners.each[0].module, self._setup.layout
        # More learners lower the noise at once, and would win any short trial by that alone. But a
        # moving average or a decay removes noise too, so what is scored is the second half's mean.
        rounds, mean = max(int(batches) // count, 1), layout.new_vector()
        for round_ in range(rounds):
            team.gradients(self._round(round_, count), round_)
            team.update(count, round_)
            if round_ >= rounds // 2:
                mean.lerp_(team.rule.latest(), 1 / (round_ - rounds // 2 + 1))
        buffers = central.mean_buffers(team.learners, self._setup.transport)
        central.publish(module, layout, mean, buffers)
        with torch.no_grad(), side_streams(layout.device, seed=0):  # The same dropout for both.
            losses = [
                self._setup.criterion.loss(module, to_device(batch, layout.device))
                for batch in self._held_out
            ]
        return torch.stack(losses).cpu().double()

    def _team(self, count: int) -> Team:
        team = Team(self._setup, count, self._start, say=lambda note: None)
        team.wanted_engine = self._engines.get(count, team.wanted_engine)
        team.choose_engine(self._round(0, count))
        return team

    def _round(self, round_: int, count: int) -> list[Batch]:
        batches = self._training[round_ * count : (round_ + 1) * count]
        return [to_device(batch, self._setup.layout.device) for batch in batches]
