"""Which replicas learn as one, and what they start from: the saved state, or a load result."""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from wattshed.model.errors import BadInputError
from wattshed.serve.gateway.endpoint import Endpoint
from wattshed.serve.gateway.groups import Group
from wattshed.serve.gateway.learned import Learned, digest
from wattshed.serve.gateway.service_file import Listed, Service
from wattshed.serve.load_result import LoadResult, replica_curve
from wattshed.serve.routing.power import ReplicaCurve
from wattshed.serve.routing.replica import Kind, Replica
from wattshed.serve.slo import Slo, parse_slo


class _Origin(NamedTuple):
    hardware: object
    program: str | None
    measured: tuple[ReplicaCurve, bool] | None  # what `Kind.learn_from` takes
    measured_model: str | None  # if that is the whole service's, and may be of another model


class Kinds:
    def __init__(self, service: Service, learned: Learned, log: Callable[[str], None]) -> None:
        self._service, self._learned, self._log = service, learned, log
        self._kinds: dict[str, Kind] = {}
        self._origins: dict[Replica, _Origin] = {}

    def new_replica(
        self,
        name: str,
        server: Listed,
        gpu_types: tuple[str, ...],
        metered: bool,
        program: str | None,
    ) -> Replica:
        """With no `gpu_types`, it learns alone. Call `sort` next."""
        result = server.load_result or self._service.load_result
        measured = self._measured(name, result, gpu_types) if result else None
        model = result.model if result and not server.load_result else None
        replica = Replica(name, Kind(self._service.slo, self._service.max_in_flight), metered)
        self._origins[replica] = _Origin((gpu_types or name, metered), program, measured, model)
        return replica

    def forget(self, replica: Replica) -> None:
        del self._origins[replica]

    def sort(self, endpoints: Iterable[Endpoint], by_model: Mapping[str, Group]) -> None:
        """Give each its kind. A listed replica's model is known only once it has been ready."""
        for endpoint in endpoints:
            hardware, program, measured, model = self._origins[endpoint.replica]
            if model and model in by_model and endpoint not in by_model[model].endpoints:
                measured = None
            # A server lists its adapters after their model.
            key = digest(hardware, program or list(endpoint.models or ())[:1], measured)[:16]
            if key not in self._kinds:
                kind = self._kinds[key] = Kind(self._service.slo, self._service.max_in_flight)
                if measured:
                    kind.learn_from(*measured)
                if key in self._learned.kinds:
                    kind.recall(self._learned.kinds[key])
            endpoint.replica.kind = self._kinds[key]

    def note_learned(self) -> None:
        for key, kind in self._kinds.items():
            if (record := kind.record()).work:
                self._learned.kinds.pop(key, None)
                self._learned.kinds[key] = record

    def _measured(
        self, name: str, result: LoadResult, gpu_types: tuple[str, ...]
    ) -> tuple[ReplicaCurve, bool] | None:
        curve = replica_curve(result)
        if not curve.steps:
            self._log(f"the load result is not used for {name}: one replica held no rate in it.")
            return None
        if gpu_types and curve.gpu_types not in ((), gpu_types):
            self._log(f"the load result is not used for {name}: it is from other GPUs.")
            return None
        if not (holds := _is_as_strict(result.slo, self._service.slo)):
            self._log(f"the load result had a looser SLO, so {name}'s capacity is learned anew.")
        return curve, holds


def _is_as_strict(text: str | None, ours: Slo | None) -> bool:
    try:
        theirs = parse_slo(text).bounds if text else ()
    except BadInputError:
        return False
    return all(
        any(
            a.metric == b.metric and a.percent >= b.percent and a.limit_s <= b.limit_s
            for a in theirs
        )
        for b in (ours.bounds if ours else ())
    )
