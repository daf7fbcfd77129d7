"""The errors that reach a user. Each message says what was wrong, where, and what to do next."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice


class WattshedError(Exception):
    """The work could not be done."""

    exit_status = 1


class BadInputError(WattshedError, ValueError):
    """An option, file or request is wrong, and nothing was changed."""

    exit_status = 2


class MissingExtraError(WattshedError, ImportError):
    """A part of wattshed needs packages that the base install leaves out."""

    def __init__(self, extra: str, package: str) -> None:
        super().__init__(
            f"this needs {package}, which is not installed. "
            f'In wattshed\'s folder, run: pip install ".[{extra}]"'
        )


@contextmanager
def located(place: str) -> Iterator[None]:
    """Put `place` in front of the message of any bad input found inside the block."""
    try:
        yield
    except BadInputError as error:
        if not place:
            raise
        raise BadInputError(f"{place}: {error}") from None


def suggestion(word: str, choices: Iterable[str]) -> str:
    """Return ' Did you mean "x"?' for the nearest choice, or nothing if none is near."""
    from difflib import get_close_matches

    # Comparing with every name of a large file would make its refusal slow.
    spellings = {choice.lower(): choice for choice in islice(choices, 5000)}
    nearest = get_close_matches(word[:100].lower(), spellings, n=1)
    return f' Did you mean "{spellings[nearest[0]]}"?' if nearest else ""
