"""A service file: where to listen, the SLO, and the replicas."""

import hmac
import os
import re
from contextvars import ContextVar
from typing import Annotated, Any, get_args

from msgspec import Meta, Struct, field
from msgspec.structs import asdict

from wattshed.config.formats.text_files import read_text, read_toml
from wattshed.config.formats.validation import Version, validate
from wattshed.config.jobs.options import BY_KEY
from wattshed.config.values import read_duration, read_positive_duration
from wattshed.model.errors import BadInputError, located, suggestion
from wattshed.model.text import quoted
from wattshed.model.units import parse_size
from wattshed.serve.addresses import DEFAULT_LISTEN, Address, parse_listen, parse_replica
from wattshed.serve.load_result import LoadResult, read_result
from wattshed.serve.routing.capacity import MOST_IN_FLIGHT
from wattshed.serve.routing.router import Policy
from wattshed.serve.slo import Slo, parse_slo

MAX_REPLICAS = 256
_MAX_BYTES = 1 << 20
_MAX_BODY_BYTES = 1 << 30
_PREEMPTION_S = 300  # a restartable job's usual grace
_folder = ContextVar[str]("folder")  # of the file that is being read, which its paths start from


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise BadInputError(f"{quoted(value)} should be text, in quotes.")
    return value.strip()


def _path(value: object) -> str:
    if "\0" in (text := _text(value)):
        raise BadInputError(f"{quoted(value)} is not a path.")
    return os.path.join(_folder.get(), os.path.expanduser(text))


def _certificate(value: object) -> str:
    if not _text(value):
        raise BadInputError("it is empty. Name a file, or leave it out for plain HTTP.")
    return _path(value)


def _policy(value: object) -> Policy:
    policies: tuple[Policy, ...] = get_args(Policy)
    for policy in policies:
        if re.sub("[_ ]", "-", _text(value).lower()) == policy:
            return policy
    raise BadInputError(f"{quoted(value)} is not one of {', '.join(policies)}.")


def _devices(value: object) -> tuple[str, ...]:
    items = value if isinstance(value, list) else [value]
    texts = [str(item) if type(item) is int else _text(item) for item in items]
    return tuple(word.strip() for text in texts for word in text.split(","))


def _models(value: object) -> tuple[str, ...]:
    names = tuple(map(_text, value if isinstance(value, list) else [value]))
    if not names or not all(0 < len(name) <= 200 and name.isprintable() for name in names):
        raise BadInputError('it should be a name, as in "llama", or a list of names.')
    return names


def _key(value: object) -> str:
    key = value.strip() if isinstance(value, str) else ""
    if not re.fullmatch(r"[!-~]{1,4096}", key):
        raise BadInputError("a key is one word of printable ASCII, in quotes.")
    return key


def _health_path(value: object) -> str:
    if not re.fullmatch(r"/[!-~]{0,2000}", path := _text(value)):
        raise BadInputError(f'{quoted(value)} is not a path. Try "/health".')
    return path


def _body_size(value: object) -> int:
    if not 0 < (size := parse_size(str(value))) <= _MAX_BODY_BYTES:
        raise BadInputError(f'{quoted(value)} should be above zero, and at most "1G".')
    return size


_Timeout = Annotated[float, read_positive_duration]
_Models = Annotated[tuple[str, ...], _models]


class _Keyed(Struct, kw_only=True):
    api_key: Annotated[str, _key] | None = None
    api_key_file: Annotated[str, lambda v: _key(read_text(_path(v), _MAX_BYTES))] | None = None

    def __post_init__(self) -> None:
        if self.api_key and self.api_key_file:
            raise BadInputError("give api_key or api_key_file, not both.")
        self.api_key, self.api_key_file = self.api_key or self.api_key_file, None


class _Shared(_Keyed, kw_only=True):
    """The keys that both the service and a listed replica have."""

    load_result: Annotated[LoadResult, lambda value: read_result(_path(value))] | None = None


class Listed(_Shared):
    """A server that is already running."""

    address: Annotated[Address, lambda value: parse_replica(_text(value))] = field(name="url")
    devices: Annotated[tuple[str, ...], _devices] = ()
    models: _Models = field(default=(), name="model")


class Managed(_Keyed, kw_only=True):
    """Replicas that are jobs in the queue."""

    command: Any = None
    models: _Models = field(default=(), name="model")
    min: Annotated[int, Meta(ge=0, le=MAX_REPLICAS)] | None = None
    max: Annotated[int, Meta(ge=1, le=MAX_REPLICAS)] | None = None
    startup_timeout_s: _Timeout = field(default=600.0, name="startup_timeout")
    idle_timeout_s: _Timeout | None = field(default=None, name="idle_timeout")
    sleep_timeout_s: Annotated[float, read_duration] = field(default=3600.0, name="sleep_timeout")
    other_keys: dict[str, Any] = {}  # the job's options

    def __post_init__(self) -> None:
        super().__post_init__()
        if "{port}" not in str(self.command):
            raise BadInputError(
                'it needs a command with {port}, as in "vllm serve M --port {port}".'
            )
        if self.least > self.most:
            raise BadInputError(f"min is {self.least}, which is more than max.")
        for key in self.other_keys:
            if key not in BY_KEY:
                hint = suggestion(key, [*self.__struct_encode_fields__[:-1], *BY_KEY])
                raise BadInputError(f"{quoted(key)} is not an option.{hint}")
            if not BY_KEY[key].replica:
                raise BadInputError(f"{key} cannot be set for replicas.")
            if BY_KEY[key].is_path:
                with located(key):
                    self.other_keys[key] = _path(self.other_keys[key])

    @property
    def least(self) -> int:
        """A model that is named starts on demand."""
        return (0 if self.models else self.most) if self.min is None else self.min

    @property
    def most(self) -> int:
        return self.max or self.min or 1

    @property
    def warm_s(self) -> float | None:
        """None for a named model, where what its return costs decides."""
        return self.idle_timeout_s or (None if self.models else 300.0)


class _File(_Shared):
    version: Version = 1
    listen: Annotated[Address, parse_listen] = DEFAULT_LISTEN
    slo: Annotated[Slo, lambda value: parse_slo(_text(value))] | None = None
    policy: Annotated[Policy, _policy] | None = None
    health_path: Annotated[str, _health_path] | None = None
    max_in_flight: Annotated[int, Meta(ge=1, le=MOST_IN_FLIGHT)] = 1024
    max_queue: Annotated[int, Meta(ge=0, le=100_000)] = 1024
    max_body_bytes: Annotated[int, _body_size] = field(default=64 << 20, name="max_body")
    queue_timeout_s: _Timeout | None = field(default=None, name="queue_timeout")
    response_timeout_s: _Timeout = field(default=600.0, name="response_timeout")
    drain_timeout_s: Annotated[float, read_duration] = field(default=30.0, name="drain_timeout")
    tls_certificate: Annotated[str, _certificate] | None = None
    tls_key: Annotated[str, _path] | None = None
    managed: tuple[Managed, ...] = ()
    listed: tuple[Listed, ...] = field(default=(), name="replica")


class Service(_File, kw_only=True):
    """The file, with the defaults that depend on its other keys filled in."""

    path: str
    policy: Policy
    queue_timeout_s: float


def read_service(path: str, listen: Address | None = None) -> Service:
    """`listen` takes the place of the file's own."""
    document = read_toml(path, _MAX_BYTES)
    _folder.set(os.path.dirname(path))
    with located(path):
        if any(isinstance(each, list) and len(each) > MAX_REPLICAS for each in document.values()):
            raise BadInputError(f"there are more than the limit of {MAX_REPLICAS} replicas.")
        file = validate(document, _File, any_spelling=True)
        usual_wait_s = max(
            (e.startup_timeout_s + _PREEMPTION_S for e in file.managed), default=30.0
        )
        file.listen = listen or file.listen
        file.policy = file.policy or ("pack" if file.slo else "least-loaded")
        file.queue_timeout_s = file.queue_timeout_s or usual_wait_s
        for table in file.managed:
            table.api_key = table.api_key or (file.api_key and _replicas_key(file.api_key))
        _check(file)
    return Service(path=path, **asdict(file))


def _replicas_key(gateways: str) -> str:
    """The same after a crash, for replicas that are adopted, and of no use at the gateway."""
    return hmac.new(gateways.encode(), b"wattshed replica", "sha256").hexdigest()


def _check(file: _File) -> None:
    if bool(file.listed) == bool(file.managed):
        raise BadInputError("it needs [[replica]] tables or a [managed] table, and not both.")
    if file.policy == "pack" and file.slo is None:
        raise BadInputError('policy "pack" needs an SLO to pack up to, as in slo = "p99=50ms".')
    if file.tls_key and not file.tls_certificate:
        raise BadInputError("tls_key needs a tls_certificate.")
    named: list[str] = []
    for number, table in enumerate(file.managed, start=1):
        if len(file.managed) > 1 and not table.models:
            raise BadInputError(f"managed {number}: it needs a model, which requests choose it by.")
        if twice := next((name for name in table.models if name in named), None):
            raise BadInputError(
                f"managed {number}: an earlier table has the model {quoted(twice)}."
            )
        named += table.models
    local = {"127.0.0.1", "localhost", "0.0.0.0", "::1", "::"}
    addresses = [listed.address for listed in file.listed]
    for index, address in enumerate(addresses):
        if address in addresses[:index]:
            raise BadInputError(f"replica {index + 1}: {address} is listed twice.")
        hosts = {address.host, file.listen.host}
        if address.port == file.listen.port and (len(hosts) == 1 or hosts <= local):
            raise BadInputError(
                f"a replica has the gateway's own port, {address.port}. Change listen."
            )
