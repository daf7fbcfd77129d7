"""Jobs as clients see them."""

from collections.abc import Iterable, Mapping
from functools import cache

from wattshed.config.home import Home
from wattshed.daemon.api.context import Call
from wattshed.daemon.api.jobs.attempts import attempt_view, energy_view, git_view, run_view
from wattshed.daemon.api.jobs.forecast import Forecast, deadline_met
from wattshed.daemon.api.jobs.reasons import reason_of
from wattshed.daemon.api.jobs.warnings import warnings_of
from wattshed.model import views
from wattshed.model.deadlines import iso_time, to_iso
from wattshed.model.jobs.attempt import Attempt
from wattshed.model.jobs.job import Job
from wattshed.model.measurements.energy import Energy, known_sum
from wattshed.model.text import legible
from wattshed.node.agent.orders import code_name, log_path, stream_paths
from wattshed.node.folder import folder_of

_NO_ENERGY = energy_view(Energy())


class JobViews:
    """Views as of one moment. A command may hold a secret, so others see only a job's name."""

    def __init__(self, call: Call, changed_code: Mapping[str, bool | None] = {}) -> None:
        self._changed_code = changed_code
        self._call = call
        self._state = call.state
        self._forecast = Forecast(call)
        self._now_s = self._forecast.now_s
        self._iso = cache(to_iso)  # A sweep's jobs share their times.

    def summaries(self, jobs: Iterable[Job]) -> list[views.JobView]:
        return [self.summary(job) for job in jobs]

    def summary(self, job: Job) -> views.JobView:
        spec, iso = job.spec, self._iso
        attempt = job.attempts[-1] if job.attempts and not job.is_waiting else None
        start_s, end_s = self._forecast.expected_s(job)
        range_s = self._forecast.range_s(job)
        shown = self._call.may_touch(job)
        # What its log said is only for those who may read that.
        outcome = job.attempts[-1].outcome if job.attempts and shown else None
        error = outcome.error if outcome and job.state == "failed" else None
        reason = reason_of(self._state, job)
        running = self._state.running.get(job.id)
        activity = running.activity if running else None
        return {
            "id": job.id,
            "name": spec.name,
            "group": spec.group,
            "user": job.user,
            "command": [legible(word) for word in spec.command] if shown else None,
            "directory": legible(spec.directory) if shown else None,
            "state": self._state.state_of(job),
            "reason": f"{reason}: {error}" if error else reason,
            "warnings": warnings_of(self._state, job, shown),
            "exit_code": job.exit_code,
            "attempt": len(job.attempts),
            "gpus": job.needs.gpus,
            "priority": spec.priority,
            "log_path": legible(log_path(self._home(job), job)) if shown else None,
            "address": self._address(job) if spec.service else None,
            "submitted_at": iso(job.submitted_at_s),
            "ended_at": None if job.ended_at_s is None else iso(job.ended_at_s),
            "deadline": None if spec.deadline_s is None else iso(spec.deadline_s),
            "deadline_met": deadline_met(job, self._now_s),
            "deadline_chance": self._forecast.deadline_chance(job, range_s),
            "late_s": self._forecast.late_s(job),
            "progress": 1.0 if job.state == "done" else attempt.progress if attempt else None,
            "gpu_utilization": activity.utilization if activity else None,
            "idle_s": min(activity.unused_s, default=None) if activity else None,
            "saved_j": self._saved_j(job),
            "peak_memory_bytes": attempt.usage.peak_memory_bytes if attempt else None,
            "beside": self._state.beside(job.id),
            "expected_start": None if start_s is None else iso(start_s),
            "eta": None if end_s is None else iso(end_s),
            "eta_range": None if range_s is None else list(map(iso, range_s)),
            "code_changed": self._code_changed(job, attempt),
            "code_frozen": spec.code is not None,
            **run_view(self._state.cluster, attempt, self._now_s),
            **(energy_view(job.energy) if job.attempts else _NO_ENERGY),
        }

    def detail(self, job: Job) -> views.JobDetail:
        spec = job.spec
        attached = job.live_attempt and spec.interactive and self._call.owns(job)
        shown = self._call.may_touch(job)
        running = self._state.running.get(job.id)
        demand = self._state.holding(job.id).demand if running else None
        profile = None if job.ended else (demand or self._state.demands.of(job)).profile
        progress = running.pace.watch.progress if running else None
        return {
            **self._with_options(job),
            "estimate_source": profile.basis if profile else None,
            "progress_source": progress.source if progress else None,
            "steps_done": progress.done if progress else None,
            "steps_total": progress.total if progress else None,
            "gpu_mem_bytes": job.needs.gpu_mem_bytes or None,
            "expect_s": spec.expect_s,
            "grace_s": spec.effective_grace_s,
            "retries": spec.retries,
            "restartable": spec.restartable,
            "suspend": spec.suspend,
            "reservation": spec.reservation,
            "interactive": spec.interactive,
            "service": spec.service,
            "git": git_view(spec.git) if shown else None,
            "attempts": [
                attempt_view(self._state.cluster, each, self._now_s, shown) for each in job.attempts
            ],
            "socket": folder_of(self._home(job).attempts, job.key).socket if attached else None,
        }

    def record(self, job: Job) -> views.JobRecord:
        shown = self._call.may_touch(job)
        spec, last = job.spec, job.attempts[-1] if job.attempts else None
        outcome = last.outcome if last and job.ended else None
        output, error = (
            legible(path) if path and shown else None for path in stream_paths(job) or (None, None)
        )
        return {
            **self._with_options(job),
            "array": job.array,
            "index": spec.index,
            "labels": {name: legible(text) for name, text in spec.labels.items() if shown},
            "output": output,
            "error": error,
            "max_running": spec.max_running,
            "stopping": last.stopping if last and job.live_attempt else None,
            "stopped": outcome.stopped if outcome else None,
            "signal": outcome.signal if outcome else None,
            "cpu_s": last.usage.cpu_s if last else None,
        }

    def result(self, job: Job) -> views.Result:
        """Its metrics are for the caller to read from its log."""
        spec, energy = job.spec, energy_view(job.energy)
        point = spec.point or ({} if spec.index is None else {"index": str(spec.index)})
        shown = point if self._call.may_touch(job) else {}
        return {
            "id": job.id,
            "name": spec.name,
            "state": self._state.state_of(job),
            "grid": {key: legible(value) for key, value in shown.items()},
            "metrics": {},
            "seconds": known_sum(attempt.seconds(self._now_s) for attempt in job.attempts),
            "energy_j": energy["energy_j"],
            "energy_source": energy["energy_source"],
        }

    def _with_options(self, job: Job) -> views.JobWithOptions:
        spec = job.spec
        return {
            **self.summary(job),
            "gpu_types": spec.gpu_types,
            "cpus": job.needs.cpus or None,
            "mem_bytes": spec.mem_bytes,
            "node_count": spec.nodes,
            "time_limit_s": spec.time_limit_s,
            "begin": iso_time(spec.begin_s),
            "after": job.after,
            "after_any": job.after_any,
            "after_failure": job.after_failure,
        }

    def _code_changed(self, job: Job, attempt: Attempt | None) -> bool | None:
        if job.spec.code:
            return attempt.is_copied if attempt else self._changed_code.get(code_name(job))
        before, after = job.spec.git, attempt.git if attempt else None
        if before is None or after is None:
            return None
        return (before.commit, before.changes) != (after.commit, after.changes)

    def _home(self, job: Job) -> Home:
        """That of the job's latest node."""
        return self._call.homes.get(job.attempts[-1].node if job.attempts else "", self._call.home)

    def _address(self, job: Job) -> str | None:
        if not ((attempt := job.live_attempt) and attempt.port):
            return None
        node = self._state.fleet.nodes.get(attempt.node)
        return f"{node.address}:{attempt.port}" if node else None

    def _saved_j(self, job: Job) -> float | None:
        if not job.attempts:
            return None
        so_far_j = running.pace.saved_j if (running := self._state.running.get(job.id)) else None
        return known_sum([*(each.saved_j for each in job.attempts if each.outcome), so_far_j])
