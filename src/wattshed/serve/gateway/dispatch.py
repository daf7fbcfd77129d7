"""Gives each request to a replica of its model, or holds it in that model's bounded queue."""

from collections.abc import Callable, Collection
from time import monotonic

from wattshed.serve.gateway.endpoint import Endpoint, Routable
from wattshed.serve.gateway.groups import Group, Groups
from wattshed.serve.gateway.kinds import Kinds
from wattshed.serve.gateway.learned import Learned
from wattshed.serve.gateway.request_fields import prefix_of
from wattshed.serve.gateway.service_file import Listed, Service
from wattshed.serve.gateway.totals import Totals
from wattshed.serve.http.framing import RefusalError
from wattshed.serve.routing.prefixes import BLOCK_BYTES
from wattshed.serve.routing.replica import Replica

Log = Callable[[str], None]
_ALL_DOWN_WAIT_S = 1.0  # how long a request waits for replicas that are all down
_LOG_FAILING_EVERY_S = 60.0


class Dispatcher:
    def __init__(self, service: Service, log: Log, learned: Learned) -> None:
        self.service = service
        self.groups = Groups(service)
        self.totals = Totals()
        self.learned = learned
        self.endpoints: dict[Replica, Endpoint] = {}
        self.waiting: dict[Routable, Group] = {}
        self.log = log
        self._kinds = Kinds(service, learned, log)
        self._logged: dict[Endpoint, str] = {}
        self._logged_at_s: dict[str, float] = {}

    def add(
        self,
        name: str,
        server: Listed,
        gpu_types: tuple[str, ...],
        metered: bool,
        group: Group | None = None,
        program: str | None = None,
    ) -> Endpoint:
        """A managed replica has its `group`, and a name for the `program` that it runs."""
        replica = self._kinds.new_replica(name, server, gpu_types, metered, program)
        self.endpoints[replica] = endpoint = Endpoint(
            replica,
            server.address,
            server.api_key,
            self.service.health_path,
            self._changed,
            server.models,
        )
        if endpoint.models is None and (known := self.learned.models.get(name)) and not group:
            endpoint.models = {model: {} for model in known}
        for each in {self.groups.everyone, group or self.groups.everyone}:
            each.add(endpoint)
        self._regroup()
        return endpoint

    def remove(self, endpoint: Endpoint) -> None:
        endpoint.draining = True
        endpoint.close()
        for group in self._groups_of(endpoint):
            group.remove(endpoint)
        del self.endpoints[endpoint.replica]
        self._kinds.forget(endpoint.replica)
        self._logged.pop(endpoint, None)
        self._regroup()
        for exchange in list(endpoint.exchanges):
            exchange.on_replica_removed()

    def submit(self, exchange: Routable) -> None:
        if (group := self.groups.sole or self._find_group(exchange)) is None:
            return
        is_behind = group.waiting and exchange.load
        if not is_behind and self._place(group, exchange, exchange.arrived_at_s):
            return
        if len(group.waiting) < self.service.max_queue:
            self._enqueue(group, exchange)
        else:
            exchange.fail(503, f"The queue of {self.service.max_queue:,} requests is full.")
        _ask_for_replica(group)

    def try_again(self, exchange: Routable) -> None:
        """For a request of which nothing was sent."""
        if (group := self._find_group(exchange)) is not None:
            self._enqueue(group, exchange)
            group.waiting.move_to_end(exchange, last=False)
            self._place_waiting()
            _ask_for_replica(group)

    def finished(self, exchange: Routable, status: int) -> None:
        if exchange.load:
            self.totals.statuses[status] += 1
        if self.waiting:
            if group := self.waiting.pop(exchange, None):
                del group.waiting[exchange]
            self._place_waiting()

    def saw_failure(self, exchange: Routable, endpoint: Endpoint, status: int | None) -> None:
        """With no `status`, its client gave up."""
        endpoint.is_overloaded = status == 429
        if exchange.router.saw_failure(endpoint.replica):
            cause = f"status {status}" if status else "its clients give up"
            message = f"keeps failing ({cause}), and is left out while others work."
            self.log_rarely(f"{endpoint.replica.name} {message}", _LOG_FAILING_EVERY_S)

    def log_rarely(self, message: str, every_s: float) -> None:
        now_s = monotonic()
        if message not in self._logged_at_s or now_s >= self._logged_at_s[message] + every_s:
            self._logged_at_s[message] = now_s
            self.log(message)

    def fail_waiting(
        self, message: str, arrived_before_s: float = float("inf"), among: Group | None = None
    ) -> None:
        waiting: Collection[Routable] = among.waiting if among else self.waiting
        for exchange in [each for each in waiting if each.arrived_at_s < arrived_before_s]:
            if exchange in self.waiting:
                exchange.fail(503, message)

    def check_times(self, now_s: float) -> None:
        self.fail_waiting("No replica had room in time.", now_s - self.service.queue_timeout_s)
        for group in self.groups.all:
            states = {endpoint.state for endpoint in group.endpoints}
            if group.on_no_replica is None and states <= {"down", "draining"}:
                self.fail_waiting("Every replica is down.", now_s - _ALL_DOWN_WAIT_S, group)
        since_s = now_s - self.service.response_timeout_s
        for endpoint in self.endpoints.values():
            endpoint.pool.close_idle(now_s)
            for exchange in [each for each in endpoint.exchanges if each.is_silent_since(since_s)]:
                exchange.fail(504, "The replica was silent for too long. The request may have run.")

    def note_learned(self) -> None:
        self._kinds.note_learned()
        for endpoint in self.endpoints.values() if self.service.listed else ():
            self.learned.models.pop(endpoint.replica.name, None)
            if not endpoint.hides_models:  # The next gateway would show them while it is down.
                self.learned.models[endpoint.replica.name] = list(endpoint.models or ())

    def _find_group(self, exchange: Routable) -> Group | None:
        try:
            return self.groups.find(exchange.request)
        except RefusalError as refusal:
            exchange.fail(refusal.status, str(refusal))
            return None

    def _groups_of(self, endpoint: Endpoint) -> list[Group]:
        return [group for group in self.groups.all if endpoint in group.endpoints]

    def _enqueue(self, group: Group, exchange: Routable) -> None:
        self.waiting[exchange], group.waiting[exchange] = group, None

    def _place(self, group: Group, exchange: Routable, now_s: float) -> bool:
        router, request = group.router, exchange.request
        if not exchange.load:
            replica = next(iter(router.candidates(exchange.not_found_at)), None)
        elif len(request.body) > BLOCK_BYTES and router.policy == "pack" and router.order[1:]:
            replica = router.admit(now_s, exchange.not_found_at, prefix_of(request))
        else:
            replica = router.admit(now_s, exchange.not_found_at)
        if replica is not None:
            exchange.router = router
            exchange.start(self.endpoints[replica], now_s)
        return replica is not None

    def _place_waiting(self) -> None:
        now_s = monotonic()
        for group in self.groups.all:
            while group.waiting and self._place(group, first := next(iter(group.waiting)), now_s):
                del group.waiting[first], self.waiting[first]

    def _regroup(self) -> None:
        """Requests that wait are sorted anew, in the order in which they came."""
        if not self.service.managed:
            self.groups.regroup(self.endpoints.values())
        self._kinds.sort(self.endpoints.values(), self.groups.by_model)
        if self.service.managed:
            return
        waiting, self.waiting = self.waiting, {}
        for group in waiting.values():
            group.waiting.clear()
        for exchange in sorted(waiting, key=lambda each: each.arrived_at_s):
            if (found := self._find_group(exchange)) is not None:
                self._enqueue(found, exchange)

    def _changed(self, endpoint: Endpoint) -> None:
        state = endpoint.state
        for group in self._groups_of(endpoint):
            group.router.set_ready(endpoint.replica, state == "ready")
        self._regroup()
        self._place_waiting()
        # A managed replica is expected to be unready until it has started.
        is_reported = endpoint in self._logged or state == "ready" or not self.service.managed
        if is_reported and endpoint.health and self._logged.get(endpoint) != state:
            self._logged[endpoint] = state
            cause = f": {endpoint.cause}" if state in ("waiting", "down") and endpoint.cause else ""
            self.log(f"{endpoint.replica.name} is {state.replace('waiting', 'not ready')}{cause}.")


def _ask_for_replica(group: Group) -> None:
    if not group.router.order and group.on_no_replica is not None:
        group.on_no_replica()
