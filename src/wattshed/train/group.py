"""Learners that take their steps at once, with their optimizers and the engine chosen for them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor

from wattshed.train.batches import Batch, host_copy
from wattshed.train.engines.base import Engine, Loop, is_out_of_memory, reason
from wattshed.train.engines.choice import EngineChooser, candidates, fastest_s
from wattshed.train.engines.matching import plain_attributes, put_attributes
from wattshed.train.learners.copies import Learners
from wattshed.train.learners.loss import Criterion
from wattshed.train.learners.optimizers import Optimizers
from wattshed.train.options import Options, Say
from wattshed.train.randomness import side_streams


class Group:
    """A trainer's `Team` adds a rule that keeps them together. A sweep's `Cohort` has none."""

    def __init__(
        self,
        learners: Learners,
        optimizers: Optimizers,
        criterion: Criterion,
        options: Options,
        say: Say,
    ) -> None:
        self.count = learners.count
        self.learners = learners
        self.optimizers = optimizers
        self.criterion = criterion
        self.loop = Loop(learners, criterion, None)
        self.engine: Engine | None = None  # Chosen at the first round that has enough batches.
        self.wanted_engine: str = options.engine
        self.is_short_of_memory = False
        self._options = options
        self._say = say

    def _backward(self, batches: Sequence[Batch]) -> tuple[Engine, Tensor]:
        """Give the learners their gradients. Return the engine that did, and each one's loss."""
        self.learners.attribute_sync.catch_up()
        engine = self.engine
        if engine is not None and engine is not self.loop and engine.accepts(batches):
            try:
                if note := engine.refresh():
                    self._say(note)
                return engine, engine.backward(batches)
            except Exception as error:  # If the fault is the model's, the loop raises it again.
                self._say(f"The {engine.name} engine is dropped for the loop: {reason(error)}.")
                self.is_short_of_memory = is_out_of_memory(error)
                self.engine = self.loop
        return self.loop, self.loop.backward(batches)

    def _step(self, rows: Sequence[int]) -> None:
        self.optimizers.step(self.criterion.condition(self.learners, rows))

    def engine_chooser(self, batches: Sequence[Batch]) -> EngineChooser:
        step = partial(self._step, range(self.count))
        return EngineChooser(self.learners, self.criterion, self.loop, batches, step)

    def choose_engine(self, batches: Sequence[Batch]) -> list[str]:
        """One asked for by name must match the loop, and any other be faster too. Return notes."""
        self.learners.attribute_sync.catch_up()
        is_free = self.wanted_engine == "auto"
        names = [self.wanted_engine]
        if is_free:
            names = candidates(self.learners, may_compile=self._options.compile)
        if names in ([], ["loop"]):
            self.engine = self.loop
            return []
        with self.dry_run():
            timer = (lambda engine: self.round_s(engine, batches)) if is_free else None
            self.engine, notes = self.engine_chooser(batches).choose(names, timer)
        return notes

    def round_s(self, engine: Engine, batches: Sequence[Batch]) -> float:
        """The time of a round without its rule. It trains the learners."""

        def work() -> None:
            engine.backward(batches)
            self._step(range(self.count))

        return fastest_s(work, self.learners.layout.device)

    @contextmanager
    def dry_run(self) -> Iterator[None]:
        """Nothing that the block does to the learners, or draws at random, is kept."""
        states, scale = self.states(), self.criterion.state()
        attributes = [plain_attributes(learner.module) for learner in self.learners.each]
        try:
            with side_streams(self.learners.layout.device):
                yield
        finally:
            self.load_states(states)
            self.criterion.load_state(scale)
            for learner, saved in zip(self.learners.each, attributes, strict=True):
                put_attributes(learner.module, saved)

    def states(self) -> list[dict[str, Any]]:
        """A copy of each learner and its optimizer, on the host."""
        return [
            host_copy(self.learners.state(row) | {"optimizer": self.optimizers.state(row)})
            for row in range(self.count)
        ]

    def load_states(self, states: Sequence[dict[str, Any]]) -> None:
        for row, state in enumerate(states):
            self.learners.load_state(row, state)
            self.optimizers.load_state(row, state["optimizer"])
