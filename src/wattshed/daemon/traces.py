"""Keeping each job's trace. One is saved now and then, since a crash costs only part of a chart."""

import time
from contextlib import suppress

import msgspec

from wattshed.control.events import Sampled
from wattshed.control.state.queue_state import QueueState
from wattshed.model.measurements.trace import Trace
from wattshed.store.database import Store, StoreError

_SAVE_EVERY_S = 300.0
_SAVE_ENDED_AFTER_S = 20.0
_SAVE = "REPLACE INTO traces SELECT id, ?2 FROM jobs WHERE id = ?1"


class Traces:
    def __init__(self, store: Store, state: QueueState) -> None:
        self._store = store
        self._state = state
        # By job: when it first differed from what is stored, and the trace.
        self._unsaved: dict[int, tuple[float, Trace]] = {}
        self._save_at_s = 0.0

    def of(self, job: int) -> Trace:
        if job in self._unsaved:
            return self._unsaved[job][1]
        records = self._store.column("SELECT record FROM traces WHERE job = ?", job)
        return msgspec.json.decode(records[0], type=Trace) if records else Trace()

    def add(self, event: Sampled) -> None:
        job, sample = self._state.jobs.get(event.key.job), event.sample
        attempt = job.live_attempt if job and job.key == event.key else None
        # A suspect store may be unreadable, and the daemon is about to check it.
        if job and attempt and attempt.node == event.node and not self._store.is_suspect:
            _, trace = self._unsaved.setdefault(job.id, (time.monotonic(), self.of(job.id)))
            utilization = sample.activity.utilization if sample.activity else None
            trace.add(sample.wall_s, job.energy.total_j, utilization, sample.metrics)

    def save(self, everything: bool = False) -> None:
        if (now_s := time.monotonic()) < self._save_at_s and not everything:
            return
        self._save_at_s = now_s + _SAVE_ENDED_AFTER_S
        due = {
            id: trace
            for id, (since_s, trace) in self._unsaved.items()
            if everything or id not in self._state.running or now_s > since_s + _SAVE_EVERY_S
        }
        with suppress(StoreError):
            self._store.write((_SAVE, [(id, msgspec.json.encode(due[id])) for id in due]))
            self._unsaved = {id: each for id, each in self._unsaved.items() if id not in due}
