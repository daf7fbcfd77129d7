"""One call of `Sweep.fit`: its epochs, the trials that it drops, and its table of results."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from numbers import Real

from wattshed.model.errors import BadInputError
from wattshed.model.text import counted, quoted
from wattshed.report.table import render_table
from wattshed.train.fitting import Fit, FitOptions
from wattshed.train.options import check_count
from wattshed.train.randomness import derive_seed, seed_streams
from wattshed.train.sweeps.run import SweepRun
from wattshed.train.sweeps.trial import Trial, TrialResult, describe


@dataclass(frozen=True)
class SweepResult:
    """The whole sweep so far, with what came before a resumption."""

    epochs: int
    seconds: float
    trials: list[TrialResult]
    best: TrialResult | None  # Of those that finished an epoch and have not stopped early.
    gain: float | None  # Its speed over one trial after another, estimated from timed steps.

    def __str__(self) -> str:
        rows = [
            [
                str(trial.number),
                describe(trial.settings),
                *(f"{each[-1]:.4g}" if each else "-" for each in (trial.losses, trial.scores)),
                f"{trial.outcome}: {trial.reason}"
                if trial.reason
                else ("best" if trial is self.best else ""),
            ]
            for trial in self.trials
        ]
        header = ["trial", "settings", "loss", "score", ""]
        lines = [render_table(header, rows, right=("trial", "loss", "score"))]
        if self.gain is not None:
            lines.append(
                f"An estimated {self.gain:.1f} times the speed of one trial after another."
            )
        # `wattshed results` takes the last value of each name, and all must be one trial's.
        if self.best is not None:
            lines.append(f"The best is {_standing(self.best)}.")
        elif all(trial.reason for trial in self.trials):
            score = ", score nan" * any(trial.scores for trial in self.trials)
            lines.append(f"No trial is left: loss nan{score}.")
        return "\n".join(lines)


@dataclass(frozen=True, kw_only=True)
class SweepOptions(FitOptions):
    """`Sweep.fit` documents these."""

    drop_after: Collection[int]
    keep: float

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.drop_after, str) or not isinstance(self.drop_after, Collection):
            raise BadInputError("drop_after must be a list of epochs, such as [1, 2, 4].")
        for epoch in self.drop_after:
            check_count("each epoch of drop_after", epoch)
        if not isinstance(self.keep, Real) or not 0 < self.keep < 1:
            raise BadInputError(f"keep must be a share between 0 and 1, not {quoted(self.keep)}.")

    def left(self, trials: int, epoch: int) -> int:
        """How many of `trials` go on after `epoch`."""
        return math.ceil(round(trials * self.keep, 9)) if epoch in self.drop_after else trials


def ranked(run: SweepRun) -> list[Trial]:
    """Those that go on, the best first, by their last score or else by their last loss."""

    def badness(trial: Trial) -> float:
        scores, losses = trial.record.scores, trial.record.losses
        value = (scores[-1] if run.lower_is_better else -scores[-1]) if scores else losses[-1]
        return math.inf if math.isnan(value) else value

    return sorted((trial for trial in run.training if trial.record.losses), key=badness)


def _standing(trial: TrialResult) -> str:
    score = f", score {trial.scores[-1]:.4g}" if trial.scores else ""
    return f"trial {trial.number} ({describe(trial.settings)}), loss {trial.losses[-1]:.4g}{score}"


def result_of(run: SweepRun) -> SweepResult:
    results = [trial.result() for trial in run.trials]
    order = ranked(run)
    together_s = sum(trial.record.together_s for trial in run.trials)
    gain = sum(trial.record.alone_s for trial in run.trials) / together_s if together_s else None
    best = results[order[0].number] if order else None
    return SweepResult(run.position.epochs, run.position.seconds, results, best, gain)


class SweepFit(Fit[SweepRun]):
    _options: SweepOptions

    def _before_epoch(self) -> None:
        position = self._position
        if position.batches_in_epoch == 0:
            for trial in self._run.training:  # So that its dropout masks are a plain loop's.
                with trial.streams.turn(torch_only=True):
                    self._feed.draw_as_the_loader_would()
            # Every rank's dataset then augments alike.
            seed = derive_seed(position.seed, position.epochs, "augmentation")
            seed_streams(seed, self._run.transport.device)

    def _stops_after_round(self, batches_before: int) -> bool:
        return not self._run.training

    def _close_epoch(self) -> str:
        run, epoch = self._run, self._epochs_done() + 1
        run.end_epoch(self._options.evaluate)
        order = ranked(run)
        if not order:
            return "no trial is left"
        for trial in run.training:
            self._display.line(f"  {_standing(trial.result())}")
        if worst := order[self._options.left(len(order), epoch) :]:
            run.drop(worst, f"it was among the worst {len(worst)} after epoch {epoch}")
        return f"best is {_standing(order[0].result())}"

    def _after_training(self) -> None:
        self._run.share_records()

    def _who_trains(self) -> str:
        return counted(len(self._run.training), "trial")

    def _progress(self) -> tuple[int, int | None]:
        """In batches of one trial, since the epochs after a drop are shorter."""
        position, per_epoch = self._position, self._batches_per_epoch
        began = position.fit_began_at_batch
        done = sum(max(t.record.batches - began, 0) for t in self._run.trials if not t.is_training)
        trials = len(self._run.training)
        done += trials * (position.batches - began)
        if not per_epoch:
            return done, None
        ahead = -trials * position.batches_in_epoch
        for epoch in range(self._epochs_done() + 1, self._options.epochs + 1):
            ahead += trials * per_epoch
            trials = self._options.left(trials, epoch)
        return done, done + ahead

    def _is_over(self) -> bool:
        return super()._is_over() or not self._run.training
