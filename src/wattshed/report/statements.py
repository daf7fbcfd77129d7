"""A statement as a table for people, as JSON and as CSV."""

import csv
import io
from collections.abc import Callable, Collection, Iterable, Sequence
from math import floor, log10
from typing import NamedTuple

from msgspec.structs import asdict

from wattshed.config.settings import Cost
from wattshed.model.deadlines import format_time
from wattshed.model.measurements.energy import Energy
from wattshed.model.measurements.history import History
from wattshed.model.text import counted, shorten_middle, spreadsheet_cell
from wattshed.model.units import UNKNOWN, format_energy
from wattshed.report.accounts import J_PER_KWH, By, Row, Statement, extras_of

_NOT_WALL_POWER = (
    "This is not wall power. It is {}the CPU energy of jobs. "
    "Idle CPUs, fans, disks, power supplies and cooling are left out, so a bill will be higher."
)
_SIMULATED_NOT_WALL_POWER = (
    "This is not wall power. It is the simulated draw of the GPUs alone, {}. CPUs, "
    "fans, disks, power supplies and cooling are left out, so a bill would be higher."
)
_SHARING = (
    "Jobs that shared a GPU split its hours evenly. Hours gained are an estimate of the GPU hours "
    "that sharing saved against running alone, and are negative where it cost some."
)
_HELD_IDLE = (
    "Held idle is the part of jobs' GPU hours and kWh in which no kernel ran on the card, for "
    "whatever reason: an open notebook, or loading data. Idle cards are those that no job held."
)
_SAVED = (
    "Power control saved an estimated {}. Each job is compared with its own speed and draw on its "
    "cards as found. One that showed no progress is taken to have slowed as much as its clock."
)
_COULD_SAVE = (
    "Where it was off, power control might have saved about {}. That is a rough estimate, not a "
    "measurement: each job that it could have slowed counts for the mean saving in replays of "
    "other jobs' measured curves. To try it, see power_devices, and run: sudo wattshed power setup"
)
_NAME_WIDTH = 48
_MOST_PARTNERS = 4
_CSV_COLUMNS = (
    "kind name id user group node jobs gpu_s energy_kwh energy_j gpu_energy_j cpu_energy_j "
    "gpu_source cpu_source cost currency co2_kg shared_with gained_s saved_j could_save_j "
    "idle_gpu_s idle_j"
)


class Cells(NamedTuple):
    """What `table.render_table` and `page.table` take."""

    header: list[str]
    rows: list[list[str]]
    right: list[str]


class _Column(NamedTuple):
    heading: str
    text: Callable[[Row], str]
    is_figure: bool = True


def cells_of(statement: Statement, most: int | None = None) -> Cells:
    """With `most`, the job rows past that many are added into one."""
    rows = [*_abridged(statement, most), statement.total]
    columns = [each for each in _columns(statement) if any(each.text(row) for row in rows)]
    return Cells(
        [each.heading for each in columns],
        [[each.text(row) for each in columns] for row in rows],
        [each.heading for each in columns if each.is_figure],
    )


def period_of(history: History) -> str:
    start, end = format_time(history.start_s), format_time(history.end_s)
    if not history.is_empty:
        return f"From {start} to {end}."
    when = f"from {start} to" if history.start_s < history.end_s else "before"
    return f"Nothing was recorded {when} {end}."


def remarks_on(statement: Statement) -> list[str]:
    remarks = [_what_is_counted(statement)]
    if statement.unmetered and not statement.simulated:
        jobs = counted(statement.unmetered, "job")
        remarks.append(f"The GPU energy of {jobs} is unknown, and is missing from these sums.")
    if statement.total.extras.idle_gpu_s:
        remarks.append(_HELD_IDLE)
    if statement.total.shared_with:
        remarks.append(_SHARING)
    remarks += _remarks_on_saving(statement)
    rates = {"cost": "per_kwh", "CO2": "co2_kg_per_kwh"}
    if unset := {what: key for what, key in rates.items() if getattr(statement.cost, key) is None}:
        wanted, keys = " and ".join(unset), " and ".join(unset.values())
        remarks.append(f"For {wanted}, set {keys} under [cost] in config.toml.")
    return remarks


def idle_draw_text(idle_known: Collection[bool]) -> str:
    """Whether a sum of GPUs' energy has their idle draw, in words."""
    if all(idle_known):
        return "idle draw included"
    return f"without {'some of ' * any(idle_known)}their idle draw, which is unknown"


def _what_is_counted(statement: Statement) -> str:
    idle, is_known = idle_draw_text(statement.idle_known), statement.total.energy.gpu_j is not None
    if statement.simulated:
        return _SIMULATED_NOT_WALL_POWER.format(idle) if is_known else "There is no power data."
    return _NOT_WALL_POWER.format(f"what the GPUs drew, {idle}, and " if is_known else "only ")


def _remarks_on_saving(statement: Statement) -> Iterable[str]:
    extras, used_j = statement.total.extras, statement.total.energy.gpu_j or 0.0
    without_j = used_j + (extras.saved_j or 0.0)
    for text, energy_j in (_SAVED, extras.saved_j), (_COULD_SAVE, extras.could_save_j):
        if energy_j and without_j > 0:
            share = f"{energy_j / without_j:.0%} of the GPUs' energy without it"
            yield text.format(f"{format_energy(energy_j)}, {share}")


def figures_like(largest: float | None) -> Callable[[float | None], str]:
    """A format with enough decimals to give a column's largest figure four digits."""
    decimals = min(max(3 - floor(log10(largest)), 2), 9) if largest else 2
    return lambda value: UNKNOWN if value is None else f"{value:,.{decimals}f}"


def partners_text(partners: Sequence[object]) -> str:
    """The first few, and a count of the rest."""
    shown = partners if len(partners) <= _MOST_PARTNERS else partners[: _MOST_PARTNERS - 1]
    rest = len(partners) - len(shown)
    return ", ".join(map(str, shown)) + (f" and {rest:,} more" if rest else "")


def kwh(energy_j: float | None) -> float | None:
    return None if energy_j is None else energy_j / J_PER_KWH


def hours(seconds: float | None) -> float | None:
    return None if seconds is None else seconds / 3600


def cost_heading(cost: Cost) -> str:
    return f"Cost, {cost.currency}" if cost.currency else "Cost"


def money(amount: float) -> str:
    return f"{amount:,.2f}" if 0.1 <= amount < 1000 else rounded(amount)


def rounded(value: float) -> str:
    """Three digits or the whole part, and never an exponent."""
    exponent = int(f"{value:.2e}".partition("e")[2])
    return f"{value:,.{min(max(2 - exponent, 0), 12)}f}" if value else "0"


def json_of(statement: Statement) -> dict[str, object]:
    return {
        "by": statement.by,
        "currency": statement.cost.currency or None,
        "rows": [_view(statement, row) for row in statement.rows],
        "total": _view(statement, statement.total),
        "notes": remarks_on(statement),
    }


def csv_of(statement: Statement) -> str:
    """There is no row for the total, so that a column's sum is the total."""
    text, columns = io.StringIO(), _CSV_COLUMNS.split()
    writer = csv.writer(text)
    writer.writerow(columns)
    for row in statement.rows:
        view = _view(statement, row)
        view |= {f"{part}_source": source for part, source in statement.sources(row.energy).items()}
        view |= {"energy_kwh": kwh(row.energy.total_j), "currency": statement.cost.currency}
        view["shared_with"] = " ".join(map(str, row.shared_with))
        writer.writerow([_csv_cell(view[column]) for column in columns])
    return text.getvalue()


def _csv_cell(value: object) -> object:
    return f"{value:.10g}" if isinstance(value, float) else spreadsheet_cell(value)


def _view(statement: Statement, row: Row) -> dict[str, object]:
    energy = row.energy
    return {
        "kind": row.kind,
        "name": row.name,
        "id": row.id,
        "user": row.user,
        "group": row.group,
        "node": row.node,
        "jobs": row.jobs,
        "gpu_s": row.gpu_s,
        "energy_j": energy.total_j,
        "gpu_energy_j": energy.gpu_j,
        "cpu_energy_j": energy.cpu_j,
        "energy_source": statement.sources(energy),
        "cost": statement.price(energy.total_j),
        "co2_kg": statement.co2_kg(energy.total_j),
        "shared_with": list(row.shared_with),
        **asdict(row.extras),
    }


def _abridged(statement: Statement, most: int | None) -> list[Row]:
    jobs = [row for row in statement.rows if row.kind == "job"]
    if most is None or len(jobs) <= most + 1:
        return statement.rows
    rest = jobs[most:]
    sums = (
        sum(row.jobs for row in rest),
        sum(row.gpu_s for row in rest),
        sum((row.energy for row in rest), Energy()),
    )
    name = counted(len(rest), f"other {statement.by}")
    others = Row("job", name, None, None, None, None, *sums, (), extras_of(rest))
    return [*jobs[:most], others, *statement.rows[len(jobs) :]]


def _columns(statement: Statement) -> Iterable[_Column]:
    by, cost, total = statement.by, statement.cost, statement.total
    as_hours, as_kwh = figures_like(hours(total.gpu_s)), figures_like(kwh(total.energy.total_j))

    def figure(heading: str, value: Callable[[Row], float | None]) -> _Column:
        spelled = figures_like(value(total))
        return _Column(heading, lambda row: spelled(value(row)))

    def of_the_energy(heading: str, joules: Callable[[Row], float | None]) -> _Column:
        return _Column(heading, lambda row: as_kwh(kwh(joules(row))) if joules(row) else "")

    def gained(row: Row) -> str:
        applies = row.shared_with or row.extras.gained_s is not None
        return as_hours(hours(row.extras.gained_s)) if applies else ""

    def held_idle(row: Row) -> str:
        return as_hours(hours(row.extras.idle_gpu_s)) if row.extras.idle_gpu_s else ""

    yield from _name_columns(by)
    if total.gpu_s:
        yield figure("GPU hours", lambda row: hours(row.gpu_s))
    if by == "job":
        partners = _of_a_job(lambda row: partners_text(row.shared_with))
        yield _Column("Shared with", partners, is_figure=False)
    yield _Column("Hours gained", gained)
    yield figure("kWh", lambda row: kwh(row.energy.total_j))
    if total.extras.idle_gpu_s:
        yield _Column("Held idle, h", held_idle)
        yield of_the_energy("Held idle, kWh", lambda row: row.extras.idle_j)
    yield of_the_energy("Saved, est. kWh", lambda row: row.extras.saved_j)
    yield of_the_energy("Could save, est. kWh", lambda row: row.extras.could_save_j)
    if cost.per_kwh is not None:
        yield figure(cost_heading(cost), lambda row: statement.price(row.energy.total_j))
    if cost.co2_kg_per_kwh is not None:
        yield figure("CO2, kg", lambda row: statement.co2_kg(row.energy.total_j))
    yield _Column("Source", lambda row: _sources(statement, row), is_figure=False)


def _name_columns(by: By) -> Iterable[_Column]:
    if by == "job":
        yield _Column("ID", _of_a_job(lambda row: row.id))
    yield _Column(
        by.capitalize(), lambda row: shorten_middle(row.name, _NAME_WIDTH), is_figure=False
    )
    if by in ("job", "group"):
        yield _Column("User", _of_a_job(lambda row: row.user), is_figure=False)
    if by != "job":
        yield _Column("Jobs", lambda row: f"{row.jobs:,}" if row.jobs else "")


def _of_a_job(text: Callable[[Row], object]) -> Callable[[Row], str]:
    return lambda row: str(text(row) or "") if row.kind == "job" else ""


def _sources(statement: Statement, row: Row) -> str:
    known = {part: source for part, source in statement.sources(row.energy).items() if source}
    if statement.simulated:
        return known.get("gpu", "")
    return ", ".join(f"{part.upper()} {source}" for part, source in known.items())
