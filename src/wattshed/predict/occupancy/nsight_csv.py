"""The kernels in Nsight Compute's CSV, with the occupancy that its counters measured.

Both of its layouts are read: a row for each metric (`ncu --csv`), and a row for each launch with a
row of units under the header (`--page raw`).
"""

import csv
import io
import re
from collections.abc import Iterator
from typing import NamedTuple

from wattshed.model.errors import BadInputError
from wattshed.model.text import quoted
from wattshed.predict.occupancy.summary import GRID, IMBALANCE, Kernel

_METRIC_OF = {
    spelling: metric
    for metric, spellings in {
        "achieved": ("achieved occupancy", "sm__warps_active.avg.pct_of_peak_sustained_active"),
        "theoretical": (
            "theoretical occupancy",
            "maximum occupancy",
            "sm__maximum_warps_per_active_cycle_pct",
        ),
        "duration": ("duration", "gpu__time_duration.sum"),
        "waves": ("waves per sm", "launch__waves_per_multiprocessor"),
        "warps": ("block limit warps", "launch__occupancy_limit_warps"),
        "registers": ("block limit registers", "launch__occupancy_limit_registers"),
        "shared_memory": ("block limit shared mem", "launch__occupancy_limit_shared_mem"),
        "blocks": ("block limit sm", "launch__occupancy_limit_blocks"),
        "barriers": ("block limit barriers", "launch__occupancy_limit_barriers"),
    }.items()
    for spelling in spellings
}
_LIMITS = ("warps", "registers", "shared_memory", "blocks", "barriers")
# With no unit, a duration is in Nsight Compute's base unit.
_UNIT_S = {"": 1e-9, "ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1.0}
_HEADER = re.compile(r'^(?:.*?([,;\t|]))??[ "]*kernel[ _]name[ "]*([,;\t|])?', re.I | re.M)
_MAX_PREAMBLE = 2**20
_NOT_MEASURED = ("", "n/a", "nan")


class _Cell(NamedTuple):
    text: str
    unit: str
    line: int


_Launch = tuple[str, dict[str, _Cell]]


def read_nsight_csv(text: str) -> list[Kernel]:
    launches = list(_launches(text))
    # A percentage has no thousands, so a comma in one shows how the file writes its numbers.
    comma = any("," in cells["achieved"].text for _, cells in launches if "achieved" in cells)
    kernels = [_kernel(name, cells, comma) for name, cells in launches if "achieved" in cells]
    if not kernels:
        raise BadInputError(
            "no kernel in it has an achieved occupancy. Record it with: "
            "ncu --csv --clock-control none --section Occupancy --section LaunchStats "
            "--section SpeedOfLight"
        )
    return kernels


def _launches(text: str) -> Iterator[_Launch]:
    by_id: dict[tuple[str, ...], _Launch] = {}
    units: dict[str, str] = {}
    for line, row in _rows(text):
        name = row["kernel name"]
        if not name:
            units = units or row
        elif "metric name" in row:
            key = (row.get("process id", ""), row.get("id", ""), name)
            cell = _Cell(row.get("metric value", ""), row.get("metric unit", ""), line)
            by_id.setdefault(key, (name, {}))[1].update(_known({_plain(row["metric name"]): cell}))
        else:
            yield name, _known({c: _Cell(v, units.get(c, ""), line) for c, v in row.items()})
    yield from by_id.values()


def _plain(name: str) -> str:
    return " ".join(name.lower().split())


def _known(cells: dict[str, _Cell]) -> dict[str, _Cell]:
    return {
        _METRIC_OF[name]: cell
        for name, cell in cells.items()
        if name in _METRIC_OF and cell.text.lower() not in _NOT_MEASURED
    }


def _rows(text: str) -> Iterator[tuple[int, dict[str, str]]]:
    """The rows under the header. The profiler's and the program's own output may precede it."""
    header = _HEADER.search(text, 0, _MAX_PREAMBLE)
    if not header:
        raise BadInputError(
            "this is neither a PyTorch profiler trace (JSON) nor Nsight Compute's CSV, "
            'which has a "Kernel Name" column.'
        )
    skipped = text.count("\n", 0, header.start())
    delimiter = header[2] or header[1] or ","
    table = io.StringIO(text[header.start() :])
    reader = csv.reader(table, delimiter=delimiter, skipinitialspace=True)
    try:
        columns = [_plain(cell).replace("kernel_name", "kernel name") for cell in next(reader)]
        needed = 1 + max(
            index
            for index, column in enumerate(columns)
            if column in _METRIC_OF or column in ("kernel name", "metric value")
        )
        for cells in reader:
            if not any(map(str.strip, cells)) or cells[0].startswith(("==", "#")):
                continue
            if len(cells) < needed:
                raise csv.Error(f"the row has {len(cells)} of {len(columns)} cells. Is it cut off?")
            row = dict(zip(columns, map(str.strip, cells), strict=False))
            if row["kernel name"].lower() != "kernel name":  # Files joined end to end.
                yield skipped + reader.line_num, row
    except (csv.Error, KeyError, ValueError) as error:
        raise BadInputError(f"line {skipped + reader.line_num}: {error}") from None


def _kernel(name: str, cells: dict[str, _Cell], decimal_comma: bool) -> Kernel:
    values = {metric: _number(cell, decimal_comma) for metric, cell in cells.items()}
    if values["achieved"] > 150:  # Counters read in different passes can give a little over 100.
        cell = cells["achieved"]
        raise BadInputError(f"line {cell.line}: {quoted(cell.text)} is not a percentage.")
    achieved = min(values["achieved"] / 100, 1)
    theoretical = values["theoretical"] / 100 if "theoretical" in values else None
    duration_s = values["duration"] * _unit_s(cells["duration"]) if "duration" in values else None
    return Kernel(name, achieved, theoretical, duration_s, _limiter(values, achieved, theoretical))


def _limiter(values: dict[str, float], achieved: float, theoretical: float | None) -> str | None:
    if values.get("waves", 1) < (theoretical or 1):
        return GRID
    limits = {name: values[name] for name in _LIMITS if name in values}
    if theoretical is None or not limits:
        return None
    if achieved < theoretical**2:
        return IMBALANCE
    return "+".join(name for name, limit in limits.items() if limit == min(limits.values()))


def _number(cell: _Cell, decimal_comma: bool) -> float:
    thousands, point = (".", ",") if decimal_comma else (",", ".")
    text = re.sub(r"[\s']|%$", "", cell.text)
    text = re.sub(rf"[{thousands}](?=\d{{3}}(?!\d))", "", text)
    if not re.fullmatch(rf"\+?(?=.?\d)\d{{0,20}}([{point}]\d*)?([eE][+-]?\d\d?)?", text):
        raise BadInputError(f"line {cell.line}: {quoted(cell.text)} is not a number from 0 up.")
    return float(text.replace(point, "."))


def _unit_s(cell: _Cell) -> float:
    unit = cell.unit.lower().removesuffix("econd")
    if unit not in _UNIT_S:
        raise BadInputError(f"line {cell.line}: {quoted(cell.unit)} is not a unit of time.")
    return _UNIT_S[unit]
