"""One learning-rate curve for all learners.

The scheduler drives a lead optimizer that never steps. Whatever changes in its groups, by the
scheduler or by hand, is passed on to the learners before the next round.
"""

import inspect
from numbers import Real
from typing import Any

from torch import Tensor
from torch.optim import Optimizer, lr_scheduler

from wattshed.train.options import Options

# A rate that stood still and then fell to this share of itself has dropped. A smooth decay has not.
_DROP = 0.8
Numbers = dict[str, tuple[float, ...]]  # of one group of parameters, by option


class Schedule:
    def __init__(self, options: Options, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        for group in optimizer.param_groups:
            if isinstance(group.get("lr"), Tensor):  # Schedulers change those in place, unseen.
                group["lr"] = float(group["lr"])
        self._passed_on = [dict(group) for group in optimizer.param_groups]
        self._steady = False
        self.scheduler = options.scheduler(optimizer) if options.scheduler else None
        self.first_numbers = list(map(_first_numbers, optimizer.param_groups))
        vars(optimizer)["_opt_called"] = True  # Or the scheduler warns that it has never stepped.
        cyclic = isinstance(self.scheduler, lr_scheduler.OneCycleLR | lr_scheduler.CyclicLR)
        self._unit = options.scheduler_unit or ("batch" if cyclic else "epoch")

    def take_changes(self) -> tuple[list[dict[str, Any]] | None, bool]:
        """Each group's options that changed since the last round, and whether a rate dropped."""
        now, before = self.optimizer.param_groups, self._passed_on
        if now == before:
            self._steady = True
            return None, False
        pairs = list(zip(now, before, strict=True))
        changes = [
            {key: value for key, value in new.items() if key != "params" and value != old.get(key)}
            for new, old in pairs
        ]
        dropped = self._steady and any(
            old.get("lr") and new["lr"] <= _DROP * old["lr"] for new, old in pairs
        )
        self._passed_on = [dict(group) for group in now]
        self._steady = False
        return changes, dropped

    def options(self) -> list[dict[str, Any]]:
        """Each group's options as they stand."""
        return _options(self.optimizer.param_groups)

    def after_batches(self, count: int) -> None:
        if self.scheduler is not None and self._unit == "batch":
            for _ in range(count):
                self.scheduler.step()

    def after_epoch(self, loss: float, score: float | None) -> None:
        if self.scheduler is None or self._unit != "epoch":
            return
        if "metrics" in inspect.signature(self.scheduler.step).parameters:
            self.scheduler.step(loss if score is None else score)
        else:
            self.scheduler.step()

    def state(self) -> dict[str, Any]:
        scheduler = {} if self.scheduler is None else self.scheduler.state_dict()
        return {
            "options": self.options(),
            "passed_on": _options(self._passed_on),
            "steady": self._steady,
            # The script makes its functions again.
            "scheduler": {key: value for key, value in scheduler.items() if not callable(value)},
        }

    def load_state(self, state: dict[str, Any]) -> None:
        for group, saved in zip(self.optimizer.param_groups, state["options"], strict=True):
            group.update(saved)
        for group, saved in zip(self._passed_on, state["passed_on"], strict=True):
            group.update(saved)
        self._steady = state["steady"]
        if self.scheduler is not None and state["scheduler"]:
            self.scheduler.load_state_dict(state["scheduler"])


def _options(groups: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [{key: value for key, value in group.items() if key != "params"} for group in groups]


def _first_numbers(group: dict[str, Any]) -> Numbers:
    """A scheduler's first rate may follow the run's length, so the one that it was given counts."""
    options = {**group, "lr": group.get("initial_lr", group.get("lr"))}
    options.pop("initial_lr", None)
    listed = {key: each if isinstance(each, tuple) else (each,) for key, each in options.items()}
    return {
        key: tuple(map(float, values))
        for key, values in listed.items()
        if all(isinstance(each, Real) and not isinstance(each, bool) for each in values)
    }
