"""The search's inner loop: simulated annealing over sequences of jobs, compiled by numba.

A lane is some equal devices on one node. Its jobs take them in sequence, each as soon as enough are
free. A move changes one or two lanes, and only those are costed again. Times count from now.
"""

from collections.abc import Callable
from math import exp
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
from numba import njit
from numpy.typing import NDArray

from wattshed.planning.prices import BROKEN_PROMISE, deadline_cost

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]

# The columns of `Problem.jobs`, of `Problem.runs` and of `Schedule.costs`.
GPUS, DEADLINE, PROMISE, WEIGHT, WAIT_WEIGHT = range(5)
SECONDS, COST, VARIANCE = range(3)
SOFT, HARD = range(2)

F = TypeVar("F", bound=Callable[..., Any])
# Nothing here allocates, so numba's reference counting, which doubles the time, can be off.
_OPTIONS: dict[str, Any] = {"cache": True, "error_model": "numpy", "_nrt": False}


def compiled(function: F) -> F:
    return cast(F, njit(**_OPTIONS)(function))


def inlined(function: F) -> F:
    return cast(F, njit(inline="always", **_OPTIONS)(function))


# numba's cache watches only this file. After a change to `prices`, touch it.
_deadline_cost = inlined(deadline_cost)


class Problem(NamedTuple):
    jobs: Floats  # [job, column]
    runs: Floats  # [job, kind, mode, column]: a mode is a power limit, and the cheapest is mode 0
    modes: Ints  # [job, kind]: how many there are
    allowed: NDArray[np.bool_]  # [job, lane]
    kinds: Ints  # [lane]
    sizes: Ints  # [lane]
    free: Floats  # [lane, 2, device]: when it falls free, in rising order, and that time's variance
    bias: Floats  # [lane]: a trifle for each job, which settles ties between equal lanes
    miss_s: float


class Schedule(NamedTuple):
    sequences: Ints  # [lane, place]
    lengths: Ints  # [lane]
    lanes: Ints  # [job]
    modes: Ints  # [job]
    starts: Floats  # [job]
    costs: Floats  # [lane, SOFT or HARD]


class Scratch(NamedTuple):
    """Room for trying a move."""

    sequences: Ints  # [2, place]
    modes: Ints
    starts: Floats
    free: Floats


def empty_scratch(problem: Problem) -> Scratch:
    jobs = len(problem.jobs)
    sequences, modes = np.empty((2, jobs), np.int64), np.empty(jobs, np.int64)
    return Scratch(sequences, modes, np.empty(jobs), np.empty(problem.free.shape[1:]))


def empty_schedule(problem: Problem) -> Schedule:
    jobs, lanes = problem.allowed.shape
    return Schedule(
        np.empty((lanes, jobs), np.int64),
        np.zeros(lanes, np.int64),
        np.full(jobs, -1, np.int64),
        np.zeros(jobs, np.int64),
        np.zeros(jobs),
        np.zeros((lanes, 2)),
    )


@compiled
def lane_cost(
    problem: Problem,
    lane: int,
    sequence: Ints,
    length: int,
    modes: Ints,
    starts: Floats,
    free: Floats,
) -> tuple[float, float]:
    """The soft and hard cost of a sequence. It fills in `starts`, and works in `free`."""
    jobs, runs = problem.jobs, problem.runs
    kind, size = problem.kinds[lane], problem.sizes[lane]
    for device in range(size):
        free[0, device], free[1, device] = (
            problem.free[lane, 0, device],
            problem.free[lane, 1, device],
        )
    soft, hard = problem.bias[lane] * length, 0.0
    for place in range(length):
        job = sequence[place]
        gpus, mode = int(jobs[job, GPUS]), modes[job]
        starts[job] = start = free[0, gpus - 1]
        end = start + runs[job, kind, mode, SECONDS]
        variance = free[1, gpus - 1] + runs[job, kind, mode, VARIANCE]
        kept = gpus
        while kept < size and free[0, kept] < end:
            free[0, kept - gpus], free[1, kept - gpus] = free[0, kept], free[1, kept]
            kept += 1
        for device in range(kept - gpus, kept):
            free[0, device], free[1, device] = end, variance
        soft += jobs[job, WEIGHT] * (end + runs[job, kind, mode, COST])
        soft += jobs[job, WAIT_WEIGHT] * start + BROKEN_PROMISE * max(end - jobs[job, PROMISE], 0.0)
        if jobs[job, DEADLINE] < np.inf:
            hard += _deadline_cost(end - jobs[job, DEADLINE], variance, problem.miss_s)
    return soft, hard


@compiled
def commit(
    problem: Problem, schedule: Schedule, lane: int, sequence: Ints, length: int, free: Floats
) -> None:
    for place in range(length):
        schedule.sequences[lane, place] = sequence[place]
        schedule.lanes[sequence[place]] = lane
    schedule.lengths[lane] = length
    soft, hard = lane_cost(problem, lane, sequence, length, schedule.modes, schedule.starts, free)
    schedule.costs[lane, SOFT], schedule.costs[lane, HARD] = soft, hard


@compiled
def insert(
    problem: Problem,
    schedule: Schedule,
    scratch: Scratch,
    order: Ints,
    hints: NDArray[np.bool_],
    weight: float,
) -> None:
    """Add jobs in `order`: each at the end of a hinted lane, or else where it costs least."""
    lanes, trial, starts, free = (
        len(problem.kinds),
        scratch.sequences[0],
        scratch.starts,
        scratch.free,
    )
    for job in order:
        hinted, best, best_lane, best_place = hints[job].any(), np.inf, -1, 0
        for lane in range(lanes):
            if not (hints[job, lane] if hinted else problem.allowed[job, lane]):
                continue
            length = schedule.lengths[lane]
            before = schedule.costs[lane, SOFT] + weight * schedule.costs[lane, HARD]
            for place in range(length, length - 1 if hinted else -1, -1 - length // 32):
                _copy_with(schedule.sequences, lane, length, place, job, trial)
                soft, hard = lane_cost(
                    problem, lane, trial, length + 1, schedule.modes, starts, free
                )
                if best_lane < 0 or soft + weight * hard - before < best:
                    best, best_lane, best_place = soft + weight * hard - before, lane, place
        length = schedule.lengths[best_lane]
        _copy_with(schedule.sequences, best_lane, length, best_place, job, trial)
        commit(problem, schedule, best_lane, trial, length + 1, free)


@inlined
def _copy_with(sequences: Ints, lane: int, length: int, place: int, job: int, out: Ints) -> None:
    for index in range(length):
        out[index + (index >= place)] = sequences[lane, index]
    out[place] = job


@inlined
def _below(random: NDArray[np.uint64], bound: int) -> int:
    """Xorshift, so that a seed gives the same schedule whatever numba's own generator does."""
    state = random[0]
    state ^= state << np.uint64(13)
    state ^= state >> np.uint64(7)
    state ^= state << np.uint64(17)
    random[0] = state
    return np.int64(((state >> np.uint64(32)) * np.uint64(bound)) >> np.uint64(32))  # type: ignore[return-value]


@inlined
def _place_near(schedule: Schedule, lane: int, start: float, random: NDArray[np.uint64]) -> int:
    """Mostly a place in the lane at about the same time, and now and then any."""
    length = schedule.lengths[lane]
    if _below(random, 5) == 0:
        return _below(random, length + 1)
    place = 0
    while place < length and schedule.starts[schedule.sequences[lane, place]] < start:
        place += 1
    return min(max(place + _below(random, 3) - 1, 0), length)


@inlined
def _move_within(schedule: Schedule, job: int, random: NDArray[np.uint64], out: Ints) -> None:
    lane = schedule.lanes[job]
    length, here = schedule.lengths[lane], 0
    for place in range(length):
        out[place] = schedule.sequences[lane, place]
        if out[place] == job:
            here = place
    there = _below(random, length) if _below(random, 2) else here + _below(random, 7) - 3
    there = min(max(there, 0), length - 1)
    if _below(random, 3) == 0:
        out[here] = out[there]
    else:
        step = 1 if there > here else -1
        for place in range(here, there, step):
            out[place] = out[place + step]
    out[there] = job


@inlined
def _exchange(
    problem: Problem,
    schedule: Schedule,
    job: int,
    other: int,
    random: NDArray[np.uint64],
    outs: Ints,
) -> tuple[int, int]:
    """Trade a stretch that starts at `job` for none, one or all the rest of the other lane's.

    Returns the new lengths, or -1 where a job would land in a lane that it cannot use.
    """
    sequences, lane = schedule.sequences, schedule.lanes[job]
    length, other_length = schedule.lengths[lane], schedule.lengths[other]
    here = 0
    while sequences[lane, here] != job:
        here += 1
    there = _place_near(schedule, other, schedule.starts[job], random)
    shape = _below(random, 10)
    given = length - here if shape == 0 else min(1 + (shape == 1), length - here)
    taken = other_length - there if shape == 0 else min(int(shape < 6), other_length - there)
    ours = _splice(problem, sequences, lane, length, here, given, other, there, taken, outs, 0)
    theirs = _splice(
        problem, sequences, other, other_length, there, taken, lane, here, given, outs, 1
    )
    return ours, theirs


@inlined
def _splice(
    problem: Problem,
    sequences: Ints,
    lane: int,
    length: int,
    at: int,
    removed: int,
    source: int,
    source_at: int,
    added: int,
    outs: Ints,
    row: int,
) -> int:
    fits = True
    for place in range(at):
        outs[row, place] = sequences[lane, place]
    for place in range(added):
        outs[row, at + place] = job = sequences[source, source_at + place]
        fits = fits and problem.allowed[job, lane]
    for place in range(at + removed, length):
        outs[row, place - removed + added] = sequences[lane, place]
    return length - removed + added if fits else -1


@inlined
def _choose_modes(
    problem: Problem,
    schedule: Schedule,
    lane: int,
    sequence: Ints,
    length: int,
    job: int,
    random: NDArray[np.uint64],
    modes: Ints,
) -> None:
    """A job that changes kind starts from its cheapest mode. `job` may try any."""
    kind = problem.kinds[lane]
    for place in range(length):
        each = sequence[place]
        modes[each] = schedule.modes[each] if problem.kinds[schedule.lanes[each]] == kind else 0
        if each == job and problem.modes[job, kind] > 1 and _below(random, 2):
            modes[job] = _below(random, problem.modes[job, kind])


@compiled
def anneal(
    problem: Problem,
    schedule: Schedule,
    best: Schedule,
    scratch: Scratch,
    random: NDArray[np.uint64],
    moves: int,
    temperatures: tuple[float, float],
    weights: tuple[float, float, float],
) -> None:
    """Make `moves`, sliding from the first temperature and weight of lateness to the second.

    `best` keeps the cheapest schedule seen, at the third weight.
    """
    count, lanes = problem.allowed.shape
    outs, modes, starts, free = scratch
    ours, theirs, costs = outs[0], outs[1], schedule.costs
    temperature, cooling = temperatures[0], (temperatures[1] / temperatures[0]) ** (1 / moves)
    weight, hardening = weights[0], (weights[1] / weights[0]) ** (1 / moves)
    above_best = total_cost(schedule, weights[2]) - total_cost(best, weights[2])
    for _ in range(moves):
        temperature, weight = temperature * cooling, weight * hardening
        job, other = _below(random, count), _below(random, lanes)
        lane = schedule.lanes[job]
        length, other_length = schedule.lengths[lane], 0
        if other == lane or _below(random, 4) == 0:
            other = -1
            _move_within(schedule, job, random, ours)
        else:
            length, other_length = _exchange(problem, schedule, job, other, random, outs)
            if length < 0 or other_length < 0:
                continue
        _choose_modes(problem, schedule, lane, ours, length, job, random, modes)
        soft, hard = lane_cost(problem, lane, ours, length, modes, starts, free)
        soft, hard = soft - costs[lane, SOFT], hard - costs[lane, HARD]
        if other >= 0:
            _choose_modes(problem, schedule, other, theirs, other_length, job, random, modes)
            more = lane_cost(problem, other, theirs, other_length, modes, starts, free)
            soft, hard = soft + more[0] - costs[other, SOFT], hard + more[1] - costs[other, HARD]
        change = (soft + weight * hard) / temperature
        if change > 20 or (change > 0 and _below(random, 1 << 30) > exp(-change) * (1 << 30)):
            continue
        _accept(problem, schedule, lane, ours, length, modes, free)
        if other >= 0:
            _accept(problem, schedule, other, theirs, other_length, modes, free)
        above_best += soft + weights[2] * hard
        if above_best < -1e-9 * problem.miss_s:
            above_best = 0.0
            copy_schedule(schedule, best)


@compiled
def _accept(
    problem: Problem,
    schedule: Schedule,
    lane: int,
    sequence: Ints,
    length: int,
    modes: Ints,
    free: Floats,
) -> None:
    for place in range(length):
        schedule.modes[sequence[place]] = modes[sequence[place]]
    commit(problem, schedule, lane, sequence, length, free)


@compiled
def total_cost(schedule: Schedule, weight: float) -> float:
    total = 0.0
    for lane in range(len(schedule.lengths)):
        total += schedule.costs[lane, SOFT] + weight * schedule.costs[lane, HARD]
    return total


@compiled
def copy_schedule(source: Schedule, target: Schedule) -> None:
    for lane in range(len(source.lengths)):
        target.lengths[lane] = source.lengths[lane]
        target.costs[lane, SOFT], target.costs[lane, HARD] = (
            source.costs[lane, SOFT],
            source.costs[lane, HARD],
        )
        for place in range(source.lengths[lane]):
            target.sequences[lane, place] = job = source.sequences[lane, place]
            target.lanes[job], target.modes[job] = lane, source.modes[job]
            target.starts[job] = source.starts[job]
