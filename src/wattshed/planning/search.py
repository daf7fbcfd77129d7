"""The anytime search over order, device and power limit."""

from collections.abc import Iterator, Sequence

import numpy as np

from wattshed.model.plan import Budget, Choice, Demand, Snapshot
from wattshed.planning import kernel, prices
from wattshed.planning.encoding import Encoding
from wattshed.planning.order import shortest_first
from wattshed.planning.timetable import Timetable

# Moves for each pair of jobs that are new to the search, and for each of a few that have a place.
_MOVES_FOR_NEW = 2000
_MOST_MOVES = 800_000
_MOVES_FOR_PLACED = 100
_MOST_PLACED = 50
_MOVES_TO_COOL = 500
_MOVES_BETWEEN_CLOCK_READS = 2000
# Temperatures are in typical run times. Lateness starts cheap, so that jobs can pass through it.
_HOT, _COLD = 3.0, 1e-3
_FIRST_LATENESS = 10.0


def search(
    snapshot: Snapshot, timetable: Timetable, demands: Sequence[Demand], budget: Budget, seed: int
) -> list[Choice]:
    """Start from the previous plan's choices, and never return a worse schedule than that."""
    encoding = Encoding(snapshot, timetable, demands)
    problem, count = encoding.problem, len(encoding.demands)
    if not count:
        return []
    placed, hints = encoding.hints(snapshot.previous.choices)
    index_of = {demand.job: index for index, demand in enumerate(encoding.demands)}
    known = set(placed)
    new = shortest_first([each for each in encoding.demands if index_of[each.job] not in known])
    order = np.array([*placed, *(index_of[demand.job] for demand in new)], np.int64)
    schedule, best = kernel.empty_schedule(problem), kernel.empty_schedule(problem)
    scratch = kernel.empty_scratch(problem)
    kernel.insert(problem, schedule, scratch, order, hints, prices.LATENESS)
    kernel.copy_schedule(schedule, best)

    # The more jobs run, the sooner one ends and the search goes on from where this one stops.
    moves = min(_MOVES_FOR_NEW * len(new) ** 2, _MOST_MOVES // (1 + len(snapshot.running) // 4))
    moves += _MOVES_FOR_PLACED * min(len(placed), _MOST_PLACED)
    moves = moves if budget.iterations is None else budget.iterations
    # With too few moves to cool a large schedule again, do not melt it.
    cooled = max(1 - moves / (count * _MOVES_TO_COOL), 0.0)
    random = np.random.SeedSequence(seed % 2**64).generate_state(1, np.uint64) | np.uint64(1)
    for begin, end, stage_moves in _stages(budget, moves):
        stages = cooled + (1 - cooled) * begin, cooled + (1 - cooled) * end
        heat = [encoding.ageing.typical_s * _HOT * (_COLD / _HOT) ** stage for stage in stages]
        weight = [
            _FIRST_LATENESS * (prices.LATENESS / _FIRST_LATENESS) ** stage for stage in stages
        ]
        temperatures, weights = (heat[0], heat[1]), (weight[0], weight[1], prices.LATENESS)
        kernel.anneal(problem, schedule, best, scratch, random, stage_moves, temperatures, weights)
    return encoding.choices(best)


def _stages(budget: Budget, moves: int) -> Iterator[tuple[float, float, int]]:
    """Stretches of the search, each from and to a share of the budget, with its number of moves."""
    if budget.seconds is None or budget.clock is None:
        if moves > 0:
            yield 0.0, 1.0, moves
        return
    began_s, made = budget.clock(), 0
    while made < moves and (spent_s := budget.clock() - began_s) < budget.seconds:
        step = min(_MOVES_BETWEEN_CLOCK_READS, max(moves // 20, 1))
        share = max(made / moves, spent_s / budget.seconds)
        yield share, share, step
        made += step
