"""Collecting the meter's spans into the store, and answering for the queue's past."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property

import msgspec
from msgspec import Struct

from wattshed.daemon import requests
from wattshed.daemon.call import Call
from wattshed.daemon.card_use import CardUse, Interval
from wattshed.daemon.engine import Engine
from wattshed.metering import spool
from wattshed.metering.statefile import StateFile
from wattshed.model.history import History
from wattshed.model.ledger import Entry, entry_of
from wattshed.store import spans
from wattshed.store.database import StoreError

_COLLECT_EVERY_S = 15.0
_COARSEN_EVERY_S = 3600.0
# A new daemon takes a moment to hear which of its jobs ended while it was away, and what the
# others have used.
_SETTLING_S = 3.0
_SPANS_FOR_EACH_DEVICE = 400


class _MeterState(Struct):
    spooler: spool.Spooler


class Accountant:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._uses: defaultdict[str, CardUse] = defaultdict(CardUse)
        self._inherited_jobs = bool(self._running())
        self._collect_at_s = self._coarsen_at_s = time.monotonic() + _COLLECT_EVERY_S

    @cached_property
    def _settled_at_s(self) -> float:
        """Counted from its first use, which is after the node has joined."""
        return time.monotonic() + _SETTLING_S * self._inherited_jobs

    async def tick(self) -> None:
        self._look_at_the_cards()
        if (now_s := time.monotonic()) < max(self._collect_at_s, self._settled_at_s):
            return
        self._collect_at_s = now_s + _COLLECT_EVERY_S
        with suppress(StoreError):  # The spans wait in the spool.
            await self._collect()
            if now_s >= self._coarsen_at_s:
                self._coarsen_at_s = now_s + _COARSEN_EVERY_S
                spans.coarsen(self._engine.store, time.time())

    async def history(self, call: Call, request: requests.History) -> History:
        engine = self._engine
        await asyncio.sleep(max(self._settled_at_s - time.monotonic(), 0))
        await engine.agent.refresh(fresh=True)
        self._look_at_the_cards()
        try:
            self._store(self._open_spans())
            await self._collect()
        except StoreError as error:
            call.warnings.append(f"the latest idle energy is left out: {error}.")
        now_s = time.time()
        since_s = request.since_s or 0.0
        end_s = now_s if request.until_s is None else min(request.until_s, now_s)
        entries = tuple(entry for entry in self._entries(since_s) if entry.started_at_s < end_s)
        starts_s = [entry.started_at_s for entry in entries]
        first_s = min([*starts_s, spans.first_span_at_s(engine.store) or end_s, end_s])
        start_s = min(max(since_s, first_s), end_s)
        cut = spans.spans_between(engine.store, start_s, end_s, _SPANS_FOR_EACH_DEVICE)
        devices = tuple(engine.state.cluster.devices.values())
        return History(now_s, start_s, end_s, devices, entries, tuple(cut))

    def _look_at_the_cards(self) -> None:
        state, reading = self._engine.state, self._engine.agent.reading
        for gpu in reading.gpus:
            if (device := state.cluster.devices.get(gpu.id)) is None or gpu.id in state.holder:
                continue
            if device.has_outsider:
                self._uses[gpu.id].saw_outsider(reading.at_s)
            elif gpu.power_w is not None:
                self._uses[gpu.id].saw_idle(gpu.power_w)

    async def _collect(self) -> None:
        last: tuple[str, ...] = ()
        # A file that cannot be deleted would come again for ever.
        while (batch := spool.take(self._engine.home.meter)).paths not in ((), last):
            self._store(batch.spans)
            spool.drop(batch)
            last = batch.paths
            await asyncio.sleep(0)

    def _open_spans(self) -> list[spool.Span]:
        """What the meter has counted since its last span. The whole span will replace it."""
        try:
            saved = StateFile(self._engine.home.meter).load() or b""
            spooler = msgspec.json.decode(saved, type=_MeterState).spooler
        except msgspec.DecodeError:
            return []
        return [
            spool.Span(gpu.id, spooler.start_s, gpu.measured_s - mark[1], gpu.energy_j - mark[0])
            for gpu in self._engine.agent.reading.gpus
            if gpu.energy_j is not None
            and (mark := spooler.marks.get(gpu.id))
            and gpu.measured_s > mark[1]
        ]

    def _store(self, metered: Sequence[spool.Span]) -> None:
        engine = self._engine
        excluded = {
            gpu.id for gpu in engine.agent.reading.gpus
        } - engine.state.cluster.devices.keys()
        if not (ours := [span for span in metered if span.gpu_id not in excluded]):
            return
        held: defaultdict[str, list[Interval]] = defaultdict(list)
        last_s = max(span.start_s + span.seconds for span in ours)
        for entry in self._entries(min(span.start_s for span in ours)):
            for device in entry.devices if entry.started_at_s < last_s else ():
                held[device].append((entry.started_at_s, entry.ended_at_s or last_s))
        node = engine.agent.name
        divided = [self._uses[each.gpu_id].divide(each, node, held[each.gpu_id]) for each in ours]
        spans.put_spans(engine.store, divided)

    def _entries(self, ended_after_s: float) -> list[Entry]:
        """The ledger, with the attempts that still run or are not yet saved."""
        unsaved = [
            entry_of(job, attempt)
            for job in self._engine.unsaved.values()
            for attempt in job.attempts
            if attempt.outcome and attempt.outcome.ended_at_s >= ended_after_s
        ]
        every = [*self._engine.store.ledger(ended_after_s), *unsaved, *self._running()]
        return list({(entry.job, entry.attempt): entry for entry in every}.values())

    def _running(self) -> list[Entry]:
        jobs = self._engine.state.jobs.values()
        return [entry_of(job, attempt) for job in jobs if (attempt := job.live_attempt)]
