"""Surveys from a child process, where a card that hangs or crashes is quarantined alone."""

import time

import msgspec

from wattshed.hardware.survey import VENDORS, Depth, Survey, Surveyor
from wattshed.hardware.worker import Announce, Handler, Worker, WorkerLostError

PATIENCE_S = 5.0
# Without persistence mode a driver wakes every card as it starts, which takes seconds for each.
_START_PATIENCE = 6
_FIRST_RETRY_S, _LAST_RETRY_S = 2.0, 30.0
_NO_GPU_RETRY_S = 60.0

_surveys = msgspec.msgpack.Decoder(Survey)


class Probe:
    """While anything is wrong, a second child tries it again now and then, and replaces the first
    if it gets through. So a card that still hangs never delays the readings of the others.
    """

    def __init__(self, patience_s: float = PATIENCE_S) -> None:
        self._patience_s = patience_s
        self._quarantine: dict[str, str] = {}
        self._worker: Worker | None = None
        self._last: Survey | None = None
        self._trial: Worker | None = None
        self._on_trial: str | None = None
        self._stuck: list[Worker] = []
        self._retry_s = _FIRST_RETRY_S
        self._since_s = time.monotonic()  # of the last trial's start, or of the last good survey

    def survey(self, depth: Depth = "all") -> Survey:
        self._tend_trial()
        if self._last is None or self._worker is not None:
            self._last = self._ask(depth)
            if not self._last.boards:
                self._retire(self._worker)  # Nothing to read, so its memory can go.
                self._worker = None
        if self._last.boards and not self._last.faults:
            self._retry_s, self._since_s = _FIRST_RETRY_S, time.monotonic()
        return self._last

    def close(self) -> None:
        for worker in (self._worker, self._trial, *self._stuck):
            self._retire(worker)
        self._worker = self._trial = None

    def _ask(self, depth: Depth) -> Survey:
        while True:
            self._worker = self._worker or Worker(_serve)
            self._worker.send(msgspec.msgpack.encode((depth, self._quarantine)))
            try:
                return _surveys.decode(self._worker.receive(self._patience_at))
            except WorkerLostError as lost:
                self._retire(self._worker)
                self._worker = None
                self._since_s = time.monotonic()
                if lost.place in self._quarantine:
                    return Survey(faults=dict.fromkeys(VENDORS, "the GPU probe does not run"))
                self._quarantine[lost.place] = _fault_of(lost)

    def _patience_at(self, place: str) -> float:
        return self._patience_s * (_START_PATIENCE if place in ("", *VENDORS) else 1)

    def _tend_trial(self) -> None:
        waited_s = time.monotonic() - self._since_s
        if self._trial is not None:
            if self._trial.has_answered() or waited_s > self._patience_at(self._trial.place):
                self._end_trial(self._trial)
        elif self._last is not None and (self._last.faults or not self._last.boards):
            self._stuck = [worker for worker in self._stuck if not worker.stop(0)]
            due_s = self._retry_s if self._last.faults else _NO_GPU_RETRY_S
            if waited_s > due_s and len(self._stuck) < 2:
                self._start_trial()

    def _start_trial(self) -> None:
        skipped = dict(self._quarantine)
        self._on_trial = next(iter(skipped), None)
        if self._on_trial is not None:
            del skipped[self._on_trial]
            self._quarantine[self._on_trial] = self._quarantine.pop(self._on_trial)  # to the back
        self._trial = Worker(_serve)
        self._trial.send(msgspec.msgpack.encode(("all", skipped)))
        self._since_s = time.monotonic()
        self._retry_s = min(self._retry_s * 2, _LAST_RETRY_S)

    def _end_trial(self, trial: Worker) -> None:
        self._trial = None
        self._since_s = time.monotonic()
        try:
            trial.receive(lambda place: 0.01)
        except WorkerLostError:
            self._retire(trial)
            return
        if self._on_trial is not None:
            del self._quarantine[self._on_trial]
        self._retire(self._worker)
        self._worker = trial

    def _retire(self, worker: Worker | None) -> None:
        if worker is not None and not worker.stop() and worker not in self._stuck:
            self._stuck.append(worker)


def _serve(announce: Announce) -> Handler:
    surveyor = Surveyor(announce)

    def handle(request: bytes) -> bytes:
        return msgspec.msgpack.encode(surveyor.survey(*msgspec.msgpack.decode(request)))

    return handle


def _fault_of(lost: WorkerLostError) -> str:
    if lost.place in VENDORS:
        return f"{lost.place.upper()}'s driver {'hangs' if lost.hung else 'crashes'}."
    return "it does not answer" if lost.hung else "reading it crashes the vendor's library"
