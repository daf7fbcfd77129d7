"""Warning a job's owner that its time limit is near. Its supervisor keeps the limit itself."""

from wattshed.control import lifecycle
from wattshed.control.running.record import Running
from wattshed.control.state.queue_state import QueueState
from wattshed.model.jobs.job import Job, Notice
from wattshed.model.measurements.sample import Sample
from wattshed.model.units import format_duration

# The warning comes with a tenth of the limit left, or a minute, but not in its first half.
_LAST_SHARE, _LEAST_NOTICE_S = 0.1, 60.0
_SHORTEST_WARNED_S = 10.0


def follow(state: QueueState, running: Running, sample: Sample) -> None:
    job, attempt = running.job, running.attempt
    limit_s = state.time_limit_s(job, attempt.stretch)
    if not limit_s or limit_s < _SHORTEST_WARNED_S or attempt.stopping or is_near(job):
        return
    left_s = limit_s - (attempt.seconds(sample.at_s) if sample.run_s is None else sample.run_s)
    if 0 < left_s <= min(max(_LAST_SHARE * limit_s, _LEAST_NOTICE_S), limit_s / 2):
        attempt.warned_of_limit_s = job.spec.time_limit_s
        state.jobs.save(job)
        news = f"will be stopped in {format_duration(left_s)}, at {description(job)}"
        lifecycle.warn(state, running, Notice("time_limit", news))


def is_near(job: Job) -> bool:
    attempt, limit_s = job.live_attempt, job.spec.time_limit_s
    return bool(attempt and limit_s and attempt.warned_of_limit_s == limit_s)


def description(job: Job) -> str:
    return f"its time limit of {format_duration(job.spec.time_limit_s)}"
