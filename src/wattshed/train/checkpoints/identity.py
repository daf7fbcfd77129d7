"""Whether a checkpoint is from the run that is about to resume from it."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from wattshed.model.errors import BadInputError
from wattshed.train.learners import central
from wattshed.train.learners.layout import Layout
from wattshed.train.schedule import Numbers, Schedule


def identity(model: nn.Module, layout: Layout, schedule: Schedule, **more: str) -> dict[str, Any]:
    scheduler = schedule.scheduler
    return {
        "parameters": central.shapes(model),
        "layout": layout.describe(),
        **more,
        "optimizer": type(schedule.optimizer).__name__,
        "scheduler": None if scheduler is None else type(scheduler).__name__,
        "began_with": schedule.first_numbers,
    }


def check_identity(now: dict[str, Any], saved: dict[str, Any], is_resized: bool = False) -> None:
    """A script may scale its learning rate by its ranks or learners, if it `is_resized`."""
    difference = _first_difference(now, saved)
    if difference is None and not is_resized:
        difference = _other_number(now["began_with"], saved.get("began_with", ()))
    if difference is not None:
        raise BadInputError(
            f"it is from another run: {difference}. Give this run its own checkpoint folder."
        )


def _first_difference(now: dict[str, Any], saved: dict[str, Any]) -> str | None:
    for name in now["parameters"] | saved["parameters"]:
        there, here = (each["parameters"].get(name, "absent") for each in (saved, now))
        if there != here:
            return f"parameter {name} is {there} there and {here} here"
    for part in now:
        if part not in ("parameters", "layout", "began_with") and now[part] != saved[part]:
            return f"its {part} is {saved[part]}, and this run's is {now[part]}"
    if now["layout"] != saved["layout"]:
        return "its parameters differ in dtype, memory format, grouping or which are frozen"
    return None


def _other_number(now: Sequence[Numbers], saved: Sequence[Numbers]) -> str | None:
    """The checkpoint's would replace the script's, so a grid's jobs would all be the first."""
    for here, there in zip(now, saved, strict=False):
        for name in (name for name in here if name in there and here[name] != there[name]):
            old, new = (", ".join(map(str, each[name])) for each in (there, here))
            return f"it began with {name} {old}, and this run has {new}"
    return None
