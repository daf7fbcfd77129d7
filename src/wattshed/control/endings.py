"""What the end of an attempt means for its job."""

from msgspec import Struct
from msgspec.structs import replace

from wattshed.model.jobs.attempt import Attempt, Outcome
from wattshed.model.jobs.job import Job, State
from wattshed.model.jobs.spec import Needs
from wattshed.model.machines.cluster import Cluster
from wattshed.model.units import format_duration, format_size

# A restartable job that has been lost this often may be what brings the machine down.
_MAX_FREE_LOSSES = 5
# A job that ends this soon has no work yet that a second run could overwrite.
_BARELY_BEGUN_S = 60.0


class Verdict(Struct, frozen=True):
    state: State
    reason: str | None
    uses_retry: bool = False


def judge(job: Job, attempt: Attempt, outcome: Outcome) -> Verdict:
    lost = outcome.cause == "lost" or outcome.stopped in ("shutdown", "stale", "allocation")
    if attempt.stopping == "requeue":  # One that requeues itself may well exit with 0.
        return Verdict("queued", f"attempt {attempt.number} was requeued")
    if outcome.succeeded:
        return Verdict("done", None)
    if "cancel" in (attempt.stopping, outcome.stopped):
        return Verdict("cancelled", None)
    was_in_the_way = outcome.stopped == "reservation" or (
        attempt.stopping == "reservation" and (lost or outcome.stopped == "preempt")
    )
    if was_in_the_way:
        state: State = "queued" if _may_run_again(job, attempt, outcome) else "held"
        return Verdict("failed" if job.spec.interactive else state, "stopped for a reservation")
    if outcome.stopped == "preempt" or (attempt.stopping == "preempt" and lost):
        return Verdict("queued", "stopped for a deadline, a higher priority or a service")
    if outcome.stopped == "trial" or (attempt.stopping == "trial" and lost):
        return Verdict("queued", None)
    if outcome.cause == "gpu_taken" and not job.spec.interactive:
        return Verdict("queued", None)
    reason = _failure(job, outcome)
    again = f"attempt {attempt.number}: {reason}"
    if outcome.cause == "suspension" and not job.spec.interactive:
        return Verdict("queued", again)
    blameless = outcome.cause == "shared_memory" or (lost and _losses(job) <= _MAX_FREE_LOSSES)
    if (blameless and job.spec.restartable) or _had_no_chance(job, attempt, outcome):
        return Verdict("queued", again)
    if job.retries_used < job.spec.retries and not job.spec.interactive:
        return Verdict("queued", again, uses_retry=True)
    return Verdict("lost" if lost else "failed", reason)


def needs_after_overflow(job: Job, attempt: Attempt, cluster: Cluster) -> Needs:
    """The job's needs, raised above the card that it ran out of, if there is a larger one."""
    smallest = min((card.memory_bytes or 0 for card in cluster.find(attempt.devices)), default=0)
    if not job.needs.gpus or not smallest:
        return job.needs
    # Cards of one size report slightly different totals.
    larger = replace(job.needs, gpu_mem_bytes=max(job.needs.gpu_mem_bytes, int(smallest * 1.08)))
    return larger if cluster.sites_for(larger) else job.needs


def _had_no_chance(job: Job, attempt: Attempt, outcome: Outcome) -> bool:
    """Whether its machine let it down, and it is safe to run again."""
    if outcome.cause not in ("no_supervisor", "sick_gpu") or job.spec.interactive:
        return False
    times = sum(each.outcome.cause == outcome.cause for each in job.attempts if each.outcome)
    never_ran = outcome.cause == "no_supervisor" and len(attempt.placement) == 1
    return times <= _MAX_FREE_LOSSES and (never_ran or _may_run_again(job, attempt, outcome))


def _may_run_again(job: Job, attempt: Attempt, outcome: Outcome) -> bool:
    return job.spec.is_repeatable or (
        not job.spec.interactive and attempt.seconds(outcome.ended_at_s) < _BARELY_BEGUN_S
    )


def _losses(job: Job) -> int:
    """A job can signal its own supervisor, which looks like a shutdown."""
    outcomes = filter(None, (each.outcome for each in job.attempts))
    return sum(each.cause == "lost" or each.stopped == "shutdown" for each in outcomes)


def _failure(job: Job, outcome: Outcome) -> str:
    if outcome.stopped == "time_limit":
        return f"stopped at its time limit of {format_duration(job.spec.time_limit_s)}"
    if outcome.stopped in ("idle", "hung"):
        return f"stopped because it was {outcome.stopped}, by the queue's [idle] action"
    if outcome.stopped == "shutdown":
        return "its supervisor was told to end, as at a shutdown"
    if outcome.stopped == "allocation":
        return "stopped at the end of the Slurm job in which the queue ran"
    if outcome.stopped == "stale":
        return "stopped because its node had been out of reach"
    if outcome.cause == "gpu_memory":
        wanted = job.needs.gpu_mem_bytes
        larger = f"; a retry gets a card with over {format_size(wanted)}" if wanted else ""
        return f"out of GPU memory{larger}"
    if outcome.cause == "shared_memory":
        return "out of GPU memory while sharing its GPU; a retry runs alone"
    if outcome.cause == "port_in_use":
        return "a port was already in use; let the job take its own from $MASTER_PORT"
    if outcome.cause == "sick_gpu":
        return f"{outcome.status_text} on a faulty GPU ({outcome.detail})"
    if outcome.detail:
        return outcome.detail
    if outcome.signal == "SIGKILL":
        return "killed by SIGKILL, perhaps for want of host memory"
    return outcome.status_text
