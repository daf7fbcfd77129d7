"""Power over time and energy by user, kept here so that the daemon is asked only for what is new.

A large cluster's day is millions of rows, and the daemon does nothing else while it reads them. So
the past is fetched backwards, a small slice at a time.
"""

import threading
import time
from collections.abc import Callable, Iterable
from math import ceil, inf

import numpy as np

from wattshed.config.settings import Cost
from wattshed.model.measurements.energy import weakest
from wattshed.model.measurements.history import History
from wattshed.model.measurements.ledger import Entry
from wattshed.report.accounts import charges_of, statement_of
from wattshed.report.power_chart import CPUS, IDLE, JOBS, OUTSIDERS, layers_of, mean_power_w

PERIODS_S = {"1h": 3600, "6h": 6 * 3600, "24h": 24 * 3600, "7d": 7 * 24 * 3600}

# The store has a span of each card for every 10 s, and for every 5 minutes once 6 hours old.
_BIN_S, _OLD_S, _OLD_SPAN_S = 10, 6 * 3600, 300
_SPANS_IN_A_SLICE = 15_000
_MOST_SLICES_AT_ONCE = 8
# A slice comes in at most 400 parts, so the recent ones are kept short enough to have detail.
_SHORTEST_REACH_S, _REACH_BY_AGE = 3600, 6
# Spans reach the daemon late from other nodes, so the newest are read again.
_UNSETTLED_S = 60
_LONGEST_GAP_S = 120
_MOST_POINTS = 360
_LAYERS = (IDLE, OUTSIDERS, JOBS)


class Past:
    def __init__(
        self, read: Callable[[float, float | None], History], clock: Callable[[], float] = time.time
    ) -> None:
        self._read = read
        self._clock = clock
        self._lock = threading.Lock()
        self._entries: dict[tuple[int, int, int], Entry] = {}
        # The mean watts of each of `_LAYERS`, by the start of the bin.
        self._bins: dict[int, list[float]] = {}
        self._from_s = self._to_s = 0  # what has been read
        self._now_s = self._drawn_to_s = 0.0
        self._first_s = inf  # the earliest record among it
        self._gpus = 1

    def forget(self) -> None:
        """Have it all read again: a node that comes back brings the spans of while it was away."""
        self._to_s = 0

    def view(self, period_s: int) -> dict[str, object]:
        with self._lock:
            if abs(self._clock() - self._to_s) >= _BIN_S:
                self._read_the_newest()
            start_s, spent = self._now_s - period_s, 0.0
            while self._from_s > start_s and spent < 1:
                spent += self._read_further_back(start_s)
            from_s = max(start_s, self._from_s, min(self._first_s, self._now_s))
            entries = [e for e in self._entries.values() if (e.ended_at_s or self._now_s) > from_s]
            history = History(self._now_s, from_s, self._now_s, (), tuple(entries), ())
            return {
                "complete": self._from_s <= start_s,
                "power": self._power(history),
                "users": [*_users(history), *self._card_rows(from_s)],
            }

    def _read_the_newest(self) -> None:
        now_s = _floor(self._clock())
        goes_on = 0 <= now_s - self._to_s <= _LONGEST_GAP_S
        since_s = (self._to_s if goes_on else now_s) - _UNSETTLED_S
        history = self._read(since_s, None)
        oldest_s = now_s - max(PERIODS_S.values()) - _OLD_SPAN_S
        self._bins = {at_s: bin for at_s, bin in self._bins.items() if at_s >= oldest_s}
        self._entries = {
            key: entry for key, entry in self._entries.items() if (entry.ended_at_s or 0) > oldest_s
        }
        if not goes_on:
            self._from_s = since_s
        self._now_s, self._to_s = history.now_s, now_s
        self._gpus = max(sum(device.is_gpu for device in history.devices), 1)
        # Past the card that is furthest behind, the sum would dip for want of its spans.
        ends_s = {span.device: span.end_s for span in sorted(history.spans, key=lambda s: s.end_s)}
        self._drawn_to_s = min(ends_s.values(), default=history.now_s)
        self._keep(history, since_s, now_s + 2 * _BIN_S)

    def _read_further_back(self, wanted_s: float) -> float:
        """Returns the share of a slice's allowance that it used."""
        age_s = self._now_s - self._from_s
        span_s = _OLD_SPAN_S if age_s >= _OLD_S else _BIN_S
        allowed_s = max(_SPANS_IN_A_SLICE / self._gpus, 1) * span_s
        length_s = min(allowed_s, max(_SHORTEST_REACH_S, _REACH_BY_AGE * age_s))
        since_s = _floor(max(self._from_s - length_s, wanted_s))
        history = self._read(since_s, self._from_s)
        self._keep(history, since_s, self._from_s)
        self._from_s = since_s
        return max(len(history.spans) / _SPANS_IN_A_SLICE, 1 / _MOST_SLICES_AT_ONCE)

    def _keep(self, history: History, from_s: int, to_s: int) -> None:
        if history.entries or history.spans:
            self._first_s = min(self._first_s, history.start_s)
        # What still runs is kept as of `_now_s`, which only the newest slice moves.
        self._entries |= {
            (entry.job, entry.attempt, entry.stay): entry
            for entry in history.entries
            if entry.ended_at_s is not None or history.now_s == self._now_s
        }
        edges_s = np.arange(from_s, to_s + 1, _BIN_S, dtype=np.float64)
        layers = layers_of(history)
        powers_w = np.array([mean_power_w(layers[name], edges_s) for name in _LAYERS]).T.tolist()
        self._bins |= zip(range(from_s, to_s, _BIN_S), powers_w, strict=True)

    def _power(self, history: History) -> dict[str, object]:
        """Each layer's mean watts in equal steps, which stay in place as time moves on."""
        step_s = _BIN_S * max(round((history.end_s - history.start_s) / _BIN_S / _MOST_POINTS), 1)
        first_s, last_s = ceil(history.start_s / step_s) * step_s, _floor(self._drawn_to_s, step_s)
        if last_s <= first_s:
            return {"start_s": first_s, "step_s": step_s, "layers": []}
        nothing = [0.0] * len(_LAYERS)
        bins_w = np.array(
            [self._bins.get(at_s, nothing) for at_s in range(first_s, last_s, _BIN_S)]
        )
        means_w = bins_w.reshape(-1, step_s // _BIN_S, len(_LAYERS)).mean(axis=1).T
        edges_s = np.arange(first_s, last_s + 1, step_s, dtype=np.float64)
        cpus_w = mean_power_w(layers_of(history)[CPUS], edges_s)
        layers = [
            {"name": name, "power_w": power_w.round(2).tolist()}
            for name, power_w in zip((*_LAYERS, CPUS), (*means_w, cpus_w), strict=True)
            if power_w.max() >= 0.01
        ]
        return {"start_s": first_s, "step_s": step_s, "layers": layers}

    def _card_rows(self, from_s: float) -> Iterable[dict[str, object]]:
        inside = [bin for at_s, bin in self._bins.items() if at_s >= _floor(from_s)]
        for place, name in enumerate((IDLE, OUTSIDERS)):
            if (energy_j := sum(bin[place] for bin in inside) * _BIN_S) >= 1:
                yield {"name": name, "energy_j": energy_j, "gpu_s": None, "source": "apportioned"}


def _users(history: History) -> Iterable[dict[str, object]]:
    for row in statement_of(charges_of(history), "user", Cost()).rows:
        source = weakest((row.energy.gpu_source, row.energy.cpu_source))
        times = {"gpu_s": row.gpu_s, "idle_gpu_s": row.extras.idle_gpu_s}
        yield {"name": row.name, "source": source, "energy_j": row.energy.total_j, **times}


def _floor(at_s: float, step_s: int = _BIN_S) -> int:
    return int(at_s // step_s * step_s)
