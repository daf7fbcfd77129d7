"""A queue's place in a cluster, as it is kept in the queue's home."""

import os
import shutil
from contextlib import suppress
from hashlib import sha256
from typing import Literal

import msgspec
from msgspec import Struct

from wattshed.config.home import Home
from wattshed.host.files import remove, write_atomically
from wattshed.model.errors import WattshedError

VERSION = 1


class Membership(Struct, frozen=True, kw_only=True):
    version: int = VERSION
    role: Literal["head", "member"]
    # A head whose queue has run before keeps the name in its database.
    name: str = ""
    identity: str = ""
    # Where other nodes reach this one, and where Ray's head listens.
    address: str
    head: str
    # What the token and the certificates are made from. None in a Ray cluster that is not ours.
    secret: str | None = None
    # For a Ray cluster that is not ours, the variables that let us into it.
    variables: dict[str, str] = {}

    def node_home(self, home: Home) -> Home:
        """A member keeps its attempts and logs apart from any other queue's, whose ids recur.

        If it leaves and joins the same cluster again, they are still there.
        """
        digest = sha256((self.secret or self.identity).encode()).hexdigest()[:8]
        return Home(os.path.join(home.path, f"member-{digest}"), home.system)


class _Header(Struct):
    version: int


def nodes_socket(home: Home) -> str:
    """Where a head takes its members' streams."""
    return os.path.join(home.cluster, "nodes.sock")


def head_socket(home: Home) -> str:
    """Where a member takes its head's stream."""
    return os.path.join(home.cluster, "head.sock")


def member_record(home: Home) -> str:
    """What a member knows of itself. It is outside the cluster's folder, which is private."""
    return os.path.join(home.path, "member.json")


def refuse_newer(path: str, data: bytes, version: int) -> None:
    if msgspec.json.decode(data, type=_Header).version > version:
        raise WattshedError(f"{path} comes from a newer wattshed. Upgrade to read it.")


def read_membership(home: Home) -> Membership | None:
    try:
        with open(_path(home), "rb") as file:
            data = file.read()
        refuse_newer(_path(home), data, VERSION)
        return msgspec.json.decode(data, type=Membership)
    except FileNotFoundError:
        return None
    except msgspec.DecodeError as error:
        raise WattshedError(
            f"{_path(home)} is damaged ({error}). Delete it, and join again."
        ) from None


def is_member(home: Home) -> bool:
    """False too for a user of a system queue, who may not read this."""
    with suppress(PermissionError):
        return (membership := read_membership(home)) is not None and membership.role == "member"
    return False


def write_membership(home: Home, membership: Membership) -> None:
    home.create()
    end_membership(home)  # An earlier one may have left its token and certificates.
    os.makedirs(home.cluster, mode=0o700, exist_ok=True)
    write_atomically(_path(home), msgspec.json.encode(membership))


def end_membership(home: Home) -> None:
    remove(member_record(home))
    shutil.rmtree(home.cluster, ignore_errors=True)


def _path(home: Home) -> str:
    return os.path.join(home.cluster, "membership.json")
