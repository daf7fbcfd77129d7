"""The token, which is kept so that bookmarks and Prometheus survive a restart."""

import os
import secrets
from contextlib import suppress
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from wattshed.config.home import Home, default_home
from wattshed.host.files import write_atomically
from wattshed.model.errors import WattshedError

_MOST_BYTES = 4096


class _Stored(Struct):
    version: Literal[1]
    token: Annotated[str, Meta(pattern=r"^[A-Za-z0-9_-]{32,256}\Z")]


def token_path() -> str:
    """In the queue's home if that is this user's, and otherwise in their default one."""
    for folder in filter(None, (os.environ.get("WATTSHED_HOME"), default_home())):
        folder = os.path.abspath(os.path.expanduser(folder))
        with suppress(OSError):
            os.makedirs(folder, mode=0o700, exist_ok=True)
            if os.stat(folder).st_uid == os.geteuid() and os.access(folder, os.W_OK):
                return Home(folder).web_token
    raise WattshedError(
        f"{default_home()} is not yours to keep a token in. "
        "Set XDG_STATE_HOME to a folder of yours on a local disk."
    )


def kept_token(path: str) -> str:
    if not os.path.lexists(path):
        _create(path)
    remedy = "Delete it to get a new token."
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
        status = os.fstat(file.fileno())
        if status.st_uid != os.geteuid() or status.st_mode & 0o077:
            raise WattshedError(f"{path} is open to other users. {remedy}")
        try:
            return msgspec.json.decode(file.read(_MOST_BYTES) or b"", type=_Stored).token
        except (msgspec.DecodeError, UnicodeError):
            raise WattshedError(f"{path} is damaged, or from a newer wattshed. {remedy}") from None


def _create(path: str) -> None:
    """Of two servers that start together, both end up with the first one's token."""
    draft = f"{path}.{os.getpid()}.new"
    write_atomically(draft, msgspec.json.encode(_Stored(1, secrets.token_urlsafe(32))) + b"\n")
    try:
        with suppress(FileExistsError):
            os.link(draft, path)
    finally:
        os.unlink(draft)
