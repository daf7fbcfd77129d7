"""The one thing that the writer and the readers of a log agree on: the mark of a cut."""

import re

# The mark lies within this many bytes of the file's start.
HEAD_BYTES = 1 << 20
_MARK = re.compile(rb"\n\[wattshed: +(\d+) bytes were dropped here to keep the log's size\]\n")


def cut_mark(dropped_bytes: int) -> bytes:
    """Always of one length, so that a later cut moves the text by exactly what it drops."""
    return b"\n[wattshed: %15d bytes were dropped here to keep the log's size]\n" % dropped_bytes


def find_cut(start: bytes) -> tuple[int, int] | None:
    """The offset of the mark in a log's first bytes, and how many bytes it stands for."""
    match = _MARK.search(start)
    return (match.start(), int(match[1])) if match else None


SEARCH_BYTES = HEAD_BYTES + len(cut_mark(0))
# The most that one request for a log returns.
PIECE_BYTES = 4 << 20
