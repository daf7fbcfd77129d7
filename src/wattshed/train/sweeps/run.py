"""A sweep's run: every rank gives all the batches to its own share of the trials."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from wattshed.model.errors import BadInputError, WattshedError
from wattshed.model.text import counted
from wattshed.train.batches import Batch, digest, tensors, to_device
from wattshed.train.engines.base import is_out_of_memory
from wattshed.train.fitting import score_of
from wattshed.train.learners import central
from wattshed.train.options import Evaluate, Options, Say
from wattshed.train.position import Requests, Run
from wattshed.train.randomness import OwnStreams
from wattshed.train.sweeps.cohort import Cohort, keeping_error
from wattshed.train.sweeps.kinds import grouped
from wattshed.train.sweeps.seating import Seating
from wattshed.train.sweeps.trial import Trial
from wattshed.train.transport import Transport

# On a CPU, cohorts that take turns each do several batches in a row, so that their weights stay in
# the cache. A signal waits for the round, and the batches wait in memory.
_MAX_BATCHES = 64
_MAX_ROUND_S = 1.0
_MAX_ROUND_BYTES = 2**27


class SweepRun(Run):
    def __init__(
        self, trials: list[Trial], options: Options, transport: Transport, say: Say, seed: int
    ) -> None:
        super().__init__(options, transport, say, seed)
        _check_apart(trials)
        self.trials = trials
        self.reads_ahead = False  # Whether a round may have several batches.
        self.lower_is_better = False  # Of the trials' scores.
        self.cohorts: list[Cohort] = []
        self.saved_models: list[dict[str, Any]] = []  # A checkpoint's, until training goes on.
        self._batches_per_round = 1
        self._script_streams = OwnStreams(transport.device)
        self._known_stopped: set[int] = set()

    @property
    def batches_per_round(self) -> int:
        return self._batches_per_round

    @property
    def training(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.is_training]

    @property
    def own(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.rank == self.transport.rank]

    def begin(self) -> None:
        super().begin()
        self.saved_models = []

    def take_loaded_weights(self, fit: int) -> None:
        if self.position.fit < fit:
            self.saved_models = []
        for trial, saved in zip(self.trials, self.saved_models, strict=False):
            if digest(trial.model.state_dict()) != digest(saved):
                self.say(f"Trial {trial.number} goes on from the checkpoint, not from your change.")
                central.load(trial.model, saved)

    def round(self, batches: Sequence[Batch], requests: Requests) -> Tensor | None:
        """Give every trial all of `batches`. Return each one's last loss, or NaN if it had none."""
        if not batches:
            return None
        began, device = time.monotonic(), self.transport.device
        losses = torch.full((len(self.trials),), math.nan, dtype=torch.float64, device=device)
        if device.type != "cpu":
            batches = [to_device(batch, device) for batch in batches]
        self._script_streams.take()
        try:
            self._form_cohorts(batches[0])
            waiting, self.cohorts = self.cohorts, []
            try:
                while waiting:
                    self._train(waiting.pop(0), batches, losses)
            finally:
                self.cohorts += waiting
        finally:
            self._script_streams.put()
        self._advance(len(batches), len(batches))
        self._agree(batches, time.monotonic() - began, requests)
        return losses

    def _form_cohorts(self, batch: Batch) -> None:
        if self.cohorts:
            return
        trials = [trial for trial in self.own if trial.is_training]
        with _explaining_memory(len(trials)):
            if unseated := [trial for trial in trials if trial.seat is None]:
                Seating(self.options, batch, self.reads_ahead, self.say).seat(unseated)
            seats = grouped(trials, lambda trial: trial.seat)
            self.cohorts = [Cohort(each, seat, self.say) for seat, each in seats.items() if seat]

    def _train(self, cohort: Cohort, batches: Sequence[Batch], losses: Tensor) -> None:
        """Leave the cohort, or what is left of it, last in `self.cohorts`."""
        self.cohorts.append(cohort)
        while True:
            if cohort.is_whole:
                batches = batches[cohort.train(batches) :]
                for trial, loss in zip(cohort.trials, cohort.latest_losses, strict=True):
                    losses[trial.number] = loss
            if cohort.is_whole:
                return
            cohort.hand_back()
            rest, seat = [trial for trial in cohort.trials if trial.is_training], cohort.seat
            del cohort, self.cohorts[-1]  # Both might not fit in memory.
            if not rest:
                return
            cohort = Cohort(rest, seat, self.say)
            self.cohorts.append(cohort)
            if not batches:
                return

    def _agree(self, batches: Sequence[Batch], seconds: float, requests: Requests) -> None:
        """Settle with the other ranks what follows a round."""
        is_large, is_small = False, False
        if self.reads_ahead and self.transport.device.type == "cpu" and len(self.cohorts) > 1:
            size = len(batches) * sum(t.nbytes for t in tensors(batches[0]) if not t.is_sparse)
            share = max(seconds / _MAX_ROUND_S, size / _MAX_ROUND_BYTES)
            is_large, is_small = share > 1, share < 0.5
        has_news = any(not (t.is_training or t.number in self._known_stopped) for t in self.own)
        asked = (requests.stop, requests.save, requests.out_of_time, is_large, is_small, has_news)
        totals = map(bool, self.transport.start_counting(asked)())
        requests.stop, requests.save, requests.out_of_time, is_large, is_small, has_news = totals
        if is_large:
            self._batches_per_round = max(self._batches_per_round // 2, 1)
        elif is_small:
            self._batches_per_round = min(self._batches_per_round * 2, _MAX_BATCHES)
        if has_news:
            self.share_records()

    def share_records(self) -> None:
        """Let every rank know how each trial stands, and say which have stopped."""
        for cohort in self.cohorts:
            cohort.read_losses()
        for records in self.transport.exchange({t.number: t.record for t in self.own}):
            for number, record in records.items():
                self.trials[number].record = record
        news = [t for t in self.trials if not (t.is_training or t.number in self._known_stopped)]
        errors = [trial.error for trial in news if trial.error is not None]
        for trial in news:
            self._known_stopped.add(trial.number)
            self.say(f"Stopped {trial.name}: {trial.record.reason}.")
            trial.error = None  # Its traceback holds a cohort's tensors.
        if not self.training and any(trial.record.outcome == "failed" for trial in news):
            # Then the fault is the script's or the data's. It deserves its traceback, and the
            # last checkpoint must stay, to go on from once it is mended.
            raise errors[0] if errors else WattshedError("every trial that was left has failed.")

    def note_resumed(self) -> None:
        self._known_stopped = {trial.number for trial in self.trials if not trial.is_training}
        self._deal()

    def end_epoch(self, evaluate: Evaluate | None) -> None:
        for cohort in self.cohorts:
            cohort.read_losses()
            cohort.publish()
        errors: dict[int, Exception] = {}
        for trial in self.own:
            if trial.is_training:
                with keeping_error(errors, trial.number):
                    self._end_epoch_of(trial, evaluate)
        for number, error in errors.items():
            self.trials[number].fail(error, f"after epoch {self.position.epochs + 1}")
        self.leave_epoch()
        self.share_records()

    def _end_epoch_of(self, trial: Trial, evaluate: Evaluate | None) -> None:
        record, score = trial.record, None
        if not all(parameter.isfinite().all() for parameter in trial.model.parameters()):
            trial.stop("diverged", f"its weights were not finite after batch {record.batches:,}")
            return
        record.losses.append(record.loss_in_epoch / self.position.batches_in_epoch)
        if evaluate is not None:
            score = score_of(trial.model, evaluate, self.transport.device)
            record.scores.append(score)
        trial.schedule.after_epoch(record.losses[-1], score)

    def leave_epoch(self) -> None:
        super().leave_epoch()
        for trial in self.trials:
            trial.record.loss_in_epoch = 0.0

    def drop(self, trials: Sequence[Trial], reason: str) -> None:
        """Stop these, and spread the rest evenly again. Every rank must ask alike."""
        self.hand_back()
        self.cohorts = []
        for trial in trials:
            if trial.is_training:
                trial.stop("dropped", reason)
        self.share_records()
        for trial in self.trials:
            trial.seat = None
        was_own = self.own
        self._deal()
        leaving = {t.number: t.state() for t in was_own if t.rank != self.transport.rank}
        for states in self.transport.exchange(leaving):
            for number, state in states.items():
                self.trials[number].load_state(state)

    def _deal(self) -> None:
        """Share out the trials that have no seat among the ranks."""
        for place, trial in enumerate(each for each in self.training if each.seat is None):
            trial.rank = place % self.transport.ranks

    def hand_back(self) -> None:
        for cohort in self.cohorts:
            cohort.hand_back()

    def publish_alone(self) -> None:
        for cohort in self.cohorts:
            cohort.publish()

    def publish(self) -> None:
        self.publish_alone()
        self.share_records()
        if self.transport.ranks > 1:
            for states in self.transport.exchange({t.number: t.state() for t in self.own}):
                for number, state in states.items():
                    if self.trials[number].rank != self.transport.rank:
                        self.trials[number].load_state(state | {"optimizer": None})


@contextmanager
def _explaining_memory(trials: int) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise WattshedError(
            f"the weights of {counted(trials, 'trial')} do not fit on one device. Spread them over "
            "more with torchrun, or split them between jobs."
        ) from error


def _check_apart(trials: Sequence[Trial]) -> None:
    owners: dict[int, int] = {}
    for trial in trials:
        trained = [(n, p) for n, p in trial.model.named_parameters() if p.requires_grad]
        for name, tensor in (*trained, *trial.model.named_buffers()):
            if (owner := owners.setdefault(id(tensor), trial.number)) != trial.number:
                raise BadInputError(
                    f"trials {owner} and {trial.number} share {name}. Build a new model for each "
                    "trial, or return copy.deepcopy(model)."
                )
