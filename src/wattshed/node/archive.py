"""What a node keeps on its own disk for the queue to ask after: logs, and its GPUs' energy."""

import os
from collections.abc import Iterable
from contextlib import suppress

import msgspec
from msgspec import Struct

from wattshed.config.home import Home
from wattshed.host.identity import IdentityError, acting_as, identity_of
from wattshed.host.log_file import Piece, read_piece
from wattshed.metering import spool
from wattshed.metering.statefile import StateFile
from wattshed.model.errors import WattshedError
from wattshed.model.readings import Reading
from wattshed.model.text import unpack
from wattshed.node.messages import Owner


class LogQuery(Struct, frozen=True, tag=True):
    """A negative `offset` counts from the end."""

    path: str
    owner: Owner | None
    offset: int
    most_bytes: int


class _MeterState(Struct):
    spooler: spool.Spooler


def read_log(home: Home, query: LogQuery) -> Piece | None:
    """With its owner's rights, since the owner chose the path and may have made it a link."""
    owner = query.owner or Owner("root", 0)
    try:
        user = identity_of(owner.name, owner.uid) if home.system else None
    except IdentityError:
        return None  # So the job never started here.
    try:
        with acting_as(user):
            return read_piece(unpack(query.path), query.offset, query.most_bytes)
    except OSError as error:
        raise WattshedError(f"its log cannot be read: {error.strerror}.") from None


def prune_logs(home: Home, jobs: Iterable[int]) -> None:
    """A log that went to --output is the user's own, and stays."""
    folders = [each.path for each in os.scandir(home.logs)] if home.system else [home.logs]
    for name in (f"{job}{suffix}" for job in jobs for suffix in (".log", ".on-end.log")):
        for folder in folders:
            with suppress(OSError):
                os.unlink(os.path.join(folder, name))


def take_spans(home: Home, reading: Reading, open_too: bool) -> spool.Batch:
    """An open span comes first, so that the whole span replaces it."""
    unfinished = _open_spans(home, reading) if open_too else []
    batch = spool.take(home.meter)
    return spool.Batch((*unfinished, *batch.spans), batch.paths)


def _open_spans(home: Home, reading: Reading) -> list[spool.Span]:
    """What the meter has counted since its last span."""
    try:
        spooler = msgspec.json.decode(StateFile(home.meter).load() or b"", type=_MeterState).spooler
    except msgspec.DecodeError:
        return []
    return [
        spool.Span(gpu.id, spooler.start_s, gpu.measured_s - mark[1], gpu.energy_j - mark[0])
        for gpu in reading.gpus
        if gpu.energy_j is not None
        and (mark := spooler.marks.get(gpu.id))
        and gpu.measured_s > mark[1]
    ]
