"""Saves a trainer's run in a checkpoint, and restores it on the same devices or on others.

Learner `row` of rank `rank` is number `row * ranks + rank` of the run, and gets that batch of each
round. So where learners sit does not change the mathematics.
"""

from dataclasses import asdict
from typing import Any

from wattshed.model.text import counted
from wattshed.train.batches import host_copy
from wattshed.train.checkpoints.identity import check_identity, identity
from wattshed.train.learners import central
from wattshed.train.position import Position
from wattshed.train.run import TrainingRun
from wattshed.train.team import TeamState


def capture(run: TrainingRun) -> dict[str, Any]:
    """Every rank must call it. Only the first gets the learners of all."""
    run.publish()
    setup, team = run.setup, run.team
    own = {
        "streams": run.streams(),
        "engine": team.wanted_engine if team.engine is None else team.engine.name,
        "device": setup.layout.device.type,
        "objective": setup.criterion.state(),
        "batches_in_epoch": run.own_batches_in_epoch,
    }
    ranks = setup.transport.collect((own, team.states()))
    shared = {
        "identity": _identity(run),
        "model": setup.model.state_dict(),
        "position": asdict(run.position),
        "loss_in_epoch": run.losses.total,
        "schedule": run.schedule.state(),
        "rule": team.rule.state(),
        "latest": team.rule.latest(),
        "moving_average": None if run.average is None else run.average.weights,
    }
    state: dict[str, Any] = host_copy(shared)
    state["ranks"] = [own for own, _ in ranks]
    state["learners"] = [states[row] for row in range(team.count) for _, states in ranks]
    return state


def restore(run: TrainingRun, state: dict[str, Any]) -> None:
    setup, transport = run.setup, run.setup.transport
    ranks = len(state["ranks"])
    is_alike = ranks == transport.ranks and (
        setup.options.learners in ("auto", len(state["learners"]) // ranks)
    )
    check_identity(_identity(run), state["identity"], is_resized=not is_alike)
    central.load(setup.model, state["model"])
    run.position = Position(**state["position"])
    run.mark_published()
    run.losses.total = state["loss_in_epoch"]
    run.schedule.load_state(state["schedule"])
    is_exact = _restore_team(run, state)
    if run.average is not None:
        saved = state["moving_average"]
        run.average.weights.copy_(state["latest"] if saved is None else saved)
    if ranks != transport.ranks:
        setup.criterion.load_state(state["ranks"][0]["objective"])
        run.own_batches_in_epoch = run.position.batches_in_epoch // transport.ranks
        return
    own = state["ranks"][transport.rank]
    setup.criterion.load_state(own["objective"])
    run.own_batches_in_epoch = own["batches_in_epoch"]
    run.saved_streams = own["streams"]
    is_allowed = setup.options.compile or own["engine"] != "compiled"
    is_same_setup = is_exact and own["device"] == transport.device.type
    if setup.options.engine == "auto" and is_allowed and is_same_setup:
        run.team.wanted_engine = own["engine"]  # Another would round differently.


def _restore_team(run: TrainingRun, state: dict[str, Any]) -> bool:
    """Return whether every learner is back as it was."""
    transport, learners = run.setup.transport, state["learners"]
    count = run.team.count
    if run.setup.options.learners == "auto":
        count = max(len(learners) // transport.ranks, 1)
    run.replace_team(count, TeamState(state["latest"], {}, learners[0]["optimizer"]))
    if (
        count * transport.ranks != len(learners)
        or run.team.rule.state().keys() != state["rule"].keys()
    ):
        run.say(
            f"The checkpoint has {counted(len(learners), 'learner')} and this run has "
            f"{count * transport.ranks}. They start again from the central model."
        )
        return False
    run.team.load_states(learners[transport.rank :: transport.ranks])
    run.team.rule.load_state(state["rule"])
    return True


def _identity(run: TrainingRun) -> dict[str, Any]:
    return identity(run.setup.model, run.setup.layout, run.schedule, rule=run.options.rule)
