"""Tables of styled text that fit a terminal's width by giving up their least useful columns."""

from collections.abc import Sequence
from typing import NamedTuple

from rich.text import Text

from wattshed.model.text import printable

Cell = str | Text
_GAP = 2
_HEADING_STYLE = "bold"


class Column(NamedTuple):
    """Those with the highest `spare` go first. One with a `least` width may be cut down to it."""

    heading: str
    spare: int = 0
    least: int | None = None
    most: int = 40
    right: bool = False


def styled(text: str, style: str = "") -> Text:
    """Users' text, which can neither move the cursor nor pass for markup."""
    return Text(printable(text), style, no_wrap=True, end="")


def fit(columns: Sequence[Column], rows: Sequence[Sequence[Cell]], width: int) -> list[Text]:
    """The heading and one line for each row. A column with nothing in it is left out."""
    cells = [[cell if isinstance(cell, Text) else styled(cell) for cell in row] for row in rows]
    widths = _widths(columns, cells, width)
    headings = [styled(column.heading, _HEADING_STYLE) for column in columns]
    return [
        Text(" " * _GAP).join(
            _padded(row[place], room, columns[place].right) for place, room in widths.items()
        )
        for row in (headings, *cells)
    ]


def _widths(columns: Sequence[Column], rows: list[list[Text]], width: int) -> dict[int, int]:
    wanted = {
        place: max(min(longest, column.most), len(column.heading))
        for place, column in enumerate(columns)
        if (longest := max((row[place].cell_len for row in rows), default=0))
    }
    widths = {place: min(room, columns[place].least or room) for place, room in wanted.items()}

    def left_over() -> int:
        return width - sum(widths.values()) - _GAP * (len(widths) - 1)

    for place in sorted(widths, key=lambda place: -columns[place].spare):
        if left_over() < 0 and columns[place].spare:
            del widths[place]
    for place in sorted(widths, key=lambda place: columns[place].spare):
        widths[place] = min(wanted[place], widths[place] + max(left_over(), 0))
    return widths


def _padded(cell: Text, width: int, right: bool) -> Text:
    cell = cell.copy()
    cell.truncate(width, overflow="ellipsis")
    padding = " " * (width - cell.cell_len)
    return Text.assemble(padding, cell) if right else Text.assemble(cell, padding)
