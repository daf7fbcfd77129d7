"""Grids: one job for each combination of values, filled into `{placeholders}`."""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import product

from wattshed.config.options import packed
from wattshed.model.errors import BadInputError
from wattshed.model.text import quoted

MAX_JOBS = 100_000
_KEY = r"[A-Za-z_][\w.-]*"
_PLACEHOLDER = rf"\{{({_KEY})\}}"


def parse_axes(texts: Sequence[str]) -> dict[str, list[str]]:
    """The grid in repeated `--grid lr=1e-3,1e-4` options."""
    grid: dict[str, list[str]] = {}
    for text in texts:
        key, equals, values = text.partition("=")
        if not equals or not all(values.split(",")):
            raise BadInputError(f'{quoted(text)} is not a name and values. Try "lr=1e-3,1e-4".')
        if key in grid:
            raise BadInputError(f"{quoted(key)} is given twice.")
        grid[key] = values.split(",")
    return grid


def expand_grid(grid: object, templates: Sequence[str]) -> Iterator[dict[str, str]]:
    """Every combination, the last key changing fastest. Each key must appear in a template."""
    if not grid:
        return iter([{}])
    if not isinstance(grid, Mapping):
        raise BadInputError("should be a table of lists, as in {lr = [0.1, 0.01]}.")
    size, used = 1, {key for template in templates for key in re.findall(_PLACEHOLDER, template)}
    for key, values in grid.items():
        if not isinstance(key, str) or not re.fullmatch(_KEY, key):
            raise BadInputError(f"{quoted(key)} cannot be a placeholder's name.")
        if not isinstance(values, list | tuple | range) or not values:
            raise BadInputError(f"{quoted(key)} needs a list of values.")
        if key not in used:
            raise BadInputError(f"the command never uses {{{key}}}, so its jobs would be the same.")
        if (size := size * len(values[: MAX_JOBS + 1])) > MAX_JOBS:
            raise BadInputError(f"that is more than the limit of {MAX_JOBS:,} jobs at once.")
    axes = [[_spelled(value) for value in values] for values in grid.values()]
    return (dict(zip(grid, point, strict=True)) for point in product(*axes))


def fill(template: str, point: Mapping[str, str]) -> str:
    """Replace the point's placeholders. Other braces, as in JSON or awk, stay as they are."""
    if not point or "{" not in template:
        return template
    return re.sub(_PLACEHOLDER, lambda match: point.get(match[1], match[0]), template)


def _spelled(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return packed(str(value) if isinstance(value, int | float) else value)
