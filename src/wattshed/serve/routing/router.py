"""The choice of a replica for each request."""

from collections.abc import Collection, Sequence
from math import inf
from typing import Literal, NamedTuple

from wattshed.serve.routing.packing import cheapest_order, estimated_saving
from wattshed.serve.routing.replica import LONGEST_LEFT_OUT_S, Replica
from wattshed.serve.slo import Slo

Policy = Literal["pack", "round-robin", "least-loaded"]
TICK_S = 0.1

_REORDER_EVERY_S = 5.0  # long enough for a meter to see the last order at work
_TRIAL_S, _FIRST_TRIAL_S, _TRIAL_EVERY_S = 4.0, 15.0, 900.0
_NO_SAVING = 0.03
_ENOUGH_REQUESTS = 100
_FAILURES_TO_LEAVE_OUT = 3
_FIRST_LEFT_OUT_S = 1.0
_IN_USE_S = 10.0  # how long a replica counts as in use after the load last needed it
# Of its capacity, while another is needed anyway. The rest is for conversations that come back.
_FOR_NEW_PROMPTS = 0.75


class Load(NamedTuple):
    """What was asked of the replicas over a stretch of time."""

    replicas: float  # how many of them it would fill
    certain: bool  # false while their capacity is only a lower bound
    overflowed: bool  # many requests found every replica full
    requests: int = 0


class Router:
    """Call `tick` every TICK_S while there is traffic."""

    def __init__(self, policy: Policy, slo: Slo | None, max_in_flight: int) -> None:
        self.policy = policy
        self.order: list[Replica] = []  # those that are ready; `pack` fills them from the front
        self.rate = 0.0  # of work, lately
        self.saving: float | None = None  # an estimate, against an even spread
        self.slo = slo
        self.max_in_flight = max_in_flight
        self._needed_at_s: dict[Replica, float] = {}
        self._replicas: list[Replica] = []
        self._left_out: dict[Replica, float] = {}  # each that is failing, and until when
        self._ticked_at_s = 0.0
        self._turn = 0
        self._spreading = False
        self._trial_at_s: float | None = None
        self._reordered: tuple[float, dict[Replica, float]] | None = None
        self._loaded: tuple[float, dict[Replica, float]] = (0.0, {})
        self._admitted = self._overflowed = 0

    def join(self, replica: Replica) -> None:
        """It is not yet ready. One that serves several models may have joined other routers too."""
        self._replicas.append(replica)

    def remove(self, replica: Replica) -> None:
        self.set_ready(replica, False)
        self._replicas.remove(replica)
        self._needed_at_s.pop(replica, None)

    def set_ready(self, replica: Replica, ready: bool) -> None:
        if ready and replica not in self.order:
            self.order.append(replica)
            if not any(each.admitted for each in self.order):
                self.order.sort(key=self._replicas.index)
        elif not ready and replica in self.order:
            self.order.remove(replica)
            replica.prefixes.clear()  # It may have gone to sleep, or be starting again.

    def candidates(self, avoided: Collection[Replica] = ()) -> list[Replica]:
        """The ready replicas, less the `avoided` and then the failing, unless that leaves none."""
        wanted = [replica for replica in self.order if replica not in avoided] or self.order
        return [replica for replica in wanted if replica not in self._left_out] or wanted

    def admit(
        self, now_s: float, avoided: Collection[Replica] = (), prefix: Sequence[int] = ()
    ) -> Replica | None:
        """Give a request its replica, which it must `leave`. None if it has to wait.

        `prefix` is its prompt's `hash_blocks`.
        """
        among = self.candidates(avoided) if avoided or self._left_out else self.order
        if self.policy == "pack" and not self._spreading:
            replica = (prefix and self._best_cached(among, prefix, now_s)) or self._packed(among)
        elif self.policy == "least-loaded":
            replica = self._least_loaded(among)
        else:
            replica = self._next_in_turn(among)
        if replica is not None:
            self._admitted += 1
            self._overflowed += replica.in_flight >= replica.kind.capacity.limit
            replica.admit(now_s)
            if prefix:
                replica.prefixes.add(prefix)
        return replica

    def saw_failure(self, replica: Replica) -> bool:
        """Returns whether the replica is left out from now on.

        One that fails at once always looks least loaded. It is tried again after a wait that
        doubles, and the first wait is short because one client's bad input can be the cause.
        """
        replica.failures_in_a_row += 1
        if replica.failures_in_a_row < _FAILURES_TO_LEAVE_OUT or replica in self._left_out:
            return False
        replica.left_out_s = min(2 * replica.left_out_s or _FIRST_LEFT_OUT_S, LONGEST_LEFT_OUT_S)
        self._left_out[replica] = self._ticked_at_s + replica.left_out_s
        if self.policy == "pack":
            self.order.sort(key=lambda each: each is replica)
        return True

    def saw_recovery(self, replica: Replica) -> None:
        """A success after a failure."""
        replica.failures_in_a_row, replica.left_out_s = 0, 0.0
        self._left_out.pop(replica, None)

    def saw_client_leave(self, replica: Replica, wait_s: float, admitted_among: int) -> bool:
        """Before any answer. Returns whether the wait was past the SLO, which is a failure."""
        if self.slo is None:
            return False
        if wait_s > (latency_s := self.slo.limit_s("latency") or inf):
            replica.saw_answer(wait_s, admitted_among)  # or only the quick answers would count
        return wait_s > min(latency_s, self.slo.limit_s("ttft") or inf)

    def tick(self, now_s: float) -> None:
        self._ticked_at_s = now_s
        self._left_out = {each: at_s for each, at_s in self._left_out.items() if at_s > now_s}
        for kind in {replica.kind for replica in self._replicas}:
            kind.review(now_s)
        if self._trial_at_s is not None:
            self._spreading &= now_s < self._trial_at_s - _TRIAL_EVERY_S + _TRIAL_S
        if self._reordered is None or now_s >= self._reordered[0] + _REORDER_EVERY_S:
            self._reorder(now_s)

    def load(self, now_s: float) -> Load:
        """Since the last call."""
        then_s, before = self._loaded
        held_s = {replica: replica.held_s(now_s) for replica in self._replicas}
        filled_s = sum(
            (seconds - before.get(replica, 0.0)) / replica.kind.capacity.limit
            for replica, seconds in held_s.items()
        )
        overflowed = self._overflowed > max(0.05 * self._admitted, 1)
        requests = self._admitted
        self._loaded, self._admitted, self._overflowed = (now_s, held_s), 0, 0
        certain = any(replica.kind.capacity.bounded for replica in self.order)
        return Load(filled_s / max(now_s - then_s, 1e-3), certain, overflowed, requests)

    def advice(self) -> str | None:
        """Why packing is doing no good, if it is not."""
        if self.policy != "pack":
            return None
        for replica in self.order:
            if bound := replica.kind.capacity.unreachable_bound:
                return f"{replica.name} misses {bound} even with one request at a time."
        answered = sum(replica.admitted - replica.in_flight for replica in self.order)
        if answered > _ENOUGH_REQUESTS and not any(r.kind.capacity.informed for r in self.order):
            return "no answer so far can be judged by the SLO, so requests are being spread."
        if self.saving is None or self.saving > _NO_SAVING:
            return None
        if sum(replica.kind.peak_rate for replica in self.order[:-1]) < self.rate:
            return "packing saves nothing at this load, which needs every replica."
        return (
            "packing saves nothing here: these replicas draw power in proportion to their load. "
            'policy = "least-loaded" would answer sooner for the same energy.'
        )

    def _best_cached(
        self, among: list[Replica], prefix: Sequence[int], now_s: float
    ) -> Replica | None:
        """Of the replicas in use that have room, the one that has seen most of the prompt.

        Those in use are the ones that packing alone would fill, so no cache keeps a spare at work.
        """
        unplaced = sum(replica.in_flight for replica in among) + 1
        best, best_rank = None, (0, False)
        for replica in among:
            limit = replica.kind.capacity.limit
            if is_needed := unplaced > 0:
                self._needed_at_s[replica] = now_s
            unplaced -= limit
            is_in_use = now_s < self._needed_at_s.get(replica, -inf) + _IN_USE_S
            if is_in_use and replica.in_flight < limit:
                is_roomy = is_needed and replica.in_flight + 1 <= limit * _FOR_NEW_PROMPTS
                if (rank := (replica.prefixes.match(prefix), is_roomy)) > best_rank:
                    best, best_rank = replica, rank
        return best

    def _packed(self, among: list[Replica]) -> Replica | None:
        for replica in among:
            if replica.in_flight < replica.kind.capacity.limit:
                return replica
        return min(
            (replica for replica in among if replica.in_flight < self.max_in_flight),
            key=lambda replica: (replica.in_flight + 1) / replica.kind.capacity.limit,
            default=None,
        )

    def _next_in_turn(self, among: list[Replica]) -> Replica | None:
        for _ in among:
            self._turn += 1
            replica = among[self._turn % len(among)]
            # A trial of spreading keeps each replica within its capacity.
            most = replica.kind.capacity.limit if self._spreading else self.max_in_flight
            if replica.in_flight < most:
                return replica
        return self._packed(among) if self._spreading else None

    def _least_loaded(self, among: list[Replica]) -> Replica | None:
        if not among:
            return None
        self._turn += 1
        start = self._turn % len(among)
        replica = min(among[start:] + among[:start], key=lambda each: each.in_flight)
        return replica if replica.in_flight < self.max_in_flight else None

    def _reorder(self, now_s: float) -> None:
        work = {replica: replica.work for replica in self._replicas}
        last, self._reordered = self._reordered, (now_s, work)
        if last is None:
            return
        done = sum(units - last[1].get(replica, 0.0) for replica, units in work.items())
        self.rate = done / (now_s - last[0])
        self.saving = None
        if self.policy != "pack" or len(self.order) < 2 or not self.rate:
            return
        self.order = cheapest_order(self.order, self.rate)
        self.saving = estimated_saving(self.order, self.rate)
        self._consider_trial(now_s)

    def _consider_trial(self, now_s: float) -> None:
        """Packing never shows what spreading would cost, so now and then it is measured."""
        if self._trial_at_s is None:
            self._trial_at_s = now_s + _FIRST_TRIAL_S
        share = self.rate / len(self.order)
        if (
            now_s >= self._trial_at_s
            and share >= 1  # Below that, a meter sees single requests and no rate.
            and all(replica.metered for replica in self.order)
            and not all(replica.kind.power.covers(share) for replica in self.order)
        ):
            self._spreading, self._trial_at_s = True, now_s + _TRIAL_EVERY_S
