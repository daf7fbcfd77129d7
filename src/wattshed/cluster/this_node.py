"""This machine as its queue knows it, for commands that work on its GPUs without the daemon."""

import os
from contextlib import suppress

import msgspec
from msgspec import Struct

from wattshed.client.connection import Connection
from wattshed.cluster.membership import member_record, refuse_newer
from wattshed.config.home import Home
from wattshed.config.settings import Settings, read_settings
from wattshed.host.files import read_or_empty, write_atomically
from wattshed.model.errors import WattshedError
from wattshed.store.lookups import stored_node_name

_VERSION = 1


class ThisNode(Struct, frozen=True):
    name: str
    # Where its agent keeps its files.
    folder: str
    settings: Settings
    version: int = _VERSION


def this_node(home: Home) -> ThisNode:
    """On a member, with the settings that its head last sent."""
    data = read_or_empty(path := member_record(home))
    with suppress(msgspec.DecodeError):
        refuse_newer(path, data, _VERSION)
        return msgspec.json.decode(data, type=ThisNode)
    try:  # A daemon that we started might give the GPUs to waiting jobs.
        name = Connection(home).ask("status", start=False)["node"]
    except (WattshedError, OSError):
        name = stored_node_name(home.database)
    return ThisNode(name, home.path, read_settings(home.config))


def record_member(home: Home, name: str, folder: str, of_head: Settings) -> None:
    """A system queue's users may read it, so it holds only what concerns this node's devices."""
    own = Settings(power=of_head.power, suspend=of_head.suspend, node={name: of_head.of_node(name)})
    data = msgspec.json.encode(ThisNode(name, folder, own))
    with suppress(OSError):
        write_atomically(member_record(home), data, durable=False)
        if home.system:
            os.chmod(member_record(home), 0o644)
