"""An attempt's folder, from which any later daemon can tell the attempt's state.

With an exit record, it has ended. With its lock taken, it has a supervisor. With a claim and
neither of those, it was lost. With nothing, it has not started.
"""

import os
import re
import shutil
from contextlib import suppress
from typing import TypeVar, cast

import msgspec

from wattshed.host.files import read_or_empty, sync_path, write_atomically
from wattshed.host.identity import Identity, identity_of, user_name
from wattshed.model.jobs.attempt import AttemptKey
from wattshed.node.messages import Claim, ExitRecord, Parking, Status

T = TypeVar("T")
_DISCARDED = ".gone"
# A loss of power costs an attempt the joules of at most this long, or of this share of its run.
_SYNC_EVERY_S, _SYNC_SHARE = 30.0, 0.1
# Built once, before supervisors are forked.
_DECODERS: dict[type, msgspec.json.Decoder[object]] = {
    kind: msgspec.json.Decoder(kind) for kind in (Claim, Status, Parking, ExitRecord)
}


class AttemptFolder:
    def __init__(self, path: str) -> None:
        self.path = path
        self.lock = os.path.join(path, "lock")
        self.socket = os.path.join(path, "supervisor.sock")
        # The one place here where the job itself may write.
        self.own = os.path.join(path, "own")
        self.progress = os.path.join(self.own, "progress")
        self.copy_ticket = os.path.join(self.own, "copy.json")
        self.docker_clients = os.path.join(self.own, "docker-clients")
        self._claim = os.path.join(path, "claim.json")
        self._status = os.path.join(path, "status.json")
        self._synced_status = os.path.join(path, "synced-status.json")
        self._sync_due_s = 0.0
        self._parking = os.path.join(path, "parking.json")
        self._exit = os.path.join(path, "exit.json")

    def owner(self) -> Identity | None:
        """The user that it runs as, unless that is us."""
        uid = os.stat(self.own).st_uid
        return None if uid == os.geteuid() else identity_of(user_name(uid), uid)

    def claim(self) -> Claim | None:
        return _read(self._claim, Claim)

    def is_claimed(self) -> bool:
        return os.path.exists(self._claim)

    def status(self) -> Status | None:
        return _read(self._status, Status) or _read(self._synced_status, Status)

    def exit_record(self) -> ExitRecord | None:
        return _read(self._exit, ExitRecord)

    def parking(self) -> Parking | None:
        return _read(self._parking, Parking)

    def write_parking(self, parking: Parking) -> None:
        """No process outlasts a loss of power, so it needs no sync."""
        write_atomically(self._parking, msgspec.json.encode(parking), durable=False)

    def write_claim(self, claim: Claim) -> None:
        """That it exists is what must survive a loss of power."""
        write_atomically(self._claim, msgspec.json.encode(claim), durable=False)
        sync_path(self.path)
        sync_path(os.path.dirname(self.path))

    def write_status(self, status: Status) -> None:
        """Kept so that a lost attempt still has most of its joules.

        A loss of power can leave the latest one empty, so now and then a copy is synced.
        """
        data, seconds = msgspec.json.encode(status), status.sample.seconds or 0.0
        with suppress(OSError):
            write_atomically(self._status, data, durable=False)
            if seconds >= self._sync_due_s:
                self._sync_due_s = seconds + min(seconds * _SYNC_SHARE, _SYNC_EVERY_S)
                sync_path(self._claim)
                write_atomically(self._synced_status, data)

    def write_exit_record(self, record: ExitRecord) -> None:
        write_atomically(self._exit, msgspec.json.encode(record), durable=False)

    def sync_exit_record(self) -> None:
        """For when no daemon is there to put it into its own store, and remove this folder."""
        with suppress(OSError):
            sync_path(self._exit)
            sync_path(self.path)

    def discard(self) -> None:
        """Remove it in one step: a supervisor that comes late must never see it half empty."""
        with suppress(OSError):
            os.rename(self.path, self.path + _DISCARDED)
        _remove(self.path + _DISCARDED)


def folder_of(root: str, key: AttemptKey) -> AttemptFolder:
    return AttemptFolder(os.path.join(root, str(key)))


def keys_in(root: str) -> list[AttemptKey]:
    keys = []
    for name in sorted(os.listdir(root)):
        if match := re.fullmatch(r"(\d+)\.(\d+)(\.hook)?", name):
            keys.append(AttemptKey(int(match[1]), int(match[2]), bool(match[3])))
        elif name.endswith(_DISCARDED):
            _remove(os.path.join(root, name))
    return keys


def _remove(path: str) -> None:
    with suppress(RecursionError):  # A job can nest folders as deep as it likes.
        shutil.rmtree(path, ignore_errors=True)


def _read(path: str, kind: type[T]) -> T | None:
    try:
        return cast(T, _DECODERS[kind].decode(read_or_empty(path)))
    except msgspec.DecodeError:
        return None
