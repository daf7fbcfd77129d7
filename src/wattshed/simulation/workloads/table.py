"""The table that people type: a job to a row, and a column of run times for each GPU type."""

import re
from collections.abc import Callable
from contextlib import suppress
from difflib import get_close_matches
from functools import cached_property
from typing import TypeVar

from msgspec import Struct

from wattshed.config.formats.notation import Notation, may_be_a_day
from wattshed.config.formats.sheet import Row, Sheet, key_of
from wattshed.model.errors import BadInputError, located
from wattshed.model.machines.gpu_specs import find_gpu
from wattshed.model.profile import Point
from wattshed.model.text import printable, quoted
from wattshed.model.units import MAX_DURATION_S, match_duration, parse_duration, parse_size
from wattshed.model.workload import WorkloadJob
from wattshed.simulation.workloads.cluster import (
    ClusterOption,
    assume_cluster,
    matching_type,
    unknown_type,
)
from wattshed.simulation.workloads.trace import NEAR_MISS, Curves, Trace

T = TypeVar("T")
_BLANKS = frozenset({"", "-", "--", "\u2013", "\u2014", "n/a", "#n/a", "na", "none", "null", "oom"})
_MONTHS = "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
_MAX_WHOLE = 1_000_000
_MAX_WATTS = 10_000
_SPELLINGS = {
    "name": "name job jobname",
    "arrival": "arrival arrivaltime submit submitted",
    "deadline": "deadline due",
    "gpus": "gpus gpu ngpus numgpus gpucount",
    "user": "user",
    "memory": "memory gpumem gpumemory",
    "priority": "priority",
    "after": "after",
}
_FIELDS = {word: name for name, words in _SPELLINGS.items() for word in words.split()}


def is_header(cells: list[str]) -> bool:
    return sum(map(bool, cells)) > 1 and any(_FIELDS.get(key_of(cell)) == "name" for cell in cells)


def has_run_times(headings: list[str], cluster_types: list[str]) -> bool:
    return any(_is_a_type(_subject_and_unit(each)[0], cluster_types) for each in headings)


def read_table(sheet: Sheet, option: ClusterOption) -> Trace:
    table = _Table(sheet, option)
    table.refuse_numbered_days()
    trace = Trace(types=list(table.columns.times))
    for row in table.rows:
        with located(table.place_of(row)):
            trace.add(row.place, *table.job(row))
    trace.assumptions += [
        f"The column {quoted(heading)} is not one that wattshed reads, and was ignored."
        for heading in table.columns.ignored
    ]
    trace.assumptions += [
        f"Row {row.number}, {quoted(next(filter(None, row.cells)))}, is not a job. It was left out."
        for row in table.remarks
    ]
    if option.keeps_devices and trace.jobs:
        _assume_devices(trace)
    return trace


class _Column(Struct, frozen=True):
    index: int
    heading: str
    # What a bare number counts, in seconds.
    unit_s: float


class _Columns:
    """What each column means. `times` and `watts` are by type of GPU."""

    def __init__(self, headings: list[str], cluster_types: list[str]) -> None:
        self.fields: dict[str, _Column] = {}
        self.times: dict[str, _Column] = {}
        self.ignored: list[str] = []
        watts: dict[str, _Column] = {}
        for index, heading in enumerate(headings):
            subject, unit = _subject_and_unit(heading)
            column = _Column(index, heading, match_duration(f"1{unit}") or 1.0)
            if name := _FIELDS.get(key_of(subject)):
                _claim(self.fields, name, column)
            elif _is_a_type(subject, cluster_types):
                _claim(watts if unit in ("w", "watts") else self.times, subject, column)
            elif heading:
                self.ignored.append(heading)
        for heading in self.ignored:
            self._refuse_a_likely_mistake(heading)
        if not self.times:
            raise BadInputError(
                "no column holds run times. Head one with a GPU type, such as A100, or with a type "
                "that --cluster names."
            )
        self.watts = {self._timed(name, column): column for name, column in watts.items()}

    def _refuse_a_likely_mistake(self, heading: str) -> None:
        """A column of notes is harmless. A misspelt deadline or GPU would give a wrong answer."""
        absent = [name for name in _SPELLINGS if name not in self.fields]
        key = key_of(heading)[:100]
        meant = [n for n in absent if n in ("arrival", "deadline") and key.startswith(n)]
        if meant := meant or get_close_matches(key, absent, 1, NEAR_MISS):
            raise BadInputError(f'{quoted(heading)} is not a column. Did you mean "{meant[0]}"?')
        if re.search(r"[a-zA-Z] ?\d[\dOo]", heading) and not re.match("column|unnamed", key):
            subject, _ = _subject_and_unit(heading)
            raise BadInputError(
                f"{unknown_type(subject)} If it is right, name it in --cluster; "
                "a count of 0 will do."
            )

    def _timed(self, name: str, column: _Column) -> str:
        if (timed := matching_type(name, self.times)) is None:
            raise BadInputError(f"{quoted(column.heading)} has no column of run times beside it.")
        return timed


def _is_a_type(subject: str, cluster_types: list[str]) -> bool:
    return bool(subject and (find_gpu(subject) or matching_type(subject, cluster_types)))


def _subject_and_unit(heading: str) -> tuple[str, str]:
    """A heading may name a unit: "A100 (min)", "arrival_s" or "V100 watts"."""
    match = re.fullmatch(r"(.{1,100}?)[ _(\[]+([a-zA-Z]{1,7})[)\]]?", heading)
    if match and not find_gpu(heading):
        unit = match[2].lower()
        if unit in ("w", "watts") or match_duration(f"1{unit}"):
            return match[1], unit
    return heading, "s"


def _claim(claimed: dict[str, _Column], name: str, column: _Column) -> None:
    if (first := claimed.setdefault(name, column)) is not column:
        raise BadInputError(
            f"{quoted(first.heading)} and {quoted(column.heading)} are the same column. Keep one."
        )


class _Table:
    def __init__(self, sheet: Sheet, option: ClusterOption) -> None:
        with located(sheet.header.place):
            self.columns = _Columns(sheet.header.cells, option.types)
        self._width = len(sheet.header.cells)
        self._fields = self.columns.fields
        self.rows, self.remarks = self._jobs_and_remarks(sheet.rows)
        timed = [self._fields.get("arrival"), self._fields.get("deadline")]
        numeric = [*filter(None, timed), *self.columns.times.values(), *self.columns.watts.values()]
        self._notation = Notation(self.rows, (each.index for each in numeric), sheet.delimiter)

    def place_of(self, row: Row) -> str:
        name = row.at(self._fields["name"].index)
        return f"{row.place}, job {quoted(name)}" if name else row.place

    def refuse_numbered_days(self) -> None:
        """Read as seconds, a month of arrivals would all come within a minute."""
        column = self._fields.get("arrival")
        if column is None or _subject_and_unit(column.heading)[0] != column.heading:
            return
        rows = [row for row in self.rows if row.at(column.index).casefold() not in _BLANKS]
        for row in rows:
            with located(self.place_of(row)):
                number = self._cell(row, column, lambda text, _: self._notation.number(text))
            if number is None or not may_be_a_day(number):
                return
        if rows:
            raise BadInputError(
                f"{self.place_of(rows[0])}: {quoted(rows[0].at(column.index))} may be a "
                "spreadsheet's number for a date. Format the column as dates, or head it "
                '"arrival_s" if it holds seconds.'
            )

    def job(self, row: Row) -> tuple[WorkloadJob, Curves]:
        if any(row.cells[self._width :]):
            raise BadInputError(
                f"it has more cells than the header's {self._width}. "
                "Put quotes around a cell that holds the separator."
            )
        times_s = {
            name: seconds
            for name, column in self.columns.times.items()
            if (seconds := self._cell(row, column, self._run_time)) is not None
        }
        if not times_s:
            raise BadInputError("it fits nowhere: it has no run time for any GPU type.")
        work = min(times_s.values())
        curves: Curves = {}
        for name, seconds in sorted(times_s.items()):
            power_w = self._cell(row, self.columns.watts.get(name), self._watts)
            curves[name] = (Point(work / seconds, power_w=power_w),)
        return self._described(row, work), curves

    def _described(self, row: Row, work: float) -> WorkloadJob:
        def field(name: str, parse: Callable[[str, _Column], T]) -> T | None:
            return self._cell(row, self._fields.get(name), parse)

        name = row.at(self._fields["name"].index)
        arrival_s = field("arrival", self._moment) or 0.0
        deadline_s = field("deadline", self._moment)
        if deadline_s is not None and deadline_s < arrival_s:
            raise BadInputError("its deadline is before its arrival. Both count from time 0.")
        after = field("after", lambda text, _: re.split("[,;]", text)) or ()
        return WorkloadJob(
            name,
            name,
            work,
            gpus=field("gpus", _count) or 1,
            arrival_s=arrival_s,
            deadline_s=deadline_s,
            memory_bytes=field("memory", lambda text, _: parse_size(text)),
            user=field("user", lambda text, _: text),
            priority=field("priority", _whole) or 0,
            after=tuple(filter(None, map(str.strip, after))),
        )

    def _jobs_and_remarks(self, rows: list[Row]) -> tuple[list[Row], list[Row]]:
        """Remarks are comments, and the totals and footnotes that follow the last job."""
        jobs = [row for row in rows if not re.match(r"#(?!\d)", row.cells[0])]
        remarks: list[Row] = []
        while jobs and self._is_a_footer(jobs[-1], jobs[-2:][0]):
            remarks.append(jobs.pop())
        return jobs, remarks[::-1]

    def _is_a_footer(self, row: Row, above: Row) -> bool:
        first, *rest = filter(None, row.cells)
        if key_of(first) in ("total", "totals", "grandtotal", "sum"):
            return True
        return not rest and (row.number > above.number + 1 or " " in first)

    def _cell(
        self, row: Row, column: _Column | None, parse: Callable[[str, _Column], T]
    ) -> T | None:
        if column is None or (text := row.at(column.index)).casefold() in _BLANKS:
            return None
        with located(printable(column.heading)):
            return parse(text, column)

    def _duration(self, text: str, column: _Column) -> float:
        number = self._notation.number(text)
        if number is None:
            return parse_duration(re.sub(r"(?<=\d),(?=\d\d?(?!\d) ?[a-z]+$)", ".", text))
        if number * column.unit_s > MAX_DURATION_S:
            raise BadInputError(f"{quoted(text)} is longer than the limit of 10 years.")
        return number * column.unit_s

    def _run_time(self, text: str, column: _Column) -> float:
        if (seconds := self._duration(text, column)) < 1e-6:
            raise BadInputError(
                "a run takes some time. Leave the cell empty if it cannot run there."
            )
        return seconds

    def _moment(self, text: str, column: _Column) -> float:
        instant_s = self._notation.instant(text)
        if instant_s is None:
            if re.search(_MONTHS, text, re.I):
                raise BadInputError(f'write a date such as {quoted(text)} as "2027-01-15 09:00".')
            return self._duration(text, column)
        if self._time_zero_s is None:
            raise BadInputError(f"{quoted(text)} is a date, so the arrivals must be dates too.")
        is_a_due_day = column is self._fields.get("deadline") and ":" not in text
        return instant_s + (86_399 if is_a_due_day else 0) - self._time_zero_s

    def _watts(self, text: str, column: _Column) -> float:
        power_w = self._notation.number(text.rstrip("Ww "))
        if power_w is None or power_w > _MAX_WATTS:
            raise BadInputError(f"{quoted(text)} is not the watts of one GPU.")
        return power_w

    @cached_property
    def _time_zero_s(self) -> float | None:
        """Where arrivals are dates, time 0 is the first. A wrong one is named with its own row."""
        column, instants_s = self._fields.get("arrival"), []
        for text in (row.at(column.index) for row in self.rows) if column else ():
            with suppress(BadInputError):
                instants_s.append(self._notation.instant(text))
        return min((each for each in instants_s if each is not None), default=None)


def _whole(text: str, column: _Column) -> int:
    with suppress(ValueError):
        number = float(re.sub(r",(?=0{1,2}$)", ".", text.replace("\u2212", "-")))
        if number.is_integer() and abs(number) <= _MAX_WHOLE:
            return int(number)
    raise BadInputError(f"{quoted(text)} is not a whole number of at most {_MAX_WHOLE:,}.")


def _count(text: str, column: _Column) -> int:
    if (count := _whole(text, column)) < 1:
        raise BadInputError(f"a job needs at least 1, not {quoted(text)}.")
    return count


def _assume_devices(trace: Trace) -> None:
    sizes = dict.fromkeys(trace.types, 1)
    for job in trace.jobs:
        for name in trace.profiles[job.profile]:
            sizes[name] = max(sizes[name], job.gpus)
    assume_cluster(trace, sizes, "enough of each type for the widest job")
