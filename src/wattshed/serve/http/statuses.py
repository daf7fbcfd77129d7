"""What a status says about asking again."""

RETRY = b"retry-after: 1\r\n"  # the header that goes with a 503

_PASSING = (408, 409, 425, 429)


def is_lasting(status: int) -> bool:
    """Whether the same request would get the same answer later."""
    return status < 500 and status not in _PASSING
