"""`race`: short trials that compare the ways to train one model."""

import copy
import math
import socket
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, IterableDataset

from wattshed.client.progress import progress
from wattshed.metering.measure import Measurement, cuda_device_ids, measure
from wattshed.model.errors import BadInputError
from wattshed.train.batches import Batch, joined
from wattshed.train.feed import length_of, loading_options
from wattshed.train.fitting import FitResult
from wattshed.train.learners.loss import DivergedError
from wattshed.train.options import (
    EngineName,
    Evaluate,
    Loss,
    MixedPrecision,
    OptimizerFactory,
    Options,
    RuleName,
    check_count,
)
from wattshed.train.randomness import side_streams
from wattshed.train.standings import Outcome, Race, Trial
from wattshed.train.trainer import Trainer

_CHECKS_PER_EPOCH = 10
_BATCHES_PER_CHECK = 200  # For a loader that does not know its length.


@dataclass(frozen=True)
class _Entry:
    name: str
    rule: RuleName = "average"
    learners: int = 1
    batch_factor: int = 1
    lr_factor: float = 1.0


class _TrialTrainer(Trainer):
    _reports_to_queue = False  # The race reports its trials instead.

    def gpus(self) -> list[str]:
        """Those of this host's ranks."""
        own = []
        if self.device.type == "cuda":
            uuid = torch.cuda.get_device_properties(self.device).uuid
            own = cuda_device_ids(self.device.index, str(uuid))
        ranks = self._transport.exchange((here := socket.gethostname(), own))
        return [gpu for host, gpus in ranks if host == here for gpu in gpus]


def race(
    model: nn.Module,
    optimizer: OptimizerFactory,
    loss: Loss,
    loader: Iterable[Batch],
    *,
    evaluate: Evaluate,
    target: float,
    lower_is_better: bool = False,
    learners: int = 4,
    time_limit_s: float = 60,
    evaluate_every: int | None = None,
    moving_average: float | None = None,
    mixed_precision: MixedPrecision | None = None,
    clip_norm: float | None = None,
    engine: EngineName = "auto",
    device: str | torch.device | None = None,
    quiet: bool = False,
) -> Race:
    """Train copies of `model` until `evaluate` reaches `target`, for at most `time_limit_s` each.

    The trials are the three rules with `learners` learners, one learner, and one learner with a
    batch that many times larger, at three learning rates. All start from the same weights, and are
    scored after the same numbers of samples. The other arguments are those of `Trainer` and `fit`.
    """
    entries = _entries(learners)
    if isinstance(loader, Iterator):
        raise BadInputError("a race reads its data many times. Pass a list or a DataLoader.")
    rounds_per_check = math.ceil(_batches_per_check(loader, evaluate_every) / learners)
    Options(optimizer, loss, moving_average=moving_average)  # Checked before they are wrapped.

    def trainer_for(entry: _Entry) -> _TrialTrainer:
        return _TrialTrainer(
            copy.deepcopy(model),
            lambda parameters: _with_lr_scaled(optimizer(parameters), entry.lr_factor),
            loss,
            learners=entry.learners,
            rule=entry.rule,
            moving_average=moving_average and moving_average**entry.batch_factor,
            mixed_precision=mixed_precision,
            clip_norm=clip_norm,
            engine="loop" if (engine, entry.learners) == ("vectorised", 1) else engine,
            device=device,
            quiet=True,
        )

    def fit(trainer: Trainer, batch_factor: int, limit_s: float) -> FitResult | None:
        with side_streams(trainer.device), suppress(DivergedError):
            return trainer.fit(
                _enlarged(loader, batch_factor),
                sys.maxsize,
                evaluate=evaluate,
                evaluate_every=rounds_per_check * learners // batch_factor,
                target=target,
                lower_is_better=lower_is_better,
                time_limit_s=limit_s,
            )
        return None

    def run(entry: _Entry) -> Trial:
        trainer = trainer_for(entry)
        with warnings.catch_warnings(), measure(devices=trainer.gpus()) as used:
            # The verdict says so once, for the whole race.
            warnings.filterwarnings("ignore", "wattshed.measure: .* too short")
            result = fit(trainer, entry.batch_factor, time_limit_s)
        return _trial(entry.name, trainer.engine, result, used)

    # One round first, so that no trial pays for what PyTorch loads on first use.
    fit(trainer_for(entries[0]), 1, limit_s=1e-9)
    leads = not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0
    trials = []
    for entry in entries:
        trials.append(run(entry))
        if leads:
            progress(len(trials), len(entries))
        if leads and not quiet:
            print(f"{len(trials)}/{len(entries)} {trials[-1]}", file=sys.stderr, flush=True)
    return Race(target, lower_is_better, trials)


def _entries(learners: int) -> list[_Entry]:
    check_count("learners", learners)
    if learners == 1:
        raise BadInputError("a race compares one learner with several. Use learners=2 or more.")
    return [
        _Entry(f"SMA, {learners} learners", "sma", learners),
        _Entry(f"gradient averaging, {learners} learners", "average", learners),
        _Entry(f"local SGD, {learners} learners", "local", learners),
        _Entry("one learner"),
        *(
            _Entry(f"batch x{learners}, lr x{f:.3g}", batch_factor=learners, lr_factor=f)
            for f in (1, math.sqrt(learners), learners)
        ),
    ]


def _batches_per_check(loader: object, asked: int | None) -> int:
    if asked is not None:
        check_count("evaluate_every", asked)
        return asked
    length = length_of(loader)
    return math.ceil(length / _CHECKS_PER_EPOCH) if length else _BATCHES_PER_CHECK


def _trial(name: str, engine: str | None, result: FitResult | None, used: Measurement) -> Trial:
    outcome: Outcome = "diverged"
    if result is not None:
        outcome = "reached" if result.reached_target else "out of time"
    scores = [] if result is None else result.evaluations
    return Trial(name, outcome, used.seconds, used.energy_j, used.energy_source, engine, scores)


def _with_lr_scaled(optimizer: Optimizer, factor: float) -> Optimizer:
    for group in optimizer.param_groups if factor != 1 else ():
        group["lr"] = group["lr"] * factor
    return optimizer


def _enlarged(loader: Iterable[Batch], factor: int) -> Iterable[Batch]:
    if factor == 1:
        return loader
    if not isinstance(loader, DataLoader) or loader.batch_size is None:
        return _Joined(loader, factor)
    # Its own collate function makes the larger batch, since that one may pad.
    return DataLoader(
        loader.dataset,
        loader.batch_size * factor,
        sampler=None if isinstance(loader.dataset, IterableDataset) else loader.sampler,
        **loading_options(loader),
    )


@dataclass
class _Joined:
    loader: Iterable[Batch]
    factor: int

    def __iter__(self) -> Iterator[Batch]:
        batches = iter(self.loader)
        while group := list(islice(batches, self.factor)):
            try:
                yield joined(group)
            except RuntimeError:
                raise BadInputError(
                    "the batches differ in shape, so they cannot be joined into larger ones. Pass "
                    "a DataLoader with a batch_size."
                ) from None
