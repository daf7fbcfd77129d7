"""Doing to the real folders what a job has done in the copy, without losing anyone's file.

"Ours" is the copy's side of a name, and "theirs" the real one.
"""

import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from stat import S_ISDIR, S_ISLNK, S_ISREG

from wattshed.freezing.entries import (
    POINTER,
    changed_ns,
    free_name,
    is_database,
    move,
    point,
    publish,
    status_of,
    target_of,
)
from wattshed.freezing.layout import Layout, Seen, SyncState, version_of
from wattshed.freezing.scan import PROGRAMS

Status = os.stat_result


class WriteBack:
    """`on_removal` is told of each real folder that may have lost a name."""

    def __init__(
        self,
        layout: Layout,
        state: SyncState,
        job: int,
        is_late: bool,
        on_removal: Callable[[str], object],
    ) -> None:
        # A job has ended, so conflicts are settled, and what cannot be linked is copied.
        self.is_ending = False
        self._layout, self._state, self._base = layout, state, layout.base
        self._job, self._is_late, self._on_removal = job, is_late, on_removal

    def write_back(self, path: str, ours: Status, theirs: Status | None, seen: Seen | None) -> None:
        """The job has made this file or link, or has moved it here."""
        copy, source = self._base + path, self._pointed_at(path, ours)
        if seen and (seen.kind != "file" or source):
            self.remove(path)
            theirs, seen = status_of(path), None
        if theirs and not (seen and self._may_go(path, theirs, seen)):
            if self.is_ending and self._state.rivals.get(path) != version_of(ours):
                self._keep_both(path, ours, theirs)
        elif source:
            move(source, path)
            self._state.set_aside.pop(str(version_of(ours)), None)
            if (old := self._state.of(source)) and old.ours == version_of(ours):
                self._state.record(source, None)
            self._state.record(path, point(self._base, path, replace=True))
        else:
            publish(self._layout, path, path, replace=bool(theirs), may_copy=self.is_ending)
            self._state.record(path, Seen("file", version_of(ours), version_of(os.lstat(path))))
            if (target := target_of(copy)).startswith(POINTER + "/"):
                self._state.tell(
                    f"{path} is only a link to {target.removeprefix(POINTER)}, not a copy"
                )

    def remove(self, path: str, aside: str | None = None) -> None:
        """What is behind a pointer is never deleted: the job may have moved that out of sight."""
        aside = aside or self._aside(path)
        seen, theirs = self._state.of(path), status_of(path)
        if not (seen and theirs):
            pass
        elif seen.kind == "pointer":
            move(path, aside)
            self._state.set_aside[str(seen.ours)] = path, aside
        elif seen.kind == "folder" and S_ISDIR(theirs.st_mode):
            for name in list(self._state.seen.get(path, ())):
                self.remove(f"{path}/{name}", f"{aside}/{name}")
            shutil.rmtree(f"{path}/__pycache__", ignore_errors=True)
            with suppress(OSError):
                os.rmdir(path)
        elif self._may_go(path, theirs, seen):
            os.unlink(path)
            self._state.thawed.update([path] * (path in self._layout.frozen))
        elif path in self._layout.frozen:
            self._state.tell(f"it removed {path}, which was kept because it has been edited")
        self._state.record(path, None)
        self._on_removal(os.path.dirname(path))

    def is_as_seen(self, status: Status, seen: Seen, was: object, other: str) -> bool:
        """Whether to follow the `other` side, which has removed or replaced this, loses nothing."""
        if seen.kind != "file" or version_of(status) == was:
            return seen.kind == "file"
        is_shared = seen.ours and seen.theirs and seen.ours[0] == seen.theirs[0] == status.st_ino
        if self._is_late or not is_shared:
            return False
        # It was written to since the last look. That must have been before the other side's change.
        while not (folder_ns := changed_ns(other := os.path.dirname(other))):
            pass
        return status.st_mtime_ns <= folder_ns

    def _keep_both(self, path: str, ours: Status, theirs: Status) -> None:
        """The later file takes the name, but code and databases always keep theirs."""
        stays = path in self._layout.frozen or path.endswith(PROGRAMS) or is_database(path)
        are_plain = S_ISREG(ours.st_mode) and S_ISREG(theirs.st_mode)
        if are_plain and ours.st_mtime_ns > theirs.st_mtime_ns and not stays:
            os.rename(path, other := self._aside(path))
            self.write_back(path, ours, None, None)
        else:
            other = free_name(f"{path}.from-job-{self._job}")
            publish(self._layout, path, other, replace=False, may_copy=True)
            self._state.rivals[path] = version_of(ours)
        self._state.tell(f"{path} was also changed outside the job; the other one is {other}")

    def _may_go(self, path: str, theirs: Status, seen: Seen) -> bool:
        """A real file that is as the job last saw it, or that lives on under another name."""
        if self.is_as_seen(theirs, seen, seen.theirs, self._base + path):
            return True
        others = (
            status_of(other)
            for folder, names in self._state.seen.items()
            for name, each in names.items()
            if each.theirs and each.theirs[0] == theirs.st_ino
            if (other := os.path.join(folder, name)) != path
        )
        return theirs.st_nlink > 1 and any(o and os.path.samestat(o, theirs) for o in others)

    def _pointed_at(self, path: str, ours: Status) -> str | None:
        """For a pointer that the job has renamed: where the real thing is."""
        if not S_ISLNK(ours.st_mode):
            return None
        if moved := self._state.set_aside.get(str(version_of(ours))):
            return moved[1]
        seen = self._state.of(source := target_of(self._base + path).removeprefix(POINTER))
        return source if seen and (seen.kind, seen.ours) == ("pointer", version_of(ours)) else None

    def _aside(self, path: str) -> str:
        return free_name(f"{path}.before-job-{self._job}")
