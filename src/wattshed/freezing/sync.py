"""Keeping a copy and the real folders alike in everything but the frozen files.

A real file shows in the copy as a hard link, and a small folder as a folder of those. All else
shows as a pointer. What a job makes in the copy goes to `write_back`. Each name is compared with
how both sides last had it, to tell which has changed it: "ours" is the copy's.
"""

import os
import time
from contextlib import suppress
from stat import S_ISDIR, S_ISLNK, S_ISREG

from wattshed.freezing.entries import (
    POINTER,
    changed_ns,
    count_names,
    database_of,
    is_database,
    is_mirrored,
    names_in,
    point,
    status_of,
    target_of,
    temporary_name,
)
from wattshed.freezing.layout import HIDDEN_FOLDER, SITE, Layout, Seen, SyncState, version_of
from wattshed.freezing.scan import MOST_FILE_BYTES, PROGRAMS, is_unsettled
from wattshed.freezing.write_back import Status, WriteBack

_NOT_SHARED = frozenset({"__pycache__", HIDDEN_FOLDER, SITE[1:]})
# In one folder with all below it, and in all such folders. A hard link takes time to make, and
# changes a file's ctime, so that a backup reads it again.
MOST_NAMES, _MOST_NAMES_IN_ALL = 2000, 20_000
# Long enough for someone who deletes the whole copy to reach its marker.
_REMOVAL_DELAY_S, _LAST_DELAY_S = 3.0, 0.2


class Sync:
    """`is_late` says that nobody has looked for a while, so the order of changes is unknown."""

    def __init__(self, layout: Layout, state: SyncState, job: int, is_late: bool = False) -> None:
        self.layout, self.state = layout, state
        self._base, self._is_late = layout.base, is_late
        self._times_ns: dict[str, tuple[int, int]] = {}
        self._real = WriteBack(layout, state, job, is_late, lambda f: self._times_ns.pop(f, None))
        # What the jobs have removed from the copy, and when that was seen.
        self._removed: dict[str, float] = {}
        self._emptied: list[str] = []
        self._failures: list[str] = []
        self._is_last = False

    def step(self) -> None:
        if gone := [
            r for r in self.layout.roots if self.state.had_folder(r) and not os.path.isdir(r)
        ]:
            self._failures = [f"{gone[0]} is gone; what it wrote is in {self._base}{gone[0]}"]
            return
        waiting, self._emptied, self._failures = ["/"], [], []
        while waiting:
            self._compare_folder(folder := waiting.pop())
            names = self.state.seen.get(folder, {}).items()
            waiting += [os.path.join(folder, n) for n, seen in names if seen.kind == "folder"]
        for folder in reversed(self._emptied):
            with suppress(OSError):
                os.rmdir(self._base + folder)
                self.state.record(folder, None)
        time.sleep(_LAST_DELAY_S if self._removed and self._real.is_ending else 0)
        for path, seen_s in list(self._removed.items()):
            if not self._real.is_ending and time.monotonic() < seen_s + _REMOVAL_DELAY_S:
                continue
            del self._removed[path]
            try:
                if not status_of(self._base + path) and self.layout.is_intact():
                    self._real.remove(path)
            except OSError as error:
                self.state.tell(f"{path} was not removed ({error.strerror})")

    def finish(self, is_last: bool) -> list[str]:
        """When a job has ended. Returns what could not be written to the real folder."""
        self.step()  # So that every rename is known before anything counts as a conflict.
        self._real.is_ending, self._is_last = True, is_last
        self.step()
        return self._failures

    def open_folder(self, folder: str) -> None:
        """Make it and all above it folders of the copy's own, and keep them so."""
        if folder not in self.layout.folders and folder != "/":
            self.open_folder(os.path.dirname(folder))
            if target_of(self._base + folder) == POINTER + folder:
                os.unlink(self._base + folder)
                self.state.record(folder, None)
            os.makedirs(self._base + folder, exist_ok=True)
        self.layout.folders.add(folder)

    def freeze(self, path: str, is_as_stored: bool) -> None:
        self.layout.frozen[path] = ours = version_of(os.lstat(self._base + path))
        self.state.record(
            path, Seen("file", ours, version_of(os.lstat(path)) if is_as_stored else None)
        )

    def thaw(self, path: str) -> None:
        if (ours := status_of(self._base + path)) and self._is_frozen(path, ours):
            self._link_in(path, os.lstat(path), replace=True)
            self.state.thawed.add(path)

    def _compare_folder(self, folder: str) -> None:
        times_ns = changed_ns(self._base + folder), changed_ns(folder)
        if not self._real.is_ending and times_ns == self._times_ns.get(folder):
            return
        self._times_ns[folder] = (0, 0) if any(map(is_unsettled, times_ns)) else times_ns
        if os.path.islink(self._base + folder) or not times_ns[0]:
            return
        real, known = names_in(folder), self.state.seen.get(folder, {}).keys()
        is_large = len(real) > MOST_NAMES and folder in self.layout.folders
        for name in sorted((names_in(self._base + folder) | real | known) - _NOT_SHARED):
            try:
                self._compare(path := os.path.join(folder, name), is_large)
            except OSError as error:
                if os.path.lexists(copy := self._base + path) and target_of(copy) != POINTER + path:
                    self._failures.append(f"{path} was not written ({error.strerror}); see {copy}")

    def _compare(self, path: str, is_crowded: bool) -> None:
        copy, seen = self._base + path, self.state.of(path)
        ours, theirs = status_of(copy), status_of(path)
        if ours and S_ISDIR(ours.st_mode):
            self._compare_own_folder(path, ours, theirs, seen)
        elif (ours and self._is_frozen(path, ours)) or self._is_private_journal(path, ours):
            pass
        elif ours is None:
            self._compare_absent(path, theirs, seen, is_crowded)
        elif S_ISLNK(ours.st_mode) and target_of(copy) == POINTER + path:
            if theirs is None:
                os.unlink(copy)
            self.state.record(path, theirs and Seen("pointer", version_of(ours)))
        elif theirs and (os.path.samestat(ours, theirs) or self._is_same_link(path, ours)):
            self.state.record(path, Seen("file", version_of(ours), version_of(theirs)))
        elif not (seen and self._real.is_as_seen(ours, seen, seen.ours, path)):
            self._real.write_back(path, ours, theirs, seen)
        elif theirs is None:
            os.unlink(copy)
            self.state.record(path, None)
        elif version_of(theirs) != seen.theirs:
            self._link_in(path, theirs, replace=True)

    def _compare_absent(
        self, path: str, theirs: Status | None, seen: Seen | None, is_crowded: bool
    ) -> None:
        if theirs is None:
            self.state.record(path, None)
        elif seen is None:
            if not self._is_hidden(path, theirs):
                self._link_in(path, theirs, is_crowded=is_crowded)
        else:
            if seen.kind == "file":  # From now on, any change saves it.
                is_as_seen = self._real.is_as_seen(theirs, seen, seen.theirs, self._base + path)
                self.state.record(
                    path, Seen("file", None, version_of(theirs) if is_as_seen else None)
                )
            self._removed.setdefault(path, time.monotonic())

    def _compare_own_folder(
        self, path: str, ours: Status, theirs: Status | None, seen: Seen | None
    ) -> None:
        was_folder = seen is not None and seen.kind == "folder"
        if seen and not was_folder:
            self._real.remove(path)
            theirs = status_of(path)
        # For a folder, `theirs` is only whether the real one was ever there.
        was_there = (0, 0, 0) if theirs or (was_folder and self.state.had_folder(path)) else None
        if theirs is None and path not in self.layout.folders:
            if was_folder:
                self._emptied.append(path)
            else:
                os.makedirs(path, ours.st_mode & 0o7777 | 0o700, exist_ok=True)
        self.state.record(path, Seen("folder", None, was_there))

    def _link_in(
        self, path: str, theirs: Status, *, replace: bool = False, is_crowded: bool = False
    ) -> None:
        copy = temporary_name(self._base) if replace else self._base + path
        may_link = self.layout.covers(path) or os.path.dirname(path) not in self.layout.folders
        if S_ISLNK(theirs.st_mode):
            folder = (target := os.readlink(path)).rstrip("/")
            is_frozen = folder in self.layout.folders and self.layout.covers(folder)
            os.symlink(self._base * is_frozen + target, copy)
        elif S_ISDIR(theirs.st_mode) and may_link and not replace and self._has_room(path, theirs):
            return self._mirror(path, theirs)
        elif S_ISREG(theirs.st_mode) and may_link and not is_crowded and not is_database(path):
            try:
                os.link(path, copy)
            except OSError:  # It is someone else's, or on another file system.
                return self.state.record(path, point(self._base, path, replace))
        else:
            return self.state.record(path, point(self._base, path, replace))
        ours = version_of(os.lstat(copy)) if S_ISLNK(theirs.st_mode) else version_of(theirs)
        if replace:
            os.replace(copy, self._base + path)
        return self.state.record(path, Seen("file", ours, version_of(theirs)))

    def _has_room(self, folder: str, theirs: Status) -> bool:
        """A tree is mirrored whole or not at all, so that no `tar` of it is half links."""
        if self._is_late or not is_mirrored(folder, theirs, self._base):
            return False
        if (parent := self.state.of(os.path.dirname(folder))) and parent.ours:
            return True
        most = min(MOST_NAMES, _MOST_NAMES_IN_ALL - self.state.mirrored_names)
        if (count := count_names(folder, most)) <= most:
            self.state.mirrored_names += count
        return count <= most

    def _mirror(self, folder: str, theirs: Status) -> None:
        os.mkdir(self._base + folder, theirs.st_mode & 0o7777)
        # Having a version says that all in it has been counted.
        self.state.record(folder, Seen("folder", version_of(theirs)))
        self._compare_folder(folder)
        self.state.record(folder, Seen("folder"))

    def _is_private_journal(self, path: str, ours: Status | None) -> bool:
        """SQLite plays back any journal that it finds, even a stale one or another database's."""
        if not (database := database_of(path, self._base)):
            return False
        pair = status_of(self._base + database), status_of(database)
        is_shared = pair[0] and pair[1] and os.path.samestat(pair[0], pair[1])
        if is_shared and (not path.endswith("-journal") or (self._is_last and ours)):
            return False
        if ours and ours.st_size and self._is_last:
            self._failures.append(f"{database} lacks the job's journal; see {self._base}{database}")
        return True

    def _is_hidden(self, path: str, theirs: Status) -> bool:
        """Programs and packages that were added beside frozen code could override it."""
        layout, folder = self.layout, os.path.dirname(path)
        if path in layout.frozen:
            return path not in self.state.thawed
        if folder not in layout.folders or not layout.covers(folder):
            return False
        is_package = S_ISDIR(theirs.st_mode) and os.path.exists(f"{path}/__init__.py")
        if is_package and f"{path}.py" in layout.frozen:
            return True
        is_code = is_package or (path.endswith(PROGRAMS) and theirs.st_size <= MOST_FILE_BYTES)
        is_awaited = any(start_s <= theirs.st_mtime <= end_s for start_s, end_s in layout.awaited_s)
        return is_code and theirs.st_mtime_ns > layout.stored_ns and not is_awaited

    def _is_frozen(self, path: str, ours: Status) -> bool:
        return self.layout.frozen.get(path) == version_of(ours) and path not in self.state.thawed

    def _is_same_link(self, path: str, ours: Status) -> bool:
        if not S_ISLNK(ours.st_mode):
            return False
        return target_of(self._base + path).removeprefix(self._base) == target_of(path)
