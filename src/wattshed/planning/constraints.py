"""The bound that no cost can outbid: how long a job may wait beside a free device."""

from math import inf

from msgspec.structs import replace

from wattshed.model.jobs.spec import Needs
from wattshed.model.machines.cluster import Site
from wattshed.model.plan import Choice, Demand, Snapshot, or_never
from wattshed.planning import tuning
from wattshed.planning.candidates import candidates, cheapest
from wattshed.planning.timetable import INSTANT_S, Booking, Timetable, estimate

_FOR_BETTER = "it passes up a free device for one that suits it better"
_TOO_LONG_A_WAIT = "waiting for a better device would cost more than its maximum slowdown"


class WaitLimit:
    """A job passes up a free device only if it still ends within its slowdown.

    That end is a promise, which later plans keep.
    """

    def __init__(self, snapshot: Snapshot, timetable: Timetable) -> None:
        self.promises_s = dict(snapshot.previous.promises_s)
        self.review_at_s: list[float] = []
        self._timetable = timetable
        self._rescued = snapshot.previous.rescued
        self._idle_sites: dict[Needs, list[Site]] = {}

    def check(self, demand: Demand, planned: Booking | Choice) -> Booking | Choice:
        """For a job that is planned to wait: its plan, or else its best start now."""
        timetable, now_s = self._timetable, self._timetable.now_s
        sites, run_s = self._open_now(demand)
        if run_s == inf:
            return planned
        vague, promise_s = takes_any_device(demand), self._promise_s(demand, run_s)
        start_s, end_s = or_never(planned.start_s), or_never(planned.end_s)
        if vague or end_s > max(promise_s, now_s + run_s):
            now = (c for c in candidates(timetable, demand, sites) if c[1].start_s <= now_s)
            return replace(slot, why=_TOO_LONG_A_WAIT) if (slot := cheapest(now)) else planned
        self.promises_s[demand.job] = promise_s
        # If the job ahead overruns, look again while this one can still keep its promise.
        self.review_at_s.append(max(promise_s - (end_s - start_s), start_s) + INSTANT_S)
        return replace(planned, why=_FOR_BETTER) if isinstance(planned, Booking) else planned

    def foresee(self, demand: Demand, planned: Booking) -> Booking:
        """For a forecast: what `check` will make of the plan if another device is free first."""
        timetable = self._timetable
        if demand.goal == "energy" and not takes_any_device(demand):
            return planned
        places = list(candidates(timetable, demand, timetable.shortlist(demand)))
        first_s = min((slot.start_s for _, slot in places), default=planned.start_s)
        if not timetable.now_s < first_s < planned.start_s:
            return planned
        first = [(cost, slot) for cost, slot in places if slot.start_s == first_s]
        run_s = min(slot.end_s for _, slot in first) - first_s
        slowdown = demand.max_slowdown if demand.goal == "balanced" else 0.0
        if planned.end_s <= first_s + run_s * (1 + slowdown) and not takes_any_device(demand):
            return planned
        return replace(cheapest(first) or planned, why=_TOO_LONG_A_WAIT)

    def latest_end_s(self, demand: Demand) -> float:
        """The latest that `check` lets it end, if it does not start now."""
        run_s = self._open_now(demand)[1]
        if takes_any_device(demand) and run_s < inf:
            return self._timetable.now_s
        return max(self._promise_s(demand, run_s), self._timetable.now_s + run_s)

    def _open_now(self, demand: Demand) -> tuple[list[Site], float]:
        """The free sites that it may not pass up lightly, and its shortest run on them."""
        is_bound = demand.goal != "energy" or takes_any_device(demand)
        is_bound = is_bound or demand.job in self._rescued
        sites = self._idle_sites_for(demand.needs) if is_bound else []
        sites = [site for site in sites if self._timetable.starts_now(demand, site)]
        runs_s = (run.seconds for site in sites if (run := estimate(demand, site)))
        return sites, min(runs_s, default=inf)

    def _promise_s(self, demand: Demand, run_s: float) -> float:
        is_patient = demand.goal == "balanced" and demand.job not in self._rescued
        end_s = self._timetable.now_s + run_s * (1 + demand.max_slowdown * is_patient)
        return min(end_s, or_never(self.promises_s.get(demand.job)))

    def note_start(self) -> None:
        self._idle_sites.clear()

    def _idle_sites_for(self, needs: Needs) -> list[Site]:
        """One of each kind, where the host's resources cannot tell them apart."""
        if needs not in self._idle_sites:
            sites = self._timetable.idle_sites(needs)
            if not (needs.cpus or needs.mem_bytes):
                spare = sorted(sites, key=self._is_booked)
                sites = list({site.kind: site for site in reversed(spare)}.values())
            self._idle_sites[needs] = sites
        return self._idle_sites[needs]

    def _is_booked(self, site: Site) -> bool:
        return self._timetable.free_times(site)[0] > self._timetable.now_s


def takes_any_device(demand: Demand) -> bool:
    """A mere guess is no ground for waiting, unless so much is at stake as with several GPUs."""
    return demand.is_guess and demand.needs.gpus < tuning.GPUS_WORTH_A_WAIT
