"""Reading a piece of a log whose middle may be cut out at any time."""

import os
import stat
from typing import NamedTuple

from wattshed.host.identity import Identity, acting_as, open_as
from wattshed.model.log_format import SEARCH_BYTES, find_cut


class Piece(NamedTuple):
    """`cut` is the offset of the file's cut mark, and how many bytes that stands for."""

    data: bytes
    cut: tuple[int, int] | None


def read_piece(
    path: str | bytes, offset: int, most_bytes: int, user: Identity | None = None
) -> Piece | None:
    """None if there is no such file. A negative `offset` counts from the end."""
    try:
        file = open_as(user, path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
    except FileNotFoundError:
        return None
    try:
        with acting_as(user):
            if not stat.S_ISREG((status := os.fstat(file)).st_mode):
                return None
            start = max(status.st_size + offset, 0) if offset < 0 else offset
            cut = None if offset < 0 else find_cut(os.pread(file, SEARCH_BYTES, 0))
            return Piece(os.pread(file, most_bytes, start), cut)
    finally:
        os.close(file)
