"""Stopping restartable jobs to save another's deadline."""

from collections.abc import Mapping

from wattshed.model.cluster import Site
from wattshed.model.plan import UNKNOWN_S, Demand, Holding, Snapshot
from wattshed.planning.runs import expected_end_s, run_on

_MARGIN = 0.1


class Preemption:
    """`ends_s` says when each waiting job would end if nothing were stopped."""

    def __init__(self, snapshot: Snapshot, ends_s: Mapping[int, float], idle: set[str]) -> None:
        self.jobs: list[int] = []
        self.review_at_s: list[float] = []
        self._snapshot = snapshot
        self._free = idle | {
            id for each in snapshot.running if each.stopping for id in each.devices
        }
        self._victims = [
            each
            for each in snapshot.running
            if each.demand.restartable and not each.stopping and each.beside is None
        ]
        late = [
            (demand.deadline_s, demand.job, demand)
            for demand in (snapshot.waiting if self._victims else ())
            if demand.profile
            and demand.deadline_s
            and ends_s.get(demand.job, 0) > demand.deadline_s
        ]
        for deadline_s, _, demand in sorted(late):
            self._rescue(demand, deadline_s, certain=ends_s[demand.job] < UNKNOWN_S)

    def _rescue(self, demand: Demand, deadline_s: float, certain: bool) -> None:
        now_s = self._snapshot.now_s
        options = []
        for site in self._snapshot.cluster.sites_for(demand.needs):
            run = run_on(demand, site)
            if run and now_s + run.seconds <= deadline_s:
                run_s = run.seconds * (1 + _MARGIN + 2 * run.sigma)
                if victims := self._victims_on(site, demand, run_s):
                    options.append((len(victims), run_s, victims, site))
        if not options:
            return
        _, run_s, victims, site = min(options, key=lambda option: option[:2])
        stop_by_s = deadline_s - run_s - max(victim.demand.grace_s for victim in victims)
        if not certain and now_s < stop_by_s:
            # The job in its way has no known end, and may yet leave by itself.
            self.review_at_s.append(stop_by_s)
            return
        self._free -= set(site.devices)
        for victim in victims:
            self._victims.remove(victim)
            self.jobs.append(victim.demand.job)

    def _victims_on(self, site: Site, demand: Demand, run_s: float) -> list[Holding]:
        """Whom to stop, the latest to have started first, as they have the least to lose."""
        missing = demand.needs.device_count - len(self._free.intersection(site.devices))
        victims = []
        for holding in sorted(self._victims, key=lambda each: -each.started_at_s):
            freed = len(set(holding.devices).intersection(site.devices))
            if missing > 0 and freed and self._can_yield(holding, demand, run_s):
                victims.append(holding)
                missing -= freed
        return victims if missing <= 0 else []

    def _can_yield(self, holding: Holding, to: Demand, for_s: float) -> bool:
        deadline_s = holding.demand.deadline_s
        end_s = expected_end_s(holding, self._snapshot.now_s)
        return holding.demand.priority <= to.priority and (
            deadline_s is None or end_s + for_s <= deadline_s
        )
