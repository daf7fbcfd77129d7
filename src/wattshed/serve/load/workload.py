"""What is sent, whatever the protocol, and the file of bodies that it may come from."""

import json
import math
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

from msgspec import Struct

from wattshed.config.formats.text_files import read_text
from wattshed.model.errors import BadInputError
from wattshed.model.text import counted

MAX_FILE_BYTES = 64 << 20
MAX_BODIES = 100_000

_NOT_BLANK = re.compile(r"\S")


class Workload(Struct, frozen=True):
    path: str
    body: Callable[[int], bytes]  # of a point's request by its number, or of a probe by -1
    description: str
    headers: dict[str, str] = {}
    streams: bool = False
    # What to send instead if the server refuses this, which uses an extension.
    fallback: "Workload | None" = None


def in_turn(bodies: Sequence[bytes]) -> Callable[[int], bytes]:
    return lambda number: bodies[max(number, 0) % len(bodies)]


class Body(NamedTuple):
    place: str
    fields: dict[str, Any]


def read_bodies(path: str) -> list[Body]:
    """The file has one JSON object, a list of them, or one after another."""
    text = read_text(path, MAX_FILE_BYTES)
    decoder = json.JSONDecoder(parse_constant=_refuse, parse_float=_finite)
    values: list[Any] = []
    at = 0
    while start := _NOT_BLANK.search(text, at):
        try:
            value, at = decoder.raw_decode(text, start.start())
        except json.JSONDecodeError as error:
            place = f"{path}, line {error.lineno}, column {error.colno}"
            raise BadInputError(f"{place}: this is not JSON. {error.msg}.") from None
        except RecursionError:
            raise BadInputError(f"{path} is nested too deeply.") from None
        except ValueError:
            raise BadInputError(f"{path} has a number that JSON cannot carry.") from None
        values += value if isinstance(value, list) else [value]
        if len(values) > MAX_BODIES:
            raise BadInputError(f"{path} has more than the limit of {MAX_BODIES:,} bodies.")
    if not values:
        raise BadInputError(f"{path} has no request in it.")
    bodies = [Body(f"{path}, body {n}" if values[1:] else path, v) for n, v in enumerate(values, 1)]
    for body in bodies:
        if not isinstance(body.fields, dict):
            raise BadInputError(f"{body.place}: a request's body is a JSON object.")
    return bodies


def from_file(path: str, bodies: Sequence[bytes]) -> Workload:
    return Workload(path, in_turn(bodies), f"{counted(len(bodies), 'request')} from a file")


def encoded(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def _refuse(word: str) -> NoReturn:
    raise ValueError(word)


def _finite(digits: str) -> float:
    number = float(digits)
    return number if math.isfinite(number) else _refuse(digits)
