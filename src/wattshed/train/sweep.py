"""`Sweep`: many independent trials, trained together."""

import os
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import closing
from itertools import islice
from numbers import Integral
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from wattshed.model.errors import BadInputError, located
from wattshed.model.text import quoted
from wattshed.train.batches import Batch
from wattshed.train.checkpoints.checkpointer import Checkpointer, Contents
from wattshed.train.checkpoints.folder import SWEEP_FORMAT
from wattshed.train.driver import Driver
from wattshed.train.feed import BatchFeed
from wattshed.train.options import (
    MAX_LEARNERS,
    EngineName,
    Evaluate,
    Loss,
    MixedPrecision,
    Options,
    SchedulerUnit,
    check_count,
)
from wattshed.train.randomness import side_streams
from wattshed.train.sweeps.fitting import SweepFit, SweepOptions, SweepResult, result_of
from wattshed.train.sweeps.run import SweepRun
from wattshed.train.sweeps.state import capture, restore
from wattshed.train.sweeps.trial import ModelFactory, Settings, Trial, check_takes_trial, describe
from wattshed.train.transport import Transport, connect


class Sweep(Driver[SweepRun]):
    """Trains a model for each of `trials` on the same batches. Each ends as it would alone.

    Args:
        model: Makes a trial's module from its settings, once, under its seed.
        optimizer: Makes an optimizer from a trial's parameters and its settings.
        loss: Takes a trial's module and one batch, and returns a scalar.
        trials: Each one's settings, as a dict. "seed" is 0 unless it is given.
        scheduler: Makes a scheduler, or None, from a trial's optimizer and its settings.
        at_once: The most that take their steps at once on a device, or "auto" to time it.
        data_seed: Seeds the loader's shuffle and augmentation in `fit`.

    The rest are as for `Trainer`, and apply to each trial alone.
    """

    def __init__(
        self,
        model: ModelFactory,
        optimizer: Callable[[Any, Any], Optimizer],
        loss: Loss,
        trials: Iterable[Settings],
        *,
        scheduler: Callable[[Optimizer, Any], Any] | None = None,
        scheduler_unit: SchedulerUnit | None = None,
        mixed_precision: MixedPrecision | None = None,
        clip_norm: float | None = None,
        at_once: int | Literal["auto"] = "auto",
        engine: EngineName = "auto",
        data_seed: int = 0,
        device: str | torch.device | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
        checkpoint_every_s: float = 300,
        quiet: bool = False,
    ) -> None:
        check_takes_trial("model", model, "trial")
        check_takes_trial("optimizer", optimizer, "parameters", "trial")
        if scheduler is not None:
            check_takes_trial("scheduler", scheduler, "optimizer", "trial")
        if at_once != "auto":
            check_count("at_once", at_once, most=MAX_LEARNERS)
        if not isinstance(data_seed, Integral):
            raise BadInputError(f"data_seed must be a whole number, not {quoted(data_seed)}.")
        factories: dict[str, Any] = {"optimizer": optimizer, "scheduler": scheduler}
        options = Options(
            **factories,  # Each trial binds its settings to them.
            loss=loss,
            learners=at_once,
            scheduler_unit=scheduler_unit,
            mixed_precision=mixed_precision,
            clip_norm=clip_norm,
            engine=engine,
            checkpoint_every_s=checkpoint_every_s,
        )
        settings = _checked(trials)
        transport = connect(None, device)
        super().__init__(transport, quiet=quiet)
        transport.check_same(
            trials=list(map(describe, settings)), data_seed=data_seed, checkpoint=checkpoint is None
        )
        built = []
        for number, each in enumerate(settings):
            with located(f"trial {number}"):
                built.append(Trial(number, each, model, options, transport))
        self._run = SweepRun(built, options, transport, self._display.say, int(data_seed))
        contents = Contents(SWEEP_FORMAT, capture, restore)
        self._checkpointer = Checkpointer(self._run, contents, checkpoint)

    def fit(
        self,
        loader: Iterable[Batch],
        epochs: int = 1,
        *,
        evaluate: Evaluate | None = None,
        lower_is_better: bool = False,
        drop_after: Collection[int] = (),
        keep: float = 0.5,
        time_limit_s: float | None = None,
    ) -> SweepResult:
        """Train for `epochs`, less whatever a checkpoint shows that this call has already done.

        Args:
            loader: A DataLoader, or any iterable of batches. Every trial gets every batch.
            evaluate: Takes a trial's model and returns its score, after each epoch.
            lower_is_better: Whether the score is an error rather than an accuracy.
            drop_after: The epochs, counted from 1, after which the worst trials stop. They are
                ranked by score or, with no `evaluate`, by training loss.
            keep: The share of trials that go on at each drop, rounded up.
            time_limit_s: Stop after this long.
        """
        options = SweepOptions(
            epochs, evaluate, lower_is_better, time_limit_s, drop_after=drop_after, keep=keep
        )
        run = self._run
        self._transport.check_same(
            epochs=epochs, drop_after=sorted(drop_after), keep=keep, lower_is_better=lower_is_better
        )
        run.reads_ahead = True
        if evaluate is not None:
            run.lower_is_better = bool(lower_is_better)
        feed = BatchFeed(loader, Transport(self.device), run.position.seed, sharded=False)
        with closing(feed), side_streams(self.device):
            if self._transport.ranks > 1:
                feed.check_same_on(self._transport)
            SweepFit(self._checkpointer, self._display, feed, options).run(self._fits)
        self._fits += 1
        result = self.result
        for line in str(result).splitlines():
            self._display.line(line)
        return result

    def step(self, batch: Batch) -> Tensor:
        """One step of every trial, in your own loop.

        Returns each trial's loss: NaN for one that has stopped, or that another rank trains.
        """
        self._run.reads_ahead = False
        self._run.begin()
        losses = self._checkpointer.round([batch])
        self._checkpointer.save_or_stop()
        assert losses is not None
        return losses

    def end_epoch(
        self, evaluate: Evaluate | None = None, *, lower_is_better: bool = False
    ) -> SweepResult:
        """In your own loop: note each trial's loss and score, and step schedulers by the epoch."""
        if evaluate is not None:
            self._run.lower_is_better = bool(lower_is_better)
        if self._run.position.batches_in_epoch:
            self._run.end_epoch(evaluate)
        return self.result

    def drop(self, *numbers: int) -> None:
        """Stop the trials at these places in `trials`. Every rank must call it alike."""
        trials = self._run.trials
        for number in numbers:
            if not isinstance(number, Integral) or not 0 <= number < len(trials):
                raise BadInputError(
                    f"there is no trial {quoted(number)}. They go from 0 to {len(trials) - 1}."
                )
        reason = f"the script dropped it after batch {self.batches:,}"
        self._run.drop([trials[number] for number in numbers], reason)

    @property
    def models(self) -> list[nn.Module]:
        """Each trial's module, up to date. Training goes on from any values that you put in it."""
        self._run.publish_alone()
        return [trial.model for trial in self._run.trials]

    @property
    def result(self) -> SweepResult:
        """How the trials stand."""
        for cohort in self._run.cohorts:
            cohort.read_losses()
        return result_of(self._run)


def _checked(trials: Iterable[Settings]) -> list[Settings]:
    is_list = isinstance(trials, Iterable) and not isinstance(trials, Mapping | str)
    listed = list(islice(trials, MAX_LEARNERS + 1)) if is_list else []
    if not listed or not all(isinstance(each, Mapping) for each in listed):
        raise BadInputError(
            "trials must be a list with a dict for each trial, such as "
            '[{"lr": lr, "seed": 0} for lr in (0.01, 0.1)].'
        )
    if len(listed) > MAX_LEARNERS:
        raise BadInputError(f"there are more trials than the limit of {MAX_LEARNERS:,}.")
    return listed
