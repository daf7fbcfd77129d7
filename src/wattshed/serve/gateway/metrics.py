"""The gateway's /metrics. Reading them touches no replica."""

from collections import Counter

from wattshed.report.prometheus import Kind, Metric, render
from wattshed.serve.gateway.dispatch import Dispatcher
from wattshed.serve.routing.scaling import Scaler

_STATES = ("ready", "waiting", "down", "draining")


def metrics_of(dispatcher: Dispatcher, refused: Counter[int], scaler: Scaler | None) -> bytes:
    metrics: list[Metric] = []

    def metric(name: str, meaning: str, histogram: bool = False) -> Metric:
        kind: Kind = "counter" if name.endswith("_total") else "gauge"
        metrics.append(
            Metric(f"wattshed_serve_{name}", "histogram" if histogram else kind, meaning)
        )
        return metrics[-1]

    totals, source = dispatcher.totals, dispatcher.totals.energy_source
    requests = metric("requests_total", "Requests by status. 499 is a client that left.")
    for status, count in sorted((totals.statuses + refused).items()):
        requests.add(count, code=status)
    metric("request_seconds", "From arrival to the end of a success.", True).add(totals.latency)
    metric("first_token_seconds", "From arrival to a stream's first event.", True).add(totals.ttft)
    metric("inter_token_seconds", "Between a stream's events.", True).add(totals.itl)
    metric("tokens_total", "Streamed events.").add(totals.tokens)
    metric("queued_requests", "Requests that wait for a replica.").add(len(dispatcher.waiting))
    energy = metric("energy_joules_total", "Of the metered replicas, busy or idle.")
    energy.add(totals.energy_j, source=source)
    recent = metric("joules_per_request", "Over the last minute, idle replicas included.")
    recent.add(totals.recent_request_j, source=source)
    saving = metric("estimated_saving_ratio", "Of the watts of an even spread, what packing saves.")
    saving.add(dispatcher.router.saving)

    states = Counter(endpoint.state for endpoint in dispatcher.endpoints.values())
    replicas = metric("replicas", "Replicas in each state.")
    for state in _STATES:
        replicas.add(states[state], state=state)
    ready = metric("replica_ready", "Whether it takes requests.")
    given = metric("replica_requests_total", "Requests given to it.")
    in_flight = metric("replica_in_flight", "Requests that it has now.")
    capacity = metric("replica_capacity", "How many at once it is thought to hold within the SLO.")
    watts = metric("replica_power_watts", "Of its GPUs.")
    # While a replica whose table was edited drains, its name is its successor's too.
    for endpoint in {each.replica.name: each for each in dispatcher.endpoints.values()}.values():
        replica = endpoint.replica
        ready.add(int(endpoint.state == "ready"), replica=replica.name)
        given.add(replica.admitted, replica=replica.name)
        in_flight.add(replica.in_flight, replica=replica.name)
        known = replica.kind.capacity
        capacity.add(known.limit if known.informed else None, replica=replica.name)
        watts.add(endpoint.power_w, replica=replica.name)

    if scaler is not None:
        metric("wanted_replicas", "How many managed replicas are called for.").add(scaler.wanted)
        metric("starts_total", "Jobs submitted as replicas.").add(totals.starts)
        metric("too_bursty", "Whether spares are kept because of bursts.").add(scaler.declining)
    return render(metrics)
