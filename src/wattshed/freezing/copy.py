"""Where a copy goes, the frozen files in it, and what is left of it afterwards."""

import os
import re
import shutil
import stat
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from wattshed.freezing.archive import Archive
from wattshed.freezing.authorship import Changes
from wattshed.freezing.entries import status_of
from wattshed.freezing.layout import HIDDEN_FOLDER, SITE, Layout, version_of
from wattshed.freezing.redirect import rewritten, with_frozen_files
from wattshed.freezing.scan import COMPILED, MAKEFILES, SHELL, is_inside
from wattshed.freezing.sync import Sync
from wattshed.host.files import opened

# Read now: a job's owner may not be able to read wattshed's own files.
_SITE_TEXT = Path(__file__).with_name("site").joinpath("sitecustomize.py").read_text()
_LINKS_KEPT_S = 30 * 86400


def roots_to_copy(archive: Archive, changes: Changes) -> list[str]:
    """Those with edits, and those with a shell script that could lead Python past the copy."""
    edited = [root for root in archive.roots if any(is_inside(p, root) for p in changes.edited)]
    if len(edited) in (0, len(archive.roots)):
        return edited
    signs = [b"PYTHONPATH=", *(os.fsencode("/" + os.path.basename(root)) for root in edited)]
    scripts = [
        path
        for path, data in archive.contents.items()
        if _is_shell_script(path, data) and any(sign in data for sign in signs)
    ]
    return [r for r in archive.roots if r in edited or any(is_inside(p, r) for p in scripts)]


def choose_base(directory: str, root: str, own_place: str) -> str:
    """On the mount that the job writes to, where files can be linked and renamed."""
    while not os.path.isdir(directory):
        directory = os.path.dirname(directory)
    os.makedirs(os.path.dirname(own_place), mode=0o700, exist_ok=True)
    place, mount = own_place, _mount_of(directory)
    if mount != _mount_of(os.path.dirname(own_place)):
        with suppress(OSError):
            start = root if is_inside(directory, root) else directory
            place = f"{_make_hidden_folder(start, mount)}/{os.urandom(6).hex()}"
            os.rmdir(os.path.dirname(own_place))
    return os.path.realpath(place) + "/copy"


def make_copy(
    sync: Sync, archive: Archive, changes: Changes, environment: Mapping[str, str]
) -> None:
    layout, live = sync.layout, changes.written | changes.in_use
    os.makedirs(layout.base + SITE)
    # The folder above cannot be listed, so no `rm -r` from outside gets in and looks like a job's.
    os.chmod(os.path.dirname(layout.base), 0o300)
    Path(layout.base + SITE, "sitecustomize.py").write_text(_SITE_TEXT)

    def write(path: str, data: bytes) -> None:
        copy, (*_, mode, changed_ns) = Path(layout.base + path), archive.files[path]
        copy.unlink(missing_ok=True)
        copy.write_bytes(data)
        copy.chmod(stat.S_IMODE(mode))
        if path not in changes.edited:  # Else `make` would keep what was built from the edit.
            os.utime(copy, ns=(changed_ns, changed_ns))

    paths = [path for path in archive.files if path not in live and layout.covers(path)]
    for path in paths:
        sync.open_folder(os.path.dirname(path))
        if (target := archive.links.get(path)) and target in archive.files:
            os.symlink(layout.base * layout.covers(target) + target, layout.base + path)
        else:
            write(path, archive.contents[path])
        sync.freeze(path, archive.is_as_stored(path))
    sync.step()
    roots = list(map(os.fsencode, layout.roots))
    for path in (path for path in paths if path not in archive.links):
        text = os.fsdecode(data := archive.contents[path])
        if _is_shell_script(path, data):
            text = rewritten(text, layout, environment, True)
        elif any(root in data for root in roots) and b"\0" not in data:
            text = with_frozen_files(text, layout)
        if os.fsencode(text) != data:
            write(path, os.fsencode(text))
            layout.rewritten.add(path)
            sync.freeze(path, archive.is_as_stored(path))


def outdate_builds(sync: Sync) -> None:
    """What a job built from older source must not pass for up to date in the real folder."""
    for path in (path for path in sync.layout.frozen if path.endswith(COMPILED)):
        with suppress(OSError):
            seen, theirs = sync.state.of(path), status_of(path)
            if seen and theirs and seen.theirs != version_of(theirs):
                os.utime(path)


def remove_copy(layout: Layout, is_kept: bool = False) -> None:
    """A link is left for each root, since a job may have written down where its outputs were."""
    with suppress(OSError):
        os.chmod(place := os.path.dirname(layout.base), 0o700)
        if is_kept:
            return
        shutil.rmtree(place, ignore_errors=True)
        if layout.covers(place):  # There a link would make a loop of the project.
            return
        for root in sorted(layout.roots):
            if not os.path.lexists(layout.base + root):
                os.makedirs(os.path.dirname(layout.base + root), exist_ok=True)
                os.symlink(root, layout.base + root)
        Path(place, "ended").touch()


def remove_ended_copies(place: str) -> None:
    """Unless one is in use, or holds output that could not be written back."""
    if all(os.path.exists(f"{place}/{name}/ended") for name in os.listdir(place)):
        shutil.rmtree(place)


def _make_hidden_folder(folder: str, mount: list[str]) -> str:
    """In the highest folder above this one that is the user's own, on the same mount."""
    for parent in map(str, Path(folder).parents[:-1]):
        status = os.stat(parent)
        is_own = status.st_uid == os.geteuid() and not status.st_mode & stat.S_IWOTH
        if is_own and _mount_of(parent) == mount:
            folder = parent
    (hidden := Path(folder, HIDDEN_FOLDER)).mkdir(exist_ok=True)
    (hidden / ".gitignore").write_text("*\n")
    for old in hidden.glob("*/ended"):
        with suppress(OSError):
            if old.stat().st_mtime < time.time() - _LINKS_KEPT_S:
                shutil.rmtree(old.parent)
    return str(hidden)


def _is_shell_script(path: str, data: bytes) -> bool:
    return path.endswith((*SHELL, *MAKEFILES)) or bool(re.match(rb"#!.*\b(ba|z|da|k)?sh\b", data))


def _mount_of(path: str) -> list[str]:
    with opened(path, os.O_PATH) as folder:
        return re.findall(r"mnt_id:.*", Path(f"/proc/self/fdinfo/{folder}").read_text())
