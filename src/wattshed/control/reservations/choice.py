"""Choosing the cards of a new reservation, or saying why it cannot be met."""

from collections import Counter
from collections.abc import Sequence

from wattshed.control import suspension
from wattshed.control.reservations.rule import limit_left_s, with_margin
from wattshed.control.state.queue_state import QueueState
from wattshed.model.deadlines import format_time
from wattshed.model.errors import BadInputError
from wattshed.model.machines.device import Device
from wattshed.model.text import counted, quoted


def choose_cards(
    state: QueueState,
    cards: Sequence[Device],
    count: int,
    times_s: tuple[float, float],
    now_s: float,
    force: bool = False,
) -> tuple[str, ...]:
    """`count` of `cards`. With `force`, also those with a job that would have to be stopped."""
    from_s, until_s = times_s
    if until_s <= max(from_s, now_s):
        raise BadInputError(
            f"it would end at {format_time(until_s)}, which is not after its start, "
            f"{format_time(max(from_s, now_s))}."
        )
    wanted = f"{counted(count, 'GPU')} cannot be reserved"
    if len(cards) < count:
        raise BadInputError(f"{wanted}: there {'is' if len(cards) == 1 else 'are'} {len(cards)}.")
    ids = {card.id for card in cards}
    rivals = [r for r in state.reservations if r.overlaps(*times_s) and ids.intersection(r.devices)]
    cards = [card for card in cards if not any(card.id in each.devices for each in rivals)]
    if len(cards) < count:
        names = ", ".join(quoted(each.name) for each in rivals[:5])
        raise BadInputError(
            f"{wanted}: it overlaps {names}, which leaves {len(cards)}. See: wattshed reserve"
        )
    faults = {card.id: _fault(state, card) for card in cards}
    if len(cards := [card for card in cards if not faults[card.id]]) < count:
        raise BadInputError(f"{wanted}: {next(filter(None, faults.values()))}.")
    stuck = {
        card.id: [id for id in state.jobs_on(card.id) if not _leaves_by(state, id, from_s, now_s)]
        for card in cards
    }
    chosen = _best(state, cards, count, stuck, now_s)
    if (jobs := sorted({id for card in chosen for id in stuck[card]})) and not force:
        raise BadInputError(
            f"{wanted}: job {', '.join(map(str, jobs))} may still be running then, and can be "
            "neither suspended nor restarted. To have it stopped, add --force."
        )
    return chosen


def _fault(state: QueueState, card: Device) -> str | None:
    """Someone else's process is likely to have gone by then."""
    obstacle = state.fleet.obstacle(card)
    is_passing = obstacle == card.obstacle and (card.has_outsider or card.has_stray)
    return f"{card.full_label}: {obstacle}" if obstacle and not is_passing else None


def _leaves_by(state: QueueState, id: int, from_s: float, now_s: float) -> bool:
    running, holding = state.running[id], state.holding(id)
    if holding.stopping or running.job.spec.restartable or not suspension.refusal(state, running):
        return True
    left_s = limit_left_s(state, running.job, now_s)
    if holding.end_s is not None and holding.end_s > now_s:
        left_s = min(left_s, with_margin(holding.end_s - now_s, holding.sigma))
    return now_s + left_s <= from_s


def _best(
    state: QueueState, cards: list[Device], count: int, stuck: dict[str, list[int]], now_s: float
) -> tuple[str, ...]:
    """On one machine where it can be, and those that are reserved at other times anyway.

    Among equals it takes the last, since the planner fills the first.
    """
    room = Counter(card.node for card in cards if not stuck[card.id])
    reserved = {id for each in state.reservations if now_s < each.until_s for id in each.devices}
    roomiest = max(room, key=room.__getitem__, default=None)
    ranked = sorted(
        cards,
        key=lambda card: (
            bool(stuck[card.id]),
            count > 1 and card.node != roomiest,
            bool(card.obstacle),
            card.id not in reserved,
            card.id in state.holder,
            -card.index,
        ),
    )
    return tuple(card.id for card in cards if card in ranked[:count])
