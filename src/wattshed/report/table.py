"""Plain tables for a terminal or a pipe."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence

from wattshed.model.text import printable, shorten

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import TypeVar

    T = TypeVar("T")
    # By heading: how to write an item's cell.
    Columns = Mapping[str, Callable[[T], str]]

_GAP = "  "
_MIN_LAST_WIDTH = 16


def render_table(
    header: Sequence[str],
    rows: Sequence[Sequence[str]],
    right: Collection[str] = (),
    width: int | None = None,
) -> str:
    """Align `rows` under `header`, with the columns named in `right` flush right.

    With a `width`, the last column is cut to fit it. Control characters in a cell are spelled out.
    """
    cells = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(display_width, column)) for column in zip(*cells, strict=True)]
    if width is not None:
        room = max(width - sum(widths[:-1]) - len(_GAP) * (len(widths) - 1), _MIN_LAST_WIDTH)
        for row in cells:
            row[-1] = shorten(row[-1], room)
        widths[-1] = min(widths[-1], room)
    flush_right = [name in right for name in header]
    return "\n".join(_GAP.join(map(_padded, row, widths, flush_right)).rstrip() for row in cells)


def render_columns(
    columns: Columns[T], items: Sequence[T], right: Collection[str] = (), width: int | None = None
) -> str:
    rows = zip(*(map(cell, items) for cell in columns.values()), strict=True)
    return render_table(list(columns), list(rows), right=right, width=width)


def render_fields(fields: Sequence[tuple[str, object]]) -> str:
    """One "label  value" line for each field that has a value."""
    shown = [(label, str(value)) for label, value in fields if value]
    width = max((len(label) for label, _ in shown), default=0)
    return "\n".join(f"{label:<{width}}{_GAP}{printable(value)}" for label, value in shown)


def display_width(text: str) -> int:
    if text.isascii():
        return len(text)
    from unicodedata import combining, east_asian_width

    return sum(0 if combining(c) else 2 if east_asian_width(c) in "WF" else 1 for c in text)


def _padded(cell: str, width: int, flush_right: bool) -> str:
    padding = " " * (width - display_width(cell))
    return padding + cell if flush_right else cell + padding
