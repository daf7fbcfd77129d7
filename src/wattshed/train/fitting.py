"""One call of `fit`: epochs over a loader, with evaluations and a reason to stop."""

import time
from abc import ABC, abstractmethod
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from numbers import Real
from typing import Generic

import torch
from torch import Tensor, nn

from wattshed.model.errors import BadInputError
from wattshed.model.text import counted, quoted
from wattshed.model.units import format_duration
from wattshed.train.checkpoints.checkpointer import Checkpointer
from wattshed.train.display import Display
from wattshed.train.feed import BatchFeed
from wattshed.train.learners import central
from wattshed.train.options import Evaluate, check_count, check_positive
from wattshed.train.position import RunT
from wattshed.train.randomness import side_streams
from wattshed.train.run import TrainingRun


@dataclass(frozen=True)
class Evaluation:
    batches: int  # Trained on so far, by all learners of all ranks.
    seconds: float  # Spent in `fit` so far, evaluations and earlier attempts included.
    score: float


@dataclass(frozen=True)
class FitResult:
    """The whole run so far, with what came before a resumption."""

    epochs: int
    batches: int
    seconds: float
    losses: list[float]  # The learners' mean training loss in each finished epoch.
    evaluations: list[Evaluation]
    reached_target: bool


@dataclass(frozen=True)
class FitOptions:
    """`Trainer.fit` documents each of these."""

    epochs: int
    evaluate: Evaluate | None
    lower_is_better: bool
    time_limit_s: float | None
    evaluate_every: int | None = None
    target: float | None = None

    def __post_init__(self) -> None:
        check_count("epochs", self.epochs)
        check_positive("time_limit_s", self.time_limit_s)
        if self.evaluate_every is not None:
            check_count("evaluate_every", self.evaluate_every)
        if self.target is not None and not isinstance(self.target, Real):
            raise BadInputError(f"target must be a number, not {quoted(self.target)}.")
        needs_score = self.target is not None or self.evaluate_every is not None
        if (needs_score or self.evaluate is not None) and not callable(self.evaluate):
            raise BadInputError(
                "evaluate must be a function that takes the model and returns its score."
            )

    def is_met_by(self, score: float) -> bool:
        if self.target is None:
            return False
        return score <= self.target if self.lower_is_better else score >= self.target


class Fit(ABC, Generic[RunT]):
    """The epochs of a trainer or a sweep."""

    def __init__(
        self,
        checkpointer: Checkpointer[RunT],
        display: Display,
        feed: BatchFeed,
        options: FitOptions,
    ) -> None:
        self._checkpointer = checkpointer
        self._run = checkpointer.run
        self._position = self._run.position
        self._display = display
        self._feed = feed
        self._options = options
        self._batches_per_epoch = feed.batches_per_epoch
        self._began = time.monotonic() - self._position.seconds
        self._deadline = time.monotonic() + (options.time_limit_s or float("inf"))

    def run(self, call: int) -> None:
        """Train as the script's `call`-th fit, unless a checkpoint shows that it is done."""
        run, position = self._run, self._position
        run.take_loaded_weights(call)
        if call > position.fit:
            if position.batches_in_epoch:
                run.leave_epoch()
            position.fit, position.fit_began = call, position.epochs
            position.fit_began_at_batch = position.batches
        if call == position.fit and not self._is_over():
            run.begin()
            with self._checkpointer.listening(), self._display.bar():
                self._train()

    def _train(self) -> None:
        self._checkpointer.is_out_of_time = False
        while self._epoch():
            self._end_epoch()
            if self._is_over() or self._checkpointer.is_out_of_time:
                break
            self._checkpointer.save()
            self._checkpointer.save_or_stop()
        self._after_training()
        self._show()
        self._checkpointer.finish()

    def _epoch(self) -> bool:
        """Return whether it ran to its end."""
        run, checkpointer, position = self._run, self._checkpointer, self._position
        self._before_epoch()
        done = position.batches_in_epoch, run.own_batches_in_epoch
        with closing(self._feed.epoch(position.epochs, *done)) as batches:
            while True:
                before = position.batches
                dealt = list(islice(batches, run.batches_per_round))
                if checkpointer.round(dealt, self._deadline) is None:
                    return True
                position.seconds = time.monotonic() - self._began
                if self._stops_after_round(before) or checkpointer.is_out_of_time:
                    return False
                if self._display.is_due():
                    self._show()
                checkpointer.save_or_stop()

    def _end_epoch(self) -> None:
        position = self._position
        if position.batches_in_epoch == 0:
            raise BadInputError(
                f"the loader gave no batches in epoch {position.epochs + 1}. "
                + (
                    "An iterator is used up after one epoch: pass a list or a DataLoader."
                    if self._epochs_done()
                    else "Is the dataset empty, or smaller than one batch with drop_last=True?"
                )
            )
        self._batches_per_epoch = position.batches_in_epoch
        summary = self._close_epoch()
        self._display.line(
            f"epoch {self._epochs_done()}/{self._options.epochs}: {summary}, "
            + format_duration(position.seconds)
        )

    def _show(self) -> None:
        epoch = min(self._epochs_done() + 1, self._options.epochs)
        label = f"epoch {epoch}/{self._options.epochs}, {self._who_trains()}"
        self._display.update(*self._progress(), label)

    def _progress(self) -> tuple[int, int | None]:
        """The work done in this call, and all of it if that is known."""
        done = self._position.batches - self._position.fit_began_at_batch
        return done, self._batches_per_epoch and self._batches_per_epoch * self._options.epochs

    def _epochs_done(self) -> int:
        return self._position.epochs - self._position.fit_began

    def _is_over(self) -> bool:
        return self._epochs_done() >= self._options.epochs

    @abstractmethod
    def _before_epoch(self) -> None: ...

    @abstractmethod
    def _stops_after_round(self, batches_before: int) -> bool: ...

    @abstractmethod
    def _close_epoch(self) -> str:
        """Score the epoch and end it. Return how it went, in a few words."""

    @abstractmethod
    def _after_training(self) -> None: ...

    @abstractmethod
    def _who_trains(self) -> str: ...


class TrainerFit(Fit[TrainingRun]):
    def result(self) -> FitResult:
        position = self._position
        return FitResult(
            epochs=position.epochs,
            batches=position.batches,
            seconds=position.seconds,
            losses=list(position.losses),
            evaluations=[Evaluation(*each) for each in position.evaluations],
            reached_target=self._has_reached_target(),
        )

    def _before_epoch(self) -> None:
        if self._run.reviews is not None:
            done, total = self._progress()
            self._run.reviews.batches_ahead = (total or 0) - done

    def _stops_after_round(self, batches_before: int) -> bool:
        every = self._options.evaluate_every
        if not every or self._position.batches // every == batches_before // every:
            return False
        self._score()
        return self._has_reached_target()

    def _close_epoch(self) -> str:
        score = self._score()
        self._run.end_epoch(score)
        loss = f"loss {self._position.losses[-1]:.4g}"
        return loss if score is None else f"{loss}, score {score:.4g}"

    def _after_training(self) -> None:
        self._score()

    def _who_trains(self) -> str:
        return counted(self._run.team.count * self._run.transport.ranks, "learner")

    def _score(self) -> float | None:
        """Evaluate the central model as it stands, once. Ranks' scores are averaged."""
        evaluate, position, setup = self._options.evaluate, self._position, self._run.setup
        if evaluate is None:
            return None
        if not position.evaluations or position.evaluations[-1][0] != position.batches:
            self._run.publish()
            scores = setup.transport.exchange(score_of(setup.model, evaluate, setup.layout.device))
            position.seconds = time.monotonic() - self._began
            # Not a sum over a count: equal scores must give just that score, to meet a target.
            mean = scores[0] + sum(score - scores[0] for score in scores[1:]) / len(scores)
            position.evaluations.append((position.batches, position.seconds, mean))
        return position.evaluations[-1][2]

    def _has_reached_target(self) -> bool:
        return any(
            batches > self._position.fit_began_at_batch and self._options.is_met_by(score)
            for batches, _, score in self._position.evaluations[-1:]
        )

    def _is_over(self) -> bool:
        return super()._is_over() or self._has_reached_target()


def score_of(model: nn.Module, evaluate: Evaluate, device: torch.device) -> float:
    with central.evaluating(model), side_streams(device):
        score = evaluate(model)
    if isinstance(score, Real) or (isinstance(score, Tensor) and score.numel() == 1):
        return float(score)
    raise BadInputError(f"evaluate must return one number, not {type(score).__name__}.")
