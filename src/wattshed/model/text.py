"""Users' text, made safe to show."""

_MAX_QUOTED = 80


def printable(text: str) -> str:
    """Spell out control characters, so that text cannot move a cursor or start a new row."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def shorten(text: str, width: int) -> str:
    return text if len(text) <= width else text[: max(width - 1, 0)] + "…"


def quoted(value: object) -> str:
    """A user's value as an error message shows it."""
    return f'"{printable(shorten(str(value), _MAX_QUOTED))}"'


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
