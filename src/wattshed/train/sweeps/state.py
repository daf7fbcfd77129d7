"""Saves a sweep in a checkpoint, and restores it on the same devices or on others."""

from dataclasses import asdict
from typing import Any

from wattshed.model.errors import BadInputError, located
from wattshed.model.text import counted
from wattshed.train.checkpoints.identity import check_identity, identity
from wattshed.train.position import Position
from wattshed.train.sweeps.run import SweepRun
from wattshed.train.sweeps.trial import Trial, describe


def capture(run: SweepRun) -> dict[str, Any]:
    """Every rank must call it. Only the first gets the trials of all."""
    run.hand_back()
    run.share_records()
    own = {t.number: t.state() | {"identity": _identity(t), "rank": t.rank} for t in run.own}
    ranks = run.transport.collect((own, run.streams()))
    states = {number: state for trials, _ in ranks for number, state in trials.items()}
    return {
        "position": asdict(run.position),
        "lower_is_better": run.lower_is_better,
        "placement": _placement(run),
        "streams": [streams for _, streams in ranks],
        "trials": [states[number] for number in sorted(states)],
    }


def restore(run: SweepRun, state: dict[str, Any]) -> None:
    if len(state["trials"]) != len(run.trials):
        raise BadInputError(
            f"it has {counted(len(state['trials']), 'trial')}, and this sweep has "
            f"{len(run.trials)}. Give this sweep its own checkpoint folder."
        )
    is_placed_alike = state["placement"] == _placement(run)
    for trial, saved in zip(run.trials, state["trials"], strict=True):
        with located(f"trial {trial.number}"):
            check_identity(_identity(trial), saved["identity"])
        trial.load_state(saved)
        if is_placed_alike:  # Other seats would round differently.
            trial.rank = saved["rank"]
        else:
            trial.seat = None
    run.position = Position(**state["position"])
    if run.position.rounds:
        run.saved_models = [saved["model"] for saved in state["trials"]]
    run.lower_is_better = state["lower_is_better"]
    run.saved_streams = state["streams"][run.transport.rank % len(state["streams"])]
    run.note_resumed()


def _placement(run: SweepRun) -> list[object]:
    transport, options = run.transport, run.options
    return [transport.ranks, transport.device.type, options.engine, str(options.learners)]


def _identity(trial: Trial) -> dict[str, Any]:
    settings = describe(dict(sorted(trial.settings.items(), key=lambda item: str(item[0]))))
    return identity(trial.model, trial.layout, trial.schedule, setting=settings)
