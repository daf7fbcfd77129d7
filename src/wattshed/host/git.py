"""The state of the git checkout that holds a folder."""

import os
from collections.abc import Mapping

_TIMEOUT_S = 5
_MAX_HASHED_BYTES = 1 << 20
# How many fields stand before the path in `git status --porcelain=v2`, by kind of entry.
_FIELDS_BEFORE_PATH = {b"1": 8, b"u": 10}


def git_state(directory: bytes, environment: Mapping[bytes, bytes]) -> dict[str, str | None] | None:
    """The fields of a `GitState`, or None outside a checkout or where git does not answer."""
    root = _checkout_root(directory)
    entries = None if root is None else _status(root, environment)
    if root is None or entries is None:
        return None
    headers = dict(entry[2:].split(b" ", 1) for entry in entries if entry.startswith(b"# "))
    changed = [
        entry.split(b" ", _FIELDS_BEFORE_PATH[entry[:1]])[-1]
        for entry in entries
        if entry[:1] in _FIELDS_BEFORE_PATH
    ]
    commit = headers.get(b"branch.oid", b"(initial)").decode()
    branch = headers.get(b"branch.head", b"(detached)").decode(errors="replace")
    return {
        "commit": None if commit == "(initial)" else commit,
        "branch": None if branch == "(detached)" else branch,
        "changes": _digest(root, changed) if changed else None,
    }


def _checkout_root(directory: bytes) -> bytes | None:
    while not os.path.exists(os.path.join(directory, b".git")):
        if directory == (parent := os.path.dirname(directory)):
            return None
        directory = parent
    return directory


def _status(root: bytes, environment: Mapping[bytes, bytes]) -> list[bytes] | None:
    import subprocess

    command = "git --no-optional-locks status --porcelain=v2 --branch --no-ahead-behind"
    try:
        result = subprocess.run(
            [*command.split(), "--no-renames", "--untracked-files=no", "-z"],
            cwd=root,
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_TIMEOUT_S,
            check=True,
        )
    except (OSError, subprocess.SubprocessError):
        return None
    return result.stdout.split(b"\0")


def _digest(root: bytes, paths: list[bytes]) -> str:
    from zlib import crc32

    digest = 0
    for path in sorted(paths):
        digest = crc32(path + b"\0" + _fingerprint(os.path.join(root, path)), digest)
    return f"{digest:08x}"


def _fingerprint(path: bytes) -> bytes:
    try:
        status = os.stat(path)
        if os.path.isfile(path) and status.st_size <= _MAX_HASHED_BYTES:
            with open(path, "rb") as file:
                return file.read()
    except OSError:
        return b"missing"
    return b"%d %d" % (status.st_size, status.st_mtime_ns)
