"""Which of the things that happen to a job are news to its owner."""

from collections.abc import Iterable, Iterator

from wattshed.model.jobs.job import Job, Notice, Round
from wattshed.model.units import format_duration

_ONCE_FOR_A_GROUP = ("started", "failed", "deadline_at_risk")


class Notices:
    """Remembers what each group's owner has been told: a sweep's jobs would each say the same."""

    def __init__(self) -> None:
        self._told: dict[Round, set[str]] = {}

    def take_if_news(self, job: Job, event: str) -> bool:
        if event not in (job.spec.notify or ()):
            return False
        if job.spec.group is None or event not in _ONCE_FOR_A_GROUP:
            return True
        told = self._told.setdefault(job.round, set())
        is_new = event not in told
        told.add(event)
        return is_new

    def of_ending(self, job: Job, others: Iterable[Job]) -> Iterator[Notice]:
        """For a job that has just ended. The shell adds a group's tally, which is on disk."""
        if not (wanted := job.spec.notify):
            return
        outcome = job.attempts[-1].outcome if job.attempts else None
        ran = f" after {format_duration(job.attempts[-1].seconds(0.0))}" if outcome else ""
        why = "".join(f": {each}" for each in (job.reason, outcome and outcome.error) if each)
        has_failed = job.state in ("failed", "lost") and "failed" in wanted
        event = "failed" if has_failed and "ended" not in wanted else "ended"
        yield Notice(event, f"{'failed' if job.state == 'failed' else f'is {job.state}'}{ran}{why}")
        if job.spec.group and not any(each.round == job.round for each in others if not each.ended):
            self._told.pop(job.round, None)
            yield Notice("group_ended", "has ended")
