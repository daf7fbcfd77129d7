"""A Ray with no other nodes, for tests that lay the stream between two daemons themselves."""

from types import SimpleNamespace


def init(address, **options):
    pass


def get_runtime_context():
    return SimpleNamespace(get_node_id=lambda: "head")


def nodes():
    return [{"NodeID": "head", "NodeManagerAddress": "127.0.0.2", "Alive": True}]
