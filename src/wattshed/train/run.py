"""A run: one team after another, with the schedule, counters and result that outlive them."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from wattshed.model.text import counted
from wattshed.train.batches import Batch, to_device
from wattshed.train.learners import central
from wattshed.train.learners.layout import Layout, make_optimizer
from wattshed.train.learners.loss import Criterion, LossTracker, diverged
from wattshed.train.learners.rules import MovingAverage
from wattshed.train.options import Options, Say
from wattshed.train.position import Requests, Run
from wattshed.train.randomness import derive_seed, seed_streams
from wattshed.train.schedule import Schedule
from wattshed.train.team import Setup, Team, TeamState
from wattshed.train.transport import Transport
from wattshed.train.tuner import ReviewSchedule


class TrainingRun(Run):
    def __init__(self, model: nn.Module, options: Options, transport: Transport, say: Say) -> None:
        super().__init__(options, transport, say, seed=transport.lead(torch.initial_seed))
        central.prepare(model, transport)
        lead = make_optimizer(options.optimizer, model)
        layout = Layout(model, lead, transport.device)
        criterion = Criterion(options, transport.device)
        self.setup = Setup(options, model, central.get_modes(model), layout, criterion, transport)
        self.schedule = Schedule(options, lead)
        self.losses = LossTracker(transport)
        self.reviews = ReviewSchedule(self.setup) if options.learners == "auto" else None
        weights = layout.read(model)
        count = 1 if options.learners == "auto" else int(options.learners)
        self.team = Team(self.setup, count, TeamState(weights, {}, None), say)
        decay = options.moving_average
        self.average = None if decay is None else MovingAverage(decay, weights)
        self.mark_published()

    @property
    def batches_per_round(self) -> int:
        return self.team.count

    def begin(self) -> None:
        transport, position = self.transport, self.position
        # Ranks with one seed would all draw the same dropout masks.
        if not self._has_begun and self.saved_streams is None and transport.rank > 0:
            seed = derive_seed(position.seed, position.rounds, transport.rank)
            seed_streams(seed, transport.device)
        super().begin()

    def take_loaded_weights(self, fit: int) -> None:
        if not any(self.transport.exchange(self._checksum() != self._published_sum)):
            return
        if self.position.rounds and not self._has_begun and self.position.fit >= fit:
            self.publish()
            return
        central.broadcast(self.setup.model, self.transport)
        weights = self.setup.layout.read(self.setup.model)
        optimizer = self.team.start_for_another().optimizer if self.position.rounds else None
        self.replace_team(self.team.count, TeamState(weights, {}, optimizer))
        if self.average is not None:
            self.average.weights.copy_(weights)
        self.mark_published()

    def round(self, batches: Sequence[Batch], requests: Requests) -> Tensor | None:
        """Train on at most one batch for each learner, and return the sum of their losses.

        A rank with no batches takes part all the same; the result is None when no rank has any.
        `requests` comes back with those of every rank.
        """
        team, transport = self.team, self.transport
        shrink = team.count > 1 and team.engine is team.loop  # In turn, they gain nothing.
        asked = (len(batches), shrink, requests.stop, requests.save, requests.out_of_time)
        totals = transport.start_counting(asked)
        # A rank that has a batch knows that the round will take place, and need not wait to hear.
        loss = self._train(batches) if batches or totals()[0] else None
        all_batches, shrinks, stops, saves, timeouts = totals()
        requests.stop, requests.save, requests.out_of_time = stops > 0, saves > 0, timeouts > 0
        if loss is not None:
            self._count(len(batches), all_batches)
            del team  # Its memory may be needed for the next.
            self._tune(batches, all_batches, must_shrink=shrinks > 0)
        return loss

    def _train(self, batches: Sequence[Batch]) -> Tensor:
        team, position, device = self.team, self.position, self.setup.layout.device
        changes, dropped = self.schedule.take_changes()
        if changes is not None:
            team.optimizers.set_options(dict.fromkeys(range(team.count), changes))
        if dropped:
            team.rule.restart()
        if device.type != "cpu":
            batches = [to_device(batch, device) for batch in batches]
        loss = team.gradients(batches, position.rounds)
        self.losses.add(loss, position.epochs, position.batches_in_epoch)
        team.update(len(batches), position.rounds)
        return loss

    def _count(self, own_batches: int, all_batches: int) -> None:
        self._advance(own_batches, all_batches)
        self.schedule.after_batches(all_batches)
        if self.average is not None:
            self.average.update(self.team.rule.central(), all_batches, self.position.batches)

    def _tune(self, batches: Sequence[Batch], all_batches: int, *, must_shrink: bool) -> None:
        if self.reviews is None:
            return
        present, tuner = self.team.count, self.reviews.tuner
        self.reviews.batches_ahead -= all_batches
        if must_shrink:
            why = "memory ran out" if self.team.is_short_of_memory else "no fast engine suits more"
            count = tuner.back_off(present)
        else:
            count, why = self.reviews.after_round(self.team, batches), "they learn faster"
        if count != present:
            self.say(f"Going from {present} to {counted(count, 'learner')} a device: {why}.")
            self.replace_team(count, self.team.start_for_another())

    def replace_team(self, count: int, start: TeamState) -> None:
        del self.team  # Both might not fit in memory.
        self.team = Team(self.setup, count, start, self.say)

    def end_epoch(self, score: float | None) -> None:
        self.losses.read()
        position = self.position
        position.losses.append(self.losses.total / position.batches_in_epoch)
        self.schedule.after_epoch(position.losses[-1], score)
        self.leave_epoch()

    def leave_epoch(self) -> None:
        super().leave_epoch()
        self.losses.total = 0.0

    def publish(self) -> None:
        """Bring the user's module up to date, if all is finite. Every rank must call it."""
        self.losses.read()
        transport, team = self.transport, self.team
        weights = team.rule.latest()
        buffers = central.mean_buffers(team.learners, transport)
        is_sound = all(rows.isfinite().all() for rows in (weights, *team.learners.weights))
        if not all(transport.exchange(is_sound)):
            raise diverged(f"the weights became NaN or infinite by batch {self.position.batches:,}")
        self._publish(weights, buffers)

    def publish_alone(self) -> None:
        """The same with this rank's knowledge alone, so that one rank may look at the model."""
        if self.published_round != self.position.rounds:
            rule, alone = self.team.rule, Transport(self.transport.device)
            weights = rule.latest() if self.transport.ranks == 1 else rule.central()
            self._publish(weights, central.mean_buffers(self.team.learners, alone))

    def _publish(self, weights: Tensor, buffers: dict[str, Tensor]) -> None:
        result = weights if self.average is None else self.average.weights
        central.publish(self.setup.model, self.setup.layout, result, buffers)
        self.mark_published()

    def mark_published(self) -> None:
        self.published_round, self._published_sum = self.position.rounds, self._checksum()

    def _checksum(self) -> float:
        return float(self.setup.layout.read(self.setup.model).sum(dtype=torch.float64))
