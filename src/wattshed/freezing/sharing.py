"""One copy for all of a node's running jobs that have the same code.

So a sweep's jobs see each other's new files and locks at once. Each job has a process that syncs
the copy. These syncers take turns under a lock, and keep their state on disk, so any can die.
"""

import fcntl
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from hashlib import blake2b
from itertools import count
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from wattshed.freezing.archive import Archive
from wattshed.freezing.authorship import Changes
from wattshed.freezing.copy import (
    choose_base,
    make_copy,
    outdate_builds,
    remove_copy,
    roots_to_copy,
)
from wattshed.freezing.entries import status_of
from wattshed.freezing.layout import Layout, SyncState, Version, version_of
from wattshed.freezing.redirect import Launch, redirect
from wattshed.freezing.sync import Sync
from wattshed.host.files import write_atomically
from wattshed.host.processes import boot_id

T = TypeVar("T")


class SharedCopy:
    """One attempt's use of a copy. The file `ticket` is there meanwhile, and names the records."""

    def __init__(self, ticket: str, job: int = 0) -> None:
        self._ticket, self._boot_id, self._job = ticket, boot_id(), job
        self._records = ""
        self._sync: Sync | None = None
        self._loaded: list[Version | None] = []
        self._lead: int | None = None

    def join(self, archive: Archive, changes: Changes, launch: Launch, place: str) -> Launch:
        """`place` is in a folder of the job's own, in the queue's folder of logs."""
        roots = roots_to_copy(archive, changes)
        digests = [(path, digest) for path, (_, _, digest, _, _) in archive.files.items()]
        key = json.dumps([self._boot_id, digests, roots]).encode()
        stem = Path(place).parents[1] / blake2b(key, digest_size=8).hexdigest()
        directory = os.path.realpath(launch.directory)
        with ExitStack() as stack:
            for number in count():
                self._records, self._sync, self._loaded = f"{stem}-{number}.copy", None, []
                sync = stack.enter_context(self._turn())
                if sync is None or sync.layout.is_intact():
                    break
            if is_new := sync is None:
                base = choose_base(directory, archive.roots[0], place)
                layout = Layout(base, self._boot_id, archive.stored_ns, roots)
                sync = self._sync = Sync(layout, SyncState(), self._job)
            assert sync
            layout = sync.layout
            layout.awaited_s |= changes.awaited_s
            try:
                if layout.covers(directory):
                    sync.open_folder(directory)
                if is_new:
                    make_copy(sync, archive, changes, launch.environment)
                for path in changes.written & layout.frozen.keys():
                    sync.thaw(path)
                sync.step()
                layout.users[self._ticket] = len(sync.state.notes)
                write_atomically(self._ticket, json.dumps([self._records, self._job]).encode())
                self._save(sync, with_layout=True)
            except BaseException:
                if is_new:
                    self._remove(layout, is_kept=False)
                raise
        return redirect(launch, layout)

    def step(self) -> None:
        """Only one of the syncers does this, until it is gone."""
        with suppress(OSError):
            if self._lead is None:
                self._lead = os.open(f"{self._records}/lead", os.O_RDWR | os.O_CREAT, 0o600)
            fcntl.flock(self._lead, fcntl.LOCK_EX | fcntl.LOCK_NB)
            with self._turn() as sync:
                if sync:
                    sync.step()
                    self._save(sync)

    def leave(self) -> list[str]:
        """Write the job's files back to the real folders. Returns notes for its owner."""
        if is_late := not self._records:
            self._records, self._job = json.loads(Path(self._ticket).read_bytes())
        with self._turn(is_late) as sync:
            if sync is None:
                shutil.rmtree(self._records)
                return []
            layout, state = sync.layout, sync.state
            older_notes = layout.users.pop(self._ticket, 0)
            is_last = not any(map(os.path.exists, layout.users))
            failures = sync.finish(is_last)
            outdate_builds(sync)
            if is_last:
                self._remove(layout, is_kept=bool(failures))
            else:
                with suppress(OSError):
                    self._save(sync, with_layout=True)
            os.unlink(self._ticket)
        moved = (f"it removed {p}, which is kept as {to}" for p, to in state.set_aside.values())
        return [*failures, *state.notes[older_notes:], *moved]

    @contextmanager
    def _turn(self, is_late: bool = False) -> Iterator[Sync | None]:
        """The copy as the last syncer left it, if there is one."""
        while True:
            os.makedirs(self._records, mode=0o700, exist_ok=True)
            with suppress(FileNotFoundError):
                lock = os.open(f"{self._records}/lock", os.O_RDWR | os.O_CREAT, 0o600)
                fcntl.flock(lock, fcntl.LOCK_EX)
                if os.fstat(lock).st_nlink:
                    break
                os.close(lock)
        try:
            if (versions := self._versions()) != self._loaded and versions[0]:
                layout, state = self._read("layout", Layout), SyncState()
                # After a restart, names may be missing from the copy that no job has removed.
                if layout.boot_id == self._boot_id and versions[1]:
                    state = self._read("memory", SyncState)
                self._sync, self._loaded = Sync(layout, state, self._job, is_late), versions
            yield self._sync
        finally:
            os.close(lock)

    def _save(self, sync: Sync, with_layout: bool = False) -> None:
        if sync.state.is_unsaved:
            self._write("memory", replace(sync.state, is_unsaved=False), durable=False)
        if with_layout:
            self._write("layout", sync.layout, durable=True)
        sync.state.is_unsaved, self._loaded = False, self._versions()

    def _remove(self, layout: Layout, is_kept: bool) -> None:
        """The records go first, so that no syncer takes a half-removed copy for a job's work."""
        os.rename(self._records, gone := f"{self._records}.{os.getpid()}")
        shutil.rmtree(gone)
        remove_copy(layout, is_kept)

    def _versions(self) -> list[Version | None]:
        statuses = (status_of(f"{self._records}/{name}") for name in ("layout", "memory"))
        return [status and version_of(status) for status in statuses]

    def _read(self, name: str, kind: type[T]) -> T:
        return msgspec.convert(json.loads(Path(self._records, name).read_bytes()), kind)

    def _write(self, name: str, record: object, durable: bool) -> None:
        """The standard library's JSON carries paths that are not UTF-8."""
        data = json.dumps(msgspec.to_builtins(record)).encode()
        write_atomically(f"{self._records}/{name}", data, durable=durable)
