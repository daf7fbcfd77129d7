"""Each GPU's energy over time, left in small files by the meter for the daemon to collect.

To collect: `take`, store the spans, then `drop`. After a crash at any point the same span may come
again, perhaps longer, so store it by (gpu_id, start_s) and let the later one replace the earlier.
"""

import os
from collections.abc import Iterable
from contextlib import suppress

import msgspec
from msgspec import Struct

from wattshed.host.files import write_atomically

_VERSION = 1
_SUFFIX = ".json"
# With so many files waiting, the spans grow to so many seconds. At the last step no more are
# written until some are collected, and the next span covers the wait: detail goes, joules do not.
_SPAN_S_BY_BACKLOG = ((2000, float("inf")), (360, 600.0), (0, 10.0))


class Span(Struct, frozen=True):
    gpu_id: str
    start_s: float  # Unix time
    seconds: float  # how long the GPU was measured for
    energy_j: float


class Batch(Struct, frozen=True):
    spans: tuple[Span, ...]
    paths: tuple[str, ...]


class _File(Struct):
    version: int
    spans: list[Span]


def take(folder: str, max_files: int = 500) -> Batch:
    """The oldest spans that the meter of `folder` has finished. They stay until `drop`."""
    spans: list[Span] = []
    paths = []
    for path in _waiting(folder)[:max_files]:
        try:
            with open(path, "rb") as file:
                spans += msgspec.json.decode(file.read(), type=_File).spans
        except OSError:
            continue
        except msgspec.DecodeError:
            pass  # A loss of power can leave a file empty. It is dropped with the rest.
        paths.append(path)
    return Batch(tuple(spans), tuple(paths))


def drop(batch: Batch) -> None:
    for path in batch.paths:
        with suppress(FileNotFoundError):
            os.unlink(path)


def put(folder: str, start_s: float, spans: Iterable[Span]) -> None:
    os.makedirs(os.path.join(folder, "spool"), mode=0o700, exist_ok=True)
    path = os.path.join(folder, "spool", f"{start_s:017.6f}{_SUFFIX}")
    write_atomically(path, msgspec.json.encode(_File(_VERSION, list(spans))), durable=False)


def span_length_s(folder: str) -> float:
    """How long the next span should be, given how many are waiting."""
    backlog = len(_waiting(folder))
    return next(span_s for files, span_s in _SPAN_S_BY_BACKLOG if backlog >= files)


def _waiting(folder: str) -> list[str]:
    try:
        with os.scandir(os.path.join(folder, "spool")) as entries:
            return sorted(entry.path for entry in entries if entry.name.endswith(_SUFFIX))
    except OSError:
        return []
