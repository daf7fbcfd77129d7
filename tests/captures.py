"""Real libraries' output, as it was read from them."""

import json

from tests.shared_data import shared_path


def reads_of(name):
    """Each piece of a capture, with the second at which it came."""
    lines = shared_path("data", "progress", f"{name}.timed.jsonl").read_text().splitlines()
    reads = [read for read in map(json.loads, lines) if read.get("bytes_latin1")]
    return [(read["t"], read["bytes_latin1"].encode("latin-1")) for read in reads]


def capture_names():
    paths = shared_path("data", "progress").glob("*.timed.jsonl")
    return sorted(path.name.removesuffix(".timed.jsonl") for path in paths)
