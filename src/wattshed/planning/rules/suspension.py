"""Letting a job go ahead of others on a GPU, by suspending the one that runs there.

Each job takes the place with the least cost: its own, and the delay to each job that it passes.
So deadlines and short jobs win. A suspended job has only its own card, and is placed first.
"""

from collections.abc import Iterable, Sequence
from functools import cached_property
from math import inf
from operator import itemgetter
from typing import NamedTuple

from msgspec.structs import replace

from wattshed.model.machines.cluster import Site
from wattshed.model.machines.setting import FOUND, Setting
from wattshed.model.plan import Demand, Snapshot
from wattshed.planning import tuning
from wattshed.planning.objective import energy_rate
from wattshed.planning.rules.card_prices import CardPrices
from wattshed.planning.rules.fair_share import FairOrder
from wattshed.planning.rules.preemption import host_has_room, is_starved, protection, settled_at_s
from wattshed.planning.rules.turns import Turn, Turns, objective_of
from wattshed.planning.timetable import INSTANT_S, Booking, Timetable, expected_end_s

_OWN_CARD = "it is suspended, and goes on only on its own GPU"
_AHEAD = "it gains more by going first than the jobs that it passes lose"
_CHEAPEST = "its cheapest place, counting what it costs other jobs"


class Mode(NamedTuple):
    run_s: float
    sigma: float
    energy_cost: float = 0.0
    setting: Setting = FOUND
    energy_j: float | None = None


class Offer(NamedTuple):
    cost: float
    # From when the devices are the job's. Its slot starts once others have left them.
    at_s: float
    slot: Booking


class Suspension:
    def __init__(
        self, snapshot: Snapshot, timetable: Timetable, fair: FairOrder, expects_urgent_work: bool
    ) -> None:
        # The running jobs to suspend, and the jobs that this is for.
        self.jobs: list[int] = []
        self.rescued: set[int] = set()
        self.review_at_s: list[float] = []
        # The suspended jobs that it has placed.
        self.returns: dict[int, Booking] = {}
        self._snapshot, self._timetable, self._fair = snapshot, timetable, fair
        self._now_s, self._expects_urgent_work = snapshot.now_s, expects_urgent_work
        self._made_room_for = frozenset(snapshot.previous.rescued)
        self._turns = Turns(timetable)
        self._booked: dict[int, Turn] = {}
        self._offered: Offer | None = None
        self._sites_left = tuning.MOST_SITES_TRIED if snapshot.movable else 0
        self._leaving = {id for each in snapshot.running if each.stopping for id in each.devices}
        for each in (each for each in snapshot.running if snapshot.movable and not each.stopping):
            demand, end_s = each.demand, expected_end_s(each, self._now_s)
            turn = self._turn(demand, self._now_s, Mode(end_s - self._now_s, each.sigma))
            turn.is_running, turn.is_guess = True, each.end_s is None
            for device in each.devices:
                self._turns.on[device].append(turn)
        away = [each for each in snapshot.waiting if each.job in snapshot.movable]
        for demand in sorted(away, key=lambda each: -snapshot.movable[each.job].rest_s):
            self._take_back(demand)

    @property
    def is_open(self) -> bool:
        return self._sites_left > 0

    def may_pass_up(self, demand: Demand) -> bool:
        """A job of several GPUs cannot be suspended, so for a while it waits for the right ones."""
        run_s = (demand.likely_run_s or 0.0) / demand.skew
        until_s = demand.submitted_at_s + tuning.WIDE_DELAY_RUNS * run_s
        is_owed = demand.priority > 0 or demand.goal == "time" or self._fair.is_owed(demand)
        is_wide = self.is_open and self._expects_urgent_work and demand.needs.gpus > 1
        is_owed = is_owed or demand.interactive or demand.job in self._made_room_for
        if waits := is_wide and until_s > self._now_s and not is_owed:
            self.review_at_s.append(until_s)
        return waits

    def best(self, demand: Demand, planned: Booking, latest_end_s: float) -> Booking:
        """`planned`, which passes nobody, or a place that costs less in all.

        `latest_end_s` bounds a place that is not the job's at once.
        """
        sites = self._timetable.cluster.sites_for(demand.needs)
        modes = {s: self._modes(demand, s) for s in sites if len(s.sorts) == 1}
        self._sites_left -= len(sites)
        own = next((s for s in modes if set(planned.devices).issubset(s.devices)), None)
        if own is None or not modes[own] or demand.needs.nodes > 1 or not demand.needs.gpus:
            return planned
        latest_end_s = self._now_s if demand.job in self._made_room_for else latest_end_s
        as_planned = self._cheapest(demand, own, modes[own], planned.start_s)[0]
        may_be = planned.start_s <= self._now_s or planned.end_s <= latest_end_s
        best = Offer(as_planned if may_be else inf, planned.start_s, planned)
        for site in filter(modes.get, modes):
            for at_s in self._turns.moments_s(site.devices):
                most_s = latest_end_s - at_s if at_s > self._now_s else inf
                if not (usable := [mode for mode in modes[site] if mode.run_s <= most_s]):
                    break
                cost, mode = self._cheapest(demand, site, usable, at_s)
                if cost >= best.cost:
                    break
                offer = self._offer(demand, site, at_s, mode, cost)
                best = offer if offer and offer.cost < best.cost - INSTANT_S else best
        self._offered = best
        return best.slot

    def makes_room_now(self, slot: Booking) -> bool:
        """Whether the job only waits for others to leave the devices that it was offered."""
        return bool((offer := self._offered) and offer.slot is slot and offer.at_s <= self._now_s)

    def book(self, demand: Demand, slot: Booking) -> None:
        """The job has been booked in the timetable, as was last offered or in an empty place."""
        offer = self._offered
        is_as_offered = offer and replace(offer.slot, why=slot.why) == slot
        if self.is_open or is_as_offered:
            curve = demand.curve_on(self._timetable.cluster.devices[slot.devices[0]])
            mode = Mode(slot.end_s - slot.start_s, curve.sigma if curve else 0.0)
            at_s = offer.at_s if offer and is_as_offered else slot.start_s
            self._let_in(self._turn(demand, slot.start_s, mode), slot.devices, at_s)

    def settled(self, slots: Iterable[Booking]) -> list[Booking]:
        """With the suspended jobs' slots, and as late as those who were let in have made them."""
        return [
            replace(slot, start_s=turn.start_s, end_s=turn.end_s) if turn else slot
            for slot in (*self.returns.values(), *slots)
            for turn in [self._booked.get(slot.job) if slot.beside is None else None]
        ]

    @cached_property
    def _prices(self) -> CardPrices:
        return CardPrices(self._snapshot, self._turns, self._expects_urgent_work)

    def _take_back(self, demand: Demand) -> None:
        """One that lacks CPUs or quota just now is left to wait like any other job."""
        movable = self._snapshot.movable[demand.job]
        mode = Mode(movable.back_s + movable.rest_s, movable.sigma)
        sites = self._timetable.cluster.sites_for(demand.needs)
        offers = (
            self._offer(demand, site, at_s, mode, self._turn(demand, at_s, mode).cost(self._now_s))
            for site in (sites if self._fair.within_quota(demand) else ())
            for at_s in self._turns.moments_s(site.devices)
        )
        if best := min(filter(None, offers), key=itemgetter(0, 1), default=None):
            self.returns[demand.job] = slot = replace(best.slot, why=_OWN_CARD)
            self._let_in(self._turn(demand, slot.start_s, mode), slot.devices, best.at_s)
            if slot.start_s <= self._now_s:
                self._fair.note_start(demand)

    def _turn(self, demand: Demand, start_s: float, mode: Mode) -> Turn:
        objective, movable = (
            objective_of(demand, self._now_s),
            self._snapshot.movable.get(demand.job),
        )
        end_s = start_s + mode.run_s
        return Turn(demand, objective, start_s, end_s, mode.sigma, movable, False, demand.is_guess)

    def _modes(self, demand: Demand, site: Site) -> list[Mode]:
        """Its cheapest setting there, and the fastest."""
        device, modes = site.sorts[0], []
        if (curve := demand.curve_on(device)) is None:
            return []
        for point in curve.usable_points(device, demand.max_slowdown):
            run_s = max(demand.work / point.speed, INSTANT_S)
            energy_j = point.power_w and point.power_w * run_s * demand.needs.device_count
            cost = energy_rate(demand, point, device) * run_s
            modes.append(Mode(run_s, curve.sigma, cost, curve.setting_of(point), energy_j))
        cheapest = min(modes, key=lambda mode: mode.run_s + mode.energy_cost)
        return list(dict.fromkeys([cheapest, min(modes, key=itemgetter(0))]))

    def _cheapest(
        self, demand: Demand, site: Site, modes: Sequence[Mode], at_s: float
    ) -> tuple[float, Mode]:
        rent = self._prices.cost(demand, site, at_s, modes[0].run_s) / modes[0].run_s
        costs = (
            (self._turn(demand, at_s, m).cost(self._now_s) + m.energy_cost + rent * m.run_s, m)
            for m in modes
        )
        return min(costs, key=itemgetter(0))

    def _offer(
        self, demand: Demand, site: Site, at_s: float, mode: Mode, own_cost: float
    ) -> Offer | None:
        """On the site's devices where that costs the others least."""
        new = self._turn(demand, at_s, mode)
        priced = sorted((*self._price(id, new), place, id) for place, id in enumerate(site.devices))
        costs, waits_s, _, devices = zip(*priced[: demand.needs.device_count], strict=True)
        if sum(costs) == inf or not self._host_has_room(new, site.node, devices):
            return None
        wait_s, why = max(waits_s), _AHEAD if any(costs) else _CHEAPEST
        cost = own_cost + sum(costs) + new.cost(self._now_s, wait_s) - new.cost(self._now_s)
        times_s = at_s + wait_s, new.end_s + wait_s
        slot = Booking(demand.job, site.node, devices, *times_s, mode.setting, mode.energy_j, why)
        return Offer(cost, at_s, slot)

    def _price(self, device: str, new: Turn) -> tuple[float, float]:
        """What the others on the device would lose, and how long it takes to come free."""
        to, at_s, now_s, cost = new.demand, new.start_s, self._now_s, 0.0
        wait_s = INSTANT_S * (at_s <= now_s and device in self._leaving)
        if (first := self._turns.next_on(device, at_s)) and first.movable and first.is_cut_at(at_s):
            wait_s = first.movable.out_s + INSTANT_S
        for turn, delay_s in self._turns.delays_s(device, at_s, new.end_s + wait_s):
            if not self._may_pass(turn, new):
                return inf, 0.0
            if self._is_owed(to, turn):
                continue
            if to.is_guess and to.deadline_s is None and not _is_worth_a_try(new, turn):
                return inf, 0.0
            shared = min(turn.demand.needs.device_count, to.needs.device_count)
            cost += (turn.cost(now_s, delay_s) - turn.cost(now_s)) / shared
        return tuning.PASSING_COST * cost, wait_s

    def _may_pass(self, turn: Turn, new: Turn) -> bool:
        other, to, movable = turn.demand, new.demand, turn.movable
        has_begun = turn.start_s <= self._now_s or turn.start_s < new.start_s
        if (has_begun and not movable) or other.job in self.rescued or other.job in self.jobs:
            return False
        if not (turn.is_running or is_starved(movable)) and self._fair.are_rivals(other, to):
            return self._fair.goes_before(to, other, turn.start_s <= self._now_s)
        waited_s = 0.0 if movable else self._now_s - other.submitted_at_s
        is_due = waited_s > max(tuning.YIELDS_FOR_S, turn.end_s - turn.start_s)
        if not turn.is_running and (is_due or other.job in self._made_room_for):
            return to.priority > other.priority
        if protection(self._snapshot, self._fair, other, to):
            return False
        if movable and turn.is_running and new.start_s < (until_s := settled_at_s(movable)):
            self.review_at_s.append(until_s)
            return False
        return True

    def _is_owed(self, to: Demand, turn: Turn) -> bool:
        """Whether it is to go before a suspended job, whatever that one loses."""
        if not turn.is_suspended:
            return False
        outranks = to.priority > turn.demand.priority
        return outranks or to.job in self._made_room_for or self._fair.are_rivals(turn.demand, to)

    def _host_has_room(self, new: Turn, node: str, devices: Sequence[str]) -> bool:
        at_s, demand = new.start_s, new.demand
        firsts = (self._turns.next_on(id, at_s) for id in devices if at_s <= self._now_s)
        if leaving := [turn.demand.job for turn in firsts if turn and turn.is_running]:
            return host_has_room(self._snapshot, node, demand, [*self.jobs, *leaving])
        return self._timetable.host_ready(demand, node, at_s, new.end_s - at_s) <= at_s

    def _let_in(self, new: Turn, devices: Sequence[str], at_s: float) -> None:
        self._booked[new.demand.job] = new
        for device in devices:
            passed = self._turns.delays_s(device, at_s, new.end_s) if at_s <= self._now_s else []
            for turn in (turn for turn, _ in passed if turn.start_s <= self._now_s):
                self._fair.note_displaced(turn.demand)
                if turn.is_running:
                    turn.is_running = False
                    self.jobs.append(turn.demand.job)
                    self.rescued.add(new.demand.job)
                    self._fair.note_claim(new.demand)
            self._turns.let_in(new, device, at_s)


def _is_worth_a_try(guess: Turn, other: Turn) -> bool:
    """A wrong guess must be one that can be made good, and the other job known to be long."""
    has_run_s = other.movable.ran_s if other.movable else 0.0
    is_long = not other.is_guess or has_run_s > guess.end_s - guess.start_s
    return guess.demand.suspendable and is_long
