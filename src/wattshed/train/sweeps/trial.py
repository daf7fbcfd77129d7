"""One trial of a sweep: all that is its own, and outlives the cohorts that it trains in."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, replace
from numbers import Integral
from typing import Any, Literal

import torch
from torch import nn

from wattshed.model.errors import BadInputError
from wattshed.model.text import quoted
from wattshed.train.batches import host_copy
from wattshed.train.engines.base import reason
from wattshed.train.engines.matching import plain_attributes, put_attributes
from wattshed.train.learners import central
from wattshed.train.learners.copies import put_buffer
from wattshed.train.learners.layout import Layout, make_optimizer
from wattshed.train.options import Options
from wattshed.train.randomness import CPU, OwnStreams, side_streams
from wattshed.train.schedule import Schedule
from wattshed.train.transport import Transport

Settings = Mapping[str, Any]
ModelFactory = Callable[[Any], nn.Module]
Outcome = Literal["trained", "diverged", "failed", "dropped"]


@dataclass(frozen=True)
class TrialResult:
    """One trial so far, with what came before a resumption."""

    number: int  # Its place in `trials`, from 0.
    settings: Settings
    outcome: Outcome
    reason: str | None  # Why it stopped early.
    batches: int
    losses: list[float]  # The mean training loss of each finished epoch.
    scores: list[float]  # What `evaluate` gave after each epoch that had one.


@dataclass
class Record:
    """How a trial has fared. Its rank keeps it, and tells the others."""

    outcome: Outcome = "trained"
    reason: str | None = None
    batches: int = 0
    losses: list[float] = field(default_factory=list)
    scores: list[float] = field(default_factory=list)
    loss_in_epoch: float = 0.0
    # What its batches would have taken alone and took together, at the speeds of its seats.
    alone_s: float = 0.0
    together_s: float = 0.0


@dataclass(frozen=True)
class Seat:
    """Where a trial trains, and what one of its steps was timed at."""

    cohort: int  # The number of the trial that came first in it.
    engine: str
    form: str  # Of the batches that the engine is for.
    alone_s: float
    together_s: float


class Trial:
    """Its `model`, `optimizer_state` and `objective` are as its cohort last handed them back."""

    def __init__(
        self, number: int, settings: Settings, make: ModelFactory, options: Options, on: Transport
    ) -> None:
        self.number = number
        self.settings = settings
        self.rank = number % on.ranks
        self.options = _options_for(settings, options)
        with side_streams(on.device, seed=_seed(settings)):
            self.model = make(settings)
            central.prepare(self.model, Transport(on.device if self.rank == on.rank else CPU))
            lead = make_optimizer(self.options.optimizer, self.model)
            self.schedule = Schedule(self.options, lead)
            self.streams = OwnStreams(on.device)
        self.layout = Layout(self.model, lead, on.device)
        self.modes = central.get_modes(self.model)
        self.record = Record()
        self.error: Exception | None = None  # That it failed with, until that is told.
        self.seat: Seat | None = None
        self.optimizer_state: dict[str, Any] | None = None
        self.objective: dict[str, Any] | None = None
        self._structure = _structure_of(self.model)

    @property
    def is_training(self) -> bool:
        return self.record.outcome == "trained"

    @property
    def name(self) -> str:
        return f"trial {self.number} ({describe(self.settings)})"

    def stop(self, outcome: Outcome, reason: str) -> None:
        self.record.outcome, self.record.reason = outcome, reason

    def fail(self, error: Exception, when: str) -> None:
        self.error = error
        self.stop("failed", f"{reason(error)} {when}")

    def check_structure(self) -> None:
        if _structure_of(self.model) != self._structure:
            raise BadInputError(
                f"the layers of {self.name} were changed, frozen or unfrozen. A sweep can go on "
                "from new values, but make other changes in its model function."
            )

    def result(self) -> TrialResult:
        record = self.record
        measured = record.batches, list(record.losses), list(record.scores)
        return TrialResult(self.number, self.settings, record.outcome, record.reason, *measured)

    def state(self) -> dict[str, Any]:
        """A copy of all that it needs to go on, on any rank."""
        model, attributes = self.model.state_dict(), plain_attributes(self.model)
        state: dict[str, Any] = {
            "model": model,
            "unlisted_buffers": {n: b for n, b in self.model.named_buffers() if n not in model},
            "numbers": {at: n for at, n in attributes.items() if type(n) in (int, float)},
            "schedule": self.schedule.state(),
            "streams": self.streams.state(),
            "objective": self.objective,
            "record": asdict(self.record),
            "seat": self.seat and asdict(self.seat),
        }
        optimizer = self.optimizer_state if self.is_training else None
        return {**host_copy(state), "optimizer": optimizer}

    def load_state(self, state: dict[str, Any]) -> None:
        central.load(self.model, state["model"])
        for name, buffer in state["unlisted_buffers"].items():
            put_buffer(self.model, name, buffer.to(next(self.model.parameters()).device))
        put_attributes(self.model, state["numbers"])
        self.schedule.load_state(state["schedule"])
        self.streams.load_state(state["streams"])
        self.optimizer_state, self.objective = state["optimizer"], state["objective"]
        self.record = Record(**state["record"])
        self.seat = state["seat"] and Seat(**state["seat"])


def _structure_of(model: nn.Module) -> list[object]:
    parameters = [(name, p.shape, p.requires_grad) for name, p in model.named_parameters()]
    return [*map(type, model.modules()), *parameters]


def describe(settings: Settings) -> str:
    """The settings in words that are the same in every process."""
    return ", ".join(f"{key}={_spelled(value)}" for key, value in settings.items())


def _spelled(value: object) -> str:
    value = host_copy(value)
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_spelled, value))}]"
    if isinstance(value, set | frozenset):
        return f"{{{', '.join(sorted(map(_spelled, value)))}}}"
    if isinstance(value, Mapping):
        return f"{{{describe(value)}}}"
    text = str(getattr(value, "__name__", value))
    return type(value).__name__ if " at 0x" in text else text


def check_takes_trial(name: str, function: object, *arguments: str) -> None:
    try:
        inspect.signature(function).bind(*arguments)  # type: ignore[arg-type]
        fits = not isinstance(function, nn.Module)
    except (TypeError, ValueError):
        fits = False
    if not fits:
        raise BadInputError(
            f"{name} must be a function that makes one for each trial. Try "
            f"{name}=lambda {', '.join(arguments)}: ..."
        )


def _options_for(settings: Settings, options: Options) -> Options:
    optimizer: Any = options.optimizer
    scheduler: Any = options.scheduler
    return replace(
        options,
        optimizer=lambda parameters: optimizer(parameters, settings),
        scheduler=scheduler and (lambda lead: scheduler(lead, settings)),
    )


def _seed(settings: Settings) -> int:
    seed = settings.get("seed", 0)
    if not isinstance(seed, Integral) or not 0 <= int(seed) <= torch.iinfo(torch.uint64).max:
        raise BadInputError(f"seed must be a whole number from 0 up, not {quoted(seed)}.")
    return int(seed)
