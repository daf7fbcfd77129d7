"""Cards on which jobs fail: retries go elsewhere, and a card that is shown up is quarantined.

A card whose driver reports damage needs none of this, since `Fleet.sickness` keeps jobs off it.
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import replace

from wattshed.model.jobs.attempt import Outcome
from wattshed.model.jobs.job import Job
from wattshed.model.machines.device import CardHealth

if TYPE_CHECKING:
    from wattshed.control.state.queue_state import QueueState

# So many jobs must fail on a card, with none working there meanwhile, and then work on its twin.
_WITNESSES = 3
# A job works if it succeeds, or has run this long and for twice as long as when it failed.
_WORKS_AFTER_S = 600.0
# The fault is usually the job's, so a retry waits for another card for only so long: this for
# each job that the card has failed.
_WAIT_S, _LONGEST_WAIT_S = 600.0, 3600.0
_REVIEW_EVERY_S = 30.0


class Failure(NamedTuple):
    at_s: float
    seconds: float
    is_only_card: bool


class Suspects:
    """By card, since a job last worked on it. A restart of the daemon forgets all this."""

    def __init__(self) -> None:
        # By job, for those that are being retried.
        self.failures: dict[str, dict[int, Failure]] = {}
        # The jobs that have since worked on a twin.
        self.witnesses: dict[str, set[int]] = {}
        # The waiting jobs that keep off some card.
        self.avoiding: set[int] = set()
        self.reviewed_at_s = 0.0
        self.reviewed_fleet: object = None

    def clear(self, card: str) -> None:
        self.witnesses.pop(card, None)
        if self.failures.pop(card, None):
            self.reviewed_fleet = None


def recover(state: "QueueState", jobs: Iterable[Job]) -> None:
    state.suspects.avoiding = {job.id for job in jobs if job.needs.avoided}


def with_blame(state: "QueueState", job: Job, outcome: Outcome) -> Outcome:
    """A crash on a card that is known to be sick is the card's."""
    cards = state.cluster.find(job.attempts[-1].devices)
    sickness = next(filter(None, map(state.fleet.sickness, cards)), None)
    if sickness and _crashed(outcome):
        return replace(outcome, cause="sick_gpu", detail=sickness)
    return outcome


def note_ending(
    state: "QueueState", job: Job, outcome: Outcome, retried: bool, now_s: float
) -> None:
    """Before the job ends, or goes back to the queue."""
    attempt = job.attempts[-1]
    if outcome.succeeded:
        _works(state, job, float("inf"))
    elif retried and job.needs.gpus and _crashed(outcome):
        failure = Failure(now_s, attempt.seconds(now_s), len(attempt.devices) == 1)
        for card in attempt.devices:
            state.suspects.failures.setdefault(card, {})[job.id] = failure
        _avoid(state, job, _cards_to_avoid(state, job, now_s))


def note_start(state: "QueueState", job: Job) -> None:
    _avoid(state, job, ())


def forget(state: "QueueState", job: Job) -> None:
    """A job that is retried by hand has often been mended, so its success shows nothing."""
    _avoid(state, job, ())
    for failures in state.suspects.failures.values():
        failures.pop(job.id, None)


def resume(state: "QueueState", cards: Iterable[str]) -> None:
    """The owner's word, which holds until the card's driver says something new."""
    quarantined, accepted = dict(state.fleet.health.quarantined), dict(state.fleet.health.accepted)
    for card in state.cluster.find(cards):
        state.suspects.clear(card.id)
        quarantined.pop(card.id, None)
        if card.sickness:
            accepted[card.id] = card.sickness
    state.change_fleet(health=CardHealth(quarantined, accepted))


def review(state: "QueueState", now_s: float) -> None:
    """After each event. A retry waits only behind running jobs, whose samples keep this going."""
    suspects = state.suspects
    is_due = abs(now_s - suspects.reviewed_at_s) >= _REVIEW_EVERY_S
    if not is_due and state.fleet is suspects.reviewed_fleet:
        return
    _drop_outdated_acceptances(state)
    for running in state.running.values() if suspects.failures else ():
        if (seconds := running.attempt.seconds(now_s)) >= _WORKS_AFTER_S:
            _works(state, running.job, seconds)
    for job in state.jobs.unended(sorted(suspects.avoiding)):
        before = job.needs
        _avoid(state, job, _cards_to_avoid(state, job, now_s))
        if job.needs != before:
            state.jobs.edited(job)
            state.replan(afresh=True)
    suspects.reviewed_at_s, suspects.reviewed_fleet = now_s, state.fleet


def _crashed(outcome: Outcome) -> bool:
    return bool(outcome.exit_code) and not (outcome.stopped or outcome.cause)


def _avoid(state: "QueueState", job: Job, cards: tuple[str, ...]) -> None:
    (state.suspects.avoiding.add if cards else state.suspects.avoiding.discard)(job.id)
    if cards != job.needs.avoided:
        job.needs = replace(job.needs, avoided=cards)


def _cards_to_avoid(state: "QueueState", job: Job, now_s: float) -> tuple[str, ...]:
    """All that it has failed on, or failing that the latest, if that leaves it somewhere to run."""
    recent = tuple(
        card
        for card, failures in state.suspects.failures.items()
        if job.id in failures
        and abs(now_s - failures[job.id].at_s) < min(_WAIT_S * len(failures), _LONGEST_WAIT_S)
    )
    latest = tuple(card for card in recent if card in job.attempts[-1].devices)
    choices = (replace(job.needs, avoided=cards) for cards in (recent, latest))
    return next((needs.avoided for needs in choices if state.usable.sites_for(needs)), ())


def _works(state: "QueueState", job: Job, seconds: float) -> None:
    """Only a twin bears witness: a job may need another type, or another machine's files."""
    suspects, attempt = state.suspects, job.attempts[-1]
    for id in attempt.devices:
        suspects.clear(id)
    for id, failures in list(suspects.failures.items()):
        failure, card = failures.get(job.id), state.cluster.devices.get(id)
        is_twin = card and (card.node, card.type) == (attempt.node, attempt.device_types[0])
        if failure and failure.is_only_card and is_twin and seconds >= 2 * failure.seconds:
            suspects.witnesses.setdefault(id, set()).add(job.id)
            if len(suspects.witnesses[id]) >= _WITNESSES and _can_spare(state, attempt.node):
                _quarantine(state, id)


def _can_spare(state: "QueueState", node: str) -> bool:
    """Jobs can be made to fail on chosen cards, so their word takes at most half of a machine's."""
    cards = [each.id for each in state.cluster.nodes[node].devices if each.is_gpu]
    return sum(card in state.fleet.health.quarantined for card in cards) < len(cards) // 2


def _quarantine(state: "QueueState", card: str) -> None:
    suspects, health = state.suspects, state.fleet.health
    for job in state.jobs.unended(suspects.failures[card]):
        job.retries_used = max(job.retries_used - 1, 0)
        state.jobs.save(job)
    listed = ", ".join(map(str, sorted(suspects.witnesses[card])[:_WITNESSES]))
    reason = f"jobs {listed} failed on it, and then worked on another card like it"
    suspects.clear(card)
    state.change_fleet(health=replace(health, quarantined={**health.quarantined, card: reason}))


def _drop_outdated_acceptances(state: "QueueState") -> None:
    """Once a card is well, the same words from its driver would be news."""
    fleet = state.fleet
    cards = fleet.cluster.find(fleet.health.accepted)
    if well := {card.id for card in cards if not card.sickness and card.node not in fleet.lost}:
        accepted = {id: text for id, text in fleet.health.accepted.items() if id not in well}
        state.change_fleet(health=replace(fleet.health, accepted=accepted))
