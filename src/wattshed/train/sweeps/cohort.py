"""Trials that take their steps at once: learners that no rule keeps together."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor, nn

from wattshed.model.errors import BadInputError
from wattshed.train.batches import Batch, form, host_copy, map_leaves
from wattshed.train.engines.base import Loop, is_out_of_memory
from wattshed.train.engines.matching import plain_attributes, put_attributes
from wattshed.train.group import Group
from wattshed.train.learners import central
from wattshed.train.learners.copies import Learners
from wattshed.train.learners.loss import ROUNDS_PER_READ, Criterion
from wattshed.train.learners.optimizers import Optimizers
from wattshed.train.options import Say
from wattshed.train.sweeps.trial import Seat, Trial


@contextmanager
def keeping_error(errors: dict[int, Exception], key: int) -> Iterator[None]:
    """Around one trial's work. An error that is the script's or the machine's is still raised."""
    try:
        yield
    except Exception as error:
        if isinstance(error, BadInputError | OSError) or is_out_of_memory(error):
            raise
        errors[key] = error


class IsolatedLoop(Loop):
    """The loop for learners that must not affect each other, even by raising an error."""

    errors: dict[int, Exception]  # Of the last round, by row.

    def backward(self, batches: Sequence[Batch]) -> Tensor:
        self.errors = {}
        return super().backward(batches)

    def _pass(self, row: int, batch: Batch) -> Tensor:
        # All have the same batch, and a model may change its input in place.
        own = map_leaves(lambda leaf: leaf.clone() if isinstance(leaf, Tensor) else leaf, batch)
        # Some losses raise on NaN, where others return it.
        with keeping_error(self.errors, row), self._learners.drawing(row):
            return super()._pass(row, own)
        return torch.full((), math.nan, device=self._learners.layout.device)

    def _check_for_gradient(self) -> None:
        if not self.errors:
            super()._check_for_gradient()


class IsolatedOptimizers(Optimizers):
    """One that factorises a matrix, as Shampoo does, raises when its trial diverges."""

    errors: dict[int, Exception]  # Of the last step, by row.

    def step(self, rows: Sequence[int]) -> None:
        self.errors = {}
        super().step(rows)

    def _step_alone(self, row: int) -> None:
        with keeping_error(self.errors, row):
            super()._step_alone(row)


class Cohort(Group):
    loop: IsolatedLoop
    optimizers: IsolatedOptimizers

    def __init__(self, trials: Sequence[Trial], seat: Seat, say: Say) -> None:
        self.trials = list(trials)
        self.seat = seat
        layout, options = trials[0].layout, trials[0].options
        for trial in trials:
            trial.check_structure()
        models = [trial.model.to(layout.device) for trial in trials]
        learners = Learners(models, layout, [trial.streams for trial in trials])
        optimizers = IsolatedOptimizers([trial.options.optimizer for trial in trials], learners)
        super().__init__(learners, optimizers, Criterion(options, layout.device), options, say)
        self.loop = IsolatedLoop(learners, self.criterion, None)
        is_alone = self.count == 1 and seat.engine in ("vectorised", "compiled")
        self.wanted_engine = "loop" if is_alone else seat.engine
        self.latest_losses = torch.zeros(0)
        self._unread: list[tuple[Tensor, bool]] = []  # And whether the seat's engine gave them.
        self._is_published = True  # While it is, the trials' modules may be ahead of the learners.
        self._frozen_sums = [_sums(_frozen(model)) for model in models]
        self._read_models()
        for row, trial in enumerate(trials):
            central.set_modes(learners.each[row].module, trial.modes)
            if trial.optimizer_state is not None:
                optimizers.load_state(row, trial.optimizer_state)
            if trial.objective is not None:
                self.criterion.load_state(trial.objective)
        optimizers.set_options({row: each.schedule.options() for row, each in enumerate(trials)})

    @property
    def is_whole(self) -> bool:
        return all(trial.is_training for trial in self.trials)

    def train(self, batches: Sequence[Batch]) -> int:
        """Give every trial each batch, until one is seen to stop. Return how many they had."""
        if self._is_published:
            self._take_edits()
        keeps_turn = self.count == 1 and self.engine is self.loop
        with self.learners.drawing(0) if keeps_turn else nullcontext():
            for done, batch in enumerate(batches, 1):
                self._round([batch] * self.count)
                if not self.is_whole:
                    return done
        return len(batches)

    def _take_edits(self) -> None:
        """Go on from the trials' modules, which the script may have changed."""
        needs_loop = False
        for row, trial in enumerate(self.trials):
            trial.check_structure()
            own, sums = self.learners.each[row].module, _sums(_frozen(trial.model))
            if sums != self._frozen_sums[row]:
                self._frozen_sums[row], needs_loop = sums, True
                for copy, given in zip(_frozen(own), _frozen(trial.model), strict=True):
                    copy.data = given.to(copy.device)
            needs_loop |= form(list(own.buffers())) != form(list(trial.model.buffers()))
        self._read_models()
        if needs_loop and self.engine is not self.loop:  # The others hold on to the old tensors.
            self._say("Using the loop engine: a frozen weight or a buffer's shape was changed.")
            self.engine = self.loop

    def _read_models(self) -> None:
        learners, layout = self.learners, self.learners.layout
        for row, trial in enumerate(self.trials):
            layout.fill_rows([rows[row] for rows in learners.weights], layout.read(trial.model))
            learners.load_buffers(row, dict(trial.model.named_buffers()))
        self._read_sums = [_sums(_trained(trial.model)) for trial in self.trials]

    def _round(self, batches: Sequence[Batch]) -> None:
        changes = [trial.schedule.take_changes()[0] for trial in self.trials]
        if any(changes):
            self.optimizers.set_options({row: each for row, each in enumerate(changes) if each})
        # A run may resume at an epoch's short last batch, and an engine serves one form alone.
        if self.engine is None and repr(form(batches[0])) == self.seat.form:
            self._start_engine(batches)
        engine, self.latest_losses = self._backward(batches)
        self._step(range(self.count))
        self._is_published = False
        late_errors = self.optimizers.errors
        for row, trial in enumerate(self.trials):
            if trial.schedule.scheduler is not None:
                with keeping_error(late_errors, row):
                    trial.schedule.after_batches(1)
        self._unread.append((self.latest_losses, engine.name == self.seat.engine))
        errors = self.loop.errors if engine is self.loop else {}
        is_due = self.latest_losses.is_cpu or len(self._unread) == ROUNDS_PER_READ
        if errors or late_errors or is_due:
            self.read_losses(errors)
        for row, error in late_errors.items():
            if (trial := self.trials[row]).is_training:
                trial.fail(error, f"after batch {trial.record.batches:,}")

    def _start_engine(self, batches: Sequence[Batch]) -> None:
        notes = self.choose_engine(batches)
        if self.engine is self.loop:  # That it works has been said, when it was timed.
            for note in notes:
                self._say(note)

    def read_losses(self, errors: dict[int, Exception] | None = None) -> None:
        """Enter the losses in the trials' records. `errors` are those of the last round."""
        unread, self._unread = self._unread, []
        for left, (losses, is_as_timed) in enumerate(unread, 1 - len(unread)):
            for row, (trial, loss) in enumerate(zip(self.trials, losses.tolist(), strict=True)):
                if trial.is_training:
                    error = errors.get(row) if errors and not left else None
                    self._enter(trial, loss, error, is_as_timed=is_as_timed)

    def _enter(
        self, trial: Trial, loss: float, error: Exception | None, *, is_as_timed: bool
    ) -> None:
        record, seat = trial.record, self.seat
        if math.isfinite(loss):
            record.batches += 1
            record.loss_in_epoch += loss
            record.alone_s += seat.alone_s
            record.together_s += seat.together_s if is_as_timed else seat.alone_s
        elif error is None:
            word = "NaN" if math.isnan(loss) else "infinite"
            trial.stop("diverged", f"its loss became {word} at batch {record.batches + 1:,}")
        else:
            trial.fail(error, f"at batch {record.batches + 1:,}")

    def publish(self) -> None:
        """Bring the trials' own modules up to date."""
        if self._is_published:
            return
        learners, layout = self.learners, self.learners.layout
        for trial, sums in zip(self.trials, self._read_sums, strict=True):
            trial.check_structure()
            if _sums(_trained(trial.model)) != sums:
                self._read_sums = [_sums(_trained(each.model)) for each in self.trials]
                raise BadInputError(
                    f"the model of {trial.name} was changed while it was out of date, so the "
                    "change was not trained on. After a step, take it from sweep.models again."
                )
        learners.attribute_sync.catch_up()
        for row, (trial, learner) in enumerate(zip(self.trials, learners.each, strict=True)):
            weights = torch.cat([rows[row].to(layout.dtype) for rows in learners.weights])
            central.publish(trial.model, layout, weights, dict(learner.module.named_buffers()))
            attributes = plain_attributes(learner.module).items()
            put_attributes(trial.model, {at: x for at, x in attributes if at[1] != "training"})
        learners.attribute_sync.catch_up()
        self._is_published = True

    def hand_back(self) -> None:
        """Leave with each trial all that it needs to go on in another cohort."""
        self.read_losses()
        self.publish()
        for row, trial in enumerate(self.trials):
            trial.optimizer_state = host_copy(self.optimizers.state(row))
            trial.objective = self.criterion.state()


def _frozen(model: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in model.parameters() if not parameter.requires_grad]


def _trained(model: nn.Module) -> list[Tensor]:
    return [*(each for each in model.parameters() if each.requires_grad), *model.buffers()]


def _sums(tensors: Iterable[Tensor]) -> str:
    """They show a change that is made through `.data` too. As text, NaN equals itself."""
    wide = ((t.detach(), torch.promote_types(t.dtype, torch.float64)) for t in tensors)
    return repr([tensor.sum(dtype=dtype).item() for tensor, dtype in wide])
