"""Each job as the planner sees it. One is kept for as long as what it was made from stands."""

from collections.abc import Callable

from msgspec.structs import replace

from wattshed.control.events import Configured
from wattshed.control.state.jobs import Jobs
from wattshed.estimation.estimator import Estimator
from wattshed.model.jobs.job import Job
from wattshed.model.machines.cluster import Cluster
from wattshed.model.plan import Demand
from wattshed.planning import tuning


class Demands:
    def __init__(
        self, jobs: Jobs, estimator: Estimator, context: Callable[[], tuple[Configured, Cluster]]
    ) -> None:
        self._jobs = jobs
        self._estimator = estimator
        self._context = context
        # By job: what its demand was made from, the estimator's revision then, and the demand.
        self._kept: dict[int, tuple[object, int, Demand]] = {}
        self._implied_s: dict[int, float] = {}
        self._implied_from: object = None

    def of(self, job: Job) -> Demand:
        """A running job keeps the profile that it began with."""
        implied_s, revision = self.implied_deadlines_s.get(job.id), self._estimator.revision
        inputs = (
            job.spec,
            job.present_needs,
            job.key,
            job.is_waiting,
            job.left,
            implied_s,
            self._context(),
        )
        made_from, made_at, demand = self._kept.get(job.id, (None, revision, None))
        may_differ = made_at != revision and job.is_waiting and not job.spec.profile
        if demand is None or made_from != inputs or may_differ:
            demand = self.fresh(job)
        elif made_at == revision:
            return demand
        elif demand.sharer:
            demand = replace(demand, sharer=self._estimator.sharer(job, demand.profile))
        if len(self._kept) > 2 * len(self._jobs):
            self._kept = {id: each for id, each in self._kept.items() if id in self._jobs}
        self._kept[job.id] = inputs, revision, demand
        return demand

    def fresh(self, job: Job) -> Demand:
        """By all that is known now."""
        return self._make(job, self.implied_deadlines_s.get(job.id))

    def may_share(self, job: Job) -> bool:
        by_default = self._context()[0].share and not job.spec.interactive
        allowed = by_default if job.spec.share is None else job.spec.share
        single = job.needs.gpus == job.needs.nodes == 1
        return (
            allowed
            and single
            and not (job.runs_alone or job.spec.service or job.state == "suspended")
        )

    def may_suspend(self, job: Job) -> bool:
        """As far as can be told before it starts. `suspension.refusal` has the last word."""
        return (
            job.spec.suspend is not False
            and job.needs.gpus == job.needs.nodes == 1
            and not (self.may_share(job) or self._estimator.family(job).suspend_fault)
        )

    @property
    def implied_deadlines_s(self) -> dict[int, float]:
        """A job that another waits for must end in time for that one to meet its deadline."""
        jobs = self._jobs
        if not jobs.blocked_with_deadline:
            return {}
        if self._implied_from != (inputs := (jobs.relinked, self._estimator.revision)):
            self._implied_from, self._implied_s = inputs, (implied := dict[int, float]())
            for id in reversed(list(jobs.blocked_in_order())):
                demand = self._make(jobs[id], implied.get(id))
                if demand.deadline_s is not None:
                    start_by_s = demand.deadline_s - (demand.shortest_run_s or 0.0)
                    for blocker in jobs.blockers[id]:
                        implied[blocker] = min(implied.get(blocker, start_by_s), start_by_s)
        return self._implied_s

    def _make(self, job: Job, implied_s: float | None) -> Demand:
        spec, (defaults, cluster) = job.spec, self._context()
        profile = None if spec.service else self._estimator.profile(job, cluster)
        return Demand(
            job.id,
            job.present_needs,
            job.submitted_at_s,
            min((each for each in (spec.deadline_s, implied_s) if each is not None), default=None),
            spec.priority,
            spec.goal or defaults.goal,
            defaults.max_slowdown if spec.max_slowdown is None else spec.max_slowdown,
            spec.restartable,
            profile,
            job.left,
            spec.effective_grace_s,
            spec.name,
            self._estimator.sharer(job, profile) if self.may_share(job) else None,
            user=job.user,
            service=spec.service,
            suspendable=self.may_suspend(job),
            preemptions=sum(each.stopping == "preempt" for each in job.attempts),
            interactive=spec.interactive,
            skew=tuning.GUESS_SKEW
            if profile and profile.basis == "guess" and job.is_waiting
            else 1.0,
        )
