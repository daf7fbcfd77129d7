"""`Trainer`: one model, trained by several learners."""

import os
from collections.abc import Iterable, Sequence
from contextlib import closing
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from wattshed.model.errors import BadInputError
from wattshed.model.text import counted
from wattshed.train.batches import Batch, host_copy
from wattshed.train.checkpoints.checkpointer import Checkpointer, Contents
from wattshed.train.checkpoints.folder import TRAINER_FORMAT
from wattshed.train.checkpoints.state import capture, restore
from wattshed.train.driver import Driver
from wattshed.train.feed import BatchFeed
from wattshed.train.fitting import FitOptions, FitResult, TrainerFit
from wattshed.train.learners import central
from wattshed.train.options import (
    EngineName,
    Evaluate,
    Loss,
    MixedPrecision,
    OptimizerFactory,
    Options,
    RuleName,
    SchedulerFactory,
    SchedulerUnit,
)
from wattshed.train.run import TrainingRun
from wattshed.train.transport import connect


class Trainer(Driver[TrainingRun]):
    """Trains `model` with several learners on each device, under `python` or `torchrun` alike.

    Args:
        model: Any module. It is moved to the device, and becomes the central model.
        optimizer: Makes an optimizer from a learner's parameters. `parameters.model` is that
            learner's module, for groups chosen by layer.
        loss: Takes a learner's module and one batch, and returns a scalar.
        learners: How many on each device, or "auto" to start with one and tune.
        rule: "sma" for model averaging, "average" for gradient averaging, "local" for local SGD.
        alpha: How hard SMA pulls a learner toward the central model. Default: 1 / all learners.
        central_momentum: The central model's momentum. Default: 0.9, or 0 with a period.
        period: Rounds between synchronisations. Default: 1, or 8 for "local".
        moving_average: The decay, for each batch, of an average that becomes the result.
        scheduler: Makes a learning-rate scheduler from an optimizer.
        scheduler_unit: "epoch", or "batch" for one step for each batch of any learner.
            Default: "batch" for OneCycleLR and CyclicLR, else "epoch".
        mixed_precision: "bf16" or "fp16" to autocast to. The weights keep their own type.
        clip_norm: The largest norm of a learner's gradient.
        engine: "auto" for the fastest that matches the loop. A named one must still match it.
        compile: Whether "auto" also tries the compiled engine, which is slow to start.
        device: Default: this rank's GPU, if there is one.
        checkpoint: A folder to save in, and to resume from if it holds a checkpoint.
        checkpoint_every_s: Seconds between checkpoints, besides one after each epoch.
        quiet: Show no progress bar and no notes.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: OptimizerFactory,
        loss: Loss,
        *,
        learners: int | Literal["auto"] = "auto",
        rule: RuleName = "sma",
        alpha: float | None = None,
        central_momentum: float | None = None,
        period: int | None = None,
        moving_average: float | None = None,
        scheduler: SchedulerFactory | None = None,
        scheduler_unit: SchedulerUnit | None = None,
        mixed_precision: MixedPrecision | None = None,
        clip_norm: float | None = None,
        engine: EngineName = "auto",
        compile: bool = False,
        device: str | torch.device | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
        checkpoint_every_s: float = 300,
        quiet: bool = False,
    ) -> None:
        options = Options(
            optimizer=optimizer,
            loss=loss,
            learners=learners,
            rule=rule,
            alpha=alpha,
            central_momentum=central_momentum,
            period=period,
            moving_average=moving_average,
            scheduler=scheduler,
            scheduler_unit=scheduler_unit,
            mixed_precision=mixed_precision,
            clip_norm=clip_norm,
            engine=engine,
            compile=compile,
            checkpoint_every_s=checkpoint_every_s,
        )
        super().__init__(connect(model, device), quiet=quiet)
        self._transport.check_same(
            learners=learners, rule=rule, period=period, checkpoint=checkpoint is None
        )
        self._run = TrainingRun(model, options, self._transport, self._display.say)
        contents = Contents(TRAINER_FORMAT, capture, restore)
        self._checkpointer = Checkpointer(self._run, contents, checkpoint)
        if rule == "sma" and options.rounds_per_sync > 1 and options.mu > 0:
            self._display.say("Central momentum with a period above 1 can make training oscillate.")

    def fit(
        self,
        loader: Iterable[Batch],
        epochs: int = 1,
        *,
        evaluate: Evaluate | None = None,
        evaluate_every: int | None = None,
        target: float | None = None,
        lower_is_better: bool = False,
        time_limit_s: float | None = None,
        sharded: bool | None = None,
    ) -> FitResult:
        """Train for `epochs`, less whatever a checkpoint shows that this call has already done.

        Args:
            loader: A DataLoader, or any iterable of batches. Each batch goes to one learner.
            evaluate: Takes the central model and returns a score, after each epoch. Every rank
                calls it, in eval mode and without gradients.
            evaluate_every: Also evaluate after this many batches.
            target: Stop at the first score that is at least this good.
            lower_is_better: Whether the score is an error rather than an accuracy.
            time_limit_s: Stop after this long.
            sharded: Whether each rank's loader holds only its own part of the data. By default
                it does if the ranks' loaders differ in length or in their first batch.
        """
        options = FitOptions(
            epochs, evaluate, lower_is_better, time_limit_s, evaluate_every, target
        )
        self._transport.check_same(
            epochs=epochs,
            evaluate=evaluate is None,
            evaluate_every=evaluate_every,
            target=target,
            sharded=sharded,
        )
        seed = self._run.position.seed
        with closing(BatchFeed(loader, self._transport, seed, sharded=sharded)) as feed:
            if feed.is_sharded and sharded is None:
                self._display.say("The ranks' loaders differ, so each trains on all of its own.")
            fit = TrainerFit(self._checkpointer, self._display, feed, options)
            fit.run(self._fits)
        self._fits += 1
        return fit.result()

    def step(self, batches: Sequence[Batch]) -> Tensor:
        """One round of your own loop, with a batch for each of this device's learners.

        With fewer, the other learners sit the round out. With `learners="auto"` there may be more,
        and they take as many rounds as they need. Returns their mean loss.
        """
        if not isinstance(batches, list | tuple) or not batches:
            raise BadInputError("step takes a list with one batch for each learner.")
        if len(batches) > self.learners and self._run.reviews is None:
            raise BadInputError(
                f"step got {len(batches)} batches for {counted(self.learners, 'learner')}. "
                "Pass a list with one batch for each."
            )
        self._run.begin()
        losses, rest = [], batches
        while rest:
            now, rest = rest[: self.learners], rest[self.learners :]
            losses.append(self._checkpointer.round(now))
        self._checkpointer.save_or_stop()
        first, *others = (loss for loss in losses if loss is not None)
        return sum(others, first) / len(batches)

    def recalibrate(self, loader: Iterable[Batch]) -> None:
        """Measure the central model's batch-norm statistics afresh, on all of `loader`."""
        setup = self._run.setup
        central.recalibrate(self.model, setup.modes, setup.criterion, loader)

    def state_dict(self) -> dict[str, Any]:
        """A copy of the central model's `state_dict`, on the CPU. It loads without wattshed."""
        state: dict[str, Any] = host_copy(self.model.state_dict())
        return state

    @property
    def model(self) -> nn.Module:
        """The central model, or its moving average: the module that you passed, up to date."""
        self._run.publish_alone()
        return self._run.setup.model

    @property
    def optimizer(self) -> Optimizer:
        """Changes to its `param_groups` reach every learner. Do not step it."""
        return self._run.schedule.optimizer

    @property
    def scheduler(self) -> Any:
        """In your own loop, step it yourself after each epoch if that is its unit."""
        return self._run.schedule.scheduler

    @property
    def learners(self) -> int:
        """How many this device runs now."""
        return self._run.team.count

    @property
    def engine(self) -> str | None:
        """The engine in use. It is chosen in the first full round."""
        engine = self._run.team.engine
        return None if engine is None else engine.name

    @property
    def rounds(self) -> int:
        return self._run.position.rounds
