"""Which replicas serve which model."""

from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable

from wattshed.model.text import quoted
from wattshed.serve.gateway.endpoint import Endpoint, Routable
from wattshed.serve.gateway.request_fields import key_of, model_of
from wattshed.serve.gateway.service_file import Service
from wattshed.serve.http.framing import RefusalError
from wattshed.serve.http.request import Request
from wattshed.serve.routing.router import Router


class Group:
    """Replicas that can stand in for one another, and the requests that wait for them."""

    def __init__(self, service: Service, endpoints: Collection[Endpoint] = ()) -> None:
        self.router = Router(service.policy, service.slo, service.max_in_flight)
        self.endpoints: set[Endpoint] = set()
        self.waiting: OrderedDict[Routable, None] = OrderedDict()
        self.on_no_replica: Callable[[], None] | None = None  # for whoever can start one
        for each in endpoints:
            self.add(each)

    def add(self, endpoint: Endpoint) -> None:
        self.endpoints.add(endpoint)
        self.router.join(endpoint.replica)
        self.router.set_ready(endpoint.replica, endpoint.state == "ready")

    def remove(self, endpoint: Endpoint) -> None:
        self.endpoints.remove(endpoint)
        self.router.remove(endpoint.replica)


class Groups:
    """A managed model has a group for good. Listed replicas are grouped by what they list."""

    def __init__(self, service: Service) -> None:
        self.everyone = Group(service)
        self.by_model: dict[str, Group] = {}
        self.all = [self.everyone]
        self.sole: Group | None = self.everyone  # set while no request need be read
        self.hiding: list[Endpoint] = []  # whose models a client may name only with its own key
        self._service = service
        # For a name that nobody lists, and for a body with no name.
        self._unlisted: Group | None = self.everyone
        self._unnamed: Group | None = self.everyone

    @property
    def serving(self) -> list[Group]:
        """Those that some model's requests go to."""
        return [*dict.fromkeys(self.by_model.values())] or [self.everyone]

    def find(self, request: Request) -> Group:
        """Raises `RefusalError`, since llama.cpp would answer under any name."""
        if (model := model_of(request)) is None:
            if self._unnamed is None and request.body:
                raise RefusalError(400, "Name a model in the request. GET /v1/models lists them.")
            return self._unnamed or self.everyone
        is_hidden = self.hiding and not self._is_shown(model, key_of(request))
        if group := self._unlisted if is_hidden else self.by_model.get(model, self._unlisted):
            return group
        raise self._refusal(model, key_of(request))

    def to_ask_first(self, request: Request) -> list[Endpoint]:
        """Those that may have its model, and are not known to take its key."""
        model, key = model_of(request), key_of(request)
        if model is None or self._is_shown(model, key):
            return []
        return [e for e in self.hiding if e.health == "ready" and not e.shows_models_to(key)]

    def _is_shown(self, model: str, key: bytes) -> bool:
        return any(
            model in (each.models or ()) and each.shows_models_to(key)
            for each in self.everyone.endpoints
        )

    def _refusal(self, model: str, key: bytes) -> RefusalError:
        """It is the same for a hidden model as for none, so that a guess learns nothing."""
        closed = [each for each in self.hiding if not each.shows_models_to(key)]
        if key and any(each.health != "ready" for each in closed):
            return RefusalError(503, "A replica that may have the model is not ready.")
        if closed and closed == self.hiding:
            return RefusalError(401, "This needs a replica's key, as Authorization: Bearer KEY.")
        return RefusalError(404, f"There is no model {quoted(model)}. See GET /v1/models.")

    def add_managed(self, models: Collection[str]) -> Group:
        if not models:
            return self.everyone
        self.all.append(group := Group(self._service))
        self.by_model |= dict.fromkeys(models, group)
        self.sole = self._unlisted = None
        self._unnamed = group if len(self.serving) == 1 else None
        return group

    def regroup(self, endpoints: Collection[Endpoint]) -> None:
        """A group whose replicas are the same as before is kept, with all that it has learned."""
        before = {frozenset(group.endpoints): group for group in reversed(self.all)}
        self.all = [self.everyone]

        def group_of(chosen: Iterable[Endpoint]) -> Group:
            key = frozenset(chosen)
            if key not in before:
                before[key] = Group(self._service, [each for each in endpoints if each in key])
            if before[key] not in self.all:
                self.all.append(before[key])
            return before[key]

        listers: dict[str, list[Endpoint]] = {}
        for endpoint in endpoints:
            for model in endpoint.models or ():
                listers.setdefault(model, []).append(endpoint)
        silent = [each for each in endpoints if not each.models]
        # With a model in common they are one service, and differ at most in adapters.
        agree = max(map(len, listers.values()), default=0) == len(endpoints) - len(silent)
        self.by_model = {m: group_of(own + silent * agree) for m, own in listers.items()}
        loading = [each for each in silent if each.models is None and each.state == "waiting"]
        if agree and not (loading and listers):
            self._unlisted = self.everyone
        else:  # A name that is not known yet may be that of a replica that is still loading.
            self._unlisted = group_of(silent) if silent else None
        self._unnamed = self.everyone if agree else None
        self.sole = self.everyone if len(self.all) == 1 and self._unlisted else None
        # With a gateway's own key, no client's is passed on, and all may see the same.
        is_by_key = not (self.sole or self._service.api_key)
        self.hiding = [each for each in endpoints if is_by_key and each.hides_models]
