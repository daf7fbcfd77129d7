"""Results go to standard output, and everything else to standard error."""

import json
import os
import sys
from collections.abc import Collection, Sequence

from wattshed.model.text import printable


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2 if sys.stdout.isatty() else None, allow_nan=False))


def print_table(
    header: Sequence[str], rows: Sequence[Sequence[str]], right: Collection[str]
) -> None:
    """For a table that a page shows too. In a terminal, headings are capitals, units apart."""
    from wattshed.report.table import render_table

    def capitals(heading: str) -> str:
        words, bracket, unit = heading.partition("(")
        return words.upper() + bracket + unit

    header, right = list(map(capitals, header)), set(map(capitals, right))
    print(render_table(header, rows, right=right, width=terminal_width()))


def note(message: str) -> None:
    print("\n".join(map(printable, message.split("\n"))), file=sys.stderr)


def warn(message: str) -> None:
    note(f"warning: {message}")


def terminal_width() -> int | None:
    """The columns of standard output, or None for a pipe or file, where nothing is cut to fit."""
    try:
        return os.get_terminal_size().columns or None
    except OSError:
        return None
